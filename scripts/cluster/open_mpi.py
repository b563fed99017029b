"""Checks under Open MPI's mpirun, on both hosts."""

import json
import os
import re
import shlex
import signal
import sys
from functools import partial

from cluster import water
from cluster.hosts import LINK, Host, Process, require, until, write_script

TIMEOUT = 5
EXCHANGES = ("ring", "two_level", "panel", "auto")


def mpirun(a: Host, b: Host, layout: str, *words: object, **env: str) -> Process:
    """Start a job from the first host. `layout` has each rank's host, such as "abab"."""
    agent = write_script(a.folder / "agent", f'shift\nexec {shlex.join(b.enter)} sh -c "$*"')
    options = [
        *("--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", agent),
        *("--host", f"{a.name}:{layout.count('a')},{b.name}:{layout.count('b')}"),
        *("--map-by", "slot" if list(layout) == sorted(layout) else "node"),
    ]
    return a.start("mpirun", *options, "-n", len(layout), *words, **env)


def doctor(a: Host, b: Host) -> str:
    job = mpirun(a, b, "aabb", "fulqrum-gpu", "doctor").succeed()
    speeds = re.search(r"\S+ GB/s inside a node and \S+ GB/s between 2 nodes", job.out)
    require(speeds, "doctor prints no bandwidth for both kinds of link")
    return water.require_healthy(job.out, 4, "Open MPI's mpirun") + f" on 2 + 2 ranks; {speeds[0]}"


def solve(a: Host, b: Host) -> str:
    job = mpirun(a, b, "aabb", *water.SOLVE, "--json", "--rdm", 2, "--out", "out.npz").succeed()
    found = water.require_solved(job.out, 4)
    require(found["nodes"] == 2, f"it ran on {found['nodes']} node(s)")
    require((a.folder / "out.npz").exists(), "there is no out.npz")
    least = min(a.received(), b.received())
    require(least > 8 * found["amplitudes_held"], f"only {least} bytes crossed the link")
    return f"{found['energies'][0]:.10f}; at least {least / 1e6:.1f} MB crossed each way"


def exchanges(layout: str, a: Host, b: Host) -> str:
    job = mpirun(a, b, layout, sys.executable, "-m", "cluster.rank_program", *EXCHANGES).succeed()
    crossed, told = {}, []
    for asked, line in zip(EXCHANGES, job.out.splitlines(), strict=True):
        facts = json.loads(line)
        record, crossed[asked] = facts["record"], facts["bytes"]
        hosts = [a.name if letter == "a" else b.name for letter in layout]
        require(facts["hosts"] == hosts, f"the ranks are on {facts['hosts']}")
        require(record["nodes"] == 2, f"{asked}: the record has {record['nodes']} node(s)")
        require(asked in ("auto", record["exchange"]), f"{asked} became {record['exchange']}")
        require(facts["converged"], f"{asked}: not converged")
        water.require_energy(facts["energy"])
        require(crossed[asked] > 8 * record["amplitudes_held"], f"{asked}: no vector has crossed")
        name = f"auto ({record['exchange']})" if asked == "auto" else asked
        told.append(f"{name} {crossed[asked] / 1e6:.1f}")
    summary = f"{layout}; MB on the link: {', '.join(told)}"
    # Only if it groups the ranks by their real hosts does a share cross once for a whole host.
    require(crossed["two_level"] < 0.85 * crossed["ring"], f"two_level saves nothing: {summary}")
    return summary


def resume(a: Host, b: Host) -> str:
    words = *water.SOLVE, "--json", "--checkpoint", "checkpoint"
    first = mpirun(a, b, "aabb", *words, "--max-matvecs", 6)
    require(first.wait() == 3, f"the first solve has status {first.wait()}, and not 3")
    blocks = len(water.manifest(a.folder / "checkpoint")["blocks"])
    require(blocks == 4, f"the checkpoint has {blocks} blocks")
    second = mpirun(a, b, "aba", *words).succeed()
    water.require_solved(second.out, 3)
    return f"from 4 ranks to 3; {water.require_resumed(first.log, second.log)}"


def _impatient_solve(a: Host, b: Host) -> Process:
    """One that is under way."""
    mpirun(a, b, "aabb", *water.SOLVE).succeed()  # compiling would outlast the timeout
    job = mpirun(a, b, "aabb", *water.SOLVE, *water.LONG, FQ_TIMEOUT=str(TIMEOUT))
    until(lambda: len(water.residuals(job.log)) > 1 or job.ended(), "the solver")
    require(not job.ended(), "the solve has ended by itself")
    return job


def _require_blame(a: Host, b: Host, job: Process, ranks: str) -> str:
    until(lambda: not a.ranks() and not b.ranks(), "all ranks to end", 12 * TIMEOUT)
    pattern = rf"made no progress for {TIMEOUT} s.*(No answer from {ranks}):"
    blamed = until(lambda: re.search(pattern, job.log), f"a message that names {ranks}", TIMEOUT)
    return f'all ranks ended, with "{blamed[1]}"'


def stopped_rank(a: Host, b: Host) -> str:
    job = _impatient_solve(a, b)
    os.kill(b.ranks()[2], signal.SIGSTOP)
    told = _require_blame(a, b, job, "rank 2")
    require(job.wait(6 * TIMEOUT) != 0, "the job has status 0")
    return told


def link_down(a: Host, b: Host) -> str:
    job = _impatient_solve(a, b)
    b.ip("link", "set", LINK, "down")
    told = _require_blame(a, b, job, "ranks 2-3")
    b.ip("link", "set", LINK, "up")  # mpirun itself waits for its daemon on the other host
    require(job.wait(12 * TIMEOUT) != 0, "the job has status 0")
    return f"{told}; mpirun once the link was back"


CHECKS = {
    "doctor": doctor,
    "solve": solve,
    "blocks": partial(exchanges, "aabb"),
    "round-robin": partial(exchanges, "abab"),
    "unequal": partial(exchanges, "aaab"),
    "unequal-round-robin": partial(exchanges, "ababb"),
    "resume": resume,
    "stopped-rank": stopped_rank,
    "link-down": link_down,
}
