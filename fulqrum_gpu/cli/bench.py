"""Time the product, on given files or a generated case."""

import argparse
import json
import resource
from contextlib import closing
from typing import Any

from fulqrum_gpu.cli import inputs, scaling
from fulqrum_gpu.cli.measure import (
    dgemm_rate,
    time_observables,
    time_products,
    time_pyscf,
    useful_operations,
)
from fulqrum_gpu.cli.report import aligned
from fulqrum_gpu.log import size_text
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.parallel.team import Team

_DEFAULT_CASE = (16, 5, 600)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_problem_arguments(parser, generated=True)
    inputs.add_layout_arguments(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--repeats", type=inputs.positive, default=5, metavar="N", help="default: 5")
    add("--no-pyscf", action="store_true", help="on the CPU, leave out PySCF's slow product")
    add("--observables", action="store_true", help="also time the RDMs and S^2")
    add("--scaling", action="store_true", help="under mpirun: speed-up over one rank")
    add(
        "--replay",
        type=inputs.positive,
        nargs="+",
        metavar="N",
        help="project N ranks from one device",
    )
    add(
        "--bandwidth", type=float, default=200.0, metavar="GB/S", help="for --replay (default: 200)"
    )
    add("--csv", metavar="FILE", help="also write the table of --scaling or --replay here")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace, comm: Any, team: Team) -> int:
    if args.fcidump is None and args.generate is None and not (args.alpha_dets or args.counts):
        args.generate = _DEFAULT_CASE
    if args.scaling or args.replay:
        return scaling.run(args, comm, team)
    if args.csv is not None:
        raise ValueError("--csv applies to --scaling and --replay")
    problem = inputs.read_problem(args, team)
    with (
        closing(Engine(*problem, **inputs.operator_options(args, comm))) as engine,
        engine.active(),
    ):
        seconds, x, y = time_products(engine, args.repeats)
        if engine.device.name == "gpu":  # the pool keeps all that it ever held
            peak = engine.device.xp.get_default_memory_pool().total_bytes()
        else:
            peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        facts = {
            **{
                name: engine.record()[name]
                for name in ("dimension", "ranks", "hardware", "kernels")
            },
            "setup_seconds": engine.timing["total"],
            "product_seconds": seconds["product"],
            "kernel_seconds": {term: seconds[term] for term in ("mixed", "alpha", "beta")},
            "useful_tflops": useful_operations(engine) / seconds["product"] / 1e12,
            "peak_bytes": max(team.gather(peak)),
            "predicted_bytes": engine.memory(),
        }
        if engine.device.name == "cpu" and not args.no_pyscf:
            facts["pyscf"] = time_pyscf(engine, x, y)
        if args.observables:
            facts["observable_seconds"] = time_observables(engine, x, y, args.repeats)
        del x, y
        team.check()
        facts["dgemm_tflops"] = float(team.sum(dgemm_rate(engine))) / 1e12
    if team.rank == 0:
        print(json.dumps(facts) if args.json else _as_text(facts, args.repeats, engine.device.name))
    return 0


def _as_text(facts: dict[str, Any], repeats: int, device: str) -> str:
    product, useful, dgemm = facts["product_seconds"], facts["useful_tflops"], facts["dgemm_tflops"]
    predicted = ", ".join(f"{name} {size_text(n)}" for name, n in facts["predicted_bytes"].items())
    where = "on the GPU" if device == "gpu" else "in the whole process"
    rows = [
        ("determinants", f"{facts['dimension']:,}"),
        ("device", f"{facts['ranks']} x {facts['hardware']}, {facts['kernels']} kernels"),
        ("set-up", f"{facts['setup_seconds']:.2f} s"),
        ("product", f"{1e3 * product:.2f} ms (median of {repeats})"),
        *((f"  {term}", f"{1e3 * s:.2f} ms") for term, s in facts["kernel_seconds"].items()),
        ("useful rate", f"{useful:.3g} TFLOP/s, {useful / dgemm:.0%} of DGEMM's {dgemm:.3g}"),
        ("peak memory", f"{size_text(facts['peak_bytes'])} {where} (predicted: {predicted})"),
    ]
    for name, (first, later) in facts.get("observable_seconds", {}).items():
        cost = f"{1e3 * later:.1f} ms, {later / product:.2f} products"
        rows.append((name, f"{cost}; {1e3 * first:.0f} ms with its tables and compiling"))
    for name, found in facts.get("pyscf", {}).items():
        if name != "skipped":
            found = (
                f"{found['seconds']:.3g} s, {found['seconds'] / product:.3g} times as long; "
                f"largest difference {found['difference']:.1e}"
            )
        rows.append((f"PySCF {name}", found))
    return aligned(rows)
