"""Running a schedule on a device's two lanes."""

import time
from typing import NamedTuple, Protocol, cast

import numpy as np

from fulqrum_gpu import interrupts
from fulqrum_gpu.devices.base import DOUBLE, Array, Device, Lane, Mark
from fulqrum_gpu.log import TRACE, log
from fulqrum_gpu.parallel.program import Program
from fulqrum_gpu.parallel.schedule import (
    TERMS,
    Clear,
    Copy,
    Mixed,
    Move,
    SameSpin,
    Span,
    Stage,
    Step,
    Swap,
    Visit,
    Window,
)
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import Transport
from fulqrum_gpu.tables.moves import Rows

#: The most elements in one message. That bounds the host's staging memory, and keeps every count
#: far below 2^31.
MESSAGE = 1 << 22
Arrays = dict[str, Array]


class Terms(Protocol):
    """What a schedule applies."""

    def mixed(self, step: Mixed, x: Array, y: Array, rows: Rows) -> None:
        """x is the source window, and y the stored target, whose rows are `rows`."""

    def same_spin(self, step: SameSpin, x: Array, y: Array) -> None:
        """x and y are the two windows."""


class Visitor(Protocol):
    """What a schedule of visits applies."""

    def visit(self, step: Visit, their_x: Array, their_y: Array, x: Array, y: Array) -> None:
        """The first two are the visiting share and its sums."""


class _Timed(NamedTuple):
    stage: Stage
    start: Mark
    stop: Mark


class Executor:
    """Owns the exchange's buffers, which it allocates when they are first needed."""

    def __init__(self, team: Team, device: Device, transport: Transport) -> None:
        self._team = team
        self._device = device
        self._transport = transport
        self.buffers: dict[str, Array] = {}
        #: Of the last run: seconds of wall, compute, exchange and each term, and bytes moved.
        self.timing: dict[str, float] = {}

    def reserve(self, program: Program, dtype: np.dtype) -> Arrays:
        """The buffers of a program, for vectors of this type."""
        arrays = {}
        for name, size in program.buffer_sizes.items():
            n_bytes = size * dtype.itemsize
            if name not in self.buffers or self.buffers[name].size < n_bytes:
                self.buffers.pop(name, None)
                self.buffers[name] = self._device.zeros(n_bytes, dtype=np.uint8)
            arrays[name] = self.buffers[name][:n_bytes].view(dtype)
        self._transport.reserve(min(MESSAGE, program.longest_message) * dtype.itemsize)
        return arrays

    def pending_bytes(self, program: Program, dtype: np.dtype) -> int:
        """What `reserve` would still allocate."""
        held = {name: buffer.size for name, buffer in self.buffers.items()}
        sizes = program.buffer_sizes.items()
        return sum(max(0, size * dtype.itemsize - held.get(name, 0)) for name, size in sizes)

    def run(self, program: Program, x: Array, y: Array, terms: Terms | Visitor) -> None:
        """Collective. Return when both lanes are done."""
        began = time.perf_counter()
        with self._team.together():
            arrays = self.reserve(program, x.dtype) | {"x": x, "y": y}
        with self._team.together():
            timed = self._start(program, arrays, terms)
        seconds = dict.fromkeys(("compute", "exchange", *TERMS), 0.0)
        for stage, start, stop in timed:
            elapsed = self._device.lanes.seconds(start, stop)
            seconds[stage.lane] += elapsed
            if stage.lane == "compute" and stage.term is not None:
                seconds[stage.term] += elapsed
        sent, received = (x.itemsize * elements for elements in program.traffic)
        moved = {"sent_bytes": sent, "received_bytes": received}
        self.timing = {"wall": time.perf_counter() - began, **seconds, **moved}

    def _start(self, program: Program, arrays: Arrays, terms: Terms | Visitor) -> list[_Timed]:
        """Start every stage, then wait for both lanes."""
        lanes, timed = self._device.lanes, []
        failure: BaseException | None = None
        # For each lane and buffer, the marks after which it was last written and last used.
        written: dict[Lane, dict[str, Mark]] = {"compute": {}, "exchange": {}}
        used: dict[Lane, dict[str, Mark]] = {"compute": {}, "exchange": {}}
        try:
            ready = lanes.mark()
            with lanes.use("exchange"):
                lanes.wait_for(ready)
            for stage, touched in zip(program.schedule, program.touched, strict=True):
                other: Lane = "compute" if stage.lane == "exchange" else "exchange"
                with lanes.use(stage.lane), lanes.phase(stage.term or stage.lane):
                    for buffer in touched.read & written[other].keys():
                        lanes.wait_for(written[other][buffer])
                    for buffer in touched.written & used[other].keys():
                        lanes.wait_for(used[other][buffer])
                    start = lanes.mark()
                    for step in stage.steps:
                        log.log(TRACE, "rank %d: %s", self._team.rank, step)
                        if isinstance(step, Swap):
                            self._swap(step, arrays)
                        elif failure is None:
                            # After a failure the rank still swaps, so that no other waits for it.
                            try:
                                interrupts.check()
                                self._compute(step, program, arrays, terms)
                            except BaseException as error:
                                failure = error
                    stop = lanes.mark()
                used[stage.lane].update(dict.fromkeys(touched.read | touched.written, stop))
                written[stage.lane].update(dict.fromkeys(touched.written, stop))
                timed.append(_Timed(stage, start, stop))
            with lanes.use("exchange"):
                done = lanes.mark()
            lanes.wait_for(done)
            lanes.finish()
        except BaseException as error:
            self._team.abort(failure or error)
        if failure is not None:
            raise failure
        return timed

    def _compute(
        self, step: Step, program: Program, arrays: Arrays, terms: Terms | Visitor
    ) -> None:
        match step:
            case Mixed(source, target):
                x, y = self._matrix(source, arrays), _flat(target.span, arrays)
                cast(Terms, terms).mixed(step, x, y, program.rows[target.share])
            case SameSpin(_, source, target):
                x, y = self._matrix(source, arrays), self._matrix(target, arrays)
                cast(Terms, terms).same_spin(step, x, y)
            case Visit(_, _, source, target):
                theirs = _flat(source, arrays), _flat(target, arrays)
                cast(Visitor, terms).visit(step, *theirs, arrays["x"], arrays["y"])
            case Move(source, target, _, share, add):
                moves, starts = program.moves[id(step)], program.rows[share].starts
                short = self._device.short if arrays[source].dtype != DOUBLE else None
                (short or self._device).vectors.move(
                    moves, starts, arrays[source], arrays[target], add=add
                )
            case Clear(target):
                self._device.zero(_flat(target, arrays))
            case Copy(source, target, add=True):
                sums = _flat(target, arrays)
                sums += _flat(source, arrays)
            case Copy(source, target):
                self._device.copy(_flat(source, arrays), _flat(target, arrays))

    def _matrix(self, window: Window, arrays: Arrays) -> Array:
        frame, flat = window.frame, _flat(window.span, arrays)
        shape = frame.rows.size, frame.columns.size
        strides = frame.row_stride * flat.itemsize, flat.itemsize
        return self._device.xp.lib.stride_tricks.as_strided(flat, shape, strides)

    def _swap(self, step: Swap, arrays: Arrays) -> None:
        source, target = _flat(step.source, arrays), _flat(step.target, arrays)
        for start in range(0, max(source.size, target.size), MESSAGE):
            sent, got = (
                array[start : start + MESSAGE].view(np.uint8) for array in (source, target)
            )
            self._transport.swap(step.to, sent, step.origin, got)


def _flat(span: Span, arrays: Arrays) -> Array:
    return arrays[span.buffer if span.size else "x"][span.start : span.stop]
