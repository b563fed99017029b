"""Laying alpha links out as the `Tiles` of tables/mixed.py.

Within a tile, an entry is a label in one window. Its rank orders the entries by pass, by bank (the
label modulo 4), by window and by label.
"""

import numpy as np

from fulqrum_gpu.tables.bits import compiled, int64, leaf, lowest
from fulqrum_gpu.tables.graph import TILE
from fulqrum_gpu.tables.links import FIELDS, ODD, OTHER, ROW, Linking, P, Q, list_links


@compiled
def trace_tiles(
    links: Linking,
    passes: np.ndarray,
    slots: np.ndarray,
    most_labels: int,
    window: int,
    windows: int,
    spans: np.ndarray,
    labels: np.ndarray,
    words: np.ndarray,
) -> None:
    """Write the steps in `spans`; once there are quads, write those.

    `passes` and `slots` are (norb, norb), and give each label's pass and its number there.
    """
    per_window = most_labels // 4
    per_bank = windows * per_window
    listed = np.empty((TILE * links.most, FIELDS), np.int64)
    of_link, ranks = np.empty(len(listed), np.int64), np.empty(len(listed), np.int64)
    seats = np.empty(4 * len(spans) * per_bank, np.int64)  # by rank: 16 quad + 4 t + step
    met, counts = np.zeros(len(seats) // 64 + 1, np.int64), np.zeros(4, np.int64)
    for start in range(0, len(links.rows), TILE):
        tile, n_links = (
            links.row_places[start] // TILE,
            list_links(links, start, start + TILE, listed),
        )
        for e in range(n_links):
            p, q = listed[e, P], listed[e, Q]
            bank = 4 * passes[p, q] + (slots[p, q] & 3)
            rank = bank * per_bank + listed[e, OTHER] // window * per_window + (slots[p, q] >> 2)
            of_link[e] = rank
            met[rank >> 6] |= 1 << (rank & 63)
        n_entries, first = _take_bits(met, ranks), 0
        while first < n_entries:
            the_pass, stop = ranks[first] // (4 * per_bank), first
            while stop < n_entries and ranks[stop] < 4 * per_bank * (the_pass + 1):
                stop += 1
            spans[the_pass, tile, 1] = (stop - first + 3) // 4
            if len(labels):
                _deal(ranks[first:stop], per_bank, int64(spans[the_pass, tile, 0]), counts, seats)
            first = stop
        if not len(labels):
            continue
        for rank in ranks[:n_entries]:
            seat, slot = seats[rank], rank % per_window << 2 | rank // per_bank & 3
            labels[seat >> 4, seat >> 2 & 3, seat & 3] = rank % per_bank // per_window << 16 | slot
        for e in range(n_links):
            seat, row = seats[of_link[e]], listed[e, ROW]
            word = (listed[e, OTHER] % window + 1) << 1 | listed[e, ODD]
            words[seat >> 4, 4 * (row & 7) + (seat >> 2 & 3), seat & 3, row >> 3 & 1] = word


@leaf
def _take_bits(bits: np.ndarray, out: np.ndarray) -> int:
    """Clear the set bits, write their numbers in ascending order, and count them."""
    count = 0
    for word in range(len(bits)):
        while bits[word]:
            out[count] = 64 * word + lowest(bits[word], int64(0))
            bits[word] &= bits[word] - 1
            count += 1
    return count


@leaf
def _deal(
    ranks: np.ndarray, per_bank: int, first_quad: int, counts: np.ndarray, seats: np.ndarray
) -> None:
    """Seat the entries of one tile and pass.

    Labels that differ modulo 4 lie in different banks of shared memory. So each takes that t while
    there is room, and the rest fill the tile's gaps, from its last step back.
    """
    steps = (len(ranks) + 3) // 4
    for t in range(4):
        counts[t] = 0
    for rank in ranks:
        counts[rank // per_bank & 3] += 1
    bank, taken, gap = -1, 0, 0
    for rank in ranks:
        taken = taken + 1 if rank // per_bank == bank else 0
        bank = rank // per_bank
        t, step = bank & 3, taken
        if step >= steps:
            while steps - 1 - (gap >> 2) < counts[gap & 3]:
                gap += 1
            t, step = gap & 3, steps - 1 - (gap >> 2)
            gap += 1
        seats[rank] = 16 * (first_quad + (step >> 2)) + 4 * t + (step & 3)
