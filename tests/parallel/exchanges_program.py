"""Under mpirun, with DEVICE BACKEND: every grid and exchange against the reference."""

import sys

import numpy as np
from checks import check, check_labelled_roots
from mpi4py import MPI
from reference import hubbard_ring, molecule_like, random_problem, solved, symmetric

from fulqrum_gpu import GpuConfig, TileGPUResidentHamiltonian, distributed_primme_eigsh
from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.methods import pspace
from fulqrum_gpu.parallel import transports
from fulqrum_gpu.parallel.grid import grid_shapes

comm, (device, backend) = MPI.COMM_WORLD, sys.argv[1:]
options = {"device": device, "comm_backend": backend, "intra_node_size": 3}
transports.PIECE, pspace.SIZE = 1200, 40  # several pieces a message, and a real iteration

wide = random_problem(0, 7, (3, 4), (29, 23), "unrestricted")
narrow = random_problem(1, 6, (2, 3), (3, 2), "fourfold")  # leaves blocks empty
molecule = molecule_like(0)
lowest = np.linalg.eigvalsh(molecule.dense())[:2]
closed, orbsym = symmetric(1, 7, (3, 3), (24, 24), alike=True)
labelled = [
    (closed, {"nroots": 3}),
    (closed, {"nroots": 2, "orbsym": orbsym, "irrep": 1}),
    (hubbard_ring(6, (3, 2), 3.0), {"nroots": 2}),  # degenerate, in two irreps
]
shapes = grid_shapes(comm.size)
has_primme = primme_status(gpu=False) is None
solvers = [{"precision": "mixed"}, {"solver": "davidson"}] + [{"solver": "primme"}] * has_primme
for turn, exchange in enumerate(("panel", "ring", "two_level")):
    config = GpuConfig(exchange=exchange)
    for grid in shapes:
        record = check(wide, comm, config=config, process_grid=grid, **options)
        assert record["backend"] == backend and record["exchange"] == exchange
    middle = {"process_grid": shapes[(len(shapes) - 1) // 2], **options}
    check(narrow, comm, config=GpuConfig(exchange=exchange, double_buffer=False), **middle)
    solver = solvers[(turn + comm.size // 3) % len(solvers)]
    problem, asked = labelled[(turn + comm.size) % 3]
    check_labelled_roots(problem, comm, config=config, **solver, **asked, **middle)

with solved(molecule, comm, spin_sq=0, **options) as result:  # blocks meet their mirror images
    singlet = result.amplitudes()
    np.testing.assert_allclose(singlet, singlet.T, rtol=0, atol=1e-10)
    state = singlet.ravel()
    np.testing.assert_allclose(molecule.dense() @ state, result.energies[0] * state, atol=1e-4)

if has_primme:
    strings = molecule.alpha, molecule.beta
    with TileGPUResidentHamiltonian(molecule.hamiltonian(), *strings, **options) as op:
        values, vectors = distributed_primme_eigsh(op, 1, 1e-7, precond_diag_local=op.diag_local)
        np.testing.assert_allclose(values, lowest[:1], rtol=0, atol=1e-10)
        state = op.gather(vectors[:, 0])
        np.testing.assert_allclose(molecule.dense() @ state, values[0] * state, atol=1e-6)
if comm.rank == 0:
    print("all agree")
