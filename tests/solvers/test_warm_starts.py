"""Guesses: they save products, and hide no state. Against dense diagonalisation."""

import functools

import numpy as np
import pytest
from reference import Problem, crossing_scan, molecule_like, on_ranks, random_strings, solved

from fulqrum_gpu.methods import lowest

pytestmark = pytest.mark.usefixtures("small_pspace")


def test_warm_start_from_other_strings_integrals_and_grid(solver, device):
    old = molecule_like(0, 7, (3, 3), (34, 35))
    new = molecule_like(0, 7, (3, 3))
    new.h1 = (old.h1[0] * 1.001,) * 2
    expected = np.linalg.eigvalsh(new.dense())[:2]
    options = {"solver": solver, "device": device}

    def check(comm):
        with solved(old, comm, process_grid=(2, 1), **options) as earlier:
            warm = solved(new, comm, guess=earlier, process_grid=(1, 2), **options)
            more = solved(new, comm, guess=earlier, nroots=2, **options)
        assert warm.matvecs < solved(new, comm, **options).matvecs
        assert warm.energies[0] == pytest.approx(expected[0], abs=1e-8)
        np.testing.assert_allclose(more.energies, expected, atol=1e-8)
        with pytest.raises(ValueError, match="closed"):
            solved(new, comm, guess=earlier)

    on_ranks(2, check)


def test_a_guess_of_the_wrong_spin_does_not_trap(solver):
    problem = molecule_like(1, exchange=0.3)
    singlet = solved(problem, spin_sq=0, spin_shift=2.0, tol=1e-9)
    result = solved(problem, guess=singlet, solver=solver)
    assert result.energies[0] < singlet.energies[0] - 0.01
    assert result.energies[0] == pytest.approx(np.linalg.eigvalsh(problem.dense())[0], abs=1e-8)
    with pytest.raises(ValueError, match=r"the guess has \(3, 3\) electrons"):
        solved(molecule_like(1, nelec=(3, 2)), guess=singlet)


@functools.cache
def scan(seed):
    """Each point with its dense values and vectors."""
    return [(problem, *np.linalg.eigh(problem.dense())) for problem in crossing_scan(seed, 6, 4)]


@pytest.mark.parametrize("tol", [1e-2, 1e-5, 1e-8])
@pytest.mark.parametrize(("seed", "nroots"), [(7, 1), (11, 1), (14, 1), (4, 2)])
def test_a_scan_through_a_level_crossing(solver, device, seed, nroots, tol):
    """The solver is not told of the symmetry that lets the states cross."""
    options = {"nroots": nroots, "tol": tol, "solver": solver, "device": device, "orbsym": [0] * 6}
    result = None
    for problem, values, _ in scan(seed):
        result = solved(problem, guess=result, **options)
        assert result.converged
        np.testing.assert_allclose(result.energies, values[:nroots], rtol=0, atol=tol / 4 + 1e-12)
    first, last = (scan(seed)[end][2][:, :nroots] for end in (0, -1))
    assert np.linalg.svd(first.T @ last)[1].min() < 1e-6


@pytest.mark.parametrize("seed", [7, 11, 13])
def test_the_search_alone_sees_that_a_root_is_a_later_pspace_state(solver, monkeypatch, seed):
    options = {"tol": 1e-2, "solver": solver, "orbsym": [0] * 6}
    (before, _, _), *_, (after, values, _) = scan(seed)
    earlier = solved(before, **options)
    monkeypatch.setattr(lowest, "guard_guess", lambda *_: None)
    result = solved(after, guess=earlier, **options)
    assert result.energies[0] == pytest.approx(values[0], abs=2e-3)
    assert any(search["found"] for search in result.run_record["searches"])


def test_a_guess_with_too_few_roots_may_hold_any_of_them(solver):
    (before, _, _), *_, (after, values, _) = scan(7)
    options = {"solver": solver, "orbsym": [0] * 6}
    result = solved(after, guess=solved(before, **options), nroots=3, **options)
    np.testing.assert_allclose(result.energies, values[:3], rtol=0, atol=1e-8)


def hubbard_chain(repulsion):
    hop, eri = -np.eye(6, k=1) - np.eye(6, k=-1), np.zeros((6,) * 4)
    eri[(range(6),) * 4] = repulsion
    return Problem((hop, hop), (eri,) * 3, 0.0, *[random_strings(None, 6, 3)] * 2)


def test_a_guess_saves_most_where_the_pspace_is_a_poor_start(solver):
    problem = hubbard_chain(4.001)
    warm = solved(problem, guess=solved(hubbard_chain(4.0)), solver=solver)
    assert warm.energies[0] == pytest.approx(np.linalg.eigvalsh(problem.dense())[0], abs=1e-9)
    assert warm.matvecs < 0.85 * solved(problem, solver=solver).matvecs


def test_the_same_problem_is_searched_again_only_at_a_tighter_tolerance(solver):
    problem = hubbard_chain(4.0)
    rough = solved(problem, tol=1e-2, solver=solver)
    assert not solved(problem, tol=1e-2, guess=rough, solver=solver).run_record["searches"]
    assert solved(problem, tol=1e-6, guess=rough, solver=solver).run_record["searches"]
