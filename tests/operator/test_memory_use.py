"""Tables built in small batches, their sizes as the plan judges them, and jobs that cannot fit."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from checks import check, check_labelled_roots
from reference import on_ranks, random_problem, symmetric

from fulqrum_gpu import GpuConfig, LocalComm, MolecularHamiltonian, solve
from fulqrum_gpu.devices import cpu_mixed
from fulqrum_gpu.model import memory
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.operators.plan import Machine, Need, choose_layout
from fulqrum_gpu.operators.whole import whole_demand, whole_operator
from fulqrum_gpu.parallel.options import check_options
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.tables import families, merging, mixed, observables, panels, pieces, room
from fulqrum_gpu.tables.workers import Workers


@pytest.fixture
def small_batches(monkeypatch):
    for module, name, size in [
        (families, "_PASS_ENTRIES", 4),
        (pieces, "_BATCH_ELEMENTS", 300),
        (merging, "_MERGED_AT_ONCE", 7),
        (panels, "_LEAST_ELEMENTS", 1),
        (mixed, "_BATCH_LINKS", 40),
        (mixed, "_BATCH_INTEGRALS", 100),
        (observables, "_SEGMENT", 8),
        (cpu_mixed, "_BATCH_STEPS", 3),
    ]:
        monkeypatch.setattr(module, name, size)


@pytest.mark.parametrize("counts", [(50, 7), (7, 50), (1, 70)])
def test_small_batches_give_the_same_operator(small_batches, device, counts):
    check(random_problem(3, 8, (4, 4), counts, "fourfold"), device=device, build_threads=2)


@pytest.mark.parametrize(("counts", "ranks"), [((40, 14), 2), ((2, 60), 1), ((60, 1), 1)])
def test_small_batches_give_the_same_roots_and_spin(small_batches, device, counts, ranks):
    problem, _ = symmetric(1, 8, (4, 4), counts, irreps=2)
    on_ranks(ranks, lambda comm: check_labelled_roots(problem, comm, device=device))
    with solve(problem.hamiltonian(), problem.alpha, problem.beta, device=device) as result:
        state = result.amplitudes().T.ravel()
        assert result.spin_square[0] == pytest.approx(state @ problem.spin_square() @ state)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("counts", [(1500, 3), (1, 1500), (800, 800)])
def test_the_plan_foresees_the_bytes_of_the_tables(device, counts, sparse):
    hamiltonian, strings = generated_problem(16, 5, 1500)
    if sparse:  # Hubbard's ring, nearly all of whose same-spin elements vanish
        hop, eri = -np.roll(np.eye(16), 1, 0), np.zeros((16,) * 4)
        eri[(range(16),) * 4] = 4.0
        hamiltonian = MolecularHamiltonian(hop + hop.T, eri)
    some = {n: replace(strings, words=strings.words[:n]) for n in counts}
    runtime = Runtime({"comm": LocalComm(), "device": device})
    with runtime.active():
        spins = some[counts[0]], some[counts[1]]
        operator = whole_operator(runtime, hamiltonian, spins)
    runtime.close()
    planned = operator.source.tiling.forecast.tables
    assert planned == pytest.approx(operator.terms.tables.nbytes, rel=0.25)


def test_a_gpu_job_is_checked_against_the_host_too():
    hamiltonian, strings = generated_problem(16, 5, 1500)
    subspace = Subspace((strings, strings), None, Workers(1))
    demand = whole_demand(subspace, hamiltonian, subspace.orbsym)
    machine = Machine([[0]], 1 << 30, "nccl", check_options(1, {"config": GpuConfig()}))
    need = Need.of(choose_layout(demand, machine)[0], demand, machine)
    assert need.device["tables"][0] < need.on_host < need.device["vectors"][0]
    choose_layout(
        demand, replace(machine, free_bytes=need.on_device, host=memory.Room(need.on_host))
    )
    with pytest.raises(ValueError, match=rf"\({need.on_host} bytes\) of host memory"):
        choose_layout(demand, replace(machine, host=memory.Room(need.on_host - 1)))


def test_a_table_that_outgrows_the_host_is_refused_on_every_rank(monkeypatch):
    problem = random_problem(0, 8, (4, 4))
    hamiltonian = problem.hamiltonian()
    monkeypatch.setattr(room, "LARGE", 20_000)
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 10_000)

    def refused(comm):
        with pytest.raises(ValueError, match="cannot fit in memory"):
            solve(hamiltonian, problem.alpha, problem.beta, comm=comm, device="cpu")

    on_ranks(2, refused)


UNDER_A_LIMIT = """
import resource
from fulqrum_gpu import LocalComm, solve
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.model.strings import all_strings

hamiltonian, few = generated_problem(17, 8, 40)
many = all_strings(17, 8)
options = {"comm": LocalComm(), "device": "cpu", "build_threads": 4}
pages = int(open("/proc/self/statm").read().split()[0])
limit = pages * resource.getpagesize() + 450 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
print(solve(hamiltonian, few, **options).converged)
try:
    solve(hamiltonian, many, few.words[:1], **options)
except ValueError as error:
    print(error)
"""


def test_under_ulimit_v_a_job_runs_or_is_refused_by_name():
    done = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT], capture_output=True, text=True)
    assert re.fullmatch(r"True\n.* do not fit .*ulimit -v.*\n", done.stdout), (
        done.stdout + done.stderr
    )
