"""Tables and launch shapes of the terms of a GPU's cheap product."""

from typing import NamedTuple, cast

import numpy as np

from fulqrum_gpu.devices import cuda_kernels
from fulqrum_gpu.devices.base import Array, Device
from fulqrum_gpu.devices.cuda_arguments import blocks_of, row_stride
from fulqrum_gpu.devices.cuda_kernels import Kernel, ShortVariant, load_kernel
from fulqrum_gpu.devices.short import ShortTable, ShortTerms
from fulqrum_gpu.tables.graph import TILE
from fulqrum_gpu.tables.mixed import WINDOW, Couplings, Items, Tiles
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.observables import STRETCH, LabelLists, RowLinks
from fulqrum_gpu.tables.panels import PANEL_ROWS, Panels
from fulqrum_gpu.tables.short_mixed import ShortTiles, bundled_heads, short_tiles

INTERLEAVED = 1 << 26  # numbers of the mixed term's source that are interleaved at a time
STEPS_PER_BLOCK = 20  # of the same-spin term, about
_MIXED_WARPS = 4  # in a block, at the least
_TILES_PER_WARP = 20
_PANEL_WARPS, _PANEL_CHUNKS = 4, 2
_STATIC_SHARED = 5120  # the mixed kernel's own, and what the driver reserves for a block
_WARP, _THREADS = 32, 256
_PANEL_COLUMNS = 64  # that a warp takes


class Bundles(NamedTuple):
    """The items of the mixed term, several source rows at a time."""

    heads: np.ndarray  # as `bundled_heads` gives them
    firsts: list[int]  # the first head of each bundle, and their number
    groups: int  # the most that a head has
    variant: ShortVariant
    items: Items


class ShortPanels(NamedTuple):
    """Fragments in FP16, beside the FP64 table that says where they belong."""

    fragments: np.ndarray
    panels: Panels


def _shared_bytes(labels: int, rows: int, groups: int) -> int:
    return 16 * labels * (rows * groups + 1)


class CudaShortTerms(ShortTerms):
    def __init__(self, device: Device, gpu: int, form: str, most_shared: int) -> None:
        self._device = device
        self._gpu = gpu
        self._form = form
        self._shared = most_shared - _STATIC_SHARED
        self._interleaved: Array | None = None

    def _kernel(self, file: str, name: str, variant: ShortVariant | None = None) -> Kernel:
        return load_kernel(self._gpu, self._form, file, name, variant)

    def release(self) -> None:
        """Give back the scratch."""
        self._interleaved = None

    def couplings(self, couplings: Couplings) -> ShortTable:
        return couplings._replace(integrals=couplings.integrals.astype(np.float16))

    def tiles(self, tiles: Tiles) -> ShortTable:
        return short_tiles(Tiles(*map(self._device.to_host, tiles)))

    def items(self, couplings: Couplings, items: Items) -> ShortTable:
        on_host = items._replace(heads=self._device.to_host(items.heads))
        variant, groups = self._shape(couplings)
        heads = bundled_heads(on_host, variant.rows, groups)
        firsts = np.searchsorted(heads[:, 0], np.arange(heads[-1, 0] + 2)).tolist()
        most = blocks_of(int(heads[:, 2 + variant.rows :].max()), 8)
        return Bundles(heads, firsts, most, variant, items)

    def _shape(self, couplings: Couplings) -> tuple[ShortVariant, int]:
        """The kernel, and the groups of links that its shared memory has room for."""
        narrow, wide = cuda_kernels.SHORT_NARROW, cuda_kernels.SHORT_WIDE
        fitting = self._shared // (16 * couplings.most_labels) - 1
        many_links = couplings.most_links > cuda_kernels.NARROW.links
        variant = wide if many_links or fitting < narrow.rows * narrow.groups else narrow
        return variant, min(variant.groups, fitting // variant.rows)

    def panels(self, panels: Panels, factor: float, own_sources: np.ndarray) -> ShortTable:
        # The kernel reads one step's fragments ahead.
        fragments = self._device.zeros(len(panels.fragments) + 8 * PANEL_ROWS, dtype=np.float16)
        self._kernel("short_same_spin", "shorten_panels").launch(
            (len(panels.heads), 1), (_THREADS,), heads=panels.heads, rows=panels.rows,
            orders=panels.orders, fragments=panels.fragments,
            own_sources=self._device.upload(own_sources), factor=float(factor), out=fragments,
        )  # fmt: skip
        return ShortPanels(fragments, panels)

    def mixed(
        self,
        couplings: ShortTable,
        tiles: ShortTable,
        items: ShortTable,
        x: Array,
        y: Array,
        rows: Rows,
    ) -> None:
        bundles = cast(Bundles, items)
        variant = bundles.variant._replace(windows=x.shape[1] > WINDOW)
        places = TILE * blocks_of(x.shape[1] + blocks_of(x.shape[1], WINDOW), TILE)
        count = len(bundles.firsts) - 1
        step = blocks_of(count, blocks_of(count * places * variant.rows, INTERLEAVED))
        for first in range(0, count, step):
            span = range(first, min(count, first + step))
            part = x[span.start * variant.rows : span.stop * variant.rows]
            source = self._interleave(part, places, variant)
            tables = cast(Couplings, couplings), cast(ShortTiles, tiles), bundles
            self._multiply(*tables, variant, span, source, y, rows)

    def _interleave(self, x: Array, places: int, variant: ShortVariant) -> Array:
        """[bundle, place, row of the bundle]."""
        shape = blocks_of(len(x), variant.rows), places, variant.rows
        size = shape[0] * places * variant.rows
        if self._interleaved is None or self._interleaved.size < size:
            self._interleaved = self._device.empty(size, dtype=x.dtype)
        out = self._interleaved[:size].reshape(shape)
        self._kernel("short_mixed", "interleave", variant).launch(
            (blocks_of(places, _THREADS), len(out)), (_THREADS,), x=x, x_stride=row_stride(x),
            rows=len(x), columns=x.shape[1], out=out, places=places,
        )  # fmt: skip
        return out

    def _multiply(
        self,
        couplings: Couplings,
        tiles: ShortTiles,
        bundles: Bundles,
        variant: ShortVariant,
        span: range,
        source: Array,
        y: Array,
        rows: Rows,
    ) -> None:
        """`source` holds the bundles of `span`."""
        kernel = self._kernel("short_mixed", "short_mixed", variant)
        kernel.allow_shared(self._shared)
        shared = _shared_bytes(couplings.most_labels, variant.rows, bundles.groups)
        # Blocks take whole rows where they can: the fewer sources an SM has, the more stay in L1.
        fitting = (self._shared + _STATIC_SHARED) // (shared + _STATIC_SHARED)
        n_tiles, warps = blocks_of(rows.longest, TILE), variant.threads // _WARP
        wanted = max(_MIXED_WARPS, n_tiles // (2 * _TILES_PER_WARP))
        warps //= min(fitting, max(1, warps // wanted))
        ranges = blocks_of(
            n_tiles, warps * _TILES_PER_WARP * (2 if warps > 2 * _MIXED_WARPS else 1)
        )
        heads = bundles.heads[bundles.firsts[span.start] : bundles.firsts[span.stop]]
        items = bundles.items
        kernel.launch(
            (len(heads), ranges), (_WARP * warps,), shared, heads=heads, link_rows=items.rows,
            term_starts=items.term_starts, terms=items.terms, passes=couplings.passes,
            integrals=couplings.integrals, integral_stride=row_stride(couplings.integrals),
            firsts=tiles.firsts, entries=tiles.entries, words=tiles.words, windows=tiles.windows,
            tiles=tiles.tiles, tiles_per_block=blocks_of(n_tiles, max(1, ranges)), bundles=source,
            first_bundle=span.start, places=source.shape[1], y=y, starts=rows.starts,
            lengths=rows.lengths,
        )  # fmt: skip

    def same_spin(self, panels: ShortTable, x: Array, y: Array) -> None:
        fragments, table = cast(ShortPanels, panels)
        count, columns = len(table.heads), TILE * blocks_of(x.shape[1], TILE)
        run = max(1, 8 * STEPS_PER_BLOCK * count // len(table.orders))
        across = blocks_of(columns, _PANEL_WARPS * _PANEL_COLUMNS)
        chunks = min(_PANEL_CHUNKS, across)
        grid = chunks * blocks_of(count, run), blocks_of(across, chunks)
        self._kernel("short_same_spin", "short_same_spin").launch(
            grid, (_PANEL_WARPS * _WARP,), heads=table.heads, panels=count, run=run,
            rows=table.rows, orders=table.orders, fragments=fragments, x=x, x_stride=row_stride(x),
            y=y, y_stride=row_stride(y), columns=columns, chunks=chunks,
        )  # fmt: skip

    def spin_flips(
        self, lists: LabelLists, links: RowLinks, scale: float, x: Array, y: Array, rows: Rows
    ) -> None:
        grid = blocks_of(len(links.heads), _THREADS // _WARP), blocks_of(rows.longest, STRETCH)
        self._kernel("short_spin", "short_spin_flips").launch(
            grid, (_THREADS,), heads=links.heads, rows=len(links.heads), row_links=links.links,
            list_starts=lists.starts, labels=lists.labels, column_links=lists.links,
            scale=np.float32(scale), x=x, x_stride=row_stride(x), y=y, starts=rows.starts,
            lengths=rows.lengths,
        )  # fmt: skip
