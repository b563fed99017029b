"""Linear algebra on vectors that are spread over the ranks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.devices.base import Array, Device
from fulqrum_gpu.parallel.team import Team


def plain_product(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """weights @ rows for a small matrix. Unlike BLAS, it gives the same bits on any processor."""
    return (weights[:, None] * rows).sum(axis=0)


def plain_norm(values: np.ndarray) -> np.ndarray:
    """The norm of a short vector, or of each column, with the same bits on any processor."""
    return np.sqrt(np.square(values).sum(axis=0))


@dataclass(frozen=True)
class Algebra:
    """Each rank has a flat part of every vector; a set of vectors is the rows of a matrix.

    Whatever gives a number is collective, and raises FloatingPointError unless it is finite.
    """

    team: Team
    device: Device

    def total(self, parts: ArrayLike) -> np.ndarray:
        """The sum over all ranks."""
        values = self.team.sum(parts)
        if not np.isfinite(values).all():
            raise FloatingPointError(
                "non-finite numbers (NaN or overflow) appeared; check the scale of the integrals"
            )
        return values

    def dots(self, vectors: Array, x: Array) -> np.ndarray:
        """vectors @ x."""
        return self.total(self.device.vectors.dots(vectors, x))

    def dot(self, x: Array, y: Array) -> float:
        """x @ y."""
        return float(self.dots(x[None], y)[0])

    def norm(self, x: Array) -> float:
        """The square root of x @ x."""
        return math.sqrt(self.dot(x, x))

    def combine(self, weights: ArrayLike, vectors: Array, out: Array) -> None:
        """out = weights @ vectors; `out` may be rows of `vectors`."""
        self.device.vectors.combine(weights, vectors, out)

    def add(self, weight: float, x: Array, y: Array, *, keep: float = 1.0) -> None:
        """y = keep y + weight x. With `keep` 0, y is not read."""
        self.device.vectors.add(weight, x, y, keep)

    def scale(self, x: Array, factor: float) -> None:
        """x *= factor."""
        self.add(factor, x, x, keep=0.0)

    def remove(self, vectors: Array, x: Array) -> None:
        """Make x orthogonal to the orthonormal `vectors`."""
        if len(vectors):
            self.device.vectors.combine(-self.dots(vectors, x)[None], vectors, x[None], 1.0)

    def residual(
        self, weights: np.ndarray, value: float, vectors: Array, products: Array, out: Array
    ) -> float:
        """out = weights @ (products - value vectors); gives its norm."""
        square = self.device.vectors.residual(weights, value, vectors, products, out)
        return math.sqrt(self.total([square])[0])
