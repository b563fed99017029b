"""What is dropped without being closed is freed at once, with no help from the cyclic collector."""

import errno
import gc
import threading
import weakref
from contextlib import suppress

import numpy as np
import pytest
from listed import sample
from reference import molecule_like, solved

from fulqrum_gpu import (
    FullStrsGPUHamiltonian,
    LocalComm,
    TileGPUResidentHamiltonian,
    distributed_primme_eigsh,
    load_result,
    optimize_orbitals,
    pt2,
    selected_ci,
)
from fulqrum_gpu.devices.cpu import CpuDevice
from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.formats import states
from fulqrum_gpu.methods import screen
from fulqrum_gpu.operators.list_tables import ListTables
from fulqrum_gpu.parallel.runtime import Runtime

PROBLEM = molecule_like(0, irreps=2)
HAMILTONIAN, LIST = PROBLEM.hamiltonian(), sample(PROBLEM, 250)
OPTIONS = {"comm": LocalComm(), "device": "cpu", "build_threads": 2}
pytestmark = pytest.mark.filterwarnings("ignore:PT2 of root")


@pytest.fixture(autouse=True)
def freed(monkeypatch, small_pspace):
    """Give a check that all runtimes, vectors and threads since the test began have gone."""
    made, threads = [], set(threading.enumerate())
    monkeypatch.setattr(screen, "LEAST_DIMENSION", 1)

    def watch(owner, name, pick):
        plain = getattr(owner, name)

        def watched(self, *args, **options):
            result = plain(self, *args, **options)
            made.append(weakref.ref(pick(self, result)))
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(Runtime, "__init__", lambda runtime, _: runtime)
    watch(CpuDevice, "empty", lambda _, array: array)
    watch(CpuDevice, "zeros", lambda _, array: array)

    def check(work):
        # numba's compiler leaves cycles that hold its callers' frames.
        work()
        made.clear()
        threads.update(threading.enumerate())
        gc.disable()
        try:
            work()
            for thread in set(threading.enumerate()) - threads:
                thread.join(10)
                assert not thread.is_alive()
            assert made and not {type(alive()) for alive in made} - {type(None)}
        finally:
            gc.enable()

    return check


def use(result):
    result.rdms(rank=2)
    pt2(HAMILTONIAN, result)


@pytest.mark.parametrize("spin_sq", [None, 0, 2])
def test_a_solve(freed, solver, spin_sq):
    freed(lambda: solved(PROBLEM, solver=solver, spin_sq=spin_sq, tol=1e-2, **OPTIONS))


@pytest.mark.parametrize("engine", ["listed", "masked"])
def test_a_list(freed, engine):
    freed(lambda: use(LIST.solve(engine=engine, tol=1e-2, **OPTIONS)))


@pytest.mark.filterwarnings("ignore:the orbitals have not converged")
def test_an_orbital_optimisation_and_what_lies_between_its_roots(freed):
    def work():
        run = optimize_orbitals(HAMILTONIAN, PROBLEM.alpha[:9], max_cycles=1, nroots=2, **OPTIONS)
        run.result.transition_rdms(0, 1, rank=2)
        run.result.overlap(run.result)

    freed(work)


def test_a_solve_that_fails_while_its_tables_are_being_built(freed, monkeypatch):
    def fail(*_):
        raise MemoryError

    def work():
        with suppress(MemoryError):
            LIST.solve(engine="listed", **OPTIONS)

    monkeypatch.setattr(ListTables, "build", fail)
    freed(work)


def test_saved_states(freed, tmp_path):
    def work():
        result = solved(PROBLEM, checkpoint=tmp_path, tol=1e-2, **OPTIONS)
        solved(PROBLEM, guess=result, tol=1e-2, **OPTIONS)
        use(load_result(tmp_path, **OPTIONS))

    freed(work)


def test_a_checkpoint_on_a_full_disk(freed, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(states, "write_block", full)
    freed(lambda: solved(PROBLEM, checkpoint=tmp_path, tol=1e-2, **OPTIONS))


def test_a_selected_ci(freed):
    freed(lambda: selected_ci(HAMILTONIAN, PROBLEM.alpha[:8], accuracy=0.1, **OPTIONS))


@pytest.mark.parametrize("listed", [False, True])
def test_an_operator(freed, listed):
    def refuse(*_):
        raise KeyError

    def work():
        if listed:
            op = FullStrsGPUHamiltonian(HAMILTONIAN, LIST.keys(), **OPTIONS)
        else:
            op = TileGPUResidentHamiltonian(HAMILTONIAN, PROBLEM.alpha, PROBLEM.beta, **OPTIONS)
        op.compute_rdms(op @ np.ones(op.n_local), rank=2)
        if primme_status(gpu=False) is None:
            distributed_primme_eigsh(op, 1, 1e-2, precond_diag_local=op.diag_local)
            with suppress(KeyError):
                distributed_primme_eigsh(op, 1, monitor=refuse)

    freed(work)
