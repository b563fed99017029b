"""One Hamiltonian for ranks that each computed their own."""

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.team import Team

_ROUNDING = 1e-10  # by which the ranks' integrals may differ


def of_first_rank(team: Team, mine: MolecularHamiltonian) -> MolecularHamiltonian:
    """Collective. Integrals that each rank computed for itself can differ in their last bits."""
    if team.size == 1 or len(set(team.gather(mine.digest()))) == 1:
        return mine
    team.require_same({"numbers of orbitals": mine.norb, "electron counts": mine.nelec})
    first: MolecularHamiltonian = team.broadcast(mine)
    pairs = zip(first.h1_spin + first.eri_pairs, mine.h1_spin + mine.eri_pairs, strict=True)
    gap = max(abs(first.constant - mine.constant), *(np.abs(a - b).max() for a, b in pairs))
    if gap > _ROUNDING:
        raise ValueError(
            f"the integrals of ranks 0 and {team.rank} differ by up to {gap:.2g}; compute them, "
            "or the orbitals, on one rank and broadcast them"
        )
    return first
