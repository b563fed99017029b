"""Rotated integrals, and the optimisation of the orbitals."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from listed import sample
from reference import determinant_irreps, molecule_like, on_ranks, random_problem, solved, symmetric

from fulqrum_gpu import (
    LocalComm,
    MolecularHamiltonian,
    optimize_orbitals,
    pt2,
    read_fcidump,
    read_strings,
    solve,
    write_fcidump,
)
from fulqrum_gpu.methods import orbitals, pspace
from fulqrum_gpu.methods.orbital_steps import plain_step
from fulqrum_gpu.model.orbital_energy import Densities, OrbitalEnergy, OrbitalPairs
from fulqrum_gpu.operators import leaks

WATER = Path(__file__).resolve().parents[2] / "examples" / "water"
KINDS = ["restricted", "unrestricted", "fourfold"]


def close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def rotated(problem, u):
    """Only the integrals are new, so the reference's links are shared."""
    other = object.__new__(type(problem))
    vars(other).update(vars(problem))
    other.h1 = tuple(u.T @ h @ u for h in problem.h1)
    other.eri = tuple(
        np.einsum("abcd,ap,bq,cr,ds->pqrs", g, u, u, u, u, optimize=True) for g in problem.eri
    )
    return other


def turn(norb, angles):
    generator = np.zeros((norb, norb))
    generator[np.tril_indices(norb, -1)] = angles
    return scipy.linalg.expm(generator - generator.T)


def slopes(function, count, step=1e-4):
    return np.array([function(x) - function(-x) for x in step * np.eye(count)]) / (2 * step)


def optimised(problem, comm=None, **options):
    strings = problem.alpha, problem.beta
    return optimize_orbitals(problem.hamiltonian(), *strings, comm=comm or LocalComm(), **options)


def check_run(run, problem, energy_of):
    """`energy_of` gives the weighted energy of a problem by dense diagonalisation."""
    final = rotated(problem, run.rotation)
    assert run.converged and run.result.converged
    assert len(run.energies) == len(run.gradient_norms) > 2 and np.diff(run.energies).max() < 1e-12
    close(run.energies[[0, -1]], [energy_of(problem), energy_of(final)], 1e-9)
    close(run.hamiltonian.eri_full("ab"), final.eri[1])
    norb = problem.norb
    gradient = slopes(lambda x: energy_of(rotated(final, turn(norb, x))), norb * (norb - 1) // 2)
    close(np.linalg.norm(gradient), run.gradient_norms[-1], 1e-6)
    assert run.gradient_norms[-1] < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_rotated_integrals(kind):
    problem = random_problem(0, 4, (2, 1), kind=kind)
    hamiltonian, u = problem.hamiltonian(), turn(4, np.arange(6.0)) * [1, -1, 1, 1]
    new, right = hamiltonian.rotated(u), rotated(problem, u)
    blocks = slice(None) if kind == "unrestricted" else 0
    close(new.h1, right.h1[blocks])
    close(new.eri, right.eri[blocks])
    assert isinstance(new.h1, tuple) == isinstance(new.eri, tuple) == (kind == "unrestricted")
    again = MolecularHamiltonian(new.h1, new.eri, new.constant, symmetry=new.symmetry)
    assert again.digest() == new.digest() != hamiltonian.digest()
    with solve(new, problem.alpha, problem.beta, comm=LocalComm()) as full_ci:
        close(full_ci.energies, np.linalg.eigvalsh(problem.dense())[0])


def test_labels_follow_the_orbitals(tmp_path):
    problem, labels = symmetric(6, 6, (3, 3))
    write_fcidump(
        tmp_path / "f", problem.hamiltonian()._with_file_orbsym(tuple(labels + 1)), nelec=6
    )
    hamiltonian, angles = read_fcidump(tmp_path / "f"), np.arange(15.0)
    within = (labels[:, None] == labels)[np.tril_indices(6, -1)]
    new = hamiltonian.rotated(turn(6, angles * within)[:, ::-1])
    assert new.orbsym.tolist() == labels[::-1].tolist() and new.nelec == (3, 3)
    assert hamiltonian.rotated(turn(6, angles)).orbsym is None


@pytest.mark.parametrize(
    ("u", "cause"),
    [
        (np.eye(5), r"shape \(6, 6\), not \(5, 5\)"),
        (np.eye(6) * 1.0001, "not orthogonal"),
        (np.eye(6) * 1j, "complex"),
        (np.eye(6) * np.nan, "non-finite"),
    ],
)
def test_bad_rotations(u, cause):
    with pytest.raises(ValueError, match=cause):
        molecule_like(0).hamiltonian().rotated(u)


@pytest.mark.parametrize("kind", KINDS)
def test_derivatives_equal_finite_differences(kind):
    problem = random_problem(1, 4, (2, 2), (4, 3), kind)
    vector = np.random.default_rng(0).normal(size=problem.size)
    vector /= np.linalg.norm(vector)
    ones, twos = problem.rdms(vector)
    if kind != "unrestricted":
        ones, twos = (sum(ones),), (sum(twos) + twos[1].transpose(2, 3, 0, 1),)
    pairs = OrbitalPairs.within(np.zeros(4))
    energy = OrbitalEnergy(problem.hamiltonian(), Densities(ones, twos), pairs)

    def expectation(angles):
        return vector @ rotated(problem, turn(4, angles)).dense() @ vector

    close(energy.value, expectation(np.zeros(6)))
    close(energy.gradient, slopes(expectation, 6), 1e-6)
    for x in np.random.default_rng(1).normal(size=(5, 6)):
        second = (expectation(1e-4 * x) + expectation(-1e-4 * x) - 2 * energy.value) / 1e-8
        close(x @ energy.hessian() @ x, second, 1e-4)


@pytest.mark.parametrize(
    ("kind", "weights", "ranks"),
    [
        ("restricted", None, 1),
        ("restricted", [3, 1], 3),
        ("restricted", [0, 1], 1),
        ("unrestricted", [1, 1], 1),
        ("fourfold", None, 2),
    ],
)
def test_it_ends_at_a_stationary_point(device, kind, weights, ranks, monkeypatch):
    monkeypatch.setattr(pspace, "SIZE", 6)
    problem = symmetric(2, 4, (2, 2), (4, 3), kind, irreps=1, alike=kind == "restricted")[0]
    shares = np.array(weights or [1]) / sum(weights or [1])

    def run_on(comm):
        with optimised(problem, comm, weights=weights, device=device) as run:
            close(shares @ run.result.energies, run.energies[-1])
            return run

    runs = on_ranks(ranks, run_on)
    assert len({(run.rotation.tobytes(), run.hamiltonian.digest()) for run in runs}) == 1
    check_run(runs[0], problem, lambda p: shares @ np.linalg.eigvalsh(p.dense())[: len(shares)])


@pytest.mark.parametrize(("engine", "ranks"), [("listed", 2), ("masked", 1)])
def test_on_a_list(device, engine, ranks, monkeypatch):
    monkeypatch.setenv("FQ_ENGINE", engine)
    case = sample(symmetric(2, 5, (2, 2), irreps=1)[0], 30)

    def run_on(comm):
        options = {"determinants": (case.alpha, case.beta), "comm": comm, "device": device}
        with optimize_orbitals(case.hamiltonian(), **options) as run:
            return run

    inside = np.ix_(case.places, case.places)
    run = on_ranks(ranks, run_on)[0]
    check_run(run, case.problem, lambda p: np.linalg.eigvalsh(p.dense()[inside])[0])


def test_the_point_group_the_irrep_and_the_links_are_kept(device, monkeypatch):
    problem, labels = symmetric(6, 6, (3, 2), (9, 6), irreps=2)
    inside, seen = determinant_irreps(problem, labels) == 1, []

    def watched(*arguments, guess, **options):
        solution = lowest_states(*arguments, guess=guess, **options)
        seen.append((solution.states[0].storage.tiling, guess is not None))
        return solution

    lowest_states = orbitals.lowest_states
    monkeypatch.setattr(orbitals, "lowest_states", watched)
    with optimised(problem, orbsym=labels, irrep=1, device=device) as run:
        assert not run.rotation[labels[:, None] != labels].any()
        assert run.result.irreps == [1] and (run.result.orbsym == labels).all()
    assert len({tiling for tiling, _ in seen}) == 1
    assert [warm for _, warm in seen] == [False] + [True] * (len(seen) - 1)
    check_run(run, problem, lambda p: np.linalg.eigvalsh(p.dense()[np.ix_(inside, inside)])[0])


@pytest.mark.filterwarnings("ignore:the spin target")
def test_with_a_spin_penalty_the_penalised_energy_is_stationary():
    problem = symmetric(2, 4, (2, 2), (4, 3), irreps=1)[0]
    run = optimised(problem, spin_sq=0, spin_shift=0.3)
    assert run.result.spin_square[0] > 1e-4
    final, penalty = rotated(problem, run.rotation), 0.3 * problem.spin_square()
    gradient = slopes(
        lambda x: np.linalg.eigvalsh(rotated(final, turn(4, x)).dense() + penalty)[0], 6
    )
    assert run.converged and np.linalg.norm(gradient) < 1e-4
    assert run.energies[-1] == run.result.energies[0] < run.energies[0]


def test_full_ci_and_orbitals_that_symmetry_fixes_need_no_cycle():
    lone = MolecularHamiltonian(np.diag([0.0, 1.0]), np.zeros((2,) * 4), nelec=2)
    for run in (optimised(molecule_like(0, 5, (2, 2))), optimize_orbitals(lone, comm=LocalComm())):
        assert run.converged and len(run.energies) == 1
        assert (run.rotation == np.eye(len(run.rotation))).all()


def test_one_determinant_gives_hartree_fock():
    problem = replace(molecule_like(0, 5, (2, 2)), alpha=[3], beta=[3])
    with optimised(problem, gradient_tol=1e-9) as run:
        h, g = run.hamiltonian.h1, run.hamiltonian.eri
    fock = h + 2 * np.einsum("pqii->pq", g[..., :2, :2]) - np.einsum("piiq->pq", g[:, :2, :2])
    assert run.converged
    close(fock[:2, 2:], 0, 1e-9)


def test_it_is_faster_than_plain_alternation():
    hamiltonian = read_fcidump(WATER / "fcidump.txt")
    strings, options = read_strings(WATER / "alpha.txt")[:30], {"comm": LocalComm()}
    with optimize_orbitals(hamiltonian, strings, **options) as run:
        pairs = OrbitalPairs.within(run.result.orbsym)
    for _ in range(len(run.energies) + 3):
        with solve(hamiltonian, strings, **options) as plain:
            one, two = plain.rdms(rank=2, spin_summed=True)
        fixed = OrbitalEnergy(hamiltonian, Densities((one,), (two,)), pairs)
        best = fixed.rotated(plain_step(fixed, fixed.hessian()).rotation)
        assert best.value < fixed.value
        hamiltonian = best.hamiltonian
    assert run.converged and np.linalg.norm(fixed.gradient) > 3 * run.gradient_norms[-1]
    assert run.energies[-1] < plain.energies[0]


@pytest.mark.parametrize("listed", [False, True])
def test_the_weights_that_a_rotation_moves(listed, monkeypatch):
    problem = symmetric(2, 6, (3, 2), (15, 11), irreps=1)[0]
    case = sample(problem, 120 if listed else problem.size)
    space = {"determinants": (case.alpha, case.beta)}
    space = space if listed else {"alpha_strs": problem.alpha, "beta_strs": problem.beta}
    right, held = np.zeros((2, 6, 6)), set(zip(case.alpha, case.beta, strict=True))
    state = np.linalg.eigh(case.dense)[1][:, 0]
    for a, b, amplitude in zip(case.alpha, case.beta, state, strict=True):
        for p, q in np.ndindex(6, 6):
            both = 1 << p | 1 << q
            for string, moved in ((a, (a ^ both, b)), (b, (a, b ^ both))):
                if p != q and (string & both).bit_count() == 1:
                    right[:, p, q] += amplitude**2 * np.array([1, moved in held])

    def found(comm):
        with solve(problem.hamiltonian(), **space, comm=comm) as result:
            return leaks.excited_weights(result._states[0])

    close(on_ranks(2, found)[0], right)
    monkeypatch.setattr(leaks, "_SAMPLES", 40)
    close(found(LocalComm()), right, 0.02)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"max_cycles": 1}, "max_cycles"), ({"max_matvecs": 3}, "first solve has not converged")],
)
def test_a_run_that_stops_short_warns(options, cause, monkeypatch):
    monkeypatch.setattr(pspace, "SIZE", 12)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = optimised(molecule_like(0, counts=(9, 9)), **options)
    assert not run.converged and len(run.energies) == 1 + ("max_cycles" in options)
    assert cause in str(caught[-1].message) and caught[-1].filename == __file__


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": [1, -1]}, "at least 0"),
        ({"weights": [0, 0]}, "not all 0"),
        ({"weights": []}, "one number for each"),
        ({"weights": 1.0}, "one number for each"),
        ({"weights": [1, 1], "nroots": 3}, "each of the 3 root"),
        ({"weights": "ab"}, "real numbers"),
        ({"weights": [[1], [1, 2]]}, "not an array"),
        ({"nroots": 10**12}, "exceeds the dimension"),
        ({"max_cycles": 0}, "max_cycles"),
        ({"gradient_tol": 0}, "gradient_tol"),
        ({"tol": "1"}, "tol"),
        ({"checkpoint": "folder"}, "writes no checkpoint"),
    ],
)
def test_bad_arguments_are_refused_on_every_rank(options, cause):
    problem = molecule_like(0, 4, (2, 2))

    def check(comm):
        with pytest.raises(ValueError, match=cause):
            optimised(problem, comm, **options)

    on_ranks(2, check)


@pytest.mark.filterwarnings("error:a result in optimised", "ignore:PT2 of root")
def test_mixing_old_and_new_orbitals_warns():
    problem = symmetric(2, 4, (2, 2), (4, 3), irreps=1)[0]
    with optimised(problem) as run, solved(problem) as before:
        close(pt2(run.hamiltonian, run.result).energy, run.energies[-1])
        for slip in (
            lambda: pt2(problem.hamiltonian(), run.result),
            lambda: before.overlap(run.result),
            lambda: run.result.overlap(before),
        ):
            with pytest.warns(RuntimeWarning, match="the orbitals before them"):
                slip()
        with pytest.raises(ValueError, match=r"give run\.result"):
            solved(problem, guess=run)


def test_fe2s2(data_dir, device):
    hamiltonian = read_fcidump(data_dir / "fe2s2/fcidump.txt")
    strings = read_strings(data_dir / "fe2s2/352-alpha.txt")
    with optimize_orbitals(hamiltonian, strings, comm=LocalComm(), device=device) as run:
        close(run.energies[0], -116.41152317, 1e-8)
        assert run.converged and -116.60560912 < run.energies[-1] < -116.5895
        assert np.diff(run.energies).max() < 0
