"""The CPU form of kernels/move.cu."""

import numpy as np

from fulqrum_gpu.devices.simd import (
    fma,
    lanes,
    load_first,
    spread,
    store_first,
    transpose,
    zero,
)
from fulqrum_gpu.tables.bits import compiled, int64, leaf
from fulqrum_gpu.tables.moves import (
    COLUMN_STRINGS,
    COLUMNS,
    REACH,
    ROW_STRINGS,
    ROWS,
    SOURCE,
    TARGET,
    Moves,
)

_BAND = 16  # rows moved one by one together, so that a transposed side is used in whole cache lines
_STRETCH = 64  # and columns
_TURNED = 256  # columns transposed together
_ROW_GAP, _COLUMN_GAP, _OFFSET, _ROW_STRIDE, _COLUMN_STRIDE = 1, 3, 4, 5, 6  # of a side

#: Element [i, j] of a side is at rows[i] + columns[j].
Addresses = tuple[np.ndarray, np.ndarray]


@compiled
def _numbers(axis: np.ndarray, numbering: np.ndarray, start: int, stop: int) -> np.ndarray:
    numbers = np.empty(stop - start, np.int64)
    for k in range(start, stop):
        numbers[k - start] = numbering[0] + k + ((k + axis[1]) >> axis[2]) * numbering[1]
    return numbers


@compiled
def _addresses(
    rectangle: np.ndarray, side: np.ndarray, starts: np.ndarray, start: int, stop: int
) -> Addresses:
    """Where each row begins on this side, and how far into a row each column lies."""
    offset, row_stride, column_stride = side[_OFFSET], side[_ROW_STRIDE], side[_COLUMN_STRIDE]
    rows = _numbers(rectangle[ROWS:], side, start, stop)
    for i in range(len(rows)):
        rows[i] = offset + rows[i] * row_stride if row_stride else starts[offset + rows[i]]
    columns = _numbers(rectangle[COLUMNS:], side[2:], int64(0), rectangle[COLUMNS])
    for j in range(len(columns)):
        columns[j] *= column_stride
    return rows, columns


@leaf
def _run(
    factor: np.ndarray,
    source: np.ndarray,
    at: int,
    target: np.ndarray,
    to: int,
    count: int,
    add: bool,
) -> None:
    """Move elements that are consecutive on both sides, times factor[0]."""
    for e in range(0, count, lanes(target)):
        old = load_first(target, to + e, count - e) if add else zero(target)
        new = fma(spread(factor, 0), load_first(source, at + e, count - e), old)
        store_first(target, to + e, count - e, new)


@leaf
def _row_by_row(
    factor: np.ndarray,
    source: np.ndarray,
    at: Addresses,
    target: np.ndarray,
    to: Addresses,
    lengths: np.ndarray,
    add: bool,
) -> None:
    for i in range(len(lengths)):
        _run(factor, source, at[0][i] + at[1][0], target, to[0][i] + to[1][0], lengths[i], add)


@compiled
def _turn(
    factor: np.ndarray,
    source: np.ndarray,
    at: Addresses,
    lengths: np.ndarray,
    target: np.ndarray,
    to: Addresses,
    spans: tuple[np.ndarray, np.ndarray],
    add: bool,
) -> None:
    """From consecutive rows of these lengths to consecutive columns.

    Column j gets the rows [spans[0][j], spans[1][j]), and neither bound ever falls.
    """
    n, height, width = lanes(target), len(at[0]), len(at[1])
    room, lines = np.empty(_TURNED * n, target.dtype), np.empty((2, n), np.int64)
    firsts, lasts = spans
    for left in range(0, width, _TURNED):
        right = min(width, left + _TURNED)
        for top in range(firsts[left], lasts[right - 1], n):
            for i in range(n):
                row = min(top + i, height - 1)
                lines[0, i], lines[1, i] = at[0][row] + at[1][0], lengths[row]
            transpose(source, lines[0], lines[1], left, right, room)
            for j in range(left, right):
                first, last = max(top, firsts[j]), min(top + n, lasts[j])
                place = to[0][0] + first + to[1][j]
                _run(factor, room, (j - left) * n + first - top, target, place, last - first, add)


@compiled
def _filled(count: int, value: int) -> np.ndarray:
    values = np.empty(count, np.int64)
    for i in range(count):
        values[i] = value
    return values


@compiled
def _first_rows(lengths: np.ndarray, width: int) -> np.ndarray:
    """The first row that reaches each column."""
    firsts, row = np.empty(width, np.int64), 0
    for j in range(width):
        while row < len(lengths) and lengths[row] <= j:
            row += 1
        firsts[j] = row
    return firsts


@leaf
def _one_by_one(
    factor: float,
    source: np.ndarray,
    at: Addresses,
    target: np.ndarray,
    to: Addresses,
    lengths: np.ndarray,
    add: bool,
) -> None:
    for band in range(0, len(lengths), _BAND):
        for left in range(0, lengths[-1], _STRETCH):
            for i in range(band, min(len(lengths), band + _BAND)):
                from_row, to_row = at[0][i], to[0][i]
                for j in range(left, min(lengths[i], left + _STRETCH)):
                    value = factor * source[np.uint64(from_row + at[1][np.uint64(j)])]
                    place = np.uint64(to_row + to[1][np.uint64(j)])
                    target[place] = target[place] + value if add else value


@leaf
def _along_rows(side: np.ndarray) -> bool:
    """Whether a row's elements are consecutive."""
    return side[_COLUMN_STRIDE] == 1 and side[_COLUMN_GAP] == 0


@leaf
def _along_columns(side: np.ndarray) -> bool:
    """Whether a column's are."""
    return side[_ROW_STRIDE] == 1 and side[_ROW_GAP] == 0


@compiled
def move(
    moves: Moves,
    first: int,
    last: int,
    starts: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    add: bool,
    start: int,
    stop: int,
) -> None:
    """The rows [start, stop) of the rectangles [first, last), as far as they have them."""
    factor = np.empty(1, target.dtype)
    for r in range(first, last):
        rectangle, factors = moves.rectangles[r], moves.factors[r]
        end, width = min(stop, rectangle[ROWS]), rectangle[COLUMNS]
        if end <= start or width == 0:
            continue
        beta = _numbers(rectangle[ROWS:], rectangle[ROW_STRINGS:], start, end)
        alpha = _numbers(rectangle[COLUMNS:], rectangle[COLUMN_STRINGS:], int64(0), width)
        here, there = rectangle[SOURCE:], rectangle[TARGET:]
        at = _addresses(rectangle, here, starts, start, end)
        to = _addresses(rectangle, there, starts, start, end)
        lengths, length = np.empty(len(beta), np.int64), 0
        for i in range(len(beta)):
            while length < width and alpha[length] - beta[i] < rectangle[REACH]:
                length += 1
            lengths[i] = length
            if length and rectangle[REACH] == 1 and alpha[length - 1] == beta[i]:
                lengths[i] = j = length - 1
                value = factors[1] * source[at[0][i] + at[1][j]] if factors[1] else 0.0
                place = to[0][i] + to[1][j]
                target[place] = target[place] + value if add else value
        factor[0] = factors[0]
        height = len(beta)
        if _along_rows(here) and _along_rows(there):
            _row_by_row(factor, source, at, target, to, lengths, add)
        elif _along_rows(here) and _along_columns(there):
            spans = _first_rows(lengths, width), _filled(width, height)
            _turn(factor, source, at, lengths, target, to, spans, add)
        elif _along_columns(here) and _along_rows(there):
            spans = _filled(height, int64(0)), lengths
            _turn(factor, source, at[::-1], _filled(width, height), target, to[::-1], spans, add)
        else:
            _one_by_one(factors[0], source, at, target, to, lengths, add)
