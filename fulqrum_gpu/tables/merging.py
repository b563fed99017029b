"""Joining small dense blocks that share rows into panels, where that costs a device less."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled, leaf
from fulqrum_gpu.tables.pieces import Pieces
from fulqrum_gpu.tables.workers import Workers, cut_runs, runs

Lists = tuple[np.ndarray, np.ndarray]  # starts, members
_MERGED_AT_ONCE = 2048  # blocks, by one thread


class PanelCosts(NamedTuple):
    """For each column: to add to a row, to read a source, and an element, zero or not."""

    row: float
    source: float
    element: float


def merged_blocks(
    pieces: Pieces,
    block: np.ndarray,
    n_sources: int,
    most_rows: int,
    costs: PanelCosts,
    workers: Workers,
) -> np.ndarray:
    """For each block, the one whose panel it joins; `block` is that of each piece.

    Of some neighbouring blocks, the tallest one left starts a panel. That takes in, one by one, the
    block which then saves the largest share of its own cost, for as long as one fits and saves
    anything.
    """
    order = len(block) - 1 - np.argsort(block[::-1], kind="stable")
    firsts = runs(block[order])
    joins = np.empty(len(firsts) - 1, np.int64)
    _, starts, counts = cut_runs(np.array([0, len(joins)]), _MERGED_AT_ONCE, 1)

    def merge(turns: range) -> None:
        numbers = np.full(n_sources, -1, np.int32)
        for turn in turns:
            start, stop = starts[turn], starts[turn] + counts[turn]
            mine = order[firsts[start] : firsts[stop]]
            bounds = firsts[start : stop + 1] - firsts[start]
            rows = bounds, np.unique(pieces.row[mine], return_inverse=True)[1].astype(np.int32)
            sources = _sources(pieces, mine, bounds, numbers)
            seeds = np.argsort(-np.diff(bounds), kind="stable")
            joins[start:stop] = start + _merge(rows, sources, seeds, most_rows, costs)

    workers.map(merge, workers.split(range(len(starts))))
    return joins


@compiled
def _inverse(lists: Lists) -> Lists:
    """For each member, the lists that have it."""
    starts, members = lists
    count = 0
    for member in members:
        count = max(count, member + 1)
    place, having = np.zeros(count + 2, np.int64), np.empty(len(members), np.int32)
    for member in members:
        place[member + 2] += 1
    for member in range(count):
        place[member + 2] += place[member + 1]
    for number in range(len(starts) - 1):
        for member in members[starts[number] : starts[number + 1]]:
            having[place[member + 1]] = number
            place[member + 1] += 1
    return place[:-1], having


@compiled
def _sources(pieces: Pieces, mine: np.ndarray, bounds: np.ndarray, numbers: np.ndarray) -> Lists:
    """The distinct sources of each block, numbered from 0 as they are met.

    Block b has the pieces mine[bounds[b]:bounds[b + 1]]. `numbers` must be -1 and is left so.
    """
    starts = np.zeros(len(bounds), np.int64)
    most = 0
    for piece in mine:
        most += pieces.length[piece]
    members = np.empty(most, np.int32)
    met, last_block = np.empty(len(numbers), np.int32), np.empty(len(numbers), np.int32)
    count = n_met = 0
    for block in range(len(bounds) - 1):
        for piece in mine[bounds[block] : bounds[block + 1]]:
            start = pieces.start[piece]
            for column in pieces.columns[start : start + pieces.length[piece]]:
                if numbers[column] < 0:
                    numbers[column], met[n_met], last_block[n_met] = n_met, column, -1
                    n_met += 1
                if last_block[numbers[column]] != block:
                    last_block[numbers[column]] = block
                    members[count] = numbers[column]
                    count += 1
        starts[block + 1] = count
    for column in met[:n_met]:
        numbers[column] = -1
    return starts, members[:count]


@leaf
def _cost(rows: int, sources: int, costs: PanelCosts) -> float:
    return costs.row * rows + sources * (costs.source + costs.element * ((rows + 7) // 8 * 8))


@leaf
def _take(
    block: int,
    panel: int,
    lines: Lists,
    blocks: Lists,
    held_by: np.ndarray,
    shared: np.ndarray,
    met: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Add the block's lines (rows, or sources) to the panel's.

    `shared` counts the panel's lines in each block, and `met` lists the blocks that have any.
    `sizes` are the numbers of those lines and of those blocks.
    """
    for line in lines[1][lines[0][block] : lines[0][block + 1]]:
        if held_by[line] != panel:
            held_by[line] = panel
            sizes[0] += 1
            for other in blocks[1][blocks[0][line] : blocks[0][line + 1]]:
                if shared[other] == 0:
                    met[sizes[1]] = other
                    sizes[1] += 1
                shared[other] += 1


@compiled
def _merge(
    rows: Lists, sources: Lists, seeds: np.ndarray, most_rows: int, costs: PanelCosts
) -> np.ndarray:
    with_row, with_source = _inverse(rows), _inverse(sources)
    joins = np.full(len(seeds), -1)
    row_in, source_in = np.full(len(with_row[0]), -1), np.full(len(with_source[0]), -1)
    shared, met = np.zeros((2, len(seeds)), np.int32), np.empty((2, len(seeds)), np.int32)
    sizes = np.zeros((2, 2), np.int64)
    for seed in seeds:
        best = seed if joins[seed] < 0 else -1
        while best >= 0:
            joins[best] = seed
            _take(best, seed, rows, with_row, row_in, shared[0], met[0], sizes[0])
            _take(best, seed, sources, with_source, source_in, shared[1], met[1], sizes[1])
            best, most_saved, now = -1, 0.0, _cost(sizes[0, 0], sizes[1, 0], costs)
            for block in met[0, : sizes[0, 1]]:
                height = rows[0][block + 1] - rows[0][block]
                taller = sizes[0, 0] + height - shared[0, block]
                if joins[block] < 0 and taller <= most_rows:
                    width = sources[0][block + 1] - sources[0][block]
                    joined = _cost(taller, sizes[1, 0] + width - shared[1, block], costs)
                    saved = 1 - (joined - now) / _cost(height, width, costs)
                    if saved > most_saved:
                        best, most_saved = block, saved
        for kind in range(2):
            for block in met[kind, : sizes[kind, 1]]:
                shared[kind, block] = 0
            sizes[kind, 0] = sizes[kind, 1] = 0
    return joins
