"""Watching a solve: its log, stalls, and the moments for a checkpoint."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fulqrum_gpu.log import log
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.solvers.target import Tally

_PATIENCE = 150  # iterations without progress that make a stall
_LEAST_LEG = 4  # iterations between timed checkpoints, so that the solve always advances
# A checkpoint restarts the solver from its Ritz vectors, which costs a few products. By default
# they therefore come no closer than these.
_DEFAULT_SECONDS, _DEFAULT_LEG, _DEFAULT_WRITES = 60.0, 40, 20


class _Caught(set[int]):
    def __call__(self, number: int, _: object) -> None:
        self.add(number)


@contextmanager
def catching_signals(enabled: bool) -> Iterator[set[int]]:
    """Note SIGTERM and SIGUSR1 in a set instead of dying; only the main thread can.

    An inner use shares the set of an outer one.
    """
    outer = signal.getsignal(signal.SIGUSR1)
    caught = outer if enabled and isinstance(outer, _Caught) else _Caught()
    enabled = enabled and threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGUSR1) if enabled else ()
    previous = {number: signal.signal(number, caught) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Progress:
    """The solvers' `on_iteration`. When it returns True, `pause` says why."""

    def __init__(
        self, team: Team, tally: Tally, tol: float, signals: set[int] | None, interval: float | None
    ) -> None:
        """`signals` is None where there is no checkpoint."""
        self._team, self.tally, self._tol = team, tally, tol
        self._signals, self._interval = signals, interval
        self.history: list[dict[str, Any]] = []
        self.forget()
        self.begin_leg(0.0)

    def forget(self, first_root: int = 0) -> None:
        """Measure progress afresh, on roots that are numbered from `first_root`."""
        self._first_root = first_root
        self._best = np.full(2, np.inf)  # the sum of the values, and of the residuals' logarithms
        self._idle = 0

    def begin_leg(self, write_seconds: float) -> None:
        self.pause: str | None = None  # "stall", "checkpoint" or "SIGTERM"
        self._iterations, self._began, self._write_seconds = 0, time.monotonic(), write_seconds

    def __call__(self, _: int, values: np.ndarray, residual_norms: np.ndarray) -> bool:
        root = int(np.argmax(residual_norms >= self._tol))
        entry = {
            "root": self._first_root + root,
            "value": float(values[root]),
            "residual": float(residual_norms[root]),
        }
        if np.isfinite(entry["residual"]):
            self.history.append({"matvecs": self.tally.matvecs, **entry})
            if self._team.rank == 0:
                log.info(
                    "product %4d   root %d   %.10f   residual %.2e", *self.history[-1].values()
                )
        self._iterations += 1
        logarithms = np.log(np.clip(residual_norms, self._tol, 1e10)).sum()
        now = np.array([values.sum(), logarithms])
        better = now < self._best - [1e-13 * np.abs(values).sum(), 0.1]
        self._best[better] = now[better]
        self._idle = 0 if better.any() else self._idle + 1
        if self._idle > _PATIENCE:
            self.pause = "stall"
        elif self._signals is not None and self.pause != "SIGTERM":
            mine = [signal.SIGTERM in self._signals, signal.SIGUSR1 in self._signals, self._due()]
            ending, asked, due = self._team.sum(mine)
            self._signals.discard(signal.SIGUSR1 if mine[1] else 0)
            self.pause = "SIGTERM" if ending else "checkpoint" if asked or due else self.pause
        return self.pause is not None

    def terminated(self) -> bool:
        """Collective. Whether SIGTERM has reached any rank."""
        if self._signals is None:
            return False
        return bool(self._team.sum(signal.SIGTERM in self._signals))

    def _due(self) -> bool:
        seconds, iterations = self._interval, _LEAST_LEG
        if seconds is None:
            seconds = max(_DEFAULT_SECONDS, _DEFAULT_WRITES * self._write_seconds)
            iterations = _DEFAULT_LEG
        return self._iterations > iterations and time.monotonic() - self._began >= seconds
