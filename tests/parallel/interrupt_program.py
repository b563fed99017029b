"""Under mpirun, with DEVICE BACKEND CASE: SIGINT reaches rank 1 at the moment that CASE names."""

import ctypes
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
from mpi4py import MPI
from reference import molecule_like

import fulqrum_gpu
from fulqrum_gpu.methods import pspace
from fulqrum_gpu.parallel import job
from fulqrum_gpu.parallel.team import Team

comm, (device, backend, case) = MPI.COMM_WORLD, sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)
problem = molecule_like(0)
hamiltonian = problem.hamiltonian()
pspace.SIZE = 40


def solve(**options):
    options |= {"device": device, "comm_backend": backend, "build_threads": 2}
    return fulqrum_gpu.solve(hamiltonian, problem.alpha, problem.beta, comm=comm, **options)


def polling(frame):
    """Such calls vary in number."""
    callers = frame.f_back, getattr(frame.f_back, "f_back", None)
    return any(caller and caller.f_code.co_name == "until" for caller in callers)


def interrupt_at(call):
    """Send SIGINT at the package's so-manyth call of a function; give the counter of those."""
    calls = itertools.count()

    def profile(frame, event, _):
        ours = event == "call" and "fulqrum_gpu" in frame.f_code.co_filename
        ours = ours and not polling(frame)
        if ours and next(calls) == call and comm.rank == 1:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    return calls


if case == "anywhere":
    calls = interrupt_at(-1)
    solve(tol=1e-2).close()
    total = min(comm.allgather(next(calls)))
    for share in np.linspace(0.01, 0.9, 12):
        interrupt_at(int(share * total))
        try:
            solve(tol=1e-2, solver=("auto", "davidson")[int(100 * share) % 2])
        except KeyboardInterrupt:
            continue
        raise AssertionError(f"the interrupt at {share} was lost")
    sys.setprofile(None)
    with solve() as result:
        for call in (50, 150):
            interrupt_at(call)
            try:
                result.rdms(rank=2)
            except KeyboardInterrupt:
                sys.setprofile(None)
        state = result.amplitudes().T.ravel()
        np.testing.assert_allclose(result.rdms(rank=2)[1], problem.rdms(state)[1], atol=1e-12)
    print("all raised together")
    sys.exit()

job._INTERRUPT_SECONDS = job._GRACE_SECONDS = 1
if case == "held in C":  # and so never gets to run a Python handler
    if comm.rank == 1:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        Team(comm)
    ctypes.CDLL(None).sleep(200)
try:
    with solve() as result:
        if comm.rank == 1:
            signal.raise_signal(signal.SIGINT)
            time.sleep(200)
        result.occupancies()
except KeyboardInterrupt:
    if case == "caught":
        sys.exit()
    raise
print("survived")
