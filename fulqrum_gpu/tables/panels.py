"""A same-spin matrix as small dense panels, in the order that the tensor cores read them.

The pieces of one clique and symmetry form a dense block, which is cut into panels of up to 48 rows.
Small blocks that share rows may be merged. What is left over is gathered in panels of 8 rows.

The panels are first outlined, with a bit for each element. The pieces are dropped before the values
are formed, so the build takes little more memory than its result.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.memory import return_freed_memory
from fulqrum_gpu.tables.bits import compiled, distance, int64, leaf, lowest
from fulqrum_gpu.tables.elements import SpinIntegrals, antisymmetrized, double, same_spin_element
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.merging import PanelCosts, merged_blocks
from fulqrum_gpu.tables.pieces import Pieces, row_pieces
from fulqrum_gpu.tables.room import LARGE, require_room
from fulqrum_gpu.tables.workers import Workers, cut_runs, int32_rows, offsets, runs

PANEL_ROWS = 48
_LEAST_ROWS = 3  # of a panel; fewer share too few loads to pay for their atomic additions
_FRAGMENT_BYTES = 512
_LEAST_ELEMENTS = 1 << 16  # that repay handing panels to another thread


class Panels(NamedTuple):
    """A fragment is 8 rows by 8 sources, row-major; a step is a panel's next 8 sources."""

    heads: np.ndarray  # (n, 4): first step, sources, fragments a step, first fragment
    rows: np.ndarray  # (n, 48) output strings, then -1
    orders: np.ndarray  # (8 steps + 8, 2): a step's sources, beside its fragments and then -1
    fragments: np.ndarray
    elements: int  # before padding


class _Outline(NamedTuple):
    """Panels without their values."""

    heads: np.ndarray
    rows: np.ndarray
    orders: np.ndarray
    masks: np.ndarray  # for each fragment, a bit for each of its 64 elements that the panel carries


def build_panels(
    graph: StringGraph,
    spin: SpinIntegrals,
    sectors: np.ndarray,
    rows: np.ndarray,
    sources: np.ndarray,
    workers: Workers,
    costs: PanelCosts | None = None,
) -> Panels:
    """The block <rows| H_spin |sources>; neither list is empty. Without costs, nothing merges."""
    pieces = row_pieces(graph, spin, sectors, rows, sources, workers)
    elements = len(pieces.columns)
    sector = sectors[rows][pieces.row]
    block = _blocks(pieces, graph.words[rows], sector)
    if costs is not None and len(block):
        block = merged_blocks(pieces, block, len(sources), PANEL_ROWS, costs, workers)[block]
    outline = _outline(pieces, *_assign(pieces.row, block, sector), len(sources), workers)
    del pieces, sector, block

    size = _FRAGMENT_BYTES * len(outline.masks)
    if size >= LARGE:
        return_freed_memory()
    require_room(size, "a same-spin table")
    fragments = np.zeros(64 * len(outline.masks))
    strings = graph.words, rows, sources
    workers.map(
        lambda part: _fill(outline, spin, *strings, fragments, part.start, part.stop),
        _parts(len(outline.heads), elements, workers),
    )
    return Panels(outline.heads, outline.rows, outline.orders, fragments, elements)


def _parts(panels: int, elements: int, workers: Workers) -> list[range]:
    return workers.split(range(panels), 1 + panels * _LEAST_ELEMENTS // max(1, elements))


def _blocks(pieces: Pieces, words: np.ndarray, sector: np.ndarray) -> np.ndarray:
    """The block of each piece; a left-over piece is a block by itself. `words` are the rows'.

    Blocks ascend by sector and then by parent, so that neighbours find each other's rows in cache.
    """
    keys = [pieces.in_clique, pieces.parents(words, 0)]
    keys += [key for key in (pieces.parents(words, 1), sector) if key.any()]
    order = np.lexsort(keys)
    sizes = cut_runs(runs(*(key[order] for key in keys)), PANEL_ROWS, 8)[2]
    block = np.empty(len(order), np.int64)
    block[order] = np.repeat(np.arange(len(sizes)), sizes)
    return block


def _assign(
    row: np.ndarray, block: np.ndarray, sector: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pieces in panel order, with the panel of each and its row there. `row` ascends."""

    def lines(block: np.ndarray) -> tuple[np.ndarray, ...]:
        """That order, where each block starts in it, and there each piece's row in its block."""
        order = np.lexsort((block, sector))
        starts = runs(block[order], sector[order])
        line = _numbered(runs(row[order], block[order]))
        return order, starts, line - np.repeat(line[starts[:-1]], np.diff(starts))

    order, starts, slot = lines(block)
    too_low = slot[starts[1:] - 1] + 1 < _LEAST_ROWS
    block = block.copy()
    block[order[np.repeat(too_low, np.diff(starts))]] = -1
    order, starts, slot = lines(block)
    group, slot = np.divmod(slot, np.where(block[order] < 0, 8, PANEL_ROWS))
    return order, _numbered(runs(_numbered(starts), group)), slot


def _numbered(starts: np.ndarray) -> np.ndarray:
    """The number of the run in which each item lies."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _outline(
    pieces: Pieces,
    piece: np.ndarray,
    panel: np.ndarray,
    slot: np.ndarray,
    n_sources: int,
    workers: Workers,
) -> _Outline:
    """Piece piece[k] goes to the row slot[k] of panel[k], and `panel` ascends."""
    firsts = runs(panel)
    count = len(firsts) - 1
    rows = np.full((count, PANEL_ROWS), -1, np.int32)
    rows[panel, slot] = pieces.row[piece]
    tiles = -(-np.count_nonzero(rows >= 0, axis=1) // 8)

    def sweep(outline: _Outline) -> None:
        plan = firsts, piece, slot
        workers.map(
            lambda part: _trace(pieces, plan, n_sources, outline, part.start, part.stop),
            _parts(count, len(pieces.columns), workers),
        )

    heads = np.zeros((count, 4), np.int32)
    sweep(_Outline(heads, rows, np.empty((0, 2), np.int32), np.empty(0, np.int64)))
    steps = -(-heads[:, 1].astype(np.int64) // 8)
    first_step, first_fragment = offsets(steps), offsets(steps * tiles)
    outline = _Outline(
        heads=int32_rows(first_step[:-1], heads[:, 1], tiles, first_fragment[:-1]),
        rows=rows,
        orders=np.zeros((8 * first_step[-1] + 8, 2), np.int32),
        masks=np.zeros(first_fragment[-1], np.int64),
    )
    sweep(outline)
    return outline


@compiled
def _trace(
    pieces: Pieces,
    plan: tuple[np.ndarray, ...],
    n_sources: int,
    outline: _Outline,
    start: int,
    stop: int,
) -> None:
    """Count the sources of these panels; once there are masks, write those and the orders."""
    firsts, piece, slots = plan
    heads, _, orders, masks = outline
    seen_in, place = np.zeros(n_sources, np.int32), np.empty(n_sources, np.int32)
    for panel in range(start, stop):
        first, tiles, first_fragment = 8 * heads[panel, 0], heads[panel, 2], heads[panel, 3]
        width = 0
        for k in range(firsts[panel], firsts[panel + 1]):
            begin, slot = pieces.start[piece[k]], slots[k]
            for e in range(begin, begin + pieces.length[piece[k]]):
                column = np.uint32(pieces.columns[e])
                if seen_in[column] != panel + 1:
                    seen_in[column], place[column] = panel + 1, width
                    if len(masks):
                        orders[first + width, 0] = column
                    width += 1
                if len(masks):
                    at = place[column]
                    fragment = first_fragment + (at >> 3) * tiles + (slot >> 3)
                    masks[fragment] |= 1 << (8 * (slot & 7) + (at & 7))
        heads[panel, 1] = width
        for at in range((width + 7) // 8 * 8 if len(masks) else 0):
            step, i = at >> 3, at & 7
            orders[first + at, 0] = orders[first + min(at, width - 1), 0]
            orders[first + at, 1] = first_fragment + step * tiles + i if i < tiles else -1


@leaf
def _fill(
    outline: _Outline,
    spin: SpinIntegrals,
    words: np.ndarray,
    rows: np.ndarray,
    sources: np.ndarray,
    fragments: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write the values of these panels. `rows` and `sources` give the string at each place."""
    heads, outputs, orders, masks = outline
    for panel in range(start, stop):
        tiles, fragment = heads[panel, 2], int64(heads[panel, 3])
        for step in range(heads[panel, 0], heads[panel, 0] + (heads[panel, 1] + 7) // 8):
            for tile in range(tiles):
                mask = masks[fragment]
                while mask:
                    at = lowest(mask, int64(0))
                    mask &= mask - 1
                    i = rows[outputs[panel, 8 * tile + (at >> 3)]]
                    j = sources[orders[8 * step + (at & 7), 0]]
                    if distance(words, i, j) == 2:  # nearly all are, and so are spared a call
                        p, r, q, s, sign = double(
                            words[i, 0], words[i, 1], words[j, 0], words[j, 1]
                        )
                        value = sign * antisymmetrized(spin.eri, spin.pair, p, r, q, s)
                    else:
                        value = same_spin_element(spin, words, i, j)
                    fragments[64 * fragment + at] = value
                fragment += 1
