"""What the package needs of mpi4py beside qiskit-addon-sqd, and of threadpoolctl."""

import importlib.util
import os
import sys
import tomllib
from pathlib import Path

import pytest
import scipy.linalg  # noqa: F401  for its BLAS
from packaging.requirements import Requirement
from threadpoolctl import threadpool_info, threadpool_limits

from fulqrum_gpu.interop.sqd_import import JOB_VARIABLES, addon_warning, explaining_missing_mpi
from fulqrum_gpu.tables.workers import _blas, limiting_blas

ADDON = importlib.util.find_spec("qiskit_addon_sqd")
needs_addon = pytest.mark.skipif(ADDON is None, reason="no qiskit-addon-sqd")
needs_wheel = pytest.mark.skipif(
    importlib.util.find_spec("mpi4py._mpiabi") is None, reason="mpi4py is linked to one library"
)
PROGRAM = """
import os, sys
from fulqrum_gpu.interop.sqd_import import addon_warning
print(addon_warning())
assert not {"qiskit_addon_sqd", "jax", "mpi4py.MPI"} & set(sys.modules)
try:
    import fulqrum_gpu.interop.sqd
except RuntimeError as error:
    print(error)
del os.environ["SLURM_NTASKS"]
import fulqrum_gpu.interop.sqd
"""


@needs_addon
@needs_wheel
def test_a_job_without_an_mpi_library_is_told_a_remedy_that_works(mpirun, tmp_path):
    job = {"SLURM_NTASKS": "1", "MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    done = mpirun(0, "-c", PROGRAM, env=job)
    assert done.returncode == 0, done.stderr
    warning, error = done.stdout.splitlines()
    assert warning == error
    for words in ("no MPI library", "pip install mpich", "env -u SLURM_NTASKS"):
        assert words in error


@needs_addon
def test_the_variables_are_the_addons():
    source = (Path(ADDON.origin).parent / "processes.py").read_text()
    assert all(f'"{name}"' in source for name in JOB_VARIABLES)


def test_no_warning_with_a_library_or_without_the_addon(monkeypatch, mpirun):
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    if mpirun(0, "-m", "mpi4py", "--mpi-lib-version").returncode == 0:
        assert addon_warning() is None
    monkeypatch.setenv("MPI4PY_LIBMPI", os.devnull)
    monkeypatch.setitem(sys.modules, "qiskit_addon_sqd", None)
    assert addon_warning() is None


def test_other_errors_of_the_import_are_left_alone():
    with pytest.raises(RuntimeError, match=r"^of JAX$"), explaining_missing_mpi():
        raise RuntimeError("of JAX")


def test_the_blas_limit_takes_effect():
    def threads():
        return {each["num_threads"] for each in threadpool_info() if each["filepath"] in ours}

    ours = {each["filepath"] for each in _blas(True).info()}
    with open("/proc/self/maps") as mapped:
        assert {line.split()[-1] for line in mapped if "libscipy_openblas" in line} <= ours
    with threadpool_limits(2, "blas"):
        with limiting_blas(1):
            assert threads() == {1}
        assert 2 in threads()


def test_the_floor_of_threadpoolctl_knows_the_blas_of_the_wheels():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (needed,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "threadpoolctl")
    assert list(needed.specifier.filter(["3.1.0", "3.4.0"])) == []
