"""What the command imports and starts, and how it ends."""

import json
from pathlib import Path

import pytest

WATER = Path(__file__).resolve().parents[2] / "examples" / "water"
SOLVE = "solve", "--fcidump", WATER / "fcidump.txt", "--alpha-dets", WATER / "alpha.txt", "--json"
LISTING = """
import atexit, sys
from fulqrum_gpu.cli import main
def listed(real=main.main):
    atexit.register(lambda: print(*sys.modules, end=""))
    return real()
main.main = listed
main.run_and_exit()
"""


@pytest.mark.parametrize("variables", [{}, {"FQ_DIST_BACKEND": "host_mpi"}])
def test_a_lone_solve_imports_what_it_uses_and_loses_no_output(mpirun, variables):
    done = mpirun(
        0, "-c", LISTING, *SOLVE, env=variables | {"PYTHONUNBUFFERED": "", "MPI_HOME": "/"}
    )
    assert done.returncode == 0, done.stderr
    report, modules = (line.split() for line in done.stdout.splitlines())
    energy = float((WATER / "energy.txt").read_text())
    assert json.loads(" ".join(report))["energies"] == pytest.approx([energy], abs=1e-8)
    assert "mpi4py.MPI" not in modules
    assert not {"fulqrum_gpu.cli.bench", "fulqrum_gpu.cli.doctor", "scipy.sparse"} & set(modules)


def test_the_command_starts_without_scipys_blas(mpirun):
    code = "import sys, fulqrum_gpu.cli.solve; print('scipy.linalg' in sys.modules)"
    assert mpirun(0, "-c", code).stdout == "False\n"


def test_the_quick_ending_keeps_the_status(mpirun):
    assert mpirun(0, "-m", "fulqrum_gpu", *SOLVE, "--max-matvecs", 2).returncode == 3
    assert mpirun(0, "-m", "fulqrum_gpu", *SOLVE, "--device").returncode == 2


@pytest.mark.parametrize("variable", ["PMIX_RANK", "PMI_FD", "PALS_RANKID"])
def test_a_launcher_that_gives_no_rank_count_is_noticed(mpirun, variable):
    code = "from fulqrum_gpu.parallel.job import may_have_peers; print(may_have_peers())"
    assert mpirun(0, "-c", code, env={variable: "0"}).stdout == "True\n"
