"""From SQD samples to an energy with an error bar, on the N2 of sqd_n2.py. Needs qiskit-addon-sqd.

python examples/sqd_to_full_ci.py
"""

import numpy as np
from qiskit_addon_sqd.fermion import diagonalize_fermionic_hamiltonian
from sqd_n2 import NELEC, NORB, integrals, samples

from fulqrum_gpu import MolecularHamiltonian, extend_strings, pt2, selected_ci, solve
from fulqrum_gpu.interop.sqd import solve_sci_batch

h1, eri, constant = integrals()
hamiltonian = MolecularHamiltonian(h1, eri, constant, nelec=NELEC)
sampled = diagonalize_fermionic_hamiltonian(
    h1,
    eri,
    samples(4000, np.random.default_rng(1)),
    samples_per_batch=1000,
    norb=NORB,
    nelec=NELEC,
    max_iterations=2,
    max_dim=100,
    symmetrize_spin=True,
    sci_solver=solve_sci_batch,
    seed=2,
).sci_state

# How far is the addon's state from exact?
sums = pt2(hamiltonian, sampled)
print(f"SQD: {sums.energy:.6f}")
print(f"SQD + PT2: {sums.energy + sums.correction:.6f}")
print(f"variance: {sums.variance:.4f}")

# Extended SQD: add the singles of its five heaviest strings.
weights = np.square(sampled.amplitudes).sum(axis=1)
heaviest = sampled.ci_strs_a[np.argsort(-weights)[:5]]
extended = np.union1d(sampled.ci_strs_a, extend_strings(heaviest, NORB))
with solve(hamiltonian, extended) as result:
    print(f"extended SQD: {result.energies[0]:.6f}")

# Let PT2 choose the strings from there on, and extrapolate it to zero.
with selected_ci(hamiltonian, sampled.ci_strs_a, accuracy=1e-3) as run:
    for step in run.steps:
        sums = step.pt2[0]
        print(f"{step.n_alpha:6} strings   {sums.energy:.6f}   PT2 {sums.correction:.6f}")
    print(f"extrapolated: {run.energies[0]:.6f}")
    print(f"uncertainty: {run.uncertainties[0]:.1e}")
