"""What a pass over a block x and the diagonal D sums along each row and each column.

With the gap g = D - E, an element gives four terms. In its row's sums they are multiplied by its
column's factor, and in its column's by its row's.
"""

from typing import NamedTuple

import numpy as np

#: x^2, -x^2 / g, x^2 / |g| and x^2 |g|. For x = H psi outside the subspace, the second is the
#: second-order energy and the third a string's gain. For x = psi, the last is what it would lose.
SQUARES, SECOND_ORDER, GAIN, LOSS = range(4)
SUMS = 4
#: Of the rows and of the columns.
Factors = tuple[np.ndarray, np.ndarray]


class Gaps(NamedTuple):
    """An *intruder* has a coupling c = scale |x| above `faint`, and a gap below c + near."""

    energy: float
    least: float  # a gap of smaller magnitude is taken as this
    near: float
    scale: float
    faint: float


class LineSums(NamedTuple):
    """Of one block."""

    rows: np.ndarray  # (SUMS, rows)
    columns: np.ndarray
    intruders: np.ndarray  # each row's worst: the bits of float32(c / |g|) << 32 | column, or 0
