"""Set PRIMME up for one problem, run it, and judge what it returns."""

from __future__ import annotations

from contextlib import closing
from ctypes import c_double
from dataclasses import dataclass

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.eigen.primme.callbacks import Callbacks, Task
from fulqrum_gpu.eigen.primme.device import INDEX_LIMIT, DeviceSpace, HostSpace, slab_rows
from fulqrum_gpu.eigen.primme.library import Parameters, load_library
from fulqrum_gpu.eigen.problem import Ritz
from fulqrum_gpu.eigen.stall import ROUNDING

_UNCONVERGED = -3  # PRIMME_MAIN_ITER_FAILURE
_COUNTERS = (
    *("numOuterIterations", "numRestarts", "numMatvecs", "numPreconds", "numOrthoInnerProds"),
    *("numGlobalSum", "volumeGlobalSum", "numBroadcast", "volumeBroadcast", "flopsDense"),
    *("elapsedTime", "timeMatvec", "timePrecond", "timeOrtho", "timeGlobalSum", "timeBroadcast"),
    "timeDense",
)
_ESTIMATES = ("estimateMinEVal", "estimateMaxEVal", "estimateLargestSVal")


@dataclass(frozen=True)
class Method:
    """PRIMME's algorithm and sizes. With `retain=None` the preset decides what fits."""

    name: str
    basis: int
    restart: int
    retain: int | None = None
    block: int = 1
    target: str = "primme_smallest"
    start_mode: str = "primme_init_user"


@dataclass
class Outcome:
    ritz: Ritz
    stats: dict[str, float]
    stopped: str  # what ended a solve that has not converged


def check_local_size(n_local: int) -> None:
    if n_local >= INDEX_LIMIT:
        raise ValueError(
            f"PRIMME needs fewer than 2^31 elements on a rank, and this one has {n_local:,}; "
            "use more ranks, or solve() with solver='davidson'"
        )


def drive(task: Task, method: Method, start: Array) -> Outcome:
    """Solve from the rows of `start`, which is overwritten. Collective."""
    with task.team.together():
        on_host, (rows, n_local) = isinstance(start, np.ndarray), start.shape
        check_local_size(n_local)
        if start.dtype != np.float64 or not start.flags.c_contiguous or rows < task.nroots:
            raise ValueError("the start must be C-ordered float64, with a row for each root")
        space = HostSpace() if on_host else DeviceSpace()
        callbacks = Callbacks(task, space, n_local)
        load_library(gpu=not on_host)
        for row in start if n_local else ():
            callbacks.require_finite(row, "a starting vector")
    stats: dict[str, float] = dict.fromkeys(_COUNTERS, 0)
    while True:
        with task.team.together():
            values, residuals = _call(callbacks, method, start, rows, stats)
        norm = stats["estimateLargestSVal"]
        pairs = zip(values, residuals, strict=True)
        missed = [r for value, r in pairs if not task.rule.accepts(value, r, norm)]
        reachable = [r for r in missed if ROUNDING * norm < r < callbacks.ceiling]
        if callbacks.stopped or not reachable:
            break
        # PRIMME passes, untested, any residual below one that it has already accepted.
        callbacks.ceiling, rows = min(reachable) / 2, task.nroots
    vectors = start if len(start) == task.nroots else start[: task.nroots].copy()
    ritz = Ritz(values, vectors, residuals, callbacks.matvecs, converged=not missed)
    return Outcome(ritz, stats, callbacks.stopped or "the limit of double precision")


def _call(
    callbacks: Callbacks, method: Method, start: Array, rows: int, stats: dict[str, float]
) -> tuple[np.ndarray, np.ndarray]:
    """One call of the library; its counters are added to `stats`."""
    space, n_local, nroots = callbacks.space, callbacks.n_local, callbacks.task.nroots
    library = load_library(gpu=isinstance(space, DeviceSpace))
    values, residuals = np.full(nroots, np.nan), np.full(nroots, np.nan)
    # An empty rank touches no vector, but PRIMME refuses a null pointer.
    vectors = space.address(start) if n_local else values.ctypes.data
    with closing(Parameters(library)) as parameters:
        callbacks.install(parameters)
        _configure(parameters, callbacks.task, method, n_local, rows)
        slab = slab_rows(n_local, parameters["maxBasisSize"])
        arguments = (values.ctypes.data, vectors, residuals.ctypes.data, parameters.address)
        with callbacks.guard.watching():
            status = space.solve(library, callbacks.guard, slab, *arguments)
        if status not in (0, _UNCONVERGED) or not np.isfinite([values, residuals]).all():
            raise RuntimeError(f"PRIMME returned no result (status {status})")
        stats |= {name: stats[name] + parameters[f"stats_{name}"] for name in _COUNTERS}
        stats |= {name: parameters[f"stats_{name}"] for name in _ESTIMATES}
    return values, residuals


def _configure(parameters: Parameters, task: Task, method: Method, n_local: int, rows: int) -> None:
    parameters.update(
        n=task.n_global,
        nLocal=n_local,
        numProcs=task.team.size,
        procID=task.team.rank,
        ldevecs=max(n_local, 1),
        ldOPs=max(n_local, 1),  # no padding: the host code takes the length for the stride
        numEvals=task.nroots,
        target=method.target,
        maxBasisSize=method.basis,
        minRestartSize=method.restart,
        maxBlockSize=method.block,
        queue=(c_double * 1)(),  # read as a cuBLAS handle, which the bridge ignores
    )
    if method.target.endswith("_abs"):
        parameters.update(numTargetShifts=1, targetShifts=(c_double * 1)(0.0))
    parameters.set_method(method.name)
    basis, restart = parameters["maxBasisSize"], parameters["minRestartSize"]
    retain = parameters["restarting_maxPrevRetain"] if method.retain is None else method.retain
    parameters.update(
        restarting_maxPrevRetain=max(0, min(retain, basis - restart - 1)),
        initSize=min(rows, task.nroots if parameters["locking"] else basis, task.n_global),
        initBasisMode=method.start_mode,
        # JDQR's skew projector reads a null pointer in this release; the orthogonal one serves.
        correction_projectors_SkewQ=0,
    )
