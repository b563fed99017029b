"""Starting MPI, and catching a launcher that does not match the library."""

from fulqrum_gpu.parallel.job import launcher
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.team import Communicator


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
