import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

# Keeps Open MPI on this host, and lets it run as root with more ranks than cores.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
# Larger cases of what quicker ones test too. They run with --all.
SLOW = (
    "test_every_exchange_on_every_grid[1-cpu",
    "test_every_exchange_on_every_grid[3-cpu",
    "test_every_exchange_on_every_grid[6-cpu",
    "test_lists_of_determinants[1-cpu",
    "test_lists_of_determinants[3-cpu",
    "test_lists_of_determinants[6-cpu",
    "test_orbitals_across_the_words[listed-cpu-128",
    "test_orbitals_across_the_words[masked-cpu-128",
    "test_every_kernel_compiles[100]",
    "test_storages.py::test_packed_blocks[cpu-shape3",
    "test_short_tables.py::test_tiles[case2",
    "test_sqd.py::test_under_mpi",
    "test_a_lowest_state_whose_sign_the_pspace_lacks[primme-cpu",
    "test_a_guess_of_another_irrep_or_numbering[primme-3",
    "test_a_guess_of_another_irrep_or_numbering[davidson-3",
    "test_casscf[cpu-molecule3",
    "test_every_exchange_on_every_grid[2-cpu",
    "test_fifty_cycles_leak_nothing[cpu",
    "test_sqd_batches.py::test_under_mpi[3-exit",
    "test_the_lowest_of_any_symmetry_and_of_each[cpu-mixed-open-4",
    "test_the_lowest_of_any_symmetry_and_of_each[cpu-primme-open-4",
    "test_the_lowest_of_any_symmetry_and_of_each[cpu-primme-closed-4",
    "test_the_lowest_of_any_symmetry_and_of_each[cpu-davidson-closed-4",
    "test_list_solve.py::test_roots[listed-cpu-6",
    "test_list_solve.py::test_roots[masked-cpu-6",
    "test_products_and_density_matrices[masked-cpu-6",
    "test_casscf[cpu-molecule2",
    *(f"test_random_problems_and_layouts[cpu-{seed}]" for seed in range(14, 24)),
    "test_properties_and_orbitals[3-cpu",
    "test_properties_and_orbitals[4-cpu",
    *(f"test_casscf_equals_pyscfs[molecule{case}" for case in (2, 4, 5, 6)),
    "test_gradients_equal_finite_differences[options1",
    "test_gradients_equal_finite_differences[options2",
    "test_on_three_ranks_with_a_disk_that_fills",
    "test_sqd_command.py::test_single_processes_under_mpirun",
)
for name, value in OPEN_MPI.items():
    os.environ.setdefault(name, value)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
)
# Taken before MPI starts in this process, which can add variables that confuse a launcher.
ENVIRONMENT = dict(os.environ)
# A shell starts its background jobs with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except Exception:
        return False


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the larger cases")


def pytest_runtest_setup(item):
    if any(name in item.nodeid for name in SLOW) and not item.config.getoption("--all"):
        pytest.skip("a larger case; --all runs it")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("FULQRUM_GPU_DATA"):
        pytest.skip("FULQRUM_GPU_DATA does not name the folder of public molecules")
    return Path(os.environ["FULQRUM_GPU_DATA"])


@pytest.fixture(scope="session")
def launch_command():
    """Give the words that start Python on n ranks; n = 0 means without a launcher."""
    wheel = Path(sys.executable).parent / "mpiexec.gforker"
    launcher = str(wheel) if wheel.exists() else shutil.which("mpirun")

    def command(n, *python_args):
        if n and launcher is None:
            pytest.skip("no MPI launcher")
        prefix = [launcher, "-n", str(n)] if n else []
        return [*prefix, sys.executable, *map(str, python_args)]

    command.environment = ENVIRONMENT
    return command


@pytest.fixture(scope="session")
def mpirun(launch_command):
    def run(n, *python_args, timeout=300, env=None, cwd=None):
        return subprocess.run(
            launch_command(n, *python_args),
            capture_output=True,
            text=True,
            timeout=timeout,
            stdin=subprocess.DEVNULL,
            env=ENVIRONMENT | (env or {}),
            cwd=cwd,
        )

    return run
