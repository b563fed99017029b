"""Looking in one sector for a state below the highest root found.

Converging one root after another can lose a close neighbour, and a sector without roots has not
been tried at all. `eigen/curvature.py` has the test; here are its random vector and its depth.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.eigen.curvature import Outcome, look_below, within_limit
from fulqrum_gpu.methods.cheap_search import CheapSearch
from fulqrum_gpu.methods.sector import Sector
from fulqrum_gpu.methods.start import admix

_CLEAR_GAIN = 2.0  # times the energy that the roots gained outside the P-space
# The largest share of a lower state that can go unnoticed, where the spectrum is crowded and where
# it is clear. Between the two it follows the weight of a root's leading determinant, since a root
# that needs several determinants has rivals that the P-space can lack.
_CROWDED_SHARE, _CLEAR_SHARE = 5e-4, 5e-2
CROWDED_WEIGHT, _CLEAR_WEIGHT = 0.5, 0.9
_NOISE = 2.0  # about the norm of the mixture of P-space states
_MARGIN = 0.01  # times the tolerance: a state closer than this to the highest root equals it

#: Whether a further product that counts so much may be made. Collective.
Allowance = Callable[[float], bool]


class Roots(NamedTuple):
    """What the roots found say of the states that may have been missed."""

    level: float  # just below the highest root
    gained: float  # the most that a root lies below its P-space value
    leading: float  # the least weight of a root's leading determinant
    lowest: float

    @classmethod
    def of(cls, sectors: list[Sector], tol: float) -> "Roots":
        """Collective."""
        values = [measure.value for sector in sectors for measure in sector.measured()]
        top = max(values)
        gains = [gain for sector in sectors for gain in sector.gains()]
        leading = min(sector.leading_weight() for sector in sectors)
        level = top - max(_MARGIN * tol, 1e-11 * abs(top))
        return cls(level, max(gains, default=np.inf), leading, min(values))

    @property
    def crowded(self) -> bool:
        """Whether a root needs several determinants, so that its rivals may need other strings."""
        return self.leading < CROWDED_WEIGHT

    def depth(self, sector: Sector) -> float | None:
        """The share of a lower state that may go unnoticed there; None if it needs no search."""
        if sector.irreps > 1:  # they share one P-space and one random vector
            return _CROWDED_SHARE / math.sqrt(sector.irreps)
        next_level = sector.next_level(sector.count)
        if next_level == np.inf or next_level - _CLEAR_GAIN * self.gained <= self.level:
            return _CROWDED_SHARE
        if not sector.admixed:
            return _CROWDED_SHARE
        if sector.count and self.leading >= _CLEAR_WEIGHT:
            return None
        shares = np.log([_CROWDED_SHARE, _CLEAR_SHARE])
        return float(np.exp(np.interp(self.leading, [CROWDED_WEIGHT, _CLEAR_WEIGHT], shares)))


def look_up(sector: Sector, level: float) -> Outcome:
    """The answer for a sector whose states the P-space has exactly."""
    if sector.next_level(sector.count) >= level:
        return Outcome(None, True)
    missed = sector.storage.empty()
    sector.pspace.write_state(sector.count, missed)
    return Outcome(missed, True)


def search_below(
    sector: Sector, roots: Roots, depth: float, allows: Allowance, margin: float
) -> Outcome:
    """Collective. Go on until the residual has shrunk to `depth` times the first.

    Cheap products look below the level plus `margin`; with an infinite one they are not used.
    """
    if margin < np.inf and (outcome := _search_cheaply(sector, roots, depth, allows, margin)):
        return outcome
    return _search_exactly(sector, _right_hand_side(sector), roots.level, depth, allows)


def search_from_noise(sector: Sector, roots: Roots, depth: float, allows: Allowance) -> Outcome:
    """Collective. As `search_below`, from white noise and in FP64."""
    noise = sector.storage.empty()
    sector.storage.noise(np.random.default_rng(sector.tally.products), noise)
    return _search_exactly(sector, noise, roots.level, depth, allows)


def is_clear(sector: Sector, roots: Roots, depth: float, allows: Allowance) -> bool:
    """Collective. The same for a level that is far above the roots, where any doubt means no."""
    if not sector.cheap:
        outcome = _search_exactly(sector, _right_hand_side(sector), roots.level, depth, allows)
        return outcome.finished and outcome.missed is None
    search = CheapSearch(sector, roots.level, roots.lowest, _right_hand_side(sector))
    return search.run(depth, within_limit(partial(allows, sector.share))) == "clear"


def _right_hand_side(sector: Sector) -> Array:
    x = sector.storage.empty()
    sector.storage.runtime.device.zero(x)
    admix(sector, np.random.default_rng(sector.tally.products), x, 1.0, 0, _NOISE)
    return x


def _search_cheaply(
    sector: Sector, roots: Roots, depth: float, allows: Allowance, margin: float
) -> Outcome | None:
    """None if a state lies too close to the level for cheap products to tell."""
    runtime = sector.storage.runtime
    search = CheapSearch(sector, roots.level + margin, roots.lowest, _right_hand_side(sector))
    verdict = search.run(depth, within_limit(partial(allows, sector.share)))
    if verdict == "clear":
        return Outcome(None, True)
    if not allows(sector.share):
        return Outcome(None, False)
    algebra, direction = runtime.algebra, search.direction()
    del search
    algebra.remove(sector.vectors, direction)
    if norm := algebra.norm(direction):
        algebra.scale(direction, 1 / norm)
        product = sector.storage.empty()
        sector.hamiltonian.apply(direction, product, sector.share)
        if algebra.dot(direction, product) <= roots.level:
            return Outcome(direction, True)
    return None


def _search_exactly(
    sector: Sector, residual: Array, level: float, depth: float, allows: Allowance
) -> Outcome:
    """`residual` begins as the right-hand side."""
    problem, may_go_on = sector.eigenproblem(sector.share), partial(allows, sector.share)
    return look_below(problem, sector.vectors, level, residual, depth, may_go_on)
