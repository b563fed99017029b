"""`fulqrum-gpu`: its entry, which takes charge of the signals before anything slow is imported."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from fulqrum_gpu import interrupts
from fulqrum_gpu.cli.waking import wake_gpu
from fulqrum_gpu.parallel.job import end_interrupted, lineage

_INTERRUPT_SECONDS = 3  # to stop in good order; a command has nothing to go on with afterwards
_YOUNG_OBJECTS = 100_000  # between collections, which would take a tenth of the imports' time


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. 0: done; 1: failed; 2: bad input; 3: not converged; 130: interrupted.

    Without `argv` it takes the process's arguments, and the process as its own.
    """
    if argv is None:
        lineage.single = "--single" in sys.argv
        interrupts.defer_for_good()
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until there is a checkpoint to write
        interrupts.watch(_INTERRUPT_SECONDS, end_interrupted)
        wake_gpu(sys.argv[1:])
        gc.set_threshold(_YOUNG_OBJECTS)
    from fulqrum_gpu.cli.commands import run

    return run(list(sys.argv[1:] if argv is None else argv), own_process=argv is None)


def run_and_exit() -> NoReturn:
    """`main` as the whole program. Python's own ending would take apart every module first."""
    statuses: list[int] = []
    atexit.register(_leave, statuses)  # before the libraries' handlers, so it runs after them
    statuses.append(main())
    sys.exit(statuses[0])


def _leave(statuses: list[int]) -> None:
    """Python's ending is still needed to finalise MPI, and to report output that was lost."""
    if statuses and "mpi4py.MPI" not in sys.modules:
        with suppress(OSError):
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(statuses[0])
