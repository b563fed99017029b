"""The conjugate gradients of methods/search.py on short vectors.

Rounding can lift a state over the level, so the search leaves two margins:

- The level is raised by twice the error of a root's cheap product. That error is largest where a
  leading determinant sums thousands of small terms, and a missed state will be of the same kind.
- The diagonal is lowered by a share of |D - level|. For any state, its mean is about as large as
  what the off-diagonal terms, which are rounded, give to the energy.

A sector that is then still positive definite is clear. Negative curvature proves nothing by itself.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.methods.sector import Sector
from fulqrum_gpu.parallel.short_algebra import LARGEST

_MARGIN = 2.0  # times the error of a root's product
_UNDERFLOW = 3e-3  # times the device's error: what the scaled operator loses below FP16's range

Verdict = Literal["clear", "doubtful", "stopped"]


def rounding_margin(sector: Sector) -> float:
    """Collective. The first margin, from the sector's lowest root, whose exact product is known."""
    cheap = sector.cheap_problem(sector.measured()[0].value, sector.share)
    x, y = cheap.algebra.zeros(2)
    cheap.algebra.narrow(1.0, sector.vectors[0], x)
    cheap.apply(x, y)
    try:
        return _MARGIN * cheap.algebra.norm(y) / cheap.factor
    except FloatingPointError:
        return math.inf


class CheapSearch:
    """One search. Its rows are the roots, the residual r, the direction p, and a work vector z.

    All are kept near the norm 1, and their true sizes on the host.
    """

    def __init__(self, sector: Sector, level: float, lowest: float, start: Array) -> None:
        """`lowest` is the lowest root's value, and `start` the right-hand side, in FP64."""
        runtime = sector.storage.runtime
        self._sector = sector
        self._slack = runtime.short.error
        self._level = level + self._slack * (abs(level - lowest) + sector.scale.least_gap)
        self._level += _UNDERFLOW * runtime.short.error / sector.cheap_operator().factor
        self._cheap = sector.cheap_problem(self._level, sector.share)
        self._algebra = self._cheap.algebra
        self._rows = self._algebra.zeros(sector.count + 3)
        for root, row in zip(sector.vectors, self._rows, strict=False):
            self._algebra.narrow(1.0, root, row)
        self._algebra.narrow(1 / runtime.algebra.norm(start), start, self._rows[-3])

    def run(self, depth: float, may_go_on: Callable[[int], bool]) -> Verdict:
        """Collective. `may_go_on` is asked before each product, with its number from 1."""
        try:
            return self._run(depth, may_go_on)
        except FloatingPointError:
            self._sector.storage.runtime.device.zero(self._rows)
            return "doubtful"

    def _run(self, depth: float, may_go_on: Callable[[int], bool]) -> Verdict:
        algebra, rows = self._algebra, self._rows
        r, p, z = rows[-3:]
        r_size, p_size = 1.0, 0.0
        squares: list[float] = []
        while True:
            *in_roots, square = algebra.dots(rows[:-2], r)
            norm = math.sqrt(max(square - np.square(in_roots).sum(), 1e-6 * square))
            if norm == 0:
                return "clear"
            algebra.combine([np.append(np.negative(in_roots), 1.0) / norm], rows[:-2], r[None])
            r_size *= norm

            self._cheap.precondition(r, z, self._level, LARGEST)
            *in_roots, rz, pz, zz = algebra.dots(rows, z)
            squares.append(r_size * r_size * rz)
            if squares[-1] <= depth * depth * squares[0]:
                return "clear"
            if not may_go_on(len(squares)):
                return "stopped"
            kept = p_size * squares[-1] / squares[-2] if len(squares) > 1 else 0.0
            p_size = math.sqrt(r_size * r_size * zz + 2 * r_size * kept * pz + kept * kept)
            weights = np.array([*(-r_size * np.array(in_roots)), 0.0, kept, r_size])
            algebra.combine([weights / p_size], rows, p[None])

            self._cheap.apply(p, z, self._slack)
            curvature, zz = algebra.dots(rows[-2:], z)
            if curvature <= 0:
                return "doubtful"
            step = squares[-1] / (p_size * curvature)
            most = (r_size + step * math.sqrt(zz)) / LARGEST
            algebra.combine([[r_size / most, 0.0, -step / most]], rows[-3:], r[None])
            r_size = most

    def direction(self) -> Array:
        """The last one, in FP64; zero after an overflow."""
        storage = self._sector.storage
        out = storage.runtime.device.zeros(storage.size)
        self._algebra.widen(1.0, self._rows[-2], out)
        return out
