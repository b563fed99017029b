"""Starting MPI, and catching a launcher that does not match the library."""

import os
import sys
import time
from types import TracebackType

from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.team import Communicator, shared_by

_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "an MPICH-style launcher",
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    "SLURM_STEP_NUM_TASKS": "srun",
}
_GRACE_SECONDS = 2.0  # lets ranks that fail alike print before the first of them aborts


def launcher() -> tuple[str, int] | None:
    """The launcher that started this process, and how many ranks it started."""
    for variable, name in _LAUNCHERS.items():
        if os.environ.get(variable, "").isdigit():
            return name, int(os.environ[variable])
    return None


def mpi_library() -> str:
    """The name and version of the MPI library in use."""
    from mpi4py import MPI

    return " ".join(MPI.Get_library_version().strip("\0").splitlines()[0].split()).split(",")[0]


def world() -> Communicator:
    """MPI.COMM_WORLD; with no MPI library and no launcher, a communicator of one."""
    name, started = launcher() or ("", 1)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        if started > 1:
            raise RuntimeError(
                f"{name} started {started} ranks, but mpi4py finds no MPI library "
                f"({str(error).splitlines()[0]}). Load your MPI's module, or `pip install mpich` "
                "and launch with the mpirun that it brings"
            ) from error
        return LocalComm()
    if started > 1 and MPI.COMM_WORLD.Get_size() == 1:
        raise RuntimeError(
            f"{name} started {started} ranks, but the MPI library ({mpi_library()}) sees each "
            "alone: the launcher does not match the library. Launch with that library's own "
            "mpirun, or remove it (`pip uninstall mpich`) so that mpi4py loads the launcher's; "
            "under srun, pick the matching --mpi= option"
        )
    return MPI.COMM_WORLD


def abort_on_lone_errors(comm: Communicator) -> None:
    """End the job when an exception that other ranks do not share goes uncaught.

    Python would wait in MPI_Finalize for ranks that are themselves waiting for this one.
    """
    if isinstance(comm, LocalComm) or comm.Get_size() == 1 or hasattr(sys.excepthook, "aborts"):
        return
    from mpi4py import MPI

    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        if shared_by(error) < MPI.COMM_WORLD.Get_size():
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(_GRACE_SECONDS)
            MPI.COMM_WORLD.Abort(1)

    hook.aborts = True  # type: ignore[attr-defined]
    sys.excepthook = hook
