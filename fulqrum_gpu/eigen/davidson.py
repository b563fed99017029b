"""Davidson's method with locally optimal restarts, GD+k, entirely on the device.

Roots are improved in turn, the lowest unconverged one first. A restart keeps the lowest Ritz
vectors and the current root's previous one. The method also stops when no new direction is left.

Rank 0 alone calls LAPACK: on another processor it may give other signs, or turn degenerate vectors.
"""

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.eigen.problem import Eigenproblem, Goal, Ritz, Start

# A vector that shrinks more than this would magnify the basis's rounding errors from step to step,
# and is orthogonalised again.
_KEPT_NORM = 0.7
_LOST_NORM = 1e-10  # and one that shrinks more than this holds nothing new
_ROUNDING = 1e-13  # times the largest value: a residual that FP64 can always reach


def davidson_vectors(basis: int) -> int:
    """The vectors held: the basis and its products. Residuals use the next free basis vector."""
    return 2 * basis


class _Basis:
    """Orthonormal vectors V, their products W, and the projection V A V."""

    def __init__(self, problem: Eigenproblem, vectors: Array) -> None:
        self._apply = problem.apply
        self._algebra = problem.algebra
        self.v = vectors
        self.w = problem.algebra.device.empty(*vectors.shape, dtype=vectors.dtype)
        self.projection = np.zeros((len(vectors), len(vectors)))
        self.size = 0
        self.matvecs = 0

    @property
    def spare(self) -> Array:
        return self.v[self.size]

    def extend(self) -> bool:
        """Take the spare vector in, unless it lies in the span already."""
        algebra, m, new = self._algebra, self.size, self.spare
        remaining = 1.0
        while remaining > _LOST_NORM:
            *overlaps, square = algebra.dots(self.v[: m + 1], new)
            if square == 0:
                break
            kept = np.sqrt(max(0.0, 1 - np.square(overlaps).sum() / square))
            # The norm that is left follows from the overlaps, as long as little is lost.
            scale = 1 / (np.sqrt(square) * (kept if kept > _KEPT_NORM else 1.0))
            weights = np.append(np.negative(overlaps), 1.0) * scale
            algebra.combine(weights[None], self.v[: m + 1], new[None])
            if kept > _KEPT_NORM:
                self._apply(new, self.w[m])
                self.matvecs += 1
                column = algebra.dots(self.v[: m + 1], self.w[m])
                self.projection[m, : m + 1] = self.projection[: m + 1, m] = column
                self.size += 1
                return True
            remaining *= min(_KEPT_NORM, algebra.norm(new))
        return False

    def ritz(self) -> tuple[np.ndarray, np.ndarray]:
        projection = self.projection[: self.size, : self.size]
        return self._algebra.team.decided(lambda: np.linalg.eigh(projection))

    def residual(self, value: float, weights: np.ndarray) -> float:
        """Form a Ritz pair's residual in the spare vector, and give its norm."""
        m = self.size
        return self._algebra.residual(weights, value, self.v[:m], self.w[:m], self.spare)

    def restart(self, spanning: np.ndarray) -> None:
        """Keep only the span of these combinations."""
        columns = self._algebra.team.decided(lambda: np.linalg.qr(spanning)[0])
        m, kept = columns.shape
        for vectors in (self.v, self.w):
            self._algebra.combine(columns.T, vectors[:m], vectors[:kept])
        self.projection[:kept, :kept] = columns.T @ self.projection[:m, :m] @ columns
        self.size = kept


def run_davidson(problem: Eigenproblem, start: Start, goal: Goal) -> Ritz:
    """An `Eigensolver`. The start has a row for each root; the basis is at least two longer."""
    device, nroots = problem.algebra.device, goal.nroots
    given = start()
    room = device.empty(max(goal.basis, nroots + 2), given.shape[1], dtype=given.dtype)
    room[:nroots] = given
    del given
    device.release()  # or the products could not have the start's memory
    ritz = _iterate(problem, _Basis(problem, room), goal)
    device.release()  # or a copy cut from the cached products would pin them all
    return Ritz(ritz.values, ritz.vectors.copy(), ritz.residual_norms, ritz.matvecs, ritz.converged)


def _iterate(problem: Eigenproblem, basis: _Basis, goal: Goal) -> Ritz:
    nroots, tol, room = goal.nroots, goal.tol, len(basis.v)
    for _ in range(nroots):
        if not basis.extend():
            raise RuntimeError("the starting vectors are linearly dependent")
    norms = np.full(nroots, np.inf)
    root = 0
    previous = np.zeros(0)
    while True:
        values, ritz = basis.ritz()
        if basis.size == room:
            kept = ritz[:, : nroots + (room - nroots) // 3]
            basis.restart(np.column_stack([kept, np.append(previous, 0.0)]))
            values, ritz = basis.ritz()
        # A root that rounding keeps from its tolerance waits until the others have come as far.
        for aim in sorted({tol, max(tol, _ROUNDING * np.abs(values).max())}, reverse=True):
            # It takes one unbroken round of all roots, since a new lower state renumbers them.
            for _ in range(nroots):
                norms[root] = basis.residual(values[root], ritz[:, root])
                if norms[root] >= aim:
                    break
                root = (root + 1) % nroots
            if norms[root] >= aim:
                break
        converged = bool(norms.max() < tol)
        stop = goal.on_iteration(basis.matvecs, values[:nroots], norms)
        spent = goal.max_matvecs is not None and basis.matvecs >= goal.max_matvecs
        if converged or stop or spent:
            break
        previous = ritz[:, root]
        if problem.precondition is not None:
            problem.precondition(basis.spare, basis.spare, values[root])
        if not basis.extend():
            basis.residual(values[root], previous)
            if not basis.extend():
                break
    problem.algebra.combine(ritz[:, :nroots].T, basis.v[: basis.size], basis.v[:nroots])
    return Ritz(values[:nroots], basis.v[:nroots], norms, basis.matvecs, converged)
