"""The links that the kernels of a list of determinants follow.

H links two determinants of a list both ways, and the kernels meet each pair once. Of two linked
strings, the *heavier* is the one in more determinants. Pairs are sought from the lighter side.

A single excitation's *code* is 4 label + 2 (p < q) + odd, for the element (-1)^odd of E_pq.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import flip, int64, leaf, lowest, single
from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.room import require_room
from fulqrum_gpu.tables.workers import Workers, offsets

#: The columns of `Singles.links`. Only beta links have the last two.
OTHER, CODE, CLASS, FLIP = range(4)
#: Pairs of orbitals whose labels' products differ never couple; so many kinds are told apart.
CLASSES = 8
_NEVER = np.iinfo(np.int64).max
_LEAST_ROWS = 64  # of one thread's turn


class Pairing(NamedTuple):
    """The links from the string rows[i] to the strings j with keys[j] <= bounds[i]."""

    rows: np.ndarray
    keys: np.ndarray
    bounds: np.ndarray

    @classmethod
    def among(cls, rows: np.ndarray, others: np.ndarray, strings: int) -> "Pairing":
        """All links from `rows` to `others`, in a graph of so many strings."""
        keys = np.full(strings, _NEVER)
        keys[others] = 0
        return cls(np.ascontiguousarray(rows, np.int64), keys, np.zeros(len(rows), np.int64))

    @classmethod
    def to_heavier(cls, ranking: np.ndarray) -> "Pairing":
        """From every string; `ranking` is 0 for the heaviest."""
        return cls(np.arange(len(ranking)), ranking, ranking)

    @classmethod
    def to_lighter(cls, ranking: np.ndarray, rows: np.ndarray, others: np.ndarray) -> "Pairing":
        """From `rows` to those of `others` that are no heavier."""
        keys = np.full(len(ranking), _NEVER)
        keys[others] = -ranking[others]
        return cls(np.ascontiguousarray(rows, np.int64), keys, -ranking[rows])


class Singles(NamedTuple):
    """Links of E', diagonal ones included. Row i's of class c start at starts[i classes + c]."""

    starts: np.ndarray  # int64
    links: np.ndarray  # (n, 2) or (n, 4) int32
    classes: int


def over_rows(work: Callable[..., None], count: int, workers: Workers, *given: object) -> None:
    """work(*given, start, stop) over parts of range(count)."""
    parts = workers.split(range(count), _LEAST_ROWS, per_thread=16)
    workers.map(lambda part: work(*given, part.start, part.stop), parts)


def singles(
    graph: StringGraph,
    pairing: Pairing,
    pair: np.ndarray,
    codes: np.ndarray,
    workers: Workers,
    *,
    beta: bool,
) -> Singles:
    """The links of the mixed term. `pair` gives the labels, and `codes` the orbitals' classes.

    An alpha link is <other| E'_pq |row>, and they are grouped by class. A beta link is
    <row| E'_rs |other>; its FLIP is the code, halved, of the alpha link that S^2 pairs it with.
    """
    codes = codes % CLASSES
    classes = 1 if beta else 1 << int(codes.max()).bit_length()
    given = graph.words, graph.singles, graph.reference_words, pairing, pair.copy(), codes, classes

    def write(places: np.ndarray, links: np.ndarray) -> None:
        over_rows(_singles, len(pairing.rows), workers, *given, places, links)

    counts, width = np.zeros(len(pairing.rows) * classes, np.int64), 4 if beta else 2
    write(counts, np.empty((0, width), np.int32))
    starts = offsets(counts)
    require_room(4 * width * int(starts[-1]), "a table of links")
    links = np.empty((starts[-1], width), np.int32)
    write(starts[:-1].copy(), links)
    return Singles(starts, links, classes)


def count_singles(graph: StringGraph, pairing: Pairing, workers: Workers) -> np.ndarray:
    """How many links `singles` would list for each row."""
    unused = np.zeros((graph.norb,) * 2, np.int32), np.zeros(graph.norb, np.int64), 1
    given = graph.words, graph.singles, graph.reference_words, pairing, *unused
    counts, no_room = np.zeros(len(pairing.rows), np.int64), np.empty((0, 2), np.int32)
    over_rows(_singles, len(counts), workers, *given, counts, no_room)
    return counts


@leaf
def _write_single(
    other: int, p: int, q: int, odd: int, pair: np.ndarray, kind: int, link: np.ndarray
) -> None:
    link[OTHER], link[CODE] = other, 4 * pair[p, q] + 2 * (p < q) + odd
    if len(link) > CLASS:
        link[CLASS], link[FLIP] = kind, -1 if p == q else 2 * pair[q, p] + (q < p)


@leaf
def _singles(
    words: np.ndarray,
    families: Families,
    reference: np.ndarray,
    pairing: Pairing,
    pair: np.ndarray,
    codes: np.ndarray,
    classes: int,
    places: np.ndarray,
    links: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write each link at its group's place, which moves on. Without room for links, only count."""
    inward = links.shape[1] > CLASS
    for row in range(start, stop):
        i, bound = int64(pairing.rows[row]), pairing.bounds[row]
        for entry in range(families.string_starts[i], families.string_starts[i + 1]):
            family = families.of_string[entry]
            for member in range(families.starts[family], families.starts[family + 1]):
                j = int64(families.members[member])
                if j != i and pairing.keys[j] <= bound:
                    p, q, odd = single(words, i, j) if inward else single(words, j, i)
                    kind = codes[p] ^ codes[q]
                    group = row * classes + (kind & (classes - 1))
                    if len(links):
                        _write_single(j, p, q, odd, pair, kind, links[places[group]])
                    places[group] += 1
        lo, hi = words[i, 0] ^ reference[0], words[i, 1] ^ reference[1]
        while (lo or hi) and pairing.keys[i] <= bound:
            p = lowest(lo, hi)
            lo, hi = flip(lo, hi, p)
            if len(links):
                odd = reference[p >> 6] >> (p & 63) & 1
                _write_single(i, p, p, odd, pair, int64(0), links[places[row * classes]])
            places[row * classes] += 1
