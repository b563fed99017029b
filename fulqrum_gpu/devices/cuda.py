"""A GPU as a device: launch shapes for the kernels, and two streams."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.devices import cuda_kernels
from fulqrum_gpu.devices.base import Array, Device, Lane
from fulqrum_gpu.devices.cuda_kernels import (
    FORMS,
    best_form,
    launch_rows,
    load_kernel,
    mixed_variant,
)
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.merging import PanelCosts
from fulqrum_gpu.tables.mixed import Couplings, Items, MixedShape, Tiles, shared_bytes
from fulqrum_gpu.tables.observables import STRETCH, LabelGroups, LabelLists, Overlaps, RowLinks
from fulqrum_gpu.tables.panels import Panels
from fulqrum_gpu.tables.triangle import side

SLAB_BYTES = 1 << 27  # each of the two transposed slabs of the alpha term
STEPS_PER_BLOCK = 32  # of the same-spin term, about
_COLUMNS, _CHUNKS = 128, 2  # as in same_spin.cu
MIXED_THREADS = 128  # in a block, unless shared memory leaves room for too few such blocks
TILES_PER_WARP = 16
_STATIC_SHARED = 2560  # the mixed kernel's own, and what the driver reserves for a block
_THREADS = 256
_GROUP = 8  # vectors that `dots` and `combine` take at once
_LEAST_KEPT = 1 << 16
_HEIGHT = 4  # rows that a block of `precondition` takes


def _blocks(n: int, size: int) -> int:
    return -(-n // size)


def _matrix(array: Array) -> tuple[Array, int]:
    return array, array.strides[0] // 8


def slab_width(strings: int, width: int) -> int:
    """How many rows of a block with `strings` columns are transposed at a time."""
    fitting = SLAB_BYTES // (8 * max(strings, 1))
    return min(fitting // _COLUMNS * _COLUMNS or 32, 32 * _blocks(width, 32))


class CudaDevice(Device):
    """The compute lane is the caller's current stream."""

    name = "gpu"
    # Picoseconds on Hopper: FP64 atomics at 2.1 TB/s, L2 at 5 TB/s, and the tensor cores.
    panel_costs = PanelCosts(3.8, 1.6, 0.046)

    def __init__(self, gpu: int, kernels: str, memory_share: float) -> None:
        import cupy

        self.xp, self.gpu, self._memory_share = cupy, gpu, memory_share
        card = cupy.cuda.runtime.getDeviceProperties(gpu)
        capability = 10 * card["major"] + card["minor"]
        self.description = card["name"].decode()
        self.kernels = best_form(capability) if kernels == "auto" else kernels
        if capability < FORMS[self.kernels][1]:
            raise ValueError(
                f"the {self.kernels} kernels need sm_{FORMS[self.kernels][1]} or later, but "
                f"{self.description} is sm_{capability}"
            )
        self._shared = card["sharedMemPerBlockOptin"] - _STATIC_SHARED
        self._multiprocessors = card["multiProcessorCount"]
        self._slabs: Array = None
        self._small: dict[str, Array] = {}
        with self.activate():
            # High priority lets transfers start as soon as any block of a long kernel ends.
            self._exchange = cupy.cuda.Stream(non_blocking=True, priority=-1)

    def _kernel(self, file: str, name: str, variant: Any = None) -> Any:
        return load_kernel(self.gpu, self.kernels, file, name, variant)

    def activate(self) -> AbstractContextManager[Any]:
        return self.xp.cuda.Device(self.gpu)

    def free_bytes(self) -> int:
        with self.activate():
            self.xp.get_default_memory_pool().free_all_blocks()
            return int(self.xp.cuda.runtime.memGetInfo()[0] * self._memory_share)

    def scratch_bytes(self, strings: int, width: int) -> int:
        return 2 * 8 * strings * slab_width(strings, width)

    def release(self) -> None:
        self._slabs = None
        self._small.clear()
        with self.activate():
            self.xp.get_default_memory_pool().free_all_blocks()

    def to_host(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)

    def zero(self, array: Array) -> None:
        if array.size:
            array.data.memset_async(0, array.nbytes, self.xp.cuda.get_current_stream())

    def copy(self, source: Array, target: Array, *, add: bool = False) -> None:
        rows, columns = source.shape
        grid = _blocks(columns, _THREADS), _blocks(rows, _HEIGHT)
        args = *_matrix(source), *_matrix(target), rows, columns, _HEIGHT, int(add)
        launch_rows(self._kernel("blocks", "copy_block"), grid, (_THREADS,), *args)

    def _transpose(self, source: Array, target: Array, *, add: bool = False) -> None:
        rows, columns = source.shape
        grid = _blocks(columns, 32), _blocks(rows, 32)
        args = *_matrix(source), *_matrix(target), rows, columns, int(add)
        launch_rows(self._kernel("blocks", "transpose_block"), grid, (32, 8), *args)

    def _triangle(self, name: str, *args: Any) -> None:
        packed, sign, scale, matrix, top, left = args
        rows, columns = matrix.shape
        args = packed, sign, float(scale), *_matrix(matrix), top, left, rows, columns
        grid = _blocks(columns, 32), _blocks(rows, 32)
        launch_rows(self._kernel("triangle", name), grid, (32, 8), *args)

    def unpack(self, x: Array, sign: int, scale: float, out: Array, top: int, left: int) -> None:
        self._triangle("unpack", x, sign, scale, out, top, left)

    def fold(self, y: Array, sign: int, scale: float, matrix: Array, top: int, left: int) -> None:
        self._triangle("fold", y, sign, scale, matrix, top, left)

    def _slab_pairs(self, first: Array, second: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Runs of rows, each with room for its transpose from both matrices."""
        strings = first.shape[1], second.shape[1]
        width = slab_width(max(strings), len(first))
        if self._slabs is None or self._slabs.size < width * sum(strings):
            self._slabs = None
            self._slabs = self.empty(width * sum(strings))
        slabs = self._slabs[: width * sum(strings)].reshape(-1, width)
        for start in range(0, len(first), width):
            yield slice(start, start + width), slabs[: strings[0]], slabs[strings[0] :]

    def lane(self, lane: Lane) -> AbstractContextManager[Any]:
        return self._exchange if lane == "exchange" else nullcontext()

    def mark(self) -> Any:
        return self.xp.cuda.get_current_stream().record(self.xp.cuda.Event())

    def wait_for(self, mark: Any) -> None:
        self.xp.cuda.get_current_stream().wait_event(mark)

    def finish(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def seconds(self, start: Any, stop: Any) -> float:
        return self.xp.cuda.get_elapsed_time(start, stop) / 1e3

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        nvtx = self.xp.cuda.nvtx
        with ExitStack() as stack:
            if getattr(nvtx, "available", True):
                nvtx.RangePush(name)
                stack.callback(nvtx.RangePop)
            yield

    def mixed_shape(self, links: float) -> MixedShape:
        narrow, wide = cuda_kernels.NARROW, cuda_kernels.WIDE
        variant = narrow if links <= (narrow.links + wide.links) / 2 else wide
        # Cutting the labels repeats the atomic additions; fewer links repeat the gathers.
        return MixedShape(self._shared, variant.links, 24)

    def preload(self, couplings: Couplings, columns: int) -> None:
        self._kernel("mixed", "mixed", mixed_variant(self.kernels, couplings.most_links, columns))
        for file, name in cuda_kernels.SOLVER_KERNELS.items():
            self._kernel(file, name)
        some, places = self.zeros(2), self.xp.asarray([0, 1])
        some[places] *= 2.0  # CuPy's own kernels for that

    def mixed(
        self, couplings: Couplings, tiles: Tiles, items: Items, x: Array, y: Array, sign: int = 0
    ) -> None:
        variant = mixed_variant(self.kernels, couplings.most_links, x.shape[1])
        kernel = self._kernel("mixed", "mixed", variant)
        kernel.max_dynamic_shared_size_bytes = self._shared
        shared = shared_bytes(couplings.most_labels, couplings.most_links)
        # Several small blocks on an SM hide each other's filling of shared memory.
        fitting = (self._shared + _STATIC_SHARED) // (shared + _STATIC_SHARED)
        warps = variant.threads // 32 // min(fitting, max(1, variant.threads // MIXED_THREADS))
        n_tiles = tiles.spans.shape[1]
        # Blocks go through all items for one range of tiles, so that outputs meet again in L2.
        # A block that is alone on its SM takes a tile for each label, to repay its filling.
        ranges = _blocks(
            n_tiles, max(warps * TILES_PER_WARP, couplings.most_labels * (fitting == 1))
        )
        launch_rows(
            kernel, (len(items.heads), ranges), (32 * warps,), *items, couplings.passes,
            *_matrix(couplings.integrals), *tiles, _blocks(n_tiles, ranges), *_matrix(x),
            *_matrix(y), (x if sign else y).shape[1], sign, shared=shared,
        )  # fmt: skip

    def same_spin(self, panels: Panels, x: Array, y: Array, *, transposed: bool) -> None:
        if transposed:
            for rows, source, sums in self._slab_pairs(x, y):
                n = len(x[rows])
                self._transpose(x[rows], source)
                self.zero(sums)
                self.same_spin(panels, source[:, :n], sums[:, :n], transposed=False)
                self._transpose(sums[:, :n], y[rows], add=True)
            return
        count, columns = len(panels.heads), x.shape[1]
        run = max(1, 8 * STEPS_PER_BLOCK * count // len(panels.orders))
        grid = _CHUNKS * _blocks(count, run), _blocks(columns, _CHUNKS * _COLUMNS)
        args = panels.heads, count, run, panels.rows, panels.orders, panels.fragments
        kernel = self._kernel("same_spin", "same_spin")
        launch_rows(kernel, grid, (_COLUMNS,), *args, *_matrix(x), *_matrix(y), columns)

    def spin_flips(
        self, lists: LabelLists, links: RowLinks, scale: float, x: Array, y: Array, sign: int = 0
    ) -> None:
        columns = side(len(y), sign) if sign else y.shape[1]
        grid = _blocks(len(links.heads), 4), _blocks(columns, STRETCH)
        args = links.heads, len(links.heads), links.links, *lists, float(scale), *_matrix(x)
        kernel = self._kernel("spin", "spin_flips")
        launch_rows(kernel, grid, (128,), *args, *_matrix(y), columns, sign)

    def overlap_copies(self, labels: int) -> int:
        return max(1, min(64, (1 << 18) // max(1, labels**2)))

    def overlaps(
        self, table: Overlaps, bra: Array, ket: Array, out: Array, *, transposed: bool
    ) -> None:
        if transposed:
            for rows, bras, kets in self._slab_pairs(bra, ket):
                n = len(bra[rows])
                self._transpose(bra[rows], bras)
                if bra.data.ptr == ket.data.ptr and bra.shape == ket.shape:
                    kets = bras
                else:
                    self._transpose(ket[rows], kets)
                self.overlaps(table, bras[:, :n], kets[:, :n], out, transposed=False)
            return
        squares, columns, chunk = len(table.heads), bra.shape[1], 256
        launch_rows(
            self._kernel("density", "overlaps"), (_blocks(squares, 4), _blocks(columns, chunk)),
            (128,), table.heads, squares, table.members, *_matrix(bra), table.bra_start,
            *_matrix(ket), table.ket_start, columns, chunk, out, out.shape[1], len(out),
        )  # fmt: skip

    def mixed_density(
        self, groups: LabelGroups, links: RowLinks, bra: Array, ket: Array, out: Array
    ) -> None:
        grid = _blocks(len(links.heads), 4), len(groups.heads)
        args = links.heads, len(links.heads), links.links, *groups, *_matrix(bra), *_matrix(ket)
        launch_rows(self._kernel("density", "mixed_density"), grid, (128,), *args, out, len(out))

    def square_sums(self, x: Array) -> tuple[np.ndarray, np.ndarray]:
        (rows, columns), height = x.shape, 32
        sums = self.zeros(rows), self.zeros(columns)
        grid = _blocks(columns, _THREADS), _blocks(rows, height)
        args = *_matrix(x), rows, columns, height, *sums
        launch_rows(self._kernel("density", "square_sums"), grid, (_THREADS,), *args)
        return self.to_host(sums[0]), self.to_host(sums[1])

    def _kept(self, name: str, *shape: int) -> Array:
        """A small array that the next call uses again, so that a solver's loop allocates none."""
        size = math.prod(shape)
        if name not in self._small or self._small[name].size < size:
            self._small[name] = self.empty(max(2 * size, _LEAST_KEPT))
        return self._small[name][:size].reshape(shape)

    def _weights(self, weights: ArrayLike) -> Array:
        weights = np.ascontiguousarray(weights, np.float64)
        on_device = self._kept("weights", *weights.shape)
        on_device.set(weights)
        return on_device

    def _reduction(self, n: int, count: int) -> tuple[int, Array]:
        """The blocks of a pass that sums over n elements, and room for each warp's sums."""
        blocks = min(_blocks(n, _THREADS), 4 * self._multiprocessors)
        return blocks, self._kept("partial", blocks * _THREADS // 32, count)

    def residual(
        self, weights: np.ndarray, value: float, vectors: Array, products: Array, out: Array
    ) -> float:
        if not out.size:
            return 0.0
        blocks, partial = self._reduction(len(out), 1)
        args = self._weights(weights), float(value), vectors, products, len(out), len(vectors)
        self._kernel("vectors", "residual")((blocks,), (_THREADS,), (*args, out, partial))
        return float(self.to_host(partial).sum())

    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        count, n = vectors.shape
        if not vectors.size:
            return np.zeros(count)
        blocks, partial = self._reduction(n, count)
        for i in range(0, count, _GROUP):
            args = *_matrix(vectors[i:]), min(_GROUP, count - i), other, n, partial[:, i:], count
            self._kernel("vectors", "dots")((blocks,), (_THREADS,), args)
        return self.to_host(partial).sum(axis=0)

    def combine(self, weights: ArrayLike, vectors: Array, out: Array, keep: float = 0.0) -> None:
        if not out.size:
            return
        on_device = self._weights(weights)
        if len(out) <= _GROUP:
            return self._combine(on_device, vectors, out, keep)
        # Later groups still need the inputs, so results wait in a slab.
        width = min(out.shape[1], SLAB_BYTES // (8 * len(out)))
        slab = self.empty(len(out), width)
        for start in range(0, out.shape[1], width):
            part = out[:, start : start + width]
            sums = slab[:, : part.shape[1]]
            if keep:
                self.copy(part, sums)
            for j in range(0, len(out), _GROUP):
                self._combine(on_device[j:], vectors[:, start:], sums[j : j + _GROUP], keep)
            self.copy(sums, part)

    def _combine(self, weights: Array, vectors: Array, out: Array, keep: float) -> None:
        outputs, n = out.shape
        args = weights, *_matrix(vectors), len(vectors), *_matrix(out), outputs, float(keep), n
        self._kernel("vectors", "combine")((_blocks(n, _THREADS),), (_THREADS,), args)

    @staticmethod
    def _diagonal(diagonal: Diagonal) -> tuple[Any, ...]:
        rows, columns, fields, terms = diagonal
        return rows, columns, fields, fields.shape[1], terms, len(terms), len(rows), len(columns)

    def precondition(
        self, diagonal: Diagonal, shift: float, least: float, x: Array, out: Array, sign: int = 0
    ) -> None:
        grid = _blocks(len(diagonal.columns), _THREADS), _blocks(len(diagonal.rows), _HEIGHT)
        args = *self._diagonal(diagonal), float(shift), float(least), x, out, sign
        launch_rows(self._kernel("diagonal", "precondition"), grid, (_THREADS,), *args)

    def row_minima(self, diagonal: Diagonal) -> np.ndarray:
        out = self.empty(len(diagonal.rows))
        if len(out):
            args = *self._diagonal(diagonal), out
            self._kernel("diagonal", "row_minima")((_blocks(len(out), 8),), (8 * 32,), args)
        return self.to_host(out)

    def noise(self, row_keys: np.ndarray, column_keys: np.ndarray, out: Array) -> None:
        grid = _blocks(len(column_keys), _THREADS), len(row_keys)
        args = self.xp.asarray(row_keys), self.xp.asarray(column_keys), len(column_keys), out
        launch_rows(self._kernel("diagonal", "noise"), grid, (_THREADS,), *args)
