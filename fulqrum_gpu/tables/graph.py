"""Which strings of one spin are one or two excitations apart. No integrals enter here."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse

from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.tables.bits import compiled, int64, single
from fulqrum_gpu.tables.families import Families, find_families
from fulqrum_gpu.tables.workers import Workers, expand

TILE = 16  # consecutive alpha strings that the mixed-spin kernels take at once


class Links(NamedTuple):
    """Elements <row| E_pq |other> = (-1)^odd; indices are places in the two lists of strings."""

    row: np.ndarray
    other: np.ndarray
    p: np.ndarray
    q: np.ndarray
    odd: np.ndarray


class StringGraph:
    """One spin's strings with their families; string i here is `strings[order[i]]`."""

    def __init__(self, strings: StringSet, order: np.ndarray, workers: Workers) -> None:
        self.norb = strings.norb
        self.nelec = strings.nelec
        self.words = strings.words.view(np.int64)[order]
        self.occupations = strings.occupations().astype(np.int8)[order]
        #: 1 for the orbitals that most strings hold. E'_pp = E_pp - reference[p] has few links.
        self.reference = (2 * self.occupations.sum(axis=0) > len(strings)).astype(np.int8)
        self._workers = workers
        # Holes give the same neighbours as electrons; take whichever has fewer parents.
        self._fewer = min(self.nelec, self.norb - self.nelec)
        words = self.words
        if self._fewer < self.nelec:
            full = (1 << self.norb) - 1
            words = words ^ np.array([full % 2**64, full >> 64], np.uint64).view(np.int64)
        self.singles = find_families(words, self._fewer, 1, workers)
        self.doubles = find_families(words, self._fewer, 2, workers)

    def __len__(self) -> int:
        return len(self.words)

    def parents(self, order: int) -> Families:
        """The families whose parents have `order` electrons removed, never holes."""
        if self._fewer == self.nelec:
            return self.singles if order == 1 else self.doubles
        return find_families(self.words, self.nelec, order, self._workers)

    @cached_property
    def single_counts(self) -> np.ndarray:
        """For each string, how many are one excitation away."""
        return _relatives(self.singles)

    @cached_property
    def double_counts(self) -> np.ndarray:
        """For each string, how many are exactly two excitations away."""
        return _relatives(self.doubles) - max(self._fewer - 1, 0) * self.single_counts

    @cached_property
    def tile_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """How many orbital pairs each tile's links use, and the (m, m) mask of all in use."""
        shifted = self.occupations != self.reference
        tiles = np.add.reduceat(shifted, np.arange(0, len(self), TILE), axis=0, dtype=np.int64)
        counts = np.count_nonzero(tiles, axis=1)
        last_tile = np.full((self.norb, self.norb), -1)
        _count_pairs(self.words, self.singles, last_tile, counts)
        used = last_tile >= 0
        return counts, used | used.T | np.diag(shifted.any(axis=0))

    def places(self, strings: np.ndarray) -> np.ndarray:
        """For every string, its place in the list `strings`, or -1."""
        places = np.full(len(self), -1, np.int32)
        places[strings] = np.arange(len(strings))
        return places

    def links(self, rows: np.ndarray, others: np.ndarray, *, shifted: bool) -> Links:
        """The links from the strings `others` to the strings `rows`.

        The diagonal ones are those of E'_pp if `shifted`, else of E_pp.
        """
        places = self.places(others)
        table = np.empty((5, int(self.single_counts[rows].sum())), np.int32)
        count = _list_singles(self.words, self.singles, rows, places, table)
        common = np.flatnonzero(places[rows] >= 0)
        values = self.occupations[rows[common]]
        values = values - self.reference if shifted else values
        i, p = np.nonzero(values)
        diagonal = [common[i], places[rows[common[i]]], p, p, values[i, p] < 0]
        return Links(*np.concatenate([table[:, :count], diagonal], axis=1, dtype=np.int64))

    def links_from(self, sources: np.ndarray, rows: np.ndarray, *, shifted: bool) -> Links:
        """The same as `links(rows, sources)`, by source; quicker where the sources are few."""
        back = self.links(sources, rows, shifted=shifted)
        return Links(back.other, back.row, back.q, back.p, back.odd)

    def linked_ranges(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which pairs of ranges hold strings at most one, and at most two, excitations apart."""
        owner = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
        linked, result = np.diag(np.diff(cuts) > 0), []
        for families in (self.singles, self.doubles):
            touches = scipy.sparse.csr_array(
                (np.ones(len(families.members), bool), owner[families.members], families.starts),
                shape=(len(families.starts) - 1, len(cuts) - 1),
                copy=True,
            )
            touches.sum_duplicates()
            linked = linked | (touches.T @ touches).toarray()
            result.append(linked)
        return result[0], result[1]


def links_into_blocks(
    graph: StringGraph, blocks: Sequence[np.ndarray], sources: np.ndarray, *, shifted: bool
) -> Links:
    """The links from `sources` to several lists of strings; a row is a place in its own list."""
    links = graph.links_from(sources, np.concatenate(blocks), shifted=shifted)
    places = expand(np.array([len(block) for block in blocks]))[1]
    return links._replace(row=places[links.row])


def _relatives(families: Families) -> np.ndarray:
    total = np.concatenate([[0], np.cumsum(np.diff(families.starts)[families.of_string] - 1)])
    return np.diff(total[families.string_starts])


@compiled
def _list_singles(
    words: np.ndarray, singles: Families, rows: np.ndarray, places: np.ndarray, table: np.ndarray
) -> int:
    count = 0
    for row in range(len(rows)):
        i = int64(rows[row])
        for entry in range(singles.string_starts[i], singles.string_starts[i + 1]):
            family = singles.of_string[entry]
            for member in range(singles.starts[family], singles.starts[family + 1]):
                j = int64(singles.members[member])
                if j != i and places[j] >= 0:
                    table[0, count], table[1, count] = row, places[j]
                    table[2, count], table[3, count], table[4, count] = single(words, i, j)
                    count += 1
    return count


@compiled
def _count_pairs(
    words: np.ndarray, singles: Families, last_tile: np.ndarray, counts: np.ndarray
) -> None:
    for i in range(len(words)):
        for entry in range(singles.string_starts[i], singles.string_starts[i + 1]):
            family = singles.of_string[entry]
            for member in range(singles.starts[family], singles.starts[family + 1]):
                j = int64(singles.members[member])
                if j != i:
                    p, q, _ = single(words, i, j)
                    if last_tile[max(p, q), min(p, q)] != i // TILE:
                        last_tile[max(p, q), min(p, q)] = i // TILE
                        counts[i // TILE] += 1
