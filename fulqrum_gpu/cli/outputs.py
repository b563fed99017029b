"""The files that `solve` writes. One that fails costs none of the others."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from fulqrum_gpu.api.result import Result
from fulqrum_gpu.cli import carryover, inputs, out_file, plot, roots
from fulqrum_gpu.cli.beyond import Beyond
from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.formats.atomic import require_writable
from fulqrum_gpu.formats.out import Arrays
from fulqrum_gpu.formats.writers import write_fcidump, write_strings
from fulqrum_gpu.log import log
from fulqrum_gpu.methods.progress import Step
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.waiting import note_parting

_PLOT_BYTES = 100_000
_INTEGRAL_BYTES = 40  # a line of an FCIDUMP
_GIVEN = ("fcidump", "alpha_dets", "beta_dets", "dets", "counts", "guess", "checkpoint", "save")


class _Output(NamedTuple):
    """`size` is a rough count of bytes. `write` is collective, and may say what it left out."""

    size: int
    flag: str
    path: str | None
    write: Callable[[], str | None]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(args: argparse.Namespace, team: Team) -> None:
    """Before the solve, so that no result is lost and no input overwritten."""
    if team.rank:  # on NFS, they would remember the names as absent
        return
    carryover.check(args)
    check_paths(args, _GIVEN, ("out", "plot", "fcidump_out"))
    if args.plot is not None:
        plot.check(args.plot)
    if args.rdm and args.out is None:
        log.info("without --out, the density matrices are computed but not kept")


def check_paths(args: argparse.Namespace, given: Sequence[str], written: Sequence[str]) -> None:
    """The files of the flags `written` and of --carryover-out must be writable, and no other's."""
    paths = [(name, getattr(args, name)) for name in (*given, *written)]
    paths += [("carryover_out", path) for path in carryover.paths(args)]
    seen: dict[Path, str] = {}
    for name, path in paths:
        if path is None:
            continue
        full = Path(path).expanduser().resolve()
        if name not in given:
            if full in seen:
                raise ValueError(
                    f"{_flag(name)} would overwrite {full}, which is given as {seen[full]}; "
                    "choose another name, or read from a copy"
                )
            require_writable(path)
        seen[full] = _flag(name)


def write(
    args: argparse.Namespace,
    team: Team,
    hamiltonian: MolecularHamiltonian,
    result: Result,
    found: Beyond,
) -> None:
    """Collective. Write the smallest first, since a disk may be nearly full; name all that fail."""
    norb, nroots = len(result.orbsym), len(result.energies)
    known: Arrays = {}
    if args.out is not None:
        known = roots.summary(result, inputs.first_label(args, hamiltonian) or 0)
        known |= out_file.provenance(args, result) | found.arrays()
    rdm_bytes = DOUBLE.itemsize * nroots * (0, 2 * norb**2, 3 * norb**4)[args.rdm]
    amplitudes = nroots * sum(cast(list[int], result.run_record["amplitudes_by_rank"]))
    integrals = functools.partial(_write_integrals, args.fcidump_out, team, hamiltonian, result)
    outputs = [
        _Output(rdm_bytes, "out", args.out, lambda: _write_out(args, team, known, result)),
        _Output(DOUBLE.itemsize * amplitudes, "save", args.save, lambda: result.save(args.save)),
        _Output(_PLOT_BYTES, "plot", args.plot, lambda: _draw(args, team, result, found)),
        _Output(_INTEGRAL_BYTES * norb**4 // 8, "fcidump_out", args.fcidump_out, integrals),
        *_carryover(args, team, result),
    ]
    failures = _attempt_all(team, outputs)
    if args.out is not None and not args.rdm and all(each.flag != "out" for each in failures):
        _complete_out(args.out, team, known, result)
    if failures:
        raise OSError("; ".join(failures.values()))
    if args.out is None and args.rdm:
        out_file.add_rdms(lambda _: None, result, 0, args.rdm)


def write_states(args: argparse.Namespace, team: Team, result: Result) -> None:
    """Collective. Only --carryover-out and then --save."""
    saved = _Output(sys.maxsize, "save", args.save, lambda: result.save(args.save))
    if failures := _attempt_all(team, [*_carryover(args, team, result), saved]):
        raise OSError("; ".join(failures.values()))


def _attempt_all(team: Team, outputs: list[_Output]) -> dict[_Output, str]:
    """What went wrong with each of those that were asked for."""
    asked = sorted((each for each in outputs if each.path is not None), key=lambda o: o.size)
    return {each: failure for each in asked if (failure := _attempt(team, each))}


def _attempt(team: Team, output: _Output) -> str | None:
    """Write a file, or say what went wrong."""
    name = f"{_flag(output.flag)} {output.path}"
    try:
        with team.together():
            lack = output.write()
    except Exception as error:
        return f"{name} was not written: {_cause(error)}"
    if lack is not None:
        return f"{name} was written without {lack}"
    if team.rank == 0:
        log.info("wrote %s", output.path)
    return None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _write_out(args: argparse.Namespace, team: Team, known: Arrays, result: Result) -> str | None:
    """With the RDMs that were asked for; if there are none, or they fail, what is known."""
    lack = None
    if args.rdm:
        try:
            out_file.write_whole(args.out, team, known, result, args.rdm)
        except Exception as error:
            lack = f"its RDMs: {_cause(error)}"
        else:
            return None
    out_file.write_energies(args.out, team, known)
    return lack


def _complete_out(path: str, team: Team, known: Arrays, result: Result) -> None:
    """Nobody has asked for these passes over the states, so they come last, and may fail."""
    try:
        out_file.write_whole(path, team, known, result, 0)
    except Exception as error:
        text = "warning: %s lacks the leading determinants and natural occupations: %s"
        log.warning(text, path, _cause(error))


def _carryover(args: argparse.Namespace, team: Team, result: Result) -> list[_Output]:
    strings, norb = functools.cache(lambda: carryover.strings(args, result)), len(result.orbsym)

    def write_spin(spin: int, path: str) -> None:
        kept = strings()[spin]
        if team.rank == 0:
            write_strings(path, kept, norb)

    most = (norb + 1) * max(len(result.alpha_strings), len(result.beta_strings))
    return [
        _Output(most, "carryover_out", path, functools.partial(write_spin, spin, path))
        for spin, path in enumerate(carryover.paths(args))
    ]


def _write_integrals(
    path: str, team: Team, hamiltonian: MolecularHamiltonian, result: Result
) -> None:
    nelec = int(result.alpha_strings[0]).bit_count(), int(result.beta_strings[0]).bit_count()
    note_parting()
    if team.rank == 0:
        write_fcidump(path, hamiltonian, nelec=nelec)


def _draw(args: argparse.Namespace, team: Team, result: Result, found: Beyond) -> None:
    occupancies = result.occupancies()
    if team.rank == 0 and found.run is not None:
        plot.draw_extrapolation(args.plot, found.run, occupancies)
    elif team.rank == 0 and found.orbitals is not None:
        plot.draw_cycles(args.plot, found.orbitals.energies, occupancies)
    elif team.rank == 0:
        steps = cast(list[Step], result.run_record["iterations"])
        end = result.matvecs, result.residual_norms
        plot.draw(args.plot, steps, args.residual_norm, occupancies, end)
