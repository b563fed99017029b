"""The orbitals in which given strings or determinants have the least energy."""

import warnings
from contextlib import ExitStack
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu import interrupts
from fulqrum_gpu.api.result import EndsInResult, Result
from fulqrum_gpu.api.solve import (
    FolderPath,
    SolveKeywords,
    open_folders,
    sorted_keywords,
    warn_of_misses,
)
from fulqrum_gpu.formats.fulqrum import as_solvable
from fulqrum_gpu.log import log
from fulqrum_gpu.methods.orbitals import Cycle, Optimised, OrbitalAim, OrbitalOptimisation, Report
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime

NO_CHECKPOINT = (
    "an orbital optimisation writes no checkpoint. To run it in parts, cap the cycles, and go on "
    "from the rotated integrals (write_fcidump, --fcidump-out) with the saved states as a guess"
)


class OrbitalRun(EndsInResult):
    """What `optimize_orbitals` returns.

    Attributes:
        rotation: (norb, norb), with the new orbitals in its columns.
        hamiltonian: the given one, rotated by it.
        result: the last solve, in the new orbitals.
        energies: the weighted energy of each cycle, the first before any rotation.
        gradient_norms: of each cycle.
        converged: whether the last is below `gradient_tol`, for states that have converged.
    """

    def __init__(self, optimised: Optimised, given: MolecularHamiltonian) -> None:
        self.rotation = optimised.rotation
        self.hamiltonian = optimised.hamiltonian
        self.result = Result(optimised.solution)
        if self.hamiltonian is not given:
            self.result._unrotated = given.digest()
        self.energies = np.array([cycle.energy for cycle in optimised.cycles])
        self.gradient_norms = np.array([cycle.gradient_norm for cycle in optimised.cycles])
        self.converged = optimised.why_not is None

    def __repr__(self) -> str:
        return (
            f"OrbitalRun(energy={self.energies[-1]}, cycles={len(self.energies) - 1}, "
            f"converged={self.converged})"
        )


def optimize_orbitals(
    hamiltonian: object,
    alpha_strs: object = None,
    beta_strs: object = None,
    *,
    determinants: object = None,
    max_cycles: int = 30,
    gradient_tol: float = 1e-4,
    weights: ArrayLike | None = None,
    **solve_options: Unpack[SolveKeywords],
) -> OrbitalRun:
    """Rotate the orbitals until the energy on these strings is stationary. Collective.

    The energy is sum_k weights[k] E_k, and no cycle raises it. Only orbitals of one irrep are
    mixed, and both spins alike. A run that stops short is returned with `converged` False and a
    RuntimeWarning.

    Args:
        alpha_strs, beta_strs, determinants: the subspace, as in `solve`.
        max_cycles: a cap on the rotations.
        gradient_tol: for the norm of dE / dK[p, q] over p > q, where the rotation is exp(K).
        weights: one for each root; they are scaled to add up to 1. By default all are equal.
        solve_options: keywords of `solve` but `checkpoint`, for every cycle. `nroots` is by default
            the number of weights.
    """
    if weights is not None:
        solve_options.setdefault("nroots", max(1, np.asarray(weights, object).size))
    settings, guess, checkpoint, keywords = sorted_keywords(solve_options)
    aim = OrbitalAim(max_cycles, gradient_tol, weights)
    given = alpha_strs, beta_strs, determinants
    return optimize_on_new_runtime(
        hamiltonian, given, aim, settings, guess, checkpoint, keywords, log_cycle
    )


def log_cycle(cycles: list[Cycle]) -> None:
    """One line for the last."""
    log.info("orbital cycle %d: %.10f, gradient %.1e", len(cycles) - 1, *cycles[-1][:2])


def optimize_on_new_runtime(
    hamiltonian: object,
    given: tuple[object, object, object],
    aim: OrbitalAim,
    settings: Settings,
    guess: Result | FolderPath | None,
    checkpoint: FolderPath | None,
    keywords: Keywords,
    report: Report,
) -> OrbitalRun:
    """Collective. `given` are the alpha strings, the beta strings and the determinants."""
    with interrupts.deferred():
        runtime = Runtime(keywords)
        with runtime.closing_on_error(), runtime.active(), ExitStack() as folders:
            if checkpoint is not None or settings.checkpoint_interval is not None:
                raise ValueError(NO_CHECKPOINT)
            integrals, space = as_solvable(hamiltonian, *given)
            optimisation = OrbitalOptimisation(runtime, integrals, space, settings, aim)
            start, _ = open_folders(runtime.team, guess, None, folders)
            optimised = optimisation.run(start, report)
            warn_of_misses(optimised.solution, settings)
            if optimised.why_not is not None:
                warnings.warn(
                    f"the orbitals have not converged: {optimised.why_not}. The gradient's norm is "
                    f"{optimised.cycles[-1].gradient_norm:.2e} and the tolerance "
                    f"{aim.gradient_tol:g}; the result is the best so far",
                    RuntimeWarning,
                    stacklevel=3,
                )
    return OrbitalRun(optimised, integrals)
