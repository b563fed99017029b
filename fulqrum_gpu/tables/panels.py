"""A same-spin matrix as small dense panels, in the order that the tensor cores read them.

Strings with a common two-electron parent and equal symmetry form a dense clique, which is cut into
panels of up to 32 rows. Elements that fit no clique are gathered in panels of 8 rows.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled
from fulqrum_gpu.tables.elements import SpinIntegrals
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.pieces import Pieces, row_pieces
from fulqrum_gpu.tables.workers import Workers, cut_runs, expand, int32_rows, offsets, runs

PANEL_ROWS = 32
_LEAST_CLIQUE = 3  # rows; fewer share too few loads to pay for their atomic additions


class Panels(NamedTuple):
    """A fragment is 8 rows by 4 sources, row-major; a step is a panel's next 4 sources."""

    heads: np.ndarray  # (n, 4): first step, steps, fragments a step, first fragment
    rows: np.ndarray  # (n, 32) output strings, then -1
    sources: np.ndarray  # 4 source strings a step
    fragments: np.ndarray
    elements: int  # before padding


def build_panels(
    graph: StringGraph,
    spin: SpinIntegrals,
    sectors: np.ndarray,
    rows: range,
    sources: range,
    workers: Workers,
) -> Panels:
    """The block <rows| H_spin |sources>; neither range is empty."""
    pieces = row_pieces(graph, spin, sectors, rows, sources, workers)
    piece, panel, slot = _assign(pieces, sectors[rows.start : rows.stop])
    firsts = runs(panel)
    count = len(firsts) - 1
    out_rows = np.full((count, PANEL_ROWS), -1, np.int32)
    out_rows[panel, slot] = pieces.row[piece]
    tiles = -(-np.count_nonzero(out_rows >= 0, axis=1) // 8)
    elements = (pieces.starts, pieces.columns, pieces.values)
    parts = workers.split(range(count))

    def sweep(heads: np.ndarray, columns: np.ndarray, fragments: np.ndarray) -> None:
        plan, out = (firsts, piece, slot), (heads, columns, fragments)
        workers.map(lambda s: _fill(elements, plan, s.start, s.stop, len(sources), out), parts)

    heads = np.zeros((count, 4), np.int32)
    sweep(heads, np.empty(0, np.int32), np.empty(0))
    steps = heads[:, 1].astype(np.int64)
    first_step, first_fragment = offsets(steps), offsets(steps * tiles)
    heads = int32_rows(first_step[:-1], steps, tiles, first_fragment[:-1])
    columns, fragments = np.empty(4 * first_step[-1], np.int32), np.zeros(32 * first_fragment[-1])
    sweep(heads, columns, fragments)
    return Panels(heads, out_rows, columns, fragments, len(pieces.values))


def _assign(pieces: Pieces, sectors: np.ndarray) -> tuple[np.ndarray, ...]:
    """The pieces in panel order, with the panel of each and its row there."""
    keys = (sectors[pieces.row], pieces.parent[:, 0], pieces.parent[:, 1])
    order = np.flatnonzero(pieces.in_clique)
    order = order[np.lexsort([key[order] for key in keys])]
    starts = runs(*(key[order] for key in keys))
    sizes = np.diff(starts)
    # In the order of their parents, neighbouring cliques find each other's rows in cache.
    kept = np.flatnonzero(sizes >= _LEAST_CLIQUE)
    clique, place = expand(sizes[kept])
    dense = order[starts[kept][clique] + place]
    panel, slot = expand(cut_runs(offsets(sizes[kept]), PANEL_ROWS, 8)[2])

    left = np.ones(len(pieces.row), bool)
    left[dense] = False
    rest = np.flatnonzero(left)
    rest = rest[np.argsort(keys[0][rest], kind="stable")]
    line = expand(np.diff(runs(pieces.row[rest])))[0]
    first_dense = line[-1] // 8 + 1 if len(line) else 0
    return (
        np.concatenate([rest, dense]),
        np.concatenate([line // 8, first_dense + panel]),
        np.concatenate([line % 8, slot]),
    )


@compiled
def _fill(
    elements: tuple[np.ndarray, ...],
    plan: tuple[np.ndarray, ...],
    start: int,
    stop: int,
    n_sources: int,
    out: tuple[np.ndarray, ...],
) -> None:
    """Count each panel's steps; once `fragments` has room, write its sources and values."""
    starts, columns, values = elements
    firsts, pieces, slots = plan
    heads, sources, fragments = out
    seen_in, place = np.zeros(n_sources, np.int64), np.empty(n_sources, np.int64)
    for panel in range(start, stop):
        first_source, tiles, first_fragment = 4 * heads[panel, 0], heads[panel, 2], heads[panel, 3]
        width = 0
        for k in range(firsts[panel], firsts[panel + 1]):
            for e in range(starts[pieces[k]], starts[pieces[k] + 1]):
                column = columns[e]
                if seen_in[column] != panel + 1:
                    seen_in[column], place[column] = panel + 1, width
                    width += 1
                if len(fragments):
                    at = place[column]
                    sources[first_source + at] = column
                    fragment = first_fragment + (at >> 2) * tiles + (slots[k] >> 3)
                    fragments[32 * fragment + 4 * (slots[k] & 7) + (at & 3)] = values[e]
        heads[panel, 1] = (width + 3) // 4
        if len(fragments):
            for at in range(width, 4 * heads[panel, 1]):
                sources[first_source + at] = sources[first_source]
