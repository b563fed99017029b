"""Run the loop of qiskit-addon-sqd on measured shots, with this solver."""

from __future__ import annotations

import argparse
import math
import secrets
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, cast

from fulqrum_gpu.cli import inputs, sqd_outputs
from fulqrum_gpu.cli.report import say
from fulqrum_gpu.cli.solve import NOT_CONVERGED
from fulqrum_gpu.formats.counts import read_counts
from fulqrum_gpu.formats.fcidump import read_fcidump
from fulqrum_gpu.formats.states import as_folder
from fulqrum_gpu.interop.sqd_import import import_without_mpi
from fulqrum_gpu.methods.saving import writing
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.checks import require_count, require_number
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Communicator, Team

if TYPE_CHECKING:  # they import the addon, and with it JAX
    from fulqrum_gpu.interop.sqd_loop import Sampling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("--fcidump", metavar="FILE", required=True, help="integrals: FCIDUMP or .npz")
    add("--counts", metavar="FILE", required=True, help="the shots; wrong ones are repaired")
    text = "override the file's electrons"
    add("--nelec", type=inputs.numbers("NA,NB"), metavar="NA,NB", help=text)
    add("--symmetry", type=int, choices=(8, 4), help="permutational symmetry of the integrals")
    _add_loop_arguments(parser.add_argument_group("loop"))
    group = parser.add_argument_group("solver")
    add = group.add_argument
    add("--root", type=int, default=0, metavar="N", help="the state to follow (default: 0)")
    inputs.add_irrep_argument(group)
    add("--spin-sq", type=float, metavar="S2", help="aim for this S(S+1)")
    add("--spin-shift", type=float, default=0.1, metavar="X", help="of its penalty (default: 0.1)")
    add("-r", "--residual-norm", type=float, default=1e-8, metavar="R", help="default: 1e-8")
    inputs.add_precision_argument(group)
    inputs.add_layout_arguments(parser)
    add = parser.add_argument_group("output").add_argument
    add("--save", metavar="PATH", help="write the states and their strings to a folder")
    add("--carryover-out", metavar="PREFIX", help="write PREFIX-alpha.txt and PREFIX-beta.txt")
    add("--json", action="store_true", help="print one JSON object")
    add("--log", choices=("quiet", "summary", "detailed", "trace"), default="summary")


def _add_loop_arguments(group: argparse._ArgumentGroup) -> None:
    for flag, default, text in (
        ("--samples-per-batch", 300, "the shots drawn for each subspace"),
        ("--num-batches", 1, "the subspaces of an iteration"),
        ("--max-iterations", 100, "the cap"),
    ):
        text += " (default: %(default)s)"
        group.add_argument(flag, type=inputs.positive, default=default, metavar="N", help=text)
    for flag, least, text in (
        ("--energy-tol", 1e-8, "stop when the energy changes by less"),
        ("--occupancies-tol", 1e-5, "and so does every occupancy"),
        ("--carryover-threshold", 1e-4, "the least amplitude whose strings are kept"),
    ):
        text += " (default: %(default)g)"
        group.add_argument(flag, type=float, default=least, metavar="X", help=text)
    add = group.add_argument
    add("--symmetrize-spin", "--merge-spins", action="store_true", help="one list for both spins")
    add("--max-dim", "--max-strings", type=_limits, metavar="N|NA,NB", help="the strings of a spin")
    add("--seed", type=int, metavar="N", help="default: a new one, which is printed")


def _limits(text: str) -> tuple[int, int]:
    alpha, comma, beta = (part.strip() for part in text.partition(","))
    return inputs.positive(alpha), inputs.positive(beta if comma else alpha)


def run(args: argparse.Namespace, comm: Communicator, team: Team) -> int:
    began = time.perf_counter()
    _check(args)
    sqd_outputs.check(args, team)
    import_without_mpi()
    from fulqrum_gpu.interop.shots import shots_from
    from fulqrum_gpu.interop.sqd_loop import Loop

    with ExitStack() as stack:
        hamiltonian = inputs.on_rank_0(_read_integrals, args, team)
        settings, sampling = _settings(args, hamiltonian), _sampling(args, team)
        if args.save is not None:  # now, so that no other job can take it during the loop
            stack.enter_context(writing(team, as_folder(args.save)))
        shots, norb, nelec = None, hamiltonian.norb, cast(tuple[int, int], hamiltonian.nelec)
        with team.together():
            if team.rank == 0:
                shots = shots_from(read_counts(args.counts, norb=norb), norb, nelec)
        runtime = stack.enter_context(closing(Runtime(inputs.operator_options(args, comm))))
        stack.enter_context(runtime.active())
        report = sqd_outputs.reporter(args, sampling.seed)
        loop = Loop(runtime, hamiltonian, settings, sampling, report)
        loop.run(shots)
        if team.rank == 0 and args.json:
            say(sqd_outputs.as_json(loop, sampling.seed, time.perf_counter() - began))
        elif team.rank == 0:
            say(sqd_outputs.as_text(loop))
        sqd_outputs.write(args, runtime.team, loop)
        return 0 if runtime.team.decided(lambda: loop.converged) else NOT_CONVERGED


def _check(args: argparse.Namespace) -> None:
    require_count("--root", args.root, 0)
    require_count("--seed", args.seed or 0, 0)
    require_number("--energy-tol", args.energy_tol, 0, math.inf, open_low=False)
    require_number("--occupancies-tol", args.occupancies_tol, 0, math.inf, open_low=False)
    require_number("--carryover-threshold", args.carryover_threshold, 0, 1, open_low=False)
    if args.symmetrize_spin and args.max_dim and len(set(args.max_dim)) > 1:
        raise ValueError("--symmetrize-spin needs one --max-dim for both spins")


def _read_integrals(args: argparse.Namespace) -> MolecularHamiltonian:
    hamiltonian = read_fcidump(args.fcidump, nelec=args.nelec, symmetry=args.symmetry)
    if not hamiltonian.restricted:
        raise ValueError(
            f"{args.fcidump} has unrestricted integrals, which qiskit-addon-sqd does not take; "
            "`solve --counts` does"
        )
    nelec = inputs.electrons_from(args, hamiltonian)
    if args.symmetrize_spin and nelec[0] != nelec[1]:
        raise ValueError(f"--symmetrize-spin needs equal electron counts, not {nelec}")
    return hamiltonian


def _settings(args: argparse.Namespace, hamiltonian: MolecularHamiltonian) -> Settings:
    return Settings(
        nroots=args.root + 1,
        tol=args.residual_norm,
        spin_sq=args.spin_sq,
        spin_shift=args.spin_shift,
        irrep=inputs.irrep_from(args, hamiltonian, None),
        precision=args.precision,
    )


def _sampling(args: argparse.Namespace, team: Team) -> Sampling:
    from fulqrum_gpu.interop.sqd_loop import Sampling

    given = {name: getattr(args, name) for name in Sampling.__annotations__}
    if args.seed is None:
        given["seed"] = team.decided(lambda: secrets.randbits(32))
    return Sampling(**given)
