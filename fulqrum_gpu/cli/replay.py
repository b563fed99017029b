"""`bench --replay`: a projection for many ranks, from each one's kernels on a single device."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.cli.measure import median_seconds, time_products, timed
from fulqrum_gpu.cli.measure_cheap import why_not_cheap
from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.log import log
from fulqrum_gpu.operators.cheap import CheapOperator
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.plan import Demand, Machine, choose_layout
from fulqrum_gpu.parallel.distribution import Distribution
from fulqrum_gpu.parallel.executor import Executor, Terms
from fulqrum_gpu.parallel.layout import Layout
from fulqrum_gpu.parallel.options import Keywords, check_options
from fulqrum_gpu.parallel.placement import nodes_of
from fulqrum_gpu.parallel.schedule import TERMS, Schedule
from fulqrum_gpu.parallel.timeline import Network, play
from fulqrum_gpu.parallel.traffic import Traffic
from fulqrum_gpu.parallel.transports import Message, Transport
from fulqrum_gpu.spaces.storage import Storage

Row = dict[str, float | str]


class _NoTransport(Transport):
    """The other ranks do not exist."""

    def trade(self, messages: Sequence[Message]) -> None:
        """Buffers keep the random numbers that they were filled with."""


class _Rank(NamedTuple):
    """Median seconds."""

    stages: list[float]
    kernels: float
    packing: float
    beside: float

    @classmethod
    def of(cls, schedule: Schedule, runs: list[list[float]]) -> "_Rank":
        """A run has the seconds beside the exchange, and then those of each stage."""
        beside, *stages = map(statistics.median, zip(*runs, strict=True))
        work = [(s.term, t) for s, t in zip(schedule, stages, strict=True) if s.lane == "compute"]
        kernels = sum(seconds for term, seconds in work if term)
        return cls(stages, kernels, sum(seconds for term, seconds in work if not term), beside)


@dataclass(frozen=True)
class _Product:
    """The FP64 or the cheap one. `beside` makes its other passes, over so many elements."""

    storage: Storage
    terms: Terms
    x: Array
    y: Array
    seconds: float  # on one device
    beside: Callable[[int], None]

    def _time_ranks(self, schedules: list[Schedule], sizes: list[int], repeats: int) -> list[_Rank]:
        """In passes over all ranks, so that a dip of the card's clock falls on no one rank alone.

        The first pass builds the tables, and does not count.
        """
        runtime, x, device = self.storage.runtime, self.x, self.storage.runtime.device
        executor = Executor(runtime.team, device, _NoTransport(runtime.team, device))
        programs = [*map(self.storage.ready, schedules)]
        for program in programs:
            executor.reserve(program, x.dtype)
        samples: list[list[list[float]]] = [[] for _ in programs]
        for _ in range(repeats + 1):
            for buffer in (buffer.view(x.dtype) for buffer in executor.buffers.values()):
                for start in range(0, buffer.size, x.size):
                    buffer[start : start + x.size] = x[: min(x.size, buffer.size - start)]
            for program, size, of_rank in zip(programs, sizes, samples, strict=True):
                beside = timed(device, partial(self.beside, size))
                executor.run(program, x, self.y, self.terms)
                of_rank.append([beside, *executor.stage_seconds])
        return [_Rank.of(s, runs[1:]) for s, runs in zip(schedules, samples, strict=True)]

    def projected(self, layout: Layout, args: argparse.Namespace) -> Row:
        """For the ranks of this layout."""
        ranks, itemsize, alone = layout.grid.size, self.x.itemsize, self.storage.distribution
        spread = Distribution(alone.pattern, layout.grid, alone.alignment)
        schedules = [layout.schedule(spread, spread, rank, TERMS) for rank in range(ranks)]
        timings = self._time_ranks(schedules, spread.sizes.tolist(), args.repeats)
        speeds = args.bandwidth, args.network_bandwidth
        network = Network(layout.nodes, *(itemsize / (1e9 * speed) for speed in speeds))
        stages, beside = [rank.stages for rank in timings], max(rank.beside for rank in timings)
        in_turn, overlapped = (
            beside + play(schedules, stages, network, overlap=overlap) for overlap in (False, True)
        )
        kernels = np.array([rank.kernels for rank in timings])
        traffic = Traffic.counted(schedules, layout.nodes)
        return {
            "one_device_ms": 1e3 * self.seconds,
            "slowest_kernels_ms": 1e3 * float(kernels.max()),
            "mean_kernels_ms": 1e3 * float(kernels.mean()),
            "kernel_efficiency": float(self.seconds / (ranks * kernels.max())),
            "packing_ms": 1e3 * max(rank.packing for rank in timings),
            "received_MB": itemsize * float(traffic.total.max()) / 1e6,
            "projected_ms": 1e3 * in_turn,
            "projected_efficiency": self.seconds / (ranks * in_turn),
            "overlapped_ms": 1e3 * overlapped,
            "overlapped_efficiency": self.seconds / (ranks * overlapped),
            "inside_nodes_MB": itemsize * float(traffic.inside.sum()) / 1e6,
            "between_nodes_MB": itemsize * float(traffic.between.sum()) / 1e6,
        }


def _exact(operator: Operator, repeats: int) -> _Product:
    one, device = time_products(operator, repeats), operator.source.runtime.device
    x, y, seconds = one.x.vector, one.y.vector, one.seconds["product"]
    return _Product(operator.source, operator.terms, x, y, seconds, lambda n: device.zero(y[:n]))


def _cheap(operator: Operator, vector: Array, repeats: int) -> _Product:
    runtime, cheap = operator.source.runtime, CheapOperator(operator.terms, operator.source)
    storage, kernels = cheap.storage, runtime.short.vectors
    diagonal, (x, y) = (
        cheap.diagonal(0.0),
        runtime.device.zeros(2, storage.size, dtype=storage.dtype),
    )
    kernels.narrow(1.0, vector, operator.source.rows, x, storage.rows)
    seconds = median_seconds(runtime, lambda: cheap.apply(diagonal, x, y), repeats)["product"]

    def beside(n: int) -> None:
        runtime.device.zero(y[:n])
        kernels.add_diagonal(diagonal[:n], 0.0, x[:n], y[:n])

    return _Product(storage, cheap.terms, x, y, seconds, beside)


def replay(
    operator: Operator, demand: Demand, args: argparse.Namespace, options: Keywords
) -> tuple[list[Row], str]:
    """A row for each rank count, and what they mean. The operator is on one rank."""
    runtime, rows = operator.source.runtime, []
    free, exact = runtime.least_free, _exact(operator, args.repeats)
    why_not = why_not_cheap(operator)
    cheap = None if why_not else _cheap(operator, exact.x, args.repeats)
    for ranks in args.replay:
        log.info("replaying %d ranks", ranks)
        nodes = nodes_of(ranks, args.ranks_per_node or ranks)
        cost, _ = choose_layout(demand, Machine(nodes, free, "nccl", check_options(ranks, options)))
        layout, work = cost.layout, cost.work()
        sizes = Distribution(demand.pattern, layout.grid).sizes
        row: Row = {
            "ranks": ranks,
            "grid": "{}x{}".format(*layout.grid.shape),
            "exchange": layout.exchange,
            "nodes": len(nodes),
            "counted_imbalance": float(work.max() / work.mean()),
            "fullest_share": float(sizes.max() / sizes.mean()),
        }
        row |= exact.projected(layout, args)
        if cheap is not None:
            row |= {f"cheap_{name}": v for name, v in cheap.projected(layout, args).items()}
        rows.append(row)
    network = f" inside a node and {args.network_bandwidth:g} between nodes" * bool(
        args.ranks_per_node
    )
    note = (
        "This is a projection, not a run on several devices. Each rank's kernels and packing ran "
        f"on one {runtime.device.description}. Its counted messages take {args.bandwidth:g} GB/s"
        f"{network}, without latency. `overlapped` plays them in the executor's order, and "
        "`projected` as if nothing overlapped."
    )
    return rows, note + f" The cheap product is left out: {why_not}." * bool(why_not)
