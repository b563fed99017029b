"""Write the bundled example with PySCF: water in 6-31G, all 10 electrons in 13 orbitals.

The strings are the 300 with the most weight in the full-CI ground state. energy.txt holds the
lowest energy on their product, from PySCF's selected-CI solver.
"""

from pathlib import Path

import numpy as np
from pyscf import ao2mo, fci, gto, scf, tools

HERE = Path(__file__).resolve().parent
STRINGS = 300

molecule = gto.M(
    atom="O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 -0.7572 -0.4692", basis="6-31g", symmetry=True
)
field = scf.RHF(molecule).run(conv_tol=1e-12)
orbitals, norb, nelec = field.mo_coeff, molecule.nao, molecule.nelec
h1 = orbitals.T @ field.get_hcore() @ orbitals
eri = ao2mo.restore(8, ao2mo.kernel(molecule, orbitals), norb)
constant = molecule.energy_nuc()
tools.fcidump.from_integrals(HERE / "fcidump.txt", h1, eri, norb, nelec, constant, tol=1e-12)

_, state = fci.direct_spin1.kernel(h1, eri, norb, nelec)
heaviest = np.argsort(-np.square(state).sum(axis=1), kind="stable")[:STRINGS]
strings = np.sort(fci.cistring.make_strings(range(norb), nelec[0])[heaviest])
(HERE / "alpha.txt").write_text("".join(f"{string:0{norb}b}\n" for string in strings))

energy, _ = fci.selected_ci.kernel_fixed_space(
    fci.SCI(), h1, eri, norb, nelec, (strings, strings), ecore=constant, tol=1e-12
)
(HERE / "energy.txt").write_text(f"{energy:.10f}\n")
