"""Under mpirun, with DEVICE BACKEND SOLVES: no result is closed, and each rank collects at will."""

import gc
import os
import random
import sys
import threading
from pathlib import Path

import numpy as np
from mpi4py import MPI
from reference import molecule_like, solved

from fulqrum_gpu.methods import pspace
from fulqrum_gpu.parallel import copies
from fulqrum_gpu.parallel.runtime import Runtime

comm, (device, backend, solves) = MPI.COMM_WORLD, sys.argv[1:]
problem = molecule_like(0)
lowest = np.linalg.eigvalsh(problem.dense())[0]
pspace.SIZE = 200
moments = random.Random(comm.rank)
gc.disable()


def loop(count):
    for _ in range(count):
        result = solved(problem, comm, tol=1e-1, device=device, comm_backend=backend)
        assert abs(result.energies[0] - lowest) < 1e-2
        if moments.random() < 0.5:
            result.itself = result  # only the collector frees this one
        if moments.random() < 0.3:
            gc.collect()


def census():
    gc.collect()
    solved(problem, comm, tol=1e-1, device=device, comm_backend=backend).close()
    gc.collect()
    found = {
        "communicators": len(copies._copies),
        "threads": threading.active_count(),
        "files": len(os.listdir("/proc/self/fd")),
        "runtimes": sum(isinstance(item, Runtime) for item in gc.get_objects()),
        "resident": int(Path("/proc/self/statm").read_text().split()[1])
        * os.sysconf("SC_PAGESIZE"),
    }
    if device == "gpu":
        import cupy

        found["pool"] = cupy.get_default_memory_pool().used_bytes()
        comm.Barrier()
        free, total = cupy.cuda.runtime.memGetInfo()
        found["card"] = total - free
        comm.Barrier()
    return found


loop(int(solves) // 10)
before = census()
loop(int(solves))
after = census()
# Allocators keep the room for as many results as ever lived at once.
slack = {"resident": 2e7, "card": 2e7, "threads": 4}
assert all(after[name] <= before[name] + slack.get(name, 0) for name in before), (before, after)
if comm.rank == 0:
    print("nothing grew", before, after)
