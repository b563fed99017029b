"""The packed form of a matrix with C = sign C^T.

It holds the lower triangle by rows, with the diagonal only if the sign is +1. Elements off the
diagonal are multiplied by the square root of 2, so that inner products are those of the matrices.
Where a function takes a sign, 0 means an ordinary matrix.
"""

import math

from fulqrum_gpu.tables.bits import leaf


@leaf
def row_start(sign: int, row: int, stride: int) -> int:
    return row * (row + sign) // 2 if sign else row * stride


@leaf
def row_length(sign: int, row: int, columns: int) -> int:
    return row + (sign > 0) if sign else columns


def packed_size(strings: int, sign: int) -> int:
    return strings * (strings + sign) // 2


def side(size: int, sign: int) -> int:
    """The number of strings, from the packed size."""
    return math.isqrt(2 * size) + (sign < 0)
