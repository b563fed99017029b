"""Davidson's method with locally optimal restarts, GD+k, entirely on the device.

Roots are improved in turn, the lowest unconverged one first. A restart keeps the lowest Ritz
vectors and the current root's previous one. The method stops when every residual norm is below
`tol`, when `on_iteration` says so, at `max_matvecs` products, or when no new direction is left.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.linalg

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.eigen.ritz import Ritz
from fulqrum_gpu.solvers.target import Target

# A vector that shrinks more than this would magnify the basis's rounding errors from step to step,
# and is orthogonalised again.
_KEPT_NORM = 0.7
_LOST_NORM = 1e-10  # and one that shrinks more than this holds nothing new


def davidson_vectors(basis: int) -> int:
    """The blocks held: the basis and its products. Residuals use the next free basis vector."""
    return 2 * basis


class _Subspace:
    """Orthonormal vectors V, their products W, and the projection V H V."""

    def __init__(self, target: Target, vectors: Array) -> None:
        self.target, self.device, self.v = target, target.device, vectors
        self.w = self.device.empty(*vectors.shape)
        self.projection = np.zeros((len(vectors), len(vectors)))
        self.size = 0

    @property
    def spare(self) -> Array:
        return self.v[self.size]

    def extend(self) -> bool:
        """Take the spare vector in, unless it lies in the span already."""
        m, new, remaining = self.size, self.spare, 1.0
        while remaining > _LOST_NORM:
            *overlaps, square = self.target.dots(self.v[: m + 1], new)
            if square == 0:
                break
            kept = np.sqrt(max(0.0, 1 - np.square(overlaps).sum() / square))
            # The norm that is left follows from the overlaps, as long as little is lost.
            scale = 1 / (np.sqrt(square) * (kept if kept > _KEPT_NORM else 1.0))
            weights = np.append(np.negative(overlaps), 1.0) * scale
            self.device.combine(weights[None], self.v[: m + 1], new[None])
            if kept > _KEPT_NORM:
                self.target.apply(new, self.w[m])
                column = self.target.dots(self.v[: m + 1], self.w[m])
                self.projection[m, : m + 1] = self.projection[: m + 1, m] = column
                self.size += 1
                return True
            remaining *= min(_KEPT_NORM, self.target.norm(new))
        return False

    def ritz(self) -> tuple[np.ndarray, np.ndarray]:
        return scipy.linalg.eigh(self.projection[: self.size, : self.size])

    def residual(self, value: float, weights: np.ndarray) -> float:
        """Form a Ritz pair's residual in the spare vector, and give its norm."""
        m = self.size
        square = self.device.residual(weights, value, self.v[:m], self.w[:m], self.spare)
        return math.sqrt(self.target.total([square])[0])

    def rotate(self, columns: np.ndarray) -> None:
        """Keep only the orthonormal combinations `columns`."""
        m, kept = columns.shape
        for vectors in (self.v, self.w):
            self.device.combine(columns.T, vectors[:m], vectors[:kept])
        self.projection[:kept, :kept] = columns.T @ self.projection[:m, :m] @ columns
        self.size = kept


def run_davidson(
    target: Target,
    precondition: Callable[[Array, Array, float], None],
    vectors: Array,
    *,
    nroots: int,
    tol: float,
    max_matvecs: int | None,
    on_iteration: Callable[[int, np.ndarray, np.ndarray], bool],
) -> Ritz:
    """`vectors` is room for the basis, at least nroots + 2 rows, whose first hold the start."""
    space, basis, first = _Subspace(target, vectors), len(vectors), target.matvecs
    for _ in range(nroots):
        if not space.extend():
            raise RuntimeError("the starting vectors are linearly dependent")
    norms = np.full(nroots, np.inf)
    root, previous = 0, np.zeros(0)
    while True:
        values, ritz = space.ritz()
        if space.size == basis:
            kept = ritz[:, : nroots + (basis - nroots) // 3]
            space.rotate(np.linalg.qr(np.column_stack([kept, np.append(previous, 0.0)]))[0])
            values, ritz = space.ritz()
        # Convergence takes one unbroken round of all roots, since a new lower state renumbers them.
        for _ in range(nroots):
            norms[root] = space.residual(values[root], ritz[:, root])
            if norms[root] >= tol:
                break
            root = (root + 1) % nroots
        converged, matvecs = bool(norms[root] < tol and norms.max() < tol), target.matvecs - first
        stop = on_iteration(matvecs, values[:nroots], norms)
        if converged or stop or (max_matvecs is not None and matvecs >= max_matvecs):
            break
        previous = ritz[:, root]
        precondition(space.spare, space.spare, values[root])
        if not space.extend():
            space.residual(values[root], previous)
            if not space.extend():
                break
    target.device.combine(ritz[:, :nroots].T, vectors[: space.size], vectors[:nroots])
    return Ritz(values[:nroots], vectors[:nroots], norms, matvecs, converged)
