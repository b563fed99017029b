"""Whether a state lies below a level, beside the roots that have been found.

None does exactly if A - level is positive definite beside the roots, which conjugate gradients test
on a random right-hand side. Either a direction of negative curvature turns up, which is the start
of a missed state, or the residual shrinks. Its share along such a direction cannot shrink, so that
share was small from the beginning.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.eigen.problem import Eigenproblem

_MOST_PRODUCTS = 1000
#: Searches from white noise: about the chance that a lower state goes unnoticed, whatever its kind.
LIST_CHANCE, THOROUGH_CHANCE = 1e-3, 1e-4


class Outcome(NamedTuple):
    """A vector with an energy below the level, or None; and whether the search came to an end."""

    missed: Array | None
    finished: bool


def white_depth(chance: float, dimension: int) -> float:
    """Any state has a share of about 1 / sqrt(dimension) of white noise, and seldom far less."""
    return chance / math.sqrt(dimension)


def within_limit(allows: Callable[[], bool]) -> Callable[[int], bool]:
    """Whether a search may make its n-th product, by its own limit and then by `allows`."""
    return lambda n: n <= _MOST_PRODUCTS and allows()


def look_below(
    problem: Eigenproblem,
    roots: Array,
    level: float,
    residual: Array,
    depth: float,
    allows: Callable[[], bool],
) -> Outcome:
    """Collective. Go on until `residual`, the right-hand side, has shrunk to `depth` times itself.

    `roots` are orthonormal rows, and `allows` says whether a further product may be made.
    """
    algebra, precondition = problem.algebra, problem.precondition
    assert precondition is not None
    direction, work = (algebra.device.empty(len(residual)) for _ in range(2))
    may_make = within_limit(allows)
    squares: list[float] = []
    while True:
        algebra.remove(roots, residual)
        precondition(residual, work, level)
        algebra.remove(roots, work)
        squares.append(algebra.dot(residual, work))
        if squares[-1] <= depth * depth * squares[0]:
            return Outcome(None, True)
        if not may_make(len(squares)):
            return Outcome(None, False)
        kept = squares[-1] / squares[-2] if len(squares) > 1 else 0.0
        algebra.add(1.0, work, direction, keep=kept)
        problem.apply(direction, work)
        algebra.add(-level, direction, work)
        curvature = algebra.dot(direction, work)
        if curvature <= 0:
            algebra.scale(direction, 1 / algebra.norm(direction))
            return Outcome(direction, True)
        algebra.add(-squares[-1] / curvature, work, residual)
