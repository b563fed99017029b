"""Ending the whole job when one rank stops alone. This module imports nothing slow."""

import atexit
import functools
import os
import signal
import sys
import time
from contextlib import suppress
from types import ModuleType, TracebackType
from typing import NoReturn

from fulqrum_gpu import interrupts

_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "an MPICH-style launcher",
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    "SLURM_STEP_NUM_TASKS": "srun",
}
# These give only a rank's own number.
_RANK_VARIABLES = {"PALS_RANKID": "Cray's mpiexec", "PMIX_RANK": "a PMIx launcher"}
# An MPI library learns of other ranks from one of these, also where none above gives their number.
_PEER_VARIABLES = (
    *_LAUNCHERS,
    *_RANK_VARIABLES,
    "PMI_RANK",
    "PMI_ID",
    "PMI_FD",
    "PMI_PORT",
    "PMIX_NAMESPACE",
    "MPIRUN_RANK",
    "MPI_LOCALRANKID",
    "SLURM_STEP_ID",
    "ALPS_APP_PE",
    "FLUX_TASK_RANK",
    "JSM_NAMESPACE_RANK",
    "MP_CHILD",
)
_GRACE_SECONDS = 2.0  # lets ranks that fail alike print before the first of them aborts
_INTERRUPT_SECONDS = 20  # for all ranks to reach a collective, and stop together


def launcher() -> tuple[str, int] | None:
    """The launcher that started this process, and how many ranks it started, at the least."""
    if lineage.single:
        return None
    for variable, name in _LAUNCHERS.items():
        if os.environ.get(variable, "").isdigit():
            return name, int(os.environ[variable])
    for variable, name in _RANK_VARIABLES.items():
        if os.environ.get(variable, "").isdigit():
            return name, int(os.environ[variable]) + 1
    return None


def launched_ranks() -> int:
    """1 without a launcher."""
    return (launcher() or ("", 1))[1]


def may_have_peers() -> bool:
    """False if MPI, were it started, would find this process alone."""
    launched = any(name in os.environ for name in _PEER_VARIABLES) and unconnected_tasks() != 1
    return (launched or "mpi4py.MPI" in sys.modules) and not lineage.single


def unconnected_tasks() -> int:
    """The tasks of a Slurm step that offers MPI no way to find them, as with --mpi=none; else 0."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    connected = any(name in os.environ for name in _PEER_VARIABLES if "SLURM" not in name)
    return int(tasks) if tasks.isdigit() and not connected else 0


class _Lineage:
    """Why a process may be no rank, though it has MPI in memory or a launcher around it."""

    def __init__(self) -> None:
        self.forked_from_mpi = False
        self.single = False  # whether the whole process ignores the launcher around it

    def note_fork(self) -> None:
        self.forked_from_mpi = "mpi4py.MPI" in sys.modules


lineage = _Lineage()
os.register_at_fork(after_in_child=lineage.note_fork)


def _running_mpi() -> ModuleType | None:
    """mpi4py's MPI, if this process is one of several ranks that have started it."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or lineage.forked_from_mpi or not hasattr(mpi, "Get_library_version"):
        return None
    running = mpi.Is_initialized() and not mpi.Is_finalized()
    return mpi if running and mpi.COMM_WORLD.Get_size() > 1 else None


def require_running_mpi() -> None:
    """After its end, MPI answers any call by killing the process."""
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_finalized():
        raise ValueError("MPI has been finalised; one process can go on with comm=LocalComm()")


def shared_by(error: BaseException) -> int:
    """How many ranks are known to be raising this error."""
    return getattr(error, "_shared_by", 1)


def end_interrupted() -> NoReturn:
    """End this process and all other ranks now, from any thread."""
    with suppress(OSError):
        os.write(2, b"fulqrum_gpu: interrupted; ending without waiting any longer\n")
    if mpi := _running_mpi():
        mpi.COMM_WORLD.Abort(interrupts.STATUS)
    if launched_ranks() > 1:  # not every launcher minds an exit before MPI has started
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(interrupts.STATUS)


@functools.cache
def abort_on_lone_errors() -> None:
    """End the job when an exception that other ranks do not share goes uncaught.

    Python would wait in MPI_Finalize for ranks that are themselves waiting for this one. So it
    would after a lone interrupt that the program has caught; an alarm ends that wait.
    """
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        mpi = _running_mpi()
        if mpi and shared_by(error) < mpi.COMM_WORLD.Get_size():
            with suppress(KeyboardInterrupt, OSError):
                sys.stdout.flush()
                sys.stderr.flush()
                time.sleep(_GRACE_SECONDS)
            mpi.COMM_WORLD.Abort(interrupts.STATUS if kind is KeyboardInterrupt else 1)

    def at_exit() -> None:
        if interrupts.unshared() and _running_mpi():
            print(
                "fulqrum_gpu: this rank leaves after an interrupt; unless the others do too, the "
                f"job is ended in {_INTERRUPT_SECONDS} s",
                file=sys.stderr,
                flush=True,
            )
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_INTERRUPT_SECONDS)

    sys.excepthook = hook
    atexit.register(at_exit)


def guard_mpi_rank() -> None:
    """Make sure that no error or interrupt on this rank leaves the others waiting for ever."""
    abort_on_lone_errors()
    interrupts.watch(_INTERRUPT_SECONDS, end_interrupted)
