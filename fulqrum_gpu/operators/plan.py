"""Choosing the fastest layout that fits in memory, or refusing the job."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.log import log, size_text
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.operators.cost import Cost, Loads
from fulqrum_gpu.parallel.distribution import Pattern
from fulqrum_gpu.parallel.grid import Grid, cut_by_work, grid_shapes
from fulqrum_gpu.parallel.layout import Layout
from fulqrum_gpu.parallel.options import Options
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.spaces.tiling import Tiling
from fulqrum_gpu.tables.graph import TILE

# Receiving one element, in units of counted work: about a kernel's rate over a link's.
_TRAFFIC_WORK = {"nccl": 1e3, "cuda_mpi": 2e3, "inproc": 2e3, "host_mpi": 2e4, "cpu": 1e2}
_NETWORK_FACTOR = 8  # how much slower a link between nodes is
_RING_PADDING = 0.18  # tables cut by source share pad this much more for each doubling of ranks
_MOST_RANKS = 1 << 16
_QUICK_STRINGS = 50_000  # beyond this, a job that clearly cannot fit is refused without its links


class DoesNotFit(RuntimeError, ValueError):
    """The job needs more memory than the ranks have."""


@dataclass(frozen=True)
class Demand:
    """What a job holds."""

    subspace: Subspace
    pattern: Pattern  # of its longest vector
    vectors: float  # beside the operator, at the least
    found: Labels  # by which the tables skip zeros
    integral_bytes: int = 0
    plain_blocks: bool = False  # whether a rank's share must be a block of the matrix
    itemsize: int = DOUBLE.itemsize


@dataclass(frozen=True)
class Machine:
    """What the ranks offer, and what the user fixed."""

    nodes: Sequence[Sequence[int]]
    free_bytes: int  # on the rank with the least
    link: str  # a transport's name, or "cpu" where the kernels run there
    options: Options

    @property
    def ranks(self) -> int:
        """How many there are."""
        return sum(map(len, self.nodes))


def dealt_grid(pattern: Pattern, shape: tuple[int, int]) -> Grid:
    """A grid whose runs are whole tiles of the mixed kernel, where the groups are large enough."""
    sizes = np.array([len(group) for group in (*pattern.row_groups, *pattern.column_groups)], float)
    return Grid.dealt(shape, sizes @ sizes / sizes.sum(), TILE)


def _grids(demand: Demand, loads: Loads, shape: tuple[int, int], exchange: str) -> list[Grid]:
    if not demand.plain_blocks:
        return [dealt_grid(demand.pattern, shape)]
    counts = map(len, demand.subspace.strings)
    # Ranges of equal size are slower than those of equal work, but take the least memory.
    even = Grid(*(cut_by_work(np.ones(n), parts) for n, parts in zip(counts, shape, strict=True)))
    return [loads.cut(shape, exchange), even]


def _candidates(demand: Demand, loads: Loads, machine: Machine) -> Iterator[Cost]:
    config, fixed = machine.options.config, machine.options.process_grid
    exchanges = [(config.exchange, config.double_buffer)]
    if config.exchange == "auto":
        exchanges = [("panel", config.double_buffer), ("ring", config.double_buffer)]
        if config.double_buffer:
            exchanges.append(("ring", False))
        if 1 < len(machine.nodes) < machine.ranks:
            exchanges.append(("two_level", config.double_buffer))
    reach = loads.reach if demand.plain_blocks else None
    for shape in [fixed] if fixed else grid_shapes(machine.ranks):
        for exchange, double_buffer in exchanges:
            for grid in _grids(demand, loads, shape, exchange):
                layout = Layout(grid, exchange, double_buffer, machine.nodes, reach)
                yield Cost(loads, demand.pattern, layout, demand.itemsize)


def peak_bytes(cost: Cost, demand: Demand) -> int:
    """The need of the fullest rank."""
    categories = cost.memory(demand.vectors, demand.integral_bytes)
    return int(np.sum(list(categories.values()), axis=0).max())


def _time(cost: Cost, machine: Machine) -> float:
    """The slowest rank's work and traffic."""
    layout, work = cost.layout, cost.work()
    slowdown = _NETWORK_FACTOR if len(machine.nodes) > 1 else 1.0
    if layout.exchange != "panel":
        work = work * (1 + _RING_PADDING * math.log2(machine.ranks))
    if layout.exchange == "two_level":
        slowdown = 1 + (slowdown - 1) * len(machine.nodes) / machine.ranks
    waiting = 1 if layout.double_buffer else 2
    return float((work + cost.received() * _TRAFFIC_WORK[machine.link] * slowdown * waiting).max())


def choose_layout(demand: Demand, machine: Machine) -> tuple[Cost, str]:
    """The layout with its costs, and the reason for it."""
    least = _least_ranks(demand, machine)
    if least > machine.ranks and max(map(len, demand.subspace.strings)) > _QUICK_STRINGS:
        need = int(demand.itemsize * demand.vectors * demand.pattern.dimension / machine.ranks)
        raise _refusal(demand, machine, need, f"it takes more than {least} ranks")
    loads = Loads.of(demand.subspace, demand.found)
    ranked = sorted(_candidates(demand, loads, machine), key=lambda cost: _time(cost, machine))
    for cost in ranked:
        if peak_bytes(cost, demand) <= machine.free_bytes:
            reason = "the least counted work and traffic"
            if cost is not ranked[0]:
                fastest = size_text(peak_bytes(ranked[0], demand))
                reason += f" that fits in memory; {ranked[0].layout.exchange} needs {fastest}"
            return cost, reason
    need = min(peak_bytes(cost, demand) for cost in ranked)
    enough = _ranks_that_fit(demand, loads, machine)
    advice = f"it would fit on {enough} ranks" if enough else "no number of ranks would do"
    raise _refusal(demand, machine, need, advice)


def plan_tiling(runtime: Runtime, demand: Demand) -> Tiling:
    """Collective. Lay the subspace out in the memory that is free now."""
    runtime.measure_memory()
    link = "cpu" if runtime.device.name == "cpu" else runtime.backend
    machine = Machine(runtime.nodes, runtime.least_free, link, runtime.options)
    cost, reason = choose_layout(demand, machine)
    return Tiling(runtime, demand.subspace, cost.layout, reason)


def log_tiling(tiling: Tiling, seconds: float) -> None:
    """Say what was set up."""
    runtime, subspace, reasons = tiling.runtime, tiling.subspace, tiling.reasons()
    if runtime.team.rank:
        return
    counts = (f"{n:,}" for n in (*map(len, subspace.strings), subspace.dimension))
    text = "%s x %s strings, %s determinants in %d orbitals; set up in %.2f s"
    log.info(text, *counts, subspace.norb, seconds)
    log.info("device: %s (%s)", runtime.device.description, reasons["device"])
    if runtime.team.size > 1:
        log.info("grid: %dx%d (%s)", *tiling.layout.grid.shape, reasons["process_grid"])
        log.info("exchange: %s (%s)", tiling.layout.exchange, reasons["exchange"])
        log.info("backend: %s (%s)", runtime.backend, reasons["backend"])


def _refusal(demand: Demand, machine: Machine, need: int, advice: str) -> DoesNotFit:
    dimension, stored = demand.subspace.dimension, demand.pattern.dimension
    form = f", stored as {stored:,} amplitudes," if stored < dimension else ""
    return DoesNotFit(
        f"{dimension:,} determinants{form} do not fit on {machine.ranks} rank(s): the fullest "
        f"needs {size_text(need)} ({need} bytes) for {demand.vectors:g} vectors and the operator, "
        f"and {size_text(machine.free_bytes)} are free; with that memory each, {advice}"
    )


def _least_ranks(demand: Demand, machine: Machine) -> int:
    """The ranks that the vectors alone need."""
    need = demand.itemsize * demand.vectors * demand.pattern.dimension
    return math.ceil(need / max(1, machine.free_bytes))


def _ranks_that_fit(demand: Demand, loads: Loads, machine: Machine) -> int | None:
    """A rank count that fits on a grid chosen freely; up to 32, the least one."""
    ranks = max(machine.ranks, _least_ranks(demand, machine))
    free_grid = replace(machine.options, process_grid=None)
    while ranks <= _MOST_RANKS:
        larger = replace(machine, nodes=[range(ranks)], options=free_grid)
        needs = (peak_bytes(cost, demand) for cost in _candidates(demand, loads, larger))
        if any(need <= machine.free_bytes for need in needs):
            return ranks
        step = 1 << max(0, ranks.bit_length() - 5) if ranks < 2048 else ranks
        ranks = (ranks // step + 1) * step
    return None
