"""The links between two lists of strings.

A listed link takes 40 bytes, against 8 to 14 in a table. So the compiled functions that build the
tables list a row or a tile at a time.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import flip, int64, leaf, lowest, single
from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import TILE, StringGraph
from fulqrum_gpu.tables.room import require_room
from fulqrum_gpu.tables.workers import offsets

#: What is listed of an element <row| E_pq |other> = (-1)^odd. The strings go by their places.
ROW, OTHER, P, Q, ODD = range(5)
FIELDS = 5


class Linking(NamedTuple):
    """Which links are meant."""

    words: np.ndarray
    singles: Families
    rows: np.ndarray  # strings; -1 is skipped
    row_places: np.ndarray  # of each of those
    other_places: np.ndarray  # of every string, or -1
    wanted: np.ndarray
    reference: np.ndarray
    most: int  # a bound on the links of a row


def linking(
    graph: StringGraph, rows: np.ndarray, others: np.ndarray, wanted: np.ndarray, *, shifted: bool
) -> Linking:
    """The links from the strings `others` to the strings `rows`.

    Args:
        wanted: (norb, norb) bool, the pq to be listed.
        shifted: whether the diagonal links are those of E'_pp, or of E_pp.
    """
    return Linking(
        words=graph.words,
        singles=graph.singles,
        rows=np.ascontiguousarray(rows, np.int64),
        row_places=np.arange(len(rows)),
        other_places=graph.places(others),
        wanted=np.array(wanted, order="C"),
        reference=graph.reference_words if shifted else np.zeros(2, np.int64),
        most=graph.most_singles + graph.norb,
    )


def linking_blocks(
    graph: StringGraph,
    blocks: Sequence[np.ndarray],
    sources: np.ndarray,
    wanted: np.ndarray,
    *,
    shifted: bool,
) -> Linking:
    """The same for several lists of rows, in whole tiles; a row has its place in its own list."""
    gaps = [np.full(-len(block) % TILE, -1) for block in blocks]
    rows = np.concatenate([part for pair in zip(blocks, gaps, strict=True) for part in pair])
    places = np.concatenate([np.arange(len(block) + -len(block) % TILE) for block in blocks])
    return linking(graph, rows, sources, wanted, shifted=shifted)._replace(row_places=places)


@leaf
def list_links(links: Linking, start: int, stop: int, table: np.ndarray) -> int:
    """Write the links of these rows as rows of the table, and give their number."""
    words, singles, rows, row_places, places, wanted, reference, _ = links
    count = 0
    for row in range(start, stop):
        i = int64(rows[row])
        if i < 0:
            continue
        for entry in range(singles.string_starts[i], singles.string_starts[i + 1]):
            family = singles.of_string[entry]
            for member in range(singles.starts[family], singles.starts[family + 1]):
                j = np.uint32(singles.members[np.uint64(member)])
                if places[j] >= 0 and j != i:
                    p, q, odd = single(words, i, int64(j))
                    table[count, ROW], table[count, OTHER] = row_places[row], places[j]
                    table[count, P], table[count, Q], table[count, ODD] = p, q, odd
                    count += wanted[p, q]
        lo, hi = words[i, 0] ^ reference[0], words[i, 1] ^ reference[1]
        while (lo or hi) and places[i] >= 0:
            p = lowest(lo, hi)
            lo, hi = flip(lo, hi, p)
            table[count, ROW], table[count, OTHER] = row_places[row], places[i]
            table[count, P], table[count, Q] = p, p
            table[count, ODD] = reference[p >> 6] >> (p & 63) & 1
            count += wanted[p, p]
    return count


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
