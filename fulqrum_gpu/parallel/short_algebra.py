"""Linear algebra on short vectors that are spread over the ranks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.devices.short import Short
from fulqrum_gpu.parallel.algebra import Algebra
from fulqrum_gpu.tables.moves import Rows

#: A short vector is stored times this, so that one of norm 1 suits the range of FP16 at any length.
UNIT = 512.0
#: The largest norm that a short vector may have; its elements then cannot overflow.
LARGEST = 32.0


@dataclass(frozen=True)
class ShortAlgebra:
    """As `Algebra`. Norms should lie between about 1/1000 and `LARGEST`."""

    exact: Algebra
    short: Short
    size: int  # of this rank's part, with its gaps
    rows: Rows
    exact_rows: Rows

    def zeros(self, count: int) -> Array:
        """So many vectors, as rows."""
        return self.exact.device.zeros(count, self.size, dtype=self.short.dtype)

    def dots(self, vectors: Array, x: Array) -> np.ndarray:
        """vectors @ x."""
        return self.exact.total(self.short.vectors.dots(vectors, x)) / UNIT**2

    def norm(self, x: Array) -> float:
        """The square root of x @ x."""
        return math.sqrt(self.dots(x[None], x)[0])

    def combine(self, weights: ArrayLike, vectors: Array, out: Array) -> None:
        """out = weights @ vectors; `out` may be rows of `vectors`. Weights of 0 read nothing."""
        self.short.vectors.combine(weights, vectors, out)

    def narrow(self, factor: float, x: Array, out: Array) -> None:
        """The short vector out, whose gaps are empty, = factor * the FP64 vector x."""
        self.short.vectors.narrow(factor * UNIT, x, self.exact_rows, out, self.rows)

    def widen(self, factor: float, x: Array, out: Array) -> None:
        """The FP64 vector out += factor * the short vector x."""
        self.short.vectors.widen(factor / UNIT, x, self.rows, out, self.exact_rows)
