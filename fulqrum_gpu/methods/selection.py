"""Selected CI: solve, correct, extrapolate and choose better strings, until that is accurate."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fulqrum_gpu.formats.history import Step
from fulqrum_gpu.log import hushed, log
from fulqrum_gpu.methods.growth import Candidates, Choice
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.inside import Moments
from fulqrum_gpu.methods.lowest import Solution, lowest_states
from fulqrum_gpu.methods.opening import Opening
from fulqrum_gpu.methods.outlook import Outlook
from fulqrum_gpu.methods.perturbation import Perturbation, perturbation
from fulqrum_gpu.methods.saving import save_checkpoint
from fulqrum_gpu.model.checks import require_count, require_number
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.memory import NoHostRoom
from fulqrum_gpu.operators.lines import Intruder
from fulqrum_gpu.operators.plan import DoesNotFit
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.subspace import Strings

_LEAST_GROWTH, _MOST_GROWTH = 1.25, 3.0  # of the strings in a step
_FEW_STRINGS = 150  # so many may follow on any number
_LEAST_FALL, _MOST_FALL = 2.0, 6.0  # of the correction in a step
_OVERSHOOT = 1.3  # a step aims this far beyond the accuracy
_CANDIDATES, _LEAST_CANDIDATES = 4, 1000  # outside strings drawn: for each inside one, and in all
_ERROR_SHARE, _ACCURACY_SHARE = 0.01, 0.05  # of the correction or of the accuracy, that will do
_WORTH_A_STEP = 0.9  # at a limit, other strings must promise to leave less of the correction
_STEPS_AT_LIMIT = 4
_MOST_STEPS = 100
_QUIET_SECONDS = 5.0  # after a step as short as this, the next logs no details
_UNLIMITED = 1 << 31

#: Is told the steps so far, and their outlook.
Report = Callable[[list[Step], Outlook], None]


@dataclass(frozen=True)
class Aim:
    """The arguments that `selected_ci` has beyond those of a solve."""

    accuracy: float
    max_strings: int | None
    seed: int

    def check(self) -> None:
        """Refuse what cannot be right."""
        require_number("accuracy", self.accuracy, 0, 1e3, open_low=True)
        require_count("seed", self.seed, 0)
        if self.max_strings is not None:
            require_count("max_strings", self.max_strings, 1)

    @property
    def most(self) -> int:
        """The strings that a spin may have."""
        return int(self.max_strings or _UNLIMITED)


class Selected(NamedTuple):
    """The end of a run, without the rivals."""

    solution: Solution
    steps: list[Step]
    outlook: Outlook
    intruders: list[Intruder | None]  # of each root, in the last step
    why_not: str | None  # why the accuracy was not reached


class _Solved(NamedTuple):
    """One subspace."""

    solution: Solution
    roots: list[Perturbation]
    step: Step

    @property
    def size(self) -> int:
        return max(self.step.n_alpha, self.step.n_beta)


class Selection:
    """One run. All methods are collective, within `runtime.active()`."""

    def __init__(
        self,
        runtime: Runtime,
        hamiltonian: MolecularHamiltonian,
        opening: Opening,
        aim: Aim,
        checkpoint: Path | None,
        report: Report,
    ) -> None:
        self._runtime = runtime
        self._team = runtime.team
        self._hamiltonian = hamiltonian
        self._opening = opening
        self._aim = aim
        self._checkpoint = checkpoint
        self._report = report
        self._steps = list(opening.history.steps)
        self._most = aim.most
        self._limit = f"max_strings={aim.max_strings} was reached"
        self._steps_at_limit = 0

    def run(self) -> Selected:
        """To the accuracy, or as near as the limits allow."""
        opening, accuracy, nroots = self._opening, self._aim.accuracy, self._opening.settings.nroots
        if (size := max(map(len, opening.strings))) > self._most:
            raise ValueError(
                f"the start has {size:,} strings of a spin, which is more than "
                f"max_strings={self._most} (--max-strings)"
            )
        for count in range(1, len(self._steps) + 1):
            self._report(self._steps[:count], Outlook.of(self._steps[:count], accuracy))
        done = self._solved(opening.strings, opening.roots, opening.guess, max(1, len(self._steps)))
        if not self._steps:
            self._record(done)
        while True:
            outlook = self._team.broadcast(Outlook.of(self._steps, accuracy))
            if why_not := self._why_unsolved(done):
                break
            if outlook.reaches(accuracy) and not self._awaits_own_start():
                break
            if (following := self._following(done, outlook)) is None:
                why_not = self._limit
                break
            done = following
            self._record(done)
        solution = done.solution
        solution = replace(
            solution, states=solution.states[:nroots], summary=solution.summary.first(nroots)
        )
        intruders = [root.intruder for root in done.roots[:nroots]]
        if why_not is self._limit and outlook.uncertainties.max() < accuracy:
            why_not += (
                ", before there were three subspaces of unlike size to judge the uncertainty by"
            )
        return Selected(solution, self._steps, outlook, intruders, why_not)

    def _why_unsolved(self, done: _Solved) -> str | None:
        if done.solution.why_not is not None:
            return f"the solve of step {len(self._steps)} has not converged"
        return (
            f"the limit of {_MOST_STEPS} steps was reached"
            if len(self._steps) >= _MOST_STEPS
            else None
        )

    def _awaits_own_start(self) -> bool:
        """Given strings may hold an exact state that is not the lowest."""
        own, step = self._opening.own, self._steps[-1]
        if own is None or len(self._steps) > 1:
            return False
        held = zip(self._opening.strings, own, strict=True)
        lacking = any((strings.find(wanted.words) < 0).any() for strings, wanted in held)
        return lacking and max(step.n_alpha, step.n_beta) < self._most

    def _record(self, done: _Solved) -> None:
        self._steps.append(done.step)
        if self._checkpoint is not None:
            history = self._opening.history._replace(steps=self._steps)
            with hushed(True):
                save_checkpoint(
                    self._checkpoint, done.solution.states, done.solution.summary, history
                )
        self._report(self._steps, Outlook.of(self._steps, self._aim.accuracy))

    def _following(self, done: _Solved, outlook: Outlook) -> _Solved | None:
        """The next step; None if a limit leaves none that is worth making."""
        guess = Guess.of_states(done.solution.states, done.solution.summary)
        roots = self._opening.roots if len(self._steps) == 1 else outlook.followed
        while True:
            choice = self._team.broadcast(None if self._team.rank else self._choice(done, outlook))
            size = max(map(len, choice.strings))
            if self._most <= done.size:
                self._steps_at_limit += 1
                if choice.left > _WORTH_A_STEP or self._steps_at_limit > _STEPS_AT_LIMIT:
                    return None
            try:
                with self._team.together():
                    return self._solved(choice.strings, roots, guess, len(self._steps) + 1)
            except (DoesNotFit, NoHostRoom, MemoryError) as error:
                self._limit = f"memory allows no more strings ({error})"
            self._runtime.release()
            self._most, self._steps_at_limit = round(math.sqrt(size * done.size)), _STEPS_AT_LIMIT
            if self._most < _LEAST_GROWTH * done.size:
                return None
            if self._team.rank == 0:
                log.info("%s strings do not fit; trying %s", f"{size:,}", f"{self._most:,}")

    def _choice(self, done: _Solved, outlook: Outlook) -> Choice:
        opening, first = self._opening, len(self._steps) == 1
        own = opening.own if first else None
        subspace = done.solution.states[0].storage.subspace
        candidates = Candidates(subspace, done.roots[: outlook.followed], own, opening.paired)
        fall = _OVERSHOOT * outlook.uncertainties.max() / self._aim.accuracy
        if _MOST_FALL < fall < _MOST_FALL**2:
            fall = math.sqrt(fall)
        fall = min(max(fall, _LEAST_FALL), _MOST_FALL)
        # Given strings may be poor ones, so that fewer do better.
        least = math.ceil(_LEAST_GROWTH * done.size) if own is None else _FEW_STRINGS
        most = max(int(_MOST_GROWTH * done.size), _FEW_STRINGS)
        return candidates.choose(1 / fall, least, min(most, self._most))

    def _solved(self, strings: Strings, roots: int, guess: Guess | None, number: int) -> _Solved:
        opening, began = self._opening, time.perf_counter()
        settings, nroots = (
            replace(opening.settings, nroots=roots, or_fewer=True),
            opening.settings.nroots,
        )
        with hushed(not self._steps or self._steps[-1].seconds < _QUIET_SECONDS):
            solution = lowest_states(
                self._runtime, self._hamiltonian, strings, settings, guess=guess
            )
            if len(solution.states) < nroots:
                raise ValueError(
                    f"{len(strings[0])} x {len(strings[1])} strings hold only "
                    f"{len(solution.states)} such states, which is too few for nroots={nroots}"
                )
            found = [
                self._corrected(solution, root, number) for root in range(len(solution.states))
            ]
        sums, penalty = [root.sums for root in found], opening.penalty
        penalties = [
            penalty.paid(spin) if penalty else 0.0 for spin in solution.summary.spin_square
        ]
        seconds = time.perf_counter() - began
        step = Step(
            len(strings[0]), len(strings[1]), seconds, sums[:nroots], sums[nroots:], penalties
        )
        return _Solved(solution, found, self._team.broadcast(step))

    def _corrected(self, solution: Solution, root: int, number: int) -> Perturbation:
        state, aim = solution.states[root], self._aim
        moments = Moments.known(solution.summary, root, self._hamiltonian)
        drawn = max(_LEAST_CANDIDATES, _CANDIDATES * max(map(len, state.storage.subspace.strings)))
        error, seed = _ACCURACY_SHARE * aim.accuracy, [aim.seed, root, number]
        return perturbation(state, self._hamiltonian, moments, error, seed, drawn, _ERROR_SHARE)
