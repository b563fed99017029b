"""The mixed term's tables as a GPU's cheap product reads them, made from those of tables/mixed.py.

A bundle is a few consecutive source rows, which the kernel gathers from at once. A quad is 16
labels of a tile, which one instruction multiplies.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled, int64, leaf
from fulqrum_gpu.tables.mixed import Items, Tiles
from fulqrum_gpu.tables.workers import expand, int32_rows, runs

LABEL_BITS = 12
MOST_TILES = 1 << (31 - LABEL_BITS)
_BANKS = 8  # labels that differ modulo this are read from shared memory in one turn


class ShortTiles(NamedTuple):
    """Lane 4g + t reads the labels 8h + 2t + e of the strings 2g + s; h, s and e are 0 or 1."""

    firsts: np.ndarray  # (passes x tiles + 1): the first quad of each
    entries: np.ndarray  # (quads + 1, 16) uint32: (2 x tile + whether it ends here) << 12 | label
    words: np.ndarray  # (quads + 1, lane, h, s, e) uint16: odd << 15 | window's column + 1, or 0
    windows: np.ndarray  # (quads + 1, t, h, e) uint16
    tiles: int


def short_tiles(tiles: Tiles) -> ShortTiles:
    """The same links in as many quads, with each tile's labels dealt anew."""
    spans, quads = tiles.spans.reshape(-1, 2), len(tiles.labels)
    count = tiles.spans.shape[1]
    if count > MOST_TILES:
        raise ValueError(
            'there are too many alpha strings for cheap products; use precision="double"'
        )
    short = ShortTiles(
        firsts=np.append(spans[:, 0], quads - 1).astype(np.int32),
        entries=np.zeros((quads, 16), np.uint32),
        words=np.zeros((quads, 32, 2, 2, 2), np.uint16),
        windows=np.zeros((quads, 4, 2, 2), np.uint16),
        tiles=count,
    )
    _deal(tiles, short)
    return short


@compiled
def _deal(tiles: Tiles, short: ShortTiles) -> None:
    """Each label takes the next eight in which its bank is free; the rest fill the last gaps."""
    firsts = short.firsts
    most = 0
    for group in range(len(firsts) - 1):  # numba's `max` would make every run import SciPy's BLAS
        most = max(most, 16 * (firsts[group + 1] - firsts[group]))
    seats, waiting = np.empty(most, np.int64), np.empty(most, np.int64)
    for group in range(len(firsts) - 1):
        first, size = int64(firsts[group]), 16 * (firsts[group + 1] - firsts[group])
        seats[:size], n_waiting = -1, 0
        next_seat = np.arange(_BANKS)
        for old in range(16 * first, 16 * first + size):  # 16 x quad + 4 x t + step
            if _has_links(tiles, old):
                bank = tiles.labels[old >> 4, old >> 2 & 3, old & 3] % _BANKS
                if next_seat[bank] < size:
                    seats[next_seat[bank]] = old
                    next_seat[bank] += _BANKS
                else:
                    waiting[n_waiting] = old
                    n_waiting += 1
        for seat in range(size - 1, -1, -1):
            if seats[seat] < 0 and n_waiting:
                n_waiting -= 1
                seats[seat] = waiting[n_waiting]
        for eight in range(0, size, _BANKS):
            end = 2 * (group % short.tiles) + (eight >= size - 16)
            _write_eight(tiles, seats[eight : eight + _BANKS], 16 * first + eight, end, short)


@leaf
def _has_links(tiles: Tiles, old: int) -> bool:
    words = 0
    for g in range(8):
        for half in range(2):
            words |= tiles.words[old >> 4, 4 * g + (old >> 2 & 3), old & 3, half]
    return words != 0


@leaf
def _write_eight(tiles: Tiles, seats: np.ndarray, new: int, end: int, short: ShortTiles) -> None:
    """An empty seat repeats a neighbour's label, which costs no further turn."""
    quad, h, anyone = new >> 4, new >> 3 & 1, int64(0)
    for old in seats:
        if old >= 0:
            anyone = int64(tiles.labels[old >> 4, old >> 2 & 3, old & 3])
    for k in range(_BANKS):
        old, t, e = seats[k], k >> 1, k & 1
        label = anyone if old < 0 else int64(tiles.labels[old >> 4, old >> 2 & 3, old & 3])
        short.entries[quad, 8 * h + k] = end << LABEL_BITS | label & 0xFFFF
        if old >= 0:
            short.windows[quad, t, h, e] = label >> 16
            for string in range(16):
                word = tiles.words[
                    old >> 4, 4 * (string & 7) + (old >> 2 & 3), old & 3, string >> 3
                ]
                short.words[quad, 4 * (string >> 1) + t, h, string & 1, e] = word << 15 | word >> 1


def bundled_heads(items: Items, rows: int, most_groups: int) -> np.ndarray:
    """(n, 2 + 2 rows): the bundle, the pass, each row's last link, and each row's links.

    A head has up to `most_groups` groups of 8 links of each row. Only `items.heads` is read.
    """
    row, the_pass, first, count = items.heads.astype(np.int64).T
    passes = int(the_pass.max()) + 1
    order = np.argsort((row // rows * passes + the_pass) * rows + row % rows, kind="stable")
    row, the_pass, first, count = row[order], the_pass[order], first[order], count[order]
    starts = runs(row // rows, the_pass)
    owner = expand(np.diff(starts))[0]
    ends, counts = np.zeros((2, len(starts) - 1, rows), np.int64)
    np.maximum.at(ends, (owner, row % rows), first + count)
    np.add.at(counts, (owner, row % rows), count)

    groups = -(-counts.max(axis=1) // 8)
    parts = -(-groups // most_groups)
    owner, part = expand(parts)
    before, after = (8 * (k * groups[owner] // parts[owner])[:, None] for k in (part, part + 1))
    taken = np.minimum(counts[owner], after) - np.minimum(counts[owner], before)
    bundle, the_pass = row[starts[owner]] // rows, the_pass[starts[owner]]
    return int32_rows(bundle, the_pass, *(ends[owner] - 1 - before).T, *taken.T)
