"""Exchanges in which whole input blocks travel, and each is applied while the next arrives."""

from collections.abc import Sequence

import numpy as np

from fulqrum_gpu.parallel.grid import Grid
from fulqrum_gpu.parallel.schedule import Apply, Reach, Schedule, Swap, View


def _applies(grid: Grid, reach: Reach, rank: int, origin: int, source: View) -> Schedule:
    target = View.of("y", grid.block(rank))
    return [Apply(term, source, target) for term, links in reach.items() if links[rank, origin]]


def ring_schedule(grid: Grid, reach: Reach, rank: int, *, double_buffer: bool = True) -> Schedule:
    """Round the grid's two rings through this rank, then a window over the remaining sources.

    In each step all ranks shift by the same offset. Blocks with no link are not sent.
    """
    (i, j), (p_alpha, p_beta) = grid.coords(rank), grid.shape
    wanted = np.logical_or.reduce([links[rank] for links in reach.values()])
    wanting = np.logical_or.reduce([links[:, rank] for links in reach.values()])
    own = View.of("x", grid.block(rank))
    steps, arrivals = _applies(grid, reach, rank, rank, own), 0
    shifts = [(di, dj) for di in range(p_alpha) for dj in range(p_beta)][1:]
    for di, dj in sorted(shifts, key=all):
        to, origin = grid.rank(i + di, j + dj), grid.rank(i - di, j - dj)
        target = None
        if wanted[origin]:
            target = View.of(f"block{arrivals % 2 if double_buffer else 0}", grid.block(origin))
            arrivals += 1
        if target or wanting[to]:
            steps.append(Swap(to, own if wanting[to] else None, origin, target))
        if target:
            steps += _applies(grid, reach, rank, origin, target)
    return steps


def two_level_schedule(
    grid: Grid, reach: Reach, rank: int, nodes: Sequence[Sequence[int]]
) -> Schedule:
    """A block crosses the network once for each node that needs it, then goes round that node.

    `nodes` lists each node's ranks; they may differ in number. A block goes round no further than
    the last rank that needs it. Passing one on while the next arrives takes two buffers.
    """
    node = next(n for n, ranks in enumerate(nodes) if rank in ranks)
    mine = list(nodes[node])
    place, size = mine.index(rank), len(mine)
    wanted = np.logical_or.reduce([links[mine] for links in reach.values()])
    wanting = np.logical_or.reduce([links[:, rank] for links in reach.values()])
    own = View.of("x", grid.block(rank))
    steps, arrivals = _applies(grid, reach, rank, rank, own), 0

    def swap(to: int, source: View | None, origin: int, block: int | None) -> View | None:
        nonlocal arrivals
        target = None
        if block is not None:
            target = View.of(f"block{arrivals % 2}", grid.block(block))
            arrivals += 1
        if source or target:
            steps.append(Swap(to, source, origin, target))
        if target and block is not None:
            steps.extend(_applies(grid, reach, rank, block, target))
        return target

    for shift in range(len(nodes)):
        theirs, takers = nodes[(node - shift) % len(nodes)], nodes[(node + shift) % len(nodes)]
        for turn in range(max(-(-len(theirs) // size), place // len(takers) + 1)):
            # The block that enters at each place, and how many hops it then makes.
            entering = theirs[turn * size : (turn + 1) * size]
            hops = [-1] * size
            for at, block in enumerate(entering):
                hops[at] = ((np.flatnonzero(wanted[:, block]) - at) % size).max(initial=-1)
            held: View | None = own
            if shift:
                sends = place // len(takers) == turn and wanting[list(takers)].any()
                first = entering[place] if hops[place] >= 0 else None
                to = takers[place % len(takers)]
                held = swap(to, own if sends else None, rank if first is None else first, first)
            for hop in range(1, size):
                out, back = (place - hop + 1) % size, (place - hop) % size
                held = swap(
                    mine[(place + 1) % size],
                    held if hops[out] >= hop else None,
                    mine[place - 1],
                    entering[back] if hops[back] >= hop else None,
                )
    return steps
