"""Under mpirun or alone, with DEVICE BACKEND CYCLES: solves must leave nothing behind."""

import gc
import os
import sys
import threading

from mpi4py import MPI
from reference import molecule_like, solved

from fulqrum_gpu.methods import pspace
from fulqrum_gpu.parallel.runtime import Runtime

comm, (device, backend, cycles) = MPI.COMM_WORLD, sys.argv[1:]
problem = molecule_like(0)
pspace.SIZE = 200


def census():
    gc.collect()
    probe = comm.Dup()  # MPI hands out the lowest free handle, so this rises with every leak
    found = {
        "communicator": probe.py2f(),
        "threads": threading.active_count(),
        "files": len(os.listdir("/proc/self/fd")),
        "runtimes": sum(isinstance(item, Runtime) for item in gc.get_objects()),
    }
    probe.Free()
    if device == "gpu":
        import cupy

        found["pool"] = cupy.get_default_memory_pool().used_bytes()
        comm.Barrier()
        found["card"] = -cupy.cuda.runtime.memGetInfo()[0]
        comm.Barrier()
    return found


def cycle(turn):
    solver = ("auto", "davidson")[turn % 2]
    with solved(
        problem, comm, tol=1e-2, solver=solver, device=device, comm_backend=backend
    ) as result:
        result.rdms(rank=2)


for turn in range(2):
    cycle(turn)
before = census()
for turn in range(int(cycles)):
    cycle(turn)
    gc.collect()  # the driver keeps the room for as many streams and events as ever lived at once
after = census()
assert all(after[name] <= before[name] for name in before), (before, after)
if comm.rank == 0:
    print("nothing leaked")
