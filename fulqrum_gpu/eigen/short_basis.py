"""The basis of the mixed-precision Davidson: roots in FP64, and short corrections to them.

With X the roots and V the corrections, all orthonormal, and B = factor (A - shift), it holds

    B X = X P + R    from exact products, with P = X^T B X in FP64 and R short,
    B V = W          from cheap products.

R is as small as the residual, so rounding it costs only a share of that. The error of a Ritz pair's
residual is therefore in proportion to the corrections in it, and vanishes with them.

Rank 0 alone calls LAPACK. All ranks use P and the norms, so those never pass through BLAS.
"""

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.eigen.problem import CheapProblem, Eigenproblem
from fulqrum_gpu.parallel.algebra import plain_norm, plain_product
from fulqrum_gpu.parallel.short_algebra import LARGEST

# A vector that shrinks more than this would magnify the basis's rounding errors from step to step,
# and is orthogonalised again.
_KEPT_NORM = 0.7
_STRAY = 0.1  # the share of a residual that may lie within the basis


def _orthonormalising(overlaps: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights that make vectors with these overlaps orthonormal, and their condition number."""
    try:
        triangle = np.linalg.cholesky(overlaps)
    except np.linalg.LinAlgError:
        raise RuntimeError("the starting vectors are linearly dependent") from None
    return np.linalg.inv(triangle), float(np.linalg.cond(triangle))


class ShortBasis:
    """`vectors[i]` and `products[i]` are neighbouring rows of one array.

    The first `count` pairs are the roots, rounded, and their R, normalised. During exact products
    the last rows are lent out as an FP64 vector.
    """

    def __init__(self, problem: Eigenproblem, cheap: CheapProblem, roots: Array, room: int) -> None:
        self._problem = problem
        self._cheap = cheap
        self._algebra = cheap.algebra
        self._team = problem.algebra.team
        self.roots = roots
        self.count = self.size = len(roots)
        self.room = room
        self._rows = cheap.algebra.zeros(2 * room)
        self.vectors, self.products = self._rows[0::2], self._rows[1::2]
        self.projection = np.zeros((room, room))
        self._lent = DOUBLE.itemsize // self._rows.itemsize  # rows
        #: The norm of each root's R, and then of each W.
        self.norms = np.zeros(room)
        self.matvecs = 0

    @property
    def spare(self) -> Array:
        """The next vector."""
        return self.vectors[self.size]

    def ritz(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues of B within the basis, and their weights in columns."""
        projection = self.projection[: self.size, : self.size]
        return self._team.decided(lambda: np.linalg.eigh(projection))

    def _of_vectors(self, columns: np.ndarray) -> np.ndarray:
        """The weights on the rows that give these combinations of the vectors."""
        weights = np.zeros((columns.shape[1], 2 * len(columns)))
        weights[:, 0::2] = columns.T
        return weights

    def _of_products(self, columns: np.ndarray) -> np.ndarray:
        """The same for their products."""
        k, weights = self.count, np.zeros((columns.shape[1], 2 * len(columns)))
        weights[:, 1::2] = columns.T
        weights[:, 1 : 2 * k : 2] *= self.norms[:k]
        for row, of_roots in zip(weights, columns[:k].T, strict=True):
            row[0 : 2 * k : 2] = plain_product(of_roots, self.projection[:k, :k])
        return weights

    def residual(self, value: float, weights: np.ndarray) -> tuple[float, float]:
        """Form a multiple of a Ritz pair's residual in the spare vector.

        Gives the residual's norm, and that of the multiple.
        """
        m, column = self.size, weights[:, None]
        on_rows = self._of_products(column) - value * self._of_vectors(column)
        norms = np.ones(2 * m)
        norms[2 * self.count + 1 :: 2] = self.norms[self.count : m]
        gain = LARGEST / (float((np.abs(on_rows[0]) * norms).sum()) or 1.0)
        self._algebra.combine(gain * on_rows, self._rows[: 2 * m], self.spare[None])
        # What lies within the basis is rounding error, which no step can remove.
        *overlaps, square = self._algebra.dots(self.vectors[: m + 1], self.spare)
        if np.square(overlaps).sum() > _STRAY**2 * square:
            weights = np.append(np.negative(overlaps), 1.0)
            self._algebra.combine(weights[None], self.vectors[: m + 1], self.spare[None])
            (square,) = self._algebra.dots(self.spare[None], self.spare)
        norm = float(np.sqrt(square))
        return norm / gain, norm

    def extend(self) -> bool:
        """Take the spare vector in, unless rounding is all that it adds to the span."""
        algebra, m, new = self._algebra, self.size, self.spare
        remaining = 1.0
        while remaining > algebra.short.error:
            *overlaps, square = algebra.dots(self.vectors[: m + 1], new)
            if square == 0:
                break
            kept = np.sqrt(max(0.0, 1 - np.square(overlaps).sum() / square))
            scale = 1 / (np.sqrt(square) * max(kept, algebra.short.error))
            weights = np.append(np.negative(overlaps), 1.0) * scale
            algebra.combine(weights[None], self.vectors[: m + 1], new[None])
            if kept > _KEPT_NORM:
                self._multiply(m)
                column = algebra.dots(self.vectors[: m + 1], self.products[m])
                self.projection[m, : m + 1] = self.projection[: m + 1, m] = column
                self._couple(m)
                self.size += 1
                return True
            remaining *= kept
        return False

    def _multiply(self, i: int) -> None:
        self._cheap.apply(self.vectors[i], self.products[i])
        self.matvecs += 1
        self.norms[i] = self._algebra.norm(self.products[i])

    def _couple(self, i: int) -> None:
        """X^T B v = R^T v, which unlike X^T W is accurate however small it gets."""
        k = self.count
        column = self.norms[:k] * self._algebra.dots(self.products[:k], self.vectors[i])
        self.projection[i, :k] = self.projection[:k, i] = column

    def _keep(self, columns: np.ndarray) -> None:
        """Make these orthonormal combinations the corrections."""
        k, m, size = self.count, self.size, self.count + columns.shape[1]
        weights = np.empty((2 * columns.shape[1], 2 * m))
        weights[0::2], weights[1::2] = self._of_vectors(columns), self._of_products(columns)
        self._algebra.combine(weights, self._rows[: 2 * m], self._rows[2 * k : 2 * size])
        turn = np.column_stack([np.eye(m, k), columns])
        turned = turn.T @ self.projection[:m, :m] @ columns
        self.projection[:size, k:size], self.projection[k:size, :size] = turned, turned.T
        self.norms[k:size] = plain_norm(self.norms[:m, None] * columns)
        self.size = size

    def restart(self, columns: np.ndarray) -> np.ndarray:
        """Keep the roots, and the corrections that are in these combinations.

        Gives the columns' weights in the new basis.
        """
        k = self.count
        kept, weights = self._team.decided(lambda: np.linalg.qr(columns[k:]))
        self._keep(np.pad(kept, ((k, 0), (0, 0))))
        return np.vstack([columns[:k], weights])

    def advance(self, ritz: np.ndarray, others: np.ndarray) -> None:
        """Make the Ritz vectors the roots, and keep as many `others` as there is room for.

        The roots are then to be multiplied. An error leaves them valid.
        """
        k, m, exact = self.count, self.size, self._problem.algebra
        exact.combine(ritz[:k].T, self.roots, self.roots)
        for root, weights in zip(self.roots, ritz[k:].T, strict=True):
            if norm := float(plain_norm(weights)):
                self._algebra.combine(weights[None] / norm, self.vectors[k:m], self.spare[None])
                self._algebra.widen(norm, self.spare, root)
        most, spanning = self.room - self._lent // 2, np.column_stack([ritz, others])
        self._keep(self._team.decided(lambda: np.linalg.qr(spanning)[0][:, k:most]))

    def _orthonormalise(self) -> None:
        exact = self._problem.algebra
        overlaps = np.array([exact.dots(self.roots, root) for root in self.roots])
        weights, condition = self._team.decided(lambda: _orthonormalising(overlaps))
        exact.combine(weights, self.roots, self.roots)
        if condition > 2:  # its square has multiplied the rounding errors
            self._orthonormalise()

    def multiply_exactly(self) -> tuple[np.ndarray, np.ndarray]:
        """Each root's value of A and residual norm, all in FP64."""
        k, exact, cheap = self.count, self._problem.algebra, self._cheap
        self._orthonormalise()
        work = self._rows[-self._lent :].reshape(-1).view(DOUBLE)[: self.roots.shape[1]]
        matrix, outside = np.empty((k, k)), np.empty(k)
        for i, root in enumerate(self.roots):
            self._problem.apply(root, work)
            self.matvecs += 1
            matrix[i] = exact.dots(self.roots, work)
            exact.device.vectors.combine(-matrix[i][None], self.roots, work[None], 1.0)
            outside[i] = exact.norm(work)
            self._algebra.narrow(1 / (outside[i] or 1.0), work, self.products[i])
            self._algebra.narrow(1.0, root, self.vectors[i])
        values = matrix.diagonal().copy()
        self.projection[:k, :k] = cheap.factor * ((matrix + matrix.T) / 2 - cheap.shift * np.eye(k))
        self.norms[:k] = cheap.factor * outside
        for i in range(k, self.size):
            self._couple(i)
        return values, plain_norm(np.vstack([outside, matrix.T - np.diag(values)]))

    def multiply_cheaply(self) -> None:
        """The same for a start that is far from converged, with no FP64 product."""
        k, algebra = self.count, self._algebra
        self._orthonormalise()
        for i, root in enumerate(self.roots):
            algebra.narrow(1.0, root, self.vectors[i])
        for i in range(k):
            self._multiply(i)
            self.projection[i, :k] = algebra.dots(self.vectors[:k], self.products[i])
            gain = 1 / (self.norms[i] or 1.0)
            weights = self._of_vectors(-self.projection[i, :k, None])
            weights[0, 2 * i + 1] = 1.0
            algebra.combine(gain * weights, self._rows[: 2 * k], self.products[i][None])
        self.projection[:k, :k] = (self.projection[:k, :k] + self.projection[:k, :k].T) / 2
