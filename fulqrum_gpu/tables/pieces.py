"""The rows of a same-spin matrix, each cut into pieces by the clique that will carry them.

A clique is a set of strings that are all within two excitations of each other. A double excitation
pq -> rs lies in six: the strings that contain the parent without p and q, those contained in the
parent with r and s added, and four balls, each of the strings one excitation from a string halfway.
It goes to the one in which its row has most elements. Singles and the diagonal join the fullest
clique that contains them.

Balls suit strings that are few excitations of many electrons. Elsewhere they take elements from the
other cliques without emptying them, so a row uses balls only if that leaves it far fewer pieces.

Pieces say where the nonzero elements are, in 4 bytes each. Their values are formed in the panels.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled, distance, int64, leaf, lowest_two, single
from fulqrum_gpu.tables.elements import SpinIntegrals, antisymmetrized, single_element
from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.room import Spool
from fulqrum_gpu.tables.workers import Workers, batches, offsets

# A piece costs one atomic addition a column, so a shorter one is cheaper left over.
LEAST_PIECE = 4
# A clique is named, within a row, by the two orbitals that turn the row's string into its parent
# or centre.
_LEFT_OVER = 0
_WITHOUT_BALLS, _WITH_BALLS = 2, 6  # cliques that a double excitation can go to
_BALLS_SHARE = 0.7  # of a row's pieces: balls must leave fewer than this
_BATCH_ELEMENTS, _BATCH_ROWS = 1 << 18, 256  # about the most that a thread cuts in one go


class Pieces(NamedTuple):
    """Runs of `columns` that belong to one row and one clique, by ascending row."""

    row: np.ndarray
    clique: np.ndarray  # its name within the row
    start: np.ndarray
    length: np.ndarray
    columns: np.ndarray

    @property
    def in_clique(self) -> np.ndarray:
        """False for a row's left-over elements."""
        return self.clique != _LEFT_OVER

    def parents(self, words: np.ndarray, word: int) -> np.ndarray:
        """The low (0) or high (1) word of each clique's parent; `words` are the rows', (n, 2)."""
        bit = np.zeros((2, 64), np.int64)
        bit[word] = 1 << np.arange(64)
        return words[self.row, word] ^ bit.take(self.clique & 127) ^ bit.take(self.clique >> 7)


def row_pieces(
    graph: StringGraph,
    spin: SpinIntegrals,
    sectors: np.ndarray,
    rows: np.ndarray,
    sources: np.ndarray,
    workers: Workers,
) -> Pieces:
    """Where <row| H_spin |source> is not zero, by place in the two lists."""
    most = graph.single_counts[rows] + graph.double_counts[rows] + 1
    strings = graph.words, graph.singles, graph.doubles, spin, sectors
    places = graph.places(sources)
    spool = Spool("the same-spin elements")

    def cut(batch: slice) -> tuple[np.ndarray, np.ndarray]:
        sizes = int(most[batch].sum()), int(most[batch].max())
        table, columns = _cut_rows(*strings, rows[batch], places, sizes)
        table[:, 0] += batch.start
        return table, spool.append(columns) + offsets(table[:, 2])[:-1]

    weights = np.maximum(most, _BATCH_ELEMENTS // _BATCH_ROWS)
    tables, starts = zip(*workers.map(cut, batches(weights, _BATCH_ELEMENTS)), strict=True)
    row, clique, length = (np.concatenate([table[:, k] for table in tables]) for k in range(3))
    return Pieces(row, clique, np.concatenate(starts), length, spool.array())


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
        pieces += min(fill[found[e, 1]], LEAST_PIECE) / LEAST_PIECE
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
    fill: np.ndarray,
) -> int:
    """Write row i as (column, clique); `fill` must be zero and is left so."""
    n = 0
    for entry in range(doubles.string_starts[i], doubles.string_starts[i + 1]):
        family = doubles.of_string[entry]
        for member in range(doubles.starts[family], doubles.starts[family + 1]):
            j = int64(doubles.members[member])
            if places[j] >= 0 and sectors[j] == sectors[i] and distance(words, i, j) == 2:
                p, q = lowest_two(words[i, 0] & ~words[j, 0], words[i, 1] & ~words[j, 1])
                r, s = lowest_two(words[j, 0] & ~words[i, 0], words[j, 1] & ~words[i, 1])
                if antisymmetrized(spin.eri, spin.pair, p, q, r, s) != 0.0:
                    found[n, 0], found[n, 2], found[n, 3] = j, q << 7 | p, s << 7 | r
                    found[n, 4], found[n, 5] = p << 7 | r, p << 7 | s
                    found[n, 6], found[n, 7] = q << 7 | r, q << 7 | s
                    n += 1
    fullest, overall, n_doubles = np.zeros(128, np.int64), _LEFT_OVER, n
    with_balls = _share_out(found[:n], int64(_WITH_BALLS), fill)
    in_balls = found[:n, 1].copy()
    use_balls = with_balls < _BALLS_SHARE * _share_out(found[:n], int64(_WITHOUT_BALLS), fill)
    for e in range(n_doubles):
        if use_balls:
            found[e, 1] = in_balls[e]
        fill[found[e, 1]] += 1
    for e in range(n_doubles):
        clique = int64(found[e, 1])
        for p in (clique & 127, clique >> 7):
            if fill[clique] > fill[fullest[p]]:
                fullest[p] = clique
        if fill[clique] > fill[overall]:
            overall = clique
    for entry in range(singles.string_starts[i], singles.string_starts[i + 1]):
        family = singles.of_string[entry]
        for member in range(singles.starts[family], singles.starts[family + 1]):
            j = int64(singles.members[member])
            allowed = j != i and places[j] >= 0 and sectors[j] == sectors[i]
            if allowed and single_element(spin, words, i, j) != 0.0:
                p, q, _ = single(words, i, j)
                found[n, 0] = j
                found[n, 1] = fullest[p if fill[fullest[p]] >= fill[fullest[q]] else q]
                n += 1
    if places[i] >= 0:
        found[n, 0], found[n, 1] = i, overall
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
) -> tuple[np.ndarray, np.ndarray]:
    """Pieces as rows of (place in `rows`, clique, length), and their columns one after another."""
    total, longest = sizes
    columns = np.empty(total, np.int32)
    table = np.empty((total // LEAST_PIECE + len(rows), 3), np.int32)
    found = np.empty((longest, 2 + _WITH_BALLS), np.uint32)
    fill, place = np.zeros(1 << 14, np.int32), np.empty(1 << 14, np.int32)
    pieces = elements = 0
    for row in range(len(rows)):
        n = _list_row(words, singles, doubles, spin, sectors, rows[row], places, found, fill)
        for e in range(n):
            fill[found[e, 1]] += 1
        for e in range(n):
            clique = found[e, 1]
            if clique != _LEFT_OVER and fill[clique] < LEAST_PIECE:
                fill[clique] -= 1
                fill[_LEFT_OVER] += 1
                found[e, 1] = _LEFT_OVER
        for e in range(n):
            clique = found[e, 1]
            if fill[clique]:
                table[pieces, 0], table[pieces, 1], table[pieces, 2] = row, clique, fill[clique]
                pieces += 1
                place[clique] = elements
                elements += fill[clique]
                fill[clique] = 0
            columns[place[clique]] = places[found[e, 0]]
            place[clique] += 1
    return table[:pieces].copy(), columns[:elements]
