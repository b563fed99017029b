"""The CPU's kernels, each cut into parts for a pool of threads."""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from fulqrum_gpu.devices import cpu_line_sums, cpu_mixed, cpu_move, cpu_terms, cpu_vectors
from fulqrum_gpu.devices.base import (
    DOUBLE,
    Array,
    TermKernels,
    VectorKernels,
)
from fulqrum_gpu.devices.cpu_terms import STRIP, Matrix
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.graph import TILE
from fulqrum_gpu.tables.line_sums import SUMS, Factors, Gaps, LineSums
from fulqrum_gpu.tables.mixed import Couplings, Items, MixedShape, Tiles
from fulqrum_gpu.tables.moves import COLUMNS, EVERYTHING, ROWS, Moves, Rows
from fulqrum_gpu.tables.observables import LabelGroups, LabelLists, Overlaps, RowLinks
from fulqrum_gpu.tables.panels import Panels
from fulqrum_gpu.tables.workers import Workers

LEAST_ELEMENTS = 1 << 16  # of a vector pass, for one thread
_COPY_BYTES = 1 << 30  # for the threads' own copies of a density matrix
_Result = TypeVar("_Result")


def _flat(matrix: np.ndarray) -> Matrix:
    rows, columns = matrix.shape
    if matrix.flags.c_contiguous:
        return matrix.reshape(-1), columns
    stride = matrix.strides[0] // matrix.itemsize
    return as_strided(matrix, ((rows - 1) * stride + columns,), (matrix.itemsize,)), stride


class Threaded:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def _split(
        self, kernel: Callable[..., _Result], n: int, least: int, *args: object
    ) -> list[_Result]:
        """kernel(*args, start, stop) over parts of range(n)."""
        parts = self._workers.split(range(n), least, per_thread=2)
        return self._workers.map(lambda part: kernel(*args, part.start, part.stop), parts)

    def _split_rows(
        self, kernel: Callable[..., None], rows: int, columns: int, *args: object
    ) -> None:
        if columns:
            self._split(kernel, rows, 1 + LEAST_ELEMENTS // columns, *args)

    def _split_evenly(
        self, kernel: Callable[..., None], work: np.ndarray, unit: int, n: int, *args: object
    ) -> None:
        """The same where every part repeats some work: one a thread, cut by each unit's `work`."""
        total = np.cumsum(work)
        shares = np.arange(self._workers.count + 1) * total[-1] / self._workers.count
        cuts = np.unique(np.minimum(np.searchsorted(total, shares, "right") * unit, n)).tolist()
        self._workers.map(lambda part: kernel(*args, *part), pairwise(cuts))


class CpuVectors(Threaded, VectorKernels):
    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        args = _flat(vectors), len(vectors), other
        parts = self._split(cpu_vectors.dots, len(other), LEAST_ELEMENTS, *args)
        return sum(parts, np.zeros(len(vectors)))

    def combine(self, weights: ArrayLike, vectors: Array, out: Array, keep: float = 0.0) -> None:
        args = np.array(weights, out.dtype, order="C"), _flat(vectors), _flat(out), float(keep)
        self._split(cpu_vectors.combine, out.shape[1], LEAST_ELEMENTS, *args)

    def residual(
        self, weights: np.ndarray, value: float, vectors: Array, products: Array, out: Array
    ) -> float:
        args = np.array(weights, np.float64), float(value), vectors, products, out
        return sum(self._split(cpu_vectors.residual, len(out), LEAST_ELEMENTS, *args))

    def move(self, moves: Moves, starts: Array, source: Array, target: Array, *, add: bool) -> None:
        # One rectangle after another, since two may add to one place. Only large ones are split.
        args, done = (starts, source, target, add), 0
        if self._workers.count > 1:
            rows, columns = moves.rectangles[:, ROWS], moves.rectangles[:, COLUMNS]
            for large in np.flatnonzero(rows * columns > LEAST_ELEMENTS).tolist():
                cpu_move.move(moves, done, large, *args, 0, EVERYTHING)
                done = large + 1
                shape = int(rows[large]), int(columns[large])
                self._split_rows(cpu_move.move, *shape, moves, large, done, *args)
        cpu_move.move(moves, done, len(moves.rectangles), *args, 0, EVERYTHING)

    def precondition(
        self, diagonal: Diagonal, rows: Rows, shift: float, least: float, x: Array, out: Array
    ) -> None:
        args = diagonal, rows, float(shift), float(least), x, out
        self._split_rows(cpu_vectors.precondition, len(rows.starts), rows.longest, *args)

    def row_minima(self, diagonal: Diagonal, rows: Rows) -> np.ndarray:
        out = np.full(len(rows.starts), np.inf)
        self._split_rows(cpu_vectors.row_minima, len(out), rows.longest, diagonal, rows, out)
        return out

    def line_sums(
        self, diagonal: Diagonal, rows: Rows, gaps: Gaps, factors: Factors, x: Array
    ) -> LineSums:
        count, least = len(rows.starts), 1 + LEAST_ELEMENTS // rows.longest
        of_rows, intruders = np.zeros((SUMS, count)), np.zeros(count, np.int64)
        args = diagonal, rows, gaps, *factors, x, of_rows, intruders
        parts = self._split(cpu_line_sums.line_sums, count, least, *args)
        return LineSums(of_rows, np.sum(parts, axis=0), intruders)

    def noise(self, row_keys: Array, column_keys: Array, rows: Rows, out: Array) -> None:
        args = row_keys, column_keys, rows, out
        self._split_rows(cpu_vectors.noise, len(row_keys), rows.longest, *args)

    def row_sizes(self, x: Array, squares: Array, maxima: Array) -> None:
        squares += np.einsum("ba,ba->b", x, x)
        np.maximum(maxima, np.maximum(x.max(axis=1), -x.min(axis=1)), out=maxima)

    def row_dots(self, x: Array, y: Array, sums: Array) -> None:
        sums += np.einsum("ba,ba->b", x, y)


class CpuTerms(Threaded, TermKernels):
    form = "numba"

    def __init__(self, workers: Workers, coefficient_bytes: int) -> None:
        super().__init__(workers)
        self._coefficient_bytes = coefficient_bytes

    def mixed_shape(self, links: float) -> MixedShape:
        return MixedShape(self._coefficient_bytes, 88, 40)

    def mixed(
        self, couplings: Couplings, tiles: Tiles, items: Items, x: Array, y: Array, rows: Rows
    ) -> None:
        work = cpu_mixed.tile_work(tiles, items, rows)
        args = couplings, tiles, items, _flat(x), x.shape[1], y, rows
        self._split_evenly(cpu_mixed.mixed, work, TILE, rows.longest, *args)

    def same_spin(self, panels: Panels, x: Array, y: Array) -> None:
        args = panels, _flat(x), _flat(y), (len(x), len(y))
        self._split(cpu_terms.same_spin, x.shape[1], STRIP, *args)

    def spin_flips(
        self, lists: LabelLists, links: RowLinks, scale: float, x: Array, y: Array, rows: Rows
    ) -> None:
        args = lists, links, float(scale), _flat(x), y, rows
        self._split(cpu_terms.spin_flips, len(links.heads), 64, *args)

    def overlap_copies(self, labels: int) -> int:
        fitting = _COPY_BYTES // max(1, DOUBLE.itemsize * labels**2)
        return max(1, min(self._workers.count, fitting))

    def overlaps(self, table: Overlaps, bra: Array, ket: Array, out: Array) -> None:
        args = table, _flat(bra), _flat(ket), (len(bra), len(ket))
        cuts = (np.arange(len(out) + 1) * bra.shape[1] // len(out)).tolist()
        self._workers.map(
            lambda i: cpu_terms.overlaps(*args, out[i], cuts[i], cuts[i + 1]), range(len(out))
        )

    def mixed_density(
        self, groups: LabelGroups, links: RowLinks, bra: Array, rows: Rows, ket: Array, out: Array
    ) -> None:
        starts, listed = cpu_mixed.list_by_label(groups, len(out))
        args = starts, listed, links, bra, rows, _flat(ket), ket.shape[1], out
        self._split_evenly(cpu_mixed.mixed_density, np.diff(starts), 1, len(out), *args)
