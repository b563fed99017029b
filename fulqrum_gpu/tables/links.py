"""The links between two lists of strings, a batch at a time.

A link takes 40 bytes here and several times that while it is sorted, against 8 to 14 in a table.
So no more than a batch of them is ever listed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import flip, int64, leaf, lowest, single
from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import TILE, StringGraph
from fulqrum_gpu.tables.room import require_room
from fulqrum_gpu.tables.workers import offsets

_BATCH_LINKS, _BATCH_ROWS = 1 << 15, 1 << 12  # a batch ends when it has reached either


class Links(NamedTuple):
    """Elements <row| E_pq |other> = (-1)^odd; indices are places in the two lists of strings."""

    row: np.ndarray
    other: np.ndarray
    p: np.ndarray
    q: np.ndarray
    odd: np.ndarray


def link_batches(
    graph: StringGraph,
    rows: np.ndarray,
    others: np.ndarray,
    wanted: np.ndarray,
    *,
    shifted: bool,
    unit: int = 1,
) -> Iterator[Links]:
    """The links from the strings `others` to the strings `rows`, by ascending row.

    A row of -1 is skipped.

    Args:
        wanted: (norb, norb) bool, the pq to be listed.
        shifted: whether the diagonal links are those of E'_pp, or of E_pp.
        unit: batches start at multiples of so many rows. None is empty.
    """
    strings = graph.words, graph.singles, graph.places(others), np.array(wanted, order="C")
    held = graph.reference_words if shifted else np.zeros(2, np.int64)
    most = _BATCH_LINKS + unit * (int(graph.single_counts[rows].max(initial=0)) + graph.norb)
    start = 0
    while start < len(rows):
        table = np.empty((5, most), np.int64)
        stop = min(start + -(-_BATCH_ROWS // unit) * unit, len(rows))
        start, count = _list(*strings, held, rows, start, stop, unit, _BATCH_LINKS, table)
        if count:
            yield Links(*table[:, :count])


def links_into_blocks(
    graph: StringGraph,
    blocks: Sequence[np.ndarray],
    sources: np.ndarray,
    wanted: np.ndarray,
    *,
    shifted: bool,
) -> Iterator[Links]:
    """The same for several lists of rows, in whole tiles; a row is a place in its own list."""
    starts = offsets(np.array([len(block) + -len(block) % TILE for block in blocks]))
    rows, places = np.full((2, starts[-1]), -1)
    for start, block in zip(starts[:-1], blocks, strict=True):
        rows[start : start + len(block)] = block
        places[start : start + len(block)] = np.arange(len(block))
    for links in link_batches(graph, rows, sources, wanted, shifted=shifted, unit=TILE):
        yield links._replace(row=places[links.row])


def sorted_pairs(
    batches: Callable[[], Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]],
    n_keys: int,
    unit: int = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Sort pairs of numbers by a key, stably. `batches` gives (keys, firsts, seconds), twice over.

    Returns where each key starts, (n_keys + 1,), and the pairs, (n, 2) int32. Zeros fill up each
    key's pairs to a multiple of `unit`.
    """
    counts = np.zeros(n_keys, np.int64)
    for batch in batches():
        _scatter(*batch, counts, np.empty((0, 2), np.int32))
    starts = offsets(counts + -counts % unit)
    require_room(8 * int(starts[-1]), "a table of links")
    pairs, places = np.zeros((starts[-1], 2), np.int32), counts
    places[:] = starts[:-1]
    for batch in batches():
        _scatter(*batch, places, pairs)
    return starts, pairs


@leaf
def _scatter(
    keys: np.ndarray, firsts: np.ndarray, seconds: np.ndarray, places: np.ndarray, out: np.ndarray
) -> None:
    for e in range(len(keys)):
        if len(out):
            out[places[keys[e]], 0], out[places[keys[e]], 1] = firsts[e], seconds[e]
        places[keys[e]] += 1


@leaf
def _list(
    words: np.ndarray,
    singles: Families,
    places: np.ndarray,
    wanted: np.ndarray,
    reference: np.ndarray,
    rows: np.ndarray,
    start: int,
    stop: int,
    unit: int,
    enough: int,
    table: np.ndarray,
) -> tuple[int, int]:
    """Write the links of rows from `start` on, in columns. Give the next row, and their number."""
    count = 0
    for row in range(start, stop):
        if count >= enough and row % unit == 0:
            return row, count
        i = int64(rows[row])
        if i < 0:
            continue
        for entry in range(singles.string_starts[i], singles.string_starts[i + 1]):
            family = singles.of_string[entry]
            for member in range(singles.starts[family], singles.starts[family + 1]):
                j = np.uint32(singles.members[np.uint64(member)])
                if places[j] >= 0 and j != i:
                    p, q, odd = single(words, i, int64(j))
                    table[0, count], table[1, count] = row, places[j]
                    table[2, count], table[3, count], table[4, count] = p, q, odd
                    count += wanted[p, q]
        lo, hi = words[i, 0] ^ reference[0], words[i, 1] ^ reference[1]
        while (lo or hi) and places[i] >= 0:
            p = lowest(lo, hi)
            lo, hi = flip(lo, hi, p)
            table[0, count], table[1, count] = row, places[i]
            table[2, count], table[3, count] = p, p
            table[4, count] = reference[p >> 6] >> (p & 63) & 1
            count += wanted[p, p]
    return stop, count
