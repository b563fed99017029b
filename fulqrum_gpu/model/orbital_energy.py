"""The energy of fixed density matrices as a function of the orbitals.

    E = constant + sum h[p, q] g[p, q] + 1/2 sum (pq|rs) G[p, q, r, s]

The orbitals are rotated by u = exp(K), where K[p, q] = -K[q, p] is the angle of the pair p > q.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import Floats


class Densities(NamedTuple):
    """For restricted integrals (g,) and (G,), summed over spins; else (ga, gb), (Gaa, Gab, Gbb)."""

    ones: tuple[Floats, ...]
    twos: tuple[Floats, ...]


class OrbitalPairs(NamedTuple):
    """The pairs p > q that may be mixed. A vector of angles has one for each."""

    norb: int
    p: np.ndarray
    q: np.ndarray

    @classmethod
    def within(cls, *labellings: np.ndarray) -> "OrbitalPairs":
        """Those whose orbitals agree in every one of the labels."""
        alike = np.all([labels[:, None] == labels for labels in labellings], axis=0)
        p, q = np.nonzero(np.tril(alike, -1))
        return cls(len(alike), p, q)

    def rotation(self, angles: Floats) -> Floats:
        """exp(K)."""
        from scipy.linalg import expm  # slow to import

        generator = np.zeros((self.norb, self.norb))
        generator[self.p, self.q] = angles
        return expm(generator - generator.T)

    def angles(self, rotation: Floats) -> Floats:
        """Those of a short rotation, to third order: K = asinh((u - u^T) / 2)."""
        sine = (rotation - rotation.T) / 2
        return (sine - sine @ sine @ sine / 6)[self.p, self.q]


@dataclass(frozen=True, eq=False)
class OrbitalEnergy:
    """E and its derivatives by the angles, at K = 0."""

    hamiltonian: MolecularHamiltonian
    densities: Densities
    pairs: OrbitalPairs

    def _one_particle(self) -> Iterator[tuple[Floats, Floats]]:
        return zip(self.hamiltonian.h1_spin, self.densities.ones, strict=False)

    def _two_particle(self) -> Iterator[tuple[Floats, Floats]]:
        """Each block of (pq|rs) with its G. Their sum does not change if pq and rs are swapped."""
        for block, density in zip(("aa", "ab", "bb"), self.densities.twos, strict=False):
            eri = self.hamiltonian.eri_full(block)
            yield eri, density
            if block == "ab":
                yield eri.transpose(2, 3, 0, 1), density.transpose(2, 3, 0, 1)

    @cached_property
    def _fock(self) -> tuple[Floats, Floats]:
        """The two parts of F[a, p] = sum h[a, q] g[p, q] + sum (aq|rs) G[p, q, r, s]."""
        m = self.pairs.norb
        one = np.sum([h @ g for h, g in self._one_particle()], axis=0)
        two = [eri.reshape(m, -1) @ g.reshape(m, -1).T for eri, g in self._two_particle()]
        return one, np.sum(two, axis=0)

    @property
    def value(self) -> float:
        """E."""
        one, two = self._fock
        return self.hamiltonian.constant + float(np.trace(one) + np.trace(two) / 2)

    @cached_property
    def gradient(self) -> Floats:
        """2 (F[p, q] - F[q, p]) for each pair."""
        fock = np.add(*self._fock)
        return 2 * (fock - fock.T)[self.pairs.p, self.pairs.q]

    def hessian(self) -> Floats:
        """(pairs, pairs). It takes about 6 norb^6 operations."""
        m, p, q = self.pairs

        def square(array: Floats, *axes: int) -> Floats:
            return array.transpose(axes).reshape(m * m, m * m)

        # With u = 1 + X, the second order is the sum of second[ab, pq] X[a, p] X[b, q].
        second = np.zeros((m * m, m * m))
        for h, g in self._one_particle():
            second += np.outer(h, g)
        for eri, g in self._two_particle():
            for axes in ((0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)):
                second += square(eri, *axes) @ square(g, *axes).T
        by_angles = second.reshape((m,) * 4).transpose(0, 2, 1, 3)
        # X = K + K^2 / 2, so the first order, 2 F[a, q] X[a, q], has a part in it too.
        every = np.arange(m)
        by_angles[:, every, every, :] += np.add(*self._fock)[:, None, :]
        rows = by_angles[p, q] - by_angles[q, p]
        half = rows[:, p, q] - rows[:, q, p]
        return half + half.T

    def rotated(self, u: Floats) -> "OrbitalEnergy":
        """The same densities in the orbitals that are the columns of u."""
        return OrbitalEnergy(self.hamiltonian.rotated(u), self.densities, self.pairs)
