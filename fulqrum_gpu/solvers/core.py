"""A dense solve on the determinants with the lowest diagonal: the start and the preconditioner."""

import numpy as np
import scipy.linalg

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.operator.spin import spin_constant
from fulqrum_gpu.solvers.target import Target
from fulqrum_gpu.tables.dense import dense_matrices
from fulqrum_gpu.tables.diagonal import Diagonal, diagonal_block
from fulqrum_gpu.tables.workers import limiting_blas

CORE_SIZE = 500
_ROW_ELEMENTS = 1 << 18  # of the diagonal, looked at in one go
_LEAST_GAP = 0.01  # in the preconditioner's denominators, as a share of the core's spectrum


def core_size(nroots: int, dimension: int) -> int:
    return min(dimension, max(CORE_SIZE, 4 * nroots))


class Core:
    """Collective. The determinants, and so the results, are the same on any grid."""

    def __init__(self, target: Target, size: int) -> None:
        self._engine = engine = target.engine
        require_host_bytes(6 * 8 * size**2, f"a dense solve on {size} determinants")
        diagonal = engine.terms.diagonal((engine.rows, engine.columns))
        self._diagonal = engine.device.load(diagonal)
        found = engine.team.gather(self._lowest_here(diagonal, size))
        values, index = map(np.concatenate, zip(*found, strict=True))
        index = _lowest(values, index, size)[1]
        rows, columns = np.divmod(index, len(engine.graphs[0]))
        self.complete = size == engine.dimension
        spectrum = None
        if engine.team.rank == 0:
            # At this size BLAS threads gain nothing, and on a busy machine they wait on each other.
            with limiting_blas(1 if size <= CORE_SIZE else engine.workers.count):
                spectrum = self._solve(target, rows, columns)
        #: Ascending, with the eigenvectors in columns.
        self.values, self.vectors = engine.team.broadcast(spectrum)
        spread = self.values[-1] - self.values[0]
        self.least_gap = _LEAST_GAP * spread if spread > 1e-9 * abs(self.values[0]) else _LEAST_GAP
        rows, columns = rows - engine.rows.start, columns - engine.columns.start
        self._mine = (rows >= 0) & (rows < len(engine.rows))
        self._mine &= (columns >= 0) & (columns < len(engine.columns))
        self._places = engine.device.xp.asarray((rows * len(engine.columns) + columns)[self._mine])

    def _lowest_here(self, diagonal: Diagonal, size: int) -> tuple[np.ndarray, np.ndarray]:
        """This block's lowest entries and their places; only rows that can hold one are formed."""
        engine = self._engine
        values, index = np.empty(0), np.empty(0, np.int64)
        if engine.n_local == 0:
            return values, index
        minima = engine.device.row_minima(self._diagonal)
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

    def _solve(self, target: Target, rows: np.ndarray, columns: np.ndarray) -> tuple[Array, Array]:
        terms, (alpha, beta) = self._engine.terms, self._engine.graphs
        matrix, flips = dense_matrices(
            terms.spins,
            terms.hamiltonian.eri_pairs[1],
            (alpha.words[columns], beta.words[rows]),
            (alpha.occupations[columns] - alpha.reference, beta.occupations[rows] - beta.reference),
        )
        if penalty := target.penalty:
            excess = (spin_constant(self._engine) - penalty.value) * np.eye(len(flips)) - flips
            matrix += penalty.shift * (excess @ excess if penalty.squared else excess)
        if not np.isfinite(matrix).all():
            raise FloatingPointError("the Hamiltonian holds non-finite numbers (overflow)")
        return scipy.linalg.eigh(matrix, driver="evd")

    def read(self, x: Array) -> np.ndarray:
        """The vector's entries on the core."""
        values = np.zeros(len(self._mine))
        values[self._mine] = self._engine.device.to_host(x[self._places])
        return self._engine.team.sum(values)

    def write(self, values: np.ndarray, x: Array) -> None:
        x[self._places] = self._engine.device.xp.asarray(values[self._mine])

    def divide(self, x: Array, out: Array, shift: float, least: float) -> None:
        """out = x / max(|diagonal - shift|, least)."""
        self._engine.device.precondition(self._diagonal, shift, least, x, out)

    def precondition(self, x: Array, out: Array, shift: float) -> None:
        """out = |H - shift|^-1 x, with H exact on the core and diagonal elsewhere.

        Taken in magnitude it is positive definite, so each step lowers the energy, and a trace of a
        lower state grows instead of being projected away.
        """
        gaps = np.maximum(np.abs(self.values - shift), self.least_gap)
        inside = self.vectors @ (self.read(x) @ self.vectors / gaps)
        self.divide(x, out, shift, self.least_gap)
        self.write(inside, out)


def _lowest(values: np.ndarray, index: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((index, values))[:size]
    return values[order], index[order]
