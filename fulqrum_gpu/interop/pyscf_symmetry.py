"""PySCF's rules for a state's irrep, in D2h or a subgroup."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.interop.active_space import ActiveSpace
from fulqrum_gpu.interop.pyscf_arguments import Symmetry
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import string_irreps

_FORBIDDEN = 1e-4  # hartree; smaller integrals come from a geometry that is only nearly symmetric


def within_irrep(
    settings: Settings,
    symmetry: Symmetry,
    hamiltonian: MolecularHamiltonian,
    space: ActiveSpace,
    starts: Sequence[ArrayLike],
) -> Settings:
    """Collective. The settings for states of `wfnsym`.

    Without it they have the symmetry of the start, or else of filling the orbitals in order.
    """
    orbsym, wfnsym = symmetry
    if (largest := hamiltonian._forbidden(orbsym)) > _FORBIDDEN:
        raise ValueError(
            f"orbsym={orbsym.tolist()} does not fit the integrals: it forbids one of "
            f"{largest:.2g} hartree. If the orbitals have changed, set fcisolver.orbsym = None"
        )
    alpha, beta = (string_irreps(spin.occupations(), orbsym) for spin in space.strings)
    if wfnsym is None and starts:
        a, b = np.unravel_index(np.abs(space.matrix(starts[0])).argmax(), space.shape)
        wfnsym = space.runtime.team.broadcast(int(alpha[a] ^ beta[b]))
    elif wfnsym is None:
        fewer, more = sorted(spin.nelec for spin in space.strings)
        wfnsym = int(np.bitwise_xor.reduce(orbsym[fewer:more]))
    if not np.isin(beta ^ wfnsym, alpha).any():
        raise ValueError(f"no determinant has wfnsym={wfnsym}")
    return replace(settings, irrep=wfnsym, orbsym=orbsym, orbsym_checked=True)
