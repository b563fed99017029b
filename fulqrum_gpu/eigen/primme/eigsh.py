"""The eigensolver for operators whose vectors are spread over ranks."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from fulqrum_gpu.eigen.primme.callbacks import OuterStep, Task
from fulqrum_gpu.eigen.primme.driver import Method, drive
from fulqrum_gpu.eigen.primme.missed import drive_on_list
from fulqrum_gpu.eigen.primme.operand import Operand
from fulqrum_gpu.eigen.primme.options import make_method, make_rule
from fulqrum_gpu.eigen.primme.start import fill_start
from fulqrum_gpu.model.checks import require_count

_log = logging.getLogger("fulqrum_gpu")
_SMALLEST_GAP = 1e-8  # keeps the preconditioner finite where the shift meets the diagonal
_CHUNK = 1 << 22


def distributed_primme_eigsh(
    H: Any,
    k: int,
    tol: float = 1e-3,
    maxiter: int | None = None,
    ncv: int | None = None,
    which: str = "SA",
    method: str = "PRIMME_GD_Olsen_plusK",
    conv: str = "abs",
    precond_diag_local: Any = None,
    v0_local: Any = None,
    return_eigenvectors: bool = True,
    return_stats: bool = False,
    return_unconverged: bool = False,
    maxBlockSize: int | None = None,
    minRestartSize: int | None = None,
    maxPrevRetain: int | None = None,
    printLevel: int = 0,
    monitor: Callable[[float, float], Any] | None = None,
    gpu: bool | str = "auto",
    initBasisMode: str | int | None = None,
    energy_tol: float = 1e-6,
    energy_window: int = 3,
    resnorm_cap: float = 1e-2,
) -> Any:
    """Find `k` eigenpairs of a real symmetric `H` with the PRIMME library. Collective.

    `H` has `comm`, `shape`, `n_local` and `matvec_local`, or is a matrix or a LinearOperator.
    Returns the values in the order of `which` (SA, LA: algebraic; SM, LM: magnitude), then the host
    vectors as (n_local, k), then PRIMME's statistics with `rnorms` and `converged`, as asked.

    A pair with residual norm r has converged, by `conv`: "abs" r < tol; "rel" r <= tol |value|;
    "norm" r < tol ||H||; "energy" r < `resnorm_cap`, and "rel" holds or `energy_window` successive
    values lie within `energy_tol`. Reaching `maxiter` products, a stall or rounding level first
    raises RuntimeError unless `return_unconverged`; products needed for k pairs are always made.
    On a list of determinants, "SA" ends with a search for lower states, whose products count too.

    `ncv` (the basis size), `method`, `maxBlockSize`, `minRestartSize`, `maxPrevRetain` and
    `initBasisMode` ("user", the default, "random" or "krylov") are PRIMME's. `precond_diag_local`
    is this rank's part of the diagonal. `v0_local` holds starting columns, of which PRIMME takes
    `ncv` at most, or k when it locks; missing ones are generated. `gpu` says where the basis lives.
    `monitor(value, residual)` is called on every rank for each pair that is being improved, and
    from `printLevel` 2 rank 0 prints the same.
    """

    def observe(step: OuterStep) -> bool:
        for value, residual in step.active:
            if monitor is not None:
                monitor(value, residual)
            if printLevel >= 2 and team.rank == 0:
                print(f"product {step.matvecs}: value {value:.12g}, residual {residual:.3e}")
        return False

    with closing(Operand(H)) as operand, operand.team.together(), operand.activate():
        team = operand.team
        operand.measure()
        if (k := require_count("k", k, 1)) > operand.n:
            raise ValueError(f"k = {k} exceeds the dimension, {operand.n}")
        cap = None if maxiter is None else require_count("maxiter", maxiter, 1)
        require_count("printLevel", printLevel, 0)
        if monitor is not None and not callable(monitor):
            raise ValueError(f"monitor must be callable, not {monitor!r}")
        if gpu not in ("auto", True, False):
            raise ValueError(f"gpu must be 'auto', True or False, not {gpu!r}")
        rule = make_rule(conv, tol, energy_tol, energy_window, resnorm_cap)
        sizes = dict(basis=ncv, block=maxBlockSize, restart=minRestartSize, retain=maxPrevRetain)
        plan = make_method(
            operand.n, k, name=method, which=which, start_mode=initBasisMode, **sizes
        )
        diagonal, given = None, np.empty((0, operand.n_local))
        if precond_diag_local is not None:
            diagonal = operand.host_array("precond_diag_local", precond_diag_local, (1,))
        if v0_local is not None:
            given = np.atleast_2d(operand.host_array("v0_local", v0_local, (1, 2)).T)
        views = team.gather((k, cap, rule, plan, gpu, diagonal is None, len(given)))
        if any(view != views[0] for view in views):
            raise ValueError("the ranks gave different arguments to distributed_primme_eigsh")
        if not team.sum(given.any(axis=1)).all():
            raise ValueError("v0_local has a column that is zero on every rank")

        start: Any = np.empty((max(k, len(given)), operand.n_local))
        start[: len(given)] = given
        layout = dict[str, Any](n=operand.n, places=operand.places, which=which)
        fill_start(team, start, len(given), diagonal=diagonal, **layout)
        xp = _array_module(operand, gpu, plan, len(start))
        start = xp.asarray(start)
        precondition = None if diagonal is None else _jacobi(xp, xp.asarray(diagonal), which)
        task = Task(team, operand.apply, precondition, operand.n, k, rule, cap, observe)
        if which == "SA" and operand.on_list is not None:
            outcome = drive_on_list(operand.on_list, task, plan, start)
        else:
            outcome = drive(task, plan, start)
        ritz = outcome.ritz
        results: list[Any] = [ritz.values]
        if return_eigenvectors:
            results.append((ritz.vectors if xp is np else xp.asnumpy(ritz.vectors)).T)

    if not ritz.converged:
        message = (
            f"PRIMME did not converge: it met {outcome.stopped} with a residual norm of "
            f"{ritz.residual_norms.max():.3g} after {ritz.matvecs} products"
        )
        if not return_unconverged:
            raise RuntimeError(f"{message}; return_unconverged=True gives the best pairs so far")
        if team.rank == 0:
            _log.warning(message)
    if return_stats:
        results.append(outcome.stats | {"rnorms": ritz.residual_norms, "converged": ritz.converged})
    return tuple(results) if len(results) > 1 else ritz.values


def _array_module(operand: Operand, gpu: bool | str, method: Method, rows: int) -> Any:
    """NumPy or CuPy, the same on every rank: where the basis will live."""
    mine = operand.gpu_obstacle(method, rows, gpu == "auto") if gpu else "gpu=False was given"
    obstacle = next(filter(None, operand.team.gather(mine)), None)
    if obstacle and gpu and gpu != "auto":
        raise ValueError(f"gpu=True, but {obstacle}")
    if operand.team.rank == 0:
        place = f"the host: {obstacle}" if obstacle else "the GPU, beside the operator"
        _log.info("PRIMME keeps its basis on %s", place)
    if obstacle:
        return np
    import cupy

    return cupy


def _jacobi(xp: Any, diagonal: Any, which: str) -> Callable[[Any, Any, float], None]:
    """out = r / (diagonal - shift), in pieces so that no whole vector is allocated.

    At the ends of the spectrum the denominator is taken in magnitude: with mixed signs, a step
    need not improve the value, and a small basis can stagnate.
    """

    def precondition(r: Any, out: Any, shift: float) -> None:
        for first in range(0, diagonal.size, _CHUNK):
            piece = slice(first, first + _CHUNK)
            gap = diagonal[piece] - shift
            if which != "SM":
                gap = xp.abs(gap)
            out[piece] = r[piece] / xp.where(xp.abs(gap) < _SMALLEST_GAP, _SMALLEST_GAP, gap)

    return precondition
