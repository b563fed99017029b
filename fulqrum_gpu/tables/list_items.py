"""Where a list's determinants lie in a vector, and its products cut into items of work.

An item holds one row, or a *piece* of it, ready for lookups: the *held* row. Determinants of that
row and of its lighter partners then follow their links, to see which of them end in it.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled, leaf
from fulqrum_gpu.tables.workers import expand

#: The columns of a piece, and of an item, which is the struct Item of kernels/list.cu. The piece
#: has COUNT determinants from the place START on, whose alpha strings lie in COLUMN + range(WIDTH).
#: ROW is its beta string. FIRST and STOP bound its beta links, or the alpha term's determinants.
START, COUNT, COLUMN, WIDTH, ROW, FIRST, STOP = range(7)
FIELDS = 7


class ListRows(NamedTuple):
    """Row b has the alpha strings columns[starts[b] : starts[b] + lengths[b]], ascending."""

    starts: np.ndarray  # int64
    lengths: np.ndarray  # int32
    columns: np.ndarray  # int32
    strings: int  # the alpha strings that there are


class ListShape(NamedTuple):
    """What suits a device: the widest piece, and the determinants of an item of each term."""

    width: int
    mixed: int
    beta: int
    alpha: int


class ListItems(NamedTuple):
    """The largest come first."""

    heads: np.ndarray  # (n, FIELDS) int64
    widest: int
    work: int  # the determinants that follow their links


def row_pieces(rows: ListRows, chosen: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The pieces of the chosen rows, (n, FIELDS), and for each its row's place in `chosen`."""
    chosen = np.ascontiguousarray(chosen, np.int64)
    pieces = np.empty(
        (_cut_rows(rows, chosen, width, np.empty((0, FIELDS), np.int64)), FIELDS), int
    )
    _cut_rows(rows, chosen, width, pieces)
    return pieces, pieces[:, FIRST].copy()


def dense_pieces(rows: np.ndarray, columns: range) -> tuple[np.ndarray, np.ndarray]:
    """The same for a dense matrix of these strings."""
    pieces, numbers = np.zeros((len(rows), FIELDS), np.int64), np.arange(len(rows))
    pieces[:, START], pieces[:, ROW] = numbers * len(columns), rows
    pieces[:, [COUNT, COLUMN, WIDTH]] = len(columns), columns.start, len(columns)
    return pieces, numbers


@leaf
def _cut_rows(rows: ListRows, chosen: np.ndarray, width: int, pieces: np.ndarray) -> int:
    starts, lengths, columns, _ = rows
    count = 0
    for number in range(len(chosen)):
        first = starts[chosen[number]]
        end = first + lengths[chosen[number]]
        while first < end:
            stop = end if columns[end - 1] - columns[first] < width else first + 1
            while stop < end and columns[stop] - columns[first] < width:
                stop += 1
            if len(pieces):
                piece = pieces[count]
                piece[START], piece[COUNT], piece[COLUMN] = first, stop - first, columns[first]
                piece[WIDTH] = columns[stop - 1] - columns[first] + 1
                piece[ROW], piece[FIRST] = chosen[number], number
            first, count = stop, count + 1
    return count


def partner_items(
    pieces: tuple[np.ndarray, np.ndarray],
    link_starts: np.ndarray,
    others: np.ndarray,
    lengths: np.ndarray,
    most: int,
) -> ListItems:
    """Each piece with runs of its beta links, whose partners have about `most` determinants."""
    others = others.reshape(len(others), -1) if len(others) else np.empty((0, 1), np.int32)
    given = pieces[1], link_starts, others, lengths, most
    runs = np.empty((_cut_links(*given, np.empty((0, 4), np.int64)), 4), np.int64)
    _cut_links(*given, runs)
    return _items(pieces[0], *runs.T)


@leaf
def _cut_links(
    numbers: np.ndarray,
    link_starts: np.ndarray,
    others: np.ndarray,
    lengths: np.ndarray,
    most: int,
    runs: np.ndarray,
) -> int:
    """Write (piece, first link, stop link, work) where there is room, and count."""
    count = 0
    for piece in range(len(numbers)):
        first, end, work = link_starts[numbers[piece]], link_starts[numbers[piece] + 1], 0
        for link in range(first, end):
            work += lengths[others[link, 0]]
            if work >= most or (work and link == end - 1):
                if len(runs):
                    runs[count, 0], runs[count, 1] = piece, first
                    runs[count, 2], runs[count, 3] = link + 1, work
                first, work, count = link + 1, 0, count + 1
    return count


def alpha_items(pieces: np.ndarray, rows: ListRows, most: int, least: int = 1) -> ListItems:
    """Each piece with runs of the determinants that its own row has, if it has at least `least`."""
    starts, lengths = rows.starts[pieces[:, ROW]], rows.lengths[pieces[:, ROW]].astype(np.int64)
    piece, part = expand(-(-lengths // most) * (lengths >= least))
    first = starts[piece] + part * most
    stop = np.minimum(first + most, (starts + lengths)[piece])
    return _items(pieces, piece, first, stop, stop - first)


def _items(
    pieces: np.ndarray, piece: np.ndarray, first: np.ndarray, stop: np.ndarray, work: np.ndarray
) -> ListItems:
    order = np.argsort(-work, kind="stable")
    heads = pieces[piece[order]]
    heads[:, FIRST], heads[:, STOP] = first[order], stop[order]
    return ListItems(heads, int(heads[:, WIDTH].max(initial=0)), int(work.sum()))


@leaf
def find(rows: ListRows, row: int, column: int) -> int:
    """The place of a determinant, or -1; so also where either string is -1."""
    if row < 0 or column < 0:
        return -1
    low = rows.starts[row]
    high = end = low + rows.lengths[row]
    while low < high:
        middle = (low + high) >> 1
        if rows.columns[middle] < column:
            low = middle + 1
        else:
            high = middle
    return low if low < end and rows.columns[low] == column else -1


@compiled
def find_all(rows: ListRows, beta: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """The place of each determinant [beta[i], alpha[i]], or -1."""
    places = np.empty(len(beta), np.int64)
    for i in range(len(beta)):
        places[i] = find(rows, beta[i], alpha[i])
    return places
