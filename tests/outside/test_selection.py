"""`selected_ci` against PySCF's full CI, on active spaces that mislead a simple start."""

import functools
import json

import numpy as np
import pytest
from reference import on_ranks, random_strings
from second_order import whole_space

from fulqrum_gpu import (
    LocalComm,
    MolecularHamiltonian,
    load_result,
    read_fcidump,
    selected_ci,
    solve,
)
from fulqrum_gpu.methods import opening, selection, stepping
from fulqrum_gpu.operators.plan import DoesNotFit

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

#: Atoms, basis, active orbitals and electrons, and whether the orbitals are localised.
MOLECULES = {
    "C2": ("C 0 0 0; C 0 0 1.25", "6-31g", 10, (4, 4), False),
    "O2": ("O 0 0 0; O 0 0 1.21", "6-31g", 9, (4, 4), False),
    "OH": ("O 0 0 0; H 0 0 0.97", "6-31g", 10, (4, 3), False),
    "N2 apart": ("N 0 0 0; N 0 0 3.0", "6-31g", 10, (3, 3), True),
}


@functools.cache
def molecule(name):
    """With its orbitals shuffled."""
    pyscf = pytest.importorskip("pyscf")
    from pyscf import lo, mcscf

    atoms, basis, norb, nelec, local = MOLECULES[name]
    mol = pyscf.M(atom=atoms, basis=basis, spin=nelec[0] - nelec[1], symmetry=True, verbose=0)
    with pyscf.lib.with_omp_threads(1):
        mean_field = mol.RHF().run()
        active = mcscf.casci.CASCI(mean_field, norb, nelec)
        columns = active.ncore + np.random.default_rng(0).permutation(norb)
        orbitals = np.array(mean_field.mo_coeff)
        chosen = orbitals[:, columns]
        orbitals[:, np.sort(columns)] = lo.cholesky_mos(chosen) if local else chosen
        h1, constant = active.get_h1eff(orbitals)
        return MolecularHamiltonian(h1, active.get_h2eff(orbitals), constant, nelec=nelec)


@functools.cache
def full_ci(name, **options):
    """The whole space, whose lowest root PySCF's operator confirms."""
    from pyscf import fci

    hamiltonian = molecule(name)
    with solve(hamiltonian, comm=LocalComm(), device="cpu", **options) as result:
        integrals = hamiltonian.h1_spin[0], hamiltonian.eri_full()
        theirs = fci.direct_spin1.energy(
            *integrals, result.amplitudes(), hamiltonian.norb, hamiltonian.nelec
        )
        assert result.energies[0] == pytest.approx(theirs + hamiltonian.constant, abs=1e-9)
        return result.energies


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """So that a few hundred strings take several steps."""
    monkeypatch.setattr(opening, "START_STRINGS", 8)
    monkeypatch.setattr(selection, "_FEW_STRINGS", 20)


def check(run, exact, accuracy):
    assert run.converged and run.result.converged and (run.uncertainties < accuracy).all()
    assert (abs(run.energies - exact) <= 2 * run.uncertainties + 1e-8).all()
    last = run.steps[-1]
    assert (last.n_alpha, last.n_beta) == run.result.amplitudes().shape
    np.testing.assert_allclose([p.energy for p in last.pt2], run.result.energies, atol=1e-10)
    assert (run.result.residual_norms < 1e-5).all() and len(run.result.energies) == len(exact)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("C2", {}),
        ("C2", {"nroots": 2, "spin_sq": 0}),
        ("O2", {}),
        ("O2", {"spin_sq": 0}),
        ("OH", {}),
        ("OH", {"spin_sq": 3.75}),
        ("N2 apart", {}),
        ("C2", {"irrep": (0b1111, 0b10111)}),
    ],
    ids=str,
)
def test_from_the_integrals_alone(name, options):
    with selected_ci(
        molecule(name), accuracy=3e-4, comm=LocalComm(), device="cpu", **options
    ) as run:
        check(run, full_ci(name, **options), 3e-4)
        assert run.steps[-1].n_alpha < 210


def model(kind="restricted", nelec=(3, 3)):
    """Integrals that need no PySCF, and their dense spectrum."""
    problem, _, dense = whole_space(3, 7, nelec, kind, 2)
    integrals = problem.h1, problem.eri, problem.constant
    return MolecularHamiltonian(
        *integrals, nelec=nelec, symmetry=problem.symmetry
    ), np.linalg.eigvalsh(dense)


@pytest.mark.parametrize(
    ("kind", "nelec", "ranks"),
    [
        ("restricted", (3, 3), 3),
        ("unrestricted", (3, 3), 1),
        ("fourfold", (2, 4), 2),
        ("restricted", (3, 0), 1),
    ],
)
def test_all_integrals_on_any_ranks(kind, nelec, ranks, device):
    hamiltonian, exact = model(kind, nelec)

    def energies(comm):
        with selected_ci(hamiltonian, accuracy=1e-3, nroots=2, comm=comm, device=device) as run:
            check(run, exact[:2], 1e-3)
            return run.energies.tolist()

    assert len({tuple(each) for each in on_ranks(ranks, energies)}) == 1


def test_given_strings_come_first_and_lose_their_place():
    hamiltonian, rng = molecule("C2"), np.random.default_rng(0)
    alpha, beta = (random_strings(rng, 10, 4, count) for count in (30, 25))
    with (
        solve(hamiltonian, alpha, beta, comm=LocalComm()) as first,
        selected_ci(hamiltonian, alpha, beta, comm=LocalComm()) as run,
    ):
        assert run.steps[0].pt2[0].energy == pytest.approx(first.energies[0], abs=1e-8)
        assert set(alpha) - set(run.result.alpha_strings)
        check(run, full_ci("C2"), 1e-3)


def test_an_exact_excited_state_is_no_end():
    hamiltonian = MolecularHamiltonian(np.diag([0.3, -1.0, 0.0, 2.0]), np.zeros((4,) * 4))
    with selected_ci(hamiltonian, [0b1001], comm=LocalComm()) as run:
        assert run.converged and run.energies[0] == pytest.approx(-2)
    with pytest.warns(RuntimeWarning, match="before other strings than the given ones"):
        run = selected_ci(hamiltonian, [0b1001], max_strings=1, comm=LocalComm())
    with run:
        assert not run.converged


def test_a_loose_tolerance_does_not_spoil_the_accuracy():
    with selected_ci(molecule("OH"), accuracy=1e-6, tol=0.1, comm=LocalComm()) as run:
        assert run.converged and abs(run.energies[0] - full_ci("OH")[0]) < 2 * run.uncertainties[0]


def test_fragments_that_h_does_not_connect():
    """Five Hubbard dimers; the lowest has two electrons, and each of the others one."""
    h1, eri = np.diag(np.repeat(np.arange(5) * 0.1, 2)), np.zeros((10,) * 4)
    for p in range(10):
        eri[p, p, p, p], h1[p, p ^ 1] = 4, -1
    with selected_ci(MolecularHamiltonian(h1, eri, nelec=(3, 3)), comm=LocalComm()) as run:
        assert run.energies[0] == pytest.approx(2 - np.sqrt(8) - 4 + 1.0, abs=1e-7)


def test_a_guess_gives_its_strings():
    hamiltonian, exact = model()
    with (
        solve(hamiltonian, [7, 11, 13], comm=LocalComm()) as guess,
        selected_ci(hamiltonian, guess=guess, comm=LocalComm()) as run,
    ):
        assert run.steps[0].n_alpha == 3
        check(run, exact[:1], 1e-3)


@pytest.mark.parametrize("most", [1, 40])
def test_max_strings_stops_it_with_a_warning(most):
    with pytest.warns(RuntimeWarning, match=f"max_strings={most} was reached"):
        run = selected_ci(molecule("OH"), accuracy=1e-7, max_strings=most, comm=LocalComm())
    with run:
        assert not run.converged and run.result.converged and run.steps[-1].n_alpha == most
        assert abs(run.energies[0] - full_ci("OH")[0]) < 2 * run.uncertainties[0]


@pytest.mark.parametrize("error", [DoesNotFit, MemoryError])
def test_memory_stops_it_with_a_warning(error, monkeypatch):
    hamiltonian, lowest_states = molecule("C2"), stepping.lowest_states

    def within_memory(runtime, hamiltonian, strings, *arguments, **options):
        if len(strings[0]) > 40 and (error is DoesNotFit or runtime.team.rank == 1):
            raise error("too large")
        return lowest_states(runtime, hamiltonian, strings, *arguments, **options)

    def sizes(comm):
        with selected_ci(hamiltonian, accuracy=1e-7, comm=comm) as run:
            assert not run.converged and run.result.converged
            return run.result.amplitudes().shape[0]

    monkeypatch.setattr(stepping, "lowest_states", within_memory)
    with pytest.warns(RuntimeWarning, match="memory allows no more strings.*too large"):
        assert all(25 < size <= 40 for size in on_ranks(2, sizes))


def test_an_unconverged_solve_ends_it():
    with pytest.warns(RuntimeWarning) as caught:
        run = selected_ci(molecule("C2"), accuracy=1e-6, max_matvecs=2, comm=LocalComm())
    run.close()
    assert not run.converged and any("the solve of step" in str(w.message) for w in caught)


def test_a_killed_run_resumes_at_its_last_step(tmp_path, monkeypatch):
    hamiltonian, folder, solved = molecule("C2"), tmp_path / "run", stepping.Stepper.solved
    options = {"accuracy": 3e-4, "checkpoint": folder}
    made = []

    def dying(self, plan, earlier):
        made.append(len(earlier) + 1)
        if made == [1, 2, 3, 4]:
            raise SystemExit
        return solved(self, plan, earlier)

    monkeypatch.setattr(stepping.Stepper, "solved", dying)
    with pytest.raises(SystemExit):
        selected_ci(hamiltonian, comm=LocalComm(), **options)
    before = json.loads((folder / "manifest.json").read_text())["selection"]["steps"]

    def resumed(comm):
        with selected_ci(hamiltonian, comm=comm, **options) as run:
            check(run, full_ci("C2"), 3e-4)
            return run

    run = on_ranks(2, resumed)[0]
    assert len(before) == 3 and min(made[4:]) == 3
    assert [s.pt2[0].energy for s in run.steps[:2]] == [s["pt2"][0]["energy"] for s in before[:2]]
    with load_result(folder, comm=LocalComm()) as loaded:
        assert loaded.energies[0] == run.result.energies[0]
    again = resumed(LocalComm())
    assert len(again.steps) == len(run.steps)


def test_a_checkpoint_of_another_problem_is_refused_and_kept(tmp_path):
    hamiltonian, options = model()[0], {"comm": LocalComm(), "checkpoint": tmp_path / "run"}
    selected_ci(hamiltonian, **options).close()
    manifest = (tmp_path / "run/manifest.json").read_bytes()
    for arguments, change, cause in (
        ([model("unrestricted")[0]], {}, "integrals"),
        ([model(nelec=(3, 0))[0]], {}, "orbitals or electrons"),
        ([hamiltonian], {"nroots": 2}, "number of roots"),
        ([hamiltonian], {"spin_sq": 0}, "spin penalty"),
        ([hamiltonian], {"irrep": (7, 7)}, "irrep"),
        ([hamiltonian, [7]], {}, "starting strings"),
    ):
        with pytest.raises(ValueError, match=f"differs in its {cause}"):
            selected_ci(*arguments, **change, **options)
    assert (tmp_path / "run/manifest.json").read_bytes() == manifest
    solve(hamiltonian, comm=LocalComm(), checkpoint=tmp_path / "solve").close()
    with pytest.raises(ValueError, match="no checkpoint of a selected CI"):
        selected_ci(hamiltonian, comm=LocalComm(), checkpoint=tmp_path / "solve")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"accuracy": 0}, "accuracy must be a number above 0"),
        ({"max_strings": 0}, "max_strings must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"nroots": 2000}, "exceeds the dimension"),
        ({"nroots": 5, "max_strings": 2}, "too few for nroots=5"),
        ({"spin_sq": 1}, "out of reach"),
        ({"irrep": 5}, "no determinant of irrep 5"),
        ({"alpha_strs": [7, 11, 13], "max_strings": 2}, "more than max_strings=2"),
        ({"beta_strs": [7]}, "without alpha strings"),
        ({"checkpoint_interval": 1}, "after every step"),
        ({"error": 1e-4}, "unknown operator options: error"),
    ],
)
def test_bad_input(options, cause):
    with pytest.raises(ValueError, match=cause):
        selected_ci(model()[0], comm=LocalComm(), **options)


def test_it_needs_the_electrons():
    with pytest.raises(ValueError, match="needs the electron counts"):
        selected_ci(whole_space(1, 7, (3, 3))[0].hamiltonian(), comm=LocalComm())


def test_published_energies(data_dir):
    n2, water = (read_fcidump(data_dir / name / "fcidump.txt") for name in ("n2", "h2o"))
    with selected_ci(n2, accuracy=1e-4, comm=LocalComm()) as run:
        check(run, [-109.04874198], 1e-4)
    with pytest.warns(RuntimeWarning, match="max_strings"):
        run = selected_ci(water, accuracy=1e-9, max_strings=1543, comm=LocalComm())
    with run:
        assert run.steps[-1].n_alpha == 1543 and run.result.energies[0] < -76.24295848
