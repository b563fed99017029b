"""The CPU forms of kernels/same_spin.cu, spin.cu and the overlaps of density.cu.

A matrix is passed as (flat array, row stride), so that one compiled form serves
every view. Callers give each thread outputs of its own.
"""

import numpy as np

from fulqrum_gpu.devices.simd import (
    LANES,
    Vector,
    add_first,
    aligned_zeros,
    fma,
    lane,
    lanes,
    load,
    load_first,
    spread,
    store_first,
    zero,
)
from fulqrum_gpu.tables.bits import compiled, int64, leaf
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.observables import LabelLists, Overlaps, RowLinks
from fulqrum_gpu.tables.panels import Panels

Matrix = tuple[np.ndarray, int]
STRIP = 32  # FP64 columns that the same-spin kernels copy out and keep in cache


@leaf
def _strip_width(columns: int, like: np.ndarray) -> int:
    """That of the strips of a matrix with so many columns, in whole vectors."""
    return min(STRIP // LANES, (columns + lanes(like) - 1) // lanes(like)) * lanes(like)


@leaf
def _add_row(sums: np.ndarray, stride: int, row: int, column: int, value: Vector) -> None:
    if row >= 0:
        add_first(sums, row * stride + column, lanes(sums), value)


@leaf
def _square(
    strip: np.ndarray,
    source_at: np.ndarray,
    fragments: np.ndarray,
    factor_at: np.ndarray,
    n: int,
    rows: np.ndarray,
    tile: int,
    column: int,
    sums: np.ndarray,
    stride: int,
) -> None:
    """Add to one vector in each of a tile's 8 `rows` of `sums` their product with n sources."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zero(sums)
    for k in range(n):
        v, at = load(strip, source_at[k] + column), factor_at[k] + 64 * tile
        s0 = fma(v, spread(fragments, at), s0)
        s1 = fma(v, spread(fragments, at + 8), s1)
        s2 = fma(v, spread(fragments, at + 16), s2)
        s3 = fma(v, spread(fragments, at + 24), s3)
        s4 = fma(v, spread(fragments, at + 32), s4)
        s5 = fma(v, spread(fragments, at + 40), s5)
        s6 = fma(v, spread(fragments, at + 48), s6)
        s7 = fma(v, spread(fragments, at + 56), s7)
    _add_row(sums, stride, rows[8 * tile], column, s0)
    _add_row(sums, stride, rows[8 * tile + 1], column, s1)
    _add_row(sums, stride, rows[8 * tile + 2], column, s2)
    _add_row(sums, stride, rows[8 * tile + 3], column, s3)
    _add_row(sums, stride, rows[8 * tile + 4], column, s4)
    _add_row(sums, stride, rows[8 * tile + 5], column, s5)
    _add_row(sums, stride, rows[8 * tile + 6], column, s6)
    _add_row(sums, stride, rows[8 * tile + 7], column, s7)


@leaf
def _strip(x: Matrix, rows: int, left: int, width: int, out: np.ndarray, stride: int) -> None:
    for row in range(rows):
        for c in range(0, stride, lanes(out)):
            values = load_first(x[0], row * x[1] + left + c, width - c)
            store_first(out, row * stride + c, lanes(out), values)


@compiled
def same_spin(
    panels: Panels, x: Matrix, y: Matrix, heights: tuple[int, int], start: int, stop: int
) -> None:
    """The columns [start, stop); `heights` are those of x and y."""
    heads, rows, orders, fragments, _ = panels
    stride = _strip_width(stop - start, fragments)
    strip = aligned_zeros(heights[0] * stride, fragments)
    sums = aligned_zeros(heights[1] * stride, fragments)
    most = 0
    for width in heads[:, 1]:  # numba's `max` would make every run import SciPy's BLAS
        most = max(most, width)
    source_at, factor_at = np.empty(most, np.int64), np.empty(most, np.int64)
    for left in range(start, stop, stride):
        width = min(stride, stop - left)
        _strip(x, heights[0], left, width, strip, stride)
        for panel in range(len(heads)):
            first, n, tiles = 8 * heads[panel, 0], heads[panel, 1], heads[panel, 2]
            for k in range(n):
                source_at[k] = orders[first + k, 0] * stride
                factor_at[k] = 64 * (heads[panel, 3] + (k >> 3) * tiles) + (k & 7)
            outputs = rows[panel]
            for tile in range(tiles):
                for c in range(0, width, lanes(sums)):
                    _square(
                        strip, source_at, fragments, factor_at, n, outputs, tile, c, sums, stride
                    )
        for row in range(heights[1]):
            for c in range(0, width, lanes(sums)):
                add_first(y[0], row * y[1] + left + c, width - c, load(sums, row * stride + c))
                store_first(sums, row * stride + c, lanes(sums), zero(sums))


@leaf
def clear_diagonal(panels: Panels, own_sources: np.ndarray, start: int, stop: int) -> None:
    """In the panels [start, stop), zero the element of each row and own_sources[row]."""
    heads, rows, orders, fragments, _ = panels
    for panel in range(start, stop):
        first, n, tiles = 8 * heads[panel, 0], heads[panel, 1], heads[panel, 2]
        for slot in range(8 * tiles):
            own = own_sources[rows[panel, slot]] if rows[panel, slot] >= 0 else -1
            for k in range(n):
                if orders[first + k, 0] == own:
                    fragment = heads[panel, 3] + (k >> 3) * tiles + (slot >> 3)
                    fragments[64 * fragment + 8 * (slot & 7) + (k & 7)] = 0.0


@leaf
def spin_flips(
    lists: LabelLists,
    links: RowLinks,
    scale: float,
    x: Matrix,
    y: np.ndarray,
    rows: Rows,
    start: int,
    stop: int,
) -> None:
    """The output rows of links.heads[start:stop]."""
    for item in range(start, stop):
        row, first = int64(links.heads[item, 0]), links.heads[item, 1]
        out, length = rows.starts[row], rows.lengths[row]
        for k in range(first, first + links.heads[item, 2]):
            source, code = int64(links.links[k, 0]), links.links[k, 1]
            for at in range(code >> 1, len(lists.starts) - 1, lists.labels):
                for e in range(lists.starts[at], lists.starts[at + 1]):
                    column, word = lists.links[e, 0], int64(lists.links[e, 1])
                    if column >= length:
                        break
                    value = scale * (1 - 2 * ((word ^ code) & 1))
                    y[out + column] += value * x[0][source * x[1] + (word >> 1)]


@compiled
def overlaps(
    table: Overlaps,
    bra: Matrix,
    ket: Matrix,
    heights: tuple[int, int],
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """The share of the columns [start, stop); `heights` are those of bra and ket."""
    heads, members, bra_start, ket_start = table
    stride = _strip_width(stop - start, ket[0])
    bras = aligned_zeros(heights[0] * stride, ket[0])
    kets = aligned_zeros(heights[1] * stride, ket[0])
    for left in range(start, stop, STRIP):
        _strip(bra, heights[0], left, min(STRIP, stop - left), bras, stride)
        _strip(ket, heights[1], left, min(STRIP, stop - left), kets, stride)
        for square in range(len(heads)):
            for i in range(heads[square, 0], heads[square, 0] + heads[square, 1]):
                for j in range(max(i + 1, heads[square, 2]), heads[square, 2] + heads[square, 3]):
                    top, bottom = members[i, 0] - bra_start, members[j, 0] - ket_start
                    sums, total = zero(bras), 0.0
                    for c in range(0, stride, LANES):
                        sums = fma(
                            load(bras, top * stride + c), load(kets, bottom * stride + c), sums
                        )
                    for c in range(LANES):
                        total += lane(sums, c)
                    sign = 1 - 2 * ((members[i, 1] ^ members[j, 1]) & 1)
                    out[members[i, 1] >> 1, members[j, 1] >> 1] += sign * total
