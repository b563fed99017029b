"""From the integrals to a near-exact energy with its uncertainty."""

import warnings
from contextlib import ExitStack
from dataclasses import asdict
from typing import Unpack

from fulqrum_gpu import interrupts
from fulqrum_gpu.api.result import EndsInResult, Result
from fulqrum_gpu.api.solve import (
    FolderPath,
    SolveKeywords,
    open_folders,
    sorted_keywords,
    warn_of_misses,
)
from fulqrum_gpu.formats.fulqrum import as_hamiltonian, as_problem, is_fulqrum
from fulqrum_gpu.formats.history import Step
from fulqrum_gpu.log import log
from fulqrum_gpu.methods.opening import open_selection, resumed
from fulqrum_gpu.methods.outlook import Outlook
from fulqrum_gpu.methods.perturbation import intruder_warning
from fulqrum_gpu.methods.progress import catching_signals
from fulqrum_gpu.methods.selection import Aim, Report, Selected, Selection
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.subspace import Strings


class Run(EndsInResult):
    """What `selected_ci` returns.

    Attributes:
        energies, uncertainties: extrapolated, for each root of `result`.
        converged: whether every uncertainty is below the accuracy.
        result: the last solve.
        steps: for each subspace `n_alpha`, `n_beta`, `seconds`, and `pt2`, a list by root.
    """

    def __init__(self, selected: Selected) -> None:
        self.energies = selected.outlook.energies
        self.uncertainties = selected.outlook.uncertainties
        self.converged = selected.why_not is None
        self.result = Result(selected.solution)
        self.steps = selected.steps

    def __repr__(self) -> str:
        return (
            f"Run(energies={self.energies.tolist()}, uncertainties={self.uncertainties.tolist()}, "
            f"converged={self.converged})"
        )


def selected_ci(
    hamiltonian: object,
    alpha_strs: object = None,
    beta_strs: object = None,
    *,
    accuracy: float = 1e-3,
    max_strings: int | None = None,
    seed: int = 0,
    **solve_options: Unpack[SolveKeywords],
) -> Run:
    """Grow the strings until the extrapolated energies are known to `accuracy`. Collective.

    A run that `max_strings` or memory stops first is returned with `converged` False and a
    RuntimeWarning.

    Args:
        alpha_strs, beta_strs: the first subspace. Without them it is that of the `guess`, or is
            found from the integrals.
        accuracy: in hartree; every root's uncertainty must be below it.
        max_strings: of a spin.
        seed: of the sampling in PT2.
        solve_options: keywords of `solve`, for every step. A `checkpoint` is written after each
            step, and a later call resumes there, with any accuracy.
    """
    settings, guess, checkpoint, keywords = sorted_keywords(solve_options)
    problem, aim = (hamiltonian, alpha_strs, beta_strs), Aim(accuracy, max_strings, seed)
    return select_on_new_runtime(problem, aim, settings, guess, checkpoint, keywords, log_step)


def log_step(steps: list[Step], outlook: Outlook) -> None:
    """One line for each root."""
    step, text = steps[-1], "step %d, %d x %d strings, root %d: %.8f, PT2 %.8f, to %.8f +- %.1e"
    for root, sums in enumerate(step.pt2):
        sizes, ends = (
            (step.n_alpha, step.n_beta),
            (outlook.energies[root], outlook.uncertainties[root]),
        )
        log.info(text, len(steps), *sizes, root, sums.energy, sums.correction, *ends)


def checked_start(
    problem: tuple[object, object, object],
) -> tuple[MolecularHamiltonian, Strings | None]:
    """The integrals, and the strings if the user gave any."""
    if problem[1] is None and problem[2] is None and not is_fulqrum(problem[0]):
        return as_hamiltonian(problem[0]), None
    return as_problem(*problem)


def select_on_new_runtime(
    problem: tuple[object, object, object],
    aim: Aim,
    settings: Settings,
    guess: Result | FolderPath | None,
    checkpoint: FolderPath | None,
    keywords: Keywords,
    report: Report,
) -> Run:
    """Collective. `problem` is the integrals and the strings as users give them; rank 0 reports."""
    # The checkpoint is always as new as it can be, so SIGTERM may end the job at once.
    with interrupts.deferred(), catching_signals(checkpoint is not None, ending=False):
        runtime = Runtime(keywords)
        with runtime.closing_on_error(), runtime.active(), ExitStack() as folders:
            team = runtime.team
            aim.check()
            if settings.checkpoint_interval is not None:
                raise ValueError(
                    "checkpoint_interval does not apply to selected CI, which writes its "
                    "checkpoint after every step"
                )
            integrals, given = checked_start(problem)
            team.require_same({"integrals": integrals.digest(), "electrons": integrals.nelec})
            team.require_same_values(asdict(aim) | {"strings": given and tuple(map(len, given))})
            start, folder = open_folders(team, guess, checkpoint, folders)
            opening = open_selection(
                runtime, integrals, given, settings, start, aim.accuracy, aim.most
            )
            if folder is not None:
                opening = resumed(runtime, integrals, opening, folder)
            report = report if team.rank == 0 else lambda *_: None
            selected = Selection(runtime, integrals, opening, aim, folder, report).run()
            warn_of_misses(selected.solution, opening.settings)
            _warn_of_shortfalls(selected, aim, integrals.norb)
    return Run(selected)


def _warn_of_shortfalls(selected: Selected, aim: Aim, norb: int) -> None:
    for root, intruder in enumerate(selected.intruders):
        if intruder is not None:
            warnings.warn(intruder_warning(intruder, norb, root), RuntimeWarning, stacklevel=4)
    if selected.why_not is not None:
        warnings.warn(
            f"selected CI has not converged: {selected.why_not}. The uncertainty is "
            f"{selected.outlook.uncertainties.max():.2e} and the accuracy {aim.accuracy:g}; the "
            "result is the best so far",
            RuntimeWarning,
            stacklevel=4,
        )
