"""Time the FP64 and the cheap product, on given files or a generated case."""

import argparse
import json
from contextlib import closing
from dataclasses import asdict, dataclass

from fulqrum_gpu.cli import inputs, scaling
from fulqrum_gpu.cli.measure import (
    Yardstick,
    benchmarked,
    dgemm_rate,
    time_observables,
    time_products,
    time_pyscf,
    useful_operations,
)
from fulqrum_gpu.cli.measure_cheap import CheapReport, time_cheap_products
from fulqrum_gpu.cli.report import aligned
from fulqrum_gpu.log import size_text
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Communicator, Team

_DEFAULT_CASE = (16, 5, 600)
_NETWORK_BANDWIDTH = 50.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_problem_arguments(parser, generated=True)
    inputs.add_layout_arguments(parser)
    group = parser.add_argument_group("benchmark")
    add = group.add_argument
    add("--solver-product", action="store_true", help="on a solve's stored form, not whole vectors")
    inputs.add_irrep_argument(group)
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
    add("--ranks-per-node", type=inputs.positive, metavar="N", help="for --replay (default: all)")
    text = "for --replay: of each rank inside a node (default: 200)"
    add("--bandwidth", type=float, default=200.0, metavar="GB/S", help=text)
    text = f"for --ranks-per-node: of each rank between nodes (default: {_NETWORK_BANDWIDTH:g})"
    add("--network-bandwidth", type=float, metavar="GB/S", help=text)
    add("--csv", metavar="FILE", help="also write the table of --scaling or --replay here")
    add("--json", action="store_true", help="print one JSON object")


@dataclass
class _Report:
    """What --json prints, less what is None."""

    dimension: int
    amplitudes_held: int
    ranks: int
    hardware: str
    kernels: str
    setup_seconds: float
    product_seconds: float
    kernel_seconds: dict[str, float]
    useful_tflops: float
    peak_bytes: int
    predicted_bytes: dict[str, int]
    received_bytes: int
    cheap: CheapReport | str = ""  # or why it was not timed
    pyscf: dict[str, Yardstick | str] | None = None
    observable_seconds: dict[str, list[float]] | None = None
    dgemm_tflops: float = 0.0


def run(args: argparse.Namespace, comm: Communicator, team: Team) -> int:
    if args.fcidump is None and args.generate is None and not (args.alpha_dets or args.counts):
        args.generate = _DEFAULT_CASE
    if args.irrep is not None and not args.solver_product:
        raise ValueError("--irrep applies to --solver-product")
    if args.ranks_per_node is not None and not args.replay:
        raise ValueError("--ranks-per-node applies to --replay")
    if args.network_bandwidth is None:
        args.network_bandwidth = _NETWORK_BANDWIDTH
    elif args.ranks_per_node is None:
        raise ValueError("--network-bandwidth applies to --replay with --ranks-per-node")
    if args.scaling or args.replay:
        return scaling.run(args, comm, team)
    if args.csv is not None:
        raise ValueError("--csv applies to --scaling and --replay")
    given = inputs.read_problem(args, team)
    with closing(Runtime(inputs.operator_options(args, comm))) as runtime, runtime.active():
        report = _measure(runtime, given, args)
        team.check()
        report.dgemm_tflops = float(team.sum(dgemm_rate(runtime))) / 1e12
    if team.rank == 0:
        facts = {name: value for name, value in asdict(report).items() if value is not None}
        print(json.dumps(facts) if args.json else _as_text(report, args.repeats))
    return 0


def _measure(runtime: Runtime, given: inputs.Input, args: argparse.Namespace) -> _Report:
    operator, demand = benchmarked(runtime, given, args)
    seconds, x, y = exact = time_products(operator, args.repeats)
    report = _Report(
        dimension=operator.source.subspace.dimension,
        amplitudes_held=operator.source.dimension,
        ranks=runtime.team.size,
        hardware=runtime.device.description,
        kernels=operator.terms.kernels.form,
        setup_seconds=sum(runtime.seconds.values()),
        product_seconds=seconds["product"],
        kernel_seconds={term: seconds[term] for term in ("mixed", "alpha", "beta")},
        useful_tflops=useful_operations(operator) / seconds["product"] / 1e12,
        peak_bytes=max(runtime.team.gather(runtime.device.peak_bytes())),
        predicted_bytes=operator.memory(demand.vectors),
        received_bytes=int(seconds["received_bytes"]),
    )
    if runtime.device.name == "cpu" and not args.no_pyscf:
        report.pyscf = time_pyscf(operator, x, y)
    if args.observables:
        report.observable_seconds = time_observables(x, y, args.repeats)
    report.cheap = time_cheap_products(operator, exact, args.repeats)
    return report


def _cheap_rows(report: _Report) -> list[tuple[str, str]]:
    cheap = report.cheap
    if isinstance(cheap, str):
        return [("cheap product", f"not timed: {cheap}")]
    text = f"{1e3 * cheap['product_seconds']:.2f} ms in {cheap['numbers']}, "
    text += f"{cheap['speed_up']:.2f} times as fast; relative error {cheap['error']:.1e}"
    rows = [("cheap product", text)]
    rows += [(f"  {term}", f"{1e3 * s:.2f} ms") for term, s in cheap["kernel_seconds"].items()]
    if report.received_bytes:
        share = cheap["received_bytes"] / report.received_bytes
        rows.append(("  received", f"{size_text(cheap['received_bytes'])}, {share:.0%} of FP64's"))
    return rows


def _as_text(report: _Report, repeats: int) -> str:
    product, useful, dgemm = report.product_seconds, report.useful_tflops, report.dgemm_tflops
    predicted = ", ".join(f"{name} {size_text(n)}" for name, n in report.predicted_bytes.items())
    rows = [
        ("determinants", f"{report.dimension:,}, stored as {report.amplitudes_held:,} amplitudes"),
        ("device", f"{report.ranks} x {report.hardware}, {report.kernels} kernels"),
        ("set-up", f"{report.setup_seconds:.2f} s"),
        ("product", f"{1e3 * product:.2f} ms (median of {repeats})"),
        *((f"  {term}", f"{1e3 * s:.2f} ms") for term, s in report.kernel_seconds.items()),
        ("useful rate", f"{useful:.3g} TFLOP/s, {useful / dgemm:.0%} of DGEMM's {dgemm:.3g}"),
        ("peak memory", f"{size_text(report.peak_bytes)} (predicted: {predicted})"),
        *_cheap_rows(report),
    ]
    for name, (first, later) in (report.observable_seconds or {}).items():
        cost = f"{1e3 * later:.1f} ms, {later / product:.2f} products"
        rows.append((name, f"{cost}; {1e3 * first:.0f} ms with its tables and compiling"))
    for name, found in (report.pyscf or {}).items():
        if not isinstance(found, str):
            found = (
                f"{found['seconds']:.3g} s, {found['seconds'] / product:.3g} times as long; "
                f"largest difference {found['difference']:.1e}"
            )
        rows.append((f"PySCF {name}", found))
    return aligned(rows)
