"""The lowest eigenstates in one call."""

import os
import signal
import time
import warnings
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.eigen.primme.device import DeviceSpace
from fulqrum_gpu.formats.fulqrum import as_problem
from fulqrum_gpu.formats.states import as_folder
from fulqrum_gpu.log import log
from fulqrum_gpu.model.checks import require_choice, require_count, require_number
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.options import require_same
from fulqrum_gpu.operator.spin import begin_spin_tables
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.world import world
from fulqrum_gpu.solvers.branch import Split, choose_split, make_branches
from fulqrum_gpu.solvers.choice import SOLVERS, choose_solver, least_vectors
from fulqrum_gpu.solvers.guess import Guess, open_checkpoint, open_guess
from fulqrum_gpu.solvers.iterate import Iteration
from fulqrum_gpu.solvers.progress import Progress, catching_signals
from fulqrum_gpu.solvers.result import Result
from fulqrum_gpu.solvers.start import starting_vectors
from fulqrum_gpu.solvers.target import Penalty, Tally

_SPIN_TOLERANCE = 0.01
_PRELOAD_DIMENSION = 1 << 22  # smaller problems have their tables too soon to hide anything


@dataclass(frozen=True)
class Settings:
    """The solver's own arguments; see `solve`."""

    nroots: int = 1
    tol: float = 1e-5
    spin_sq: float | None = None
    spin_shift: float = 0.1
    max_matvecs: int | None = None
    solver: str = "auto"
    checkpoint_interval: float | None = None
    gpu_basis: bool | None = None

    def check(self, dimension: int) -> None:
        require_count("nroots", self.nroots, 1)
        if self.nroots > dimension:
            raise ValueError(f"nroots={self.nroots} exceeds the dimension, {dimension}")
        require_number("tol (the residual norm)", self.tol, 0, 1e3, open_low=True)
        require_choice("solver", self.solver, SOLVERS)
        if self.max_matvecs is not None:
            require_count("max_matvecs", self.max_matvecs, 1)
        if self.checkpoint_interval is not None:
            require_number(
                "checkpoint_interval", self.checkpoint_interval, 0, np.inf, open_low=False
            )


def solve(
    hamiltonian: Any,
    alpha_strs: Any = None,
    beta_strs: Any = None,
    *,
    nroots: int = 1,
    tol: float = 1e-5,
    spin_sq: float | None = None,
    spin_shift: float = 0.1,
    max_matvecs: int | None = None,
    solver: str = "auto",
    guess: Result | str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_interval: float | None = None,
    **operator_options: Any,
) -> Result:
    """Find the `nroots` lowest states on the product of the strings. Collective.

    Args:
        hamiltonian: a MolecularHamiltonian, or a fulqrum SubspaceHamiltonian.
        alpha_strs, beta_strs: no strings means full CI, or the subspace of a fulqrum operator. No
            beta strings means the alpha ones.
        tol: the residual norm that every root must reach. A result that has not is returned with
            `converged` False and a RuntimeWarning.
        spin_sq: S(S+1) to aim for, with the penalty spin_shift (S^2 - spin_sq) for the lowest spin
            that the electron counts allow, else spin_shift (S^2 - spin_sq)^2. Residuals are those
            of the penalised operator, and energies are <H>.
        max_matvecs: a cap on the products; the check of each root by one is always made.
        solver: auto, primme or davidson.
        guess: an earlier result or the path of a saved one, on any strings and integrals.
        checkpoint: a folder to resume from if it exists, and to write at intervals, on SIGUSR1, on
            SIGTERM (which then raises SystemExit) and at the end.
        checkpoint_interval: seconds; by default a minute, or longer where checkpoints are costly.
        operator_options: keywords of TileGPUResidentHamiltonian.
    """
    settings = Settings(nroots, tol, spin_sq, spin_shift, max_matvecs, solver, checkpoint_interval)
    strings = alpha_strs, beta_strs
    result, terminated = run(hamiltonian, strings, settings, guess, checkpoint, operator_options)
    if terminated:
        result.close()
        raise SystemExit(128 + signal.SIGTERM)
    return result


def run(
    hamiltonian: Any,
    strings: tuple[Any, Any],
    settings: Settings,
    guess: Any,
    checkpoint: Any,
    options: dict[str, Any],
) -> tuple[Result, bool]:
    """The result, and whether SIGTERM arrived meanwhile."""
    options = options | {"comm": world() if options.get("comm") is None else options["comm"]}
    with catching_signals(checkpoint is not None) as signals:
        with closing(Team(options["comm"])) as team, team.together():
            hamiltonian, strings = as_problem(hamiltonian, *strings)
            alpha, beta = strings
            settings.check(len(alpha) * len(beta))
            given = {"guesses": guess is not None, "checkpoints": checkpoint is not None}
            require_same(team, {f"values of {k}": v for k, v in asdict(settings).items()} | given)
            if settings.checkpoint_interval is not None and checkpoint is None:
                raise ValueError("checkpoint_interval was given without a checkpoint")
            penalty = None
            if settings.spin_sq is not None:
                nelec = alpha.nelec, beta.nelec
                penalty = Penalty.checked(settings.spin_sq, settings.spin_shift, hamiltonian, nelec)
            problem = {
                "integrals": hamiltonian.digest(),
                "spin_penalty": penalty and {"spin_sq": penalty.value, "spin_shift": penalty.shift},
            }
            start = None
            if checkpoint is not None:
                checkpoint = as_folder(checkpoint)
                start = open_checkpoint(team, checkpoint, strings, problem, settings.nroots)
                if start is not None and team.rank == 0:
                    log.info("resuming from %s", checkpoint)
            if start is None and guess is not None:
                start = open_guess(team, guess, strings)
        splits = [
            choose_split(hamiltonian, strings, ranks, settings.nroots, penalty)
            for ranks in (1, team.size)
        ]
        alone, vectors = (
            least_vectors(
                settings.nroots, squared_penalty=bool(penalty and penalty.squared), packed=p
            )
            for p in (splits[0].packed, False)
        )
        ahead = partial(_work_ahead, settings)
        engine = Engine(
            hamiltonian, *strings, vectors=vectors, vectors_alone=alone, meanwhile=ahead, **options
        )
        with engine.closing_on_error(), engine.active(), engine.limiting_blas():
            progress = Progress(
                engine.team, Tally(), settings.tol, signals if checkpoint else None,
                settings.checkpoint_interval,
            )  # fmt: skip
            task = splits[1], penalty, settings
            result, why = _solve(engine, *task, start, progress, checkpoint, problem)
            engine.device.release()
            terminated = progress.terminated()
            warn_of_misses(result, why, settings)
    return result, terminated


def _work_ahead(settings: Settings, engine: Engine) -> None:
    """What need not wait for the tables of H."""
    if engine.terms.hamiltonian.restricted:
        begin_spin_tables(engine)
    if engine.device.name == "gpu" and engine.dimension >= _PRELOAD_DIMENSION:
        engine.device.preload(engine.terms.mixed.couplings, len(engine.strings[0]))
        wanted = settings.solver != "davidson" and settings.gpu_basis is not False
        if wanted and primme_status(gpu=True) is None:
            DeviceSpace().preload()


def _solve(
    engine: Engine,
    split: Split,
    penalty: Penalty | None,
    settings: Settings,
    start: Guess | None,
    progress: Progress,
    checkpoint: Any,
    problem: dict[str, Any],
) -> tuple[Result, str | None]:
    nroots, tol, began = settings.nroots, settings.tol, time.perf_counter()
    branches = make_branches(engine, split, penalty, progress.tally, nroots)
    space = branches[0].target.space
    choice = choose_solver(space, settings.solver, settings.gpu_basis, nroots)
    held = choice.vectors + bool(penalty and penalty.squared)
    engine.vectors = max(held * space.size / engine.n_local, 1.5 * nroots) if space.packed else held
    if engine.team.rank == 0:
        basis = f", basis {choice.basis}" if choice.basis else ""
        log.info("solver: %s%s (%s)", choice.solver, basis, choice.reason)
        if split.signs != (0,):
            log.info("alpha-beta symmetry: %s (%s)", split.name, split.reason)
    # States of this very problem have been through the guard already.
    guard = start is None or bool(start.differences(engine.strings, problem))
    with engine.device.phase("start"):
        guesses = start.blocks(engine, nroots) if start else ()
        starting_vectors(branches, guesses, nroots, tol, guard=guard)
    iteration = Iteration(
        branches, choice, progress, tol, settings.max_matvecs, checkpoint, problem
    )
    settled = start is not None and not guard and start.nroots >= nroots and start.facts["searched"]
    facts, why = iteration.run(searching=not settled)
    result = Result(engine, iteration.states(), facts)
    result.run_record["reasons"] |= {"solver": choice.reason, "alpha_beta_symmetry": split.reason}
    result.run_record |= {
        "solver": choice.solver,
        "basis": choice.basis,
        "alpha_beta_symmetry": split.name,
        "predicted_bytes": engine.memory(),
        "seconds": {
            "setup": engine.timing["total"],
            "solver": time.perf_counter() - began,
            "products": progress.tally.seconds,
        },
        "iterations": progress.history,
    }
    return result, why


def warn_of_misses(result: Result, why: str | None, settings: Settings) -> None:
    if why is not None:
        warnings.warn(
            f"not converged: {why}. The residual norm is {result.residual_norms.max():.2e} and the "
            f"tolerance {settings.tol:g}; the result is the best so far",
            RuntimeWarning,
            stacklevel=4,
        )
    if settings.spin_sq is None:
        return
    missed = np.flatnonzero(abs(result.spin_square - settings.spin_sq) > _SPIN_TOLERANCE)
    if missed.size:
        found = ", ".join(f"{result.spin_square[root]:.4g} for root {root}" for root in missed)
        warnings.warn(
            f"the spin target S^2 = {settings.spin_sq:g} was missed: S^2 is {found}. The strings "
            "may not span that spin, or spin_shift may be too small to lift the other spins",
            RuntimeWarning,
            stacklevel=4,
        )
