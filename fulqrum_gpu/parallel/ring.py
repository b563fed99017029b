"""Exchanges in which whole shares of the input travel, each applied while the next arrives."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.parallel.grid import Grid
from fulqrum_gpu.parallel.schedule import NOTHING, Span, Swap


class Arrival(NamedTuple):
    """The share of rank `origin` now lies in `buffer`."""

    origin: int
    buffer: str


Route = Iterator[Swap | Arrival]


def ring_route(
    grid: Grid, sizes: Sequence[int], linked: np.ndarray, rank: int, *, double_buffer: bool = True
) -> Route:
    """Round the grid's two rings through this rank, then a window over the remaining sources.

    `linked[r, s]` says whether rank r needs the share of rank s, whose size is sizes[s]. In each
    step all ranks shift by the same offset.
    """
    (i, j), (p_alpha, p_beta) = grid.coords(rank), grid.shape
    own, arrivals = Span("x", 0, sizes[rank]), 0
    if linked[rank, rank]:
        yield Arrival(rank, "x")
    shifts = [(di, dj) for di in range(p_alpha) for dj in range(p_beta)][1:]
    for di, dj in sorted(shifts, key=all):
        to, origin = grid.rank(i + di, j + dj), grid.rank(i - di, j - dj)
        target = NOTHING
        if linked[rank, origin]:
            target = Span(f"share{arrivals % 2 if double_buffer else 0}", 0, sizes[origin])
            arrivals += 1
        yield Swap(to, own if linked[to, rank] else NOTHING, origin, target)
        if linked[rank, origin]:
            yield Arrival(origin, target.buffer)


def two_level_route(
    nodes: Sequence[Sequence[int]], sizes: Sequence[int], linked: np.ndarray, rank: int
) -> Route:
    """A share crosses the network once for each node that needs it, then goes round that node.

    `nodes` lists each node's ranks; they may differ in number. A share goes round no further than
    the last rank that needs it. Passing one on while the next arrives takes two buffers.
    """
    node = next(n for n, ranks in enumerate(nodes) if rank in ranks)
    mine = list(nodes[node])
    place, size = mine.index(rank), len(mine)
    wanted = linked[mine]
    own = Span("x", 0, sizes[rank])
    route: list[Swap | Arrival] = [Arrival(rank, "x")] if linked[rank, rank] else []
    arrivals = 0

    def swap(to: int, source: Span, origin: int, owner: int | None) -> Span:
        nonlocal arrivals
        target = NOTHING
        if owner is not None:
            target = Span(f"share{arrivals % 2}", 0, sizes[owner])
            arrivals += 1
        route.append(Swap(to, source, origin, target))
        if owner is not None and linked[rank, owner]:
            route.append(Arrival(owner, target.buffer))
        return target

    for shift in range(len(nodes)):
        theirs, takers = nodes[(node - shift) % len(nodes)], nodes[(node + shift) % len(nodes)]
        for turn in range(max(-(-len(theirs) // size), place // len(takers) + 1)):
            # The share that enters at each place, and how many hops it then makes.
            entering = theirs[turn * size : (turn + 1) * size]
            hops = [-1] * size
            for at, owner in enumerate(entering):
                hops[at] = ((np.flatnonzero(wanted[:, owner]) - at) % size).max(initial=-1)
            held = own
            if shift:
                sends = place // len(takers) == turn and linked[list(takers), rank].any()
                first = entering[place] if hops[place] >= 0 else None
                to = takers[place % len(takers)]
                held = swap(to, own if sends else NOTHING, rank if first is None else first, first)
            for hop in range(1, size):
                out, back = (place - hop + 1) % size, (place - hop) % size
                held = swap(
                    mine[(place + 1) % size],
                    held if hops[out] >= hop else NOTHING,
                    mine[place - 1],
                    entering[back] if hops[back] >= hop else None,
                )
    return iter(route)
