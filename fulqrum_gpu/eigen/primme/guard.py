"""Carry an exception out of a C callback, to the caller and to the other ranks."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fulqrum_gpu.parallel.team import Team


class Guard:
    """Keeps the first failure of a solve. After it, no callback computes or communicates."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.error: BaseException | None = None

    def fail(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
            try:
                self.error = self.team.announce(error)
            except Exception as broken:
                error.add_note(f"the other ranks could not be told: {broken}")

    def attempt(self, function: Callable[..., None], *arguments: Any) -> int:
        """Call `function` unless the solve has failed; return 1 if it now has, else 0."""
        if self.error is None:
            try:
                function(*arguments)
            except BaseException as error:
                self.fail(error)
        return int(self.error is not None)

    def wrap(self, function: Callable[..., None]) -> Callable[..., None]:
        """Make a PRIMME callback, whose last arguments are its parameters and its error flag."""

        def callback(*arguments: Any) -> None:
            arguments[-1][0] = self.attempt(function, *arguments[:-2])

        return callback

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surround the C call, and raise afterwards what was kept.

        A signal that arrives while C code runs is raised on entry to the next callback, ahead of
        any `try`. ctypes would print that exception and let the solve go on without the callback.
        """
        previous, main = sys.unraisablehook, threading.main_thread()

        def catch(report: Any) -> None:
            if threading.current_thread() is main and "ctypes callback" in (report.err_msg or ""):
                self.fail(report.exc_value)
            else:
                previous(report)

        if threading.current_thread() is main:
            sys.unraisablehook = catch
        try:
            yield
        finally:
            if threading.current_thread() is main:
                sys.unraisablehook = previous
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # its traceback holds this guard, and the solve's vectors
