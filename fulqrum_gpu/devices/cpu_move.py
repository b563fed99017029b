"""The CPU form of kernels/move.cu."""

import numpy as np

from fulqrum_gpu.tables.bits import compiled, int64
from fulqrum_gpu.tables.moves import (
    COLUMN_STRINGS,
    COLUMNS,
    REACH,
    ROW_STRINGS,
    ROWS,
    SOURCE,
    TARGET,
)

_BAND = 16  # rows taken together, so that a transposed side is used in whole cache lines
_STRETCH = 64  # and columns


@compiled
def _numbers(axis: np.ndarray, numbering: np.ndarray, start: int, stop: int) -> np.ndarray:
    numbers = np.empty(stop - start, np.int64)
    for k in range(start, stop):
        numbers[k - start] = numbering[0] + k + ((k + axis[1]) >> axis[2]) * numbering[1]
    return numbers


@compiled
def _addresses(
    rectangle: np.ndarray, side: np.ndarray, starts: np.ndarray, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """Where each row begins on this side, and how far into a row each column lies."""
    offset, row_stride, column_stride = side[4], side[5], side[6]
    rows = _numbers(rectangle[ROWS:], side, start, stop)
    for i in range(len(rows)):
        rows[i] = offset + rows[i] * row_stride if row_stride else starts[offset + rows[i]]
    columns = _numbers(rectangle[COLUMNS:], side[2:], int64(0), rectangle[COLUMNS])
    for j in range(len(columns)):
        columns[j] *= column_stride
    return rows, columns


@compiled
def move(
    rectangle: np.ndarray,
    factors: np.ndarray,
    starts: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    add: bool,
    start: int,
    stop: int,
) -> None:
    """The rows [start, stop) of one rectangle."""
    width = rectangle[COLUMNS]
    beta = _numbers(rectangle[ROWS:], rectangle[ROW_STRINGS:], start, stop)
    alpha = _numbers(rectangle[COLUMNS:], rectangle[COLUMN_STRINGS:], int64(0), width)
    from_rows, from_columns = _addresses(rectangle, rectangle[SOURCE:], starts, start, stop)
    to_rows, to_columns = _addresses(rectangle, rectangle[TARGET:], starts, start, stop)
    lengths, length = np.empty(len(beta), np.int64), 0
    for i in range(len(beta)):
        while length < width and alpha[length] - beta[i] < rectangle[REACH]:
            length += 1
        lengths[i] = length
        if length and rectangle[REACH] == 1 and alpha[length - 1] == beta[i]:
            lengths[i] = j = length - 1
            value = factors[1] * source[from_rows[i] + from_columns[j]] if factors[1] else 0.0
            at = to_rows[i] + to_columns[j]
            target[at] = target[at] + value if add else value
    factor = factors[0]
    for band in range(0, len(beta), _BAND):
        for left in range(0, width, _STRETCH):
            for i in range(band, min(len(beta), band + _BAND)):
                from_row, to_row = from_rows[i], to_rows[i]
                for j in range(left, min(lengths[i], left + _STRETCH)):
                    value = factor * source[np.uint64(from_row + from_columns[np.uint64(j)])]
                    to = np.uint64(to_row + to_columns[np.uint64(j)])
                    target[to] = target[to] + value if add else value
