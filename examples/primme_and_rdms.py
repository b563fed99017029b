"""The distributed operator, PRIMME and the density matrices, on the bundled water.

mpirun -n 2 python examples/primme_and_rdms.py
"""

from pathlib import Path

import numpy as np

from fulqrum_gpu import (
    TileGPUResidentHamiltonian,
    distributed_primme_eigsh,
    read_fcidump,
    read_strings,
)

water = Path(__file__).resolve().parent / "water"
hamiltonian = read_fcidump(water / "fcidump.txt")
strings = read_strings(water / "alpha.txt")

# Every rank runs these lines, and holds one block of each vector.
with TileGPUResidentHamiltonian(hamiltonian, strings, strings) as op:
    energies, vectors = distributed_primme_eigsh(op, 1, tol=1e-6, precond_diag_local=op.diag_local)
    rdm1, rdm2 = op.compute_rdms(vectors[:, 0], rank=2, spin_summed=True)

if op.comm.rank == 0:
    one, two = np.vdot(hamiltonian.h1_spin[0], rdm1), np.vdot(hamiltonian.eri_full(), rdm2) / 2
    print(f"ranks: {op.comm.size}")
    print(f"energy: {energies[0]:.10f}")
    print(f"energy from the RDMs: {hamiltonian.constant + one + two:.10f}")
    print("natural occupations:", *np.linalg.eigvalsh(rdm1)[::-1].round(4))
