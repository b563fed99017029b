"""Sampled sums: no bias, honest errors, one answer for a seed, and refusals."""

import logging
import re

import numpy as np
import pytest
from reference import on_ranks, solved
from second_order import dense_sums, matrix_state, part, some_strings, whole_space

from fulqrum_gpu import LocalComm, MolecularHamiltonian, pt2
from fulqrum_gpu.methods import perturbation
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.model.strings import as_string_set
from fulqrum_gpu.spaces.border import Border
from fulqrum_gpu.spaces.subspace import OrderedStrings
from fulqrum_gpu.tables.importance import excitation_strengths
from fulqrum_gpu.tables.sampling import draw_probabilities, drawn_strings
from fulqrum_gpu.tables.workers import Workers

pytestmark = pytest.mark.filterwarnings("ignore:PT2 of root")


@pytest.fixture
def sampling(monkeypatch):
    """Small problems are sampled as large ones are."""
    for name, value in (("CHEAP_STRINGS", 0), ("CHEAP_SUBSPACES", 0), ("PILOT_STRINGS", 150)):
        monkeypatch.setattr(perturbation, name, value)


def small_state(packed):
    """A state of random amplitudes that fall with the strings' numbers, and its integrals."""
    hamiltonian, strings = generated_problem(16, 4, 24)
    strings, rng = strings.to_ints(), np.random.default_rng(0)
    amplitudes = rng.normal(size=(24, 24)) / (1 + np.add.outer(*[np.arange(24)] * 2)) ** 1.5
    return hamiltonian, matrix_state(amplitudes + packed * amplitudes.T, strings, strings)


def test_strings_are_drawn_independently_and_as_often_as_is_said():
    problem, labels, _ = whole_space(2, 7, (3, 3), "restricted", 1)
    strings = as_string_set(some_strings(problem, (6, 6))[0], 7)
    workers, rates = Workers(1), np.array([0.0, 0.1, 0.3, 1, 2, 6])
    inside = OrderedStrings(strings, labels, workers, None)
    occupancies = (np.linspace(0.9, 0.1, 7),) * 2
    strengths = excitation_strengths(
        problem.hamiltonian(), labels, 0, inside.graph.occupations, occupancies, workers
    )
    every = drawn_strings(inside.graph.words, np.full(6, np.inf), strengths, 0, 99, workers)
    near = [
        s for s in problem.alpha if min((s ^ t).bit_count() for t in strings.to_ints()) in (2, 4)
    ]
    assert every[:, 0].tolist() == near
    assert drawn_strings(inside.graph.words, np.full(6, np.inf), strengths, 0, 5, workers) is None

    graph = Border(inside, every, labels, workers).graph
    expected = draw_probabilities(graph, rates, strengths, workers)[0][6:]
    keys = np.random.default_rng(0).integers(1 << 62, size=4000).tolist()
    draws = (drawn_strings(inside.graph.words, rates, strengths, key, 99, workers) for key in keys)
    taken = np.array([np.isin(graph.words[6:, 0], drawn[:, 0]) for drawn in draws], float)
    assert np.count_nonzero((expected > 0.05) & (expected < 0.95)) > 10
    pairs = np.outer(expected, expected) + np.diag(expected - expected**2)
    spread = np.sqrt(pairs * (1 - pairs) / len(keys))
    assert (abs(taken.T @ taken / len(keys) - pairs) <= 4.5 * spread + 1e-3).all()


@pytest.mark.parametrize("packed", [True, False])
def test_no_bias_and_honest_errors(packed, sampling):
    hamiltonian, state = small_state(packed)
    options = {"comm": LocalComm(), "device": "cpu", "build_threads": 1}
    exact = pt2(hamiltonian, state, error=0, **options)
    error = abs(exact.correction) / 20
    found = [pt2(hamiltonian, state, error=error, seed=seed, **options) for seed in range(100)]
    for name in ("correction", "variance"):
        misses = np.array([getattr(p, name) - getattr(exact, name) for p in found])
        errors = np.array([getattr(p, f"{name}_error") for p in found])
        assert np.mean(abs(misses) <= 2 * errors) >= 0.9
        assert abs(misses.mean()) < 3 * misses.std() / np.sqrt(len(found))
        assert 0.5 < misses.std() / errors.mean() < 1.25
    assert all(0 < p.correction_error <= error for p in found)


def test_a_draw_that_misses_the_error_is_joined_by_another(sampling, monkeypatch, caplog):
    monkeypatch.setattr(perturbation, "_MARGIN", 3.0)
    monkeypatch.setattr(perturbation, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("fulqrum_gpu"), "propagate", True)
    hamiltonian, state = small_state(True)
    exact = pt2(hamiltonian, state, error=0, comm=LocalComm())
    first = pt2(hamiltonian, state, error=1e3, comm=LocalComm())
    with caplog.at_level(logging.INFO, "fulqrum_gpu"):
        found = pt2(hamiltonian, state, error=first.correction_error / 2, comm=LocalComm())
    assert caplog.text.count(" drawn ") > 1 and re.search(r"PT2 +\d+% of .* s to go", caplog.text)
    assert 0 < found.correction_error <= first.correction_error / 2
    assert abs(found.correction - exact.correction) < 4 * found.correction_error


def test_a_tiny_error_ends_in_the_exact_sum(sampling):
    hamiltonian, state = small_state(False)
    exact, found = (pt2(hamiltonian, state, error=e, comm=LocalComm()) for e in (0, 1e-13))
    assert found.correction_error == 0
    assert found.correction == pytest.approx(exact.correction, rel=1e-12)


@pytest.mark.parametrize("packed", [True, False])
def test_a_seed_gives_one_answer_on_any_ranks_and_device(packed, device, sampling):
    hamiltonian, state = small_state(packed)

    def sums(comm, seed=5, device=device):
        found = pt2(hamiltonian, state, error=1e3, seed=seed, comm=comm, device=device)
        return list(vars(found).values())

    expected = sums(LocalComm(), device="cpu")
    for found in (sums(LocalComm()), *on_ranks(3, sums)):
        np.testing.assert_allclose(found, expected, rtol=1e-11)
    assert expected[2] > 0 and sums(LocalComm(), 6)[1] != expected[1]


@pytest.mark.parametrize(
    ("error", "cause"), [(0, "exact sum, but H reaches more than 200"), (1e-12, "is out of reach")]
)
def test_too_much_work_is_refused(error, cause, sampling, monkeypatch):
    monkeypatch.setattr(perturbation, "MOST_STRINGS", 200)
    with pytest.raises(ValueError, match=cause):
        pt2(*small_state(True), error=error, comm=LocalComm())


@pytest.mark.parametrize(
    ("level", "fault"), [(-0.3, "wrong sign"), (0.0, "near zero"), (1e-7, "near zero"), (0.5, None)]
)
def test_a_bad_denominator_names_its_determinant(level, fault, device, recwarn):
    eri = np.zeros((3,) * 4)
    eri[0, 2, 0, 2] = eri[2, 0, 0, 2] = eri[0, 2, 2, 0] = eri[2, 0, 2, 0] = 0.05
    hamiltonian = MolecularHamiltonian(np.diag([0.0, 1.0, level / 2]), eri)
    state = matrix_state(np.ones((1, 1)), [1], [1])
    found = pt2(hamiltonian, state, comm=LocalComm(), device=device)
    assert len(recwarn) == bool(fault) and np.isfinite(found.correction)
    if fault:
        assert re.search(rf"{fault}.* alpha 100 \(4\) and beta 100 \(4\)", str(recwarn[0].message))
    if level:
        assert found.correction == pytest.approx(-(0.05**2) / level)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({}, {"error": -1}, "error must be a number at least 0"),
        ({}, {"error": np.nan}, "error must be"),
        ({}, {"seed": -1}, "seed must be"),
        ({}, {"root": 1}, "no root 1"),
        ({}, {"tol": 1}, "unknown operator options: tol"),
        ({"amplitudes": np.ones((2, 3))}, {}, r"shape \(2, 3\), but it has 3 alpha and 2 beta"),
        ({"amplitudes": np.zeros((3, 2))}, {}, "all zero"),
        ({"amplitudes": np.full((3, 2), np.nan)}, {}, "non-finite"),
        ({"amplitudes": np.full((3, 2), 1j)}, {}, "complex"),
        ({"ci_strs_b": [7, 7]}, {}, "beta strings have repeats"),
        ({"ci_strs_b": [7, 3]}, {}, "mixed electron counts"),
        ({"ci_strs_b": [7, 1 << 9]}, {}, "beyond the 7 orbitals"),
        ({"norb": 8}, {}, "has 8 orbitals"),
    ],
)
def test_bad_input(change, options, cause):
    state = matrix_state(np.ones((3, 2)), [7, 11, 13], [7, 11])
    vars(state).update(change)
    with pytest.raises(ValueError, match=cause):
        pt2(whole_space(1, 7, (3, 3))[0].hamiltonian(), state, comm=LocalComm(), **options)


def test_a_result_that_does_not_fit_stays_usable():
    problem, _, dense = whole_space(1, 7, (3, 3))
    strings = some_strings(problem, (5, 5))
    with solved(part(problem, *strings)) as result:
        with pytest.raises(ValueError, match="has 7 orbitals, but the integrals have 16"):
            pt2(small_state(True)[0], result)
        with pytest.raises(ValueError, match="no root 3"):
            pt2(problem.hamiltonian(), result, root=3)
        with pytest.raises(ValueError, match="got a ndarray"):
            pt2(problem.hamiltonian(), result.amplitudes(), comm=LocalComm())
        expected = dense_sums(problem, dense, result.amplitudes(), *strings)[1]
        assert pt2(problem.hamiltonian(), result).correction == pytest.approx(expected)
    with pytest.raises(ValueError, match="closed"):
        pt2(problem.hamiltonian(), result)


@pytest.mark.parametrize("differing", ["seed", "amplitudes"])
def test_ranks_that_disagree_all_raise(differing):
    hamiltonian = whole_space(1, 7, (3, 3))[0].hamiltonian()

    def call(comm):
        own = {differing: comm.Get_rank()}
        state = matrix_state(np.array([[1.0, own.get("amplitudes", 0)]]), [7], [7, 11])
        with pytest.raises(ValueError, match=f"different.* {differing}"):
            pt2(hamiltonian, state, seed=own.get("seed", 0), comm=comm)

    on_ranks(2, call)


def test_a_result_on_one_rank_alone_raises_on_all():
    problem = whole_space(1, 7, (3, 3))[0]

    def call(comm):
        with (
            solved(part(problem, [7], [7]), comm) as result,
            pytest.raises(ValueError, match="different kinds of state"),
        ):
            pt2(problem.hamiltonian(), None if comm.Get_rank() else result, comm=comm)

    on_ranks(2, call)
