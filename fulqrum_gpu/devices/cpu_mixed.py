"""The CPU forms of the mixed-spin term and its density matrix, on the CUDA kernels' tables.

A CPU gains nothing from the zeros that fill a tile. So each call first lists the real alpha links,
in four columns side by side, and eight beta links lie along the vector registers.
"""

from collections.abc import Iterator

import numpy as np

from fulqrum_gpu.devices.cpu_terms import Matrix
from fulqrum_gpu.devices.simd import (
    LANES,
    Vector,
    add_first,
    fma,
    lane,
    load,
    spread,
    transposed,
    zero,
)
from fulqrum_gpu.tables.bits import compiled, int64, leaf
from fulqrum_gpu.tables.graph import TILE
from fulqrum_gpu.tables.links import sorted_pairs
from fulqrum_gpu.tables.mixed import WINDOW, Couplings, Items, Tiles
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.observables import LabelGroups, RowLinks

_SIDE = 4  # sums formed together
_BATCH_STEPS = 1 << 11  # of a table of label groups, listed in one go


@compiled
def _list_links(tiles: Tiles, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
    """The links of the tiles [first, last), and where those of each four strings start, by pass.

    A link is 8 x its label << 32 | its place in the signed row; 0 pads the shorter lists.
    """
    spans, labels, words = tiles.spans[:, first:last], tiles.labels, tiles.words
    starts = np.empty((len(spans), (last - first) * TILE // _SIDE + 1), np.int64)
    links, n = np.zeros(4 * TILE * spans[:, :, 1].sum(), np.int64), 0
    for the_pass in range(len(spans)):
        for string in range(0, (last - first) * TILE, _SIDE):
            quad, steps = spans[the_pass, string // TILE, 0], spans[the_pass, string // TILE, 1]
            starts[the_pass, string // _SIDE] = end = n
            for i in range(_SIDE):
                g, half, at = (string + i) % 8, string % TILE // 8, n + i
                for step in range(steps):
                    for t in range(4):
                        word = int64(words[quad + step // 4, 4 * g + t, step % 4, half])
                        if word:
                            label = int64(labels[quad + step // 4, t, step % 4])
                            place = 2 * (label >> 16) * WINDOW + word - 1
                            links[at] = LANES * (label & 0xFFFF) << 32 | place
                            at += _SIDE
                end = max(end, at - i)
            n = end
        starts[the_pass, -1] = n
    return starts, links


@compiled
def _zero_factors(labels: int, like: np.ndarray) -> np.ndarray:
    """Eight for each label, which lie in one cache line."""
    room = np.zeros((labels + 1) * LANES, like.dtype)
    return room[-room.ctypes.data // room.itemsize % LANES :]


@leaf
def _load_signed(row: np.ndarray, signed: np.ndarray) -> None:
    """After a zero, each value and its negative."""
    for a in range(len(signed) // 2):
        signed[2 * a + 1], signed[2 * a + 2] = row[a], -row[a]


@leaf
def _add_link(total: Vector, link: int, signed: np.ndarray, factors: np.ndarray) -> Vector:
    return fma(spread(signed, link & 0xFFFFFFFF), load(factors, link >> 32), total)


@leaf
def _sums(
    links: np.ndarray, start: int, stop: int, signed: np.ndarray, factors: np.ndarray
) -> tuple[Vector, ...]:
    s0 = s1 = s2 = s3 = zero(factors)
    while start < stop:
        s0 = _add_link(s0, links[np.uint64(start)], signed, factors)
        s1 = _add_link(s1, links[np.uint64(start + 1)], signed, factors)
        s2 = _add_link(s2, links[np.uint64(start + 2)], signed, factors)
        s3 = _add_link(s3, links[np.uint64(start + 3)], signed, factors)
        start += _SIDE
    return s0, s1, s2, s3


@leaf
def _sweep(
    starts: np.ndarray,
    links: np.ndarray,
    signed: np.ndarray,
    factors: np.ndarray,
    y: np.ndarray,
    row_at: np.ndarray,
    lengths: np.ndarray,
) -> None:
    """Add to eight rows of y, of which the first is the longest."""
    for left in range(0, lengths[0], LANES):
        at = np.uint64(left // _SIDE)
        start, middle, stop = starts[at], starts[at + np.uint64(1)], starts[at + np.uint64(2)]
        if start < stop:
            first = _sums(links, start, middle, signed, factors)
            rows = transposed(first + _sums(links, middle, stop, signed, factors))
            add_first(y, row_at[0] + left, lengths[0] - left, rows[0])
            add_first(y, row_at[1] + left, lengths[1] - left, rows[1])
            add_first(y, row_at[2] + left, lengths[2] - left, rows[2])
            add_first(y, row_at[3] + left, lengths[3] - left, rows[3])
            add_first(y, row_at[4] + left, lengths[4] - left, rows[4])
            add_first(y, row_at[5] + left, lengths[5] - left, rows[5])
            add_first(y, row_at[6] + left, lengths[6] - left, rows[6])
            add_first(y, row_at[7] + left, lengths[7] - left, rows[7])


@compiled
def tile_work(tiles: Tiles, items: Items, rows: Rows) -> np.ndarray:
    """About the work of each tile: in each pass, its steps times the links whose rows reach it."""
    ending = np.zeros((len(tiles.spans), tiles.spans.shape[1] + 1), np.int64)
    for item in range(len(items.heads)):
        _, the_pass, first, n_links = items.heads[item]
        for row in items.rows[first : first + n_links]:
            ending[the_pass, (rows.lengths[row] + TILE - 1) // TILE] += 1
    work = np.ones(tiles.spans.shape[1], np.int64)
    for the_pass in range(len(ending)):
        reaching = 0
        for tile in range(len(work) - 1, -1, -1):
            reaching += ending[the_pass, tile + 1]
            work[tile] += (tiles.spans[the_pass, tile, 1] + 1) * reaching
    return work


@compiled
def mixed(
    couplings: Couplings,
    tiles: Tiles,
    items: Items,
    x: Matrix,
    width: int,
    y: np.ndarray,
    rows: Rows,
    start: int,
    stop: int,
) -> None:
    """The output columns [start, stop), which begin a tile; `width` is that of x."""
    heads, link_rows, term_starts, terms = items
    starts, links = _list_links(tiles, start // TILE, (stop + TILE - 1) // TILE)
    row_at, lengths = np.zeros(LANES, np.int64), np.empty(LANES, np.int64)
    factors = _zero_factors(couplings.most_labels, y)
    signed, loaded = np.zeros(2 * width + 1, y.dtype), -1
    for item in range(len(heads)):
        row, the_pass, first, n_links = heads[item]
        column, n_labels = couplings.passes[the_pass]
        # Links are taken from the last, whose row is the longest.
        for last in range(first + n_links - 1, first - 1, -LANES):
            if rows.lengths[link_rows[last]] <= start:
                break
            if row != loaded:
                loaded = row
                _load_signed(x[0][row * x[1] :], signed)
            factors[: n_labels * LANES] = 0.0
            lengths[:] = 0
            for k in range(min(LANES, last - first + 1)):
                output = int64(link_rows[last - k])
                row_at[k] = rows.starts[output] + start
                lengths[k] = min(stop, rows.lengths[output]) - start
                for term in terms[term_starts[last - k] : term_starts[last - k + 1]]:
                    integrals, factor = couplings.integrals[term >> 1, column:], 1 - 2 * (term & 1)
                    for label in range(n_labels):
                        factors[np.uint64(label * LANES + k)] += factor * integrals[label]
            _sweep(starts[the_pass], links, signed, factors, y, row_at, lengths)


def list_by_label(groups: LabelGroups, labels: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each label's links start, and the links, with their strings for labels."""
    heads = groups.heads[np.argsort(groups.heads[:, 1])]
    of_step = np.repeat(heads[:, 0], heads[:, 2])

    def by_label() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for first in range(0, len(of_step), _BATCH_STEPS):
            words = groups.words[first : first + _BATCH_STEPS].ravel()
            at = np.flatnonzero(words >= 0)
            step, g, t, k = first + (at >> 7), at >> 4 & 7, at >> 2 & 3, at & 3
            label = groups.labels[of_step[step], g + 8 * k].astype(np.int64)
            column = groups.columns[4 * step + t].astype(np.int64)
            yield label, words[at].astype(np.int64) + 1, LANES * column

    starts, halves = sorted_pairs(by_label, labels, _SIDE)
    return starts, halves.view("<i8").ravel()


@compiled
def mixed_density(
    starts: np.ndarray,
    links: np.ndarray,
    beta: RowLinks,
    bra: np.ndarray,
    rows: Rows,
    ket: Matrix,
    width: int,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """The alpha labels [start, stop); `width` is that of the ket."""
    factors, signed = _zero_factors(rows.longest, bra), np.zeros(2 * width + 1)
    for item in range(len(beta.heads)):
        source, first, n_links = beta.heads[item]
        _load_signed(ket[0][source * ket[1] :], signed)
        for group in range(first, first + n_links, LANES):
            count = min(LANES, first + n_links - group)
            for k in range(count):
                other = beta.links[group + k, 0]
                row, length = bra[rows.starts[other] :], rows.lengths[other]
                for a in range(rows.longest):
                    factors[np.uint64(a * LANES + k)] = row[a] if a < length else 0.0
            for label in range(start, stop):
                if starts[label] < starts[label + 1]:
                    s0, s1, s2, s3 = _sums(links, starts[label], starts[label + 1], signed, factors)
                    for k in range(count):
                        code = beta.links[group + k, 1]
                        value = lane(s0, k) + lane(s1, k) + lane(s2, k) + lane(s3, k)
                        out[code >> 1, label] += (1 - 2 * (code & 1)) * value
