"""The lowest eigenstates in one call."""

import os
import signal
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack, cast

import numpy as np

from fulqrum_gpu import interrupts
from fulqrum_gpu.api.result import EndsInResult, Result
from fulqrum_gpu.formats.fulqrum import as_solvable
from fulqrum_gpu.formats.states import as_folder
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.lowest import Solution, lowest_states
from fulqrum_gpu.methods.progress import catching_signals
from fulqrum_gpu.methods.saving import holds_states, reading, writing
from fulqrum_gpu.methods.settings import Irrep, Settings, SolverKeywords
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.list_storage import ListState

_SPIN_TOLERANCE = 0.01
FolderPath = str | os.PathLike[str]


class SolveKeywords(SolverKeywords, Keywords, total=False):
    """The keywords of `solve`."""

    guess: Result | FolderPath | None
    checkpoint: FolderPath | None


def solve(
    hamiltonian: object,
    alpha_strs: object = None,
    beta_strs: object = None,
    *,
    determinants: object = None,
    nroots: int = 1,
    tol: float = 1e-5,
    spin_sq: float | None = None,
    spin_shift: float = 0.1,
    irrep: Irrep | None = None,
    orbsym: Sequence[int] | np.ndarray | None = None,
    max_matvecs: int | None = None,
    solver: str = "auto",
    precision: str = "auto",
    guess: Result | FolderPath | None = None,
    checkpoint: FolderPath | None = None,
    checkpoint_interval: float | None = None,
    **operator_options: Unpack[Keywords],
) -> Result:
    """Find the `nroots` lowest states on the product of the strings, or on a list. Collective.

    Args:
        hamiltonian: a MolecularHamiltonian (ours or ffsim's), or a fulqrum SubspaceHamiltonian.
        alpha_strs, beta_strs: no strings means full CI, or the subspace of a fulqrum operator. No
            beta strings means the alpha ones.
        determinants: in place of strings, (alpha, beta): two sequences of equal length, which are
            paired one by one. Repeats are dropped.
        tol: the residual norm that every root must reach. A result that has not is returned with
            `converged` False and a RuntimeWarning.
        spin_sq: S(S+1) to aim for, with the penalty spin_shift (S^2 - spin_sq) for the lowest spin
            that the electron counts allow, else spin_shift (S^2 - spin_sq)^2. Residuals are those
            of the penalised operator, and energies are <H>.
        irrep: None for the lowest states of any symmetry. Else an integer in the numbering of
            `orbsym`, or a determinant (alpha string, beta string) whose symmetry is meant.
        orbsym: an integer from 0 for each orbital, with products by XOR; refused if the integrals
            break it. By default `hamiltonian.orbsym`, else the labels found from the integrals.
        max_matvecs: a cap on the products; the check of each root by one is always made.
        solver: auto, primme or davidson.
        precision: "mixed" finds corrections with cheap products, "double" uses FP64 throughout, and
            "auto" takes the faster. Energies and residuals always come from FP64 products.
        guess: an earlier result or the path of a saved one, on any determinants and integrals.
        checkpoint: a folder to resume from if it exists, and to write at intervals, on SIGUSR1, on
            SIGTERM (which then raises SystemExit) and at the end.
        checkpoint_interval: seconds; by default a minute, or longer where checkpoints are costly.
        operator_options: keywords of TileGPUResidentHamiltonian.
    """
    settings = Settings(
        nroots=nroots,
        tol=tol,
        spin_sq=spin_sq,
        spin_shift=spin_shift,
        irrep=irrep,
        orbsym=orbsym,
        max_matvecs=max_matvecs,
        solver=solver,
        precision=precision,
        checkpoint_interval=checkpoint_interval,
    )
    given = alpha_strs, beta_strs, determinants
    solution = solve_on_new_runtime(
        hamiltonian, given, settings, guess, checkpoint, operator_options
    )
    result = Result(solution)
    if solution.terminated:
        result.close()
        raise SystemExit(128 + signal.SIGTERM)
    return result


def sorted_keywords(
    given: SolveKeywords,
) -> tuple[Settings, Result | FolderPath | None, FolderPath | None, Keywords]:
    """The solver's settings, the guess, the checkpoint, and the operator's keywords."""
    options: dict[str, object] = dict(given)
    of_solver = {key: options.pop(key) for key in SolverKeywords.__annotations__.keys() & options}
    for key in ("guess", "checkpoint"):
        options.pop(key, None)
    settings = Settings(**cast(SolverKeywords, of_solver))
    return settings, given.get("guess"), given.get("checkpoint"), cast(Keywords, options)


def solve_on_new_runtime(
    hamiltonian: object,
    given: tuple[object, object, object],
    settings: Settings,
    guess: Result | FolderPath | None,
    checkpoint: FolderPath | None,
    keywords: Keywords,
) -> Solution:
    """Collective. From arguments as users give them; the caller owns the solution's runtime.

    `given` are the alpha strings, the beta strings and the determinants.
    """
    with interrupts.deferred(), catching_signals(checkpoint is not None):
        runtime = Runtime(keywords)
        with runtime.closing_on_error(), runtime.active(), ExitStack() as folders:
            team = runtime.team
            integrals, checked = as_solvable(hamiltonian, *given)
            start, folder = open_folders(team, guess, checkpoint, folders)
            solution = lowest_states(
                runtime, integrals, checked, settings, guess=start, checkpoint=folder
            )
            warn_of_misses(solution, settings)
    return solution


def open_folders(
    team: Team,
    guess: Result | FolderPath | None,
    checkpoint: FolderPath | None,
    folders: ExitStack,
) -> tuple[Guess | None, Path | None]:
    """Collective. The guess and the claimed checkpoint, which stay open until `folders` closes.

    A checkpoint that holds states takes the place of the guess, which is then not opened.
    """
    team.require_same({"guesses": guess is not None, "checkpoints": checkpoint is not None})
    folder = None if checkpoint is None else as_folder(checkpoint)
    if folder is not None:
        folders.enter_context(writing(team, folder))
        guess = None if holds_states(team, folder) else guess
    if guess is None:
        return None, folder
    if isinstance(guess, EndsInResult):
        raise ValueError("the guess is a whole run; give run.result")
    if isinstance(guess, Result):
        return guess._as_guess(), folder
    return Guess.of_saved(folders.enter_context(reading(team, as_folder(guess)))), folder


def warn_of_misses(solution: Solution, settings: Settings) -> None:
    """Warn if the solve has not converged, or has missed its spin."""
    summary = solution.summary
    if solution.why_not is not None:
        warnings.warn(
            f"not converged: {solution.why_not}. The residual norm is "
            f"{max(summary.residual_norms):.2e} and the tolerance {settings.tol:g}; the result is "
            "the best so far",
            RuntimeWarning,
            stacklevel=4,
        )
    if settings.spin_sq is None:
        return
    missed = [
        f"{found:.4g} for root {root}"
        for root, found in enumerate(summary.spin_square)
        if abs(found - settings.spin_sq) > _SPIN_TOLERANCE
    ]
    if missed:
        cause = "The strings may not span that spin"
        if any(isinstance(state, ListState) for state in solution.states):
            cause = "The list may not span that spin (see spin_complete)"
        warnings.warn(
            f"the spin target S^2 = {settings.spin_sq:g} was missed: S^2 is {', '.join(missed)}. "
            f"{cause}, or spin_shift may be too small to lift the other spins",
            RuntimeWarning,
            stacklevel=4,
        )
