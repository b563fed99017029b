"""What `sqd` prints and writes."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fulqrum_gpu.cli import carryover, outputs
from fulqrum_gpu.cli.report import say
from fulqrum_gpu.formats.states import json_numbers
from fulqrum_gpu.log import log
from fulqrum_gpu.parallel.team import Team

if TYPE_CHECKING:  # it imports the addon, and with it JAX
    from fulqrum_gpu.interop.sqd_loop import Loop, Round

_ROW = "{:>9} {:>7} {:>7} {:>18} {:>9} {:>11} {:>8} {:>8} {:>8}"
_HEAD = "iteration", "alpha", "beta", "energy", "change", "occupancies", "S^2", "seconds", "solving"


def reporter(args: argparse.Namespace, seed: int) -> Callable[[Sequence[Round]], None]:
    """It gives the last iteration's row: to the log if standard output is for JSON."""
    show = partial(log.info, "%s") if args.json else say

    def report(rounds: Sequence[Round]) -> None:
        last, changes = rounds[-1], ("-", "-")
        if len(rounds) == 1:
            show(f"seed {seed}\n{_ROW.format(*_HEAD)}")
        else:
            energy, occupancy = last.changes(rounds[-2])
            changes = f"{energy:.1e}", f"{occupancy:.1e}"
        spin = f"{last.solution.summary.spin_square[-1]:z.5f}"
        times = f"{last.seconds:.2f}", f"{last.solver_seconds:.2f}"
        sizes = map(len, last.strings)
        show(_ROW.format(len(rounds), *sizes, f"{last.energy:.10f}", *changes, spin, *times))

    return report


def as_text(loop: Loop) -> str:
    """The lines after the table."""
    best, count = loop.best, len(loop.rounds)
    root, (n_alpha, n_beta) = len(best.solution.summary.energies) - 1, map(len, best.strings)
    ending = f"converged after {count} iterations"
    if not loop.settled:
        ending = f"NOT CONVERGED: stopped at the cap of {count} iteration(s) (--max-iterations)"
    elif not loop.converged:
        ending = f"NOT CONVERGED: the loop settled after {count} iterations, but that solve did not"
    return (
        f"\nroot {root}: energy {best.energy:.10f}, from iteration {loop.rounds.index(best) + 1}, "
        f"on {n_alpha} alpha and {n_beta} beta strings\n{ending}"
    )


def as_json(loop: Loop, seed: int, seconds: float) -> str:
    """The lists that `solve` has too go by root, up to the one that was followed."""
    best, summary = loop.best, loop.best.solution.summary
    n_alpha, n_beta = map(len, best.strings)
    return json.dumps(
        {
            "energy": best.energy,
            "root": len(summary.energies) - 1,
            "energies": json_numbers(summary.energies),
            "converged": loop.converged,
            "residual_norms": json_numbers(summary.residual_norms),
            "spin_square": json_numbers(summary.spin_square),
            "occupancies": best.occupancies.tolist(),
            "dimension": n_alpha * n_beta,
            "n_alpha": n_alpha,
            "n_beta": n_beta,
            "seed": seed,
            "seconds": seconds,
            **{
                name: loop.runtime.record()[name]
                for name in ("device", "ranks", "nodes", "backend")
            },
            "iterations": [_iteration(each) for each in loop.rounds],
        }
    )


def _iteration(found: Round) -> dict[str, object]:
    return {
        "energy": found.energy,
        "seconds": found.seconds,
        "solver_seconds": found.solver_seconds,
        "subspaces": [
            {"energy": energy, "n_alpha": n_alpha, "n_beta": n_beta}
            for energy, (n_alpha, n_beta) in zip(found.energies, found.sizes, strict=True)
        ],
    }


def check(args: argparse.Namespace, team: Team) -> None:
    """Before the loop, so that no result is lost and no input overwritten."""
    carryover.check_prefix(args)
    if team.rank == 0:  # on NFS, the others would remember the names as absent
        outputs.check_paths(args, ("fcidump", "counts", "save"), ())


def write(args: argparse.Namespace, team: Team, loop: Loop) -> None:
    """Collective. The strings come first, being small; a failure costs no other file."""
    if args.carryover_out is None and args.save is None:
        return
    outputs.write_states(args, team, loop.result())
