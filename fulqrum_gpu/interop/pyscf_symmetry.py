"""PySCF's rules for a state's irrep: one of D2h or a subgroup, and perhaps an angular momentum."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.interop.active_space import ActiveSpace
from fulqrum_gpu.interop.pyscf_arguments import Symmetry
from fulqrum_gpu.interop.pyscf_momentum import ALL_AXES, Z_AXIS, axial_momenta, components
from fulqrum_gpu.interop.pyscf_roots import Momentum
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.operators.density import summed_over_spins
from fulqrum_gpu.spaces.subspace import Subspace

_FORBIDDEN = 1e-4  # hartree; smaller integrals come from a geometry that is only nearly symmetric
_NO_SHIFT = 1e-15  # a spin penalty that picks the sign of C = sign C^T, and moves no state
_SINE_LIKE = (1, 3, 4, 6)  # the irreps of D2h whose orbitals PySCF counts with a negative m


def within_irrep(
    settings: Settings,
    symmetry: Symmetry,
    hamiltonian: MolecularHamiltonian,
    space: ActiveSpace,
    starts: Sequence[ArrayLike],
) -> Settings:
    """Collective. The settings for states of `wfnsym`, as far as D2h tells it.

    Without it they have the symmetry of the start, or else of filling the orbitals in order.
    """
    orbsym, wfnsym = symmetry.orbsym % 10, symmetry.wfnsym
    if (largest := hamiltonian._forbidden(orbsym)) > _FORBIDDEN:
        raise ValueError(
            f"orbsym={symmetry.orbsym.tolist()} does not fit the integrals: it forbids one of "
            f"{largest:.2g} hartree. If the orbitals have changed, set fcisolver.orbsym = None"
        )
    alpha, beta = (string_irreps(spin.occupations(), orbsym) for spin in space.strings)
    if wfnsym is None and starts:
        a, b = np.unravel_index(np.abs(space.matrix(starts[0])).argmax(), space.shape)
        wfnsym = space.runtime.team.broadcast(int(alpha[a] ^ beta[b]))
    elif wfnsym is None:
        wfnsym = int(np.bitwise_xor.reduce(_singly_filled(orbsym, space)))
    if not np.isin(beta ^ wfnsym % 10, alpha).any():
        raise ValueError(f"no determinant has wfnsym={wfnsym}")
    return replace(settings, irrep=wfnsym % 10, orbsym=orbsym, orbsym_checked=True)


def wanted_momenta(
    symmetry: Symmetry,
    irrep: int,
    hamiltonian: MolecularHamiltonian,
    space: ActiveSpace,
    starts: Sequence[ArrayLike],
) -> list[Momentum]:
    """Collective. What sets `wfnsym` apart from the other states of its `irrep` in D2h."""
    orbsym, wfnsym, kind = symmetry
    if kind == "abelian":
        return []
    atom, of_orbitals = kind == "atom", axial_momenta(orbsym)
    m = None if wfnsym is None else int(axial_momenta(np.array(wfnsym)))
    total = wfnsym // 100 if atom and wfnsym is not None else 0
    signed = np.where(np.isin(orbsym % 10, _SINE_LIKE), -of_orbitals, of_orbitals)
    most = sum(np.sort(signed)[::-1][: spin.nelec].sum() for spin in space.strings)
    if max(m or 0, total) > most:
        raise ValueError(f"no determinant has wfnsym={wfnsym}: L_z reaches only {most}")
    if not (of_orbitals.any() or (atom and orbsym.any())):
        return []
    axes = ALL_AXES if atom else Z_AXIS
    generators = space.runtime.team.decided(
        lambda: components(hamiltonian.eri_full(), orbsym, axes, atom=atom)
    )
    if m is None and starts:
        square = _mean_square(generators[0], space, starts[0])
        m = min(range(irrep >> 1 & 1, most + 2, 2), key=lambda n: abs(n * n - square))
    elif m is None:
        m = abs(int(_singly_filled(signed, space).sum()))
    below = (m - 2) ** 2 if m > 1 else -math.inf
    momenta = [Momentum("L_z^2", generators[:1], m * m, below, (m + 2) ** 2)]
    if atom:
        step = 1 if m else 2  # with M = 0 the irrep of D2h tells even L from odd
        below = (total - step) * (total - step + 1) if total >= step else -math.inf
        above = (total + step) * (total + step + 1)
        momenta.append(Momentum("L^2", generators, total * (total + 1), below, above))
    return momenta


def even_spins(
    settings: Settings, hamiltonian: MolecularHamiltonian, space: ActiveSpace
) -> tuple[Settings, int]:
    """The settings for states with C = C^T, which are those of even S, and how many there are."""
    alpha, beta = space.strings
    if not (hamiltonian.restricted and np.array_equal(alpha.words, beta.words)):
        raise ValueError(
            "singlet=True needs as many alpha as beta electrons, with equal strings and integrals"
        )
    if settings.spin_sq is not None and math.isqrt(round(settings.spin_sq)) % 2:
        raise ValueError(f"singlet=True rules out the odd spin of fix_spin_(ss={settings.spin_sq})")
    orbsym = None if settings.orbsym is None else np.asarray(settings.orbsym)
    subspace = Subspace(space.strings, orbsym, space.runtime.workers)
    states = subspace.count(cast(int, settings.irrep or 0), sign=1)
    if settings.spin_sq is None:
        settings = replace(settings, spin_sq=0.0, spin_shift=_NO_SHIFT)
    return replace(settings, nroots=min(settings.nroots, states)), states


def _mean_square(component: np.ndarray, space: ActiveSpace, ci: ArrayLike) -> float:
    """<L_k^2> of a vector of any norm and symmetry."""
    ones, twos = space.rdms(ci, 2)
    one_body = np.sum(component @ component * (ones[0] + ones[1]))
    two_body = np.einsum("pq,pqrs,rs", component, summed_over_spins(twos), component)
    matrix = space.matrix(ci)
    norm = np.einsum("ab,ab", matrix, matrix) or 1.0
    return float(space.runtime.team.agreed(-(one_body + two_body) / norm))


def _singly_filled(labels: Labels, space: ActiveSpace) -> Labels:
    """Those of the open shells, if the orbitals are filled in order."""
    fewer, more = sorted(spin.nelec for spin in space.strings)
    return labels[fewer:more]
