"""Joining small dense blocks that share rows into panels, where that costs a device less."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fulqrum_gpu.tables.bits import compiled, leaf

Lists = tuple[np.ndarray, np.ndarray]  # starts, members


class PanelCosts(NamedTuple):
    """For each column: to add to a row, to read a source, and an element, zero or not."""

    row: float
    source: float
    element: float


def merge_blocks(
    rows: csr_array, sources: csr_array, most_rows: int, costs: PanelCosts
) -> np.ndarray:
    """For each block, the one whose panel it joins. Both matrices have a row for each block.

    The tallest block left starts a panel. That takes in, one by one, the block which then saves the
    largest share of its own cost, for as long as one fits and saves anything.
    """
    lists = [
        (matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False))
        for matrix in (rows, rows.tocsc(), sources, sources.tocsc())
    ]
    seeds = np.argsort(-np.diff(rows.indptr), kind="stable")
    return _merge(lists[0], lists[1], lists[2], lists[3], seeds, most_rows, costs)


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
    rows: Lists,
    with_row: Lists,
    sources: Lists,
    with_source: Lists,
    seeds: np.ndarray,
    most_rows: int,
    costs: PanelCosts,
) -> np.ndarray:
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
