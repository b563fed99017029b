"""Schedules are plain data, so they are checked here for many ranks without starting any."""

from collections import Counter, defaultdict, deque

import numpy as np
import pytest

from fulqrum_gpu.parallel.grid import Grid, cut_by_work
from fulqrum_gpu.parallel.panel import panel_elements, panel_schedule
from fulqrum_gpu.parallel.ring import ring_schedule, two_level_schedule
from fulqrum_gpu.parallel.schedule import TERMS, Apply, Swap, buffer_sizes, needed, traffic

SHAPES = [(1, 1), (1, 5), (4, 1), (2, 3), (5, 7), (8, 8), (32, 32)]


def random_grid(rng, shape):
    """Uneven, with some ranges empty."""
    return Grid(
        *(np.append(0, np.cumsum(rng.integers(0, 9, p) * 5 + (np.arange(p) == 0))) for p in shape)
    )


def random_reach(rng, grid):
    def linked(cuts, density):
        links = rng.random((len(cuts) - 1,) * 2) < density
        held = np.diff(cuts) > 0
        return (links | links.T | np.diag(held)) & np.outer(held, held)

    density = 0.5 if grid.size < 100 else 0.1
    a, b = linked(grid.alpha_cuts, density), linked(grid.beta_cuts, density)
    return {
        "alpha": np.kron(a | linked(grid.alpha_cuts, density), np.diag(b.diagonal())),
        "beta": np.kron(np.diag(a.diagonal()), b | linked(grid.beta_cuts, density)),
        "mixed": np.kron(a, b),
    }


def swaps(schedule):
    return [step for step in schedule if isinstance(step, Swap)]


def assert_every_send_meets_its_receive(schedules):
    """Play the swaps with no buffering at all: a message passes only when both ranks are at it."""
    queues = [deque([s.source, s.target, s] for s in swaps(schedule)) for schedule in schedules]
    waiting = deque(range(len(queues)))
    while waiting:
        rank = waiting.popleft()
        if not queues[rank]:
            continue
        mine = queues[rank][0]
        for side, peer in enumerate((mine[2].to, mine[2].origin)):
            theirs = queues[peer][0] if mine[side] and queues[peer] else None
            if theirs and theirs[1 - side] and (theirs[2].origin, theirs[2].to)[side] == rank:
                assert mine[side][2:] == theirs[1 - side][2:], "they name different rectangles"
                mine[side] = theirs[1 - side] = None
                waiting.append(peer)
        if mine[:2] == [None, None]:
            queues[rank].popleft()
            waiting.append(rank)
    assert not any(queues), "a rank waits for ever"


def assert_blocks_are_applied_once(grid, reach, schedules):
    owner = {grid.block(rank): rank for rank in range(grid.size)}
    for rank, schedule in enumerate(schedules):
        held, applied = {"x": grid.block(rank)}, Counter()
        for step in schedule:
            assert step.source is None or held[step.source.buffer] == step.source.frame
            if isinstance(step, Apply):
                applied[step.term, owner[step.source.frame]] += 1
            elif step.target:
                assert step.source is None or step.source.buffer != step.target.buffer
                held[step.target.buffer] = step.target.frame
        wanted = [(term, source) for term in reach for source in np.flatnonzero(reach[term][rank])]
        assert applied == Counter(wanted)
        assert len(buffer_sizes(schedule)) <= 2


@pytest.mark.parametrize("shape", SHAPES)
def test_ring(shape):
    rng = np.random.default_rng(shape)
    grid = random_grid(rng, shape)
    reach = random_reach(rng, grid)
    schedules = [ring_schedule(grid, reach, rank) for rank in range(grid.size)]
    assert_every_send_meets_its_receive(schedules)
    assert_blocks_are_applied_once(grid, reach, schedules)
    for rank, (schedule, wanted) in enumerate(zip(schedules, needed(reach), strict=True)):
        origins = sorted(swap.origin for swap in swaps(schedule) if swap.target)
        assert origins == [source for source in np.flatnonzero(wanted) if source != rank]
    assert len(buffer_sizes(ring_schedule(grid, reach, 0, double_buffer=False))) <= 1


@pytest.mark.parametrize("shape", SHAPES)
def test_two_level_on_scattered_nodes_of_unequal_size(shape):
    rng = np.random.default_rng(shape)
    grid = random_grid(rng, shape)
    reach = random_reach(rng, grid)
    node_of = rng.integers(1 + grid.size // (3 if grid.size < 100 else 16), size=grid.size)
    nodes = [np.flatnonzero(node_of == node).tolist() for node in np.unique(node_of)]
    schedules = [two_level_schedule(grid, reach, rank, nodes) for rank in range(grid.size)]
    assert_every_send_meets_its_receive(schedules)
    assert_blocks_are_applied_once(grid, reach, schedules)
    crossings = defaultdict(list)
    for rank, schedule in enumerate(schedules):
        arrivals = [swap for swap in swaps(schedule) if swap.target]
        assert len({swap.target.frame for swap in arrivals}) == len(arrivals)
        crossings[node_of[rank]] += [
            s.origin for s in arrivals if node_of[s.origin] != node_of[rank]
        ]
    wanted = needed(reach)
    for node, origins in crossings.items():
        remote = wanted[node_of == node].any(axis=0) & (node_of != node)
        assert sorted(origins) == np.flatnonzero(remote).tolist()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fetch", [False, True])
def test_panel(shape, fetch):
    if fetch and shape == (32, 32):
        shape = (12, 9)
    grid = random_grid(np.random.default_rng(shape), shape)
    schedules = [panel_schedule(grid, TERMS, rank, fetch=fetch) for rank in range(grid.size)]
    assert_every_send_meets_its_receive(schedules)
    # Each term's source and target strings are paired exactly once over all ranks.
    cover = {term: np.zeros(tuple(map(len, grid.whole)), int) for term in TERMS}
    for rank, schedule in enumerate(schedules):
        for term, source, target in (step for step in schedule if isinstance(step, Apply)):
            assert term == "beta" or source.columns == grid.whole[1]
            assert term == "alpha" or target.rows == grid.whole[0]
            cover[term][np.ix_(source.rows, target.columns)] += 1
        gathered = [
            s.target.columns for s in swaps(schedule) if s.target and s.target.buffer == "rows"
        ]
        assert len(set(gathered)) == len(gathered)
        assert set(buffer_sizes(schedule)) <= {"rows", "chunk0", "chunk1"}, rank
    assert all((counts == 1).all() for counts in cover.values())
    held, received = panel_elements(grid)
    assert all(
        sum(buffer_sizes(s).values()) <= most for s, most in zip(schedules, held, strict=True)
    )
    assert fetch or [traffic(schedule)[1] for schedule in schedules] == received.tolist()


def test_panel_traffic_at_eight_by_eight():
    cuts = np.arange(9) * 1600
    grid = Grid(cuts, cuts)
    everything = dict.fromkeys(TERMS, np.ones((64, 64), bool))
    assert traffic(ring_schedule(grid, everything, 5))[1] == 63 * 1600**2
    assert traffic(panel_schedule(grid, TERMS, 5))[1] == (14 + 3 * 7 / 8) * 1600**2


@pytest.mark.parametrize("seed", range(20))
def test_cuts_balance_the_work(seed):
    rng = np.random.default_rng(seed)
    weights, parts = rng.random(rng.integers(1, 300)) ** 3 + 0.01, rng.integers(1, 12)
    cuts = cut_by_work(weights, parts)
    assert cuts[0] == 0 and cuts[-1] == len(weights) and len(cuts) == parts + 1
    assert (np.diff(cuts) >= 0).all()
    loads = np.diff(np.append(0, np.cumsum(weights))[cuts])
    assert loads.max() <= weights.sum() / parts + weights.max()
