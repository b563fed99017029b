"""Which state the adapter follows: roots, irreps and 4-fold integrals, against dense matrices."""

import functools

import numpy as np
import pytest
from reference import Problem, determinant_irreps, molecule_like, on_ranks, sector_roots, symmetric

pytest.importorskip("qiskit_addon_sqd")
from interop.sqd_cases import integrals, loop

from fulqrum_gpu import LocalComm
from fulqrum_gpu.interop import batch, sqd

PROBLEM, ORBSYM = symmetric(0, 7, (3, 3), (26, 24))
PART = Problem(PROBLEM.h1, PROBLEM.eri, PROBLEM.constant, PROBLEM.alpha[:-2], PROBLEM.beta[:-1])


def close(found, expected, atol=1e-8):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def solved(*problems, comm=None, **options):
    first = problems[0]
    nelec = first.alpha[0].bit_count(), first.beta[0].bit_count()
    subspaces = [(problem.alpha, problem.beta) for problem in problems]
    options = {"device": "cpu", "comm": comm or LocalComm()} | options
    return sqd.solve_sci_batch(subspaces, first.h1[0], first.eri[0], first.norb, nelec, **options)


@functools.cache
def levels(part=False):
    problem = PART if part else PROBLEM
    return np.linalg.eigvalsh(problem.dense()) - problem.constant


@pytest.fixture
def starts(monkeypatch):
    """For each solve, the states that it started from."""
    seen, real = [], batch.lowest_states

    def watched(*args, guess):
        seen.append(guess.nroots if guess else 0)
        return real(*args, guess=guess)

    monkeypatch.setattr(batch, "lowest_states", watched)
    sqd.keep(None)
    return seen


@pytest.mark.parametrize(("root", "irrep"), [(2, None), (0, 1), (1, 2)])
def test_all_of_a_result_is_of_its_root(device, root, irrep):
    values, vectors = np.linalg.eigh(PROBLEM.dense())
    if irrep is not None:
        values, vectors = sector_roots(PROBLEM, ORBSYM, irrep)
    options = {"root": root, "irrep": irrep, "orbsym": ORBSYM, "tol": 1e-16, "device": device}
    (found,), vector = solved(PROBLEM, **options), vectors[:, root]
    (ga, gb), (gaa, gab, gbb) = PROBLEM.rdms(vector)
    close(found.energy, values[root] - PROBLEM.constant)
    close(abs(found.sci_state.amplitudes.T.ravel() @ vector), 1)
    close(found.orbital_occupancies, [ga.diagonal(), gb.diagonal()], 1e-6)
    close(found.rdm1, ga + gb, 1e-6)
    close(found.rdm2, gaa + gbb + gab + gab.transpose(2, 3, 0, 1), 1e-6)
    (found,) = solved(PROBLEM, gather_limit=0, carryover_threshold=0.1, **options)
    beta, alpha = np.nonzero(np.abs(vector.reshape(PROBLEM.shape)) >= 0.1)
    assert set(found.carryover[0]) == {PROBLEM.alpha[n] for n in alpha}
    assert set(found.carryover[1]) == {PROBLEM.beta[n] for n in beta}


def test_a_determinant_names_the_irrep():
    irreps = determinant_irreps(PROBLEM, ORBSYM).reshape(PROBLEM.shape)
    for irrep in range(4):
        beta, alpha = np.argwhere(irreps == irrep)[0]
        (found,) = solved(PROBLEM, irrep=np.array([PROBLEM.alpha[alpha], PROBLEM.beta[beta]]))
        close(found.energy, sector_roots(PROBLEM, ORBSYM, irrep)[0][0] - PROBLEM.constant)


@pytest.mark.parametrize("spin_sq", [0, 2])
def test_roots_count_within_the_spin(spin_sq):
    problem = molecule_like(5, 6, (3, 3))
    values, vectors = np.linalg.eigh(problem.dense())
    spins = np.einsum("ij,ij->j", vectors, problem.spin_square() @ vectors)
    (found,) = solved(problem, root=2, spin_sq=spin_sq, spin_shift=1.0)
    close(found.energy, values[np.abs(spins - spin_sq) < 1e-6][2] - problem.constant)


def test_warm_starts_hold_all_roots_of_one_problem(starts):
    found = solved(PART, PROBLEM, root=2) + solved(PART, root=2)
    close([result.energy for result in found], [levels(True)[2], levels()[2], levels(True)[2]])
    assert starts == [0, 3, 3]
    close(solved(PART, root=1)[0].energy, levels(True)[1])
    for irrep, orbsym in (0, ORBSYM), (1, ORBSYM), (1, ORBSYM & 1):
        expected = sector_roots(PART, orbsym, irrep)[0][1] - PART.constant
        close(solved(PART, root=1, irrep=irrep, orbsym=orbsym)[0].energy, expected)
    assert starts[3:] == [0] * 4


def test_roots_pass_between_dealt_and_shared_solves(starts):
    def run(comm):
        batches = (PART, PROBLEM), (PROBLEM,), (PROBLEM, PART)
        options = {"comm": comm, "root": 1, "irrep": 3, "orbsym": ORBSYM}
        return [result.energy for each in batches for result in solved(*each, **options)]

    part, whole = (sector_roots(p, ORBSYM, 3)[0][1] - p.constant for p in (PART, PROBLEM))
    close(on_ranks(2, run), [[part, whole, whole, whole, part]] * 2)
    assert starts == [0, 0, 2, 2, 2, 2]


def test_the_loop_follows_an_excited_state():
    solver = functools.partial(sqd.solve_sci_batch, comm=LocalComm(), device="cpu", root=1)
    best, history = loop(solver, max_dim=20)
    h1, eri = integrals()
    for found in history:
        strings = found.sci_state.ci_strs_a.tolist(), found.sci_state.ci_strs_b.tolist()
        dense = Problem((h1, h1), (eri,) * 3, 0.0, *strings).dense()
        close(found.energy, np.linalg.eigvalsh(dense)[1])
    assert best.energy == min(found.energy for found in history)


def test_fourfold_integrals(device):
    problem, _ = symmetric(1, 6, (3, 2), kind="fourfold")
    (found,) = solved(problem, symmetry=4, device=device)
    close(found.energy, np.linalg.eigvalsh(problem.dense())[0] - problem.constant)
    close(
        np.vdot(problem.h1[0], found.rdm1) + np.vdot(problem.eri[0], found.rdm2) / 2, found.energy
    )
    with pytest.raises(ValueError, match="pass symmetry=4"):  # though the same arrays were kept
        solved(problem)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"root": 2}, "subspace 1 .* has 2 determinants, and root 2 needs 3"),
        ({"irrep": 3, "orbsym": ORBSYM}, "subspace 1 .* has no determinants of irrep 3"),
        ({"irrep": 0, "orbsym": ORBSYM, "root": 1}, "subspace 1 .* 1 determinant of irrep 0"),
        ({"irrep": 0, "orbsym": np.arange(7)}, "does not fit the integrals"),
        ({"irrep": (1, 7)}, "1 alpha electrons"),
        ({"root": -1}, "root must be"),
        ({"root": 1.0}, "root must be"),
        ({"symmetry": 2}, "8 or 4"),
    ],
)
def test_refusals_come_on_all_ranks_before_any_solve(starts, options, cause):
    irreps = determinant_irreps(PROBLEM, ORBSYM).reshape(PROBLEM.shape)[0].tolist()
    alpha = [PROBLEM.alpha[irreps.index(irrep)] for irrep in (0, 1)]
    small = Problem(PROBLEM.h1, PROBLEM.eri, 0.0, sorted(alpha), PROBLEM.beta[:1])

    def run(comm):
        with pytest.raises(ValueError, match=cause):
            solved(PROBLEM, small, comm=comm, **options)

    on_ranks(2, run)
    assert not starts


def test_a_number_is_refused_where_the_strings_would_decide_its_meaning():
    problem = molecule_like(0, 6, (2, 2))
    h1, eri = np.diag(np.arange(6.0)), np.zeros((6,) * 4)
    with pytest.raises(ValueError, match="needs orbsym"):
        solved(Problem((h1, h1), (eri,) * 3, 0.0, problem.alpha, problem.beta), irrep=1)


def test_a_number_without_labels_warns():
    with pytest.warns(UserWarning, match="irrep=1 is taken in the numbering .* Give orbsym"):
        solved(PROBLEM, irrep=1)
