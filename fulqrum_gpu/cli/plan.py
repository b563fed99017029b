"""Show the grid, memory, traffic and imbalance of a job, without a GPU."""

import argparse
import json
import os
import re
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.cli import inputs
from fulqrum_gpu.cli.report import aligned
from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.devices.cuda_short import GPU_TRAITS
from fulqrum_gpu.log import size_text
from fulqrum_gpu.methods.choice import largest_basis
from fulqrum_gpu.methods.problem import Problem, pose
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.operators.list_plan import ListPlanner
from fulqrum_gpu.operators.plan import Machine, Need, choose_layout
from fulqrum_gpu.parallel.distribution import Distribution
from fulqrum_gpu.parallel.options import check_options
from fulqrum_gpu.parallel.placement import nodes_of
from fulqrum_gpu.parallel.team import Communicator, Team
from fulqrum_gpu.parallel.traffic import Traffic, of_visits
from fulqrum_gpu.tables.workers import Workers

_MOST_RANKS = 4096
_CONTEXT_BYTES = 600_000_000  # the CUDA context and libraries, on the card but outside the plan


def _memory(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([kmgt])(i?)b?", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"expected a size such as 80GB or 40GiB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_problem_arguments(parser, generated=True, lists=True)
    group = parser.add_argument_group("job")
    add = group.add_argument
    add("--ranks", type=inputs.positive, default=1, metavar="N", help="default: 1")
    add("--memory", type=_memory, default="80GB", help="of each GPU (default: 80GB)")
    add("--ranks-per-node", type=inputs.positive, metavar="N", help="default: all on one node")
    inputs.add_state_arguments(group)
    inputs.add_precision_argument(group)
    add("--json", action="store_true", help="print one JSON object")
    inputs.add_layout_arguments(parser, devices=False)


@dataclass(frozen=True)
class _Plan:
    """What --json prints. Amplitudes are the stored numbers of the longest vector."""

    dimension: int
    sectors: int
    amplitudes_held: int
    fullest_amplitudes: int
    ranks: int
    grid: tuple[int, int]
    exchange: str
    reason: str
    usable_bytes: int
    peak_bytes: int
    bytes: dict[str, int]
    host_bytes: int
    vectors: float
    basis: int
    precision: str
    basis_bytes: int  # of the solver's vectors with that basis, on the fullest rank
    packed: bool
    received_bytes: int
    received_blocks: float
    nodes: int
    inside_nodes_bytes: int  # of all ranks together in one FP64 product, as is the next
    between_nodes_bytes: int
    imbalance: float
    engine: str | None  # of a list of determinants
    engine_reason: str | None


class _Laid(NamedTuple):
    """A problem on the ranks. Arrays have an entry for each."""

    problem: Problem
    need: Need
    sizes: np.ndarray
    work: np.ndarray
    received: Traffic
    grid: tuple[int, int]
    exchange: str
    reason: str
    engine: str | None = None
    engine_reason: str | None = None


def _of_product(problem: Problem, machine: Machine) -> _Laid:
    problem, (cost, reason) = problem.planned(lambda demand: choose_layout(demand, machine))
    demand, layout = problem.demand(), cost.layout
    reason = reason if machine.options.config.exchange == "auto" else "asked for"
    sizes = Distribution(demand.pattern, layout.grid).sizes
    counted = Need.of(cost, demand, machine), sizes, cost.work(), cost.received()
    return _Laid(problem, *counted, layout.grid.shape, layout.exchange, reason)


def _of_list(problem: Problem, machine: Machine, workers: Workers) -> _Laid:
    demand = problem.list_demand()
    plan, grid = ListPlanner(demand, workers).choose(machine), (1, machine.ranks)
    sizes = np.bincount(plan.owners, demand.subspace.lengths(demand.longest), machine.ranks)
    laid = problem, plan.need, sizes, plan.work
    if cost := plan.cost:
        exchange = cost.layout.exchange, plan.layout_reason
        return _Laid(*laid, cost.received(), grid, *exchange, "masked", plan.reason)
    received = of_visits(sizes, machine.nodes)
    return _Laid(
        *laid, received, grid, "visits", "that of the listed engine", "listed", plan.reason
    )


def run(args: argparse.Namespace, comm: Communicator, team: Team) -> int:
    if args.ranks > _MOST_RANKS:
        raise ValueError(f"plan goes up to {_MOST_RANKS} ranks, not {args.ranks}")
    options = check_options(
        args.ranks, {"process_grid": args.grid, "config": inputs.config_from(args)}
    )
    given = inputs.read_space(args, team)
    settings = Settings(args.nroots, spin_sq=args.spin_sq, irrep=inputs.irrep_from(args, *given))
    settings = replace(settings, precision=args.precision).under(options.config)
    usable = args.memory - min(_CONTEXT_BYTES, args.memory // 10)
    nodes = nodes_of(args.ranks, args.ranks_per_node or args.ranks)
    cores = len(os.sched_getaffinity(0))
    threads = options.config.build_threads or max(1, cores // len(nodes[0]))
    machine = Machine(nodes, int(usable * options.config.memory_fraction), "nccl", options, threads)
    with closing(Workers(cores)) as workers:
        problem = pose(*given, settings, options.config.symmetry_threshold, workers)
        problem = problem.on_device(GPU_TRAITS, args.ranks)
        laid = (
            _of_list(problem, machine, workers) if problem.listed else _of_product(problem, machine)
        )
    problem, need, sizes, work = laid.problem, laid.need, laid.sizes, laid.work
    memory = need.device
    totals = np.sum(list(memory.values()), axis=0)
    spare = ((machine.free_bytes - totals) / (DOUBLE.itemsize * sizes.clip(1))).min()
    precision, nroots = problem.precision, args.nroots
    room = problem.least_vectors - problem.spare_vectors + spare
    fitting = [n for n in range(largest_basis(nroots) + 1) if precision.vectors(nroots, n) <= room]
    plan = _Plan(
        dimension=problem.subspace.dimension,
        sectors=len(problem.sectors),
        amplitudes_held=problem.sectors[problem.largest],
        fullest_amplitudes=int(sizes.max()),
        ranks=args.ranks,
        grid=laid.grid,
        exchange=laid.exchange,
        reason=laid.reason,
        usable_bytes=machine.free_bytes,
        peak_bytes=int(totals.max()),
        bytes={name: int(values[totals.argmax()]) for name, values in memory.items()},
        host_bytes=need.on_host,
        vectors=problem.least_vectors,
        basis=max(fitting),
        precision=precision.name,
        basis_bytes=int(DOUBLE.itemsize * precision.vectors(nroots, max(fitting)) * sizes.max()),
        packed=problem.largest.sign is not None,
        received_bytes=int(DOUBLE.itemsize * laid.received.total.max()),
        received_blocks=float(laid.received.total.max() / sizes.mean()),
        nodes=len(nodes),
        inside_nodes_bytes=int(DOUBLE.itemsize * laid.received.inside.sum()),
        between_nodes_bytes=int(DOUBLE.itemsize * laid.received.between.sum()),
        imbalance=float(work.max() / work.mean()),
        engine=laid.engine,
        engine_reason=laid.engine_reason,
    )
    print(json.dumps(asdict(plan)) if args.json else _as_text(plan))
    return 0


def _as_text(plan: _Plan) -> str:
    peak, usable = size_text(plan.peak_bytes), size_text(plan.usable_bytes)
    stored = f"{plan.amplitudes_held:,} amplitudes in the largest of {plan.sectors} sector(s)"
    if plan.packed:
        stored += ", packed by alpha-beta symmetry"
    if plan.ranks > 1:
        stored += f"; {plan.fullest_amplitudes:,} on the fullest rank"
    basis = f"whose vectors take {size_text(plan.basis_bytes)}"
    traffic = f"{size_text(plan.received_bytes)}, or {plan.received_blocks:.1f} mean shares"
    cheaply = "; a cheap product moves a quarter of each" if plan.precision == "mixed" else ""
    return aligned(
        [
            ("determinants", f"{plan.dimension:,}"),
            ("stored", stored),
            *([("engine", f"{plan.engine} ({plan.engine_reason})")] if plan.engine else []),
            ("grid", "{}x{}".format(*plan.grid)),
            ("exchange", f"{plan.exchange} ({plan.reason})"),
            (
                "memory",
                f"{peak} of {usable} usable on the fullest rank, with {plan.vectors:.3g} vectors",
            ),
            *((f"  {name}", size_text(size)) for name, size in plan.bytes.items()),
            ("host", f"up to {size_text(plan.host_bytes)} for each rank, while tables are built"),
            ("solver", f"room for a basis of {plan.basis} in {plan.precision} precision, {basis}"),
            ("traffic", f"about {traffic}, received by the busiest rank in an FP64 product"),
            ("  inside nodes", f"{size_text(plan.inside_nodes_bytes)} for all ranks{cheaply}"),
            ("  between nodes", f"{size_text(plan.between_nodes_bytes)}, on {plan.nodes} node(s)"),
            ("imbalance", f"{plan.imbalance:.3f} (the busiest rank's counted work over the mean)"),
        ]
    )
