"""solve(determinants=), against dense matrices."""

import json
import warnings

import numpy as np
import pytest
from listed import Listed, cases, check_roots, close, in_two_parts, of_pairs, sample
from reference import Problem, molecule_like, on_ranks, random_strings, solved, symmetric

from fulqrum_gpu import GpuConfig, LocalComm, load_result, selected_ci, solve, spin_complete
from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.operators import list_plan
from fulqrum_gpu.parallel.runtime import Runtime

SOLVERS = ["davidson"] + ["primme"] * (primme_status(gpu=False) is None)


@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
def test_roots(ranks, engine, device):
    for turn, case in enumerate(cases().values()):
        options = {"engine": engine, "device": device, "nroots": 3 if ranks < 6 else 1}
        options["solver"] = SOLVERS[(turn + ranks) % len(SOLVERS)]
        record, *_ = on_ranks(ranks, lambda comm, c=case, o=options: check_roots(c, comm, **o))
        assert (record["engine"], record["dimension"]) == (engine, case.size)
        json.dumps(record)


def test_one_irrep(engine, device):
    case, orbsym = cases()["restricted"], symmetric(1, 6, (3, 3))[1]
    options = {"engine": engine, "device": device, "orbsym": orbsym}
    record, _ = on_ranks(2, lambda comm: check_roots(case, comm, irrep=1, **options))
    assert record["amplitudes_held"] < case.size / 2
    with pytest.raises(ValueError, match="the list has no determinant of irrep"):
        of_pairs(case.problem, [(7, 7), (11, 11)]).solve(irrep=1, **options)


@pytest.mark.parametrize(("nelec", "spin_sq"), [((3, 3), 0), ((3, 3), 2), ((3, 2), 3.75)])
def test_spin_is_exact_on_a_completed_list(nelec, spin_sq, engine, device):
    problem = molecule_like(0, nelec=nelec)
    few = sample(problem, 40)
    case = of_pairs(problem, zip(*spin_complete(few.alpha, few.beta), strict=True))
    spins, basis = np.linalg.eigh(case.spin_square())
    basis = basis[:, abs(spins - spin_sq) < 1e-9]
    options = {"spin_sq": spin_sq, "spin_shift": 1, "nroots": 2, "tol": 1e-8, "device": device}

    def run(comm):
        with case.solve(comm, engine, **options) as result:
            close(result.energies, np.linalg.eigvalsh(basis.T @ case.dense @ basis)[:2], 1e-10)
            close(result.spin_square, spin_sq, 1e-10)

    on_ranks(2, run)


def test_a_spin_that_the_list_does_not_span():
    with pytest.warns(RuntimeWarning, match="S\\^2 is 1 for root 0.*spin_complete"):
        of_pairs(molecule_like(0), [(7, 11)]).solve(spin_sq=0).close()


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_lower_state_that_is_not_linked_to_the_lowest_determinant(solver, device):
    """That one is alone, and so exact at once. The others gain their energy only together."""
    h1 = np.diag([0.0] * 3 + [0.2] * 7)
    h1[3:, 3:] -= 0.11 * (1 - np.eye(7))
    h1[0, 3] = h1[3, 0] = h1[1, 3] = h1[3, 1] = h1[2, 3] = h1[3, 2] = 0.01  # no symmetry
    strings = random_strings(None, 10, 2), random_strings(None, 10, 1)
    problem = Problem((h1, h1), (np.zeros((10,) * 4),) * 3, 0.0, *strings)
    high = [(a, b) for a in problem.alpha for b in problem.beta if not (a | b) & 7]
    case = of_pairs(problem, [(3, 1), *high])
    with case.solve(solver=solver, device=device) as result:
        assert result.energies[0] < -0.5
        close(result.energies, np.linalg.eigvalsh(case.dense)[:1], 1e-8)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("gap", [1e-3, 0.3])
def test_a_lowest_state_on_unlinked_determinants_of_high_diagonal(gap, solver, device):
    case = in_two_parts(gap)
    with case.solve(solver=solver, device=device) as result:
        assert result.converged
        close(result.energies, np.linalg.eigvalsh(case.dense)[:1], 1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_the_lowest_roots_of_sparse_lists(seed):
    problem = molecule_like(seed, 7, (3, 3), exchange=0.05 * (seed % 3), irreps=1 + seed % 2)
    places = np.random.default_rng(seed).choice(problem.size, 60 + 20 * seed, replace=False)
    case = Listed(problem, np.sort(places))
    with case.solve(nroots=2, device="cpu", solver=SOLVERS[seed % len(SOLVERS)]) as result:
        close(result.energies, np.linalg.eigvalsh(case.dense)[:2], 1e-7)


def start_of(run, guess):
    """The state that a guess becomes: one product judges it, and none is left to improve it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with run(guess=guess, max_matvecs=1, solver="davidson") as result:
            return result.amplitudes()


@pytest.mark.parametrize("spin_sq", [0, 2])
def test_guesses_pass_between_lists_and_products(spin_sq, tmp_path, device):
    problem = molecule_like(1, irreps=2)
    few = sample(problem, 130)
    case = of_pairs(problem, zip(*spin_complete(few.alpha, few.beta), strict=True))
    options = {"spin_sq": spin_sq, "spin_shift": 1, "device": device}

    def run(comm):
        with solved(problem, comm, **options) as product, case.solve(comm, **options) as listed:
            assert product.determinants is None
            whole, part = product.amplitudes().T.ravel(), listed.amplitudes()
            product.save(tmp_path / "product")
            listed.save(tmp_path / "list")
            for guess in (product, tmp_path / "product"):
                start = start_of(lambda **more: case.solve(comm, **options, **more), guess)
                assert start @ whole[case.places] > 0.999 * np.linalg.norm(whole[case.places])
            for guess in (listed, tmp_path / "list"):
                start = start_of(lambda **more: solved(problem, comm, **options, **more), guess)
                assert start.T.ravel() @ case.padded(part) > 0.999
            with few.solve(comm, guess=listed, device=device) as smaller:
                close(smaller.energies, np.linalg.eigvalsh(few.dense)[:1], 1e-8)

    on_ranks(2, run)


def test_a_list_serves_as_a_guess_of_selected_ci():
    problem = molecule_like(1)
    options = {"comm": LocalComm(), "device": "cpu", "accuracy": 1e-8}
    with (
        sample(problem, 100).solve(device="cpu") as guess,
        selected_ci(problem.hamiltonian(), problem.alpha, guess=guess, **options) as run,
    ):
        close(run.energies, np.linalg.eigvalsh(problem.dense())[:1], 1e-8)


def test_saved_states_open_on_other_ranks(tmp_path, engine, device):
    case = cases()["restricted"]

    def described(result):
        rdms = result.rdms(2, rank=2, spin_summed=True)[1]
        return result.energies, *result.determinants, *map(result.amplitudes, range(3)), rdms

    def save(comm):
        with case.solve(comm, nroots=3, device=device) as result:
            result.save(tmp_path / "s")
            return described(result)

    def load(comm):
        options = {"comm": comm, "device": device, "config": GpuConfig(engine=engine)}
        with load_result(tmp_path / "s", **options) as result:
            return described(result)

    for saved, loaded in zip(on_ranks(3, save)[0], on_ranks(2, load)[1], strict=True):
        close(loaded, saved, 1e-14)
    assert json.loads((tmp_path / "s" / "manifest.json").read_text())["version"] == 3
    (listing,) = (tmp_path / "s").glob("*/determinants.npy")
    listing.write_bytes(listing.read_bytes()[:-1] + b"\1")
    with pytest.raises(ValueError, match=r"determinants\.npy is damaged"):
        load(LocalComm())


def test_checkpoints(tmp_path, device):
    case, options = cases()["unrestricted"], {"checkpoint": tmp_path / "c", "device": device}
    with pytest.warns(RuntimeWarning, match="not converged"):
        case.solve(max_matvecs=5, **options).close()
    on_ranks(3, lambda comm: check_roots(case, comm, nroots=1, **options))
    with case.solve(**options) as again:
        assert again.converged and again.matvecs <= 2
    with pytest.raises(ValueError, match="differs in its determinants"):
        Listed(case.problem, np.delete(case.places, 5)).solve(**options)
    with pytest.raises(ValueError, match="differs in its determinants"):
        strings = sorted(set(case.alpha)), sorted(set(case.beta))
        solve(case.hamiltonian(), *strings, comm=LocalComm(), **options)


def test_every_form_of_a_list_gives_the_same():
    case = cases()["one row"]
    texts = [[f"{s:06b}" for s in spin] for spin in (case.alpha, case.beta)]
    for given in (texts, np.array(texts), case.keys().T, (iter(case.alpha), tuple(case.beta))):
        with solve(case.hamiltonian(), determinants=given, comm=LocalComm()) as result:
            close(result.energies, np.linalg.eigvalsh(case.dense)[:1], 1e-8)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"determinants": ([7, 11], [7])}, "unequal lengths: 2 alpha strings and 1 beta"),
        ({"determinants": ([7, 7, 7], [7, 3, 11])}, "beta .* at index 1: mixed electron counts"),
        ({"determinants": ([7], [7]), "alpha_strs": [7]}, "both strings .* and determinants"),
        ({"determinants": ([7], [7]), "beta_strs": [7]}, "both strings .* and determinants"),
        ({"determinants": ([], [])}, "empty"),
        ({"determinants": [(7, 7), (7, 11), (11, 7)]}, r"tuple\(zip\(\*pairs\)\)"),
        ({"determinants": ["000111001011"] * 2}, r"\[s\[6:\] for s in strings\], \[s\[:6\]"),
        ({"determinants": ([7], [7], [1.0])}, r"but has 3 item\(s\)$"),
        ({"determinants": ({7, 11}, [7, 11])}, "a set has no order"),
        ({"determinants": "dets.txt"}, "read_determinants"),
        ({"determinants": (7, 7)}, "must be a sequence"),
        ({"determinants": ([7], [7]), "nroots": 2}, "exceeds the dimension, 1"),
        ({"determinants": ([7], [7]), "precision": "mixed"}, "list of determinants has no cheap"),
        ({"determinants": (np.broadcast_to(7, 2**31),) * 2}, "the limit is 2,147,483,647"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        solve(cases()["restricted"].hamiltonian(), comm=LocalComm(), **arguments)


@pytest.mark.parametrize("other", [[11, 7], [7, 13]])
def test_ranks_with_different_lists_are_refused(other):
    def refused(comm):
        beta = [7, 11] if comm.Get_rank() else other
        with pytest.raises(ValueError, match=r"different determinants; each rank .* whole list"):
            solve(cases()["restricted"].hamiltonian(), determinants=([7, 11], beta), comm=comm)

    on_ranks(2, refused)


def test_paired_strings_get_a_hint():
    case = cases()["restricted"]
    with pytest.warns(UserWarning) as caught:
        solve(case.hamiltonian(), case.alpha, case.beta, comm=LocalComm()).close()
    assert sum("determinants=(alpha, beta)" in str(w.message) for w in caught) == 1
    with pytest.warns(UserWarning) as caught:
        solve(case.hamiltonian(), case.alpha, case.beta[1:], comm=LocalComm()).close()
    assert not any("determinants=" in str(w.message) for w in caught)


def test_memory_decides_where_the_cheaper_engine_does_not_fit(monkeypatch):
    case = sample(molecule_like(0, 8, (4, 4)), 150)
    monkeypatch.setattr(list_plan, "LINK_WORK", 1e9)

    def leave(n_bytes):
        def measure(runtime):
            runtime.least_free = n_bytes
            return 1 << 30

        monkeypatch.setattr(Runtime, "measure_memory", measure)

    leave(100_000)
    with case.solve(device="cpu") as result:
        assert result.run_record["reasons"]["engine"] == "the masked engine does not fit in memory"
        close(result.energies, np.linalg.eigvalsh(case.dense)[:1], 1e-8)
    with pytest.raises(ValueError, match=r"with the masked engine, .* do not fit"):
        case.solve(engine="masked", device="cpu")
    leave(1000)
    with pytest.raises(ValueError, match="150 determinants do not fit on 1 rank"):
        case.solve(engine="listed", device="cpu")
