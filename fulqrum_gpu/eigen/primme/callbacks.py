"""The functions that PRIMME calls during a solve."""

from __future__ import annotations

import math
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_int64, c_void_p, memmove
from dataclasses import dataclass
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.eigen.primme.device import ITEM, DeviceSpace, HostSpace
from fulqrum_gpu.eigen.primme.guard import Guard
from fulqrum_gpu.eigen.primme.library import Parameters
from fulqrum_gpu.eigen.primme.stopping import Rule
from fulqrum_gpu.eigen.problem import Apply, Precondition
from fulqrum_gpu.eigen.stall import ROUNDING, StallDetector
from fulqrum_gpu.parallel.team import Team

_Int, _Long, _Real = POINTER(c_int), POINTER(c_int64), POINTER(c_double)
_Block = CFUNCTYPE(None, c_void_p, _Long, c_void_p, _Long, _Int, c_void_p, _Int)
_Sum = CFUNCTYPE(None, _Real, _Real, _Int, c_void_p, _Int)
_Test = CFUNCTYPE(None, _Real, c_void_p, _Real, _Int, c_void_p, _Int)
_BASIS = (_Real, _Int, _Int, _Int, _Int, _Real, _Int)
_LOCKED = (_Real, _Int, _Int, _Real)
_Monitor = CFUNCTYPE(None, *_BASIS, *_LOCKED, _Int, _Real, c_char_p, _Real, _Int, c_void_p, _Int)
_PATIENCE = 1000  # outer iterations
_ERROR = "PRIMME: Error "


@dataclass
class OuterStep:
    """One outer iteration. A root that PRIMME has not yet looked at has an infinite residual."""

    matvecs: int
    values: np.ndarray
    residual_norms: np.ndarray
    active: list[tuple[float, float]]  # (value, residual norm) of the pairs being improved


@dataclass
class Task:
    """What is solved and when to stop; `observe` returns True to stop early."""

    team: Team
    apply: Apply
    precondition: Precondition | None
    n_global: int
    nroots: int
    rule: Rule
    max_matvecs: int | None
    observe: Callable[[OuterStep], bool]


class Callbacks:
    """The state of a solve as Python sees it.

    A solve is ended early by calling every pair converged. PRIMME then returns its Ritz vectors
    with their residuals, which its own limit on products does not do on every path.
    """

    def __init__(self, task: Task, space: HostSpace | DeviceSpace, n_local: int) -> None:
        self.task, self.space, self.n_local = task, space, n_local
        self.guard = Guard(task.team)
        self.matvecs = 0
        self.stopped: str | None = None  # the reason
        self.ceiling = math.inf  # no larger residual passes, whatever the rule says
        self._reported = 0
        self._norms = np.full(task.nroots, np.inf)
        self._stall = StallDetector(_PATIENCE)

    def install(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self._outer = parameters.constant("primme_event_outer_iteration")
        self._message = parameters.constant("primme_event_message")
        parameters.update(
            matrixMatvec=_Block(self.guard.wrap(self._multiply)),
            globalSumReal=_Sum(self.guard.wrap(self._sum)),
            convTestFun=_Test(self.guard.wrap(self._test)),
            monitorFun=_Monitor(self._monitor),
            printLevel=1,  # errors only, and they come to the monitor
        )
        if self.task.precondition is not None:
            parameters.update(applyPreconditioner=_Block(self.guard.wrap(self._precondition)))

    def require_finite(self, vector: Array, what: str) -> None:
        if not math.isfinite(self.space.square(vector)):
            raise FloatingPointError(f"{what} holds non-finite numbers (NaN or overflow)")

    def _column(self, address: int | None, stride: Any, j: int) -> Array:
        return self.space.view((address or 0) + j * stride[0] * ITEM, self.n_local)

    def _multiply(self, x: int, ldx: Any, y: int, ldy: Any, count: Any) -> None:
        for j in range(count[0]):
            out = self._column(y, ldy, j)
            self.task.apply(self._column(x, ldx, j), out)
            self.matvecs += 1
            self.require_finite(out, f"product {self.matvecs}")
        if self.task.max_matvecs is not None and self.matvecs >= self.task.max_matvecs:
            self.stopped = self.stopped or f"the limit of {self.task.max_matvecs} products"

    def _precondition(self, x: int, ldx: Any, y: int, ldy: Any, count: Any) -> None:
        assert self.task.precondition is not None
        shifts = (c_double * count[0]).from_address(self.parameters["ShiftsForPreconditioner"])
        for j in range(count[0]):
            out = self._column(y, ldy, j)
            self.task.precondition(self._column(x, ldx, j), out, shifts[j])
            self.require_finite(out, "the preconditioned residual")

    def _sum(self, source: Any, target: Any, count: Any) -> None:
        """PRIMME also broadcasts through it what rank 0 alone solves, and averages its timings."""
        total = self.task.team.sum(source[: count[0]] if count[0] else ())
        memmove(target, total.tobytes(), total.nbytes)

    def _test(self, value: Any, vector: int, residual: Any, passed: Any) -> None:
        norm, r = self.parameters["stats_estimateLargestSVal"], residual[0]
        accepted = r < self.ceiling and self.task.rule.accepts(value[0], r, norm)
        passed[0] = accepted or self.stopped is not None or r <= ROUNDING * norm

    def _monitor(self, *arguments: Any) -> None:
        *pairs, _, _, text, _, event, _, failed = arguments
        if event[0] == self._message:
            # PRIMME reports a local error here, ahead of a sum that the other ranks may not be
            # in. The flag stays clear: setting it would bring another message, without end.
            if text.decode().startswith(_ERROR) and not text.decode().startswith(f"{_ERROR}-3 "):
                kind = MemoryError if text.decode().startswith(f"{_ERROR}-2 ") else RuntimeError
                self.guard.fail(kind(text.decode().strip()))
        elif event[0] == self._outer:
            failed[0] = self.guard.attempt(self._iteration, pairs[:7], pairs[7:])

    def _iteration(self, basis: list[Any], locked: list[Any]) -> None:
        if self.matvecs == self._reported:
            return
        self._reported = self.matvecs
        values, size, flags, block, block_size, norms, converged = basis
        locked_values, (n_locked,), locked_norms = locked[0], locked[1][:1], locked[3]
        nroots, active = self.task.nroots, block[: block_size[0]]
        self._norms[:n_locked] = locked_norms[:n_locked]
        for i in range(min(size[0], nroots - n_locked)):
            if i in active or flags[i]:
                self._norms[n_locked + i] = norms[i]
        for i in active:
            self.task.rule.sample(n_locked + i, values[i])
        known = np.array(locked_values[:n_locked] + values[: size[0]])[:nroots]
        pairs = [(values[i], norms[i]) for i in active]
        progress = OuterStep(self.matvecs, known, self._norms[: known.size].copy(), pairs)
        if self.task.observe(progress):
            self.stopped = self.stopped or "a request to stop"
        norm = self.parameters["stats_estimateLargestSVal"]
        if pairs and self._stall.stalled(converged[0], *pairs[0], norm):
            self.stopped = self.stopped or "a stall"
