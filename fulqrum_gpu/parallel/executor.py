"""Running a schedule on a device's two lanes."""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from fulqrum_gpu.devices.base import Array, Device, Lane
from fulqrum_gpu.log import TRACE, log
from fulqrum_gpu.parallel.schedule import (
    Apply,
    Clear,
    Copy,
    Schedule,
    Step,
    Swap,
    View,
    buffer_sizes,
    traffic,
    views,
)
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import Transport

#: Messages travel in pieces of about this many elements. That bounds the staging memory, and keeps
#: every count far below 2^31.
PIECE = 1 << 22
Kernel = Callable[[Apply, Array, Array], None]


def _piece_rows(columns: int) -> int:
    return max(1, PIECE // columns)


def all_buffer_sizes(schedule: Schedule) -> dict[str, int]:
    """The schedule's buffers, and two for pieces that must be packed or added."""
    sizes = buffer_sizes(schedule)
    for view in (view for step in schedule if isinstance(step, Swap) for view in views(step)):
        piece = min(view.size, _piece_rows(len(view.columns)) * len(view.columns))
        sizes["outgoing"] = sizes["incoming"] = max(sizes.get("incoming", 0), piece)
    return sizes


class Executor:
    """Owns the exchange's buffers, which it allocates when they are first needed."""

    def __init__(self, team: Team, device: Device, transport: Transport) -> None:
        self._team, self._device, self._transport = team, device, transport
        self.buffers: dict[str, Array] = {}
        #: Of the last run: seconds of wall, compute, exchange and each term, and bytes moved.
        self.timing: dict[str, float] = {}

    def reserve(self, schedule: Schedule) -> None:
        sizes = all_buffer_sizes(schedule)
        for name, size in sizes.items():
            if name not in self.buffers or self.buffers[name].size < size:
                self.buffers.pop(name, None)
                self.buffers[name] = self._device.empty(size)
        self._transport.reserve(sizes.get("incoming", 0))

    def run(self, schedule: Schedule, x: Array, y: Array, kernel: Kernel) -> None:
        """Collective. `kernel(step, source, target)` does each Apply step."""
        began = time.perf_counter()
        with self._team.together():
            self.reserve(schedule)
        with self._team.together():
            spans = self._start(schedule, self.buffers | {"x": x, "y": y}, kernel)
        seconds = dict.fromkeys(("compute", "exchange", "alpha", "beta", "mixed"), 0.0)
        for step, lane, start, stop in spans:
            elapsed = self._device.seconds(start, stop)
            for key in (lane, step.term) if isinstance(step, Apply) else (lane,):
                seconds[key] += elapsed
        sent, received = traffic(schedule)
        moved = {"sent_bytes": 8 * sent, "received_bytes": 8 * received}
        self.timing = {"wall": time.perf_counter() - began, **seconds, **moved}

    def _start(self, schedule: Schedule, arrays: dict[str, Array], kernel: Kernel) -> list[Any]:
        """Start every step, then wait for both lanes; give each step's lane and marks."""
        device, spans = self._device, []
        failure: BaseException | None = None
        # For each lane and buffer, the marks after which it was last written and last used.
        written: dict[Lane, dict[str, Any]] = defaultdict(dict)
        used: dict[Lane, dict[str, Any]] = defaultdict(dict)
        try:
            ready = device.mark()
            with device.lane("exchange"):
                device.wait_for(ready)
            for step in schedule:
                lane: Lane = "exchange" if isinstance(step, Swap | Copy) else "compute"
                other: Lane = "compute" if lane == "exchange" else "exchange"
                log.log(TRACE, "rank %d: %s", self._team.rank, step)
                with device.lane(lane):
                    for view in views(step):
                        hazards = used if view is step.target else written
                        if view.buffer in hazards[other]:
                            device.wait_for(hazards[other][view.buffer])
                    start = device.mark()
                    if isinstance(step, Swap):
                        with device.phase("exchange"):
                            self._swap(step, arrays)
                    elif failure is None:
                        # After a failure the rank still swaps, so that no other waits for it.
                        try:
                            self._compute(step, arrays, kernel)
                        except BaseException as error:
                            failure = error
                    stop = device.mark()
                used[lane].update((view.buffer, stop) for view in views(step))
                if step.target is not None:
                    written[lane][step.target.buffer] = stop
                spans.append((step, lane, start, stop))
            with device.lane("exchange"):
                done = device.mark()
            device.wait_for(done)
            device.finish()
        except BaseException as error:
            self._team.abort(failure or error)
        if failure is not None:
            raise failure
        return spans

    def _compute(self, step: Step, arrays: dict[str, Array], kernel: Kernel) -> None:
        matrices = [_matrix(view, arrays) for view in views(step)]
        if isinstance(step, Apply):
            with self._device.phase(step.term):
                kernel(step, *matrices)
        elif isinstance(step, Clear):
            self._device.zero(*matrices)
        else:
            self._device.copy(*matrices, add=step.add)

    def _swap(self, step: Swap, arrays: dict[str, Array]) -> None:
        for source, target in zip_longest(
            _pieces(step.source, arrays), _pieces(step.target, arrays)
        ):
            sent, got = source, target
            if source is not None and not source.flags.c_contiguous:
                sent = arrays["outgoing"][: source.size].reshape(source.shape)
                self._device.copy(source, sent)
            if target is not None and (step.add or not target.flags.c_contiguous):
                got = arrays["incoming"][: target.size].reshape(target.shape)
            flat = [None if piece is None else piece.reshape(-1) for piece in (sent, got)]
            self._transport.swap(step.to, flat[0], step.origin, flat[1])
            if got is not target:
                self._device.copy(got, target, add=step.add)


def _matrix(view: View, arrays: dict[str, Array]) -> Array:
    rows, columns = view.frame
    frame = arrays[view.buffer][: len(rows) * len(columns)].reshape(len(rows), len(columns))
    top, left = view.rows.start - rows.start, view.columns.start - columns.start
    return frame[top : top + len(view.rows), left : left + len(view.columns)]


def _pieces(view: View | None, arrays: dict[str, Array]) -> list[Array]:
    if view is None:
        return []
    matrix, rows = _matrix(view, arrays), _piece_rows(len(view.columns))
    return [matrix[start : start + rows] for start in range(0, len(matrix), rows)]
