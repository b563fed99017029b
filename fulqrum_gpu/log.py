"""The package's log."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from fulqrum_gpu.model.checks import require_choice

TRACE = 5
log = logging.getLogger("fulqrum_gpu")
_LEVELS = {
    "quiet": logging.WARNING,
    "summary": logging.INFO,
    "detailed": logging.DEBUG,
    "trace": TRACE,
}


def configure_gpu_logging(mode: str = "summary", *, stream: TextIO | None = None) -> None:
    """Send the log to `stream`, by default standard error, in place of any earlier choice.

    quiet: warnings alone. summary: rank 0's choices and the solver's progress. detailed: each
    rank's block and tables too. trace: every step of every product too.
    """
    require_choice("mode", mode, tuple(_LEVELS))
    for handler in [handler for handler in log.handlers if handler.name == __name__]:
        log.removeHandler(handler)
    handler = logging.StreamHandler(sys.stderr if stream is None else stream)
    handler.name = __name__
    log.addHandler(handler)
    log.setLevel(_LEVELS[mode])
    log.propagate = False


@contextmanager
def hushed(enabled: bool) -> Iterator[None]:
    """Leave out this thread's summary lines, unless the log is detailed."""
    thread, quiet = threading.get_ident(), enabled and not log.isEnabledFor(logging.DEBUG)

    def passes(record: logging.LogRecord) -> bool:
        return not (quiet and record.levelno == logging.INFO and record.thread == thread)

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)


def size_text(n_bytes: float) -> str:
    """A byte count for people, in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.1f} TB"
