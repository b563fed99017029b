"""The angular momentum of the active orbitals of a linear molecule or an atom.

PySCF's irrep numbers give each orbital's |m| and l, but not which x orbital turns into which y
orbital, nor with what sign. That is read from the integrals, which a rotation leaves as they are.
So the orbitals may come in any order, with any signs, and mixed within an irrep.
"""

import numpy as np

from fulqrum_gpu.model.orbsym import Labels

#: The irreps of R_z, R_y and R_x in D2h.
Z_AXIS, ALL_AXES = (1,), (1, 2, 3)
_BIAS = 1e-9  # hartree


def axial_momenta(irreps: Labels) -> Labels:
    """|m| from PySCF's numbers: their tens count m in twos, and their units are irreps of D2h."""
    return irreps % 100 // 10 * 2 + (irreps % 10 >> 1 & 1)


def shells(irreps: Labels, *, atom: bool) -> list[np.ndarray]:
    """The sets of orbitals that rotations mix: those of one l, or of one |m| and parity."""
    momenta = axial_momenta(irreps)
    labels = irreps // 100 if atom else np.where(momenta > 0, irreps // 2, 0)
    found = [np.flatnonzero(labels == label) for label in np.unique(labels[labels > 0])]
    for shell in found:
        counts = np.unique(irreps[shell], return_counts=True)[1]
        if len(counts) != (2 * labels[shell[0]] + 1 if atom else 2) or np.ptp(counts):
            raise ValueError(
                f"the active orbitals {shell.tolist()} (orbsym {irreps[shell].tolist()}) lack some "
                "of their degenerate partners, so a state has no angular momentum. Take whole "
                "shells, or build the molecule with symmetry='D2h' or 'C2v'"
            )
    return found


def components(eri: np.ndarray, irreps: Labels, axes: tuple[int, ...], *, atom: bool) -> np.ndarray:
    """A for each axis, as (axes, norb, norb), with L = i sum A[p, q] E_pq; eri is (pq|rs) whole.

    Of the rotations within shells that have the axis's irrep, A is the one that changes the
    integrals least. It does not change them at all, unless a CASSCF has broken the degeneracy.
    """
    norb, groups = len(irreps), shells(irreps, atom=atom)
    same_shell = np.zeros((norb, norb), bool)
    for shell in groups:
        same_shell[np.ix_(shell, shell)] = True
    turning = np.flatnonzero(same_shell.diagonal())
    change = _change(eri, turning)
    products, momenta = irreps[:, None] % 10 ^ irreps % 10, axial_momenta(irreps)
    generators = np.zeros((len(axes), norb, norb))
    for generator, axis in zip(generators, axes, strict=True):
        allowed = same_shell & (products == axis)
        p, q = np.nonzero(np.tril(allowed)[np.ix_(turning, turning)])
        least = np.linalg.eigh(change[p, q][:, p, q])[1][:, 0]
        generator[turning[p], turning[q]], generator[turning[q], turning[p]] = least, -least
        for shell in groups:  # its singular values there are the |m|
            left, _, right = np.linalg.svd(generator[np.ix_(shell, shell)])
            generator[np.ix_(shell, shell)] = left * np.sort(momenta[shell])[::-1] @ right
        generator[:] = allowed * (generator - generator.T) / 2
    return generators


def _change(eri: np.ndarray, turning: np.ndarray) -> np.ndarray:
    """[p, a, q, b] of `turning` orbitals: the inner product of d(eri) under rotations pa and qb.

    Shells such as pi and delta can each keep a momentum of their own. A small bias then makes them
    turn the same way, in which their exchange integrals are larger.
    """
    rows = eri[turning]
    one_pair, two_pairs = rows[:, turning], rows[:, :, turning]
    form = np.einsum("pq,ab->paqb", np.eye(len(rows)), np.tensordot(rows, rows, ([1, 2, 3],) * 2))
    form += np.einsum("aqrs,pbrs->paqb", one_pair, one_pair, optimize=True)
    form += 2 * np.einsum("arqs,prbs->paqb", two_pairs, two_pairs, optimize=True)
    form -= _BIAS * eri[np.ix_(*[turning] * 4)].transpose(0, 2, 1, 3)
    form = form - form.transpose(1, 0, 2, 3)
    return form - form.transpose(0, 1, 3, 2)
