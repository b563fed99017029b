"""solve() against dense diagonalisation."""

import functools
import warnings

import numpy as np
import pytest
from reference import (
    Problem,
    molecule_like,
    on_ranks,
    random_problem,
    random_strings,
    solved,
)

from fulqrum_gpu import LocalComm, MolecularHamiltonian, solve
from fulqrum_gpu.eigen import curvature
from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.methods import choice, pspace, start
from fulqrum_gpu.methods.penalty import PenalisedHamiltonian


@pytest.mark.usefixtures("small_pspace")
@pytest.mark.parametrize("ranks", [1, 3])
def test_states_and_what_is_read_from_them(device, solver, ranks):
    problem = molecule_like(0, 7, (4, 2), (22, 15))
    values, vectors = np.linalg.eigh(problem.dense())

    def check(comm):
        with solved(problem, comm, nroots=3, tol=1e-8, solver=solver, device=device) as result:
            assert result.converged and result.solver == solver
            np.testing.assert_allclose(result.energies, values[:3], rtol=0, atol=1e-11)
            state = result.amplitudes(1).T.ravel()
            assert result.amplitudes(1).shape == (22, 15)
            assert abs(state @ vectors[:, 1]) == pytest.approx(1)
            residual = np.linalg.norm(problem.dense() @ state - result.energies[1] * state)
            assert result.residual_norms[1] == pytest.approx(residual, abs=1e-12)
            assert result.spin_square[1] == pytest.approx(state @ problem.spin_square() @ state)
            ones, twos = problem.rdms(state)
            np.testing.assert_allclose(result.rdms(1, rank=2)[1], twos, atol=1e-12)
            np.testing.assert_allclose(result.occupancies(1), [g.diagonal() for g in ones])

            top = np.argsort(-abs(state))[:7]
            leading = result.leading_determinants(7, root=1)
            np.testing.assert_array_equal(leading.amplitudes, state[top])
            assert list(leading.alpha_strings) == [problem.alpha[i % 22] for i in top]
            assert list(leading.beta_strings) == [problem.beta[i // 22] for i in top]
            matrix = state.reshape(problem.shape)
            lists = result.carryover_strings(0.02, root=1)
            for found, strings, m in zip(
                lists, (problem.alpha, problem.beta), (matrix.T, matrix), strict=True
            ):
                order = np.argsort(-(m**2).sum(axis=1))
                assert list(found) == [strings[i] for i in order if abs(m[i]).max() >= 0.02]

    on_ranks(ranks, check)


@pytest.mark.usefixtures("small_pspace")
@pytest.mark.parametrize("seed", range(6))
def test_lowest_roots_despite_symmetry_and_exchange(solver, seed):
    problem = molecule_like(seed, exchange=0.08 * seed, irreps=4)
    with solved(problem, nroots=1 + seed % 3, solver=solver, device="cpu") as result:
        expected = np.linalg.eigvalsh(problem.dense())[: 1 + seed % 3]
        np.testing.assert_allclose(result.energies, expected, rtol=0, atol=1e-7)


@pytest.mark.usefixtures("small_pspace")
def test_degenerate_roots_are_all_found(solver, device):
    """Free fermions on a ring: the lowest level of (2, 2) electrons is fourfold."""
    hop = -np.roll(np.eye(6), 1, axis=0)
    ring = MolecularHamiltonian(hop + hop.T, np.zeros((6,) * 4), nelec=(2, 2))
    with solve(ring, nroots=5, solver=solver, device=device, comm=LocalComm()) as result:
        np.testing.assert_allclose(result.energies, [-6, -6, -6, -6, -5], atol=1e-8)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("nelec", [(0, 0), (1, 0), (2, 0), (4, 1), (4, 4), (2, 1)])
def test_as_many_roots_as_determinants(solver, device, ranks, nelec):
    problem = random_problem(1, 4, nelec)
    options = {"nroots": problem.size, "solver": solver, "device": device}
    for result in on_ranks(ranks, lambda comm: solved(problem, comm, **options)):
        assert result.converged and result.solver == "direct"
        np.testing.assert_allclose(result.energies, np.linalg.eigvalsh(problem.dense()), atol=1e-11)


@pytest.mark.usefixtures("small_pspace")
def test_many_roots_iteratively(solver, device):
    problem = molecule_like(2, nelec=(2, 2))
    with solved(problem, nroots=11, solver=solver, device=device) as result:
        np.testing.assert_allclose(
            result.energies, np.linalg.eigvalsh(problem.dense())[:11], atol=1e-7
        )


@pytest.mark.usefixtures("small_pspace")
def test_many_roots_of_a_small_space_are_solved_densely(device, monkeypatch):
    problem = molecule_like(2, nelec=(3, 2))
    expected = np.linalg.eigvalsh(problem.dense())[:60]
    for result in on_ranks(2, lambda comm: solved(problem, comm, nroots=60, device=device)):
        assert (result.solver, result.matvecs) == ("direct", 60)
        assert result.run_record["predicted_host_bytes"] > 8 * problem.size**2
        np.testing.assert_allclose(result.energies, expected, rtol=0, atol=1e-11)
    assert solved(problem, nroots=3, device=device).solver != "direct"
    monkeypatch.setattr(pspace, "SIZE", 150)
    assert solved(problem, nroots=10, device=device).solver == "direct"
    monkeypatch.setattr(pspace, "available_host_bytes", lambda: 10**6)
    assert solved(problem, nroots=10, device=device).solver != "direct"


@pytest.mark.usefixtures("small_pspace")
def test_the_start_is_the_same_on_any_grid():
    problem = molecule_like(3)
    problem.beta = problem.alpha  # ties on the diagonal

    def history(comm):
        with solved(problem, comm, solver="davidson", device="cpu") as result:
            return [entry["value"] for entry in result.run_record["iterations"]]

    for ranks in (2, 6):
        np.testing.assert_allclose(on_ranks(ranks, history)[0], history(LocalComm()), atol=1e-11)


@pytest.mark.parametrize("iterative", [False, True])
@pytest.mark.parametrize(("nelec", "spin_sq"), [((3, 3), 0), ((3, 3), 6), ((3, 2), 3.75)])
def test_spin_targets(solver, device, monkeypatch, iterative, nelec, spin_sq):
    monkeypatch.setattr(pspace, "SIZE", 60 if iterative else 500)
    problem = molecule_like(1, nelec=nelec, exchange=0.15)
    spins, basis = np.linalg.eigh(problem.spin_square())
    basis = basis[:, abs(spins - spin_sq) < 1e-8]
    options = {"spin_sq": spin_sq, "spin_shift": 1.0, "solver": solver, "device": device}
    with solved(problem, **options) as result:
        expected = np.linalg.eigvalsh(basis.T @ problem.dense() @ basis)[0]
        assert result.energies[0] == pytest.approx(expected, abs=1e-8)
        assert result.spin_square[0] == pytest.approx(spin_sq, abs=1e-7)


@pytest.mark.usefixtures("small_pspace")
@pytest.mark.parametrize(("spin_sq", "power"), [(0, 1), (2, 2)])
def test_the_energy_excludes_the_penalty(solver, spin_sq, power):
    problem = molecule_like(5, 7, (3, 3), (11, 12))
    excess = problem.spin_square() - spin_sq * np.eye(problem.size)
    state = np.linalg.eigh(problem.dense() + 0.1 * np.linalg.matrix_power(excess, power))[1][:, 0]
    with pytest.warns(RuntimeWarning, match="spin target .* missed"):
        result = solved(problem, spin_sq=spin_sq, solver=solver, tol=1e-9)
    assert result.energies[0] == pytest.approx(state @ problem.dense() @ state, abs=1e-8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        spread = on_ranks(
            4, lambda comm: solved(problem, comm, spin_sq=spin_sq, solver=solver, tol=1e-9)
        )
    assert spread[0].energies == pytest.approx(result.energies, abs=1e-8)


@pytest.mark.usefixtures("small_pspace")
@pytest.mark.parametrize("cap", [1, 3, 5])
def test_a_cap_warns_and_gives_the_best_so_far(solver, device, cap):
    problem = molecule_like(0)
    with pytest.warns(RuntimeWarning, match=f"not converged: the limit of {cap} products"):
        result = solved(problem, max_matvecs=cap, solver=solver, device=device)
    state = result.amplitudes().T.ravel()
    assert not result.converged and result.matvecs <= cap
    assert result.energies[0] == pytest.approx(state @ problem.dense() @ state)


@pytest.mark.usefixtures("small_pspace")
def test_an_impossible_tolerance_ends_as_a_stall(solver):
    problem = molecule_like(0)
    with pytest.warns(RuntimeWarning, match="stalled"):
        result = solved(problem, tol=1e-18, solver=solver, device="cpu")
    assert not result.converged
    assert result.energies[0] == pytest.approx(np.linalg.eigvalsh(problem.dense())[0], abs=1e-11)


@pytest.mark.usefixtures("small_pspace")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_non_finite_numbers_stop_every_rank(solver, monkeypatch):
    problem, apply = molecule_like(0), PenalisedHamiltonian.apply

    def spoiled(hamiltonian, x, y, share=1.0):
        apply(hamiltonian, x, y, share)
        if hamiltonian.tally.products >= 3 and hamiltonian.storage.runtime.team.rank == 1:
            y[0] = np.nan

    def check(comm):
        with pytest.raises(FloatingPointError, match="non-finite"):
            solved(problem, comm, solver=solver, device="cpu")

    monkeypatch.setattr(PenalisedHamiltonian, "apply", spoiled)
    on_ranks(2, check)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nroots": 0}, "nroots"),
        ({"nroots": 401}, "exceeds the dimension"),
        ({"tol": 0}, "tol"),
        ({"tol": float("nan")}, "tol"),
        ({"solver": "lanczos"}, "solver must be one of"),
        ({"max_matvecs": 0}, "max_matvecs"),
        ({"spin_sq": 0.75}, "allow 0, 2, 6, 12"),
        ({"spin_sq": 20}, "out of reach"),
        ({"spin_sq": 0, "spin_shift": -1}, "spin_shift"),
        ({"guess": 3}, "path of saved states"),
        ({"devise": "cpu"}, "unknown operator options: devise"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        solved(molecule_like(0), **options)


def test_unrestricted_integrals_have_no_spin():
    problem = random_problem(0, 4, (2, 2), kind="unrestricted")
    assert np.isnan(solved(problem).spin_square).all()
    with pytest.raises(ValueError, match="restricted integrals"):
        solved(problem, spin_sq=0)


@pytest.mark.usefixtures("small_pspace")
def test_auto_says_which_solver_and_why(monkeypatch):
    problem = molecule_like(0)
    if not primme_status(gpu=False):
        assert solved(problem, device="cpu").solver == "primme"
        monkeypatch.setattr(choice, "primme_vectors", lambda *_: 1e15)
        result = solved(problem, device="cpu")
        assert (
            result.solver == "davidson" and "does not fit" in result.run_record["reasons"]["solver"]
        )
    monkeypatch.setattr(choice, "primme_status", lambda gpu: "it is absent")
    assert solved(problem).run_record["reasons"]["solver"] == "not PRIMME, because it is absent"
    with pytest.raises(ValueError, match="PRIMME cannot run: it is absent"):
        solved(problem, solver="primme")


@pytest.mark.usefixtures("small_pspace")
def test_the_smallest_basis_converges(monkeypatch, device):
    problem = molecule_like(0)
    monkeypatch.setattr(choice, "largest_basis", lambda nroots: nroots + 2)
    for nroots in (1, 3):
        result = solved(problem, nroots=nroots, solver="davidson", device=device)
        assert result.run_record["basis"] == nroots + 2
        np.testing.assert_allclose(
            result.energies, np.linalg.eigvalsh(problem.dense())[:nroots], atol=1e-8
        )


@functools.cache
def hubbard_octahedron():
    """Strongly correlated in its own orbitals, with many close and degenerate low states."""
    hop = np.eye(6) + np.roll(np.eye(6), 3, axis=0) - 1
    levels, orbitals = np.linalg.eigh(hop + 1e-9 * np.diag(np.arange(6.0) ** 2))
    eri = 12 * np.einsum("ip,iq,ir,is->pqrs", *[orbitals] * 4)
    strings = random_strings(None, 6, 3)
    problem = Problem((np.diag(levels),) * 2, (eri,) * 3, 0.0, strings, strings)
    return problem, np.linalg.eigvalsh(problem.dense())


@pytest.mark.usefixtures("small_pspace")
@pytest.mark.parametrize("nroots", [1, 2, 4, 5, 7])
def test_a_crowded_spectrum_loses_no_root(solver, device, nroots):
    problem, expected = hubbard_octahedron()
    result = solved(problem, nroots=nroots, solver=solver, device=device)
    np.testing.assert_allclose(result.energies, expected[:nroots], rtol=0, atol=1e-7)


@pytest.mark.usefixtures("small_pspace")
def test_the_search_recovers_what_an_unguarded_start_misses(solver, monkeypatch):
    problem, expected = hubbard_octahedron()
    monkeypatch.setattr(start, "AMPLITUDE", 0.0)
    found = on_ranks(2, lambda comm: solved(problem, comm, nroots=6, solver=solver))[0]
    np.testing.assert_allclose(found.energies, expected[:6], rtol=0, atol=1e-7)
    monkeypatch.setattr(curvature, "_MOST_PRODUCTS", 1)
    with pytest.warns(RuntimeWarning, match="a lower state may exist"):
        assert abs(solved(problem, nroots=6, solver=solver).energies - expected[:6]).max() > 1e-3


@pytest.mark.gpu
@pytest.mark.usefixtures("small_pspace")
@pytest.mark.parametrize("ranks", [1, 3])
def test_kernels_loaded_during_the_set_up(solver, ranks, monkeypatch):
    monkeypatch.setattr("fulqrum_gpu.methods.lowest._PRELOAD_DIMENSION", 0)
    problem = molecule_like(0)

    def energy(comm):
        with solved(problem, comm, tol=1e-8, solver=solver, device="gpu") as result:
            return result.energies[0]

    expected = np.linalg.eigvalsh(problem.dense())[0]
    np.testing.assert_allclose(on_ranks(ranks, energy), expected, rtol=0, atol=1e-11)
