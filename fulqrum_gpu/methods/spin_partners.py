"""The outside strings that a state needs to have one spin.

Where two centres are coupled weakly, a subspace can hold a state of broken spin symmetry whose PT2
is tiny: the determinants that would mend it lie high on the diagonal, and gain only together. S^2
reaches them at once, so it is applied to the state as if it were H.
"""

from collections.abc import Sequence

import numpy as np

from fulqrum_gpu.methods.inside import Moments
from fulqrum_gpu.methods.perturbation import Neighbours, perturbation
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import require_integrals_fit
from fulqrum_gpu.parallel.distribution import Sign
from fulqrum_gpu.spaces.state import State

#: The impurity from which a state counts as a mixture.
MIXED = 0.1


def spin_impurity(spin_square: float, nelec: tuple[int, int], sign: Sign | None) -> float:
    """How far <S^2> is from the nearest S(S+1) that the state can have; 0 if it is not known."""
    if np.isnan(spin_square):
        return 0.0
    spins = np.arange(abs(nelec[0] - nelec[1]), sum(nelec) + 3, 2) / 2
    if sign:  # it is (-1)^S
        spins = spins[sign == -1 :: 2]
    return float(np.abs(spins * (spins + 1) - spin_square).min())


def spin_exchange(norb: int) -> MolecularHamiltonian:
    """The Hamiltonian with (pq|qp) = 1 and nothing else, which is a constant less S^2."""
    require_integrals_fit(norb, 4)
    p, q = np.indices((norb, norb))
    exchange = np.zeros((norb,) * 4)
    exchange[p, q, q, p] = 1.0
    return MolecularHamiltonian(np.zeros((norb, norb)), exchange, symmetry=4)


def spin_partners(
    state: State, exchange: MolecularHamiltonian, seed: Sequence[int], strings: int
) -> list[Neighbours]:
    """Collective. A draw of about so many strings, with (S^2 psi)^2 summed along their lines."""
    return perturbation(state, exchange, Moments(0.0, 0.0), np.inf, seed, strings).neighbours
