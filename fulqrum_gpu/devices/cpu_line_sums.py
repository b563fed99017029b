"""The CPU form of the sums of tables/line_sums.py."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from fulqrum_gpu.compiling import jitted
from fulqrum_gpu.tables.bits import compiled
from fulqrum_gpu.tables.diagonal import Diagonal, diagonal_row
from fulqrum_gpu.tables.line_sums import GAIN, LOSS, SECOND_ORDER, SQUARES, SUMS, Gaps
from fulqrum_gpu.tables.moves import Rows

_Function = TypeVar("_Function", bound=Callable[..., object])
#: Sums may be reordered, and so run in vector registers.
_summing: Callable[[_Function], _Function] = partial(
    jitted, error_model="numpy", fastmath={"reassoc", "contract"}
)


@_summing
def _add_row(
    x: np.ndarray,
    gap: np.ndarray,
    gaps: Gaps,
    row_factor: float,
    column_factors: np.ndarray,
    of_row: np.ndarray,
    of_columns: np.ndarray,
) -> int:
    """Gives the number of intruders."""
    squares = second_order = gain = loss = 0.0
    intruders = 0
    for a in range(len(x)):
        square, size = x[a] * x[a], max(abs(gap[a]), gaps.least)
        over, times = square / size, square * size
        signed = over if gap[a] <= -gaps.least else -over
        coupling = gaps.scale * abs(x[a])
        intruders += (coupling > gaps.faint) & (gap[a] < coupling + gaps.near)
        squares += column_factors[a] * square
        second_order += column_factors[a] * signed
        gain += column_factors[a] * over
        loss += column_factors[a] * times
        of_columns[SQUARES, a] += row_factor * square
        of_columns[SECOND_ORDER, a] += row_factor * signed
        of_columns[GAIN, a] += row_factor * over
        of_columns[LOSS, a] += row_factor * times
    of_row[SQUARES], of_row[SECOND_ORDER] = squares, second_order
    of_row[GAIN], of_row[LOSS] = gain, loss
    return intruders


@compiled
def line_sums(
    diagonal: Diagonal,
    rows: Rows,
    gaps: Gaps,
    row_factors: np.ndarray,
    column_factors: np.ndarray,
    x: np.ndarray,
    of_rows: np.ndarray,
    intruders: np.ndarray,
    start: int,
    stop: int,
) -> np.ndarray:
    """Write what belongs to these rows, and give their part of the columns' sums."""
    of_columns, entries = np.zeros((SUMS, len(column_factors))), np.empty(len(column_factors))
    for row in range(start, stop):
        gap = entries[: rows.lengths[row]]
        values = x[rows.starts[row] : rows.starts[row] + len(gap)]
        diagonal_row(diagonal, row, gap)
        for a in range(len(gap)):
            gap[a] -= gaps.energy
        factors = row_factors[row], column_factors
        if _add_row(values, gap, gaps, *factors, of_rows[:, row], of_columns):
            for a in range(len(gap)):
                coupling = gaps.scale * abs(values[a])
                if coupling > gaps.faint and gap[a] < coupling + gaps.near:
                    amplitude = np.float32(coupling / max(abs(gap[a]), gaps.least))
                    key = np.int64(amplitude.view(np.int32)) << 32 | a
                    intruders[row] = max(intruders[row], key)
    return of_columns
