"""Checks under a Slurm whose one node is the first host."""

import os
import re
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cluster import water
from cluster.hosts import ROOT, Host, Process, require, until, write_script

EXAMPLE = ROOT / "examples" / "solve.slurm"
_ALONE = (*water.SOLVE, "--json", "--single")
_JSON = re.compile(r'\{"energies".*')
_CONFIGURATION = """
ClusterName=check
SlurmctldHost={host}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
TmpFS={folder}/{host}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdLogFile={folder}/slurmd.log
SlurmdDebug=debug
# The other ranks put off SIGTERM for a checkpoint, so a killed one ends the job only after this.
KillWait=3
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName={host} CPUs=4
PartitionName=all Nodes={host} Default=YES
"""


def start_slurm(host: Host) -> None:
    """The daemons end with their host. MpiDefault is none, as in Debian."""
    folder = host.folder
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(host=host.name, folder=folder))
    # Unused, but slurmd would look for the machine's own, which a test host cannot see.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "spool").mkdir()
    host.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
    # Without --force it refuses a socket that other users cannot reach.
    host.run("munged", "--force", f"--socket={folder}/munge.socket", *files)
    host.start("slurmctld", "-D")
    host.start("slurmd", "-D")
    until(lambda: host.run("sinfo", "--noheader", "--format=%t") == "idle", "Slurm's node", 60)


class Job:
    """The example, less its GPU lines, on the bundled molecule."""

    def __init__(self, host: Host, tasks: int, *flags: object) -> None:
        self._host, self._tasks = host, tasks
        write_script(host.folder / ".venv" / "bin" / "activate", "")  # PATH is set already
        script = host.folder / EXAMPLE.name
        script.write_text(re.sub(r"(?m)^#SBATCH --gpu.*\n", "", EXAMPLE.read_text()))
        sizes = "--nodes=1", f"--ntasks-per-node={tasks}", "--cpus-per-task=1"
        arguments = water.FCIDUMP, water.STRINGS, "--json", *flags
        self.number = host.run("sbatch", "--parsable", *sizes, script, *arguments)

    @property
    def log(self) -> str:
        path = self._host.folder / f"slurm-{self.number}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def field(self, name: str) -> str:
        shown = self._host.run("scontrol", "show", "job", self.number)
        return re.search(rf"\b{name}=(\S+)", shown)[1]

    def ended(self) -> bool:
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def until(self, reached: Callable[[], object], what: str) -> None:
        until(lambda: reached() or self.ended(), what)
        require(reached(), f"the job has ended before {what}")

    def ranks(self) -> list[int]:
        """Their processes, once all have started."""
        self.until(lambda: len(self._host.ranks()) == self._tasks, "its ranks")
        return [pid for _, pid in sorted(self._host.ranks().items())]

    def solving(self) -> list[int]:
        """The same, once the solver has begun."""
        self.until(lambda: len(water.residuals(self.log)) > 8, "the solver")
        return self.ranks()

    def wait(self, seconds: float) -> str:
        until(self.ended, "the job to end", seconds)
        return self.field("JobState")

    def succeed(self) -> dict:
        until(self.ended, "the job to end")
        require(self.field("JobState") == "COMPLETED", f"exit code {self.field('ExitCode')}")
        require((self._host.folder / "result.npz").exists(), "there is no result.npz")
        return water.require_solved(_JSON.search(self.log)[0], self._tasks)


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _ignores(pid: int, number: int) -> bool:
    mask = re.search(r"SigIgn:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return bool(int(mask, 16) >> (number - 1) & 1)


def _await_signal(host: Host) -> None:
    log, sent = host.folder / "slurmd.log", f"sending signal {signal.SIGUSR1:d} to"
    until(lambda: sent in log.read_text(), "Slurm to send SIGUSR1", 70)


def example(a: Host, _: Host) -> str:
    start_slurm(a)
    job = Job(a, 4)
    energy = job.succeed()["energies"][0]
    library = water.require_healthy(job.log, 4, "srun")
    return f"{energy:.10f} on 4 tasks; {a.run('srun', '--version')}, {library}"


def time_limit(a: Host, _: Host) -> str:
    start_slurm(a)
    job = Job(a, 2, *water.LONG, "--checkpoint-interval", 86400)
    ranks = job.solving()
    # Slurm looks at the limits twice a minute. Held still, a small solve lasts that long; Slurm
    # itself sends SIGCONT ahead of its signal.
    _send(ranks, signal.SIGSTOP)
    ahead = int(re.search(r"--signal=USR1@(\d+)", EXAMPLE.read_text())[1])
    a.run("scontrol", "update", f"JobId={job.number}", f"TimeLimit=0:{ahead}")
    _await_signal(a)
    job.until(lambda: re.search(r"(?s)checkpoint written.*\nproduct", job.log), "a checkpoint")
    a.run("scancel", "--signal=KILL", job.number)
    job.wait(60)
    saved = water.manifest(a.folder / "checkpoint")
    midway = any(norm is None or norm > 1e-4 for norm in saved["residual_norms"])
    require(midway, "the only checkpoint is that of a converged solve")
    again = Job(a, 3, *water.LONG)
    again.succeed()
    resumed = water.require_resumed(job.log, again.log)
    return f"USR1@{ahead} saved {saved['matvecs']} products of 2 tasks; 3 tasks {resumed}"


def signal_in_doctor(a: Host, _: Host) -> str:
    start_slurm(a)
    job = Job(a, 2)
    ranks = job.ranks()
    until(
        lambda: all(_ignores(pid, signal.SIGUSR1) for pid in ranks), "doctor to ignore SIGUSR1", 30
    )
    _send(ranks, signal.SIGSTOP)
    require(b"doctor" in Path(f"/proc/{ranks[0]}/cmdline").read_bytes(), "doctor was missed")
    a.run("scancel", "--signal=USR1", f"{job.number}.0")
    _await_signal(a)
    _send(ranks, signal.SIGCONT)
    job.succeed()
    return "the job went on to its result"


def killed_rank(a: Host, _: Host) -> str:
    start_slurm(a)
    job = Job(a, 3, *water.LONG)
    os.kill(job.solving()[1], signal.SIGKILL)
    state = job.wait(60)
    require(state == "FAILED", f"the job is {state}")
    require("task 1: Killed" in job.log, "the log does not name task 1")
    require(not a.ranks(), "ranks are left")
    return "the job is FAILED, names task 1, and leaves no rank"


def task_farm(a: Host, _: Host) -> str:
    start_slurm(a)
    for mpi in ("none", "pmix"):
        farm = a.start("srun", f"--mpi={mpi}", "--ntasks=2", *_ALONE).succeed()
        require(len(farm.out.splitlines()) == 2, f"--mpi={mpi}: not one result for each task")
        for line in farm.out.splitlines():
            water.require_solved(line, 1)
    water.require_solved(_JSON.search(_in_terminal(a, *_ALONE).succeed().out)[0], 1)
    return "with --single each task solves alone, under --mpi=none, --mpi=pmix and --pty"


def _in_terminal(host: Host, *words: object) -> Process:
    command = shlex.join(map(str, ("srun", "--ntasks=2", "--pty", *words)))
    return host.start("script", "--quiet", "--return", "--command", command, "/dev/null")


def _require_advice(host: Host, library: str, *prefix: str) -> None:
    farm = host.start("srun", "--ntasks=2", *prefix, *water.SOLVE)
    require(farm.wait() and "--single" in farm.log, f"with {library}, no error names --single")
    shell = _in_terminal(host, *prefix, *water.SOLVE)
    require(shell.wait() and "--single" in shell.out, f"with {library}, none does under --pty")


def without_single(a: Host, _: Host) -> str:
    start_slurm(a)
    libraries = {"no MPI library": a.folder / "absent.so"}
    if (wheel := Path(sys.prefix) / "lib" / "libmpi.so.12").exists():
        libraries["the mpich wheel"] = wheel
    for name, path in libraries.items():
        _require_advice(a, name, "env", f"MPI4PY_LIBMPI={path}")
    return f"the error names --single, with {' and with '.join(libraries)}"


def without_pmix(a: Host, _: Host) -> str:
    start_slurm(a)
    _require_advice(a, "Open MPI")
    return "the error names --single, with Open MPI under --mpi=none"


CHECKS = {
    "slurm-example": example,
    "slurm-time-limit": time_limit,
    "slurm-early-signal": signal_in_doctor,
    "slurm-killed-rank": killed_rank,
    "slurm-task-farm": task_farm,
    "slurm-no-single": without_single,
    "slurm-no-pmix": without_pmix,
}
