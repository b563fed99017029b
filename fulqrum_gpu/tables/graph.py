"""Which strings of one spin are one or two excitations apart. No integrals enter here."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.tables.bits import int64, leaf, single
from fulqrum_gpu.tables.families import Families, find_families
from fulqrum_gpu.tables.workers import Workers

TILE = 16  # consecutive alpha strings that the mixed-spin kernels take at once


class PairUse(NamedTuple):
    """Which orbital pairs the links of E' have."""

    by_tile: np.ndarray  # how many distinct ones, with pq and qp as one
    links: np.ndarray  # (norb, norb): the links of each E'_pq


class StringGraph:
    """One spin's strings with their families; string i here is `strings[order[i]]`."""

    def __init__(self, strings: StringSet, order: np.ndarray, workers: Workers) -> None:
        self.norb = strings.norb
        self.nelec = strings.nelec
        self.words = strings.words.view(np.int64)[order]
        self.occupations = strings.occupations().astype(np.int8)[order]
        #: 1 for the orbitals that most strings hold. E'_pp = E_pp - reference[p] has few links.
        self.reference = (2 * self.occupations.sum(axis=0) > len(strings)).astype(np.int8)
        bits = np.packbits(np.pad(self.reference, (0, 128 - self.norb)), bitorder="little")
        self.reference_words = bits.view("<i8")
        self._workers = workers
        # Holes give the same neighbours as electrons; take whichever has fewer parents.
        self._fewer = min(self.nelec, self.norb - self.nelec)
        counted = self.occupations if self._fewer == self.nelec else 1 - self.occupations
        self.singles = find_families(counted, 1, workers)
        self.doubles = find_families(counted, 2, workers)
        #: For each string, how many are one excitation away, and how many exactly two.
        self.single_counts = self.singles.relatives
        self.double_counts = self.doubles.relatives - max(self._fewer - 1, 0) * self.single_counts
        self.most_singles = int(self.single_counts.max())

    def __len__(self) -> int:
        return len(self.words)

    def parents(self, order: int) -> Families:
        """The families whose parents have `order` electrons removed, never holes."""
        if self._fewer == self.nelec:
            return self.singles if order == 1 else self.doubles
        return find_families(self.occupations, order, self._workers)

    @cached_property
    def pair_use(self) -> PairUse:
        """Counted over all strings."""
        shifted = self.occupations != self.reference
        tiles = np.logical_or.reduceat(shifted, np.arange(0, len(self), TILE), axis=0)
        use = PairUse(np.count_nonzero(tiles, axis=1), np.diag(np.count_nonzero(shifted, axis=0)))
        _count_pairs(self.words, self.singles, np.full((self.norb, self.norb), -1), use)
        return use

    @cached_property
    def plain_links(self) -> np.ndarray:
        """(norb, norb): how many links each E_pq has."""
        links = self.pair_use.links.copy()
        shifted = links.diagonal()
        np.fill_diagonal(links, np.where(self.reference, len(self) - shifted, shifted))
        return links

    @property
    def nbytes(self) -> int:
        """What it holds on the host."""
        arrays = self.words, self.occupations, self.double_counts, *self.singles, *self.doubles
        return sum(array.nbytes for array in arrays)

    def places(self, strings: np.ndarray) -> np.ndarray:
        """For every string, its place in the list `strings`, or -1."""
        places = np.full(len(self), -1, np.int32)
        places[strings] = np.arange(len(strings))
        return places

    def linked_ranges(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which pairs of ranges hold strings at most one, and at most two, excitations apart."""
        import scipy.sparse  # slow to import, and no solve comes here

        owner = np.repeat(np.arange(len(cuts) - 1, dtype=np.int32), np.diff(cuts))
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


@leaf
def _count_pairs(words: np.ndarray, singles: Families, last_tile: np.ndarray, use: PairUse) -> None:
    for i in range(len(words)):
        for entry in range(singles.string_starts[i], singles.string_starts[i + 1]):
            family = singles.of_string[entry]
            for member in range(singles.starts[family], singles.starts[family + 1]):
                j = int64(singles.members[member])
                if j != i:
                    p, q, _ = single(words, i, j)
                    use.links[p, q] += 1
                    if last_tile[max(p, q), min(p, q)] != i // TILE:
                        last_tile[max(p, q), min(p, q)] = i // TILE
                        use.by_tile[i // TILE] += 1
