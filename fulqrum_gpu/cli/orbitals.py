"""`solve --optimize-orbitals`: its flags, its table, and what it adds to the outputs."""

import argparse
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from fulqrum_gpu import interrupts
from fulqrum_gpu.api.orbitals import NO_CHECKPOINT, log_cycle
from fulqrum_gpu.api.selected_ci import checked_start
from fulqrum_gpu.api.solve import open_folders
from fulqrum_gpu.cli.report import say
from fulqrum_gpu.log import log
from fulqrum_gpu.methods.orbital_selection import pilot_orbitals
from fulqrum_gpu.methods.orbitals import Cycle, OrbitalAim, Report
from fulqrum_gpu.methods.selection import Aim
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime

_ROW = "{:>5} {:>18} {:>10} {:>8}"


class Rotated(NamedTuple):
    """The orbitals that the results are in, and the cycles that led there."""

    rotation: np.ndarray
    energies: np.ndarray
    gradient_norms: np.ndarray
    converged: bool

    def arrays(self) -> dict[str, np.ndarray]:
        """For --out."""
        cycles = {"cycle_energies": self.energies, "cycle_gradients": self.gradient_norms}
        return {"rotation": self.rotation, **cycles}


def _weights(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers as in 0.5,0.5, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument_group("orbitals").add_argument, OrbitalAim()
    add("--optimize-orbitals", action="store_true", help="rotate them to the least energy")
    add("--max-cycles", type=int, metavar="N", help=f"default: {default.max_cycles}")
    add("--gradient-tol", type=float, metavar="G", help=f"default: {default.gradient_tol:g}")
    add("--weights", type=_weights, metavar="W,W", help="one for each root (default: equal)")


def aim_from(args: argparse.Namespace) -> OrbitalAim | None:
    """None without --optimize-orbitals."""
    flags = {name: getattr(args, name) for name in ("max_cycles", "gradient_tol", "weights")}
    given = {name: value for name, value in flags.items() if value is not None}
    if not args.optimize_orbitals:
        for name in given:
            raise ValueError(f"--{name.replace('_', '-')} applies only to --optimize-orbitals")
        return None
    if args.checkpoint is not None or args.checkpoint_interval is not None:
        raise ValueError(NO_CHECKPOINT)
    if args.weights is not None and args.nroots == 1:
        args.nroots = len(args.weights)
    aim = OrbitalAim(**given)
    aim.check(args.nroots)
    if (args.save or args.carryover_out) and args.fcidump_out is None and args.out is None:
        log.warning(
            "warning: the states and strings will be those of the new orbitals, which nothing "
            "keeps; add --fcidump-out"
        )
    return aim


def reporter(args: argparse.Namespace) -> Report:
    """A table, or beside --json the log."""
    return log_cycle if args.json else _print_cycle


def _print_cycle(cycles: list[Cycle]) -> None:
    if len(cycles) == 1:
        say(_ROW.format("cycle", "energy", "gradient", "seconds"))
    energy, gradient, seconds = cycles[-1]
    say(_ROW.format(len(cycles) - 1, f"{energy:.10f}", f"{gradient:.2e}", f"{seconds:.2f}"))


def for_selection(
    args: argparse.Namespace,
    problem: tuple[MolecularHamiltonian, object, object],
    settings: Settings,
    aims: tuple[Aim, OrbitalAim],
    keywords: Keywords,
) -> tuple[MolecularHamiltonian, Settings, Rotated]:
    """Collective. The orbitals in which --select then starts afresh."""
    with (
        interrupts.deferred(),
        closing(Runtime(keywords)) as runtime,
        runtime.active(),
        ExitStack() as folders,
    ):
        aims[0].check()
        hamiltonian, strings = checked_start(problem)
        guess, _ = open_folders(runtime.team, args.guess, None, folders)
        start = strings, guess
        found = pilot_orbitals(runtime, hamiltonian, start, settings, aims, reporter(args))
    energies, norms, _ = np.transpose(found.cycles)
    converged = bool(norms[-1] < aims[1].gradient_tol)
    return found.hamiltonian, found.settings, Rotated(found.rotation, energies, norms, converged)
