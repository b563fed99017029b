"""Under mpirun, with DEVICE BACKEND WHERE: rank 1 stops, and the others must end the job."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
from mpi4py import MPI
from reference import molecule_like

from fulqrum_gpu import GpuConfig, TileGPUResidentHamiltonian
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.parallel import runtime, waiting

comm, (device, backend, where) = MPI.COMM_WORLD, sys.argv[1:]
problem = molecule_like(0)


def operator(timeout=None):
    config = GpuConfig(backend=backend, timeout=timeout)
    strings = problem.alpha, problem.beta
    return TileGPUResidentHamiltonian(problem.hamiltonian(), *strings, device=device, config=config)


def stop(*_):
    if comm.rank == 1:
        # MPICH's gforker cannot end a stopped process.
        killer = f"while kill -0 {others}; do sleep 0.1; done; kill -9 {os.getpid()}"
        subprocess.Popen(["sh", "-c", killer], stderr=subprocess.DEVNULL, start_new_session=True)
        os.kill(os.getpid(), signal.SIGSTOP)


others = comm.bcast(os.getpid())
op = operator()
x = np.ones(op.n_local)
op.matvec_local(x)  # compiles, which may take one rank longer than the timeout
waiting._ROLL_SECONDS = 1.0
if where == "busy":
    waiting.DEFAULT_TIMEOUT = 1.0
    time.sleep(2 * comm.rank)
    op.matvec_local(x)
    print("came back", flush=True)
    runtime.place = lambda *args, place=runtime.place: stop() or place(*args)
    operator()
elif where == "start":
    if comm.rank == 1:  # a roll call must not reach the program's own communicator
        print("survived with", comm.recv(), flush=True)
    operator(timeout=1)
else:
    op = operator(timeout=60)
    op.matvec_local(x)
    op._runtime.team.patience._timeout = 1.0
if where == "collective":
    stop()
else:
    HamiltonianTerms.mixed = HamiltonianTerms.same_spin = stop
op.matvec_local(x)
print("survived")
