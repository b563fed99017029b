"""Kinds of fault reported against other solvers, on models, against dense diagonalisation."""

import functools

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, h1_lines, line
from reference import Problem, molecule_like, on_ranks, random_strings

from fulqrum_gpu import MolecularHamiltonian, read_fcidump, solve
from fulqrum_gpu.methods import pspace

S = [7, 11, 13, 21, 38]


def shells(h1, atoms, repulsion, exchange):
    """Orbitals of one atom repel each other, and obey Hund's rule."""
    one, same = np.eye(len(h1)), np.equal.outer(atoms, atoms)
    hund = exchange * same * (1 - one)
    eri = np.einsum("pr,pq,rs->pqrs", repulsion * same - 2 * hund, one, one)
    eri += np.einsum("pq,pr,qs->pqrs", hund, one, one) + np.einsum("pq,ps,qr->pqrs", hund, one, one)
    return np.asarray(h1, float), eri


def generic(norb):
    problem = molecule_like(1, norb, (1, 1))
    return problem.h1[0], problem.eri[0]


def oxygen():
    """Two electrons in a degenerate pair of orbitals, between closed and empty ones."""
    h1, eri = shells(np.diag([-3, -2.5, 0, 0, 2.5, 3]), [0, 1, 2, 2, 3, 4], 0.6, 0.03)
    return h1, eri + 0.1 * molecule_like(2, irreps=2).eri[0]


MODELS = {
    "four": generic(4),
    "six": generic(6),
    "oxygen": oxygen(),
    # The closed shell has the lowest diagonal entry, and the triplet lies below it.
    "trap": shells(np.diag([0, 0.45]), [0, 0], 1.0, 0.2),
    # An atom whose s electron is excited to any of three p orbitals.
    "atom": shells(np.diag([-4, -3, -2, 0, 0, 0]), [0, 1, 2, 2, 2, 2], 0.5, 0.05),
    # Two quartet atoms far apart, whose spins couple to S = 0, 1, 2 and 3 within 2 millihartree.
    "stretched": shells(-0.01 * np.roll(np.eye(6), 3, 0), [0, 0, 0, 1, 1, 1], 0.6, 0.05),
}


@functools.cache
def reference(model, alpha, beta):
    """The problem, its values, and their S^2."""
    h1, eri = MODELS[model]
    problem = Problem((h1, h1), (eri,) * 3, -7.0, list(alpha), list(beta))
    values, vectors = np.linalg.eigh(problem.dense())
    return problem, values, np.einsum("ik,ij,jk->k", vectors, problem.spin_square(), vectors)


def full(model, nelec):
    norb = len(MODELS[model][0])
    return reference(model, *(tuple(random_strings(None, norb, n)) for n in nelec))


@pytest.fixture
def run(tmp_path, solver, device, monkeypatch):
    """Solve from a file, iteratively where the space allows. Gives every rank's result."""
    monkeypatch.setattr(pspace, "SIZE", 60)

    def run(model, nelec, *strings, ranks=2, read=lambda result: result, **options):
        h1, eri = MODELS[model]
        keys = f"NORB={len(h1)},NELEC={sum(nelec)},MS2={nelec[0] - nelec[1]}"
        (tmp_path / "f").write_text(fcidump(keys, [*eri_lines(eri), *h1_lines(h1), line(-7.0)]))
        hamiltonian = read_fcidump(tmp_path / "f")

        def one(comm):
            with solve(
                hamiltonian, *strings, comm=comm, solver=solver, device=device, **options
            ) as r:
                assert r.converged
                return read(r)

        return on_ranks(ranks, one)[-1]

    return run


def close(found, expected, tolerance=1e-8):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_alpha_and_beta_are_not_swapped(run):
    problem, values, _ = reference("four", (3, 5, 9), (1, 2))
    amplitudes = run("four", (2, 1), [3, 5, 9], [1, 2], read=lambda result: result.amplitudes())
    assert amplitudes.shape == (3, 2)
    close(problem.dense() @ amplitudes.T.ravel(), values[0] * amplitudes.T.ravel())


def test_strings_as_text_unsorted_or_repeated(run):
    expected = reference("six", tuple(S), tuple(S))[1][0]
    close(run("six", (3, 3), [f"{string:06b}" for string in S]).energies, expected)
    with pytest.warns(UserWarning, match="repeat"):
        close(run("six", (3, 3), [21, 7, 38, 13, 11, 7], ranks=1).energies, expected)
    mirrored = tuple(sorted(int(f"{string:06b}"[::-1], 2) for string in S))
    assert abs(reference("six", mirrored, mirrored)[1][0] - expected) > 0.1


def test_word_boundaries(device):
    orbitals, pairs = np.array([0, 31, 32, 53, 63, 64]), np.tril_indices(6)
    places = orbitals[pairs[0]] * (orbitals[pairs[0]] + 1) // 2 + orbitals[pairs[1]]
    h1, eri = np.zeros((65, 65)), np.zeros((65 * 33,) * 2)
    h1[np.ix_(orbitals, orbitals)] = MODELS["six"][0]
    eri[np.ix_(places, places)] = MODELS["six"][1][pairs][:, pairs[0], pairs[1]]
    wide = MolecularHamiltonian(h1, eri, -7.0)
    strings = [sum(1 << int(p) for i, p in enumerate(orbitals) if s >> i & 1) for s in S]
    for result in on_ranks(2, lambda comm: solve(wide, strings, comm=comm, device=device)):
        close(result.energies, reference("six", tuple(S), tuple(S))[1][0])
        assert list(result.alpha_strings) == strings


@pytest.mark.parametrize(("model", "nelec"), [("oxygen", (3, 3)), ("trap", (1, 1))])
def test_a_triplet_below_the_singlet(run, model, nelec):
    problem, values, spins = full(model, nelec)
    assert spins[0] == pytest.approx(2)
    assert model != "trap" or problem.dense().diagonal().argmin() == 0
    close(run(model, nelec).energies, values[0])
    close(run(model, nelec, spin_sq=0, spin_shift=1.0).energies, values[spins < 1e-6][0])


def test_as_many_roots_as_determinants(run):
    close(run("trap", (1, 1), nroots=4).energies, full("trap", (1, 1))[1])


@pytest.mark.parametrize("orbsym", [None, [0] * 6])
def test_no_degenerate_root_is_skipped(run, orbsym):
    values = full("atom", (3, 3))[1]
    assert np.ptp(values[1:4]) < 1e-12 < values[4] - values[3]
    close(run("atom", (3, 3), nroots=4, orbsym=orbsym).energies, values[:4])


def test_close_spin_states(run):
    values = full("stretched", (3, 3))[1]
    result = run("stretched", (3, 3), nroots=4, tol=1e-7)
    assert values[3] - values[0] < 2e-3
    close(result.energies, values[:4])
    close(result.spin_square, [0, 2, 6, 12], 1e-5)


def test_a_spin_out_of_reach_warns_and_leaves_no_penalty_in_the_energy(run):
    problem = reference("six", (7, 11), (13, 21))[0]
    state = np.linalg.eigh(problem.dense() + 0.1 * problem.spin_square())[1][:, 0]
    with pytest.warns(RuntimeWarning, match="spin target .* missed"):
        result = run("six", (3, 3), [7, 11], [13, 21], spin_sq=0, ranks=1)
    close(result.energies, state @ problem.dense() @ state)
    close(result.spin_square, state @ problem.spin_square() @ state)


@pytest.mark.parametrize("nelec", [(1, 0), (2, 0), (4, 1), (4, 4)])
def test_an_empty_or_full_spin(run, nelec):
    close(run("four", nelec).energies, full("four", nelec)[1][0])


def test_one_determinant(run):
    close(run("six", (3, 3), [7], ranks=3).energies, reference("six", (7,), (7,))[1])


@pytest.mark.parametrize("ranks", [1, 3, 4, 7])
def test_density_matrices_on_uneven_splits(run, ranks):
    state, rdms = run(
        "six", (3, 3), S, ranks=ranks, read=lambda r: (r.amplitudes(), r.rdms(rank=2))
    )
    expected = reference("six", tuple(S), tuple(S))[0].rdms(state.T.ravel())
    for ours, theirs in zip(rdms, expected, strict=True):
        close(ours, theirs, 1e-13)
