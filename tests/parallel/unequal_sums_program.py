"""Under mpirun: sums have the same bits on all ranks, and degenerate roots converge."""

import math
from contextlib import closing

import numpy as np
from mpi4py import MPI
from reference import hubbard_ring, solved

from fulqrum_gpu.methods import pspace
from fulqrum_gpu.parallel.team import Team

comm = MPI.COMM_WORLD
parts = np.random.default_rng(0).normal(size=(comm.size, 200))
with closing(Team(comm)) as team:
    total = team.sum(parts[comm.rank])
assert len(set(comm.allgather(total.tobytes()))) == 1
np.testing.assert_allclose(total, list(map(math.fsum, parts.T)), rtol=0, atol=1e-14)

pspace.SIZE, ring = 12, hubbard_ring(5, (2, 1), 4.0)
options = {"orbsym": [0] * 5, "nroots": 2, "tol": 1e-6, "solver": "davidson", "device": "cpu"}
with solved(ring, comm, **options) as result:
    assert result.converged and len(set(comm.allgather(result.energies.tobytes()))) == 1
    lowest = np.linalg.eigvalsh(ring.dense())[:2]
    assert np.ptp(lowest) < 1e-12
    np.testing.assert_allclose(result.energies, lowest, rtol=0, atol=1e-10)
if comm.rank == 0:
    print("all agree")
