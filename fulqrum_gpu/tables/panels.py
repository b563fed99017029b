"""A same-spin matrix as small dense panels, in the order that the tensor cores read them.

The pieces of one clique and symmetry form a dense block, which is cut into panels of up to 48 rows.
Small blocks that share rows may be merged. What is left over is gathered in panels of 8 rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fulqrum_gpu.tables.bits import compiled
from fulqrum_gpu.tables.elements import SpinIntegrals
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.merging import PanelCosts, merge_blocks
from fulqrum_gpu.tables.pieces import Pieces, row_pieces
from fulqrum_gpu.tables.workers import Workers, cut_runs, expand, int32_rows, offsets, runs

PANEL_ROWS = 48
_LEAST_ROWS = 3  # of a panel; fewer share too few loads to pay for their atomic additions
_MERGED_AT_ONCE = 2048  # blocks, by one thread


class Panels(NamedTuple):
    """A fragment is 8 rows by 8 sources, row-major; a step is a panel's next 8 sources."""

    heads: np.ndarray  # (n, 4): first step, sources, fragments a step, first fragment
    rows: np.ndarray  # (n, 48) output strings, then -1
    orders: np.ndarray  # (8 steps + 8, 2): a step's sources, beside its fragments and then -1
    fragments: np.ndarray
    elements: int  # before padding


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
    sector = sectors[rows[pieces.row]]
    block = _blocks(pieces, sector)
    if costs is not None and len(block):
        block = _merged(pieces, block, (len(rows), len(sources)), costs, workers)
    piece, panel, slot = _assign(pieces.row, block, sector)
    firsts = runs(panel)
    count = len(firsts) - 1
    out_rows = np.full((count, PANEL_ROWS), -1, np.int32)
    out_rows[panel, slot] = pieces.row[piece]
    tiles = -(-np.count_nonzero(out_rows >= 0, axis=1) // 8)
    elements = (pieces.starts, pieces.columns, pieces.values)
    parts = workers.split(range(count))

    def sweep(*out: np.ndarray) -> None:
        plan = firsts, piece, slot
        workers.map(lambda s: _fill(elements, plan, s.start, s.stop, len(sources), out), parts)

    heads = np.zeros((count, 4), np.int32)
    sweep(heads, np.empty((0, 2), np.int32), np.empty(0))
    steps = -(-heads[:, 1].astype(np.int64) // 8)
    first_step, first_fragment = offsets(steps), offsets(steps * tiles)
    heads = int32_rows(first_step[:-1], heads[:, 1], tiles, first_fragment[:-1])
    orders = np.zeros((8 * first_step[-1] + 8, 2), np.int32)
    fragments = np.zeros(64 * first_fragment[-1])
    sweep(heads, orders, fragments)
    return Panels(heads, out_rows, orders, fragments, len(pieces.values))


def _blocks(pieces: Pieces, sector: np.ndarray) -> np.ndarray:
    """The block of each piece; a left-over piece is a block by itself.

    Blocks ascend by sector and then by parent, so that neighbours find each other's rows in cache.
    """
    keys = pieces.in_clique, pieces.parent[:, 0], pieces.parent[:, 1], sector
    order = np.lexsort(keys)
    block = np.empty(len(order), np.int64)
    block[order] = expand(cut_runs(runs(*(key[order] for key in keys)), PANEL_ROWS, 8)[2])[0]
    return block


def _merged(
    pieces: Pieces,
    block: np.ndarray,
    shape: tuple[int, int],
    costs: PanelCosts,
    workers: Workers,
) -> np.ndarray:
    def pattern(members: np.ndarray, starts: np.ndarray, width: int) -> csr_array:
        return csr_array((np.ones(len(members), bool), members, starts), (len(starts) - 1, width))

    order = np.argsort(block, kind="stable")
    starts = runs(block[order])
    holds = pattern(order, starts, len(order))
    rows = pattern(pieces.row, np.arange(len(order) + 1), shape[0])
    sources = pattern(pieces.columns, pieces.starts, shape[1])

    def merge(span: slice) -> np.ndarray:
        part = holds[span]
        return span.start + merge_blocks(part @ rows, part @ sources, PANEL_ROWS, costs)

    count = len(starts) - 1
    cuts = cut_runs(np.array([0, count]), _MERGED_AT_ONCE, 1)[1].tolist()
    return np.concatenate(workers.map(merge, map(slice, cuts, [*cuts[1:], count])))[block]


def _assign(row: np.ndarray, block: np.ndarray, sector: np.ndarray) -> tuple[np.ndarray, ...]:
    """The pieces in panel order, with the panel of each and its row there."""

    def lines(block: np.ndarray) -> tuple[np.ndarray, ...]:
        """That order, and there each piece's block, its row in it, and the rows that it has."""
        order = np.lexsort((row, block, sector))
        line = expand(np.diff(runs(row[order], block[order])))[0]
        starts = runs(block[order], sector[order])
        owner, first = expand(np.diff(starts))[0], line[starts[:-1]]
        return order, owner, line - first[owner], (line[starts[1:] - 1] - first + 1)[owner]

    order, _, _, height = lines(block)
    block = block.copy()
    block[order[height < _LEAST_ROWS]] = -1
    order, owner, slot, _ = lines(block)
    group, slot = np.divmod(slot, np.where(block[order] < 0, 8, PANEL_ROWS))
    return order, expand(np.diff(runs(owner, group)))[0], slot


@compiled
def _fill(
    elements: tuple[np.ndarray, ...],
    plan: tuple[np.ndarray, ...],
    start: int,
    stop: int,
    n_sources: int,
    out: tuple[np.ndarray, ...],
) -> None:
    """Count each panel's sources; once `fragments` has room, write its orders and values."""
    starts, columns, values = elements
    firsts, pieces, slots = plan
    heads, orders, fragments = out
    seen_in, place = np.zeros(n_sources, np.int64), np.empty(n_sources, np.int64)
    for panel in range(start, stop):
        first, tiles, first_fragment = 8 * heads[panel, 0], heads[panel, 2], heads[panel, 3]
        width = 0
        for k in range(firsts[panel], firsts[panel + 1]):
            for e in range(starts[pieces[k]], starts[pieces[k] + 1]):
                column = columns[e]
                if seen_in[column] != panel + 1:
                    seen_in[column], place[column] = panel + 1, width
                    width += 1
                if len(fragments):
                    at = place[column]
                    orders[first + at, 0] = column
                    fragment = first_fragment + (at >> 3) * tiles + (slots[k] >> 3)
                    fragments[64 * fragment + 8 * (slots[k] & 7) + (at & 7)] = values[e]
        heads[panel, 1] = width
        for at in range((width + 7) // 8 * 8 if len(fragments) else 0):
            step, i = at >> 3, at & 7
            orders[first + at, 0] = orders[first + min(at, width - 1), 0]
            orders[first + at, 1] = first_fragment + step * tiles + i if i < tiles else -1
