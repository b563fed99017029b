"""Under mpirun, with DEVICE BACKEND: what lies between states, and optimised orbitals."""

import sys

import numpy as np
from checks import flatten
from listed import sample
from mpi4py import MPI
from reference import solved, symmetric

from fulqrum_gpu import optimize_orbitals, solve

comm, (device, backend) = MPI.COMM_WORLD, sys.argv[1:]
options = {"device": device, "comm_backend": backend}


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-11)


for nelec in ((3, 3), (3, 2)):
    problem = symmetric(6, 6, nelec)[0]
    case = sample(problem, 200)
    with (
        solved(problem, comm, nroots=3, **options) as product,
        case.solve(comm, "listed", nroots=3, **options) as listed,
    ):
        whole = [product.amplitudes(root).T.ravel() for root in range(3)]
        padded = [case.padded(listed.amplitudes(root)) for root in range(3)]
        close(product.overlap(listed), np.inner(whole, padded))
        for result, states in ((product, whole), (listed, padded)):
            for bra, ket in ((0, 1), (2, 0), (1, 2)):
                right = problem.transition_rdms(states[bra], states[ket])
                close(flatten(result.transition_rdms(bra, ket, rank=2)), flatten(right))

problem = symmetric(2, 4, (2, 2), (4, 3), irreps=1)[0]
hamiltonian, strings = problem.hamiltonian(), (problem.alpha, problem.beta)
with optimize_orbitals(hamiltonian, *strings, comm=comm, **options) as run:
    assert run.converged and run.energies[-1] < run.energies[0]
    assert len(set(comm.allgather(run.rotation.tobytes()))) == 1
with solve(hamiltonian.rotated(run.rotation), *strings, comm=comm, **options) as result:
    close(result.energies, run.energies[-1:])
if comm.rank == 0:
    print("all agree")
