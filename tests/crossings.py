"""Problems whose lowest state has a close rival of another kind."""

import functools
from dataclasses import replace

import numpy as np
from reference import determinant_irreps, hubbard_ring, symmetric
from scipy.optimize import brentq

from fulqrum_gpu import MolecularHamiltonian


@functools.cache
def near_crossing(gap):
    """The problem, and its lowest energy. The sign of `gap` says which irrep has that."""
    problem, orbsym = symmetric(1, 7, (3, 2), irreps=2)
    irreps, dense = determinant_irreps(problem, orbsym), problem.dense()

    def in_field(strength):
        return replace(problem, h1=tuple(h + strength * np.diag(orbsym) for h in problem.h1))

    slope = in_field(1.0).dense() - dense

    def lowest(strength):
        blocks = ((dense + strength * slope)[np.ix_(irreps == i, irreps == i)] for i in (0, 1))
        return np.array([np.linalg.eigvalsh(block)[0] for block in blocks])

    grid = np.linspace(-1, 1, 9)
    left = np.flatnonzero(np.diff(np.sign([np.diff(lowest(x))[0] for x in grid])))[0]
    strength = brentq(lambda x: np.diff(lowest(x))[0] - gap, *grid[left : left + 2])
    return in_field(strength), lowest(strength).min()


def hidden_ring(orbitals, sites, nelec, repulsion, gap):
    """A Hamiltonian whose low determinants say nothing of its lowest state; and that one's energy.

    Some orbitals and Hubbard's ring, in its sites, repel each other. With all electrons in the
    orbitals the state is one determinant; with all on the ring it lies about `gap` lower.
    """
    lowest = np.linalg.eigvalsh(hubbard_ring(sites, nelec, 0.1).dense())[0]
    norb = orbitals + sites
    own, ring = np.arange(orbitals), np.arange(orbitals, norb)
    h1, eri = np.zeros((norb, norb)), np.zeros((norb,) * 4)
    h1[own, own] = (lowest + gap) / sum(nelec) + 0.01 * (own - own.mean())
    h1[ring, np.roll(ring, 1)] = h1[np.roll(ring, 1), ring] = -1
    eri[ring, ring, ring, ring] = 0.1
    for p in own:
        eri[p, p, ring, ring] = eri[ring, ring, p, p] = repulsion
    return MolecularHamiltonian(h1, eri, nelec=nelec), lowest
