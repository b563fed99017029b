"""Looking for a state below the highest root found.

Converging one root after another can lose the trace of a close neighbour, and a branch without
roots has not been tried at all. No state was missed exactly if H - top is positive definite beside
the roots found, which conjugate gradients test on a random right-hand side. Either a direction of
negative curvature turns up, which is the start of a missed state, or the residual shrinks. Its
share along such a direction cannot shrink, so that share was small from the beginning.
"""

from collections.abc import Callable
from itertools import chain

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.solvers.branch import Branch
from fulqrum_gpu.solvers.start import add_traces

_CLEAR_GAIN = 2.0  # times the energy that the roots gained outside the core
# The largest share of a lower state that can go unnoticed, where the spectrum is crowded and where
# it is clear. Between the two it follows the weight of a root's leading determinant, since a root
# that needs several determinants has rivals that the core can lack.
_CROWDED_TRACE, _CLEAR_TRACE = 5e-4, 5e-2
_CROWDED_WEIGHT, _CLEAR_WEIGHT = 0.5, 0.9
_NOISE = 2.0  # about the norm of the mixture of core states
_MARGIN = 0.01  # times the tolerance: a state closer than this to the highest root equals it
_MOST_PRODUCTS = 1000


def trace_to_seek(branches: list[Branch], branch: Branch, top: float) -> float | None:
    """How closely the branch must be searched, or None if it need not be. Collective."""
    core, count = branch.core, len(branch.vectors)
    if core.complete or count >= branch.target.space.dimension:
        return None
    pairs = (zip(b.core.values, b.measured().values, strict=False) for b in branches)
    gained = max((before - after for before, after in chain(*pairs)), default=np.inf)
    if count >= len(core.values) or core.values[count] - _CLEAR_GAIN * gained <= top:
        return _CROWDED_TRACE
    leading = min(np.max(b.core.read(x) ** 2, initial=0) for b in branches for x in b.vectors)
    if count and leading >= _CLEAR_WEIGHT:
        return None
    traces = np.log([_CROWDED_TRACE, _CLEAR_TRACE])
    return float(np.exp(np.interp(leading, [_CROWDED_WEIGHT, _CLEAR_WEIGHT], traces)))


def search_below(
    branch: Branch,
    top: float,
    trace: float,
    *,
    tol: float,
    max_matvecs: int | None,
    interrupted: Callable[[], bool],
) -> tuple[Array | None, bool]:
    """Collective. A vector with an energy below `top`, or None, and whether the search finished."""
    target, core, device = branch.target, branch.core, branch.target.device
    level = top - max(_MARGIN * tol, 1e-11 * abs(top))
    residual = target.space.empty()
    device.zero(residual)
    rng = np.random.default_rng(target.matvecs)
    add_traces(branch, rng, residual, 1.0, len(branch.vectors), _NOISE)
    direction, work, first, previous = target.space.empty(), target.space.empty(), 0.0, 0.0
    products = _MOST_PRODUCTS if max_matvecs is None else min(max_matvecs, _MOST_PRODUCTS)
    while True:
        target.remove(branch.vectors, residual)
        core.precondition(residual, work, level)
        target.remove(branch.vectors, work)
        square = target.dots(residual[None], work)[0]
        first = first or square
        if square <= trace**2 * first:
            return None, True
        if (products := products - 1) < 0 or interrupted():
            return None, False
        device.combine([[1.0]], work[None], direction[None], previous and square / previous)
        target.apply(direction, work)
        device.combine([[-level]], direction[None], work[None], 1.0)
        curvature, previous = target.dots(direction[None], work)[0], square
        if curvature <= 0:
            target.scale(direction, 1 / target.norm(direction))
            return direction, True
        device.combine([[-square / curvature]], work[None], residual[None], 1.0)
