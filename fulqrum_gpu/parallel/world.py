"""Starting MPI, and catching a launcher or a setting that does not match the library."""

import os
import sys
from types import ModuleType

from fulqrum_gpu.parallel.job import launcher
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.team import Communicator

_ALONE = "If this process is meant to work alone, give --single, or in Python comm=LocalComm()"
NO_LIBRARY = "load your MPI's module (on a Cray, cray-mpich-abi), or pip install mpich"


class _WouldAbort(RuntimeError):
    """The library is there, but must not be started."""


def library_name(version: str) -> str:
    """The name and number in the long text that an MPI library gives as its version."""
    return " ".join(version.strip("\0").splitlines()[0].split()).split(",")[0]


def mpi_library() -> str:
    """The name and version of the MPI library in use."""
    from mpi4py import MPI

    return library_name(MPI.Get_library_version())


def _started() -> ModuleType:
    """mpi4py's MPI. Only one thread at a time calls it, and more would cost Open MPI its UCX."""
    import mpi4py

    ours = "mpi4py.MPI" not in sys.modules
    if ours and "thread_level" not in vars(mpi4py.rc):
        mpi4py.rc.thread_level = "serialized"
    if ours and os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1":
        mpi4py.rc(initialize=False, finalize=True)  # until we know that it can start
    from mpi4py import MPI

    if not MPI.Is_initialized():
        _require_cray_gpu_library(MPI)
        MPI.Init_thread(MPI.THREAD_SERIALIZED)
    return MPI


def _require_cray_gpu_library(mpi: ModuleType) -> None:
    wanted = os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    if wanted and "CRAY" in mpi.Get_library_version():
        with open("/proc/self/maps") as mapped:
            if "libmpi_gtl" not in mapped.read():
                raise _WouldAbort(
                    "MPICH_GPU_SUPPORT_ENABLED=1 makes Cray's MPI abort without its GTL library, "
                    "which mpi4py has not loaded. Set MPICH_GPU_SUPPORT_ENABLED=0, since NCCL and "
                    "host_mpi do not need it, or put libmpi_gtl_cuda.so in LD_PRELOAD"
                )


def world() -> Communicator:
    """MPI.COMM_WORLD; with no launcher and no MPI that can start, a communicator of one."""
    name, started = launcher() or ("", 1)
    try:
        mpi = _started()
    except _WouldAbort:
        if name:
            raise
        return LocalComm()
    except (ImportError, RuntimeError, OSError) as error:
        if started == 1:
            return LocalComm()
        raise RuntimeError(
            f"{name} started several ranks, but mpi4py finds no MPI library "
            f"({str(error).splitlines()[0]}): {NO_LIBRARY} and launch with the mpirun that it "
            f"brings. {_ALONE}"
        ) from error
    if started > 1 and mpi.COMM_WORLD.Get_size() == 1:
        raise RuntimeError(
            f"{name} started several ranks, but the MPI library ({mpi_library()}) sees each "
            "alone: the launcher does not match the library. Launch with that library's own "
            "mpirun, or remove it (`pip uninstall mpich`) so that mpi4py loads the launcher's; "
            f"under srun, pick the matching --mpi= option. {_ALONE}"
        )
    return mpi.COMM_WORLD
