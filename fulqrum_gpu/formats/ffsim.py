"""Integrals from ffsim's Hamiltonians, without importing ffsim.

Their tensors are in chemists' order over spatial orbitals, with the factors of ours.
"""

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import Floats, averaged, real_array, symmetry_of

# The class decides: ffsim's spinless one and OpenFermion's InteractionOperator have the same
# attributes, with other meanings.
_TENSORS = {
    "MolecularHamiltonian": ("one_body_tensor", "two_body_tensor"),
    "MolecularHamiltonianUnrestricted": ("one_body_tensors", "two_body_tensors"),
}


def from_ffsim(given: object) -> MolecularHamiltonian | None:
    """Return the integrals, with as much symmetry as they have, or None for any other object."""
    names = next((_TENSORS[c.__name__] for c in type(given).__mro__ if c.__name__ in _TENSORS), ())
    if not names or not all(hasattr(given, name) for name in (*names, "constant")):
        return None
    one, two, constant = (real_array(getattr(given, name), name) for name in (*names, "constant"))
    orbitals = one.shape[-1:] * 4
    if two.shape not in (orbitals, (3, *orbitals)) or one.ndim < 2:
        raise ValueError(
            f"{names[0]} has shape {one.shape} and {names[1]} has {two.shape}, but they need two "
            "and four indices over the same orbitals"
        )
    if two.ndim == 4:
        eri = _acting_part(two)
        return MolecularHamiltonian(one, eri, constant, symmetry=symmetry_of(eri))
    blocks = (_acting_part(two[0]), two[1], _acting_part(two[2]))
    return MolecularHamiltonian(one, blocks, constant, symmetry=min(map(symmetry_of, blocks)))


def _acting_part(eri: Floats) -> Floats:
    """(pq|rs) and (rs|pq) multiply one operator, and ffsim lets them differ."""
    return averaged(eri, np.transpose(eri, (2, 3, 0, 1)))
