"""The exchange whose traffic falls as the grid grows.

Rank (i, j) gathers its rows at full width, a slab at a time, and applies the mixed term from them
to its own columns of all rows. Those partial sums then go to their owners. For the same-spin terms
a rank gathers all strings of one spin for a share of the other, so no clique is ever cut. That is
about p_alpha + p_beta shares received, not p_alpha p_beta.

Of a packed matrix only the stored part of the mixed term is formed, and one same-spin term serves
both spins: H C = Y + sign Y^T + M(C), with Y = H_beta C.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from functools import partial

from fulqrum_gpu.parallel import pipeline, windows
from fulqrum_gpu.parallel.distribution import Distribution, Frame, Pair, Pattern
from fulqrum_gpu.parallel.grid import Grid
from fulqrum_gpu.parallel.messages import Nodes, node_numbers
from fulqrum_gpu.parallel.pipeline import Round
from fulqrum_gpu.parallel.rounds import LINES_OUT, ROWS_IN, Gathering, Peers, giving
from fulqrum_gpu.parallel.schedule import (
    Clear,
    Mixed,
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
from fulqrum_gpu.parallel.stripe import Stripe
from fulqrum_gpu.parallel.sums import Sums
from fulqrum_gpu.parallel.windows import WINDOW, Factors, Region, frames_for

_SLABS = 8  # in which a share's own rows are gathered, at the most
_OVERLAPPING = 6  # rounds of the mixed term, of which no kernel hides the first one's traffic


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
    # More rounds overlap better, as long as each block's launch stays large.
    affordable = int(2 * gathered / (windows.SLAB * len(pattern.row_groups)))
    least = min(_OVERLAPPING, affordable) if grid.size > 1 else 1
    return max(1, least, math.ceil(gathered / (2 * elements))), elements


def _matched(
    sources: Iterable[Pair], targets: Iterable[Pair], term: Term
) -> list[tuple[Pair, Pair]]:
    """The blocks that a same-spin term joins: those with the same group of the other spin."""
    idle = 0 if term == "alpha" else 1
    by_group = {pair[idle]: pair for pair in targets}
    return [(pair, by_group[pair[idle]]) for pair in sources if pair[idle] in by_group]


class _Panel:
    """Builds one rank's rounds."""

    def __init__(
        self, source: Distribution, target: Distribution, peers: Peers, reading: Factors | None
    ) -> None:
        self.source, self.target = source, target
        self.grid = source.grid
        self.peers = peers
        self.rank = peers.rank
        self.reading = reading
        self.factors = reading or windows.FOR_PRODUCTS
        self.mixed_rounds, self.slab = slabs(source.pattern, self.grid)

    def mixed(self, sums: Stored) -> Iterator[Round]:
        """The rounds of the mixed term, which adds to `sums`."""
        pattern = self.source.pattern
        if not gathers_rows(pattern, self.grid):
            blocks = self.source.share(self.rank).blocks.values()
            yield Round.in_place("mixed", [Mixed(Window("x", b.frame), sums) for b in blocks])
            return

        def regions(turn: int, rank: int) -> list[Region]:
            found = []
            for pair in pattern.pairs:
                rows = self.grid.rows(rank, pattern.row_groups[pair[0]])
                columns = Stripe.of(pattern.column_groups[pair[1]])
                found.append(Region(pair, rows.part(turn, self.mixed_rounds), columns))
            return [region for region in found if region.size]

        for turn in range(self.mixed_rounds):
            frames, _ = frames_for(regions(turn, self.rank), "mixed", self.source.alignment)
            gathering = Gathering(self.peers, "mixed", self.factors)
            gathering.add(self.source, "x", partial(regions, turn), frames)
            yield gathering.round([Mixed(Window(WINDOW, frame), sums) for frame in frames])

    def beta_in_place(self) -> list[Step]:
        """The beta term where a rank has whole columns of the matrix."""
        work: list[Step] = []
        sources, targets = (side.share(self.rank).blocks for side in (self.source, self.target))
        for ours, theirs in _matched(sources, targets, "beta"):
            if (columns := sources[ours].columns.meet(targets[theirs].columns)).size:
                source = Window("x", sources[ours].frame.with_columns(columns))
                target = Window("y", targets[theirs].frame.with_columns(columns))
                work.append(SameSpin("beta", source, target))
        return work

    def same_spin(self, term: Term) -> Iterator[Round]:
        """The rounds of a same-spin term, on slabs of the other spin's strings."""
        grid, sides = self.grid, (self.source.pattern, self.target.pattern)
        matched = _matched(sides[0].pairs, sides[1].pairs, term)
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
            for pair in (both[side] for both in matched):
                slab = taken(rank, pair[idle_index]).cut(turn * width, (turn + 1) * width)
                whole = Stripe.of(acted[side][pair[acted_index]])
                if slab.size:
                    found.append(
                        Region(pair, *((slab, whole) if term == "alpha" else (whole, slab)))
                    )
            return found

        def window(frame: Frame) -> Window:
            return Window(WINDOW, frame.transposed() if term == "alpha" else frame)

        groups = [pair[idle_index] for pair, _ in matched]
        sizes = (taken(rank, group).size for rank in range(grid.size) for group in groups)
        for turn in range(-(-max(sizes, default=0) // width)):
            inputs, outputs = partial(regions, 0, turn), partial(regions, 1, turn)
            sources, middle = frames_for(inputs(self.rank), term, self.source.alignment)
            targets, end = frames_for(outputs(self.rank), term, self.target.alignment, middle)
            gathering = Gathering(self.peers, term, self.factors)
            gathering.add(self.source, "x", inputs, sources)
            work: list[Step] = [
                SameSpin(term, window(source), window(target))
                for source, target in zip(sources, targets, strict=True)
            ]
            if self.reading:
                gathering.add(self.target, "y", outputs, targets)
                yield gathering.round(work)
            else:
                filled = gathering.round([Clear(Span(WINDOW, middle, end)), *work])
                yield giving(filled, self.peers, self.target, outputs, targets)


def panel_schedule(
    source: Distribution,
    target: Distribution,
    rank: int,
    terms: Collection[Term],
    reading: Factors | None = None,
    nodes: Nodes | None = None,
) -> Schedule:
    """One rank's steps for y += terms x, where x and y lie on one grid and have one sign.

    With `reading`, y is the bra of an expectation value: targets are filled from it, and it does
    not change. Windows then get these factors, and the mixed term's target the stored numbers. Such
    a bra may have another irrep, or the other sign.
    """
    grid, packed = source.grid, source.pattern.sign is not None
    node_of = node_numbers(nodes or [range(grid.size)])
    panel = _Panel(source, target, Peers(grid, rank, node_of, packed=packed), reading)
    opening: Schedule = []
    closing: Schedule = []
    mixed: list[Round] = []
    if "mixed" in terms and grid.beta.parts == 1:
        mixed += panel.mixed(Stored("y", target.share(rank)))
    elif "mixed" in terms:
        sums = Sums(target, rank, node_of)
        mixed += panel.mixed(sums.stored)
        if reading:
            opening += sums.filled_from_y()
        else:
            opening.append(Stage("compute", "mixed", [Clear(sums.stored.span)]))
            closing += sums.going_home((ROWS_IN, LINES_OUT), panel.slab)
    same_spin = list(panel.same_spin("alpha")) if "alpha" in terms and not packed else []
    if "beta" in terms and grid.beta.parts == 1 and not packed:
        opening.append(Stage("compute", "beta", panel.beta_in_place()))
    elif "beta" in terms:
        same_spin += panel.same_spin("beta")
    if grid.size == 1:
        return tidied(pipeline.in_turn(mixed + same_spin) + opening)
    rounds = pipeline.interleaved(mixed, same_spin, sums=bool(closing))
    return tidied(pipeline.overlapped(rounds, opening, closing))
