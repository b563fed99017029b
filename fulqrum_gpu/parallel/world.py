"""Starting MPI, and catching a launcher or a setting that does not match the library."""

import faulthandler
import os
import sys
from pathlib import Path
from types import ModuleType

from fulqrum_gpu.parallel.job import launcher, require_running_mpi, unconnected_tasks
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.team import Communicator

_MAPS = Path("/proc/self/maps")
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


def _started(seconds: float | None) -> ModuleType:
    """mpi4py's MPI. Only one thread at a time calls it, and more would cost Open MPI its UCX."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        if "thread_level" not in vars(mpi4py.rc):
            mpi4py.rc.thread_level = "serialized"
        if _cray_wants_gpus() or unconnected_tasks():
            mpi4py.rc(initialize=False, finalize=True)  # until we have seen the library
    elif sys.modules["mpi4py.MPI"].Is_initialized():
        seconds = None
    if seconds:  # MPI_Init holds Python's lock, so no thread of ours could end it
        faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
    try:
        return _wait_for_all_ranks_to_start_mpi()
    finally:
        if seconds:
            faulthandler.cancel_dump_traceback_later()


def _wait_for_all_ranks_to_start_mpi() -> ModuleType:
    """A timeout prints this name."""
    from mpi4py import MPI

    if not MPI.Is_initialized():
        _foresee_abort(MPI.Get_library_version())
        MPI.Init_thread(MPI.THREAD_SERIALIZED)
    return MPI


def _cray_wants_gpus() -> bool:
    return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"


def _foresee_abort(library: str) -> None:
    if "CRAY" in library and _cray_wants_gpus() and "libmpi_gtl" not in _MAPS.read_text():
        raise _WouldAbort(
            "MPICH_GPU_SUPPORT_ENABLED=1 makes Cray's MPI abort without its GTL library, which "
            "mpi4py has not loaded. Set MPICH_GPU_SUPPORT_ENABLED=0, since NCCL and host_mpi do "
            "not need it, or put libmpi_gtl_cuda.so in LD_PRELOAD"
        )
    if "Open MPI" in library and unconnected_tasks():  # a build for Slurm's own PMI would start
        text = "srun offers no PMIx, without which Open MPI mostly aborts: use srun --mpi=pmix"
        print(f"fulqrum_gpu: {text}. {_ALONE}", file=sys.stderr, flush=True)


def world(timeout: float | None = None) -> Communicator:
    """MPI.COMM_WORLD; with no launcher and no MPI that can start, a communicator of one.

    The process ends if the other ranks do not start MPI within the timeout, if there is one.
    """
    require_running_mpi()
    name, started = launcher() or ("", 1)
    try:
        mpi = _started(timeout)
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
