"""An exchange as plain data: the steps that one rank takes in one product.

Buffer "x" is the rank's share of the input and "y" its share of the output; the others are the
exchange's own. Stages are listed in the order in which the host starts them. Each runs on one lane,
and waits for those of the other lane that touch the same buffers. The exchange lane has only swaps,
and those of one stage travel together.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from fulqrum_gpu.devices.base import Lane
from fulqrum_gpu.parallel.distribution import Frame, Share
from fulqrum_gpu.parallel.stripe import Stripe

Term = Literal["alpha", "beta", "mixed"]
TERMS: tuple[Term, ...] = ("alpha", "beta", "mixed")


class Span(NamedTuple):
    """Consecutive elements of a buffer."""

    buffer: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        """How many."""
        return self.stop - self.start


class Window(NamedTuple):
    """A dense matrix in a buffer, whose rows are contiguous."""

    buffer: str
    frame: Frame

    @property
    def span(self) -> Span:
        """From its first element to the end of its last row."""
        frame = self.frame
        length = (frame.rows.size - 1) * frame.row_stride + frame.columns.size
        return Span(self.buffer, frame.offset, frame.offset + length)


class Stored(NamedTuple):
    """A whole buffer that is laid out as `share`."""

    buffer: str
    share: Share

    @property
    def span(self) -> Span:
        """All of it."""
        return Span(self.buffer, 0, self.share.size)


class Rectangle(NamedTuple):
    """target = factor * source, for the elements with column - row < reach."""

    rows: Stripe
    columns: Stripe
    source: Frame
    target: Frame
    reach: int
    factor: float
    diagonal_factor: float


class Mixed(NamedTuple):
    """target += the mixed-spin term of some whole or partial rows of one block."""

    source: Window
    target: Stored


class SameSpin(NamedTuple):
    """target += a same-spin term of source. The windows' rows are that spin's strings."""

    term: Term
    source: Window
    target: Window


class Visit(NamedTuple):
    """A term between this rank's share of a list and that of rank `origin`, which may be the same.

    `source` is that rank's x, and `target` takes its sums. This rank's go to its own y.
    """

    term: Term
    origin: int
    source: Span
    target: Span


class Move(NamedTuple):
    """Copy or add rectangles. `share` lays out whichever side has triangles."""

    source: str
    target: str
    rectangles: list[Rectangle]
    share: Share
    add: bool


class Clear(NamedTuple):
    """target = 0."""

    target: Span


class Copy(NamedTuple):
    """target = source."""

    source: Span
    target: Span


class Add(NamedTuple):
    """target += each of the spans of its size, of which `source` is a whole number."""

    source: Span
    target: Span


class Swap(NamedTuple):
    """Send `source` to rank `to` while `target` arrives from rank `origin`; either may be empty."""

    to: int
    source: Span
    origin: int
    target: Span


Step = Mixed | SameSpin | Visit | Move | Clear | Copy | Add | Swap
NOTHING = Span("x", 0, 0)


class Stage(NamedTuple):
    """Steps that follow one another on one lane, for the sake of one term or of the exchange."""

    lane: Lane
    term: Term | None
    steps: list[Step]


Schedule = list[Stage]


def steps_of(schedule: Schedule) -> Iterator[Step]:
    """All steps, in order."""
    return (step for stage in schedule for step in stage.steps)


def tidied(schedule: Schedule) -> Schedule:
    """Without steps that do nothing, and with neighbouring stages of one term joined."""
    stages: Schedule = []
    for lane, term, steps in schedule:
        steps = [step for step in steps if _has_work(step)]
        if stages and term is not None and stages[-1].term == term:
            stages[-1].steps.extend(steps)
        elif steps:
            stages.append(Stage(lane, term, steps))
    return stages


def _has_work(step: Step) -> bool:
    match step:
        case Move():
            return bool(step.rectangles)
        case Mixed() | SameSpin() | Visit():
            return True
        case Swap():
            return step.source.size + step.target.size > 0
        case Add():
            return step.source.size > 0
    return step.target.size > 0


def _read_and_written(step: Step) -> tuple[str | None, str | None]:
    """The buffer that a step reads, and the one that it writes."""
    match step:
        case Move():
            return step.source, step.target
        case Clear():
            return None, step.target.buffer
        case Swap() | Visit():
            source, target = step.source, step.target
            return source.buffer if source.size else None, target.buffer if target.size else None
    return step.source.buffer, step.target.buffer


def awaited(schedule: Schedule) -> list[int | None]:
    """For each stage, the last one of the other lane that must be done before it starts."""
    # The stages in which each lane last wrote and last used each buffer.
    written: dict[tuple[Lane, str], int] = {}
    used: dict[tuple[Lane, str], int] = {}
    found = []
    for number, (lane, _, steps) in enumerate(schedule):
        other: Lane = "compute" if lane == "exchange" else "exchange"
        reads, writes = zip(*map(_read_and_written, steps), strict=True)
        conflicts = [written.get((other, buffer), -1) for buffer in reads]
        conflicts += [used.get((other, buffer), -1) for buffer in writes]
        found.append(max(conflicts) if max(conflicts) >= 0 else None)
        used.update({(lane, buffer): number for buffer in filter(None, reads + writes)})
        written.update({(lane, buffer): number for buffer in filter(None, writes)})
    return found


def peers_of(stage: Stage) -> set[int]:
    """The ranks that it sends to or receives from."""
    swaps = [step for step in stage.steps if isinstance(step, Swap)]
    return {s.to for s in swaps if s.source.size} | {s.origin for s in swaps if s.target.size}


def buffer_sizes(schedule: Schedule) -> dict[str, int]:
    """The elements that each of the exchange's own buffers must hold."""
    sizes: dict[str, int] = {}
    for step in steps_of(schedule):
        for span in _spans(step):
            if span.size and span.buffer not in ("x", "y"):
                sizes[span.buffer] = max(sizes.get(span.buffer, 0), span.stop)
    return sizes


def _spans(step: Step) -> Iterator[Span]:
    for field in step:
        if isinstance(field, Span):
            yield field
        elif isinstance(field, Window | Stored):
            yield field.span


def traffic(schedule: Schedule) -> tuple[int, int]:
    """The elements sent and received."""
    swaps = [step for step in steps_of(schedule) if isinstance(step, Swap)]
    return sum(swap.source.size for swap in swaps), sum(swap.target.size for swap in swaps)
