"""The CPU's product on a list of determinants.

The held row is spread over a dense array of (x, sum) pairs, with x = 0 where it has no determinant.
A same-spin link is then simply followed: that costs less than a branch on whether it ends in the
row. An alpha string's links of the mixed term are sifted once, and serve all the row's partners.
Each function takes some items, and adds the seeking side's sums to `out`.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.lists import Sides
from fulqrum_gpu.model.checks import MAX_ORBITALS
from fulqrum_gpu.tables.bits import compiled, leaf
from fulqrum_gpu.tables.list_elements import Elements
from fulqrum_gpu.tables.list_items import COUNT, FIRST, ROW, START, STOP, ListRows
from fulqrum_gpu.tables.list_links import CLASS, CODE, FLIP, OTHER, Singles

at = np.uint64  # an index of this type spares numba the test for a negative one
MOST_HITS = 1 << 18  # that are kept; then they are forgotten, and sifted again
_MOST_LINKS = MAX_ORBITALS**2 // 4 + MAX_ORBITALS  # of one string
_TURN, _COUNT = range(2)


class _Hits(NamedTuple):
    """The links that end in the held row, for the groups of links that have been sifted."""

    held: np.ndarray  # 1 for the row's alpha strings
    spans: np.ndarray  # for each group: the turn in which it was sifted, and its start and stop
    links: np.ndarray
    state: np.ndarray  # the present turn, and how many links are kept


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
def _sift(singles: Singles, group: int, hits: _Hits) -> None:
    """List those of a group's links that end in the held row."""
    turn, count = hits.state[_TURN], hits.state[_COUNT]
    first, stop = singles.starts[at(group)], singles.starts[at(group + 1)]
    if count + stop - first > len(hits.links):
        turn, count = turn + 1, 0
    hits.spans[at(group), 0], hits.spans[at(group), 1] = turn, count
    for k in range(at(first), at(stop)):
        other = singles.links[k, OTHER]
        hits.links[at(count), OTHER], hits.links[at(count), CODE] = other, singles.links[k, CODE]
        count += hits.held[at(other)]
    hits.spans[at(group), 2] = count
    hits.state[_TURN], hits.state[_COUNT] = turn, count


@leaf
def _partner(
    partner: np.ndarray,
    values: np.ndarray,
    flip: float,
    within: bool,
    rows: ListRows,
    singles: Singles,
    hits: _Hits,
    sides: Sides,
    dense: np.ndarray,
    out: np.ndarray,
) -> None:
    """The determinants of a partner's row follow their alpha links, with its integrals."""
    row, sign, flipped = partner[OTHER], float(1 - 2 * (partner[CODE] & 1)), partner[FLIP]
    for place in range(rows.starts[row], rows.starts[row] + rows.lengths[row]):
        string = rows.columns[at(place)]
        group = string * singles.classes + partner[CLASS]
        if hits.spans[at(group), 0] != hits.state[_TURN]:
            _sift(singles, group, hits)
        theirs, total = sign * sides.x[at(place - sides.first)], 0.0
        for k in range(at(hits.spans[at(group), 1]), at(hits.spans[at(group), 2])):
            other, code = hits.links[k, OTHER], hits.links[k, CODE]
            value = values[at(code >> 2)] + (flip if code >> 1 == flipped else 0.0)
            value *= float(1 - 2 * (code & 1))
            if within:  # the pair is met from both of its determinants
                value *= 0.5 * (other != string)
            total += value * dense[at(2 * other)]
            dense[at(2 * other + 1)] += value * theirs
        out[at(place - sides.first)] += sign * total


@compiled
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
    spans, room = np.zeros((len(singles.starts), 3), np.int32), min(len(singles.links), MOST_HITS)
    held, state = np.zeros(rows.strings, np.uint8), np.zeros(2, np.int64)
    hits = _Hits(held, spans, np.empty((room + _MOST_LINKS, 2), np.int32), state)
    zeros = np.zeros(MAX_ORBITALS**2)
    for item in items:
        _hold(item, rows.columns, sides, dense)
        for place in range(item[START], item[START] + item[COUNT]):
            held[rows.columns[place]] = 1
        state[_TURN], state[_COUNT] = state[_TURN] + 1, 0
        for partner in partners[item[FIRST] : item[STOP]]:
            values = integrals[partner[CODE] >> 2] if len(integrals) else zeros
            within = partner[OTHER] == item[ROW]
            if len(integrals) or not within:
                _partner(partner, values, flip, within, rows, singles, hits, sides, dense, out)
        for place in range(item[START], item[START] + item[COUNT]):
            held[rows.columns[place]] = 0
        _release(item, rows.columns, sides, dense)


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
