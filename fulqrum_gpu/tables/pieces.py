"""The rows of a same-spin matrix, each cut into pieces by the clique that will carry them.

A clique is a set of strings that are all within two excitations of each other. A double excitation
pq -> rs lies in six: the strings that contain the parent without p and q, those contained in the
parent with r and s added, and four balls, each of the strings one excitation from a string halfway.
It goes to the one in which its row has most elements. Singles and the diagonal join the fullest
clique that contains them.

Balls suit strings that are few excitations of many electrons. Elsewhere they take elements from the
other cliques without emptying them, so a row uses balls only if that leaves it far fewer pieces.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled, distance, flip, int64, leaf, lowest_two, single
from fulqrum_gpu.tables.elements import (
    SpinIntegrals,
    diagonal_element,
    double_element,
    single_element,
)
from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.workers import Workers, offsets

# A piece costs one atomic addition a column, so a shorter one is cheaper left over.
_LEAST_PIECE = 4
# A clique is named, within a row, by the two orbitals that turn the row's string into its parent
# or centre.
_LEFT_OVER = 0
_WITHOUT_BALLS, _WITH_BALLS = 2, 6  # cliques that a double excitation can go to
_BALLS_SHARE = 0.7  # of a row's pieces: balls must leave fewer than this


class Pieces(NamedTuple):
    """Runs of `columns` and `values` that belong to one row and one clique."""

    parent: np.ndarray  # (n, 2) words of the clique's parent
    in_clique: np.ndarray  # False for a row's left-over elements
    row: np.ndarray
    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def row_pieces(
    graph: StringGraph,
    spin: SpinIntegrals,
    sectors: np.ndarray,
    rows: np.ndarray,
    sources: np.ndarray,
    workers: Workers,
) -> Pieces:
    """The nonzero elements <row| H_spin |source>, indexed by place in the two lists."""
    most = graph.single_counts + graph.double_counts + 1
    places = graph.places(sources)

    def build(part: np.ndarray) -> tuple[np.ndarray, ...]:
        sizes = (int(most[part].sum()), int(most[part].max()))
        families = graph.singles, graph.doubles
        return _cut_rows(graph.words, *families, spin, sectors, part, places, sizes)

    step = 256
    parts = workers.map(build, [rows[i : i + step] for i in range(0, len(rows), step)])
    table, columns, values = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    row, starts = graph.places(rows)[table[:, 3]].astype(np.int64), offsets(table[:, 4])
    return Pieces(table[:, :2], table[:, 2] != _LEFT_OVER, row, starts, columns, values)


@leaf
def _share_out(found: np.ndarray, choices: int, fill: np.ndarray) -> float:
    """Give each double the fullest of its first `choices` cliques; count the pieces that makes.

    `fill` must be zero and is left so.
    """
    for e in range(len(found)):
        for k in range(2, 2 + choices):
            fill[found[e, k]] += 1
    for e in range(len(found)):
        best = found[e, 2]
        for k in range(3, 2 + choices):
            if fill[found[e, k]] > fill[best]:
                best = found[e, k]
        found[e, 1] = best
    for e in range(len(found)):
        for k in range(2, 2 + choices):
            fill[found[e, k]] = 0
    for e in range(len(found)):
        fill[found[e, 1]] += 1
    pieces = 0.0
    for e in range(len(found)):
        pieces += min(fill[found[e, 1]], _LEAST_PIECE) / _LEAST_PIECE
        fill[found[e, 1]] = 0
    return pieces


@compiled
def _list_row(
    words: np.ndarray,
    singles: Families,
    doubles: Families,
    spin: SpinIntegrals,
    sectors: np.ndarray,
    i: int,
    places: np.ndarray,
    found: np.ndarray,
    values: np.ndarray,
    fill: np.ndarray,
) -> int:
    """Write row i as (column, clique) and values; `fill` must be zero and is left so."""
    n = 0
    for entry in range(doubles.string_starts[i], doubles.string_starts[i + 1]):
        family = doubles.of_string[entry]
        for member in range(doubles.starts[family], doubles.starts[family + 1]):
            j = int64(doubles.members[member])
            if places[j] >= 0 and sectors[j] == sectors[i] and distance(words, i, j) == 2:
                values[n] = double_element(spin, words, i, j)
                if values[n] != 0.0:
                    p, q = lowest_two(words[i, 0] & ~words[j, 0], words[i, 1] & ~words[j, 1])
                    r, s = lowest_two(words[j, 0] & ~words[i, 0], words[j, 1] & ~words[i, 1])
                    found[n, 0], found[n, 2], found[n, 3] = j, q << 7 | p, s << 7 | r
                    found[n, 4], found[n, 5] = p << 7 | r, p << 7 | s
                    found[n, 6], found[n, 7] = q << 7 | r, q << 7 | s
                    n += 1
    fullest, overall, n_doubles = np.zeros(128, np.int64), _LEFT_OVER, n
    with_balls = _share_out(found[:n], _WITH_BALLS, fill)
    in_balls = found[:n, 1].copy()
    use_balls = with_balls < _BALLS_SHARE * _share_out(found[:n], _WITHOUT_BALLS, fill)
    for e in range(n_doubles):
        if use_balls:
            found[e, 1] = in_balls[e]
        fill[found[e, 1]] += 1
    for e in range(n_doubles):
        clique = found[e, 1]
        for p in (clique & 127, clique >> 7):
            if fill[clique] > fill[fullest[p]]:
                fullest[p] = clique
        if fill[clique] > fill[overall]:
            overall = clique
    for entry in range(singles.string_starts[i], singles.string_starts[i + 1]):
        family = singles.of_string[entry]
        for member in range(singles.starts[family], singles.starts[family + 1]):
            j = int64(singles.members[member])
            if j != i and places[j] >= 0 and sectors[j] == sectors[i]:
                values[n] = single_element(spin, words, i, j)
                if values[n] != 0.0:
                    p, q, _ = single(words, i, j)
                    found[n, 0] = j
                    found[n, 1] = fullest[p if fill[fullest[p]] >= fill[fullest[q]] else q]
                    n += 1
    if places[i] >= 0:
        found[n, 0], found[n, 1] = i, overall
        values[n] = diagonal_element(spin, words[i, 0], words[i, 1])
        n += 1
    for e in range(n_doubles):
        fill[found[e, 1]] = 0
    return n


@compiled
def _cut_rows(
    words: np.ndarray,
    singles: Families,
    doubles: Families,
    spin: SpinIntegrals,
    sectors: np.ndarray,
    rows: np.ndarray,
    places: np.ndarray,
    sizes: tuple[int, int],
) -> tuple[np.ndarray, ...]:
    """Pieces as rows of (parent low, parent high, clique, row, length), with their elements."""
    total, longest = sizes
    columns, values = np.empty(total, np.int32), np.empty(total)
    table = np.empty((total // _LEAST_PIECE + len(rows), 5), np.int64)
    found, row_values = np.empty((longest, 2 + _WITH_BALLS), np.int64), np.empty(longest)
    fill, place = np.zeros(1 << 14, np.int64), np.zeros(1 << 14, np.int64)
    pieces = elements = 0
    for i in rows:
        n = _list_row(words, singles, doubles, spin, sectors, i, places, found, row_values, fill)
        for e in range(n):
            fill[found[e, 1]] += 1
        for e in range(n):
            clique = found[e, 1]
            if clique != _LEFT_OVER and fill[clique] < _LEAST_PIECE:
                fill[clique] -= 1
                fill[_LEFT_OVER] += 1
                found[e, 1] = _LEFT_OVER
        for e in range(n):
            clique = found[e, 1]
            if fill[clique]:
                lo, hi = flip(words[i, 0], words[i, 1], clique & 127)
                table[pieces, 0], table[pieces, 1] = flip(lo, hi, clique >> 7)
                table[pieces, 2], table[pieces, 3], table[pieces, 4] = clique, i, fill[clique]
                pieces += 1
                place[clique] = elements
                elements += fill[clique]
                fill[clique] = 0
            columns[place[clique]], values[place[clique]] = places[found[e, 0]], row_values[e]
            place[clique] += 1
    return table[:pieces].copy(), columns[:elements].copy(), values[:elements].copy()
