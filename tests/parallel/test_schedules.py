"""Schedules are plain data, so they are checked here for many ranks without starting any."""

from collections import defaultdict, deque

import numpy as np
import pytest

from fulqrum_gpu.parallel import windows
from fulqrum_gpu.parallel.distribution import Distribution, Pattern
from fulqrum_gpu.parallel.grid import Cuts, Grid, cut_by_work, grid_shapes
from fulqrum_gpu.parallel.panel import panel_schedule
from fulqrum_gpu.parallel.ring import Arrival, ring_route, two_level_route
from fulqrum_gpu.parallel.schedule import (
    TERMS,
    Mixed,
    SameSpin,
    Swap,
    buffer_sizes,
    steps_of,
    traffic,
)
from fulqrum_gpu.parallel.stripe import Stripe

SHAPES = [(1, 1), (1, 5), (4, 1), (2, 3), (5, 7), (8, 8), (16, 16)]


def random_grid(rng, shape):
    """Uneven, with some ranges empty."""
    sizes = (rng.integers(0, 9, p) * 5 + (np.arange(p) == 0) for p in shape)
    return Grid(*(Cuts(np.append(0, np.cumsum(each))) for each in sizes))


def whole(grid):
    groups = ((range(axis.cuts[-1]),) for axis in (grid.beta, grid.alpha))
    return Distribution(Pattern(*groups, ((0, 0),), None), grid)


def packed(shape, counts, irrep=0, sign=1):
    bounds = np.append(0, np.cumsum(counts)).tolist()
    groups = tuple(map(range, bounds, bounds[1:]))
    pairs = tuple((h, h ^ irrep) for h in range(len(counts)))
    typical = np.square(counts).sum() / sum(counts)
    return Distribution(Pattern(groups, groups, pairs, sign), Grid.dealt(shape, typical, 16))


def random_links(rng, sizes):
    links = rng.random((len(sizes),) * 2) < (0.5 if len(sizes) < 100 else 0.1)
    return (links | links.T | np.eye(len(sizes), dtype=bool)) & np.outer(sizes > 0, sizes > 0)


def swaps(steps):
    return [s for s in steps if isinstance(s, Swap) and s.source.size + s.target.size]


def assert_every_send_meets_its_receive(every_ranks_steps):
    """Play the swaps with no buffering at all: a message passes only when both ranks are at it."""
    queues = [
        deque([s.source.size, s.target.size, s] for s in swaps(steps))
        for steps in every_ranks_steps
    ]
    waiting = deque(range(len(queues)))
    while waiting:
        rank = waiting.popleft()
        if not queues[rank]:
            continue
        mine = queues[rank][0]
        for side, peer in enumerate((mine[2].to, mine[2].origin)):
            theirs = queues[peer][0] if mine[side] and queues[peer] else None
            if theirs and theirs[1 - side] and (theirs[2].origin, theirs[2].to)[side] == rank:
                assert mine[side] == theirs[1 - side], "they differ in size"
                mine[side] = theirs[1 - side] = 0
                waiting.append(peer)
        if mine[:2] == [0, 0]:
            queues[rank].popleft()
            waiting.append(rank)
    assert not any(queues), "a rank waits for ever"


def assert_linked_shares_arrive_once(linked, routes):
    """A share is known by its size, which is its owner's rank plus one."""
    for rank, route in enumerate(routes):
        held, arrived = {"x": rank + 1}, []
        for event in route:
            if isinstance(event, Arrival):
                assert held[event.buffer] == event.origin + 1
                arrived.append(event.origin)
                continue
            assert not event.source.size or held[event.source.buffer] == event.source.size
            if event.target.size:
                assert event.source.buffer != event.target.buffer
                held[event.target.buffer] = event.target.size
        assert sorted(arrived) == np.flatnonzero(linked[rank]).tolist() and len(held) <= 3


@pytest.mark.parametrize("shape", SHAPES)
def test_ring(shape):
    rng = np.random.default_rng(shape)
    grid = random_grid(rng, shape)
    linked, sizes = random_links(rng, whole(grid).sizes), range(1, grid.size + 1)
    routes = [list(ring_route(grid, sizes, linked, rank)) for rank in range(grid.size)]
    assert_every_send_meets_its_receive(routes)
    assert_linked_shares_arrive_once(linked, routes)
    for rank, route in enumerate(routes):
        origins = sorted(swap.origin for swap in swaps(route) if swap.target.size)
        assert origins == [source for source in np.flatnonzero(linked[rank]) if source != rank]
    single = swaps(ring_route(grid, sizes, linked, 0, double_buffer=False))
    assert len({swap.target.buffer for swap in single if swap.target.size}) <= 1


@pytest.mark.parametrize("shape", SHAPES)
def test_two_level_on_scattered_nodes_of_unequal_size(shape):
    rng = np.random.default_rng(shape)
    grid = random_grid(rng, shape)
    linked, sizes = random_links(rng, whole(grid).sizes), range(1, grid.size + 1)
    node_of = rng.integers(1 + grid.size // (3 if grid.size < 100 else 16), size=grid.size)
    nodes = [np.flatnonzero(node_of == node).tolist() for node in np.unique(node_of)]
    routes = [list(two_level_route(nodes, sizes, linked, rank)) for rank in range(grid.size)]
    assert_every_send_meets_its_receive(routes)
    assert_linked_shares_arrive_once(linked, routes)
    crossings = defaultdict(list)
    for rank, route in enumerate(routes):
        arrivals = [swap for swap in swaps(route) if swap.target.size]
        assert len({swap.target.size for swap in arrivals}) == len(arrivals)
        crossings[node_of[rank]] += [
            s.origin for s in arrivals if node_of[s.origin] != node_of[rank]
        ]
    for node, origins in crossings.items():
        remote = linked[node_of == node].any(axis=0) & (node_of != node)
        assert sorted(origins) == np.flatnonzero(remote).tolist()


@pytest.mark.parametrize("shape", [*SHAPES[:4], (4, 6)])
@pytest.mark.parametrize("reading", [None, windows.AMPLITUDES])
@pytest.mark.parametrize("irrep", [None, 0, 1])
def test_panel(shape, reading, irrep, monkeypatch):
    monkeypatch.setattr(windows, "SLAB", 3000)
    if irrep is None:
        spread = whole(random_grid(np.random.default_rng(shape), shape))
    else:
        spread = packed(shape, [170, 83], irrep)
    pattern, ranks = spread.pattern, range(spread.grid.size)
    schedules = [panel_schedule(spread, spread, rank, TERMS, reading) for rank in ranks]
    assert_every_send_meets_its_receive(map(steps_of, schedules))
    # Each term's source and target strings are paired exactly once over all ranks.
    size = pattern.row_groups[-1].stop, pattern.column_groups[-1].stop
    cover = {term: np.zeros(size, int) for term in TERMS}
    for schedule in schedules:
        for step in steps_of(schedule):
            if isinstance(step, Mixed):
                columns = np.concatenate([s.members() for s in step.target.share.columns])
                cover["mixed"][np.ix_(step.source.frame.rows.members(), columns)] += 1
            elif isinstance(step, SameSpin):
                counts = cover[step.term].T if step.term == "alpha" else cover[step.term]
                counts[np.ix_(*(stripe.members() for stripe in step.source.frame[:2]))] += 1
        staging = {
            f"{kind} {way}" for kind in ("rows", "lines", "results") for way in ("in", "out")
        }
        assert set(buffer_sizes(schedule)) <= {"window", "sums", *staging}
    allowed = np.zeros(size, int)
    for h, k in pattern.pairs:
        allowed[np.ix_(pattern.row_groups[h], pattern.column_groups[k])] = 1
    assert (cover["mixed"] == 1).all() and (cover["beta"] == allowed).all()
    assert (cover["alpha"] == (0 if pattern.sign else allowed)).all()


def test_panel_traffic_at_eight_by_eight():
    cuts = Cuts(np.arange(9) * 1600)
    spread = whole(Grid(cuts, cuts))
    assert traffic(panel_schedule(spread, spread, 5, TERMS))[1] == (14 + 4 * 7 / 8) * 1600**2
    spread = packed((8, 8), [12800])
    assert traffic(panel_schedule(spread, spread, 5, TERMS))[1] < 30 * spread.sizes.mean()


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("counts", [[300], [90, 51, 77, 82], [2358, 5259, 2888, 3317]])
def test_no_rank_holds_much_more_than_its_share(ranks, counts):
    for shape in grid_shapes(ranks):
        for irrep, sign in ((0, 1), (0, -1), (len(counts) - 1, 1)):
            spread = packed(shape, counts, irrep, sign)
            assert spread.sizes.sum() == spread.pattern.dimension
            assert spread.sizes.max() <= 1.15 * spread.pattern.dimension / ranks


@pytest.mark.parametrize("seed", range(20))
def test_stripes_are_the_sets_that_they_say(seed):
    rng = np.random.default_rng(seed)
    origin, run = int(rng.integers(9)), 2 ** int(rng.integers(4))

    def stripe():
        start, stop = sorted(rng.integers(origin, 200, 2).tolist())
        period = int(rng.integers(1, 7))
        phase = int(rng.integers(period))
        members = [x for x in range(start, stop) if (x - origin) // run % period == phase]
        return Stripe(start, stop, origin, run, period, phase), members

    (first, ours), (second, theirs) = stripe(), stripe()
    assert first.members().tolist() == ours
    assert [first.place(x) for x in ours] == list(range(len(ours)))
    assert first.meet(second).members().tolist() == sorted(set(ours) & set(theirs))
    assert [x for k in range(3) for x in first.part(k, 3).members()] == ours
    assert first.cut(2, 11).members().tolist() == ours[2:11]


@pytest.mark.parametrize("seed", range(20))
def test_cuts_balance_the_work(seed):
    rng = np.random.default_rng(seed)
    weights, parts = rng.random(rng.integers(1, 300)) ** 3 + 0.01, rng.integers(1, 12)
    cuts = cut_by_work(weights, parts).cuts
    assert cuts[0] == 0 and cuts[-1] == len(weights) and len(cuts) == parts + 1
    assert (np.diff(cuts) >= 0).all()
    loads = np.diff(np.append(0, np.cumsum(weights))[cuts])
    assert loads.max() <= weights.sum() / parts + weights.max()
