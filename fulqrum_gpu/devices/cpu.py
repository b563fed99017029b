"""The CPU as a device: compiled kernels on a pool of threads."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from fulqrum_gpu.devices import cpu_mixed, cpu_terms, cpu_triangle, cpu_vectors
from fulqrum_gpu.devices.base import Array, Device, Lane
from fulqrum_gpu.devices.cpu_terms import STRIP
from fulqrum_gpu.devices.cpu_triangle import Matrix
from fulqrum_gpu.model.memory import available_host_bytes
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.graph import TILE
from fulqrum_gpu.tables.mixed import Couplings, Items, MixedShape, Tiles
from fulqrum_gpu.tables.observables import LabelGroups, LabelLists, Overlaps, RowLinks
from fulqrum_gpu.tables.panels import Panels
from fulqrum_gpu.tables.workers import Workers

_COEFFICIENT_BYTES = 1 << 19  # an item's coefficients should stay in a core's L2
_LEAST_ELEMENTS = 1 << 16  # of a vector pass, for one thread
_COPY_BYTES = 1 << 30  # for the threads' own copies of a density matrix


def _flat(matrix: np.ndarray, transposed: bool = False) -> Matrix:
    if matrix.ndim == 1:  # a triangle
        return matrix, 0, 1
    rows, columns = matrix.shape
    stride = matrix.strides[0] // 8 if rows > 1 else columns
    flat = as_strided(matrix, ((rows - 1) * stride + columns,), (8,))
    return (flat, 1, stride) if transposed else (flat, stride, 1)


class CpuDevice(Device):
    """Work is done before each call returns, so both lanes are the caller's own thread."""

    name, kernels, xp = "cpu", "numba", np

    def __init__(self, workers: Workers, memory_share: float) -> None:
        self.description = f"CPU, {workers.count} thread{'s' if workers.count > 1 else ''}"
        self._workers, self._memory_share = workers, memory_share

    def _split(self, kernel: Callable[..., Any], n: int, least: int, *args: Any) -> list[Any]:
        """kernel(*args, start, stop) over pieces of range(n)."""
        pieces = self._workers.split(range(n), least, per_thread=2)
        return self._workers.map(lambda piece: kernel(*args, piece.start, piece.stop), pieces)

    def _split_evenly(
        self, kernel: Callable[..., Any], work: np.ndarray, unit: int, n: int, *args: Any
    ) -> None:
        """The same where every piece repeats some work: one a thread, cut by each unit's `work`."""
        total = np.cumsum(work)
        shares = np.arange(self._workers.count + 1) * total[-1] / self._workers.count
        cuts = np.unique(np.minimum(np.searchsorted(total, shares, "right") * unit, n)).tolist()
        self._workers.map(lambda piece: kernel(*args, *piece), pairwise(cuts))

    def activate(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def free_bytes(self) -> int:
        return int(available_host_bytes() * self._memory_share)

    def scratch_bytes(self, strings: int, width: int) -> int:
        return 2 * 8 * STRIP * strings * self._workers.count

    def release(self) -> None:
        """The kernels keep no scratch between calls."""

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def zero(self, array: Array) -> None:
        array.fill(0.0)

    def copy(self, source: Array, target: Array, *, add: bool = False) -> None:
        if add:
            target += source
        else:
            target[...] = source

    def unpack(self, x: Array, sign: int, scale: float, out: Array, top: int, left: int) -> None:
        args = x, sign, float(scale), _flat(out), top, left, out.shape[1]
        self._split_rows(cpu_triangle.unpack, *out.shape, *args)

    def fold(self, y: Array, sign: int, scale: float, matrix: Array, top: int, left: int) -> None:
        # Each half in turn, so that no two threads add to one row of y.
        rows, columns = matrix.shape
        lower = y, sign, float(scale), _flat(matrix), top, left, columns, True
        self._split_rows(cpu_triangle.fold, rows, columns, *lower)
        upper = y, sign, float(sign * scale), _flat(matrix, True), left, top, rows, False
        self._split_rows(cpu_triangle.fold, columns, rows, *upper)

    def lane(self, lane: Lane) -> AbstractContextManager[Any]:
        return nullcontext()

    def mark(self) -> float:
        return time.perf_counter()

    def wait_for(self, mark: Any) -> None:
        """Every mark has been reached."""

    def finish(self) -> None:
        """No work is ever pending."""

    def seconds(self, start: float, stop: float) -> float:
        return stop - start

    def mixed_shape(self, links: float) -> MixedShape:
        return MixedShape(_COEFFICIENT_BYTES, 88, 40)

    def mixed(
        self, couplings: Couplings, tiles: Tiles, items: Items, x: Array, y: Array, sign: int = 0
    ) -> None:
        widths = x.shape[1], (x if sign else y).shape[1]
        work = tiles.spans[:, :, 1].sum(axis=0) + 1
        if sign:  # a tile takes only the links whose rows reach it
            rows = items.rows[items.heads[0, 2] : items.heads[-1, 2:].sum()]
            work = work * (np.bincount(rows // TILE, minlength=len(work))[::-1].cumsum()[::-1] + 1)
        args = couplings, tiles, items, _flat(x), _flat(y), widths, sign
        self._split_evenly(cpu_mixed.mixed, work, TILE, widths[1], *args)

    def same_spin(self, panels: Panels, x: Array, y: Array, *, transposed: bool) -> None:
        args = (
            _flat(x, transposed),
            _flat(y, transposed),
            (x.shape[transposed], y.shape[transposed]),
        )
        self._split(cpu_terms.same_spin, x.shape[not transposed], STRIP, panels, *args)

    def spin_flips(
        self, lists: LabelLists, links: RowLinks, scale: float, x: Array, y: Array, sign: int = 0
    ) -> None:
        args = lists, links, float(scale), _flat(x), _flat(y), sign
        self._split(cpu_terms.spin_flips, len(links.heads), 64, *args)

    def overlap_copies(self, labels: int) -> int:
        return max(1, min(self._workers.count, _COPY_BYTES // max(1, 8 * labels**2)))

    def overlaps(
        self, table: Overlaps, bra: Array, ket: Array, out: Array, *, transposed: bool
    ) -> None:
        heights = bra.shape[transposed], ket.shape[transposed]
        args = table, _flat(bra, transposed), _flat(ket, transposed), heights
        width, copies = bra.shape[not transposed], len(out)
        self._workers.map(
            lambda i: cpu_terms.overlaps(
                *args, out[i], i * width // copies, (i + 1) * width // copies
            ),
            range(copies),
        )

    def mixed_density(
        self, groups: LabelGroups, links: RowLinks, bra: Array, ket: Array, out: Array
    ) -> None:
        starts, listed = cpu_mixed.list_by_label(groups, len(out))
        args = starts, listed, links, _flat(bra), _flat(ket), (bra.shape[1], ket.shape[1]), out
        self._split_evenly(cpu_mixed.mixed_density, np.diff(starts), 1, len(out), *args)

    def square_sums(self, x: Array) -> tuple[np.ndarray, np.ndarray]:
        return np.einsum("ba,ba->b", x, x), np.einsum("ba,ba->a", x, x)

    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        parts = self._split(cpu_vectors.dots, len(other), _LEAST_ELEMENTS, vectors, other)
        return sum(parts, np.zeros(len(vectors)))

    def combine(self, weights: ArrayLike, vectors: Array, out: Array, keep: float = 0.0) -> None:
        args = np.array(weights, np.float64, order="C"), vectors, out, float(keep)
        self._split(cpu_vectors.combine, out.shape[1], _LEAST_ELEMENTS, *args)

    def residual(
        self, weights: np.ndarray, value: float, vectors: Array, products: Array, out: Array
    ) -> float:
        args = np.array(weights, np.float64), float(value), vectors, products, out
        return sum(self._split(cpu_vectors.residual, len(out), _LEAST_ELEMENTS, *args))

    def _split_rows(self, kernel: Callable[..., Any], rows: int, columns: int, *args: Any) -> None:
        if columns:
            self._split(kernel, rows, 1 + _LEAST_ELEMENTS // columns, *args)

    def precondition(
        self, diagonal: Diagonal, shift: float, least: float, x: Array, out: Array, sign: int = 0
    ) -> None:
        args = diagonal, float(shift), float(least), x, out, sign
        self._split_rows(cpu_vectors.precondition, len(diagonal.rows), len(diagonal.columns), *args)

    def row_minima(self, diagonal: Diagonal) -> np.ndarray:
        out = np.full(len(diagonal.rows), np.inf)
        self._split_rows(cpu_vectors.row_minima, len(out), len(diagonal.columns), diagonal, out)
        return out

    def noise(self, row_keys: np.ndarray, column_keys: np.ndarray, out: Array) -> None:
        args = row_keys, column_keys, out
        self._split_rows(cpu_vectors.noise, len(row_keys), len(column_keys), *args)
