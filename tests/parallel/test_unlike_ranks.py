"""Ranks whose libraries round differently, and choose other eigenvectors."""

import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from checks import check_labelled_roots
from listed import Listed
from reference import hubbard_ring, molecule_like, on_ranks, solved
from rounding import as_fp16
from second_order import dense_sums, matrix_state

from fulqrum_gpu import pt2
from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.methods import draws, perturbation, progress, pspace, search
from fulqrum_gpu.operators import cheap, list_plan

pytestmark = pytest.mark.timeout(120)

RING = hubbard_ring(5, (2, 1), 4.0)
#: Without labels, each pair of the ring's degenerate states lies in one sector.
UNLABELLED = {"orbsym": [0] * 5, "nroots": 3, "device": "cpu"}
_own = threading.local()


def rank():
    return getattr(_own, "rank", 0)


def on_unlike_ranks(n, function):
    def run(comm):
        _own.rank, _own.rng = comm.rank, np.random.default_rng(comm.rank)
        return function(comm)

    return on_ranks(n, run)


def assert_same_bits(found):
    assert len(set(map(pickle.dumps, found))) == 1, found


@pytest.fixture(autouse=True)
def unlike(monkeypatch):
    """The other ranks' functions are off by far more than rounding, so that any use shows."""
    monkeypatch.setattr(pspace, "SIZE", 12)

    def off(values):
        return values * (1 + 1e-7 * _own.rng.normal(size=np.shape(values)))

    def eigenpairs(found):
        values, vectors = found
        for i in np.flatnonzero(np.diff(values) < 1e-8):
            vectors[:, i : i + 2] = vectors[:, i : i + 2] @ [[0.6, 0.8], [-0.8, 0.6]]
        return off(values), off(vectors) * _own.rng.choice([-1, 1], len(values))

    def factors(found):
        signs = _own.rng.choice([-1, 1], len(found[1]))
        return off(found[0]) * signs, off(found[1]) * signs[:, None]

    def change(owner, name, how):
        plain = getattr(owner, name)

        def changed(*args, **options):
            return how(plain(*args, **options)) if rank() else plain(*args, **options)

        monkeypatch.setattr(owner, name, changed)

    change(np.linalg, "eigh", eigenpairs)
    change(np.linalg, "qr", factors)
    for name in ("cholesky", "inv", "norm", "cond"):
        change(np.linalg, name, off)
    change(cheap, "scale_factor", lambda factor: 2 * factor)
    return change


@pytest.mark.parametrize("solver", ["davidson", "mixed", "primme"])
def test_degenerate_roots(monkeypatch, solver):
    if solver == "primme" and primme_status(gpu=False):
        pytest.skip("PRIMME is not built")
    options = {"precision" if solver == "mixed" else "solver": solver, **UNLABELLED}
    as_fp16(monkeypatch)
    found = on_unlike_ranks(2, lambda comm: check_labelled_roots(RING, comm, **options))
    assert_same_bits(found)
    assert np.ptp(found[0][0][:2]) < 1e-10


def test_a_stall_and_the_depth_of_a_search(monkeypatch, unlike):
    """One rank would end each of them at once."""
    monkeypatch.setattr(progress, "_PATIENCE", 8)
    unlike(progress.StallDetector, "stalled", lambda _: True)
    unlike(search.Roots, "depth", lambda _: 1.0)
    problem = molecule_like(1, 5, (2, 2))

    def run(comm):
        with solved(problem, comm, tol=1e-9, solver="davidson", device="cpu") as result:
            assert result.converged and result.run_record["searches"]
            return result.energies, result.matvecs

    found = on_unlike_ranks(2, run)
    assert_same_bits(found)
    assert found[0][0] == pytest.approx(np.linalg.eigvalsh(problem.dense())[0], abs=1e-10)


def test_the_engine_of_a_list(unlike):
    unlike(list_plan.ListPlanner, "_product_work", lambda work: 1e-9 * work)
    case = Listed(RING, np.arange(5, RING.size))

    def run(comm):
        with case.solve(comm, device="cpu") as result:
            return result.run_record["engine"], result.energies[0]

    found = on_unlike_ranks(2, run)
    assert_same_bits(found)
    assert found[0] == ("listed", pytest.approx(np.linalg.eigvalsh(case.dense)[0], abs=1e-8))


@pytest.mark.filterwarnings("ignore:PT2 of root")
def test_a_sampled_correction(monkeypatch, unlike):
    unlike(draws, "on_ladder", lambda rate: 4 * rate)
    unlike(perturbation._Estimate, "totals", lambda totals: totals * (1 + 1e-7))
    for name, value in (("CHEAP_STRINGS", 0), ("CHEAP_SUBSPACES", 0), ("PILOT_STRINGS", 8)):
        monkeypatch.setattr(perturbation, name, value)
    problem = molecule_like(0, 8, (4, 0))
    state = np.array([[1.0], [0.1]]), problem.alpha[:2], problem.beta
    exact = dense_sums(problem, problem.dense(), *state)[1]

    def run(comm):
        return pt2(problem.hamiltonian(), matrix_state(*state), error=1, comm=comm, device="cpu")

    found = on_unlike_ranks(2, run)
    assert_same_bits(found)
    assert 0 < abs(found[0].correction - exact) < 5 * found[0].correction_error


def test_an_all_reduce_that_rounds_differently_on_each_rank(mpirun):
    """MPICH's does with these settings; other libraries ignore them."""
    settings = {
        "MPIR_CVAR_IALLREDUCE_DEVICE_COLLECTIVE": "0",
        "MPIR_CVAR_IALLREDUCE_INTRA_ALGORITHM": "tsp_recexch_multiple_buffer",
        "MPIR_CVAR_IALLREDUCE_RECEXCH_KVAL": "3",
    }
    done = mpirun(3, Path(__file__).with_name("unequal_sums_program.py"), env=settings)
    assert done.returncode == 0 and "all agree" in done.stdout, done.stderr
