"""The exchange of a list of determinants: every share visits every rank, and takes sums home."""

from collections.abc import Collection, Sequence

from fulqrum_gpu.parallel.schedule import (
    NOTHING,
    Add,
    Clear,
    Schedule,
    Span,
    Stage,
    Swap,
    Term,
    Visit,
    tidied,
)

#: The most shares that a rank holds beside its own: two visitors, their sums, and one that returns.
BUFFERS = 5


def visits_schedule(
    sizes: Sequence[int], rank: int, terms: Collection[Term], *, returning: bool = True
) -> Schedule:
    """One rank's steps for y += terms x. Without `returning`, the visits only read.

    A visitor arrives while the one before it is worked on, and its sums leave during the next. The
    rank's work on its own share covers the first arrival and the last return.
    """
    ranks = len(sizes)

    def span(buffer: str, of: int, peer: int) -> Span:
        """The share of rank `of`, if neither this rank's nor the peer's is empty."""
        return Span(buffer, 0, sizes[of]) if sizes[rank] and sizes[peer] else NOTHING

    def visit(turn: int, wanted: Collection[Term]) -> Schedule:
        origin = (rank + turn) % ranks
        names = (f"visitor {turn % 2}", f"sums {turn % 2}") if turn else ("x", "y")
        x, y = (span(name, origin, origin) for name in names)
        y = y if returning else NOTHING
        cleared = [Stage("compute", None, [Clear(y)])] if turn else []
        chosen = [term for term in terms if term in wanted and x.size]
        return cleared + [Stage("compute", term, [Visit(term, origin, x, y)]) for term in chosen]

    def arrival(turn: int) -> Schedule:
        to, origin = (rank - turn) % ranks, (rank + turn) % ranks
        swap = Swap(to, span("x", rank, to), origin, span(f"visitor {turn % 2}", origin, origin))
        return [Stage("exchange", None, [swap])] if turn < ranks else []

    def departure(turn: int) -> Schedule:
        to, origin = (rank + turn) % ranks, (rank - turn) % ranks
        returned = span("returned", rank, origin)
        swap = Swap(to, span(f"sums {turn % 2}", to, to), origin, returned)
        added = Add(returned, span("y", rank, origin))
        stages = [Stage("exchange", None, [swap]), Stage("compute", None, [added])]
        return stages if returning and turn else []

    schedule = visit(0, ["alpha"]) + arrival(1)
    for turn in range(1, ranks):
        schedule += visit(turn, ["beta", "mixed"]) + arrival(turn + 1) + departure(turn - 1)
    return tidied(schedule + visit(0, ["beta", "mixed"]) + departure(ranks - 1))
