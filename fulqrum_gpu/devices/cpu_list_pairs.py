"""The CPU's SPREAD and DENSITY on a list of determinants, which look each link's end up.

`numbers` has the number in the held row of each alpha string, or -1. SPREAD does not need it.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fulqrum_gpu.devices.lists import DENSITY, SPREAD, Sides
from fulqrum_gpu.tables.bits import leaf
from fulqrum_gpu.tables.list_elements import Elements
from fulqrum_gpu.tables.list_items import (
    COLUMN,
    COUNT,
    FIRST,
    ROW,
    START,
    STOP,
    WIDTH,
    ListRows,
)
from fulqrum_gpu.tables.list_links import CLASS, CODE, OTHER, Singles


def _atomic_add(
    _: object, array: types.Array, index: types.Integer, value: types.Float
) -> tuple[Signature, Callable[..., None]]:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: list[ir.Value]
    ) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        builder.atomic_rmw("fadd", builder.gep(data, [args[1]]), args[2], "monotonic")

    return types.void(array, types.int64, types.float64), generate


#: array[index] += value, for a contiguous array that several threads add to.
atomic_add: Callable[[np.ndarray, int, float], None] = intrinsic(_atomic_add)


@leaf
def _mark(item: np.ndarray, rows: ListRows, sides: Sides, numbers: np.ndarray, held: bool) -> None:
    for number in range(item[COUNT] if sides.mode == DENSITY else 0):
        numbers[rows.columns[item[START] + number]] = number if held else -1


@leaf
def _meet(
    item: np.ndarray,
    string: int,
    theirs: float,
    values: np.ndarray,
    link: int,
    sides: Sides,
    numbers: np.ndarray,
) -> None:
    """A link whose value is values[link] leads to this alpha string; `theirs` has its sign."""
    first = item[START] - sides.held_first
    if sides.mode == SPREAD:
        if 0 <= string - item[COLUMN] < item[WIDTH]:
            sides.held_y[np.uint64(first + string - item[COLUMN])] += values[link] * theirs
    elif numbers[string] >= 0:
        atomic_add(values, link, theirs * sides.held_x[first + numbers[string]])


@leaf
def mixed(
    items: np.ndarray,
    rows: ListRows,
    partners: np.ndarray,
    singles: Singles,
    integrals: np.ndarray,
    sides: Sides,
    numbers: np.ndarray,
) -> None:
    link_starts, links, classes = singles
    for item in items:
        _mark(item, rows, sides, numbers, True)
        for partner in partners[item[FIRST] : item[STOP]]:
            row, values = partner[OTHER], integrals[partner[CODE] >> 2]
            within = sides.mode == DENSITY and row == item[ROW]
            for place in range(rows.starts[row], rows.starts[row] + rows.lengths[row]):
                string, theirs = rows.columns[place], sides.x[place - sides.first]
                group = string * classes + partner[CLASS]
                for k in range(link_starts[group], link_starts[group + 1]):
                    other, code = links[k, OTHER], links[k, CODE]
                    if not (within and other > string):
                        signed = theirs * (1 - 2 * ((code ^ partner[CODE]) & 1))
                        _meet(item, other, signed, values, code >> 2, sides, numbers)
        _mark(item, rows, sides, numbers, False)


@leaf
def same_spin(
    items: np.ndarray,
    rows: ListRows,
    elements: Elements,
    is_beta: bool,
    sides: Sides,
    numbers: np.ndarray,
) -> None:
    link_starts, others, values = elements
    for item in items:
        _mark(item, rows, sides, numbers, True)
        for k in range(item[FIRST], item[STOP] if is_beta else item[FIRST]):
            first = rows.starts[others[k]]
            for place in range(first, first + rows.lengths[others[k]]):
                theirs = sides.x[place - sides.first]
                _meet(item, rows.columns[place], theirs, values, k, sides, numbers)
        for place in range(item[FIRST], item[FIRST] if is_beta else item[STOP]):
            string, theirs = rows.columns[place], sides.x[place - sides.first]
            for k in range(link_starts[string], link_starts[string + 1]):
                _meet(item, others[k], theirs, values, k, sides, numbers)
        _mark(item, rows, sides, numbers, False)
