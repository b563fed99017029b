"""`fulqrum-gpu`: its entry, which takes charge of the signals before anything slow is imported."""

import signal
import sys
from collections.abc import Sequence

from fulqrum_gpu import interrupts
from fulqrum_gpu.parallel.job import end_interrupted

_INTERRUPT_SECONDS = 3  # to stop in good order; a command has nothing to go on with afterwards


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. 0: done; 1: failed; 2: bad input; 3: not converged; 130: interrupted.

    Without `argv` it takes the process's arguments, and the process as its own.
    """
    if argv is None:
        interrupts.defer_for_good()
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until there is a checkpoint to write
        interrupts.watch(_INTERRUPT_SECONDS, end_interrupted)
    from fulqrum_gpu.cli.commands import run

    return run(list(sys.argv[1:] if argv is None else argv), own_process=argv is None)
