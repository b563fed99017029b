"""Checks shared by tests in this process and under MPI."""

import numpy as np
from reference import determinant_irreps, solved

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


def check_labelled_roots(problem, comm, **options):
    """Energies, labels and density matrices against the dense matrix; give the first two."""
    dense = problem.dense()
    with solved(problem, comm, tol=1e-9, **options) as result:
        assert result.converged
        if options.get("precision") == "mixed":
            assert result.run_record["precision"] == "mixed" and result.run_record["cheap_products"]
        irreps, asked = determinant_irreps(problem, result.orbsym), options.get("irrep")
        inside = irreps == (irreps if asked is None else asked)
        lowest = np.linalg.eigvalsh(dense[np.ix_(inside, inside)])[: len(result.energies)]
        np.testing.assert_allclose(result.energies, lowest, rtol=0, atol=1e-10)
        states = np.array([result.amplitudes(root).T.ravel() for root in range(len(lowest))])
        np.testing.assert_allclose(states @ states.T, np.eye(len(lowest)), rtol=0, atol=1e-8)
        for root, state in enumerate(states):
            assert not state[irreps != result.irreps[root]].any()
            np.testing.assert_allclose(dense @ state, lowest[root] * state, rtol=0, atol=1e-8)
            found, expected = result.rdms(root, rank=2), problem.rdms(state)
            np.testing.assert_allclose(flatten(found), flatten(expected), rtol=0, atol=1e-12)
        sizes = np.sort(abs(state))[::-1]
        leading = result.leading_determinants(5, root)
        np.testing.assert_allclose(abs(leading.amplitudes), sizes[:5], rtol=0, atol=1e-15)
        for alpha, beta, amplitude in zip(*leading, strict=True):
            place = problem.beta.index(beta), problem.alpha.index(alpha)
            assert amplitude == state.reshape(problem.shape)[place]
        held = abs(state).reshape(problem.shape) >= sizes[9]
        alpha, beta = result.carryover_strings(sizes[9], root)
        assert sorted(alpha) == np.array(problem.alpha)[held.any(axis=0)].tolist()
        assert sorted(beta) == np.array(problem.beta)[held.any(axis=1)].tolist()
        return result.energies, result.irreps
