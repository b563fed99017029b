"""The CPU forms of the mixed-spin term and its density matrix, on the CUDA kernels' tables.

A CPU gains nothing from the zeros that fill a tile. So each call first lists the real alpha links,
in four columns side by side, and eight beta links lie along the vector registers. FP32 has twice
the lanes, but few rows have so many links, so it takes a *bundle* of two source rows, whose links
alternate. In FP64 a bundle is one row.
"""

from collections.abc import Iterator

import numpy as np

from fulqrum_gpu.devices.cpu_terms import Matrix
from fulqrum_gpu.devices.simd import (
    COLUMNS_AT_ONCE,
    LANES,
    Vector,
    add_columns,
    aligned_zeros,
    fma,
    lane,
    lanes,
    load,
    load_first,
    spread,
    spread_word,
    store_first,
    transpose,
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
_LINK, _START, _LENGTH = range(3)  # the rows of `by_lane`: a beta link, and where its output lies


@leaf
def _list_string(
    tiles: Tiles, quad: int, steps: int, string: int, bundle: int, links: np.ndarray, at: int
) -> int:
    """Write the links of one string of a tile to links[at::4]; gives the place after them."""
    for step in range(steps):
        labels = tiles.labels[np.uint64(quad + (step >> 2))]
        words = tiles.words[np.uint64(quad + (step >> 2))]
        for t in range(4):
            label = int64(labels[t, step & 3])
            word = int64(words[4 * (string & 7) + t, step & 3, string >> 3 & 1])
            link = (LANES * (label & 0xFFFF) << 32) + 2 * (label >> 16) * WINDOW + word - 1
            real = int64(word != 0)  # a branch would often be mispredicted
            links[np.uint64(at)] = real * bundle * link
            at += real * _SIDE
    return at


@compiled
def _list_links(tiles: Tiles, first: int, last: int, bundle: int) -> tuple[np.ndarray, np.ndarray]:
    """The links of the tiles [first, last), and where those of each four strings start, by pass.

    A link is its place in the factors << 32 | that in the signed rows; 0 pads the shorter lists.
    """
    spans = tiles.spans[:, first:last]
    starts = np.empty((len(spans), (last - first) * TILE // _SIDE + 1), np.int64)
    total = 0
    for steps in spans[:, :, 1].flat:  # numba's `sum` would make every run import SciPy's BLAS
        total += steps
    links, n = np.zeros(4 * TILE * total, np.int64), 0
    for the_pass in range(len(spans)):
        for string in range(0, (last - first) * TILE, _SIDE):
            quad, steps = spans[the_pass, string // TILE, 0], spans[the_pass, string // TILE, 1]
            starts[the_pass, string // _SIDE] = end = n
            for i in range(_SIDE):
                after = _list_string(tiles, quad, steps, string + i, bundle, links, n + i)
                end = max(end, after - i)
            n = end
        starts[the_pass, -1] = n
    return starts, links


@leaf
def _bundle(like: np.ndarray) -> int:
    """The rows of a bundle."""
    return lanes(like) // LANES


@leaf
def _load_signed(x: Matrix, row: int, last: int, signed: np.ndarray) -> None:
    """After zeros, each column of the bundle [row, last] and its negative."""
    n = _bundle(signed)
    for a in range(len(signed) // (2 * n)):
        for j in range(n):
            value = x[0][np.uint64(min(row + j, last) * x[1] + a)]
            signed[np.uint64((2 * a + 1) * n + j)] = value
            signed[np.uint64((2 * a + 2) * n + j)] = -value


@leaf
def _add_link(total: Vector, link: int, signed: np.ndarray, factors: np.ndarray) -> Vector:
    return fma(spread_word(signed, link & 0xFFFFFFFF), load(factors, link >> 32), total)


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
    longest: int,
) -> None:
    """Add to a row of y from each lane."""
    for left in range(0, longest, COLUMNS_AT_ONCE):
        at = np.uint64(left // _SIDE)
        start, middle, stop = starts[at], starts[at + np.uint64(1)], starts[at + np.uint64(2)]
        if start < stop:
            first = _sums(links, start, middle, signed, factors)
            second = _sums(links, middle, stop, signed, factors)
            add_columns(y, row_at, lengths, left, first + second)


@leaf
def _choose_links(
    spans: np.ndarray,
    taken: int,
    outputs: np.ndarray,
    rows: Rows,
    start: int,
    stop: int,
    by_lane: np.ndarray,
) -> int:
    """Deal eight links of each row to the lanes, after `taken` of them; gives the longest output.

    Links are taken from the last, whose row is the longest. Outputs are the columns [start, stop).
    """
    longest, n = 0, len(spans)
    for j in range(n):
        for k in range(LANES):
            link, at, length = spans[j, 1] - 1 - taken - k, 0, 0
            if link >= spans[j, 0]:
                output = np.uint32(outputs[np.uint64(link)])
                at, length = rows.starts[output] + start, min(stop, rows.lengths[output]) - start
            i = np.uint64(k * n + j)
            by_lane[_LINK, i], by_lane[_START, i], by_lane[_LENGTH, i] = link, at, length
            longest = max(longest, length)
    return longest


@leaf
def _sum_terms(
    couplings: Couplings,
    the_pass: int,
    items: Items,
    by_lane: np.ndarray,
    signs: np.ndarray,
    out: np.ndarray,
    stride: int,
) -> None:
    """out[i stride :] = the coefficients of lane i, if it has an output; `signs` are 1 and -1."""
    integrals = couplings.integrals
    column, n_labels = couplings.passes[the_pass, 0], couplings.passes[the_pass, 1]
    for i in range(lanes(out)):
        if by_lane[_LENGTH, i] <= 0:
            continue
        link, at = np.uint64(by_lane[_LINK, i]), i * stride
        first, last = items.term_starts[link], items.term_starts[link + np.uint64(1)]
        for k in range(first, last):
            term = items.terms[np.uint64(k)]
            sign, row = spread(signs, term & 1), (term >> 1) * integrals.shape[1] + column
            for c in range(0, n_labels, lanes(out)):
                total = load(out, at + c) if k > first else zero(out)
                values = load_first(integrals, row + c, n_labels - c)
                store_first(out, at + c, lanes(out), fma(sign, values, total))


@leaf
def _find_links(heads: np.ndarray, item: int, spans: np.ndarray) -> int:
    """spans[pass, j] = the links of row j of the bundle that `item` opens; gives the next item."""
    row = heads[item, 0]
    spans.fill(0)
    while item < len(heads) and heads[item, 0] < row + spans.shape[1]:
        span = spans[heads[item, 1], heads[item, 0] - row]
        if span[1] == 0:
            span[0] = heads[item, 2]
        span[1] = heads[item, 2] + heads[item, 3]
        item += 1
    return item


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
    heads, n = items.heads, _bundle(y)
    starts, links = _list_links(tiles, start // TILE, (stop + TILE - 1) // TILE, n)
    spans = np.empty((len(couplings.passes), n, 2), np.int64)
    stride = (couplings.most_labels + lanes(y) - 1) // lanes(y) * lanes(y)
    summed, factors = aligned_zeros(stride * lanes(y), y), aligned_zeros(stride * lanes(y), y)
    by_lane = np.empty((3, lanes(y)), np.int64)
    row_at, lengths = by_lane[_START], by_lane[_LENGTH]
    summed_at, strides = np.empty(lanes(y), np.int64), np.empty(lanes(y), np.int64)
    for i in range(lanes(y)):
        summed_at[i], strides[i] = i * stride, stride
    signed, signs = np.zeros((2 * width + 1) * n, y.dtype), np.zeros(2, y.dtype)
    signs[0], signs[1] = 1, -1
    item = int64(0)
    while item < len(heads):
        row, loaded = int64(heads[item, 0]), False
        item = _find_links(heads, item, spans)
        for the_pass in range(len(spans)):
            span, n_labels = spans[the_pass], int64(couplings.passes[the_pass, 1])
            for taken in range(0, len(items.rows), LANES):
                longest = _choose_links(span, taken, items.rows, rows, start, stop, by_lane)
                if longest == 0:
                    break
                if not loaded:
                    loaded = True
                    _load_signed(x, row, int64(heads[item - 1, 0]), signed)
                _sum_terms(couplings, the_pass, items, by_lane, signs, summed, stride)
                transpose(summed, summed_at, strides, int64(0), n_labels, factors)
                _sweep(starts[the_pass], links, signed, factors, y, row_at, lengths, longest)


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
    factors, signed = aligned_zeros(rows.longest * LANES, out[0]), np.zeros(2 * width + 1)
    for item in range(len(beta.heads)):
        source, first, n_links = beta.heads[item]
        _load_signed(ket, int64(source), int64(source), signed)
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
