"""Watching a solve: its log, stalls, and the moments for a checkpoint."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypedDict

import numpy as np

from fulqrum_gpu.eigen.stall import StallDetector
from fulqrum_gpu.log import log
from fulqrum_gpu.methods.penalty import Tally
from fulqrum_gpu.parallel.team import Team

_PATIENCE = 150  # iterations without progress that make a stall
_LEAST_ITERATIONS = 4  # between timed checkpoints, so that the solve always advances
# A checkpoint restarts the solver from its Ritz vectors, which costs a few products. By default
# they therefore come no closer than these.
_DEFAULT_SECONDS = 60.0
_DEFAULT_ITERATIONS = 40
_DEFAULT_WRITES = 20  # times as long as the last checkpoint took


class _Caught(set[int]):
    def __call__(self, number: int, _: object) -> None:
        self.add(number)


@contextmanager
def catching_signals(enabled: bool, *, ending: bool = True) -> Iterator[set[int]]:
    """Note SIGTERM and SIGUSR1 in a set instead of dying; only the main thread can.

    An inner use shares the set of an outer one. Without `ending`, SIGTERM is left as it is.
    """
    outer = signal.getsignal(signal.SIGUSR1)
    caught = outer if enabled and isinstance(outer, _Caught) else _Caught()
    enabled = enabled and threading.current_thread() is threading.main_thread()
    wanted = (signal.SIGTERM, signal.SIGUSR1) if ending else (signal.SIGUSR1,)
    numbers = wanted if enabled else ()
    previous = {number: signal.signal(number, caught) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Step(TypedDict):
    """One iteration, in a result's record."""

    matvecs: int
    root: int
    value: float
    residual: float


class Progress:
    """The solvers' `on_iteration`. When it returns True, `pause` says why."""

    def __init__(
        self, team: Team, tally: Tally, tol: float, signals: set[int] | None, interval: float | None
    ) -> None:
        """`signals` is None where there is no checkpoint."""
        self._team = team
        self._tally = tally
        self._tol = tol
        self._signals = signals
        self._interval = interval
        self.history: list[Step] = []
        self.turn_to(0)
        self.restart(0.0)

    def turn_to(self, first_root: int) -> None:
        """Measure progress afresh, on roots that are numbered from `first_root`."""
        self._first_root = first_root
        self._last_norms: np.ndarray | float = np.inf
        self._stall, self._judged = StallDetector(_PATIENCE), 0

    def restart(self, write_seconds: float) -> None:
        """The solver starts anew, after a checkpoint that took so long."""
        self.pause: Literal["stall", "checkpoint", "SIGTERM"] | None = None
        self._iterations = 0
        self._began = time.monotonic()
        self._write_seconds = write_seconds

    def _stalled(self, values: np.ndarray, residual_norms: np.ndarray) -> bool:
        """Judge all roots as one, since a solver may go back and forth between them."""
        reached = np.maximum(residual_norms[np.isfinite(residual_norms)], self._tol)
        mean = np.exp(np.log(reached).mean()) if reached.size else np.inf
        stalled = self._stall.stalled(reached.size, values.sum(), mean, np.abs(values).sum())
        self._judged += 1
        # The mean may round differently on each rank, but none can find a stall any sooner.
        return self._judged > _PATIENCE and bool(self._team.agreed(stalled))

    def __call__(self, _: int, values: np.ndarray, residual_norms: np.ndarray) -> bool:
        # The first that has not passed; but in mixed precision it may wait while a later one moves.
        waiting = residual_norms >= self._tol
        moving = waiting & (residual_norms != self._last_norms) & np.isfinite(residual_norms)
        root = int(np.argmax(moving if moving.any() else waiting))
        self._last_norms = residual_norms.copy()
        if np.isfinite(residual_norms[root]):
            step = Step(
                matvecs=self._tally.matvecs,
                root=self._first_root + root,
                value=float(values[root]),
                residual=float(residual_norms[root]),
            )
            self.history.append(step)
            if self._team.rank == 0:
                log.info("product %4d   root %d   %.10f   residual %.2e", *step.values())
        self._iterations += 1
        if self._stalled(values, residual_norms):
            self.pause = "stall"
        elif self._signals is not None and self.pause != "SIGTERM":
            mine = [signal.SIGTERM in self._signals, signal.SIGUSR1 in self._signals, self._due()]
            ending, asked, due = self._team.sum(mine)
            self._signals.discard(signal.SIGUSR1 if mine[1] else 0)
            if ending:
                self.pause = "SIGTERM"
            elif asked or due:
                self.pause = "checkpoint"
        return self.pause is not None

    def terminated(self) -> bool:
        """Collective. Whether SIGTERM has reached any rank."""
        if self._signals is None:
            return False
        return bool(self._team.sum(signal.SIGTERM in self._signals))

    def _due(self) -> bool:
        seconds, iterations = self._interval, _LEAST_ITERATIONS
        if seconds is None:
            seconds = max(_DEFAULT_SECONDS, _DEFAULT_WRITES * self._write_seconds)
            iterations = _DEFAULT_ITERATIONS
        return self._iterations > iterations and time.monotonic() - self._began >= seconds
