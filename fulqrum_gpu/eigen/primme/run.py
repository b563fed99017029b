"""PRIMME as a solver behind `solve()`: the lowest roots by Davidson's method, GD+k."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fulqrum_gpu.eigen.primme.callbacks import Problem, Progress
from fulqrum_gpu.eigen.primme.device import slab_rows
from fulqrum_gpu.eigen.primme.driver import Method, drive
from fulqrum_gpu.eigen.primme.stopping import Rule
from fulqrum_gpu.eigen.ritz import Ritz
from fulqrum_gpu.parallel.team import Team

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


def run_primme(
    team: Team,
    apply: Callable[[Any, Any], Any],
    precondition: Callable[[Any, Any, float], Any] | None,
    start: Any,
    *,
    n_global: int,
    nroots: int,
    tol: float,
    basis: int,
    max_matvecs: int | None,
    on_iteration: Callable[[int, np.ndarray, np.ndarray], bool] | None,
) -> Ritz:
    """Iterate until the `nroots` lowest pairs have residual norms below `tol`. Collective.

    `start` holds at least `nroots` rows and is overwritten; if it is a CuPy array the basis lives
    on the GPU. The basis is at least `nroots + 2` and at least the number of rows.
    `apply(x, y)` writes Hx to y, and `precondition(r, out, shift)` about (H - shift)^-1 r to out.
    With a small basis, excited states converge far better if that inverse is taken in magnitude.

    `on_iteration(matvecs, values, residual_norms)` follows each step on every rank; roots are
    taken in turn, and one not yet reached has an infinite residual. If it returns True, the solve
    ends after the product that is already under way. It also ends at `max_matvecs` (though every
    starting row is multiplied), on a stall, and at rounding level, always with the best pairs.
    """

    def observe(step: Progress) -> bool:
        return bool(on_iteration and on_iteration(step.matvecs, step.values, step.residual_norms))

    basis, restart, retain = _sizes(nroots, max(basis, len(start)))
    # Olsen's correction only costs products, since the preconditioner is positive definite.
    method = Method("PRIMME_GD_plusK", min(basis, n_global), min(restart, n_global), retain)
    problem = Problem(team, apply, precondition, n_global, nroots, Rule(tol), max_matvecs, observe)
    return drive(problem, method, start).ritz
