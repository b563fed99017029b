"""Determinants of low energy, found from the integrals alone, and the strings that they give.

The order of the orbitals says nothing, so the search goes downhill in <D|H|D> from several places,
and then outward from the lowest that it has met. A determinant is a vector of 2 norb occupations.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.methods.mean_field import heaviest_strings, lowest_mean_field
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.tables.workers import Workers

_RANDOM_STARTS = 8
_VISITS, _MOST_VISITS = 100, 5000
_MOVES = 12  # the best of a determinant's, that are followed beside the best of each symmetry
_MOST_PARTNERS = 252  # all of ten open shells
_MEAN_FIELD_STRINGS = 100  # of each spin
_RIVAL_SPINS = 4  # a higher spin is searched while it has one of so many lowest determinants


class Wanted(NamedTuple):
    """The states that the start must serve."""

    nelec: tuple[int, int]
    orbsym: Labels
    irrep: int | None
    spin_sq: float | None
    roots: int


class Determinant(NamedTuple):
    """Bit p of a string is orbital p."""

    energy: float
    alpha: int
    beta: int
    irrep: int


class _Landscape:
    """<D|H|D> = h.n + n.M.n / 2, less the constant."""

    def __init__(self, hamiltonian: MolecularHamiltonian, orbsym: Labels) -> None:
        pair, own = hamiltonian.pair_index, hamiltonian.pair_index.diagonal()
        aa, ab, bb = (eri[np.ix_(own, own)] for eri in hamiltonian.eri_pairs)
        exchange_a, exchange_b = (eri[pair, pair.T] for eri in hamiltonian.eri_pairs[::2])
        self._norb = hamiltonian.norb
        self._h = np.concatenate([h1.diagonal() for h1 in hamiltonian.h1_spin])
        self._m = np.block([[aa - exchange_a, ab], [ab.T, bb - exchange_b]])
        self._labels = np.tile(orbsym, 2)
        self._spins = np.repeat([0, 1], self._norb)

    def _determinant(self, n: np.ndarray) -> Determinant:
        both = int.from_bytes(np.packbits(n, bitorder="little").tobytes(), "little")
        energy = float(self._h @ n + n @ self._m @ n / 2)
        irrep = int(np.bitwise_xor.reduce(self._labels[n]))
        return Determinant(energy, both & (1 << self._norb) - 1, both >> self._norb, irrep)

    def _moves(self, n: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The change in energy of each single excitation q -> p, and q and p, lowest first."""
        q, p = np.nonzero(n[:, None] & ~n & (self._spins[:, None] == self._spins))
        field = self._h + self._m @ n
        changes = field[p] - field[q] - self._m[p, q]
        order = np.argsort(changes, kind="stable")
        return changes[order], q[order], p[order]

    def _filled(self, preference: np.ndarray, nelec: tuple[int, int]) -> np.ndarray:
        ranks = preference.reshape(2, -1).argsort(axis=1, kind="stable").argsort(axis=1)
        return (ranks < np.array(nelec)[:, None]).ravel()

    def _downhill(self, n: np.ndarray) -> np.ndarray:
        rounding = 1e-12 * (np.abs(self._h).max() + np.abs(self._m).max())
        while True:
            changes, q, p = self._moves(n)
            if not len(changes) or changes[0] >= -rounding:
                return n
            n[q[0]], n[p[0]] = False, True

    def _minima(self, nelec: tuple[int, int]) -> list[np.ndarray]:
        """From the lowest levels of h and of a mean field, the first orbitals, and random ones."""
        filling = np.repeat(nelec, self._norb) / self._norb
        chance = np.random.default_rng(0).random((_RANDOM_STARTS, 2 * self._norb))
        preferences = self._h, self._h + self._m @ filling, np.arange(2 * self._norb), *chance
        return [self._downhill(self._filled(each, nelec)) for each in preferences]

    def lowest(self, nelec: tuple[int, int], irrep: int | None, count: int) -> list[Determinant]:
        """Low determinants in ascending order: `count` of the irrep or more, if they are found."""
        starts = {n.tobytes(): self._determinant(n).energy for n in self._minima(nelec)}
        waiting, seen = sorted((energy, key) for key, energy in starts.items()), set(starts)
        found: list[Determinant] = []
        for visit in range(_MOST_VISITS + count):
            if not waiting or (visit >= _VISITS and len(found) >= count):
                break
            n = np.frombuffer(heapq.heappop(waiting)[1], bool)
            here = self._determinant(n)
            if irrep in (None, here.irrep):
                found.append(here)
            changes, q, p = self._moves(n)
            irreps = here.irrep ^ self._labels[q] ^ self._labels[p]
            best_of_each = np.unique(irreps, return_index=True)[1]
            for move in {*range(min(_MOVES, len(changes))), *best_of_each.tolist()}:
                moved = n.copy()
                moved[q[move]], moved[p[move]] = False, True
                if (key := moved.tobytes()) not in seen:
                    seen.add(key)
                    # While the irrep is scarce, its determinants go first wherever they lie.
                    urgent = irreps[move] == irrep and visit >= _VISITS
                    heapq.heappush(
                        waiting, (-math.inf if urgent else here.energy + changes[move], key)
                    )
        return sorted(found)


def _low_determinants(hamiltonian: MolecularHamiltonian, wanted: Wanted) -> list[Determinant]:
    """A state of spin S has its energy in a determinant with 2S more electrons of one spin."""
    landscape, norb = _Landscape(hamiltonian, wanted.orbsym), hamiltonian.norb
    if not hamiltonian.restricted:
        return landscape.lowest(wanted.nelec, wanted.irrep, 2 * wanted.roots)
    more, fewer = max(wanted.nelec), min(wanted.nelec)
    flips = range(min(fewer, norb - more) + 1)
    if wanted.spin_sq is not None:
        flips = flips[round((math.sqrt(1 + 4 * wanted.spin_sq) - 1 - (more - fewer)) / 2) :][:1]
    found: list[Determinant] = []
    for k in flips:
        of_spin = landscape.lowest((more + k, fewer - k), wanted.irrep, 2 * wanted.roots)
        found = sorted(found + of_spin)
        if not of_spin or of_spin[0] not in found[: _RIVAL_SPINS * wanted.roots]:
            break
    return found


def _configuration(alpha: int, beta: int) -> tuple[int, int]:
    """The doubly and the singly occupied orbitals."""
    return alpha & beta, alpha ^ beta


def _partners(alpha: int, beta: int, n_alpha: int) -> Iterator[tuple[int, int]]:
    """Determinants with the same occupations and `n_alpha` alpha electrons, nearest first."""
    closed, single = _configuration(alpha, beta)
    bits = [1 << p for p in range(single.bit_length()) if single >> p & 1]
    bits.sort(key=lambda bit: not bit & alpha)
    for chosen in itertools.combinations(bits, n_alpha - closed.bit_count()):
        yield closed | sum(chosen), closed | single ^ sum(chosen)


class _Lists:
    """Strings in the order of their coming, up to `most` a spin."""

    def __init__(self, most: int, paired: bool) -> None:
        self._most = most
        self.alpha: dict[int, None] = {}
        self.beta = self.alpha if paired else {}

    def __len__(self) -> int:
        return max(len(self.alpha), len(self.beta))

    def add(self, determinants: Iterable[tuple[int, int]]) -> None:
        for a, b in determinants:
            new_alpha = (
                len({a, b} - self.alpha.keys()) if self.alpha is self.beta else a not in self.alpha
            )
            if (
                max(len(self.alpha) + new_alpha, len(self.beta) + (b not in self.beta))
                <= self._most
            ):
                self.alpha[a] = self.beta[b] = None


def starting_strings(
    hamiltonian: MolecularHamiltonian,
    wanted: Wanted,
    size: int,
    most: int,
    paired: bool,
    workers: Workers,
) -> tuple[list[int], list[int]]:
    """About `size` alpha and beta strings or more, and at most `most`; one list twice if `paired`.

    The lowest determinants come with their spin partners, and the lowest of every irrep. Where the
    orbitals are far from a mean field's, its heaviest strings join them. If it leads to another
    configuration, that one takes the partners.
    """
    found, lists = _low_determinants(hamiltonian, wanted), _Lists(most, paired)
    if not found:
        return [], []

    def partners(alpha: int, beta: int, count: int) -> Iterable[tuple[int, int]]:
        if not hamiltonian.restricted:
            return [(alpha, beta)]
        return itertools.islice(_partners(alpha, beta, wanted.nelec[0]), count)

    lowest = next(iter(partners(found[0].alpha, found[0].beta, 1)))
    field = lowest_mean_field(hamiltonian, *lowest, workers)
    leading = lowest if field is None else _fitting(*field.leading()[1:], wanted) or lowest
    overruled = _configuration(*leading) != _configuration(*lowest)
    lists.add([leading])
    if field is not None:
        heavy = (
            heaviest_strings(each, max(1, min(_MEAN_FIELD_STRINGS, most // 4)))
            for each in field.orbitals
        )
        alphas, betas = ([string for _, string in each] for each in heavy)
        lists.add((a, leading[1]) for a in alphas)
        lists.add((leading[0], b) for b in betas)
    lists.add(partners(*leading, _MOST_PARTNERS))
    of_irreps = {determinant.irrep: determinant for determinant in reversed(found)}
    for _, alpha, beta, _ in (*found[: 2 * wanted.roots], *sorted(of_irreps.values())):
        lists.add(partners(alpha, beta, 1 if overruled else max(size - len(lists), size // 4, 1)))
    for _, alpha, beta, _ in found:
        lists.add(partners(alpha, beta, size - len(lists)) if len(lists) < size else ())
    return list(lists.alpha), list(lists.beta)


def _fitting(alpha: int, beta: int, wanted: Wanted) -> tuple[int, int] | None:
    """The determinant, if it has the irrep and the open shells that the states need."""
    single = [p for p in range(len(wanted.orbsym)) if (alpha ^ beta) >> p & 1]
    spin, irrep = len(single) / 2, int(np.bitwise_xor.reduce(wanted.orbsym[single]))
    fits = wanted.irrep in (None, irrep) and spin * (spin + 1) >= (wanted.spin_sq or 0) - 1e-6
    return (alpha, beta) if fits else None
