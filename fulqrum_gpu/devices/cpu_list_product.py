"""The CPU's product on a list of determinants.

The held row is spread over a dense array of (x, sum) pairs, with x = 0 where it has no determinant.
Every link is then simply followed: that costs less than a branch on whether it ends in the row.
Each function takes some items, and adds the seeking side's sums to `out`.
"""

import numpy as np

from fulqrum_gpu.devices.lists import Sides
from fulqrum_gpu.tables.bits import leaf
from fulqrum_gpu.tables.list_items import COUNT, FIRST, ROW, START, STOP, ListRows
from fulqrum_gpu.tables.list_links import CLASS, CODE, FLIP, OTHER, Elements, Singles

at = np.uint64  # an index of this type spares numba the test for a negative one
_SIGNS = np.array([1.0, -1.0])


@leaf
def _hold(item: np.ndarray, columns: np.ndarray, sides: Sides, dense: np.ndarray) -> None:
    for place in range(item[START], item[START] + item[COUNT]):
        string = 2 * columns[at(place)]
        dense[at(string)], dense[at(string + 1)] = sides.held_x[at(place - sides.held_first)], 0.0


@leaf
def _release(item: np.ndarray, columns: np.ndarray, sides: Sides, dense: np.ndarray) -> None:
    for place in range(item[START], item[START] + item[COUNT]):
        string = 2 * columns[at(place)]
        sides.held_y[at(place - sides.held_first)] += dense[at(string + 1)]
        dense[at(string)] = 0.0


@leaf
def mixed(
    items: np.ndarray,
    rows: ListRows,
    partners: np.ndarray,
    singles: Singles,
    integrals: np.ndarray,
    flip: float,
    sides: Sides,
    dense: np.ndarray,
    out: np.ndarray,
) -> None:
    starts, lengths, columns, _ = rows
    link_starts, links, classes = singles
    for item in items:
        _hold(item, columns, sides, dense)
        for partner in partners[item[FIRST] : item[STOP]]:
            row, sign, flipped = partner[OTHER], _SIGNS[partner[CODE] & 1], partner[FLIP]
            values = integrals[partner[CODE] >> 2]  # not read if there are none
            within = row == item[ROW]
            for place in range(starts[row], starts[row] + lengths[row]):
                string = columns[at(place)]
                group = string * classes + partner[CLASS]
                first, stop = link_starts[at(group)], link_starts[at(group + 1)]
                theirs, total = sign * sides.x[at(place - sides.first)], 0.0
                for k in range(first, stop if len(integrals) else first):
                    other, code = links[at(k), OTHER], links[at(k), CODE]
                    value = values[at(code >> 2)] * _SIGNS[at(code & 1)]
                    if within:  # the pair is met from both of its determinants
                        value *= 0.5 * (other != string)
                    total += value * dense[at(2 * other)]
                    dense[at(2 * other + 1)] += value * theirs
                for k in range(first, stop if flip and flipped >= 0 else first):
                    other, code = links[at(k), OTHER], links[at(k), CODE]
                    if code >> 1 == flipped:
                        value = flip * _SIGNS[at(code & 1)]
                        total += value * dense[at(2 * other)]
                        dense[at(2 * other + 1)] += value * theirs
                        break
                out[at(place - sides.first)] += sign * total
        _release(item, columns, sides, dense)


@leaf
def beta(
    items: np.ndarray,
    rows: ListRows,
    elements: Elements,
    sides: Sides,
    dense: np.ndarray,
    out: np.ndarray,
) -> None:
    starts, lengths, columns, _ = rows
    for item in items:
        _hold(item, columns, sides, dense)
        for k in range(item[FIRST], item[STOP]):
            row, value = elements.others[at(k)], elements.values[at(k)]
            for place in range(starts[at(row)], starts[at(row)] + lengths[at(row)]):
                string, theirs = 2 * columns[at(place)], at(place - sides.first)
                out[theirs] += value * dense[at(string)]
                dense[at(string + 1)] += value * sides.x[theirs]
        _release(item, columns, sides, dense)


@leaf
def alpha(
    items: np.ndarray,
    rows: ListRows,
    elements: Elements,
    sides: Sides,
    dense: np.ndarray,
    out: np.ndarray,
) -> None:
    columns = rows.columns
    link_starts, others, values = elements
    for item in items:
        _hold(item, columns, sides, dense)
        for place in range(item[FIRST], item[STOP]):
            string, theirs, total = columns[at(place)], sides.x[at(place - sides.first)], 0.0
            for k in range(link_starts[at(string)], link_starts[at(string + 1)]):
                other, value = 2 * others[at(k)], values[at(k)]
                total += value * dense[at(other)]
                dense[at(other + 1)] += value * theirs
            out[at(place - sides.first)] += total
        _release(item, columns, sides, dense)
