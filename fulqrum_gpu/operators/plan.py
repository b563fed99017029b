"""Choosing the fastest layout that fits in memory, or refusing the job."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.log import log, size_text
from fulqrum_gpu.model.memory import Room, note_set_up, set_up_reserve
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.model.subspace import INSTEAD_OF_FULL_CI
from fulqrum_gpu.operators.cost import Cost, Loads
from fulqrum_gpu.operators.footprint import Footprint, Uses
from fulqrum_gpu.operators.prices import expected_time
from fulqrum_gpu.parallel.distribution import Pattern
from fulqrum_gpu.parallel.grid import Grid, cut_by_work, grid_shapes, seatings
from fulqrum_gpu.parallel.layout import Layout
from fulqrum_gpu.parallel.options import Options
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.spaces.tiling import Forecast, Tiling
from fulqrum_gpu.tables.graph import TILE
from fulqrum_gpu.tables.workers import TASKS

_Choice = TypeVar("_Choice")
_MOST_RANKS = 1 << 16
_QUICK_STRINGS = 50_000  # beyond this, a job that clearly cannot fit is refused without its links


class DoesNotFit(RuntimeError, ValueError):
    """The job needs more memory than the ranks have."""

    enough = math.inf  # the ranks that it would fit on, if that is known

    @classmethod
    def until(cls, enough: float, message: str) -> "DoesNotFit":
        """One that would fit on so many ranks."""
        refusal = cls(message)
        refusal.enough = enough
        return refusal


@dataclass(frozen=True)
class Demand:
    """What a job holds."""

    subspace: Subspace
    pattern: Pattern  # of its longest vector
    vectors: float  # beside the operator, at the least
    found: Labels  # by which the tables skip zeros
    uses: Uses = field(default_factory=Uses)
    plain_blocks: bool = False  # whether a rank's share must be a block of the matrix
    itemsize: int = DOUBLE.itemsize

    @cached_property
    def footprint(self) -> Footprint:
        """Its tables, for which the strings' links are found."""
        return Footprint(self.subspace, self.pattern, self.found, self.uses)

    @cached_property
    def loads(self) -> Loads:
        """What each string costs."""
        return Loads.of(self.subspace, self.found)

    @property
    def reach(self) -> Callable[[Grid], np.ndarray] | None:
        """That of its layouts. It holds the strings' links, so each rank adds its own."""
        return self.loads.reach if self.plain_blocks else None


@dataclass(frozen=True)
class Machine:
    """What the ranks offer, and what the user fixed."""

    nodes: Sequence[Sequence[int]]
    free_bytes: int  # on the rank with the least
    link: str  # a transport's name, or "cpu" where the kernels run there
    options: Options
    threads: int = 1  # of a rank
    host: Room | None = None  # of the rank with the least; None if it is not known

    @property
    def on_gpu(self) -> bool:
        """Whether the device's memory is apart from the host's."""
        return self.link != "cpu"

    @property
    def ranks(self) -> int:
        """How many there are."""
        return sum(map(len, self.nodes))


def dealt_grid(pattern: Pattern, shape: tuple[int, int]) -> Grid:
    """A grid whose runs are whole tiles of the mixed kernel, where the groups are large enough."""
    sizes = np.array([len(group) for group in (*pattern.row_groups, *pattern.column_groups)], float)
    return Grid.dealt(shape, sizes @ sizes / sizes.sum(), TILE)


def _grids(demand: Demand, machine: Machine, shape: tuple[int, int], exchange: str) -> list[Grid]:
    if not demand.plain_blocks:
        grid = dealt_grid(demand.pattern, shape)
        if exchange != "panel" or len(machine.nodes) == 1 or 1 in shape:
            return [grid]
        return [replace(grid, seating=seating) for seating in seatings(shape, machine.nodes)]
    alpha, beta = (np.ones(len(strings)) for strings in demand.subspace.strings)
    # Ranges of equal size are slower than those of equal work, but take the least memory.
    even = Grid(cut_by_work(alpha, shape[0]), cut_by_work(beta, shape[1]))
    return [demand.loads.cut(shape, exchange), even]


def _candidates(demand: Demand, machine: Machine) -> Iterator[Cost]:
    config, fixed = machine.options.config, machine.options.process_grid
    exchanges = [(config.exchange, config.double_buffer)]
    if config.exchange == "auto":
        exchanges = [("panel", config.double_buffer), ("ring", config.double_buffer)]
        if config.double_buffer:
            exchanges.append(("ring", False))
        if 1 < len(machine.nodes) < machine.ranks:
            exchanges.append(("two_level", config.double_buffer))
    if machine.ranks == 1:  # nothing travels, so all are the same
        del exchanges[1:]
    for shape in [fixed] if fixed else grid_shapes(machine.ranks):
        for exchange, double_buffer in exchanges:
            for grid in _grids(demand, machine, shape, exchange):
                layout = Layout(grid, exchange, double_buffer, machine.nodes, demand.reach)
                yield Cost(demand.loads, demand.pattern, layout, demand.itemsize)


@dataclass(frozen=True, eq=False)
class Need:
    """What a job takes in one layout. Arrays have bytes for each rank."""

    device: dict[str, np.ndarray]  # by category
    links: int  # on each rank's host, as in `Forecast`
    working: int
    on_gpu: bool

    @classmethod
    def of(cls, cost: Cost, demand: Demand, machine: Machine) -> "Need":
        """Estimated before any table is built."""
        footprint, on_gpu = demand.footprint, machine.on_gpu
        working = footprint.working_bytes(machine.threads, cost.layout.grid.shape, on_gpu=on_gpu)
        device = cost.memory(demand.vectors, footprint, on_gpu=on_gpu)
        return cls(device, footprint.link_bytes(), working, on_gpu)

    @property
    def on_device(self) -> int:
        """Of the fullest rank."""
        return int(np.sum(list(self.device.values()), axis=0).max())

    @property
    def on_host(self) -> int:
        """Of the fullest rank. A GPU's tables are built on the host, and wait to be uploaded."""
        held = int(self.device["tables"].max()) if self.on_gpu else self.on_device
        return held + self.links + self.working

    def fits_host(self, machine: Machine) -> bool:
        """Also if that is not known."""
        return machine.host is None or self.on_host <= machine.host.free

    def fits(self, machine: Machine) -> bool:
        """On the device and on the host."""
        return self.on_device <= machine.free_bytes and self.fits_host(machine)


def choose_layout(demand: Demand, machine: Machine) -> tuple[Cost, str]:
    """The layout with its costs, and the reason for it."""
    least = _least_ranks(demand, machine)
    if least > machine.ranks and max(map(len, demand.subspace.strings)) > _QUICK_STRINGS:
        need = int(demand.itemsize * demand.vectors * demand.pattern.dimension / machine.ranks)
        raise _refusal(demand, machine, need, f"it takes more than {least} ranks", math.inf)
    ranked = sorted(
        _candidates(demand, machine), key=lambda cost: expected_time(cost, machine.link)
    )
    needs: list[Need] = []
    for cost in ranked:
        needs.append(Need.of(cost, demand, machine))
        if needs[-1].fits(machine):
            reason = "the least counted work and traffic"
            if cost is not ranked[0]:
                fastest = size_text(needs[0].on_device)
                if not needs[0].fits_host(machine):
                    fastest = f"{size_text(needs[0].on_host)} on the host"
                reason += f" that fits in memory; {ranked[0].layout.exchange} needs {fastest}"
            return cost, reason
    enough = _ranks_that_fit(demand, machine)
    advice = f"it would fit on {enough} ranks" if enough else "no number of ranks would do"
    suiting = [n for n in needs if n.on_device <= machine.free_bytes or not machine.on_gpu]
    if suiting and not any(need.fits_host(machine) for need in suiting):
        need = min(each.on_host for each in suiting)
        raise _refusal(demand, machine, need, advice, enough or math.inf, on_host=True)
    need = min(each.on_device for each in needs)
    raise _refusal(demand, machine, need, advice, enough or math.inf)


def machine_of(runtime: Runtime) -> Machine:
    """Collective. With the memory that is free now."""
    runtime.measure_memory()
    threads = runtime.workers.count
    new_threads, blas_callers = (
        (threads + TASKS, min(max(threads, TASKS), 2 * TASKS)) if threads > 1 else (0, 1)
    )
    room = runtime.placement.host.room(set_up_reserve(new_threads, blas_callers))
    rooms, counts = zip(*runtime.team.gather((room, threads)), strict=True)
    link = "cpu" if runtime.device.name == "cpu" else runtime.backend
    return Machine(
        runtime.nodes, runtime.least_free, link, runtime.options, max(counts), min(rooms)
    )


def first_ranks_choice(team: Team, choose: Callable[[], _Choice]) -> _Choice:
    """Collective. Rank 0's choice or refusal, since rounding may differ between ranks.

    All ranks call `choose`, and so find the strings' links at the same time.
    """
    choice, message, enough = None, "", math.inf
    try:
        choice = choose()
    except DoesNotFit as refusal:
        message, enough = str(refusal), refusal.enough
    choice, message, enough = team.broadcast((choice, message, enough))
    if choice is None:
        raise DoesNotFit.until(enough, message)
    return choice


def plan_tiling(runtime: Runtime, demand: Demand) -> Tiling:
    """Collective. Lay the subspace out in the memory that is free now."""
    machine = machine_of(runtime)

    def choose() -> tuple[Layout, str]:
        cost, reason = choose_layout(demand, machine)
        return replace(cost.layout, reach=None), reason

    layout, reason = first_ranks_choice(runtime.team, choose)
    note_set_up()
    cost = Cost(demand.loads, demand.pattern, replace(layout, reach=demand.reach), demand.itemsize)
    need = Need.of(cost, demand, machine)
    forecast = Forecast(int(need.device["tables"][runtime.team.rank]), need.links, need.working)
    return Tiling(runtime, demand.subspace, cost.layout, reason, forecast)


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


def _refusal(
    demand: Demand, machine: Machine, need: int, advice: str, enough: float, on_host: bool = False
) -> DoesNotFit:
    dimension, stored = math.prod(map(len, demand.subspace.strings)), demand.pattern.dimension
    form = f", stored as {stored:,} amplitudes," if stored < dimension else ""
    purpose, room = f"for {demand.vectors:.3g} vectors and the operator", Room(machine.free_bytes)
    if machine.host is not None and on_host:
        room = machine.host
    elif machine.host is not None and not machine.on_gpu:
        room = Room(machine.free_bytes, machine.host.limit)
    if on_host and machine.on_gpu:
        purpose = "of host memory to build the operator's tables"
    if (
        all(spin.complete for spin in demand.subspace.strings)
        and demand.subspace.dimension == dimension
    ):
        advice += f"; {INSTEAD_OF_FULL_CI}"
    return DoesNotFit.until(
        enough,
        f"{dimension:,} determinants{form} do not fit on {machine.ranks} rank(s): the fullest "
        f"needs {size_text(need)} ({need} bytes) {purpose}, and {size_text(room.free)} are "
        f"free{room.cause}; with that memory each, {advice}",
    )


def _least_ranks(demand: Demand, machine: Machine) -> int:
    """The ranks that the vectors alone need."""
    need = demand.itemsize * demand.vectors * demand.pattern.dimension
    return math.ceil(need / max(1, machine.free_bytes))


def _ranks_that_fit(demand: Demand, machine: Machine) -> int | None:
    """A rank count that fits on a grid chosen freely; up to 32, the least one."""
    if machine.host is not None and demand.footprint.link_bytes() > machine.host.free:
        return None
    ranks = max(machine.ranks, _least_ranks(demand, machine))
    free_grid = replace(machine.options, process_grid=None)
    while ranks <= _MOST_RANKS:
        larger = replace(machine, nodes=[range(ranks)], options=free_grid)
        needs = (Need.of(cost, demand, larger) for cost in _candidates(demand, larger))
        if any(need.fits(larger) for need in needs):
            return ranks
        step = 1 << max(0, ranks.bit_length() - 5) if ranks < 2048 else ranks
        ranks = (ranks // step + 1) * step
    return None
