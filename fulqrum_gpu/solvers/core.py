"""A dense solve on the determinants with the lowest diagonal: the start and the preconditioner."""

import numpy as np
import scipy.linalg

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.space import Space
from fulqrum_gpu.operator.spin import spin_constant
from fulqrum_gpu.solvers.target import Penalty
from fulqrum_gpu.tables.dense import dense_matrices
from fulqrum_gpu.tables.diagonal import Diagonal, diagonal_block
from fulqrum_gpu.tables.workers import limiting_blas

CORE_SIZE = 500
_ROW_ELEMENTS = 1 << 18  # of the diagonal, looked at in one go
_LEAST_GAP = 0.01  # in the preconditioner's denominators, as a share of the core's spectrum


def core_size(nroots: int, dimension: int) -> int:
    return min(dimension, max(CORE_SIZE, 4 * nroots))


class CoreMatrix:
    """Collective. The determinants are the same on any grid.

    Where the spins are alike, each comes with its mirror image.
    """

    def __init__(self, engine: Engine, penalty: Penalty | None, size: int) -> None:
        self._engine = engine
        require_host_bytes(6 * 8 * size**2, f"a dense solve on {size} determinants")
        diagonal = engine.terms.diagonal((engine.rows, engine.columns))
        self.diagonal = engine.device.load(diagonal)
        found = engine.team.gather(self._lowest_here(diagonal, size))
        values, index = map(np.concatenate, zip(*found, strict=True))
        index, n = np.sort(_lowest(values, index, size)[1]), len(engine.graphs[0])
        if engine.terms.spins_alike:
            index = np.union1d(index, index % n * n + index // n)
        self.rows, self.columns = np.divmod(index, n)
        self.complete = len(index) == engine.dimension
        #: The operator on them; on rank 0 only.
        self.matrix = self._form(penalty) if engine.team.rank == 0 else np.empty((0, 0))

    def solve(self, sign: int) -> tuple[np.ndarray, np.ndarray]:
        """Collective. The ascending spectrum of the states with this sign, or of all for 0."""
        engine, spectrum = self._engine, None
        if engine.team.rank == 0:
            # At this size BLAS threads gain nothing, and on a busy machine they wait on each other.
            with limiting_blas(1 if len(self.rows) <= 2 * CORE_SIZE else engine.workers.count):
                spectrum = self._solve(sign)
        return engine.team.broadcast(spectrum)

    def _solve(self, sign: int) -> tuple[np.ndarray, np.ndarray]:
        if not sign:
            return scipy.linalg.eigh(self.matrix, driver="evd")
        lower = np.flatnonzero(self.columns < self.rows + (sign > 0))
        upper = np.lexsort((self.rows, self.columns))[lower]
        weights = np.where(lower == upper, 0.5, np.sqrt(0.5))
        folded = self.matrix[np.ix_(lower, lower)] + sign * self.matrix[np.ix_(lower, upper)]
        values, turned = scipy.linalg.eigh(2 * np.outer(weights, weights) * folded, driver="evd")
        vectors = np.zeros((len(self.rows), len(values)))
        vectors[lower] = weights[:, None] * turned
        vectors[upper] += sign * weights[:, None] * turned
        return values, vectors

    def _lowest_here(self, diagonal: Diagonal, size: int) -> tuple[np.ndarray, np.ndarray]:
        """This block's lowest entries and their places; only rows that can hold one are formed."""
        engine = self._engine
        values, index = np.empty(0), np.empty(0, np.int64)
        if engine.n_local == 0:
            return values, index
        minima = engine.device.row_minima(self.diagonal)
        order = np.argsort(minima, kind="stable")
        step = max(1, _ROW_ELEMENTS // len(engine.columns))
        for start in range(0, len(order), step):
            rows = order[start : start + step]
            bound = values[-1] if len(values) == size else np.inf
            if minima[rows[0]] > bound + 1e-9 * abs(bound):
                break
            block = diagonal_block(diagonal, rows)
            if block.size > size:
                bound = min(bound, np.partition(block, size - 1, axis=None)[size - 1])
            i, a = np.nonzero(~(block > bound))
            places = (
                (rows[i] + engine.rows.start) * len(engine.graphs[0]) + a + engine.columns.start
            )
            values, index = _lowest(np.append(values, block[i, a]), np.append(index, places), size)
        return values, index

    def _form(self, penalty: Penalty | None) -> np.ndarray:
        terms, (alpha, beta) = self._engine.terms, self._engine.graphs
        rows, columns = self.rows, self.columns
        matrix, flips = dense_matrices(
            terms.spins,
            terms.hamiltonian.eri_pairs[1],
            (alpha.words[columns], beta.words[rows]),
            (alpha.occupations[columns] - alpha.reference, beta.occupations[rows] - beta.reference),
        )
        if penalty:
            excess = (spin_constant(self._engine) - penalty.value) * np.eye(len(flips)) - flips
            matrix += penalty.shift * (excess @ excess if penalty.squared else excess)
        if not np.isfinite(matrix).all():
            raise FloatingPointError("the Hamiltonian holds non-finite numbers (overflow)")
        return matrix


class Core:
    """The core's states in one space; there may be none. All methods are collective."""

    def __init__(
        self,
        space: Space,
        matrix: CoreMatrix,
        spectrum: tuple[np.ndarray, np.ndarray],
        levels: np.ndarray,
    ) -> None:
        """`levels` are the ascending values of all the solve's spaces."""
        self._space, self._engine, self._diagonal = space, space.engine, matrix.diagonal
        self.complete = matrix.complete
        places, factors = space.places(matrix.rows, matrix.columns)
        held = places >= 0 if space.packed else slice(None)
        #: Ascending, with the eigenvectors in columns.
        self.values, self.vectors = spectrum[0], (factors[:, None] * spectrum[1])[held]
        self.lowest, self.middle, spread = levels[0], levels[len(levels) // 2], np.ptp(levels)
        self.least_gap = _LEAST_GAP * spread if spread > 1e-9 * abs(levels[0]) else _LEAST_GAP
        self._mine = places[held] >= 0
        self._places = space.device.xp.asarray(places[places >= 0])

    def read(self, x: Array) -> np.ndarray:
        """The vector's entries on the core."""
        values = np.zeros(len(self._mine))
        values[self._mine] = self._engine.device.to_host(x[self._places])
        return self._engine.team.sum(values)

    def write(self, values: np.ndarray, x: Array) -> None:
        x[self._places] = self._engine.device.xp.asarray(values[self._mine])

    def divide(self, x: Array, out: Array, shift: float, least: float) -> None:
        """out = x / max(|diagonal - shift|, least)."""
        space = self._space
        space.device.precondition(self._diagonal, shift, least, x, out, space.sign * space.packed)

    def precondition(self, x: Array, out: Array, shift: float) -> None:
        """out = |H - shift|^-1 x, with H exact on the core and diagonal elsewhere.

        Taken in magnitude it is positive definite, so each step lowers the energy, and a trace of a
        lower state grows instead of being projected away.
        """
        gaps = np.maximum(np.abs(self.values - shift), self.least_gap)
        inside = self.vectors @ (self.read(x) @ self.vectors / gaps)
        self.divide(x, out, shift, self.least_gap)
        self.write(inside, out)
        self._space.project(out)


def _lowest(values: np.ndarray, index: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((index, values))[:size]
    return values[order], index[order]
