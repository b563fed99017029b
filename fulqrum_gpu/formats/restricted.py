"""Finding the restricted Hamiltonian that a file spells out for each spin."""

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import (
    HARMLESS_ROUNDING,
    Floats,
    Rounding,
    averaged,
    largest_gap,
)

# Two spins' h1 are the same within this. Transformations leave less, and fields are stronger.
_SAME_H1 = 1e-8
# Two-electron integrals that differ by no more than this were computed alike.
_SAME_ERI = 1e-10


def restricted_if_alike(
    hamiltonian: MolecularHamiltonian, rounding: Rounding
) -> MolecularHamiltonian:
    """Give both spins one set of integrals, if theirs differ only by rounding or by idle terms.

    Within one spin only (pq|rs) - (ps|rq) acts, so a writer may leave out terms such as (pp|pp).
    """
    (h_a, h_b), (aa, ab, bb) = hamiltonian.h1_spin, hamiltonian.eri_pairs
    if hamiltonian.restricted or largest_gap(h_a, h_b) > max(_SAME_H1, rounding.gap):
        return hamiltonian
    eri, tolerance = averaged(ab, ab.T), max(HARMLESS_ROUNDING, 2 * rounding.gap)
    gap = largest_gap(ab, eri)
    for block in (aa, bb):
        if gap <= tolerance:
            gap = max(gap, _acting_gap(block - eri, hamiltonian.pair_index) / 2)
    if gap > tolerance:
        return hamiltonian
    if gap > _SAME_ERI:
        rounding.add(gap, "the integrals of the two spins")
    return MolecularHamiltonian(
        averaged(h_a, h_b),
        eri,
        hamiltonian.constant,
        nelec=hamiltonian.nelec,
        symmetry=hamiltonian.symmetry,
    )


def _acting_gap(difference: Floats, index: NDArray[np.int32]) -> float:
    """Return the largest (pq|rs) - (ps|rq) of a pair matrix."""
    slices = (difference[pairs][:, index] for pairs in index)
    return max(largest_gap(qrs, qrs.transpose(2, 1, 0)) for qrs in slices)
