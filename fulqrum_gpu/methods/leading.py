"""Determinants of low energy, found from the integrals alone, and the strings that they give.

The order of the orbitals says nothing, so the search goes downhill in <D|H|D> from several places,
and then outward from the lowest that it has met. A determinant is a vector of 2 norb occupations.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels

_RANDOM_STARTS = 8
_VISITS, _MOST_VISITS = 100, 5000
_MOVES = 12  # the best of a determinant's, that are followed beside the best of each symmetry
_MOST_PARTNERS = 252  # all of ten open shells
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


def _partners(determinant: Determinant, n_alpha: int) -> Iterator[tuple[int, int]]:
    """Those with its orbitals' occupations and `n_alpha` alpha electrons, nearest first."""
    _, alpha, beta, _ = determinant
    closed, single = alpha & beta, alpha ^ beta
    bits = [1 << p for p in range(single.bit_length()) if single >> p & 1]
    bits.sort(key=lambda bit: not bit & alpha)
    for chosen in itertools.combinations(bits, n_alpha - closed.bit_count()):
        yield closed | sum(chosen), closed | single ^ sum(chosen)


def starting_strings(
    hamiltonian: MolecularHamiltonian, wanted: Wanted, size: int, most: float, *, paired: bool
) -> tuple[list[int], list[int]]:
    """About `size` alpha and beta strings, and at most `most`; one list twice if `paired`.

    The lowest determinants come first, with their spin partners, then the lowest of every irrep.
    """
    found = _low_determinants(hamiltonian, wanted)
    of_irreps = {determinant.irrep: determinant for determinant in reversed(found)}
    needed = [*found[: 2 * wanted.roots], *sorted(of_irreps.values())]
    alpha: dict[int, None] = {}
    beta = alpha if paired else {}
    for number, determinant in enumerate([*needed, *found]):
        room = size - max(len(alpha), len(beta))
        if room <= 0 and number >= len(needed):
            break
        partners: Iterator[tuple[int, int]] = iter([determinant[1:3]])
        if hamiltonian.restricted:
            count = _MOST_PARTNERS if number == 0 else max(room, size // 4, 1)
            partners = itertools.islice(_partners(determinant, wanted.nelec[0]), count)
        for a, b in partners:
            added = len({a, b} - alpha.keys()) if paired else a not in alpha
            if len(alpha) + added <= most and len(beta) + (b not in beta) <= most:
                alpha[a] = beta[b] = None
    return list(alpha), list(beta)
