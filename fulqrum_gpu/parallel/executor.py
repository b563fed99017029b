"""Running a schedule on a device's two lanes."""

import time
from typing import Protocol, cast

import numpy as np

from fulqrum_gpu import interrupts
from fulqrum_gpu.devices.base import DOUBLE, Array, Device, Mark, VectorKernels
from fulqrum_gpu.devices.short import ShortVectors
from fulqrum_gpu.log import TRACE, log
from fulqrum_gpu.parallel.program import Program
from fulqrum_gpu.parallel.schedule import (
    TERMS,
    Add,
    Clear,
    Copy,
    Mixed,
    Move,
    SameSpin,
    Span,
    Step,
    Swap,
    Visit,
    Window,
)
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import Message, Transport
from fulqrum_gpu.tables.moves import Rows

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


class Executor:
    """Owns the exchange's buffers, which it allocates when they are first needed."""

    def __init__(self, team: Team, device: Device, transport: Transport) -> None:
        self._team = team
        self._device = device
        self._transport = transport
        self.buffers: dict[str, Array] = {}
        #: Of the last run: seconds of wall, compute, exchange and each term, and bytes moved.
        self.timing: dict[str, float] = {}
        #: The seconds of each of its stages.
        self.stage_seconds: list[float] = []

    def reserve(self, program: Program, dtype: np.dtype) -> Arrays:
        """The buffers of a program, for vectors of this type."""
        arrays = {}
        for name, size in program.buffer_sizes.items():
            n_bytes = size * dtype.itemsize
            if name not in self.buffers or self.buffers[name].size < n_bytes:
                self.buffers.pop(name, None)
                self.buffers[name] = self._device.zeros(n_bytes, dtype=np.uint8)
            arrays[name] = self.buffers[name][:n_bytes].view(dtype)
        self._transport.reserve(program.longest_message * dtype.itemsize)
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
            marks = self._start(program, arrays, terms)
        self.stage_seconds = [self._device.lanes.seconds(*pair) for pair in marks]
        seconds = dict.fromkeys(("compute", "exchange", *TERMS), 0.0)
        for stage, elapsed in zip(program.schedule, self.stage_seconds, strict=True):
            seconds[stage.lane] += elapsed
            if stage.term is not None:
                seconds[stage.term] += elapsed
        sent, received = (x.itemsize * elements for elements in program.traffic)
        moved = {"sent_bytes": sent, "received_bytes": received}
        self.timing = {"wall": time.perf_counter() - began, **seconds, **moved}

    def _start(
        self, program: Program, arrays: Arrays, terms: Terms | Visitor
    ) -> list[tuple[Mark, Mark]]:
        """Start every stage, then wait for both lanes. Gives each stage's start and stop."""
        lanes, transport = self._device.lanes, self._transport
        marks: list[tuple[Mark, Mark]] = []
        failure: BaseException | None = None
        last_lane = None
        try:
            ready = lanes.mark()
            with lanes.use("exchange"):
                lanes.wait_for(ready)
            for number, (lane, term, steps) in enumerate(program.schedule):
                awaited, peers = program.awaited[number], program.peers[number]
                log.log(TRACE, "rank %d: %s", self._team.rank, steps)
                with lanes.use(lane), lanes.phase(term or lane), transport.watching(peers):
                    if awaited is not None:
                        lanes.wait_for(marks[awaited][1])
                    start = marks[-1][1] if lane == last_lane and awaited is None else lanes.mark()
                    if lane == "exchange":
                        transport.trade([_message(cast(Swap, step), arrays) for step in steps])
                    elif failure is None:
                        # After a failure the rank still trades, so that no other waits for it.
                        try:
                            for step in steps:
                                interrupts.check()
                                self._compute(step, program, arrays, terms)
                        except BaseException as error:
                            failure = error
                    marks.append((start, lanes.mark()))
                last_lane = lane
            for (_, stop), peers in zip(marks, program.peers, strict=True):
                if peers:
                    transport.complete(stop, peers)
            with lanes.use("exchange"):
                done = lanes.mark()
            lanes.wait_for(done)
            lanes.finish()
        except BaseException as error:
            self._team.abort(failure or error)
        if failure is not None:
            raise failure
        return marks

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
                vectors = self._vectors(arrays["x"])
                vectors.move(moves, starts, arrays[source], arrays[target], add=add)
            case Clear(target):
                self._device.zero(_flat(target, arrays))
            case Add(source, target):
                rows = _flat(source, arrays).reshape(-1, target.size)
                self._vectors(rows).add_rows(rows, _flat(target, arrays))
            case Copy(source, target):
                self._device.copy(_flat(source, arrays), _flat(target, arrays))

    def _vectors(self, like: Array) -> VectorKernels | ShortVectors:
        short = self._device.short if like.dtype != DOUBLE else None
        return (short or self._device).vectors

    def _matrix(self, window: Window, arrays: Arrays) -> Array:
        frame, flat = window.frame, _flat(window.span, arrays)
        shape = frame.rows.size, frame.columns.size
        strides = frame.row_stride * flat.itemsize, flat.itemsize
        return self._device.xp.lib.stride_tricks.as_strided(flat, shape, strides)


def _message(swap: Swap, arrays: Arrays) -> Message:
    source, target = (_flat(span, arrays).view(np.uint8) for span in (swap.source, swap.target))
    return Message(swap.to, source, swap.origin, target)


def _flat(span: Span, arrays: Arrays) -> Array:
    return arrays[span.buffer if span.size else "x"][span.start : span.stop]
