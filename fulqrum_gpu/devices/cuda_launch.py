"""Launch shapes of the CUDA kernels."""

import math
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.devices import cuda_kernels
from fulqrum_gpu.devices.base import DOUBLE, Array, TermKernels, VectorKernels
from fulqrum_gpu.devices.cuda_arguments import blocks_of, diagonal_arguments, row_stride
from fulqrum_gpu.devices.cuda_kernels import Kernel, MixedVariant, load_kernel, mixed_variant
from fulqrum_gpu.devices.cuda_memory import copy
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.graph import TILE
from fulqrum_gpu.tables.line_sums import SUMS, Factors, Gaps, LineSums
from fulqrum_gpu.tables.merging import PanelCosts
from fulqrum_gpu.tables.mixed import Couplings, Items, MixedShape, Tiles, shared_bytes
from fulqrum_gpu.tables.moves import Moves, Rows
from fulqrum_gpu.tables.observables import STRETCH, LabelGroups, LabelLists, Overlaps, RowLinks
from fulqrum_gpu.tables.panels import Panels

STEPS_PER_BLOCK = 32  # of the same-spin term, about
_COLUMNS, _CHUNKS = 128, 2  # as in same_spin.cu
MIXED_THREADS = 128  # in a block, unless shared memory leaves room for too few such blocks
TILES_PER_WARP = 16
_STATIC_SHARED = 2560  # the mixed kernel's own, and what the driver reserves for a block
_WARP = 32
_WARPS = 4  # in a block of the kernels that give each warp a job of its own
_THREADS = 256
_GROUP = 8  # vectors that `dots` and `combine` take at once
_SLAB_ELEMENTS = 1 << 24  # in which the results of a larger `combine` wait
_LEAST_KEPT = 1 << 16
_HEIGHT = 4  # rows that a block of `precondition` takes
_SUMMED_ROWS = 32  # that a block of `line_sums` takes
_OVERLAP_COLUMNS = 256  # that a warp of `overlaps` sums over


class _Launcher:
    def __init__(self, cupy: ModuleType, gpu: int, form: str) -> None:
        self._cupy = cupy
        self._gpu = gpu
        self.form = form

    def _kernel(self, file: str, name: str, variant: MixedVariant | None = None) -> Kernel:
        return load_kernel(self._gpu, self.form, file, name, variant)


class CudaVectors(_Launcher, VectorKernels):
    def __init__(self, cupy: ModuleType, gpu: int, form: str, multiprocessors: int) -> None:
        super().__init__(cupy, gpu, form)
        self._multiprocessors = multiprocessors
        self.kept: dict[str, Array] = {}

    def _small(self, name: str, *shape: int) -> Array:
        """An array that the next call uses again, so that a solver's loop allocates none."""
        size = math.prod(shape)
        if name not in self.kept or self.kept[name].size < size:
            self.kept[name] = self._cupy.empty(max(2 * size, _LEAST_KEPT))
        part = self.kept[name][:size]
        return part if len(shape) == 1 else part.reshape(shape)

    def _weights(self, weights: ArrayLike) -> Array:
        on_host = np.ascontiguousarray(weights, DOUBLE)
        on_device = self._small("weights", *on_host.shape)
        copy(self._cupy, on_host, on_device)
        return on_device

    def add(self, weight: float, x: Array, y: Array, keep: float) -> None:
        self._kernel("vectors", "add_scaled").launch(
            (blocks_of(y.size, _THREADS), 1), (_THREADS,), n=y.size,
            weight=float(weight), x=x, keep=float(keep), y=y,
        )  # fmt: skip

    def add_rows(self, vectors: Array, out: Array) -> None:
        self._kernel("vectors", "add_rows").launch(
            (blocks_of(out.size, _THREADS), 1), (_THREADS,), n=out.size,
            vectors=vectors, count=len(vectors), out=out,
        )  # fmt: skip

    def take(self, x: Array, places: Array) -> np.ndarray:
        values = self._small("partial", places.size)
        self._kernel("vectors", "take").launch(
            (blocks_of(places.size, _THREADS), 1), (_THREADS,), n=places.size,
            x=x, places=places, values=values,
        )  # fmt: skip
        return self._cupy.asnumpy(values)

    def put(self, x: Array, places: Array, values: np.ndarray) -> None:
        self._kernel("vectors", "put").launch(
            (blocks_of(places.size, _THREADS), 1), (_THREADS,), n=places.size,
            x=x, places=places, values=self._weights(values),
        )  # fmt: skip

    def scale_at(self, x: Array, places: Array, factor: float) -> None:
        if x.dtype != DOUBLE:
            return super().scale_at(x, places, factor)
        self._kernel("vectors", "scale_at").launch(
            (blocks_of(places.size, _THREADS), 1), (_THREADS,), n=places.size,
            x=x, places=places, factor=float(factor),
        )  # fmt: skip

    def _reduction(self, n: int, count: int) -> tuple[int, Array]:
        """The blocks of a pass that sums over n elements, and room for each warp's sums."""
        blocks = min(blocks_of(n, _THREADS), 4 * self._multiprocessors)
        return blocks, self._small("partial", blocks * _THREADS // _WARP, count)

    def residual(
        self, weights: np.ndarray, value: float, vectors: Array, products: Array, out: Array
    ) -> float:
        if not out.size:
            return 0.0
        blocks, partial = self._reduction(len(out), 1)
        self._kernel("vectors", "residual").launch(
            (blocks, 1), (_THREADS,), weights=self._weights(weights), value=float(value),
            vectors=vectors, products=products, n=len(out), count=len(vectors), out=out,
            partial=partial,
        )  # fmt: skip
        return float(self._cupy.asnumpy(partial).sum())

    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        count, n = vectors.shape
        if not vectors.size:
            return np.zeros(count)
        blocks, partial = self._reduction(n, count)
        for i in range(0, count, _GROUP):
            self._kernel("vectors", "dots").launch(
                (blocks, 1), (_THREADS,), vectors=vectors[i:], stride=row_stride(vectors),
                count=min(_GROUP, count - i), other=other, n=n, partial=partial[:, i:],
                partial_stride=count,
            )  # fmt: skip
        return self._cupy.asnumpy(partial).sum(axis=0)

    def combine(self, weights: ArrayLike, vectors: Array, out: Array, keep: float = 0.0) -> None:
        if not out.size:
            return
        on_device = self._weights(weights)
        if len(out) <= _GROUP:
            return self._combine(on_device, vectors, out, keep)
        # Later groups still need the inputs, so results wait in a slab.
        width = min(out.shape[1], _SLAB_ELEMENTS // len(out))
        slab = self._cupy.empty((len(out), width))
        for start in range(0, out.shape[1], width):
            part = out[:, start : start + width]
            sums = slab[:, : part.shape[1]]
            if keep:
                sums[...] = part
            for j in range(0, len(out), _GROUP):
                self._combine(on_device[j:], vectors[:, start:], sums[j : j + _GROUP], keep)
            part[...] = sums

    def _combine(self, weights: Array, vectors: Array, out: Array, keep: float) -> None:
        outputs, n = out.shape
        self._kernel("vectors", "combine").launch(
            (blocks_of(n, _THREADS), 1), (_THREADS,), weights=weights, vectors=vectors,
            stride=row_stride(vectors), count=len(vectors), out=out, out_stride=row_stride(out),
            outputs=outputs, keep=float(keep), n=n,
        )  # fmt: skip

    def move(self, moves: Moves, starts: Array, source: Array, target: Array, *, add: bool) -> None:
        self._kernel("move", "move").launch(
            (moves.squares, 1), (_WARP, _WARPS), rectangles=moves.rectangles, factors=moves.factors,
            count=len(moves.factors), starts=starts, source=source, target=target, adding=int(add),
        )  # fmt: skip

    def precondition(
        self, diagonal: Diagonal, rows: Rows, shift: float, least: float, x: Array, out: Array
    ) -> None:
        grid = blocks_of(rows.longest, _THREADS), blocks_of(len(diagonal.rows), _HEIGHT)
        self._kernel("diagonal", "precondition").launch(
            grid, (_THREADS,), **diagonal_arguments(diagonal), starts=rows.starts,
            lengths=rows.lengths, shift=float(shift), least=float(least), x=x, out=out,
        )  # fmt: skip

    def row_minima(self, diagonal: Diagonal, rows: Rows) -> np.ndarray:
        out = self._cupy.empty(len(diagonal.rows))
        self._kernel("diagonal", "row_minima").launch(
            (blocks_of(len(out), _WARPS), 1), (_WARPS * _WARP,), **diagonal_arguments(diagonal),
            lengths=rows.lengths, out=out,
        )  # fmt: skip
        return self._cupy.asnumpy(out)

    def line_sums(
        self, diagonal: Diagonal, rows: Rows, gaps: Gaps, factors: Factors, x: Array
    ) -> LineSums:
        height, width = map(len, factors)
        cuts = [SUMS * height, SUMS * (height + width)]
        weights, out = self._weights(np.concatenate(factors)), self._cupy.zeros(cuts[1] + height)
        grid = blocks_of(rows.longest, _THREADS), blocks_of(height, _SUMMED_ROWS)
        self._kernel("line_sums", "line_sums").launch(
            grid, (_THREADS,), **diagonal_arguments(diagonal), starts=rows.starts,
            lengths=rows.lengths, energy=gaps.energy, least=gaps.least, near=gaps.near,
            scale=gaps.scale, faint=gaps.faint, row_factors=weights,
            column_factors=weights[height:], x=x, row_sums=out, column_sums=out[cuts[0] :],
            intruders=out[cuts[1] :],
        )  # fmt: skip
        of_rows, of_columns, intruders = np.split(self._cupy.asnumpy(out), cuts)
        return LineSums(
            of_rows.reshape(SUMS, -1), of_columns.reshape(SUMS, -1), intruders.view(np.int64)
        )

    def noise(self, row_keys: Array, column_keys: Array, rows: Rows, out: Array) -> None:
        self._kernel("diagonal", "noise").launch(
            (blocks_of(rows.longest, _THREADS), len(row_keys)), (_THREADS,), row_keys=row_keys,
            column_keys=column_keys, starts=rows.starts, lengths=rows.lengths, out=out,
        )  # fmt: skip

    def row_sizes(self, x: Array, squares: Array, maxima: Array) -> None:
        self._kernel("density", "row_sizes").launch(
            (blocks_of(len(x), _WARPS), 1), (_WARPS * _WARP,), x=x, stride=row_stride(x),
            rows=len(x), columns=x.shape[1], squares=squares, maxima=maxima,
        )  # fmt: skip

    def row_dots(self, x: Array, y: Array, sums: Array) -> None:
        self._kernel("density", "row_dots").launch(
            (blocks_of(len(x), _WARPS), 1), (_WARPS * _WARP,), x=x, x_stride=row_stride(x), y=y,
            y_stride=row_stride(y), rows=len(x), columns=x.shape[1], sums=sums,
        )  # fmt: skip


class CudaTerms(_Launcher, TermKernels):
    # Picoseconds on Hopper: FP64 atomics at 2.1 TB/s, L2 at 5 TB/s, and the tensor cores.
    panel_costs = PanelCosts(3.8, 1.6, 0.046)

    def __init__(self, cupy: ModuleType, gpu: int, form: str, most_shared: int) -> None:
        super().__init__(cupy, gpu, form)
        self._shared = most_shared - _STATIC_SHARED

    def mixed_shape(self, links: float) -> MixedShape:
        narrow, wide = cuda_kernels.NARROW, cuda_kernels.WIDE
        variant = narrow if links <= (narrow.links + wide.links) / 2 else wide
        # Cutting the labels repeats the atomic additions; fewer links repeat the gathers.
        return MixedShape(self._shared, variant.links, 24)

    def preload(self, couplings: Couplings, columns: int) -> None:
        self._kernel("mixed", "mixed", mixed_variant(self.form, couplings.most_links, columns))
        for file, name in cuda_kernels.SOLVER_KERNELS.items():
            self._kernel(file, name)

    def mixed(
        self, couplings: Couplings, tiles: Tiles, items: Items, x: Array, y: Array, rows: Rows
    ) -> None:
        variant = mixed_variant(self.form, couplings.most_links, x.shape[1])
        kernel = self._kernel("mixed", "mixed", variant)
        kernel.allow_shared(self._shared)
        shared = shared_bytes(couplings.most_labels, couplings.most_links)
        # Several small blocks on an SM hide each other's filling of shared memory.
        fitting = (self._shared + _STATIC_SHARED) // (shared + _STATIC_SHARED)
        warps = variant.threads // _WARP // min(fitting, max(1, variant.threads // MIXED_THREADS))
        n_tiles = blocks_of(rows.longest, TILE)
        # Blocks go through all items for one range of tiles, so that outputs meet again in L2.
        # A block that is alone on its SM takes a tile for each label, to repay its filling.
        most_tiles = max(warps * TILES_PER_WARP, couplings.most_labels if fitting == 1 else 0)
        ranges = blocks_of(n_tiles, most_tiles)
        kernel.launch(
            (len(items.heads), ranges), (_WARP * warps,), shared, items=items.heads,
            link_rows=items.rows, term_starts=items.term_starts, terms=items.terms,
            passes=couplings.passes, integrals=couplings.integrals,
            integral_stride=row_stride(couplings.integrals), spans=tiles.spans, labels=tiles.labels,
            words=tiles.words, ends=tiles.ends, tiles=tiles.spans.shape[1],
            tiles_per_block=blocks_of(n_tiles, ranges), x=x, x_stride=row_stride(x), y=y,
            starts=rows.starts, lengths=rows.lengths,
        )  # fmt: skip

    def same_spin(self, panels: Panels, x: Array, y: Array) -> None:
        count, columns = len(panels.heads), x.shape[1]
        run = max(1, 8 * STEPS_PER_BLOCK * count // len(panels.orders))
        grid = _CHUNKS * blocks_of(count, run), blocks_of(columns, _CHUNKS * _COLUMNS)
        self._kernel("same_spin", "same_spin").launch(
            grid, (_COLUMNS,), heads=panels.heads, panels=count, run=run, rows=panels.rows,
            orders=panels.orders, fragments=panels.fragments, x=x, x_stride=row_stride(x), y=y,
            y_stride=row_stride(y), columns=columns,
        )  # fmt: skip

    def spin_flips(
        self, lists: LabelLists, links: RowLinks, scale: float, x: Array, y: Array, rows: Rows
    ) -> None:
        grid = blocks_of(len(links.heads), _WARPS), blocks_of(rows.longest, STRETCH)
        self._kernel("spin", "spin_flips").launch(
            grid, (_WARPS * _WARP,), heads=links.heads, rows=len(links.heads),
            row_links=links.links, list_starts=lists.starts, labels=lists.labels,
            column_links=lists.links, scale=float(scale), x=x, x_stride=row_stride(x), y=y,
            starts=rows.starts, lengths=rows.lengths,
        )  # fmt: skip

    def overlap_copies(self, labels: int) -> int:
        return max(1, min(64, (1 << 18) // max(1, labels**2)))

    def overlaps(self, table: Overlaps, bra: Array, ket: Array, out: Array) -> None:
        grid = blocks_of(len(table.heads), _WARPS), blocks_of(bra.shape[1], _OVERLAP_COLUMNS)
        self._kernel("density", "overlaps").launch(
            grid, (_WARPS * _WARP,), heads=table.heads, squares=len(table.heads),
            members=table.members, bra=bra, bra_stride=row_stride(bra), bra_start=table.bra_start,
            ket=ket, ket_stride=row_stride(ket), ket_start=table.ket_start, columns=bra.shape[1],
            chunk=_OVERLAP_COLUMNS, out=out, labels=out.shape[1], copies=len(out),
        )  # fmt: skip

    def mixed_density(
        self, groups: LabelGroups, links: RowLinks, bra: Array, rows: Rows, ket: Array, out: Array
    ) -> None:
        grid = blocks_of(len(links.heads), _WARPS), len(groups.heads)
        self._kernel("density", "mixed_density").launch(
            grid, (_WARPS * _WARP,), row_heads=links.heads, items=len(links.heads),
            links=links.links, group_heads=groups.heads, group_labels=groups.labels,
            strings=groups.columns, words=groups.words, bra=bra, starts=rows.starts,
            lengths=rows.lengths, ket=ket, ket_stride=row_stride(ket), out=out, labels=len(out),
        )  # fmt: skip
