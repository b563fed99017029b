"""Show the grid, memory, traffic and imbalance of a job, without a GPU."""

import argparse
import json
import os
import re
from typing import Any

import numpy as np

from fulqrum_gpu.cli import inputs
from fulqrum_gpu.cli.report import aligned
from fulqrum_gpu.log import size_text
from fulqrum_gpu.operator import plan
from fulqrum_gpu.operator.layout import spin_loads
from fulqrum_gpu.operator.options import check_options
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.solvers.branch import choose_split
from fulqrum_gpu.solvers.choice import largest_basis, least_vectors
from fulqrum_gpu.tables.symmetry import find_irreps
from fulqrum_gpu.tables.workers import Workers

_MOST_RANKS = 4096
_CONTEXT_BYTES = 600_000_000  # the CUDA context and libraries, on the card but outside the plan


def _memory(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([kmgt])(i?)b?", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"expected a size such as 80GB or 40GiB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_problem_arguments(parser, generated=True)
    add = parser.add_argument_group("job").add_argument
    add("--ranks", type=inputs.positive, default=1, metavar="N", help="default: 1")
    add("--memory", type=_memory, default="80GB", help="of each GPU (default: 80GB)")
    add("--ranks-per-node", type=inputs.positive, metavar="N", help="default: all on one node")
    add("--nroots", type=inputs.positive, default=1, metavar="N", help="default: 1")
    add("--json", action="store_true", help="print one JSON object")
    inputs.add_layout_arguments(parser, devices=False)


def run(args: argparse.Namespace, comm: Any, team: Team) -> int:
    if args.ranks > _MOST_RANKS:
        raise ValueError(f"plan goes up to {_MOST_RANKS} ranks, not {args.ranks}")
    options = check_options(args.ranks, process_grid=args.grid, config=inputs.config_from(args))
    hamiltonian, alpha, beta = inputs.read_problem(args, team)
    packed = choose_split(hamiltonian, (alpha, beta), args.ranks, args.nroots, None).packed
    usable = args.memory - min(_CONTEXT_BYTES, args.memory // 10)
    request = plan.request_for(
        options,
        hamiltonian,
        nodes=plan.nodes_of(args.ranks, args.ranks_per_node or args.ranks),
        free_bytes=int(usable * options.config.memory_fraction),
        vectors=least_vectors(args.nroots, packed=packed),
        grid_vectors=least_vectors(args.nroots),
        link="nccl",
    )
    irreps = find_irreps(hamiltonian, options.config.symmetry_threshold)
    loads = spin_loads((alpha, beta), irreps, Workers(len(os.sched_getaffinity(0))))
    layout, reason = plan.choose_layout(*loads, request)
    memory = layout.memory(request.vectors, request.integral_bytes)
    totals = np.sum(list(memory.values()), axis=0)
    sizes, work, received = layout.grid.block_sizes(), layout.work(), layout.received()
    room = request.free_bytes - totals + memory["vectors"]
    basis = int((room // ((8 if packed else 16) * sizes.clip(1))).min())
    facts: dict[str, Any] = {
        "dimension": int(sizes.sum()),
        "ranks": args.ranks,
        "grid": list(layout.grid.shape),
        "exchange": layout.exchange,
        "reason": reason,
        "usable_bytes": request.free_bytes,
        "peak_bytes": int(totals.max()),
        "bytes": {name: int(values[totals.argmax()]) for name, values in memory.items()},
        "basis": min(largest_basis(args.nroots), basis),
        "packed": packed,
        "received_bytes": 8 * int(received.max()),
        "received_blocks": float(received.max() / sizes.mean()),
        "imbalance": float(work.max() / work.mean()),
    }
    print(json.dumps(facts) if args.json else _as_text(facts, request.vectors))
    return 0


def _as_text(facts: dict[str, Any], vectors: float) -> str:
    peak, usable = size_text(facts["peak_bytes"]), size_text(facts["usable_bytes"])
    traffic = f"{size_text(facts['received_bytes'])}, or {facts['received_blocks']:.1f} mean blocks"
    packing = ", as triangles of half a vector (one rank only)" * facts["packed"]
    return aligned(
        [
            ("determinants", f"{facts['dimension']:,}"),
            ("grid", "{}x{}".format(*facts["grid"])),
            ("exchange", f"{facts['exchange']} ({facts['reason']})"),
            ("memory", f"{peak} of {usable} usable on the fullest rank, with {vectors:g} vectors"),
            *((f"  {name}", size_text(size)) for name, size in facts["bytes"].items()),
            ("solver", f"room for a basis of {facts['basis']}{packing}"),
            ("traffic", f"{traffic}, received by the busiest rank in a product"),
            (
                "imbalance",
                f"{facts['imbalance']:.3f} (the busiest rank's counted work over the mean)",
            ),
        ]
    )
