"""Solves that are split by the sign of C = ±C^T, against dense diagonalisation."""

import numpy as np
import pytest
from reference import Problem, molecule_like, on_ranks, random_strings, solved

from fulqrum_gpu import LocalComm, load_result

pytestmark = pytest.mark.usefixtures("small_pspace")


def spectrum_with_sign(problem, matrix, sign):
    n = len(problem.alpha)
    mirror = np.eye(n * n)[np.arange(n * n).reshape(n, n).T.ravel()]
    signs, basis = np.linalg.eigh(mirror)
    basis = basis[:, signs * sign > 0]
    values, vectors = np.linalg.eigh(basis.T @ matrix @ basis)
    return values, basis @ vectors


@pytest.mark.parametrize("exchange", [0.0, 0.3])
def test_roots_of_both_signs_come_whole_and_in_order(solver, device, exchange, tmp_path):
    problem = molecule_like(1, exchange=exchange)
    matrix, options = problem.dense(), {"solver": solver, "device": device, "nroots": 4}
    result = solved(problem, tol=1e-8, checkpoint=tmp_path / "states", **options)
    assert result.run_record["alpha_beta_symmetry"] == "packed, sign +1 and -1"
    np.testing.assert_allclose(result.energies, np.linalg.eigvalsh(matrix)[:4], atol=1e-11)
    saved, signs = load_result(tmp_path / "states", comm=LocalComm()), set()
    for root, energy in enumerate(result.energies):
        c = result.amplitudes(root)
        np.testing.assert_array_equal(saved.amplitudes(root), c)
        np.testing.assert_allclose(matrix @ c.T.ravel(), energy * c.T.ravel(), atol=1e-8)
        spin = (np.sqrt(1 + 4 * result.spin_square[root]) - 1) / 2
        assert np.vdot(c, c.T) == pytest.approx((-1) ** round(spin))
        signs.add(round(spin) % 2)
    assert signs == {0, 1}
    assert solved(problem, guess=result, **options).matvecs <= 10


def test_a_lowest_state_whose_sign_the_pspace_lacks(solver, device):
    """Pairing fills the P-space with closed shells, while exchange favours open ones."""
    norb, rng = 9, np.random.default_rng(0)
    one, hop = np.eye(norb), rng.normal(size=(norb, norb))
    hop = 0.02 * (hop + hop.T) - np.roll(one, 1, 0) - np.roll(one, -1, 0)
    eri = 3 * np.einsum("pq,rs->pqrs", hop, hop)
    eri -= np.einsum("pq,pr,ps->pqrs", one, one, one)
    strings = random_strings(rng, norb, 3, 45)
    problem = Problem((0.01 * hop,) * 2, (eri,) * 3, 5.0, strings, strings)
    result = solved(problem, nroots=3, solver=solver, device=device)
    lowest = [spectrum_with_sign(problem, problem.dense(), sign)[0][:3] for sign in (1, -1)]
    expected = np.sort(np.concatenate(lowest))[:3]
    assert lowest[1][0] in expected
    np.testing.assert_allclose(result.energies, expected, atol=1e-7)


@pytest.mark.filterwarnings("ignore:the spin target")
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("spin_sq", "sign", "power"), [(0, 1, 1), (2, -1, 2), (6, 1, 2)])
@pytest.mark.parametrize("count", [6, 17])
def test_spin_sq_fixes_the_sign_however_weak_the_penalty(
    solver, device, ranks, spin_sq, sign, power, count
):
    problem = molecule_like(1, counts=(count, count), exchange=0.15)
    problem = Problem(problem.h1, problem.eri, 4.0, problem.alpha, problem.alpha)
    excess = np.linalg.matrix_power(problem.spin_square() - spin_sq * np.eye(count**2), power)
    states = spectrum_with_sign(problem, problem.dense() + 1e-3 * excess, sign)[1][:, :3]
    options = {"spin_sq": spin_sq, "spin_shift": 1e-3, "solver": solver, "device": device}
    for result in on_ranks(
        ranks, lambda comm: solved(problem, comm, nroots=3, tol=1e-8, **options)
    ):
        assert result.run_record["alpha_beta_symmetry"] == f"packed, sign {sign:+d}"
        expected = np.diag(states.T @ problem.dense() @ states)
        np.testing.assert_allclose(result.energies, expected, atol=1e-8)


def test_the_choice_is_recorded_where_the_symmetry_is_not_used():
    result = solved(molecule_like(0, nelec=(3, 2)))
    assert result.run_record["alpha_beta_symmetry"] == "unused"
    assert "differ" in result.run_record["reasons"]["alpha_beta_symmetry"]


@pytest.mark.usefixtures("small_pspace")
def test_a_cap_that_stops_the_search_leaves_the_result_unconverged(solver):
    options = {"solver": solver, "device": "cpu"}
    problem = molecule_like(3, exchange=0.24, irreps=4)
    whole = solved(problem, **options)
    with pytest.warns(RuntimeWarning, match="not converged: a lower state may exist"):
        capped = solved(problem, max_matvecs=whole.matvecs - 2, **options)
    assert whole.converged and not capped.converged and capped.residual_norms[0] < 1e-5
