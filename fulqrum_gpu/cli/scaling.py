"""`bench --scaling` and `bench --replay`: measured and projected use of several ranks."""

import argparse
import csv
import io
import json
import statistics
from contextlib import closing
from dataclasses import replace

import numpy as np

from fulqrum_gpu.cli import inputs
from fulqrum_gpu.cli.measure import Timed, benchmarked, time_products
from fulqrum_gpu.cli.report import aligned
from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats.atomic import atomic_file, require_writable
from fulqrum_gpu.model.checks import require_number
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.plan import Machine, choose_layout
from fulqrum_gpu.parallel.distribution import Distribution
from fulqrum_gpu.parallel.executor import Executor
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.options import Keywords, check_options
from fulqrum_gpu.parallel.program import Program
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.schedule import TERMS, Schedule, Stage, traffic
from fulqrum_gpu.parallel.team import Communicator, Team
from fulqrum_gpu.parallel.transports import Transport
from fulqrum_gpu.spaces.state import everyones_chunks

_AGREEMENT = 1e-11  # relative to the largest element
Row = dict[str, float | str]


def run(args: argparse.Namespace, comm: Communicator, team: Team) -> int:
    if args.csv is not None and team.rank == 0:
        require_writable(args.csv)
    if args.replay and team.size > 1:
        raise ValueError("--replay runs on one device: start it without mpirun")
    require_number("--bandwidth", args.bandwidth, 0, 1e9, open_low=True)
    given = inputs.read_problem(args, team)
    options = inputs.operator_options(args, comm)
    rows, note = _replay(args, given, options) if args.replay else _measure(args, given, options)
    if team.rank == 0:
        cells = [[f"{v:.4g}" if isinstance(v, float) else str(v) for v in r.values()] for r in rows]
        table = aligned([list(rows[0]), *cells], right=True)
        facts = {"projection": bool(args.replay), "note": note, "rows": rows}
        print(json.dumps(facts) if args.json else f"{note}\n{table}")
        if args.csv is not None:
            text = io.StringIO()
            writer = csv.DictWriter(text, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
            with atomic_file(args.csv) as stream:
                stream.write(text.getvalue().encode())
    return 0


def _largest(vector: Array) -> float:
    return float(np.maximum(float(vector.max()), -float(vector.min())))


def _alone(args: argparse.Namespace, threads: int = 0) -> Runtime:
    config = replace(inputs.config_from(args), backend="auto")
    return Runtime(
        Keywords(comm=LocalComm(), device=args.device, config=config, build_threads=threads)
    )


def _measure(
    args: argparse.Namespace, given: inputs.Input, options: Keywords
) -> tuple[list[Row], str]:
    with closing(Runtime(options)) as runtime, runtime.active():
        operator, _ = benchmarked(runtime, given, args)
        many = time_products(operator, args.repeats)
        chunks = everyones_chunks(runtime.team, many.y.chunks())
        if runtime.team.rank:
            for _chunk in chunks:  # only rank 0 looks at them
                pass
            return [], ""
        with closing(_alone(args, runtime.workers.count)) as alone, alone.active():
            one = time_products(benchmarked(alone, given, args)[0], args.repeats)
            found, expected = one.x.vector, one.y.vector
            one.x.storage.fill(given.strings, chunks, found)
            found -= expected
            error = _largest(found) / max(_largest(expected), 1e-300)
        if not error <= _AGREEMENT:
            raise RuntimeError(f"the distributed product differs from one rank's by {error:.1e}")

    def row(ranks: int, grid: str, seconds: dict[str, float], difference: float) -> Row:
        return {
            "ranks": ranks,
            "grid": grid,
            "product_ms": 1e3 * seconds["product"],
            "speed_up": one.seconds["product"] / seconds["product"],
            "efficiency": one.seconds["product"] / seconds["product"] / ranks,
            "exposed_communication_ms": 1e3 * seconds["exposed"],
            "difference": difference,
        }

    layout = operator.source.tiling.layout
    note = f"Measured on {runtime.device.description}, {layout.exchange} over {runtime.backend}."
    if runtime.device.name == "gpu" and runtime.placement.sharers > 1:
        note += " Ranks share a GPU, so the times say nothing about scaling."
    grid = "{}x{}".format(*layout.grid.shape)
    return [
        row(1, "1x1", one.seconds, 0.0),
        row(runtime.team.size, grid, many.seconds, error),
    ], note


class _NoTransport(Transport):
    """For a replay, in which the other ranks do not exist."""

    def swap(self, to: int, source: Array, origin: int, target: Array) -> None:
        """Buffers keep the random numbers that they were filled with."""


def _replay(
    args: argparse.Namespace, given: inputs.Input, options: Keywords
) -> tuple[list[Row], str]:
    rows: list[Row] = []
    with closing(_alone(args)) as runtime, runtime.active():
        operator, demand = benchmarked(runtime, given, args)
        one = time_products(operator, args.repeats)
        seconds = one.seconds["product"]
        for ranks in args.replay:
            machine = Machine(
                [range(ranks)], runtime.least_free, "nccl", check_options(ranks, options)
            )
            cost, _ = choose_layout(demand, machine)
            layout, work = cost.layout, cost.work()
            spread = Distribution(demand.pattern, layout.grid)
            schedules = [layout.schedule(spread, spread, rank, TERMS) for rank in range(ranks)]
            kernels, packing = np.transpose(
                [_time_rank(operator, schedule, one, args.repeats) for schedule in schedules]
            )
            received = demand.itemsize * np.array([traffic(schedule)[1] for schedule in schedules])
            projected = (kernels + packing + received / (1e9 * args.bandwidth)).max()
            rows.append(
                {
                    "ranks": ranks,
                    "grid": "{}x{}".format(*layout.grid.shape),
                    "exchange": layout.exchange,
                    "one_device_ms": 1e3 * seconds,
                    "slowest_kernels_ms": 1e3 * float(kernels.max()),
                    "mean_kernels_ms": 1e3 * float(kernels.mean()),
                    "kernel_efficiency": float(seconds / (ranks * kernels.max())),
                    "counted_imbalance": float(work.max() / work.mean()),
                    "fullest_share": float(spread.sizes.max() / spread.sizes.mean()),
                    "packing_ms": 1e3 * float(packing.max()),
                    "received_MB": float(received.max() / 1e6),
                    "projected_ms": 1e3 * float(projected),
                    "projected_efficiency": float(seconds / (ranks * projected)),
                }
            )
    return rows, (
        "This is a projection, not a run on several devices. Each rank's kernels ran on one "
        f"{runtime.device.description}; its packing and its counted traffic at {args.bandwidth:g} "
        "GB/s are added as if nothing overlapped."
    )


def _time_rank(
    operator: Operator, schedule: Schedule, one: Timed, repeats: int
) -> tuple[float, float]:
    """The median seconds of one rank's kernels, and of the moves that pack and unpack for them."""
    runtime, terms = operator.source.runtime, operator.terms
    x, y = one.x.vector, one.y.vector
    terms.tables.begin(terms.recipes(schedule))
    terms.tables.finish()
    # On one lane, so that neither slows the other; only kernels then count towards a term.
    in_turn = [
        Stage("compute", term if lane == "compute" else None, s) for lane, term, s in schedule
    ]
    program = Program(in_turn, runtime.device)
    executor = Executor(runtime.team, runtime.device, _NoTransport(runtime.team, runtime.device))
    for buffer in executor.reserve(program, x.dtype).values():
        for start in range(0, buffer.size, x.size):
            buffer[start : start + x.size] = x[: min(x.size, buffer.size - start)]
    kernels, packing = [], []
    for _ in range(repeats + 1):
        executor.run(program, x, y, terms)
        kernels.append(sum(executor.timing[term] for term in TERMS))
        packing.append(executor.timing["compute"] - kernels[-1])
    return statistics.median(kernels[1:]), statistics.median(packing[1:])
