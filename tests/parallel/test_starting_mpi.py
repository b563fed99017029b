"""When and how MPI starts, under the launchers and libraries of real clusters."""

import json

import pytest

WORLD = "from fulqrum_gpu.parallel.world import world; print(type(world()).__name__)"
WITHOUT_MPI = "import sys; sys.modules['mpi4py'] = None\n"
# A library whose MPI_Init aborts, as on a Cray login node.
STAND_IN = """
import os, time, mpi4py, sys, types
class Loader:
    def find_spec(self, name, *_):
        if name == "mpi4py.MPI":
            import importlib.util
            return importlib.util.spec_from_loader(name, self)
    def create_module(self, spec):
        return None
    def exec_module(self, mpi):
        mpi.THREAD_SERIALIZED, mpi.Is_initialized = 2, lambda: False
        mpi.Get_library_version = lambda: os.environ["LIBRARY"]
        mpi.Init_thread = lambda _: time.sleep(float(os.environ.get("WAIT", 0))) or os._exit(99)
        if mpi4py.rc.initialize:
            mpi.Init_thread(2)
sys.meta_path.insert(0, Loader())
"""
COMMAND = "from fulqrum_gpu.cli.main import main; raise SystemExit(main())"
BENCH = "bench", "--generate", "6,3,8", "--device", "cpu", "--no-pyscf", "--replay", 1, "--json"
CRAY = {"LIBRARY": "CRAY MPICH version 8.1.28", "MPICH_GPU_SUPPORT_ENABLED": "1"}


@pytest.mark.parametrize(
    "variables", [{"MV2_COMM_WORLD_SIZE": "4"}, {"SLURM_STEP_NUM_TASKS": "4"}, {"PALS_RANKID": "1"}]
)
def test_a_launcher_that_does_not_match_the_library(mpirun, variables):
    done = mpirun(0, "-c", WORLD, env=variables)
    assert done.returncode == 1 and "does not match the library" in done.stderr
    assert "--single" in done.stderr and "LocalComm()" in done.stderr


@pytest.mark.parametrize("variables", [{"OMPI_COMM_WORLD_SIZE": "2"}, {"PMIX_RANK": "1"}])
def test_without_an_mpi_library(mpirun, variables):
    assert mpirun(0, "-c", WITHOUT_MPI + WORLD).stdout.strip() == "LocalComm"
    done = mpirun(0, "-c", WITHOUT_MPI + WORLD, env=variables)
    assert done.returncode == 1 and "finds no MPI library" in done.stderr
    assert "cray-mpich-abi" in done.stderr and "--single" in done.stderr


@pytest.mark.parametrize(("asked", "level"), [("", "SERIALIZED"), ("multiple", "MULTIPLE")])
def test_the_thread_level_is_serialized_unless_the_user_chooses(mpirun, asked, level):
    code = f"import mpi4py; mpi4py.rc.thread_level = {asked!r}; " * bool(asked) + WORLD
    code += f"; from mpi4py import MPI; print(MPI.Query_thread() == MPI.THREAD_{level})"
    assert mpirun(0, "-c", code).stdout.split() == ["Intracomm", "True"]


def test_doctor_starts_no_mpi_on_a_login_node(mpirun):
    done = mpirun(0, "-c", STAND_IN + COMMAND, "doctor", env=CRAY)
    assert done.returncode == 0 and "not started" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(("tasks", "flags"), [(4, ["--single"]), (1, [])])
def test_a_task_that_works_alone_starts_no_mpi(mpirun, tasks, flags):
    variables = CRAY | {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_STEP_ID": "0"}
    done = mpirun(0, "-c", STAND_IN + COMMAND, *BENCH, *flags, env=variables)
    assert done.returncode == 0 and json.loads(done.stdout)["rows"], done.stderr


@pytest.mark.parametrize("name", ["solve", "plan", "bench", "doctor", "build-primme"])
def test_every_command_takes_single(name, capsys):
    from fulqrum_gpu.cli.main import main

    with pytest.raises(SystemExit) as end:
        main([name, "--single", "--help"])
    assert end.value.code == 0 and ("--single" in capsys.readouterr().out or name == "build-primme")


def test_crays_gpu_switch_without_its_library(mpirun):
    done = mpirun(0, "-c", STAND_IN + WORLD, env=CRAY | {"PALS_RANKID": "0"})
    assert done.returncode == 1 and "libmpi_gtl_cuda.so" in done.stderr
    assert mpirun(0, "-c", STAND_IN + WORLD, env=CRAY).stdout.strip() == "LocalComm"
    done = mpirun(2, "-c", WORLD, env={"MPICH_GPU_SUPPORT_ENABLED": "1"})  # another vendor's
    assert done.returncode == 0 and done.stdout.count("Intracomm") == 2, done.stderr


def test_open_mpi_under_srun_without_pmix_is_explained_before_it_aborts(mpirun):
    variables = {"LIBRARY": "Open MPI v4.1.4", "SLURM_STEP_NUM_TASKS": "2"}
    done = mpirun(0, "-c", STAND_IN + WORLD, env=variables)
    assert done.returncode == 99 and "--mpi=pmix" in done.stderr and "--single" in done.stderr


def test_waiting_for_ranks_that_never_start_mpi_has_an_end(mpirun):
    variables = {"LIBRARY": "", "WAIT": "60", "PMIX_RANK": "0"}
    code = "import fulqrum_gpu as fq; fq.load_result('x', config=fq.GpuConfig(timeout=0.2))"
    done = mpirun(0, "-c", STAND_IN + code, env=variables)
    assert done.returncode == 1 and "wait_for_all_ranks_to_start_mpi" in done.stderr
