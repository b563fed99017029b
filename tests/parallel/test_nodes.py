"""The panel exchange on several nodes: its routes, its counts, and its results."""

from collections import Counter

import numpy as np
import pytest
from checks import check, check_labelled_roots
from reference import on_ranks, random_problem, symmetric
from storages import use_small_parts

from fulqrum_gpu import GpuConfig
from fulqrum_gpu.methods import pspace
from fulqrum_gpu.parallel import windows
from fulqrum_gpu.parallel.distribution import Distribution, Pattern
from fulqrum_gpu.parallel.grid import Deal, Grid, seatings
from fulqrum_gpu.parallel.layout import Layout
from fulqrum_gpu.parallel.messages import node_numbers
from fulqrum_gpu.parallel.placement import nodes_of
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.schedule import TERMS, Add, Move, Swap, awaited, steps_of
from fulqrum_gpu.parallel.traffic import Estimate, Traffic, of_visits
from fulqrum_gpu.parallel.visits import visits_schedule

STRINGS = 4800


def scattered(rng, ranks):
    node_of = rng.integers(3, size=ranks)
    return [np.flatnonzero(node_of == node).tolist() for node in np.unique(node_of)]


def laid_out(shape, nodes, sign=None, seating=None, exchange="panel", terms=TERMS):
    grid = Grid(Deal(shape[0], 1), Deal(shape[1], 1), seating)
    spread = Distribution(Pattern((range(STRINGS),), (range(STRINGS),), ((0, 0),), sign), grid)
    layout = Layout(grid, exchange, True, nodes)
    return layout, spread, [layout.schedule(spread, spread, r, terms) for r in range(grid.size)]


@pytest.mark.parametrize("shape", [(4, 3), (2, 6), (12, 1), (1, 12)])
@pytest.mark.parametrize("seed", range(3))
def test_rows_and_sums_cross_the_network_once_for_each_node(shape, seed):
    rng = np.random.default_rng(seed)
    nodes = scattered(rng, 12)
    layout, _, schedules = laid_out(shape, nodes, None, tuple(rng.permutation(12)), terms=["mixed"])
    cells, node_of = [*map(layout.grid.coords, range(12))], node_numbers(nodes)
    crossings = 0
    for rank, cell in enumerate(cells):
        for axis in (0, 1):
            line = {node_of[peer] for peer, other in enumerate(cells) if other[axis] == cell[axis]}
            crossings += len(line - {node_of[rank]})
    assert Traffic.counted(schedules, nodes).between.sum() == crossings * STRINGS**2 // 12


@pytest.mark.parametrize(
    ("exchange", "sign", "error"),
    [("panel", None, 1e-9), ("panel", 1, 0.2), ("ring", None, 1e-9), ("two_level", None, 1e-9)],
)
@pytest.mark.parametrize("shape", [(4, 4), (2, 8), (6, 2)])
def test_the_estimate_is_near_the_count(exchange, sign, error, shape):
    nodes = nodes_of(shape[0] * shape[1], 4)
    for seating in seatings(shape, nodes):
        layout, spread, schedules = laid_out(shape, nodes, sign, seating, exchange)
        estimate = Estimate(layout, spread.sizes.astype(float), packed=sign is not None)
        found, counted = estimate.inputs().plus(estimate.sums()), Traffic.counted(schedules, nodes)
        np.testing.assert_allclose(np.sum(found, axis=1), np.sum(counted, axis=1), rtol=error)


def test_the_traffic_of_a_list():
    sizes, nodes = [5, 0, 7, 11, 2], [[0, 3], [1, 2, 4]]
    counted = Traffic.counted([visits_schedule(sizes, rank, TERMS) for rank in range(5)], nodes)
    np.testing.assert_array_equal(of_visits(np.array(sizes), nodes), counted)


def test_a_node_gets_whole_rectangles_however_the_launcher_numbers_its_ranks():
    nodes, found = [range(node, 24, 6) for node in range(6)], set()
    for seating in seatings((4, 6), nodes):
        grid = Grid(Deal(4, 1), Deal(6, 1), seating)
        sides = {tuple(np.ptp([*map(grid.coords, ranks)], axis=0) + 1) for ranks in nodes}
        assert len(sides) == 1 and all(grid.rank(*grid.coords(r)) == r for r in range(24))
        found |= sides
    assert found == {(2, 2), (4, 1)}


def test_launches_do_not_grow_with_the_peers(monkeypatch):
    monkeypatch.setattr(windows, "SLAB", 1 << 30)

    def counts(side):
        schedule = laid_out((side, side), [range(side**2)], sign=1)[2][0]
        steps = Counter(map(type, steps_of(schedule)))
        return steps[Move], steps[Add], sum(stage.lane == "exchange" for stage in schedule)

    assert counts(2) == counts(6)


def test_the_sums_of_a_rank_all_arrive_in_one_batch(monkeypatch):
    monkeypatch.setattr(windows, "SLAB", 1 << 30)
    schedule = laid_out((1, 8), [range(8)], terms=["mixed"])[2][3]
    (batch,) = (stage.steps for stage in schedule if stage.lane == "exchange")
    assert sorted(swap.origin for swap in batch) == [0, 1, 2, 4, 5, 6, 7]


@pytest.mark.parametrize("sign", [None, 1])
def test_no_buffer_is_written_while_the_other_lane_may_use_it(sign, monkeypatch):
    """The CPU has one lane, so results cannot show this."""
    monkeypatch.setattr(windows, "SLAB", 400_000)

    def buffers(stage, field):
        sides = (getattr(step, field, None) for step in stage.steps)
        return {getattr(s, "buffer", s) for s in sides if s and getattr(s, "size", 1)}

    for schedule in laid_out((3, 4), nodes_of(12, 5), sign)[2][::5]:
        done = {"compute": -1, "exchange": -1}  # the other lane's stages that each has awaited
        for number, (stage, other) in enumerate(zip(schedule, awaited(schedule), strict=True)):
            done[stage.lane] = max(done[stage.lane], -1 if other is None else other)
            assert all(isinstance(step, Swap) == (stage.lane == "exchange") for step in stage.steps)
            for running in schedule[done[stage.lane] + 1 : number]:
                for one, two in ((stage, running), (running, stage)):
                    used = buffers(two, "source") | buffers(two, "target")
                    assert running.lane == stage.lane or not buffers(one, "target") & used


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        ((2, 4), [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ((3, 2), [[0, 1, 3, 5], [2], [4]]),
        ((1, 5), [[0, 3], [1, 2, 4]]),
        ((5, 1), [[0, 3], [1, 2, 4]]),
    ],
)
def test_products_and_density_matrices_through_relays(device, shape, nodes, monkeypatch):
    use_small_parts(monkeypatch)
    monkeypatch.setattr(Runtime, "nodes", nodes)
    monkeypatch.setattr(pspace, "SIZE", 40)
    plain = random_problem(0, 6, (2, 3), (11, 13), "unrestricted")
    packed = symmetric(1, 6, (3, 3), (14, 14), irreps=2, alike=True)[0]
    options = {"device": device, "process_grid": shape, "config": GpuConfig(exchange="panel")}

    def run(comm):
        assert check(plain, comm, **options)["nodes"] == len(nodes)
        check_labelled_roots(packed, comm, precision="mixed", **options)

    on_ranks(shape[0] * shape[1], run)
