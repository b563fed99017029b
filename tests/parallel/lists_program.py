"""Under mpirun, with DEVICE BACKEND: lists by both engines, against the reference."""

import sys
import warnings

from listed import cases, check_operator, check_roots, second_order
from mpi4py import MPI
from second_order import assert_exact

from fulqrum_gpu import pt2
from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.methods import pspace
from fulqrum_gpu.parallel import transports

comm, (device, backend) = MPI.COMM_WORLD, sys.argv[1:]
options = {"device": device, "comm_backend": backend}
transports.PIECE, pspace.SIZE = 200, 40  # several pieces a message, and a real iteration
solvers = ["davidson"] + ["primme"] * (primme_status(gpu=False) is None)
warnings.filterwarnings("ignore", "PT2 of root")

for turn, engine in enumerate(("listed", "masked")):
    solver = solvers[(turn + comm.size) % len(solvers)]
    for name in ("unrestricted", "one determinant", "unlinked", "whole product"):
        record = check_operator(cases()[name], comm, engine=engine, **options)
        assert (record["backend"], record["engine"]) == (backend, engine)
        check_roots(cases()[name], comm, nroots=1, engine=engine, solver=solver, **options)
case = cases()["fourfold"]
with case.solve(comm, tol=1e-2, **options) as result:
    assert_exact(pt2(case.hamiltonian(), result, error=0), second_order(case, result.amplitudes()))
if comm.rank == 0:
    print("all agree")
