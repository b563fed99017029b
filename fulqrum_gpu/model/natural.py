"""The orbitals in which a one-particle density matrix is diagonal."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.orbsym import Labels


class NaturalOrbitals(NamedTuple):
    """density = orbitals @ diag(occupations) @ orbitals.T, with the occupations descending."""

    occupations: np.ndarray
    orbitals: np.ndarray


def natural_orbitals(density: np.ndarray, orbsym: Labels) -> NaturalOrbitals:
    """Irrep by irrep, so that equal occupations do not mix them."""
    occupations, orbitals = np.empty(len(orbsym)), np.zeros(density.shape)
    for label in np.unique(orbsym):
        inside = orbsym == label
        block = np.ix_(inside, inside)
        occupations[inside], orbitals[block] = np.linalg.eigh(density[block])
    orbitals *= np.sign(orbitals[abs(orbitals).argmax(axis=0), np.arange(len(orbsym))])
    order = np.argsort(-occupations, kind="stable")
    return NaturalOrbitals(occupations[order], orbitals[:, order] + 0.0)
