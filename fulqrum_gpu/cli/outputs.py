"""The files that `solve` writes. One that fails costs none of the others."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np

from fulqrum_gpu.api.result import Result
from fulqrum_gpu.api.selected_ci import Run
from fulqrum_gpu.cli import plot
from fulqrum_gpu.cli.beyond import Beyond
from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.formats.atomic import atomic_file, require_writable
from fulqrum_gpu.log import log
from fulqrum_gpu.methods.progress import Step
from fulqrum_gpu.operators.density import Matrices
from fulqrum_gpu.parallel.team import Team

OUT_VERSION = 1
_PLOT_BYTES = 100_000


def check(args: argparse.Namespace, team: Team) -> None:
    """Before the solve, so that no result is lost and no input overwritten."""
    if team.rank:  # on NFS, they would remember the names as absent
        return
    flags = ("fcidump", "alpha_dets", "beta_dets", "dets", "counts", "guess", "checkpoint", "save")
    seen: dict[Path, str] = {}
    for flag in (*flags, "out", "plot"):
        if getattr(args, flag) is not None:
            path = Path(getattr(args, flag)).expanduser().resolve()
            if flag in ("out", "plot") and path in seen:
                raise ValueError(f"--{flag} would overwrite {path}, which is given as {seen[path]}")
            seen[path] = "--" + flag.replace("_", "-")
            if flag in ("out", "plot"):
                require_writable(getattr(args, flag))
    if args.plot is not None:
        plot.check(args.plot)
    if args.rdm and args.out is None:
        log.info("without --out, the density matrices are computed but not kept")


def write(args: argparse.Namespace, team: Team, result: Result, found: Beyond) -> None:
    """Collective. Write the smallest first, since a disk may be nearly full; name all that fail."""
    norb, nroots = len(result.orbsym), len(result.energies)
    rdm_numbers = (0, 2 * norb**2, 3 * norb**4)[args.rdm]
    amplitudes = nroots * sum(cast(list[int], result.run_record["amplitudes_by_rank"]))
    outputs: list[tuple[int, str, Callable[[], None]]] = [
        (DOUBLE.itemsize * rdm_numbers, "out", lambda: _write_out(args, team, result, found)),
        (DOUBLE.itemsize * amplitudes, "save", lambda: result.save(args.save)),
        (_PLOT_BYTES, "plot", lambda: _draw(args, team, result, found.run)),
    ]
    failures = []
    for _, flag, writer in sorted(outputs):
        if (path := getattr(args, flag)) is None:
            continue
        try:
            with team.together():
                writer()
        except Exception as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            failures.append(f"--{flag} {path} was not written: {cause}")
        else:
            if team.rank == 0:
                log.info("wrote %s", path)
    if failures:
        raise OSError("; ".join(failures))
    if args.out is None:
        _density_matrices(result, args.rdm)


def _write_out(args: argparse.Namespace, team: Team, result: Result, found: Beyond) -> None:
    arrays = _density_matrices(result, args.rdm)
    arrays |= {"energies": result.energies, "converged": np.array(result.converged)}
    arrays |= found.arrays()
    if team.rank == 0:
        with atomic_file(args.out) as stream:
            np.savez(stream, **arrays, format_version=OUT_VERSION)  # type: ignore[arg-type]


def _draw(args: argparse.Namespace, team: Team, result: Result, run: Run | None) -> None:
    occupancies = result.occupancies()
    if team.rank == 0 and run is not None:
        plot.draw_extrapolation(args.plot, run, occupancies)
    elif team.rank == 0:
        steps = cast(list[Step], result.run_record["iterations"])
        end = result.matvecs, result.residual_norms
        plot.draw(args.plot, steps, args.residual_norm, occupancies, end)


def _density_matrices(result: Result, order: int) -> dict[str, np.ndarray]:
    if order == 0:
        return {}
    rdms = result.rdms(rank=order)
    (ga, gb), twos = cast(tuple[Matrices, Matrices], rdms if order == 2 else (rdms, ()))
    natural = np.linalg.eigvalsh(ga + gb)[::-1]
    log.info("natural occupations: %s", " ".join(f"{n:.4f}" for n in natural.clip(0)))
    return {"gamma_a": ga, "gamma_b": gb, **dict(zip(("G_aa", "G_ab", "G_bb"), twos, strict=False))}
