"""The exchange whose traffic falls as the grid grows.

Rank (i, j) gathers its rows at full width, a slab at a time, and applies the mixed term from them
to its own columns of all rows. Those partial sums go to their owners while the same-spin terms
compute. For these a rank gathers all strings of one spin for a share of the other, so no clique is
ever cut. That is about p_alpha + p_beta shares received, not p_alpha p_beta.

Of a packed matrix only the stored part of the mixed term is formed, and one same-spin term serves
both spins: H C = Y + sign Y^T + M(C), with Y = H_beta C.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from fulqrum_gpu.devices.base import Lane
from fulqrum_gpu.parallel import windows
from fulqrum_gpu.parallel.distribution import Distribution, Frame, Pattern
from fulqrum_gpu.parallel.grid import Grid
from fulqrum_gpu.parallel.schedule import (
    Clear,
    Copy,
    Mixed,
    Move,
    SameSpin,
    Schedule,
    Span,
    Stage,
    Step,
    Stored,
    Swap,
    Term,
    Window,
    tidied,
)
from fulqrum_gpu.parallel.stripe import Stripe
from fulqrum_gpu.parallel.windows import Factors, Patch, Region, frames_for, held_frame, patches

_SLABS = 8  # in which a share's own rows are gathered, at the most
#: For each rank, the regions that it works on in one round.
Regions = Callable[[int], list[Region]]


def gathers_rows(pattern: Pattern, grid: Grid) -> bool:
    """Whether a rank lacks whole rows of the matrix."""
    return pattern.sign is not None or grid.alpha.parts > 1


def slabs(pattern: Pattern, grid: Grid) -> tuple[int, int]:
    """The rounds of the mixed term, and the elements of a same-spin window.

    Neither depends on the pattern's irrep, so that all irreps use the same link tables.
    """
    if not gathers_rows(pattern, grid):
        return 1, windows.SLAB
    rows = sum(map(len, pattern.row_groups)) / grid.beta.parts
    gathered = rows * max(map(len, pattern.column_groups))
    elements = max(windows.SLAB, math.ceil(gathered / (2 * _SLABS * grid.alpha.parts)))
    return max(1, math.ceil(gathered / (2 * elements))), elements


class _Round(NamedTuple):
    """Filling windows, working on them, and returning the results."""

    term: Term
    fetch: list[Step]
    work: list[Step]
    give: list[Step]


class _Messages:
    """Lays patches out in a staging buffer. What goes to several peers is laid out once."""

    def __init__(self, buffer: str, *, shared: bool) -> None:
        self.frames: list[tuple[Patch, Frame]] = []
        self._buffer = buffer
        self._end = 0
        self._known: dict[tuple[Patch, ...], Span] | None = {} if shared else None

    def add(self, message: Sequence[Patch]) -> Span:
        if self._known is not None and tuple(message) in self._known:
            return self._known[tuple(message)]
        start = self._end
        for patch in message:
            _, rows, columns = patch.stored
            self.frames.append((patch, Frame(rows, columns, self._end, columns.size)))
            self._end += patch.stored.size
        span = Span(self._buffer, start, self._end)
        if self._known is not None:
            self._known[tuple(message)] = span
        return span


class _Panel:
    """Builds one rank's schedule."""

    def __init__(
        self, source: Distribution, target: Distribution, rank: int, reading: Factors | None
    ) -> None:
        self.source, self.target = source, target
        self.grid = source.grid
        self.rank = rank
        self.reading = reading
        self.mixed_rounds, self.slab = slabs(source.pattern, self.grid)
        self._turn = 0
        ranks = self.grid.size
        shifts = (((rank + d) % ranks, (rank - d) % ranks) for d in range(1, ranks))
        self._shifts = [shift for shift in shifts if any(map(self._may_trade_with, shift))]

    def _may_trade_with(self, peer: int) -> bool:
        (i, j), (k, m) = self.grid.coords(self.rank), self.grid.coords(peer)
        common = math.gcd(*self.grid.shape)
        mirrors = (i - m) % common == 0 or (j - k) % common == 0
        return i == k or j == m or (mirrors and self.source.pattern.sign is not None)

    def _next_buffer(self) -> str:
        """On several ranks, one window fills while the other is worked on."""
        self._turn += 1
        return f"window{self._turn % min(2, self.grid.size)}"

    def _fetch(
        self, of: Distribution, stored: str, regions: Regions, buffer: str, frames: list[Frame]
    ) -> list[Step]:
        """Fill this rank's windows from all ranks' shares, and send what the others' need."""
        pattern, rank, mine = of.pattern, self.rank, regions(self.rank)
        factors = self.reading or windows.FOR_PRODUCTS
        outgoing = _Messages("outgoing", shared=True)
        incoming = _Messages("incoming", shared=False)
        swaps: list[Step] = []
        for to, origin in self._shifts:
            sent = outgoing.add(patches(of, rank, regions(to)))
            swaps.append(Swap(to, sent, origin, incoming.add(patches(of, origin, mine))))
        own = [(patch, held_frame(of, rank, patch)) for patch in patches(of, rank, mine)]
        packed = [
            windows.carried(pattern, patch, held_frame(of, rank, patch), frame)
            for patch, frame in outgoing.frames
        ]

        def unpack(source: str, placed: list[tuple[Patch, Frame]]) -> Move:
            rectangles = [windows.unpacked(pattern, *pair, frames, factors) for pair in placed]
            return Move(source, buffer, rectangles, of.share(rank), add=False)

        pack = Move(stored, "outgoing", packed, of.share(rank), add=False)
        return [pack, *swaps, unpack(stored, own), unpack("incoming", incoming.frames)]

    def _give(self, regions: Regions, buffer: str, frames: list[Frame]) -> list[Step]:
        """Add this rank's windows to all ranks' shares of y, and take what the others' give."""
        of, rank, mine = self.target, self.rank, regions(self.rank)
        outgoing = _Messages("outgoing", shared=False)
        incoming = _Messages("incoming", shared=False)
        swaps: list[Step] = []
        for to, origin in self._shifts:
            got = incoming.add(patches(of, rank, regions(origin)))
            swaps.append(Swap(to, outgoing.add(patches(of, to, mine)), origin, got))
        own = [(patch, held_frame(of, rank, patch)) for patch in patches(of, rank, mine)]
        arrived = [
            windows.carried(of.pattern, patch, frame, held_frame(of, rank, patch))
            for patch, frame in incoming.frames
        ]

        def fold(target: str, placed: list[tuple[Patch, Frame]]) -> Move:
            rectangles = [windows.folded(of.pattern, patch, frames, to) for patch, to in placed]
            return Move(buffer, target, rectangles, of.share(rank), add=target == "y")

        add = Move("incoming", "y", arrived, of.share(rank), add=True)
        return [fold("outgoing", outgoing.frames), *swaps, fold("y", own), add]

    def mixed(self, sums: Stored) -> Iterator[_Round]:
        """The rounds of the mixed term, which adds to `sums`."""
        pattern = self.source.pattern
        if not gathers_rows(pattern, self.grid):
            blocks = self.source.share(self.rank).blocks.values()
            yield _Round("mixed", [], [Mixed(Window("x", b.frame), sums) for b in blocks], [])
            return

        def regions(turn: int, rank: int) -> list[Region]:
            found = []
            for pair in pattern.pairs:
                rows = self.grid.rows(rank, pattern.row_groups[pair[0]])
                columns = Stripe.of(pattern.column_groups[pair[1]])
                found.append(Region(pair, rows.part(turn, self.mixed_rounds), columns))
            return [region for region in found if region.size]

        for turn in range(self.mixed_rounds):
            buffer = self._next_buffer()
            frames, _ = frames_for(regions(turn, self.rank), "mixed", self.source.alignment)
            fetch = self._fetch(self.source, "x", partial(regions, turn), buffer, frames)
            work: list[Step] = [Mixed(Window(buffer, frame), sums) for frame in frames]
            yield _Round("mixed", fetch, work, [])

    def beta_in_place(self) -> _Round:
        """The beta term where a rank has whole columns of the matrix."""
        work: list[Step] = []
        targets = self.target.share(self.rank).blocks
        for pair, block in self.source.share(self.rank).blocks.items():
            if pair in targets and (columns := block.columns.meet(targets[pair].columns)).size:
                source = Window("x", block.frame.with_columns(columns))
                target = Window("y", targets[pair].frame.with_columns(columns))
                work.append(SameSpin("beta", source, target))
        return _Round("beta", [], work, [])

    def same_spin(self, term: Term) -> Iterator[_Round]:
        """The rounds of a same-spin term, on slabs of the other spin's strings."""
        grid, sides = self.grid, (self.source.pattern, self.target.pattern)
        pairs = [pair for pair in sides[0].pairs if pair in sides[1].pairs]
        acted = [side.column_groups if term == "alpha" else side.row_groups for side in sides]
        idle = [side.row_groups if term == "alpha" else side.column_groups for side in sides]
        acted_index, idle_index = (1, 0) if term == "alpha" else (0, 1)
        width = windows.slab_width(max(sum(map(len, groups)) for groups in acted), self.slab)

        def taken(rank: int, group: int) -> Stripe:
            """The ranks that have the same strings of the idle spin divide them."""
            (i, j), (p_alpha, p_beta) = grid.coords(rank), grid.shape
            common = min(idle[0][group], idle[1][group], key=len)
            if term == "alpha":
                return grid.rows(rank, common).part(i, p_alpha)
            return grid.columns(rank, common).part(j, p_beta)

        def regions(side: int, turn: int, rank: int) -> list[Region]:
            found = []
            for pair in pairs:
                slab = taken(rank, pair[idle_index]).cut(turn * width, (turn + 1) * width)
                whole = Stripe.of(acted[side][pair[acted_index]])
                if slab.size:
                    found.append(
                        Region(pair, *((slab, whole) if term == "alpha" else (whole, slab)))
                    )
            return found

        def window(buffer: str, frame: Frame) -> Window:
            return Window(buffer, frame.transposed() if term == "alpha" else frame)

        sizes = (taken(rank, pair[idle_index]).size for rank in range(grid.size) for pair in pairs)
        for turn in range(-(-max(sizes, default=0) // width)):
            buffer = self._next_buffer()
            inputs, outputs = partial(regions, 0, turn), partial(regions, 1, turn)
            sources, middle = frames_for(inputs(self.rank), term, self.source.alignment)
            targets, end = frames_for(outputs(self.rank), term, self.target.alignment, middle)
            fetch = self._fetch(self.source, "x", inputs, buffer, sources)
            work: list[Step] = [
                SameSpin(term, window(buffer, source), window(buffer, target))
                for source, target in zip(sources, targets, strict=True)
            ]
            if self.reading:
                fetch += self._fetch(self.target, "y", outputs, buffer, targets)
                yield _Round(term, fetch, work, [])
            else:
                give = self._give(outputs, buffer, targets)
                yield _Round(term, fetch, [Clear(Span(buffer, middle, end)), *work], give)

    def trade_sums(self, parts: list[range]) -> list[list[Step]]:
        """Between y and the sums, for each shift along the grid's column."""
        (i, j), p_beta = self.grid.coords(self.rank), self.grid.beta.parts
        y = Span("y", 0, len(parts[j]))
        sums = [Span("sums", part.start, part.stop) for part in parts]
        own = Copy(y, sums[j], add=False) if self.reading else Copy(sums[j], y, add=True)
        trades: list[list[Step]] = [[own]]
        for d in range(1, p_beta):
            to, origin = self.grid.rank(i, j + d), self.grid.rank(i, j - d)
            if self.reading:
                trades.append([Swap(to, y, origin, sums[j - d])])
                continue
            trades.append([])
            for start in range(0, max(y.size, sums[(j + d) % p_beta].size), self.slab):
                sent, added = (_cut(s, start, self.slab) for s in (sums[(j + d) % p_beta], y))
                got = Span("incoming", 0, added.size)
                trades[-1] += [Swap(to, sent, origin, got), Copy(got, added, add=True)]
        return trades


def _cut(span: Span, start: int, size: int) -> Span:
    first = min(span.start + start, span.stop)
    return Span(span.buffer, first, min(first + size, span.stop))


def panel_schedule(
    source: Distribution,
    target: Distribution,
    rank: int,
    terms: Collection[Term],
    reading: Factors | None = None,
) -> Schedule:
    """One rank's steps for y += terms x, where x and y lie on one grid and have one sign.

    With `reading`, y is the bra of an expectation value: targets are filled from it, and it does
    not change. Windows then get these factors, and the mixed term's target the stored numbers.
    """
    panel, grid = _Panel(source, target, rank, reading), source.grid
    moving: Lane = "exchange" if grid.size > 1 else "compute"
    packed = source.pattern.sign is not None
    stages: Schedule = []
    rounds: list[_Round] = []
    returns: list[list[Step]] = []
    if "mixed" in terms:
        sums = Stored("y", target.share(rank))
        if grid.beta.parts > 1:
            share, parts = target.column_share(rank)
            sums = Stored("sums", share)
            if reading:
                stages += [Stage(moving, "mixed", steps) for steps in panel.trade_sums(parts)]
            else:
                stages.append(Stage("compute", "mixed", [Clear(Span("sums", 0, share.size))]))
                returns = panel.trade_sums(parts)
        rounds += panel.mixed(sums)
    first_same_spin = len(rounds)
    if "alpha" in terms and not packed:
        rounds += panel.same_spin("alpha")
    if "beta" in terms:
        in_place = grid.beta.parts == 1 and not packed
        rounds += [panel.beta_in_place()] if in_place else panel.same_spin("beta")

    # A round's results, and a share of the sums, leave once the next round's kernels have started.
    waiting: Schedule = []
    for number, (term, fetch, work, give) in enumerate(rounds):
        stages += [Stage(moving, term, fetch), Stage("compute", term, work), *waiting]
        waiting = [Stage(moving, term, give)]
        if grid.size == 1:  # there is one window
            stages.append(waiting.pop())
        if number >= first_same_spin:
            due = -(-len(returns) // (len(rounds) - number))
            stages += [Stage(moving, "mixed", returns.pop(0)) for _ in range(due)]
    return tidied([*stages, *waiting, *(Stage(moving, "mixed", steps) for steps in returns)])
