"""The CPU forms of kernels/triangle.cu; each call takes a range of the rectangle's rows."""

import math

import numpy as np

from fulqrum_gpu.tables.bits import leaf
from fulqrum_gpu.tables.triangle import row_start

Matrix = tuple[np.ndarray, int, int]  # flat array, row stride, column stride
ROOT_TWO = math.sqrt(2)
_BAND = 16  # rows taken together, so that a transposed access uses whole cache lines


@leaf
def element(x: np.ndarray, sign: int, row: int, column: int) -> float:
    """Of the whole matrix, times the square root of 2."""
    if row == column:
        return ROOT_TWO * x[np.uint64(row_start(sign, row, row) + row)] if sign > 0 else 0.0
    if column < row:
        return x[np.uint64(row_start(sign, row, row) + column)]
    return sign * x[np.uint64(row_start(sign, column, row) + row)]


@leaf
def unpack(
    x: np.ndarray,
    sign: int,
    scale: float,
    out: Matrix,
    top: int,
    left: int,
    columns: int,
    start: int,
    stop: int,
) -> None:
    for i in range(start, stop):  # up to the diagonal, a row is stored as it is
        lower, row = x[row_start(sign, top + i, i) + left :], out[0][i * out[1] :]
        for j in range(min(columns, top + i - left)):
            row[j] = scale * lower[j]
        if 0 <= top + i - left < columns:
            row[top + i - left] = scale * element(x, sign, top + i, top + i)
    for band in range(start, stop, _BAND):
        for j in range(max(0, top + band + 1 - left), columns):
            at = row_start(sign, left + j, j) + top
            for i in range(band, min(stop, band + _BAND, left + j - top)):
                out[0][np.uint64(i * out[1] + j)] = sign * scale * x[np.uint64(at + i)]


@leaf
def fold(
    y: np.ndarray,
    sign: int,
    scale: float,
    matrix: Matrix,
    top: int,
    left: int,
    columns: int,
    with_diagonal: bool,
    start: int,
    stop: int,
) -> None:
    """Add the part of the rectangle that lies below the diagonal."""
    values, down, across = matrix
    for band in range(start, stop, _BAND):
        for first in range(0, columns, _BAND):
            for i in range(band, min(stop, band + _BAND)):
                at = row_start(sign, top + i, down) + left
                for j in range(first, min(columns, first + _BAND, top + i - left)):
                    y[np.uint64(at + j)] += scale * values[np.uint64(i * down + j * across)]
    for i in range(start, stop if with_diagonal and sign > 0 else start):
        j = top + i - left
        if 0 <= j < columns:
            at = row_start(sign, top + i, down) + top + i
            y[at] += ROOT_TWO * scale * values[i * down + j * across]
