"""Alone or under mpirun, with DEVICE: what a forked child gets from its parent's open objects."""

import os
import signal
import sys

import numpy as np
from mpi4py import MPI
from reference import molecule_like, solved

from fulqrum_gpu import GPUHamiltonian, LocalComm

comm, device = MPI.COMM_WORLD, sys.argv[1]
problem = molecule_like(0, 5, (2, 2))
strings = {"alpha_strs": problem.alpha, "beta_strs": problem.beta}
result = solved(problem, comm, device=device, build_threads=2)
one, two = (
    GPUHamiltonian(problem.hamiltonian(), [0] * n, device=device, **strings) for n in (1, 2)
)
state = result.amplitudes().T.ravel()
alone = device == "cpu" and comm.size == 1


def expect(works, call, expected):
    try:
        np.testing.assert_allclose(call(), expected, rtol=0, atol=1e-10)
    except ValueError as error:
        assert not works and "forked" in str(error), error
    else:
        assert works


def energies(ranks, **options):
    return solved(problem, ranks, device="cpu", **options).energies


if not (child := os.fork()):
    signal.alarm(100)
    expect(alone, lambda: result.rdms(rank=2)[1], problem.rdms(state)[1])
    expect(alone, lambda: energies(LocalComm(), guess=result), result.energies)
    expect(comm.size == 1, lambda: energies(comm), result.energies)
    expect(device == "cpu", lambda: one @ state, result.energies[0] * state)
    expect(False, lambda: two @ state, None)
    for opened in (result, one, two):
        opened.close()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
np.testing.assert_allclose(result.rdms(), problem.rdms(state)[0], rtol=0, atol=1e-10)
print("the child answered")
