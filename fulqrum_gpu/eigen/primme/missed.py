"""PRIMME on a list of determinants, with a search for the lower states that it can miss.

A list can fall into parts that H barely links, and a start in one of them converges there.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fulqrum_gpu.devices.base import Array, is_cupy
from fulqrum_gpu.eigen import curvature
from fulqrum_gpu.eigen.primme.callbacks import Task
from fulqrum_gpu.eigen.primme.driver import Method, Outcome, drive
from fulqrum_gpu.eigen.problem import Eigenproblem, Ritz
from fulqrum_gpu.operators.list_operator import ListOperator

_LEAST_GAP = 0.01  # in the preconditioner, as a share of the mean diagonal's height
_ROUNDING = 1e-11  # relative


def drive_on_list(operator: ListOperator, task: Task, method: Method, start: Array) -> Outcome:
    """Collective. As `drive`, for the lowest states. The search's products count as the task's."""
    device, products = operator.source.runtime.device, 0

    def allows() -> bool:
        nonlocal products
        allowed = task.max_matvecs is None or products < task.max_matvecs
        products += allowed
        return allowed

    while True:
        left = None if task.max_matvecs is None else max(1, task.max_matvecs - products)
        outcome = drive(replace(task, max_matvecs=left), method, start)
        ritz, start = outcome.ritz, outcome.ritz.vectors
        products += ritz.matvecs
        missed, finished = None, True
        if ritz.converged and task.nroots < task.n_global:
            missed, finished = _search(operator, ritz, products, allows)
        if missed is None:
            ritz = replace(ritz, matvecs=products, converged=ritz.converged and finished)
            stopped = outcome.stopped if finished else "a limit in the search for a lower state"
            return Outcome(ritz, outcome.stats | {"numMatvecs": products}, stopped)
        start[-1] = missed if is_cupy(start) else device.to_host(missed)
        del missed


def _search(
    operator: ListOperator, ritz: Ritz, seed: int, allows: Callable[[], bool]
) -> curvature.Outcome:
    """From white noise, for a state that lies lower than the residuals can account for."""
    storage, runtime = operator.source, operator.source.runtime
    top, diagonal = float(ritz.values[-1]), operator.terms.diagonal(storage)
    margin = max(float(ritz.residual_norms.max()), _ROUNDING * (abs(top) or 1.0))
    mean = float(runtime.algebra.total([diagonal.values().sum()])[0]) / storage.dimension
    least = max(margin, _LEAST_GAP * (mean - top))

    def precondition(r: Array, out: Array, shift: float) -> None:
        diagonal.divide(r, out, shift, least)

    problem = Eigenproblem(runtime.algebra, storage.dimension, operator.apply, precondition)
    roots = ritz.vectors if is_cupy(ritz.vectors) else runtime.device.upload(ritz.vectors)
    noise = storage.empty()
    storage.noise(np.random.default_rng(seed), noise)
    depth = curvature.white_depth(curvature.LIST_CHANCE, storage.dimension)
    return curvature.look_below(problem, roots, top - margin, noise, depth, allows)
