"""Solves that hold one irrep at a time, against dense diagonalisation sector by sector."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from checks import check_labelled_roots
from reference import (
    Problem,
    determinant_irreps,
    hubbard_ring,
    on_ranks,
    random_strings,
    sector_roots,
    solved,
    symmetric,
)

from fulqrum_gpu import GpuConfig, LocalComm, MolecularHamiltonian, load_result, solve
from fulqrum_gpu.devices.cpu import CpuDevice
from fulqrum_gpu.methods import pspace, screen
from fulqrum_gpu.methods.search import Roots

pytestmark = pytest.mark.usefixtures("small_pspace")
CLOSED, CLOSED_LABELS = symmetric(1, 7, (3, 3), alike=True)
CASES = {
    "closed": (CLOSED, CLOSED_LABELS),
    "open": symmetric(2, 7, (4, 2), (30, 21), irreps=8),
    "unrestricted": symmetric(3, 7, (3, 3), (26, 26), "unrestricted", alike=True),
    "fourfold": symmetric(4, 7, (3, 3), (28, 28), "fourfold", 2, alike=True),
}


@pytest.mark.parametrize(
    ("case", "ranks"), [*((case, 1) for case in CASES), *((case, 4) for case in list(CASES)[:2])]
)
def test_the_lowest_of_any_symmetry_and_of_each(device, solver, case, ranks):
    problem, orbsym = CASES[case]
    irreps = np.unique(determinant_irreps(problem, orbsym)).tolist()
    options = {"solver": solver, "device": device}

    def check(comm):
        check_labelled_roots(problem, comm, nroots=4, **options)
        for irrep in irreps if ranks == 1 else irreps[-1:]:
            check_labelled_roots(problem, comm, nroots=2, orbsym=orbsym, irrep=irrep, **options)

    on_ranks(ranks, check)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("nelec", "nroots"), [((3, 2), 1), ((3, 2), 2), ((3, 3), 6)])
def test_degenerate_roots_across_sectors(device, solver, ranks, nelec, nroots):
    problem = hubbard_ring(6, nelec, 3.0)
    options = {"nroots": nroots, "solver": solver, "device": device}
    energies, irreps = on_ranks(ranks, lambda c: check_labelled_roots(problem, c, **options))[0]
    pairs = np.flatnonzero(np.diff(energies) < 1e-9)
    assert nroots == 1 or (len(pairs) and (irreps[pairs] != irreps[pairs + 1]).all())


def test_a_determinant_names_its_symmetry():
    irreps = determinant_irreps(CLOSED, CLOSED_LABELS)
    for place in np.unique(irreps, return_index=True)[1]:
        b, a = divmod(place, len(CLOSED.alpha))
        expected = sector_roots(CLOSED, CLOSED_LABELS, irreps[place])[0][0]
        halves = CLOSED.alpha[a], CLOSED.beta[b]
        for form in (halves, [f"{half:07b}" for half in halves]):
            assert solved(CLOSED, irrep=form).energies[0] == pytest.approx(expected, abs=1e-8)


def test_found_labels_can_be_given_back():
    first = solved(CLOSED, nroots=5)
    for irrep in set(first.irreps.tolist()):
        lowest = first.energies[first.irreps == irrep][0]
        for options in ({}, {"orbsym": first.orbsym}):
            assert solved(CLOSED, irrep=irrep, **options).energies == pytest.approx([lowest])


def test_a_spin_within_an_irrep(solver):
    for irrep, spin_sq in ((1, 0), (2, 2)):
        values, vectors = sector_roots(CLOSED, CLOSED_LABELS, irrep)
        spins = np.einsum("ik,ij,jk->k", vectors, CLOSED.spin_square(), vectors)
        options = {"orbsym": CLOSED_LABELS, "irrep": irrep, "spin_sq": spin_sq, "spin_shift": 1.0}
        result = solved(CLOSED, solver=solver, **options)
        assert result.energies[0] == pytest.approx(values[abs(spins - spin_sq) < 1e-6][0], abs=1e-8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"orbsym": [0, 1] * 3 + [0]}, r"orbsym=\[0, 1.* does not fit the integrals"),
        ({"orbsym": CLOSED_LABELS + 1}, "subtract 1"),
        ({"orbsym": CLOSED_LABELS + 10 * (np.arange(7) == 6)}, "orbsym % 10"),
        ({"orbsym": [0] * 6}, "orbsym has 6 labels, but there are 7"),
        ({"orbsym": [-1] * 7}, "orbsym must hold whole numbers"),
        ({"orbsym": [0.0] * 7}, "orbsym must hold whole numbers"),
        ({"orbsym": [1 << 70] * 7}, "orbsym must be below"),
        ({"irrep": 9}, r"no determinant of irrep 9.*irreps \[0, 1, 2, 3\]"),
        ({"irrep": 1, "orbsym": [0] * 7}, "no determinant of irrep 1"),
        ({"irrep": 1, "nroots": 600}, "determinants have irrep 1, which is too few"),
        ({"irrep": -1}, "irrep must be"),
        ({"irrep": "A1"}, "irrep must be"),
        ({"irrep": True}, "irrep must be"),
        ({"irrep": (7, 3)}, "given as irrep has 2 beta electrons"),
        ({"irrep": ("111", "111")}, "irrep's alpha string.*width"),
    ],
)
def test_refusals_reach_every_rank(options, cause):
    def check(comm):
        with pytest.raises(ValueError, match=cause):
            solved(CLOSED, comm, **options)

    on_ranks(2, check)


def test_ranks_must_ask_for_one_irrep():
    def check(comm):
        with pytest.raises(ValueError, match="different values of irrep"):
            solved(CLOSED, comm, irrep=comm.rank)

    on_ranks(2, check)


def test_dozens_of_generators_give_at_most_eight_irreps():
    """Pair hopping keeps the parity of every orbital's occupation."""
    norb, rng = 8, np.random.default_rng(0)
    p, q = np.indices((norb, norb))
    eri, strength = np.zeros((norb,) * 4), rng.uniform(0.02, 0.1, (norb, norb))
    eri[p, q, p, q] = eri[p, q, q, p] = strength + strength.T
    eri[p, p, q, q] = 0.4
    strings = random_strings(rng, norb, 3, 36)
    problem = Problem((np.diag(0.3 * np.arange(norb)),) * 2, (eri,) * 3, 0.0, strings, strings)
    check_labelled_roots(problem, LocalComm(), nroots=3)
    result = solved(problem)
    assert result.orbsym.max() < 8 and result.run_record["amplitudes_held"] < problem.size / 10
    hamiltonian = MolecularHamiltonian(problem.h1, problem.eri)
    with pytest.raises(ValueError, match="128 irreps, and the limit is 64"):
        solve(hamiltonian, strings, orbsym=1 << np.arange(norb), comm=LocalComm())


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_only_the_stored_form_is_held_and_saved(tmp_path, ranks):
    inside = (determinant_irreps(CLOSED, CLOSED_LABELS) == 0).reshape(CLOSED.shape)
    stored = np.count_nonzero(np.tril(inside))
    options = {"orbsym": CLOSED_LABELS, "irrep": 0, "spin_sq": 0, "checkpoint": tmp_path / "s"}
    record = on_ranks(ranks, lambda comm: solved(CLOSED, comm, **options).run_record)[0]
    assert record["amplitudes_held"] == sum(record["amplitudes_by_rank"]) == stored
    assert sum(np.load(path).size for path in tmp_path.rglob("block-*.npy")) == stored
    json.dumps(record)


def test_version_2_reads_as_the_manual_says(tmp_path):
    options = {"nroots": 4, "checkpoint": tmp_path / "s"}
    matrices = on_ranks(
        3,
        lambda comm: [r.amplitudes(i) for r in [solved(CLOSED, comm, **options)] for i in range(4)],
    )[0]
    manifest = json.loads((tmp_path / "s" / "manifest.json").read_text())
    folder, found = tmp_path / "s" / manifest["generation"], np.zeros((4, *CLOSED.shape))
    for block in manifest["blocks"]:
        values = iter(np.load(folder / block["file"]))
        index = iter(np.load(folder / block["index"]["file"]).tolist())
        for root in index:
            height, width, sign = next(index), next(index), manifest["signs"][root]
            rows, lengths, columns = (
                [next(index) for _ in range(n)] for n in (height, height, width)
            )
            for b, length in zip(rows, lengths, strict=True):
                for a in columns[:length]:
                    found[root, b, a] = next(values) / (1 if a == b else np.sqrt(2))
                    found[root, a, b] = sign * found[root, b, a]
    assert manifest["version"] == 2 and len(set(manifest["irreps"])) > 1
    np.testing.assert_allclose(found.transpose(0, 2, 1), matrices, rtol=0, atol=1e-15)
    loaded = load_result(tmp_path / "s", comm=LocalComm())
    assert (loaded.irreps.tolist(), loaded.orbsym.tolist()) == (
        manifest["irreps"],
        manifest["orbsym"],
    )
    with pytest.raises(ValueError, match="differs in its irrep"):
        solved(CLOSED, irrep=0, **options)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_guess_of_another_irrep_or_numbering(solver, ranks):
    lowest = np.linalg.eigvalsh(CLOSED.dense())[:3]

    def check(comm):
        cold = solved(CLOSED, comm, nroots=3, solver=solver)
        excited = solved(CLOSED, comm, irrep=int(cold.irreps[0]) ^ 1)
        result = solved(CLOSED, comm, guess=excited, solver=solver)
        assert result.energies == pytest.approx(lowest[:1], abs=1e-8)
        for orbsym in ([0] * 7, CLOSED_LABELS ^ 1):
            other = solved(CLOSED, comm, nroots=3, orbsym=orbsym, tol=1e-7)
            warm = solved(CLOSED, comm, nroots=3, guess=other, solver=solver)
            assert warm.energies == pytest.approx(lowest, abs=1e-8) and warm.matvecs <= 9

    on_ranks(ranks, check)


def test_symmetry_lets_a_job_fit_that_would_not_without(monkeypatch):
    problem, _ = symmetric(0, 12, (6, 6), (1, 1), irreps=8)
    hamiltonian = MolecularHamiltonian(problem.h1, problem.eri, nelec=(6, 6))
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda self: 15_000_000)
    options = {"comm": LocalComm(), "device": "cpu", "tol": 0.1, "spin_sq": 0, "spin_shift": 1.0}
    with pytest.raises(ValueError, match="do not fit"):
        solve(hamiltonian, orbsym=[0] * 12, **options)
    assert solve(hamiltonian, irrep=0, **options).run_record["amplitudes_held"] < 924**2 / 14


def gapped(seed, nelec, rival):
    """Weakly correlated, with orbital 4 so much above the highest that is occupied."""
    rng, norb = np.random.default_rng(seed), 9
    problem, orbsym = symmetric(seed, norb, nelec, (1, 1))
    levels = np.array([-3.0, -2.5, -2.0, -1.0, -1.0 + rival, 1.0, 2.0, 3.0, 4.0])
    eri = 0.3 * problem.eri[0]
    strings = [random_strings(rng, norb, n) for n in nelec]
    return MolecularHamiltonian(np.diag(levels), eri), strings, orbsym


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("nelec", [(4, 4), (4, 3)])
def test_far_sectors_are_ruled_out_on_fewer_strings(device, ranks, nelec, monkeypatch):
    monkeypatch.setattr(screen, "LEAST_DIMENSION", 0)
    places = set()
    for seed, rival in ((0, 1.0), (1, 0.02), (2, 0.3)):
        hamiltonian, strings, _ = gapped(seed, nelec, rival)
        options = {"nroots": 1 + seed % 2, "device": device, "config": GpuConfig(build_threads=1)}
        whole = solve(hamiltonian, *strings, orbsym=[0] * 9, comm=LocalComm(), **options)

        def run(comm, hamiltonian=hamiltonian, strings=strings, options=options):
            return solve(hamiltonian, *strings, comm=comm, **options)

        result = on_ranks(ranks, run)[0]
        assert result.converged and result.energies == pytest.approx(whole.energies, abs=1e-7)
        places |= {search["strings"] for search in result.run_record["searches"]}
    assert "best quarter" in places


def test_a_sector_that_the_fewer_strings_describe_badly_is_searched_whole(monkeypatch):
    """The start is in the wrong sector, and the strings are ranked backwards."""
    hamiltonian, strings, _ = gapped(1, (4, 4), 0.02)
    expected = solve(hamiltonian, *strings, nroots=2, comm=LocalComm())
    ranked = screen.ranked_strings
    monkeypatch.setattr(screen, "LEAST_DIMENSION", 0)
    monkeypatch.setattr(screen, "ranked_strings", lambda *args: ranked(*args)[::-1])
    monkeypatch.setattr("fulqrum_gpu.methods.lowest.guard_guess", lambda *_: None)
    wrong = solve(hamiltonian, *strings, irrep=int(expected.irreps[0]) ^ 1, comm=LocalComm())
    result = solve(hamiltonian, *strings, guess=wrong, comm=LocalComm())
    assert result.energies == pytest.approx(expected.energies[:1], abs=1e-7)
    found = [search for search in result.run_record["searches"] if search["found"]]
    assert found and all(search["strings"] == "all" for search in found)


@pytest.mark.parametrize("heeding_weights", [True, False])
def test_a_state_on_strings_that_the_pspace_lacks_is_found(monkeypatch, heeding_weights):
    """On the best quarter of the strings, the second root is 0.67 hartree too high.

    Either the roots' small leading weights show that, or the deep state found in another sector.
    """
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "check_lowest_roots.py")
    problem = script["hard_problem"](47)
    monkeypatch.setattr(pspace, "SIZE", 40)
    monkeypatch.setattr(screen, "LEAST_DIMENSION", 0)
    if not heeding_weights:
        monkeypatch.setattr(Roots, "crowded", False)
    expected = script["dense_roots"](problem, 3)
    assert solved(problem, nroots=3).energies == pytest.approx(expected, abs=1e-8)
