"""`bench --scaling` and `bench --replay`: measured and projected use of several ranks."""

import argparse
import csv
import io
import json
import statistics
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from fulqrum_gpu.cli import inputs
from fulqrum_gpu.cli.measure import time_products
from fulqrum_gpu.cli.report import aligned
from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats.atomic import atomic_file, require_writable
from fulqrum_gpu.model.checks import require_number
from fulqrum_gpu.operator import plan
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.options import check_options
from fulqrum_gpu.parallel.executor import Executor
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.schedule import Apply, Clear, Schedule, traffic
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import Transport
from fulqrum_gpu.solvers.storage import shared_pieces

_AGREEMENT = 1e-11  # relative to the largest element
Row = dict[str, Any]


def run(args: argparse.Namespace, comm: Any, team: Team) -> int:
    if args.csv is not None and team.rank == 0:
        require_writable(args.csv)
    if args.replay and team.size > 1:
        raise ValueError("--replay runs on one device: start it without mpirun")
    require_number("--bandwidth", args.bandwidth, 0, 1e9, open_low=True)
    problem = inputs.read_problem(args, team)
    options = inputs.operator_options(args, comm)
    rows, note = (
        _replay(args, problem, options) if args.replay else _measure(args, problem, options)
    )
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


def _alone(problem: inputs.Problem, options: dict[str, Any], threads: int = 0) -> Engine:
    config = replace(options["config"], backend="auto")
    return Engine(
        *problem, comm=LocalComm(), device=options["device"], config=config, build_threads=threads
    )


def _measure(
    args: argparse.Namespace, problem: inputs.Problem, options: dict[str, Any]
) -> tuple[list[Row], str]:
    with closing(Engine(*problem, **options)) as engine, engine.active():
        many, _, y = time_products(engine, args.repeats)
        one: dict[str, float] = {}
        expected = np.empty((0, 0))
        if engine.team.rank == 0:
            with closing(_alone(problem, options, engine.workers.count)) as alone, alone.active():
                one, _, product = time_products(alone, args.repeats)
                expected = alone.device.to_host(product).reshape(len(alone.rows), -1)
        error = 0.0
        for rows, columns, values in shared_pieces(engine, y):
            if expected.size:
                part = expected[rows.start : rows.stop, columns.start : columns.stop]
                error = np.maximum(error, np.abs(values - part).max())
        if engine.team.rank:
            return [], ""
        error = float(error / max(expected.max(), -expected.min(), 1e-300))
        if not error <= _AGREEMENT:
            raise RuntimeError(f"the distributed product differs from one rank's by {error:.1e}")

    def row(ranks: int, grid: str, seconds: dict[str, float], difference: float) -> Row:
        return {
            "ranks": ranks,
            "grid": grid,
            "product_ms": 1e3 * seconds["product"],
            "speed_up": one["product"] / seconds["product"],
            "efficiency": one["product"] / seconds["product"] / ranks,
            "exposed_communication_ms": 1e3 * seconds["exposed"],
            "difference": difference,
        }

    note = (
        f"Measured on {engine.device.description}, {engine.layout.exchange} over {engine.backend}."
    )
    if engine.device.name == "gpu" and engine.placement.sharers > 1:
        note += " Ranks share a GPU, so the times say nothing about scaling."
    grid = "{}x{}".format(*engine.layout.grid.shape)
    return [row(1, "1x1", one, 0.0), row(engine.team.size, grid, many, error)], note


class _NoTransport(Transport):
    """For a replay, in which the other ranks do not exist."""

    def swap(self, to: int, source: Array | None, origin: int, target: Array | None) -> None:
        """Buffers keep the random numbers that they were filled with."""


def _replay(
    args: argparse.Namespace, problem: inputs.Problem, options: dict[str, Any]
) -> tuple[list[Row], str]:
    rows = []
    with closing(_alone(problem, options)) as engine, engine.active():
        seconds, x, y = time_products(engine, args.repeats)
        for ranks in args.replay:
            job = check_options(ranks, process_grid=args.grid, config=options["config"])
            request = plan.request_for(
                job,
                problem[0],
                nodes=[range(ranks)],
                free_bytes=engine.least_free,
                vectors=2,
                link="nccl",
            )
            layout, _ = plan.choose_layout(engine.layout.alpha, engine.layout.beta, request)
            schedules = [layout.schedule(rank) for rank in range(ranks)]
            kernels, packing = np.array(
                [_time_rank(engine, s, x, y, args.repeats) for s in schedules]
            ).T
            received = 8.0 * np.array([traffic(schedule)[1] for schedule in schedules])
            projected = (kernels + packing + received / (1e9 * args.bandwidth)).max()
            work = layout.work()
            rows.append(
                {
                    "ranks": ranks,
                    "grid": "{}x{}".format(*layout.grid.shape),
                    "exchange": layout.exchange,
                    "one_device_ms": 1e3 * seconds["product"],
                    "slowest_kernels_ms": 1e3 * float(kernels.max()),
                    "mean_kernels_ms": 1e3 * float(kernels.mean()),
                    "kernel_efficiency": float(seconds["product"] / (ranks * kernels.max())),
                    "counted_imbalance": float(work.max() / work.mean()),
                    "packing_ms": 1e3 * float(packing.max()),
                    "received_MB": float(received.max() / 1e6),
                    "projected_ms": 1e3 * float(projected),
                    "projected_efficiency": float(seconds["product"] / (ranks * projected)),
                }
            )
    return rows, (
        "This is a projection, not a run on several devices. Each rank's kernels ran on one "
        f"{engine.device.description}; its packing and its counted traffic at {args.bandwidth:g} "
        "GB/s are added as if nothing overlapped."
    )


def _time_rank(
    engine: Engine, schedule: Schedule, x: Array, y: Array, repeats: int
) -> tuple[float, float]:
    """The median seconds of one rank's kernels, and of the copies that pack its messages."""
    device, terms = engine.device, engine.terms
    terms.prepare(schedule)
    executor = Executor(engine.team, device, _NoTransport(engine.team, device))
    executor.reserve(schedule)
    for buffer in executor.buffers.values():
        for start in range(0, buffer.size, x.size):
            buffer[start : start + x.size] = x[: min(x.size, buffer.size - start)]
    medians = []
    for lane in ("compute", "exchange"):
        steps = [
            step for step in schedule if isinstance(step, Apply | Clear) == (lane == "compute")
        ]
        samples = []
        for _ in range(repeats + 1):
            executor.run(steps, x, y, terms.apply)
            samples.append(executor.timing[lane])
        medians.append(statistics.median(samples[1:]))
    return medians[0], medians[1]
