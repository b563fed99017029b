"""The tables by which kernels find a stored vector's rows, and move rectangles of it."""

from typing import NamedTuple

import numpy as np

SQUARE = 32  # the side of what a CUDA block moves

# The columns of a row of `Moves.rectangles`, which is the struct Rectangle of kernels/move.cu.
FIRST_SQUARE = 0
ROWS, COLUMNS = 1, 4  # an axis: its size, skip and shift; string k is in run (k + skip) >> shift
ROW_STRINGS, COLUMN_STRINGS = 7, 9  # a numbering: first and gap; k gets first + k + run * gap
REACH = 11  # only elements with column string - row string < reach are moved
SOURCE, TARGET = 12, 19  # a side: the numberings of its rows and columns, offset and two strides
FIELDS = 26
#: A reach that leaves nothing out.
EVERYTHING = 2**31 - 1


class Rows(NamedTuple):
    """Row r of a stored vector is the first lengths[r] columns of its block, from starts[r] on."""

    starts: np.ndarray  # int64
    lengths: np.ndarray  # int32; they never fall within a block
    longest: int

    def part(self, first: int, count: int, longest: int) -> "Rows":
        """The rows of one block."""
        span = slice(first, first + count)
        return Rows(self.starts[span], self.lengths[span], longest)


class Moves(NamedTuple):
    """Rectangles that go from one buffer to another.

    On a side, the element in row r and column c is at offset + r row_stride + c column_stride. With
    a row stride of 0 it is at starts[offset + r] + c instead.
    """

    rectangles: np.ndarray  # (n, FIELDS) int64
    factors: np.ndarray  # (n, 2): off the diagonal and on it; with 0 the source is not read
    squares: int
