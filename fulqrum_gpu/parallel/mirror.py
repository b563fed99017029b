"""The exchange that brings each element of a square matrix its mirror image."""

import math

from fulqrum_gpu.parallel.grid import Grid
from fulqrum_gpu.parallel.schedule import Apply, Copy, Schedule, Swap, View


def _cut_overlap(first: range, second: range, side: int) -> list[range]:
    both = range(max(first.start, second.start), min(first.stop, second.stop))
    return [both[start : start + side] for start in range(0, len(both), side)]


def mirror_schedule(grid: Grid, rank: int, piece: int) -> Schedule:
    """Each Apply has a square of y as its target, and a copy of the opposite one as its source.

    Ranks pair off in rounds, and trade squares of at most `piece` elements before either changes.
    """
    (rows, columns), side = grid.block(rank), math.isqrt(piece)
    y = View.of("y", (rows, columns))
    steps: Schedule = []
    for turn in range(grid.size):
        peer = (turn - rank) % grid.size
        their_rows, their_columns = grid.block(peer)
        down, across = (
            _cut_overlap(rows, their_columns, side),
            _cut_overlap(columns, their_rows, side),
        )
        squares = [(r, c) for r in down for c in across]
        if peer < rank:
            squares = [(r, c) for c in across for r in down]
        for r, c in squares:
            mine, opposite = y.part(r, c), View.of("mirror", (c, r))
            if peer != rank:
                steps += [Swap(peer, mine, peer, opposite), Apply("mixed", opposite, mine)]
            elif r.start >= c.start:
                steps += [Copy(y.part(c, r), opposite), Copy(mine, View.of("other", (r, c)))]
                steps += [Apply("mixed", opposite, mine)]
                steps += [Apply("mixed", View.of("other", (r, c)), y.part(c, r))] * (r != c)
    return steps
