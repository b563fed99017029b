"""Davidson's method in mixed precision: cheap products find corrections, and exact ones judge them.

A round improves the roots in a short basis, as eigen/davidson.py does, until their residuals pass
or sink into the cheap products' error. The corrections are then added in FP64, and an exact product
of each root gives its true value and residual, from which the next round goes on. Only those
figures are ever returned.
"""

from dataclasses import replace

import numpy as np

from fulqrum_gpu.eigen.problem import CheapProblem, Eigenproblem, Goal, Ritz, Start
from fulqrum_gpu.eigen.short_basis import ShortBasis
from fulqrum_gpu.parallel.algebra import plain_norm
from fulqrum_gpu.parallel.short_algebra import LARGEST

_AIM = 0.97  # of the tolerance, since a short residual's norm has three digits
_FIRST_NOISE = 0.2  # of the device's greatest error, until a round has shown the true one
_CHEAP_START = 0.3  # a start that was multiplied cheaply counts as a correction of this norm
_PATIENCE = 25  # steps for each root without progress, after which a round ends
_IDLE_ROUNDS = 3  # in a row that do not halve the residuals, after which it gives up


def least_mixed_basis(nroots: int) -> int:
    """The roots, a correction of each, the last direction and the next."""
    return 2 * nroots + 2


def mixed_vectors(nroots: int, basis: int, ratio: float) -> float:
    """The FP64 vectors' worth that it holds, where a short vector is `ratio` of one.

    Those are the roots, the basis with its products, and the diagonal.
    """
    return nroots + ratio * (2 * basis + 1)


def run_mixed(problem: Eigenproblem, start: Start, goal: Goal) -> Ritz:
    """An `Eigensolver` for a problem with cheap products. The start has a row for each root."""
    assert problem.cheap is not None
    roots, cheap = start(), problem.cheap()
    basis = ShortBasis(problem, cheap, roots, max(goal.basis, least_mixed_basis(goal.nroots)))
    try:
        return _Rounds(basis, cheap, goal).run()
    except FloatingPointError:  # in FP64 it will be met again, unless FP16's range was the cause
        unknown = np.full(goal.nroots, np.inf)
        return Ritz(unknown, roots, unknown, basis.matvecs, False, gave_up="they overflowed")


class _Rounds:
    """Norms and values are those of A, unless they are the basis's own."""

    def __init__(self, basis: ShortBasis, cheap: CheapProblem, goal: Goal) -> None:
        self._basis = basis
        self._cheap = cheap
        self._goal = goal
        self._stopped = False
        self._noise: float | None = None  # in a residual, for corrections of norm 1
        self._norms = np.full(goal.nroots, np.inf)
        self._root = 0

    def run(self) -> Ritz:
        basis, goal = self._basis, self._goal
        moved = None
        if goal.rough and not self._spent():
            basis.multiply_cheaply()
            moved = self._improve(_CHEAP_START)
        idle, best = 0, np.inf
        while True:
            values, norms = basis.multiply_exactly()
            if moved is not None:
                self._learn(norms, moved)
            self._norms = norms.copy()
            converged = bool(norms.max() < goal.tol)
            ritz = Ritz(values, basis.roots, norms, basis.matvecs, converged, exact=True)
            if self._stopped or self._report(values) or converged or self._spent():
                return ritz
            size = float(plain_norm(norms))
            idle, best = (0, size) if size < best / 2 else (idle + 1, best)
            if idle >= _IDLE_ROUNDS:
                return replace(ritz, gave_up=f"the residual stayed at {norms.max():.1e}")
            moved = self._improve(0.0)

    def _spent(self) -> bool:
        cap = self._goal.max_matvecs
        return cap is not None and self._basis.matvecs >= cap

    def _report(self, values: np.ndarray) -> bool:
        self._stopped = self._goal.on_iteration(self._basis.matvecs, values, self._norms)
        return self._stopped

    def _learn(self, norms: np.ndarray, moved: np.ndarray) -> None:
        """Take the noise from what the true residuals have beyond the expected ones."""
        known = np.isfinite(self._norms) & (moved > 0)
        excess = np.sqrt(np.maximum(norms[known] ** 2 - self._norms[known] ** 2, 0))
        self._noise = max(self._expected_noise() / 2, (excess / moved[known]).max(initial=0))

    def _expected_noise(self) -> float:
        if self._noise is not None:
            return self._noise
        basis, error = self._basis, self._cheap.algebra.short.error
        return _FIRST_NOISE * error * basis.norms[: basis.size].max() / self._cheap.factor

    def _aim(self, moved: float) -> float:
        """The residual below which more steps gain nothing, after corrections of this norm."""
        tol, noise = _AIM * self._goal.tol, self._expected_noise() * moved
        return max(noise, tol * np.sqrt(max(0.5, 1 - np.square(min(1.0, noise / tol)))))

    def _improve(self, least_move: float) -> np.ndarray:
        """One round. Gives the norm of each root's correction, and at least `least_move`."""
        basis, cheap, k = self._basis, self._cheap, self._goal.nroots
        extra = (basis.room - 2 * k - 1) // 3  # Ritz vectors that a restart keeps beside the roots'
        previous = np.zeros(0)
        waited, best = 0, np.full(k, np.inf)
        while True:
            values, ritz = basis.ritz()
            previous = np.pad(previous, (0, basis.size - len(previous)))
            if basis.size == basis.room:
                previous = basis.restart(np.column_stack([ritz[:, : k + extra], previous]))[:, -1]
                values, ritz = basis.ritz()
            moved = np.maximum(plain_norm(ritz[k:, :k]), least_move)
            stored_norm = self._next_residual(values, ritz, moved)
            if stored_norm is None:
                break
            root, energies = self._root, cheap.shift + values[:k] / cheap.factor
            waited = 0 if self._norms[root] < 0.9 * best[root] else waited + 1
            best[root] = best[root] if waited else self._norms[root]
            # The exact products that began the round have been reported.
            if (least_move or previous.any()) and self._report(energies):
                break
            if self._spent() or waited > _PATIENCE * k:
                break
            previous = ritz[:, root]
            cheap.precondition(basis.spare, basis.spare, energies[root], LARGEST / stored_norm)
            if not basis.extend():
                basis.residual(values[root], previous)
                if not basis.extend():
                    break
        others = np.column_stack([previous, ritz[:, k : k + extra]])
        basis.advance(ritz[:, :k], others if previous.any() else others[:, 1:])
        return moved

    def _next_residual(
        self, values: np.ndarray, ritz: np.ndarray, moved: np.ndarray
    ) -> float | None:
        """Form that of the next root which needs a step, and give its stored norm; else None.

        It takes one unbroken turn of all roots, since a new lower state renumbers them.
        """
        for _ in range(self._goal.nroots):
            root = self._root
            norm, stored_norm = self._basis.residual(values[root], ritz[:, root])
            self._norms[root] = norm / self._cheap.factor
            if self._norms[root] >= self._aim(moved[root]):
                return stored_norm
            self._root = (root + 1) % self._goal.nroots
        return None
