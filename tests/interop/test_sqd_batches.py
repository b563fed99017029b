"""Dealing a batch to the ranks, and what is kept between calls."""

import json
import multiprocessing
import threading
from pathlib import Path

import numpy as np
import pytest
from reference import on_ranks

pytest.importorskip("qiskit_addon_sqd")
from interop.sqd_cases import NORB, SUBSPACES, integrals
from qiskit_addon_sqd import fermion

from fulqrum_gpu import GpuConfig, LocalComm
from fulqrum_gpu.devices.cpu import CpuDevice
from fulqrum_gpu.interop import batch, sqd
from fulqrum_gpu.interop.dealing import deal
from fulqrum_gpu.operators.plan import DoesNotFit


def close(found, expected, atol=1e-8):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def solved(comm=None, subspaces=SUBSPACES, tensors=None, **options):
    options = {"device": "cpu", "comm": comm or LocalComm()} | options
    return sqd.solve_sci_batch(subspaces, *(tensors or integrals()), NORB, (3, 3), **options)


def energies(*args, **options):
    return [result.energy for result in solved(*args, **options)]


@pytest.fixture(scope="module")
def expected():
    return fermion.solve_sci_batch(SUBSPACES, *integrals(), NORB, (3, 3), tol=1e-13)


@pytest.fixture
def solves(monkeypatch):
    """For each solve that has ended: its runtime, its determinants, and whether it had a start."""
    seen, real = [], batch.lowest_states

    def watched(runtime, hamiltonian, strings, settings, guess):
        solution = real(runtime, hamiltonian, strings, settings, guess=guess)
        seen.append((runtime, len(strings[0]) * len(strings[1]), guess is not None))
        return solution

    monkeypatch.setattr(batch, "lowest_states", watched)
    sqd.release(LocalComm())
    return seen


@pytest.mark.parametrize(
    ("sizes", "ranks", "owners"),
    [
        ([10], 4, [None]),
        ([10, 10, 10], 4, [0, 1, 2]),
        ([500, 900, 400], 2, [1, 0, 1]),
        ([10**6, 10**6], 8, [None, None]),
        ([10, 10**6, 10], 2, [0, None, 1]),
        ([], 2, []),
    ],
)
def test_the_deal(sizes, ranks, owners):
    assert deal(sizes, ranks, 100.0) == owners


def test_a_bad_subspace_is_named():
    with pytest.raises(ValueError, match=r"ci_strings\[1\]: .*electrons"):
        solved(subspaces=[SUBSPACES[0], ([1], [1])])


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_dealt_results_equal_the_default_solvers(expected, solves, device, ranks):
    every = on_ranks(ranks, lambda comm: solved(comm, device=device))
    assert [runtime.team.size for runtime, _, _ in solves] == [1] * len(SUBSPACES)
    for results in every:
        for ours, theirs in zip(results, expected, strict=True):
            close(ours.energy, theirs.energy)
            close(ours.orbital_occupancies, theirs.orbital_occupancies, 1e-5)
            close(ours.rdm2, theirs.rdm2, 1e-4)
            close(abs(np.vdot(ours.sci_state.amplitudes, theirs.sci_state.amplitudes)), 1)
    assert not np.shares_memory(every[0][0].rdm2, every[1][0].rdm2)


def test_a_given_grid_is_used(expected, solves):
    close(on_ranks(2, lambda c: energies(c, process_grid=(1, 2)))[1], [r.energy for r in expected])
    assert [runtime.team.size for runtime, _, _ in solves] == [2] * 2 * len(SUBSPACES)


def test_what_does_not_fit_one_rank_is_solved_by_all(expected, solves, monkeypatch):
    watched = batch.lowest_states

    def tight(runtime, hamiltonian, strings, settings, guess):
        scarce.now = runtime.team.size == 1 and len(strings[0]) == 50
        return watched(runtime, hamiltonian, strings, settings, guess)

    scarce = threading.local()
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda _: 1000 if scarce.now else 10**9)
    monkeypatch.setattr(batch, "lowest_states", tight)
    close(on_ranks(2, energies), [[r.energy for r in expected]] * 2)
    assert [size for runtime, size, _ in solves if runtime.team.size == 2] == [2500, 2500]
    with pytest.raises(DoesNotFit):
        solved()


def test_warm_starts_pass_between_dealt_and_shared_solves(expected, solves):
    def run(comm):
        return [energies(comm, part) for part in (SUBSPACES[:2], SUBSPACES[3:4], SUBSPACES[:2])]

    for first, second, third in on_ranks(2, run):
        close(first + second + third, [expected[n].energy for n in (0, 1, 3, 0, 1)])
    kinds = [(runtime.team.size, warm) for runtime, _, warm in solves]
    assert kinds == [(1, False)] * 2 + [(2, True)] * 2 + [(1, True)] * 2


def test_a_start_too_large_for_one_rank_is_left_out(expected, solves, monkeypatch):
    monkeypatch.setattr(batch, "_START_SHARE", 0)
    found = on_ranks(2, lambda comm: [energies(comm, SUBSPACES[:2]) for _ in range(2)])
    close(found[1][1], [r.energy for r in expected[:2]])
    assert not any(warm for _, _, warm in solves)


@pytest.mark.parametrize(
    ("differing", "cause"),
    [
        ({"subspaces": SUBSPACES[::-1]}, "alpha strings"),
        ({"tol": 1e-6}, "tol .1e-10 and 1e-06"),
        ({"spin_sq": 0}, "spin_sq"),
        ({"warm_start": False}, "warm_start"),
        ({"root": 1}, "root"),
        ({"irrep": (7, 7)}, "irrep"),
    ],
)
def test_ranks_with_different_batches_all_raise(differing, cause):
    def run(comm):
        with pytest.raises(ValueError, match=f"different.*{cause}"):
            solved(comm, **(differing if comm.rank else {}))

    on_ranks(2, run)


def test_an_error_in_one_dealt_solve_reaches_all(expected, monkeypatch):
    real = batch.lowest_states

    def failing(runtime, hamiltonian, strings, settings, guess):
        if len(strings[0]) == 12:
            raise FloatingPointError("the cause")
        return real(runtime, hamiltonian, strings, settings, guess=guess)

    def run(comm):
        with pytest.raises(FloatingPointError, match="the cause"):
            solved(comm)
        return energies(comm, SUBSPACES[:2])

    monkeypatch.setattr(batch, "lowest_states", failing)
    close(on_ranks(3, run), [[r.energy for r in expected[:2]]] * 3)


@pytest.mark.parametrize(("ranks", "ending"), [(2, "finalize"), (3, "exit")])
def test_under_mpi(expected, mpirun, ranks, ending):
    program = Path(__file__).with_name("batch_program.py")
    done = mpirun(ranks, program, ending, env={"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0 and not done.stderr, done.stderr
    every = [*map(json.loads, done.stdout.splitlines())]
    assert len(every) == ranks
    for seen in every:
        close(
            [seen[call] for call in ("cold", "warm", "after")], [[r.energy for r in expected]] * 3
        )
        assert seen["ranks"] == [1] and seen["warnings"] == len(SUBSPACES) - 1  # one is dense
        assert seen["error"].startswith("ValueError") and "no number" in seen["error"]
        assert seen["interrupt"].startswith("KeyboardInterrupt")
        assert seen["kept"] and seen["closed"] == [True, False]


def test_the_runtime_lasts_while_the_options_do(solves, monkeypatch, device):
    def runtime(**options):
        solved(subspaces=SUBSPACES[2:3], device=device, **options)
        return solves[-1][0]

    first = runtime()
    assert runtime(warm_start=False, tol=1e-8) is first and not first.executor.buffers
    monkeypatch.setenv("FQ_BUILD_THREADS", "3")
    second = runtime()
    assert first.closed and second.workers.count == 3
    assert runtime(config=GpuConfig(build_threads=3)) is second
    with pytest.raises(ValueError, match="tol"):
        runtime(tol=-1)
    third = runtime()
    assert second.closed and not third.closed
    sqd.release(LocalComm())
    assert third.closed
    runtime()
    assert not solves[-1][2]


def test_ranks_renew_the_runtime_together(expected, solves):
    def run(comm):
        found = energies(comm, SUBSPACES[:1])
        found += energies(comm, SUBSPACES[:1])
        return found + energies(comm, SUBSPACES[:1], build_threads=3 * comm.rank)

    close(on_ranks(2, run), np.full((2, 3), expected[0].energy))
    assert len({runtime for runtime, _, _ in solves}) == 4


def test_integrals_that_change_in_place_are_noticed(expected):
    h1, eri = integrals()
    close(energies(None, SUBSPACES[:1], (h1, eri)), expected[0].energy)
    h1 += np.eye(NORB)
    close(energies(None, SUBSPACES[:1], (h1, eri)), expected[0].energy + 6)
    eri[0, 1, 2, 3] = np.nan
    for _ in range(2):
        with pytest.raises(ValueError, match="non-finite"):
            solved(None, SUBSPACES[:1], (h1, eri))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_makes_its_own_runtime(expected):
    before = energies()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        close([before, pool.apply(energies), energies()], [[r.energy for r in expected]] * 3)
