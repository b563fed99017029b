"""What the commands print."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress


def say(text: str) -> None:
    """Print at once. Text that cannot be written stays buffered, and fails again at the end."""
    with suppress(OSError):
        print(text, flush=True)


def aligned(rows: Iterable[Sequence[str]], *, right: bool = False) -> str:
    """Rows of cells in columns."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pad = str.rjust if right else str.ljust
    return "\n".join("  ".join(map(pad, row, widths)).rstrip() for row in rows)


@contextmanager
def own_standard_output() -> Iterator[None]:
    """Send to standard error what C libraries, NCCL for one, print on standard output."""
    if sys.__stdout__ is None or sys.stdout is not sys.__stdout__:
        yield
        return
    sys.stdout.flush()
    with open(os.dup(1), "w") as ours, redirect_stdout(ours):
        os.dup2(2, 1)
        try:
            yield
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(ours.fileno(), 1)
