"""Real MPI and NCCL ranks on this host."""

import os
from pathlib import Path

import pytest
from reference import molecule_like, on_ranks, solved

from fulqrum_gpu import GpuConfig

HERE = Path(__file__).parent
ROUTES = [
    ("cpu", "host_mpi"),
    pytest.param("gpu", "host_mpi", marks=pytest.mark.gpu),
    pytest.param("gpu", "nccl", marks=pytest.mark.gpu),
]


@pytest.fixture
def launch(mpirun, device, backend):
    def run(ranks, program, *args, **options):
        wrapper = [HERE / "on_one_card.py"] * (backend == "nccl")
        return mpirun(ranks, *wrapper, HERE / program, device, backend, *args, **options)

    return run


@pytest.mark.parametrize(("device", "backend"), ROUTES)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6])
def test_every_exchange_on_every_grid(launch, ranks):
    done = launch(ranks, "exchanges_program.py")
    assert done.returncode == 0 and "all agree" in done.stdout, done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES)
@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
def test_lists_of_determinants(launch, ranks):
    done = launch(ranks, "lists_program.py")
    assert done.returncode == 0 and "all agree" in done.stdout, done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_properties_and_orbitals(launch, ranks):
    done = launch(ranks, "properties_program.py")
    assert done.returncode == 0 and "all agree" in done.stdout, done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES)
def test_an_error_on_one_rank_is_raised_on_all(launch):
    done = launch(3, "failure_program.py", "shared")
    assert done.returncode == 0 and "all raised" in done.stdout, done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES[::2])
@pytest.mark.parametrize("fault", ["script", "transport", "killed"])
def test_a_rank_that_cannot_tell_the_others_ends_the_job(launch, fault):
    done = launch(2, "failure_program.py", fault)
    # MPICH's gforker reports a signal in words alone.
    assert done.returncode != 0 or (fault == "killed" and "Killed" in done.stderr)
    assert "survived" not in done.stdout
    assert fault == "killed" or "planted" in done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES)
def test_an_interrupt_on_one_rank_is_raised_on_all(launch):
    done = launch(2, "interrupt_program.py", "anywhere")
    assert done.returncode == 0 and done.stdout.count("all raised") == 2, done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES[::2])
@pytest.mark.parametrize("case", ["held in C", "uncaught", "caught"])
def test_an_interrupt_that_cannot_be_shared_ends_the_job(launch, case):
    done = launch(2, "interrupt_program.py", case, timeout=100)
    cause = {"held in C": "interrupted", "uncaught": "KeyboardInterrupt", "caught": "leaves"}[case]
    assert "survived" not in done.stdout and cause in done.stderr, done.stderr


@pytest.mark.parametrize("ranks", [0, 2])
def test_a_forked_child_gets_an_answer_or_an_error(mpirun, device, ranks):
    done = mpirun(ranks, HERE / "fork_program.py", device)
    assert done.returncode == 0 and "the child answered" in done.stdout, done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES)
def test_fifty_cycles_leak_nothing(launch, device):
    if device == "gpu" and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("it measures the card's free memory, so it must run alone")
    done = launch(2, "cycles_program.py", 50)
    assert done.returncode == 0 and "nothing leaked" in done.stdout, done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES[::2])
def test_a_loop_that_closes_nothing(launch, device):
    if device == "gpu" and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("it measures the card's free memory, so it must run alone")
    ranks, solves = (4, 200) if device == "gpu" else (2, 30)
    done = launch(ranks, "unclosed_program.py", solves)
    assert done.returncode == 0 and "nothing grew" in done.stdout, done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES)
@pytest.mark.parametrize("where", ["transfer", "collective"])
def test_a_stopped_rank_ends_the_job_and_is_named(launch, where):
    done = launch(3, "stopped_program.py", where, timeout=120)
    assert done.returncode != 0 and "survived" not in done.stdout
    assert f"made no progress for 1 s in a {where}" in done.stderr, done.stderr
    assert "No answer from rank 1:" in done.stderr and "FQ_TIMEOUT" in done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES[:1])
def test_by_default_a_rank_may_be_busy_with_its_own_work_but_not_hang_in_ours(launch):
    done = launch(2, "stopped_program.py", "busy", timeout=120)
    assert done.stdout.count("came back") == 2 and "No answer from rank 1:" in done.stderr


@pytest.mark.parametrize(("device", "backend"), ROUTES[:1])
def test_a_rank_that_skips_a_call_is_named(launch):
    done = launch(2, "stopped_program.py", "start", timeout=120)
    assert "survived" not in done.stdout and "No answer from rank 1:" in done.stderr


def test_threads_that_skip_a_call_or_make_different_ones():
    def run(comm):
        result = solved(molecule_like(0, norb=4), comm, device="cpu", config=GpuConfig(timeout=60))
        with pytest.raises(ValueError, match="different calls"):
            result.occupancies() if comm.rank else result.amplitudes()
        result._runtime.team.comm.timeout = 0.1
        if comm.rank == 0:
            with pytest.raises(RuntimeError, match="in vain for rank 1"):
                result.rdms()

    on_ranks(2, run)


def test_after_the_end_of_mpi(mpirun):
    code = """
import pytest
from mpi4py import MPI
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.world import world
with pytest.raises(ValueError, match="COMM_NULL"):
    Team(MPI.COMM_NULL)
team = Team(world())
MPI.Finalize()
team.close()
for call in (world, lambda: Team(MPI.COMM_WORLD)):
    with pytest.raises(ValueError, match="finalised"):
        call()
"""
    done = mpirun(2, "-c", code)
    assert done.returncode == 0 and not done.stderr, done.stderr


def test_importing_starts_neither_mpi_nor_cuda(mpirun):
    code = "import sys; from fulqrum_gpu import *; print({'mpi4py.MPI', 'cupy'} & set(sys.modules))"
    assert mpirun(0, "-c", code).stdout.strip() == "set()"
