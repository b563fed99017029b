"""Checks shared by tests in this process and under MPI."""

import numpy as np

from fulqrum_gpu import LocalComm, TileGPUResidentHamiltonian


def flatten(rdms):
    return np.concatenate([matrix.ravel() for group in rdms for matrix in group])


def check(problem, comm=None, **options):
    vector = np.random.default_rng(0).normal(size=problem.size)
    dense = problem.dense()
    with TileGPUResidentHamiltonian(
        problem.hamiltonian(), problem.alpha, problem.beta, comm=comm or LocalComm(), **options
    ) as op:
        np.testing.assert_allclose(op @ vector, dense @ vector, rtol=0, atol=1e-11)
        np.testing.assert_allclose(op.gather(op.diag_local), dense.diagonal(), rtol=0, atol=1e-11)
        vector /= 0.7 * np.linalg.norm(vector)
        rdms = op.compute_rdms(op.scatter(vector), rank=2)
        expected = problem.rdms(vector)
        np.testing.assert_allclose(flatten(rdms), flatten(expected), rtol=0, atol=1e-12)
        np.testing.assert_allclose(op.compute_rdms(op.scatter(vector)), expected[0], atol=1e-12)
        return op.run_record
