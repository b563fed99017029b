"""Under mpirun, with DEVICE BACKEND FAULT: rank 1 fails in the way that FAULT names."""

import os
import signal
import sys

import numpy as np
from mpi4py import MPI
from reference import molecule_like, solved

from fulqrum_gpu import GpuConfig, MolecularHamiltonian, TileGPUResidentHamiltonian
from fulqrum_gpu import distributed_primme_eigsh as eigsh
from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.methods import pspace
from fulqrum_gpu.operators import density_terms
from fulqrum_gpu.operators.terms import HamiltonianTerms

comm, (device, backend, fault) = MPI.COMM_WORLD, sys.argv[1:]
odd = comm.rank == 1
problem = molecule_like(0)
pspace.SIZE = 40


def operator(hamiltonian=None, alpha=problem.alpha, **options):
    hamiltonian = hamiltonian or problem.hamiltonian()
    return TileGPUResidentHamiltonian(
        hamiltonian, alpha, problem.beta, device=device, comm_backend=backend, **options
    )


def explode(*_, **__):
    raise KeyError("planted")


def expect(cause, call, broken=None):
    """Every rank must raise with the cause, while rank 1's attribute `broken` explodes."""
    original = broken and getattr(*broken)
    if odd and broken:
        setattr(*broken, explode)
    try:
        call()
    except Exception as error:
        assert cause in str(error), repr(error)
    else:
        raise AssertionError(f"no error for {cause}")
    finally:
        if broken:
            setattr(*broken, original)


op = operator()
x = np.ones(op.n_local)
if fault == "shared":
    shifted = MolecularHamiltonian(problem.h1, problem.eri, float(odd))
    expect("different integrals", lambda: operator(shifted))
    expect("different alpha strings", lambda: operator(alpha=problem.alpha[odd:]))
    expect("exchange", lambda: operator(config=GpuConfig(exchange="ring" if odd else "panel")))
    expect("electron", lambda: operator(alpha=problem.alpha + [1] * odd))
    expect("planted", operator, (HamiltonianTerms, "recipes"))
    expect("expected a vector", lambda: op.matvec_local(x[odd:]))
    expect("planted", lambda: op.matvec_local(x), (HamiltonianTerms, "mixed"))
    expect("planted", lambda: op.compute_rdms(x, rank=2), (density_terms, "label_groups"))
    expect("planted", lambda: op.compute_rdms(x), (type(op._operator.terms.kernels), "overlaps"))
    expect("different values of nroots", lambda: solved(problem, comm, nroots=1 + odd))
    solvers = ["davidson"] + ["primme"] * (primme_status(gpu=False) is None)
    for solver in solvers:
        options = {"solver": solver, "device": device, "comm_backend": backend}
        expect(
            "planted", lambda o=options: solved(problem, comm, **o), (pspace.PSpace, "precondition")
        )
    if "primme" in solvers:
        expect("planted", lambda: eigsh(op, 1, monitor=explode if odd else lambda *_: None))
    np.testing.assert_allclose(op.gather(op.matvec_local(x)), problem.dense().sum(axis=1))
    if comm.rank == 0:
        print("all raised, and the operator still works")
    sys.exit()
if odd and fault == "script":
    explode()
if odd and fault == "transport":
    type(op._runtime.transport).trade = explode
if odd and fault == "killed":
    HamiltonianTerms.mixed = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
op.matvec_local(x)
print("survived")
