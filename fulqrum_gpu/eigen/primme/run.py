"""PRIMME as a solver behind `solve()`: the lowest roots by Davidson's method, GD+k."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fulqrum_gpu.eigen.primme.callbacks import OuterStep, Task
from fulqrum_gpu.eigen.primme.device import slab_rows
from fulqrum_gpu.eigen.primme.driver import Method, drive
from fulqrum_gpu.eigen.primme.stopping import Rule
from fulqrum_gpu.eigen.problem import Eigenproblem, Goal, Ritz, Start

_HOST_SLAB_ROWS = 512  # as in bridge/settings.h


def _sizes(nroots: int, basis: int) -> tuple[int, int, int]:
    """The basis, and how many Ritz vectors and previous ones a restart keeps."""
    basis = max(basis, nroots + 2)
    restart = nroots + (basis - nroots) // 3
    return basis, restart, min(nroots, 2, basis - restart - 1)


def primme_vectors(nroots: int, basis: int, n_local: int, gpu: bool) -> float:
    """The most local vectors that `run_primme` holds, with a start of `nroots` rows.

    These are the basis, its products, the start, and the larger of two scratch areas: one vector,
    or the slabs in which a restart forms the kept vectors and their products.
    """
    basis, restart, retain = _sizes(nroots, basis)
    rows = slab_rows(n_local, basis) if gpu else _HOST_SLAB_ROWS
    kept = max(restart + retain, basis - 1)  # a solve that ends between restarts keeps them all
    return 2 * basis + nroots + max(1.0, 2 * kept * min(1.0, rows / max(n_local, 1)))


def run_primme(problem: Eigenproblem, start: Start, goal: Goal) -> Ritz:
    """An `Eigensolver`, whose basis lives where the start does and has at least as many rows.

    Asked to stop, it ends after the product that is already under way. It also ends on a stall and
    at rounding level, always with the best pairs.
    """

    def observe(step: OuterStep) -> bool:
        return goal.on_iteration(step.matvecs, step.values, step.residual_norms)

    vectors, n = start(), problem.dimension
    basis, restart, retain = _sizes(goal.nroots, max(goal.basis, len(vectors)))
    # Olsen's correction only costs products, since the preconditioner is positive definite.
    method = Method("PRIMME_GD_plusK", min(basis, n), min(restart, n), retain)
    task = Task(
        team=problem.algebra.team,
        apply=problem.apply,
        precondition=problem.precondition,
        n_global=n,
        nroots=goal.nroots,
        rule=Rule(goal.tol),
        max_matvecs=goal.max_matvecs,
        observe=observe,
    )
    return drive(task, method, vectors).ritz


def run_primme_on_host(problem: Eigenproblem, start: Start, goal: Goal) -> Ritz:
    """The same with the basis in host memory, while the operator works on a GPU."""
    device, on_device = problem.algebra.device, problem.precondition

    def apply(x: np.ndarray, y: np.ndarray) -> None:
        product = device.empty(len(x))
        problem.apply(device.xp.asarray(x), product)
        y[:] = device.to_host(product)

    def precondition(r: np.ndarray, out: np.ndarray, shift: float) -> None:
        vector = device.xp.array(r)
        if on_device is not None:
            on_device(vector, vector, shift)
        out[:] = device.to_host(vector)

    on_host = replace(problem, apply=apply, precondition=precondition)
    ritz = run_primme(on_host, lambda: device.to_host(start()), goal)
    return replace(ritz, vectors=device.xp.asarray(ritz.vectors))
