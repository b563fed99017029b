"""What the integrals themselves tell about spin orbitals.

Two sets of orbitals with no integral between them are either spins or separate fragments. Spins
share one region of space, so the repulsion between the sets is as large as that within each.
"""

import warnings

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.fcidump_header import Header
from fulqrum_gpu.formats.files import FilePath
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import Floats

MIXED_SPINS = (
    "Orbitals or integrals that mix the spins (GHF, spin-orbit coupling) are not supported"
)

# Without a mark, two sets of orbitals pass for spins only if they overlap this much.
_TOGETHER = 0.98
# An integral below this share of the largest of its kind counts as absent.
_ABSENT = 1e-9
# Eigenvalues count as a pair if they are this much closer than they are to the next pair.
_PAIRED = 1e-4

_Mask = NDArray[np.bool_]


def alpha_orbitals(count: int, interleaved: bool) -> _Mask:
    """Select the alpha ones among `count` spin orbitals."""
    orbitals = np.arange(count)
    return orbitals % 2 == 0 if interleaved else orbitals < count // 2


def lie_apart(coulomb: Floats, alpha: _Mask, overlap: float) -> bool:
    """Tell whether the densities of two sets of orbitals overlap less than so, by their (pp|qq)."""
    aa, ab, bb = (
        coulomb[np.ix_(*sets)] for sets in ((alpha, alpha), (alpha, ~alpha), (~alpha, ~alpha))
    )
    if not ab.any():
        return bool(coulomb.any())
    if coulomb.min() < -_ABSENT * coulomb.max():
        return False  # No Coulomb repulsion, so it tells no distance.
    return bool(ab.sum() ** 2 < overlap**2 * aa.sum() * bb.sum())


def check_spatial_file(hamiltonian: MolecularHamiltonian, header: Header, path: FilePath) -> None:
    """Look for spin orbitals in a file that was read as one over spatial orbitals."""
    if not header.fits_spin_orbitals:
        return
    if not header.general:
        _warn_of_spin_orbitals(hamiltonian, path, "add IGENERAL=1 to the header", stacklevel=5)
    elif sign := _sign_of_mixed_spins(hamiltonian):
        raise ValueError(
            f"IGENERAL is set and {sign}, so these are spin orbitals, but neither alternating "
            f"spins nor halves fit. {MIXED_SPINS}; if the orbitals are spatial, remove IGENERAL"
        )
    else:
        warnings.warn(
            f"{path}: IGENERAL is set, but the integrals show no alpha and beta orbitals, so the "
            f"{header.norb} orbitals were read as spatial ones. Remove IGENERAL if they are. If "
            f"they are spin orbitals, add UHF=.TRUE.; those that mix the spins are not supported",
            stacklevel=4,
        )


def check_spatial_archive(hamiltonian: MolecularHamiltonian, path: FilePath) -> None:
    """Look for spin orbitals in an archive, which has no way to mark them."""
    advice = "save h1 and eri over spatial orbitals, as (h_a, h_b) and (aa, ab, bb) if they differ"
    _warn_of_spin_orbitals(hamiltonian, path, advice, stacklevel=4)


def _warn_of_spin_orbitals(
    hamiltonian: MolecularHamiltonian, path: FilePath, advice: str, stacklevel: int
) -> None:
    norb = hamiltonian.norb
    if norb % 2 or not hamiltonian.restricted or sum(hamiltonian.nelec or ()) > norb:
        return
    doubt = f"{path} was read as {norb} spatial orbitals, but looks like a file over spin orbitals"
    if numbering := _spin_numbering(hamiltonian):
        note = f"{doubt}, {numbering}. If it is, every energy will be wrong: {advice}"
    elif sign := _sign_of_mixed_spins(hamiltonian):
        note = f"{doubt}: {sign}. If it is, every energy will be wrong. {MIXED_SPINS}"
    else:
        return
    warnings.warn(note, stacklevel=stacklevel)


def _spin_numbering(hamiltonian: MolecularHamiltonian) -> str | None:
    """Name the numbering in which the orbitals of a Hamiltonian look like pure spin orbitals."""
    coulomb, _ = _coulomb_and_exchange(hamiltonian)
    h1, eri = np.abs(hamiltonian.h1_spin[0]), hamiltonian.eri_pairs[0]
    for name, interleaved in (("alternating", True), ("all alpha ones first", False)):
        alpha = alpha_orbitals(hamiltonian.norb, interleaved)
        flips = alpha[:, None] != alpha
        if not coulomb.any() or h1[flips].max() > _ABSENT * h1.max():
            continue
        absent = _ABSENT * np.abs(coulomb).max()
        conserved = all(np.abs(eri[pair]).max() <= absent for pair in hamiltonian.pair_index[flips])
        if conserved and not lie_apart(coulomb, alpha, _TOGETHER):
            return name
    return None


def _sign_of_mixed_spins(hamiltonian: MolecularHamiltonian) -> str | None:
    """Say what shows spin orbitals in the two-electron integrals, whatever h1 and the numbering."""
    coulomb, exchange = _coulomb_and_exchange(hamiltonian)
    norb = hamiltonian.norb
    exchanges = np.abs(exchange) > _ABSENT * np.abs(coulomb).max()
    np.fill_diagonal(exchanges, True)
    for alpha in (alpha_orbitals(norb, True), alpha_orbitals(norb, False), exchanges[0]):
        flips = alpha[:, None] != alpha
        within = ~flips & ~np.eye(norb, dtype=bool)
        if 2 * alpha.sum() != norb or not within.any() or lie_apart(coulomb, alpha, _TOGETHER):
            continue
        if exchanges[within].mean() > 0.9 and exchanges[flips].mean() <= 0.25:
            return "half of the orbitals have almost no exchange integrals with the other half"
    if _fields_are_paired(hamiltonian):
        return "the two-electron integrals hold every orbital twice"
    return None


def _coulomb_and_exchange(hamiltonian: MolecularHamiltonian) -> tuple[Floats, Floats]:
    index, eri = hamiltonian.pair_index, hamiltonian.eri_pairs[0]
    return eri[np.ix_(index.diagonal(), index.diagonal())], eri[index, index.T]


def _fields_are_paired(hamiltonian: MolecularHamiltonian) -> bool:
    """Any density's Coulomb field acts alike on both spins, however the orbitals mix them."""
    index, eri = hamiltonian.pair_index, hamiltonian.eri_pairs[0]
    if hamiltonian.norb < 4:
        return False
    density = np.random.default_rng(0).normal(size=len(eri))
    field = (eri @ density)[index]
    steps = np.diff(np.linalg.eigvalsh(field + field.T))
    within, between = steps[::2].max(), np.median(steps[1::2])
    return bool(between > _ABSENT * np.abs(field).max() and within < _PAIRED * between)
