"""Find the lowest states, and their density matrices."""

import argparse
import json
import signal
import time
from contextlib import ExitStack
from typing import cast

import numpy as np

from fulqrum_gpu.api.orbitals import optimize_on_new_runtime
from fulqrum_gpu.api.pt2 import pt2
from fulqrum_gpu.api.result import Result
from fulqrum_gpu.api.selected_ci import log_step, select_on_new_runtime
from fulqrum_gpu.api.solve import solve_on_new_runtime
from fulqrum_gpu.cli import beyond, carryover, inputs, orbitals, outputs
from fulqrum_gpu.cli.report import say
from fulqrum_gpu.formats.states import as_folder, json_numbers
from fulqrum_gpu.methods.orbitals import OrbitalAim
from fulqrum_gpu.methods.progress import catching_signals
from fulqrum_gpu.methods.saving import writing
from fulqrum_gpu.methods.selection import Aim
from fulqrum_gpu.methods.settings import SOLVERS, Irrep, Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.team import Communicator, Team

NOT_CONVERGED = 3
_RECORDED = (
    *("solver", "device", "ranks", "nodes", "backend", "exchange", "amplitudes_held"),
    *("precision", "exact_products", "cheap_products"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_problem_arguments(parser, lists=True)
    group = parser.add_argument_group("solver")
    add = group.add_argument
    add("-r", "--residual-norm", type=float, default=1e-5, metavar="R", help="default: 1e-5")
    inputs.add_state_arguments(group)
    add("--spin-shift", type=float, default=0.1, metavar="X", help="of its penalty (default: 0.1)")
    add("--solver", choices=SOLVERS, default="auto", help="default: the fastest that fits")
    inputs.add_precision_argument(group)
    add("--gpu-eigsh", type=int, choices=(0, 1), help="keep the basis on the host (0) or GPU (1)")
    add("--max-matvecs", type=inputs.positive, metavar="N", help="stop after N products")
    add("--guess", metavar="PATH", help="start from saved states, on any determinants")
    add("--checkpoint", metavar="PATH", help="resume from this folder, and keep it up to date")
    add("--checkpoint-interval", type=float, metavar="SECONDS", help="default: a minute or more")
    beyond.add_arguments(parser)
    orbitals.add_arguments(parser)
    inputs.add_layout_arguments(parser)
    add = parser.add_argument_group("output").add_argument
    add("--rdm", type=int, choices=(0, 1, 2), default=0, help="order of each root's RDMs")
    add("--out", metavar="FILE.npz", help="write the energies and RDMs")
    add("--save", metavar="PATH", help="write the states and their strings to a folder")
    text = "write the important strings to PREFIX-alpha.txt and PREFIX-beta.txt"
    add("--carryover-out", metavar="PREFIX", help=text)
    text = f"the least amplitude whose strings those are (default: {carryover.THRESHOLD:g})"
    add("--carryover-threshold", type=float, metavar="X", help=text)
    add("--fcidump-out", metavar="FILE", help="write the final integrals")
    add("--plot", metavar="FILE.png", help="draw the convergence, or the extrapolation")
    add("--json", action="store_true", help="print one JSON object")
    add("--log", choices=("quiet", "summary", "detailed", "trace"), default="summary")


def run(args: argparse.Namespace, comm: Communicator, team: Team) -> int:
    # With a checkpoint, neither signal may cost the results while they are read or written.
    # That of a selected CI is always up to date, so SIGTERM need not wait.
    signals = catching_signals(args.checkpoint is not None, ending=not args.select)
    with signals as caught, ExitStack() as claims:
        outputs.check(args, team)
        if args.save is not None:  # now, so that no other job can take it during the solve
            claims.enter_context(writing(team, as_folder(args.save)))
        return _run(args, comm, team, caught)


def _run(args: argparse.Namespace, comm: Communicator, team: Team, signals: set[int]) -> int:
    began = time.perf_counter()
    hamiltonian, result, found = _solve(args, comm, team)
    first, speaks = inputs.first_label(args, hamiltonian), team.rank == 0
    with result, team.together():
        # The energies come first, and neither they nor the files depend on what else fails.
        if speaks and not args.json:
            say("\n" * (args.select or args.optimize_orbitals) + _as_text(result, first))
        failure = None
        if args.pt2 is not None and not team.sum(signal.SIGTERM in signals):
            failure = _correct(args, hamiltonian, result, found)
        if speaks and args.json:
            say(_as_json(result, found, first or 0, time.perf_counter() - began))
        elif speaks and (text := found.as_text()):
            say(text)
        outputs.write(args, team, hamiltonian, result, found)
        if failure is not None:
            raise failure
    converged = result.converged if found.converged is None else found.converged
    return 0 if converged else NOT_CONVERGED


def _solve(
    args: argparse.Namespace, comm: Communicator, team: Team
) -> tuple[MolecularHamiltonian, Result, beyond.Beyond]:
    aim, orbital_aim = beyond.aim_from(args), orbitals.aim_from(args)
    if args.select:
        return _select(args, comm, team, aim, orbital_aim)
    keywords, paths = inputs.operator_options(args, comm), (args.guess, args.checkpoint)
    hamiltonian, space = inputs.read_space(args, team)
    settings = _settings(args, inputs.irrep_from(args, hamiltonian, space))
    given = (*space, None) if isinstance(space, tuple) else (None, None, space)
    if orbital_aim is None:
        solution = solve_on_new_runtime(hamiltonian, given, settings, *paths, keywords)
        return hamiltonian, Result(solution), beyond.Beyond()
    run = optimize_on_new_runtime(
        hamiltonian, given, orbital_aim, settings, *paths, keywords, orbitals.reporter(args)
    )
    rotated = orbitals.Rotated(run.rotation, run.energies, run.gradient_norms, run.converged)
    return run.hamiltonian, run.result, beyond.Beyond(orbitals=rotated)


def _select(
    args: argparse.Namespace,
    comm: Communicator,
    team: Team,
    aim: Aim,
    orbital_aim: OrbitalAim | None,
) -> tuple[MolecularHamiltonian, Result, beyond.Beyond]:
    if inputs.names_list(args):
        raise ValueError(
            "--select grows a product of strings, and cannot start from a list of determinants "
            "(--dets, --as-determinants); give strings, or --counts alone"
        )
    keywords, paths = inputs.operator_options(args, comm), (args.guess, args.checkpoint)
    hamiltonian, alpha, beta = problem = inputs.read_start(args, team)
    settings, rotated = _settings(args, inputs.irrep_from(args, hamiltonian, None)), None
    if orbital_aim is not None:
        aims = aim, orbital_aim
        hamiltonian, settings, rotated = orbitals.for_selection(
            args, problem, settings, aims, keywords
        )
    report = log_step if args.json else beyond.print_step
    run = select_on_new_runtime((hamiltonian, alpha, beta), aim, settings, *paths, keywords, report)
    return hamiltonian, run.result, beyond.Beyond(run, orbitals=rotated)


def _settings(args: argparse.Namespace, irrep: Irrep | None) -> Settings:
    return Settings(
        nroots=args.nroots,
        tol=args.residual_norm,
        spin_sq=args.spin_sq,
        spin_shift=args.spin_shift,
        irrep=irrep,
        max_matvecs=args.max_matvecs,
        solver=args.solver,
        precision=args.precision,
        checkpoint_interval=args.checkpoint_interval,
        gpu_basis=None if args.gpu_eigsh is None else bool(args.gpu_eigsh),
    )


def _correct(
    args: argparse.Namespace,
    hamiltonian: MolecularHamiltonian,
    result: Result,
    found: beyond.Beyond,
) -> Exception | None:
    """Add each root's PT2 to `found`, or give what prevents it."""
    roots, options = range(len(result.energies)), {"error": args.pt2, "seed": args.seed or 0}
    try:
        found.pt2 = [pt2(hamiltonian, result, root=root, **options) for root in roots]
    except (ValueError, MemoryError) as error:
        return error.with_traceback(None)  # or its arrays would stay while the files are written
    return None


def _as_json(result: Result, found: beyond.Beyond, first_label: int, seconds: float) -> str:
    record = result.run_record
    return json.dumps(
        {
            "energies": json_numbers(result.energies),
            "converged": result.converged,
            "residual_norms": json_numbers(result.residual_norms),
            "spin_square": json_numbers(result.spin_square),
            "irreps": (result.irreps + first_label).tolist(),
            "orbsym": (result.orbsym + first_label).tolist(),
            "dimension": record["dimension"],
            "matvecs": result.matvecs,
            "seconds": seconds,
            **{name: record[name] for name in _RECORDED},
            **({"engine": record["engine"]} if "engine" in record else {}),
            **found.as_json(),
        }
    )


def _as_text(result: Result, first_label: int | None) -> str:
    """Irreps are shown where the file has a numbering for them."""
    lines = [f"{'root':>4} {'energy':>18} {'residual':>10} {'S^2':>9}"]
    rows = zip(result.energies, result.residual_norms, result.spin_square, strict=True)
    for root, (energy, residual, spin) in enumerate(rows):
        spin_text = f"{spin:.5f}" if np.isfinite(spin) else "-"
        lines.append(f"{root:>4} {energy:>18.10f} {residual:>10.2e} {spin_text:>9}")
    if first_label is not None:
        cells = ["irrep", *map(str, result.irreps + first_label)]
        lines = [f"{line} {cell:>6}" for line, cell in zip(lines, cells, strict=True)]
    seconds = cast(dict[str, float], result.run_record["seconds"])
    lines.append(
        f"{'converged' if result.converged else 'NOT CONVERGED'} after {result.matvecs} products; "
        f"{seconds['solver']:.2f} s in the solver, {seconds['products']:.2f} s of it in products"
    )
    return "\n".join(lines)
