"""Excitation energies and oscillator strengths of water, from transition density matrices.

    f = 2/3 (E_n - E_0) |<0| r |n>|^2, in atomic units

python examples/spectrum.py [--compare]
"""

import sys

import numpy as np
from pyscf import fci, gto, mcscf, scf

from fulqrum_gpu import MolecularHamiltonian, solve

ORBITALS, ELECTRONS, ROOTS, EV = 7, 8, 7, 27.211386

molecule = gto.M(atom="O 0 0 0.12; H 0 0.76 -0.47; H 0 -0.76 -0.47", basis="6-31g", symmetry=True)
molecule.verbose = 0
cas = mcscf.CASCI(scf.RHF(molecule).run(), ORBITALS, ELECTRONS)
(h1, constant), eri = cas.get_h1eff(), cas.get_h2eff()
active = cas.mo_coeff[:, cas.ncore : cas.ncore + ORBITALS]
position = active.T @ molecule.intor("int1e_r") @ active  # (3, orbitals, orbitals)


def strength(gap, density):
    """The core and the nuclei add nothing between orthogonal states."""
    dipole = np.einsum("xpq,qp->x", position, density)
    return 2 / 3 * gap * dipole @ dipole


hamiltonian = MolecularHamiltonian(h1, eri, constant, nelec=ELECTRONS)
with solve(hamiltonian, nroots=ROOTS, tol=1e-7) as result:
    gaps = result.energies - result.energies[0]
    densities = [result.transition_rdms(0, root, spin_summed=True) for root in range(ROOTS)]
strengths = np.array(list(map(strength, gaps, densities)))

print("root       eV    S^2        f")
for root in range(1, ROOTS):
    print(f"{root:4} {gaps[root] * EV:8.3f} {result.spin_square[root]:6.3f} {strengths[root]:8.5f}")
print(f"strongest line: {strengths.max():.5f}")

if "--compare" in sys.argv:
    theirs = fci.direct_spin1.FCI()
    energies, states = theirs.kernel(h1, eri, ORBITALS, ELECTRONS, nroots=ROOTS + 2, tol=1e-13)
    their_gaps = energies[:ROOTS] - energies[0]
    densities = [theirs.trans_rdm1(states[0], ket, ORBITALS, ELECTRONS) for ket in states]
    their_strengths = list(map(strength, their_gaps, densities))
    print(f"energy difference: {abs(gaps - their_gaps).max():.1e}")
    print(f"strength difference: {abs(strengths - their_strengths).max():.1e}")
