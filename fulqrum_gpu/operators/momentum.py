"""Squares of orbital angular momenta, which the Hamiltonian's own product can apply.

In real orbitals a component is L_k = i sum A[p, q] E_pq, with A real and antisymmetric. So L_k^2
is a Hamiltonian with h = -A A and (pq|rs) = -2 A[p, q] A[r, s], of 4-fold symmetry.
"""

from collections.abc import Sequence

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import SYMMETRY_THRESHOLD
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.tables.symmetry import find_irreps


def momentum_squares(components: np.ndarray, states: Sequence[State]) -> np.ndarray:
    """Collective. [i, j] = <i| sum over k of L_k^2 |j>, with one product for each state.

    `components` holds each A, as (k, norb, norb). The states lie on one tiling, whose labels the
    squares must keep; two states on different storages must differ in their irrep or sign.
    """
    h1 = -np.einsum("kpq,kqr->pr", components, components)
    eri = -2 * np.einsum("kpq,krs->pqrs", components, components)
    square = MolecularHamiltonian(h1, eri, symmetry=4)
    tiling = states[0].storage.tiling
    terms = HamiltonianTerms(tiling, square, find_irreps(square, SYMMETRY_THRESHOLD))
    matrix = np.zeros((len(states), len(states)))
    for j, ket in enumerate(states):
        product = ket.storage.empty()
        Operator(terms, ket.storage).apply(ket.vector, product)
        for i, bra in enumerate(states[: j + 1]):
            if bra.storage is ket.storage:
                matrix[i, j] = matrix[j, i] = tiling.runtime.algebra.dot(bra.vector, product)
    terms.clear()
    return matrix
