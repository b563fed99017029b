"""Ctrl-C, put off until the next moment at which all ranks can stop together.

Raised at a random moment, KeyboardInterrupt can leave a collective half done, be swallowed by a
callback, or turn into SystemError inside a compiled function. Within `deferred()` the signal is
therefore only noted, and `check()` raises it. This module imports nothing slow.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

STATUS = 128 + signal.SIGINT
_ECHO_SECONDS = 0.5  # a terminal and a launcher can each deliver the same Ctrl-C


class _Watchdog:
    """Calls `end` if SIGINT arrives while it is on, and it is still on so many seconds later.

    It hears of the signal through Python's wakeup pipe, so also while the main thread is held in C.
    """

    def __init__(self, seconds: float, end: Callable[[], NoReturn]) -> None:
        self._seconds = seconds
        self._end = end
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._lock = threading.Lock()
        self._deadline: float | None = None
        self._other_writer = -1  # an event loop's, which must hear of signals too
        threading.Thread(target=self._watch, name="fulqrum_gpu watchdog", daemon=True).start()

    def on(self) -> None:
        self._other_writer = signal.set_wakeup_fd(self._writer)

    def off(self) -> None:
        signal.set_wakeup_fd(self._other_writer)
        with self._lock:
            self._listen()
            self._deadline = None

    def _listen(self) -> None:
        with suppress(OSError):
            numbers = os.read(self._reader, 256)
            if signal.SIGINT in numbers and self._deadline is None:
                self._deadline = time.monotonic() + self._seconds
            os.write(self._other_writer, numbers)

    def _watch(self) -> None:
        pipe = select.poll()
        pipe.register(self._reader, select.POLLIN)
        while True:
            pipe.poll(None if self._deadline is None else 100)
            with self._lock:
                self._listen()
                if self._deadline is not None and time.monotonic() > self._deadline:
                    self._end()


class _Handler:
    """Of SIGINT, in place of Python's own.

    It defers only while it is installed: else an interrupt could cut `begin` or `end` short.
    """

    def __init__(self) -> None:
        self.deferring = False
        self.noted_at: float | None = None
        self.unshared = False
        self.watchdog: _Watchdog | None = None

    def __call__(self, *_: object) -> None:
        if not self.deferring:
            self.unshared = True
            raise KeyboardInterrupt
        if self.noted_at is None:
            self.noted_at = time.monotonic()
        elif self.watchdog is None and time.monotonic() - self.noted_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def begin(self) -> bool:
        """False if it defers already, or the program has its own way with SIGINT."""
        if self.deferring or not in_main_thread():
            return False
        if signal.getsignal(signal.SIGINT) not in (signal.default_int_handler, self):
            return False
        signal.signal(signal.SIGINT, self)
        self.deferring = True
        if self.watchdog is not None:
            self.watchdog.on()
        return True

    def end(self) -> bool:
        """Whether an interrupt was noted. With a watchdog it stays, to know of unshared ones."""
        if self.watchdog is not None:
            self.watchdog.off()
        noted, self.noted_at, self.deferring = self.noted_at is not None, None, False
        if self.watchdog is None and signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        return noted

    def forget_parent(self) -> None:
        """In a forked child, which has no watchdog's thread and must not write to its pipe."""
        if self.watchdog is not None and self.deferring:
            signal.set_wakeup_fd(-1)
        self.watchdog, self.unshared = None, False
        self.end()


_handler = _Handler()
os.register_at_fork(after_in_child=_handler.forget_parent)


def in_main_thread() -> bool:
    """Only that one receives signals."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def deferred() -> Iterator[None]:
    """Note SIGINT instead of raising; the outermost use raises at its end at the latest.

    Without a watchdog, a second Ctrl-C raises at once.
    """
    if not _handler.begin():
        yield
        return
    interrupted = False
    try:
        yield
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        if _handler.end() and not interrupted:
            _handler.unshared = True
            raise KeyboardInterrupt


def defer_for_good() -> None:
    """As `deferred()`, until the process ends."""
    _handler.begin()


def noted() -> bool:
    """Whether an interrupt waits to be raised in the main thread."""
    return _handler.noted_at is not None


def check() -> None:
    """Raise an interrupt that has been noted, if this is the main thread."""
    if noted() and in_main_thread():
        raise KeyboardInterrupt


def unshared() -> bool:
    """Whether an interrupt was raised where no other rank could learn of it."""
    return _handler.unshared


def forget_unshared() -> None:
    """The ranks have met again since."""
    _handler.unshared = False


def watch(seconds: float, end: Callable[[], NoReturn]) -> None:
    """From now on, call `end` if a deferred interrupt stays unraised for so long.

    The first call holds.
    """
    if _handler.watchdog is None and in_main_thread():
        _handler.watchdog = _Watchdog(seconds, end)
        if _handler.deferring:
            _handler.watchdog.on()
