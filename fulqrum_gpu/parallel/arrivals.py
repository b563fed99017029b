"""Applying the shares that a ring brings, one by one, to this rank's own share of the output.

A share of a packed matrix stands for two parts of the whole one, itself and its mirror image, and
each is applied in turn. Nothing is sent back, so both same-spin terms are needed.
"""

from collections.abc import Collection, Iterator

from fulqrum_gpu.parallel import windows
from fulqrum_gpu.parallel.distribution import Distribution, Frame
from fulqrum_gpu.parallel.ring import Arrival, Route
from fulqrum_gpu.parallel.schedule import (
    Clear,
    Mixed,
    Move,
    SameSpin,
    Schedule,
    Span,
    Stage,
    Step,
    Stored,
    Term,
    Window,
    tidied,
)
from fulqrum_gpu.parallel.windows import WINDOW, Region, frames_for, held_frame, patches


class _Image:
    """One block of an arrived share, as it is or mirrored."""

    def __init__(
        self, source: Distribution, arrival: Arrival, region: Region, *, mirrored: bool
    ) -> None:
        self.source = source
        self.arrival = arrival
        self.region = region
        self.mirrored = mirrored

    def in_place(self) -> Window | None:
        """The block where it arrived, if it is a plain matrix."""
        if self.mirrored or self.source.pattern.is_triangle(self.region.pair):
            return None
        block = self.source.share(self.arrival.origin).blocks[self.region.pair]
        return Window(self.arrival.buffer, block.frame)

    def fill(self, region: Region, frames: list[Frame], end: int) -> list[Step]:
        """Clear the window buffer up to `end`, and put a part of the image in its first frame."""
        source, origin = self.source, self.arrival.origin
        rectangles = [
            windows.unpacked(
                source.pattern, patch, held_frame(source, origin, patch), frames,
                windows.FOR_PRODUCTS,
            )
            for patch in patches(source, origin, [region])
            if patch.mirrored == self.mirrored
        ]  # fmt: skip
        move = Move(self.arrival.buffer, WINDOW, rectangles, source.share(origin), add=False)
        return [Clear(Span(WINDOW, 0, end)), move]


def _images(source: Distribution, arrival: Arrival) -> Iterator[_Image]:
    for pair, block in source.share(arrival.origin).blocks.items():
        yield _Image(source, arrival, Region(pair, block.rows, block.columns), mirrored=False)
        if source.pattern.sign:
            region = Region((pair[1], pair[0]), block.columns, block.rows)
            yield _Image(source, arrival, region, mirrored=True)


def _mixed(image: _Image, target: Stored) -> Iterator[Step]:
    if window := image.in_place():
        yield Mixed(window, target)
        return
    count = min(-(-image.region.size // (2 * windows.SLAB)), image.region.rows.size)
    for k in range(count):
        slab = image.region._replace(rows=image.region.rows.part(k, count))
        frames, end = frames_for([slab], "mixed", image.source.alignment)
        yield from image.fill(slab, frames, end)
        yield Mixed(Window(WINDOW, frames[0]), target)


def _same_spin(term: Term, image: _Image, target: Distribution, rank: int) -> Iterator[Step]:
    pair, rows, columns = image.region
    share = target.share(rank)
    if pair not in share.blocks:
        return
    block = share.blocks[pair]
    idle = rows.meet(block.rows) if term == "alpha" else columns.meet(block.columns)
    window = image.in_place()
    if term == "beta" and window and idle.size:
        source = Window(window.buffer, window.frame.with_columns(idle))
        yield SameSpin(term, source, Window("y", block.frame.with_columns(idle)))
        return
    acted = (columns, block.columns) if term == "alpha" else (rows, block.rows)
    width = windows.slab_width(max(stripe.size for stripe in acted), windows.SLAB)
    for start in range(0, idle.size, width):
        slab = idle.cut(start, start + width)
        before, after = (
            Region(pair, slab, stripe) if term == "alpha" else Region(pair, stripe, slab)
            for stripe in acted
        )
        frames, end = frames_for([before, after], term, target.alignment)
        yield from image.fill(before, frames, end)
        lines = [frame.transposed() if term == "alpha" else frame for frame in frames]
        yield SameSpin(term, Window(WINDOW, lines[0]), Window(WINDOW, lines[1]))
        rectangles = [
            windows.folded(target.pattern, patch, frames[1:], block.frame)
            for patch in patches(target, rank, [after])
            if not patch.mirrored
        ]
        yield Move(WINDOW, "y", rectangles, share, add=True)


def arrivals_schedule(
    route: Route, source: Distribution, target: Distribution, rank: int, terms: Collection[Term]
) -> Schedule:
    """One rank's steps for y += terms x, as the shares of x come by."""
    stages: Schedule = []
    y = Stored("y", target.share(rank))
    for event in route:
        if not isinstance(event, Arrival):
            stages.append(Stage("exchange", None, [event]))
            continue
        for term in terms:
            for image in _images(source, event):
                steps = (
                    _mixed(image, y) if term == "mixed" else _same_spin(term, image, target, rank)
                )
                stages.append(Stage("compute", term, list(steps)))
    return tidied(stages)
