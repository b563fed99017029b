"""`bench --scaling` and `bench --replay`: measured and projected use of several ranks."""

import argparse
import csv
import io
import json
from contextlib import closing
from dataclasses import replace

import numpy as np

from fulqrum_gpu.cli import inputs
from fulqrum_gpu.cli.measure import benchmarked, time_products
from fulqrum_gpu.cli.replay import Row, replay
from fulqrum_gpu.cli.report import aligned
from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats.atomic import atomic_file, require_writable
from fulqrum_gpu.model.checks import require_number
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Communicator, Team
from fulqrum_gpu.parallel.waiting import note_parting
from fulqrum_gpu.spaces.state import everyones_chunks

_AGREEMENT = 1e-11  # relative to the largest element
_MOST_RANKS = 4096  # of a replay


def run(args: argparse.Namespace, comm: Communicator, team: Team) -> int:
    if args.csv is not None and team.rank == 0:
        require_writable(args.csv)
    if args.replay and team.size > 1:
        raise ValueError("--replay runs on one device: start it without mpirun")
    require_number("--bandwidth", args.bandwidth, 0, 1e9, open_low=True)
    require_number("--network-bandwidth", args.network_bandwidth, 0, 1e9, open_low=True)
    if max(args.replay or [1]) > _MOST_RANKS:
        raise ValueError(f"--replay goes up to {_MOST_RANKS} ranks, not {max(args.replay)}")
    given = inputs.read_problem(args, team)
    options = inputs.operator_options(args, comm)
    rows, note = _replay(args, given, options) if args.replay else _measure(args, given, options)
    if team.rank == 0:
        cells = [[f"{v:.4g}" if isinstance(v, float) else str(v) for v in r.values()] for r in rows]
        lines = [list(rows[0]), *cells]
        table = aligned(zip(*lines, strict=True)) if args.replay else aligned(lines, right=True)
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
            note_parting()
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


def _replay(
    args: argparse.Namespace, given: inputs.Input, options: Keywords
) -> tuple[list[Row], str]:
    with closing(_alone(args)) as runtime, runtime.active():
        return replay(*benchmarked(runtime, given, args), args, options)
