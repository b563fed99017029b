"""One step of a selected CI: the roots of a subspace, and what lies outside it."""

import math
import time
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from fulqrum_gpu.formats.history import Step
from fulqrum_gpu.log import hushed
from fulqrum_gpu.methods.growth import Candidates
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.inside import Moments
from fulqrum_gpu.methods.lowest import Solution, lowest_states
from fulqrum_gpu.methods.opening import Opening
from fulqrum_gpu.methods.perturbation import Perturbation, perturbation
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.methods.spin_partners import MIXED, spin_exchange, spin_impurity, spin_partners
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.subspace import Strings

_CANDIDATES, _LEAST_DRAWN = 4, 1000  # outside strings drawn: for each inside one, and in all
_ERROR_SHARE, _ACCURACY_SHARE = 0.01, 0.05  # of the correction or of the accuracy, that will do
# The residual norm of a passing step: as a share of the correction before it, and at the most.
_RESIDUAL_SHARE, _MOST_RESIDUAL = 0.05, 1e-3
_PENALTY_SHARE = 0.5  # of the correction, from which a penalty calls for spin partners
_LONG_SECONDS, _LONG_STRINGS = 5.0, 1000  # only after a step beyond both does the next log details


class Plan(NamedTuple):
    """What a step is to do."""

    strings: Strings
    roots: int  # with the rivals
    guess: Guess | None
    passing: bool  # whether it only leads to another, and so needs no result's care
    draws_candidates: bool


class Solved(NamedTuple):
    """What it has done."""

    plan: Plan
    solution: Solution
    roots: list[Perturbation]
    step: Step
    converged: bool  # as far as it was meant to

    @property
    def size(self) -> int:
        """The strings of the spin that has more."""
        return max(map(len, self.plan.strings))

    def as_guess(self) -> Guess:
        """Its states, for the next solve."""
        return Guess.of_states(self.solution.states, self.solution.summary.as_foreign())


class Stepper:
    """All methods are collective. `earlier` are the steps before the one in question."""

    def __init__(
        self,
        runtime: Runtime,
        hamiltonian: MolecularHamiltonian,
        opening: Opening,
        accuracy: float,
        seed: int,
    ) -> None:
        self._runtime = runtime
        self._hamiltonian = hamiltonian
        self._opening = opening
        self._error = _ACCURACY_SHARE * accuracy
        self._seed = seed

    def solved(self, plan: Plan, earlier: list[Step]) -> Solved:
        """Solve, and correct every root."""
        began, strings, settings = time.perf_counter(), plan.strings, self._settings(plan, earlier)
        nroots, penalty = self._opening.settings.nroots, self._opening.penalty
        with hushed(not earlier or _is_short(earlier[-1])):
            solution = lowest_states(
                self._runtime, self._hamiltonian, strings, settings, guess=plan.guess
            )
            if (count := len(solution.states)) < nroots:
                raise ValueError(
                    f"{len(strings[0])} x {len(strings[1])} strings hold only {count} such "
                    f"state(s), which is too few for nroots={nroots}"
                )
            roots = self._corrected(solution, count, len(earlier), plan.draws_candidates)
        sums, summary = [root.sums for root in roots], solution.summary
        nelec = strings[0].nelec, strings[1].nelec
        spins = list(zip(summary.spin_square, summary.signs, strict=True))
        step = Step(
            n_alpha=len(strings[0]),
            n_beta=len(strings[1]),
            seconds=time.perf_counter() - began,
            pt2=sums[:nroots],
            rivals=sums[nroots:],
            penalties=[penalty.paid(spin) if penalty else 0.0 for spin, _ in spins],
            impurities=[spin_impurity(spin, nelec, sign) for spin, sign in spins],
        )
        converged = (
            max(summary.residual_norms) < settings.tol if plan.passing else summary.converged
        )
        return Solved(plan, solution, roots, *self._runtime.team.broadcast((step, converged)))

    def _settings(self, plan: Plan, earlier: list[Step]) -> Settings:
        settings = replace(self._opening.settings, nroots=plan.roots, or_fewer=True)
        if not plan.passing:
            return settings
        corrections = [abs(sums.correction) for step in earlier[-1:] for sums in step.pt2]
        tol = min(
            self._hamiltonian._negligible(_MOST_RESIDUAL),
            _RESIDUAL_SHARE * min(corrections, default=math.inf),
        )
        tol = max(settings.tol, tol)
        # The search for a missed state waits for the last step, once no rival is left.
        guard = "none" if plan.roots == self._opening.settings.nroots else settings.guard
        solver = "davidson" if settings.solver == "auto" else settings.solver
        return replace(settings, tol=tol, guard=guard, solver=solver)

    def _corrected(
        self, solution: Solution, roots: int, number: int, widely: bool
    ) -> list[Perturbation]:
        drawn, found = _drawn(solution) if widely else _LEAST_DRAWN, []
        for root, state in enumerate(solution.states[:roots]):
            moments = Moments.known(solution.summary, root, self._hamiltonian)
            sampling = self._error, [self._seed, root, number], drawn, _ERROR_SHARE
            found.append(perturbation(state, self._hamiltonian, moments, *sampling))
        return found

    def candidates(self, done: Solved, roots: int, earlier: list[Step]) -> Candidates:
        """The strings that the first so many roots could use."""
        solution, step, found = done.solution, done.step, done.roots[:roots]
        candidates = Candidates(solution.states[0].storage.subspace, self._opening.paired)
        shift = self._opening.penalty.shift if self._opening.penalty else 0.0
        with hushed(_is_short(step)):
            if not done.plan.draws_candidates:
                found = self._corrected(solution, roots, len(earlier), widely=True)
            for number, root in enumerate(found):
                impurity, partners = step.impurities[number], []
                if impurity > MIXED or shift * impurity > _PENALTY_SHARE * abs(
                    root.sums.correction
                ):
                    seed = [self._seed, number, len(earlier), 1]
                    state = solution.states[number]
                    assert isinstance(state, State)
                    partners = spin_partners(state, self._exchange, seed, _drawn(solution))
                candidates.add_root(root, partners)
        return candidates

    @cached_property
    def _exchange(self) -> MolecularHamiltonian:
        return spin_exchange(self._hamiltonian.norb)


def _is_short(step: Step) -> bool:
    return step.seconds < _LONG_SECONDS or max(step.n_alpha, step.n_beta) < _LONG_STRINGS


def _drawn(solution: Solution) -> int:
    """The outside strings among which the next are chosen."""
    inside = max(map(len, solution.states[0].storage.subspace.strings))
    return max(_LEAST_DRAWN, _CANDIDATES * inside)
