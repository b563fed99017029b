"""Selected CI: solve, correct, extrapolate and choose better strings, until that is accurate."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fulqrum_gpu.formats.history import Step
from fulqrum_gpu.log import hushed, log
from fulqrum_gpu.methods.growth import Candidates, Choice
from fulqrum_gpu.methods.lowest import Solution
from fulqrum_gpu.methods.opening import Opening
from fulqrum_gpu.methods.outlook import Outlook
from fulqrum_gpu.methods.saving import save_checkpoint
from fulqrum_gpu.methods.stepping import Plan, Solved, Stepper
from fulqrum_gpu.model.checks import require_count, require_number
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.memory import NoHostRoom
from fulqrum_gpu.operators.lines import Intruder
from fulqrum_gpu.operators.plan import DoesNotFit
from fulqrum_gpu.parallel.runtime import Runtime

_LEAST_GROWTH, _MOST_GROWTH = 1.5, 3.0  # of the strings in a step
# Up to so many, steps cost little and are as long as can be: like subspaces have like faults.
_FEW_STRINGS = 400
_LEAST_GAIN = 1.2  # where memory is short, fewer strings than this are not worth a step
_LEAST_FALL, _MOST_FALL = 2.0, 6.0  # of the correction in a step
_OVERSHOOT = 1.3  # a step aims this far beyond the accuracy
_WORTH_A_STEP = 0.9  # at a limit, other strings must promise to leave less of the correction
_STEPS_AT_LIMIT = 4
_MOST_STEPS = 100
_UNLIMITED = 1 << 31
_NO_MEMORY = DoesNotFit, NoHostRoom, MemoryError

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
        self._stepper = Stepper(runtime, hamiltonian, opening, aim.accuracy, aim.seed)
        self._opening = opening
        self._accuracy = aim.accuracy
        self._checkpoint = checkpoint
        self._report = report
        self._steps = list(opening.history.steps)
        self._reported = 0
        self._most = aim.most
        self._limit = f"max_strings={aim.max_strings} was reached"
        self._steps_at_limit = 0
        self._tried_own = False

    def run(self) -> Selected:
        """To the accuracy, or as near as the limits allow."""
        done = self._first()
        why_not = None
        while True:
            outlook = self._team.broadcast(self._outlook(self._steps))
            if not done.converged:
                why_not = f"the solve of step {len(self._steps)} has not converged"
                break
            if not self._awaits_own_start(done) and outlook.reaches(self._accuracy):
                why_not = None
            elif why_not is None:
                self._report_steps(len(self._steps))
                if following := self._following(done, outlook):
                    done = following
                    continue
                why_not = self._why_stopped(done, outlook)
            if not done.plan.passing:
                break
            plan = done.plan._replace(guess=done.as_guess(), passing=False, draws_candidates=False)
            done = self._made(plan, self._steps[:-1])
        self._report_steps(len(self._steps))
        nroots, solution = self._opening.settings.nroots, done.solution
        states, summary = solution.states[:nroots], solution.summary.first(nroots)
        intruders = [root.intruder for root in done.roots[:nroots]]
        solution = replace(solution, states=states, summary=summary)
        return Selected(solution, self._steps, outlook, intruders, why_not)

    def _first(self) -> Solved:
        """After a resume, the checkpoint's last step is made again from its own states."""
        opening = self._opening
        if (size := max(map(len, opening.strings))) > self._most:
            raise ValueError(
                f"the {'checkpoint' if self._steps else 'start'} has {size:,} strings of a spin, "
                f"which is more than max_strings={self._most} (--max-strings)"
            )
        self._report_steps(len(self._steps) - 1)
        passing = opening.own is None and not self._steps and size < self._most
        plan = Plan(opening.strings, opening.roots, opening.guess, passing, draws_candidates=True)
        return self._made(plan, self._steps[:-1])

    def _made(self, plan: Plan, earlier: list[Step]) -> Solved:
        """Make a step, as the one after `earlier`, and write the checkpoint."""
        with self._team.together():
            done = self._stepper.solved(plan, earlier)
        done = done._replace(plan=plan._replace(guess=None))  # which frees the earlier states
        self._steps = [*earlier, done.step]
        if self._checkpoint is not None:
            history, solution = self._opening.history._replace(steps=self._steps), done.solution
            with hushed(True):
                save_checkpoint(self._checkpoint, solution.states, solution.summary, history)
        return done

    def _outlook(self, steps: list[Step]) -> Outlook:
        return Outlook.of(steps, self._accuracy, self._opening.settings.tol)

    def _report_steps(self, count: int) -> None:
        """Those of the first so many that have not been reported."""
        while self._reported < count:
            self._reported += 1
            steps = self._steps[: self._reported]
            self._report(steps, self._outlook(steps))

    def _why_stopped(self, done: Solved, outlook: Outlook) -> str:
        if outlook.uncertainties.max() >= self._accuracy:
            return self._limit
        if self._awaits_own_start(done):
            return f"{self._limit}, before other strings than the given ones could be tried"
        return f"{self._limit}, before three subspaces of unlike size could confirm the estimate"

    def _awaits_own_start(self, done: Solved) -> bool:
        """Given strings may hold an exact state that is not the lowest."""
        given, own = self._opening.strings, self._opening.own
        if own is None:
            return False
        new = [
            wanted.words[strings.find(wanted.words) < 0]
            for strings, wanted in zip(given, own, strict=True)
        ]
        held = zip(done.plan.strings, new, strict=True)
        self._tried_own |= any((strings.find(words) >= 0).any() for strings, words in held)
        return not self._tried_own and any(map(len, new))

    def _following(self, done: Solved, outlook: Outlook) -> Solved | None:
        """The next step; None if a limit leaves none that is worth making."""
        if len(self._steps) >= _MOST_STEPS:
            self._limit = f"the limit of {_MOST_STEPS} steps was reached"
            return None
        candidates, size = None, done.size
        while True:
            try:
                with self._team.together():
                    candidates = candidates or self._candidates(done, outlook)
                    if (plan := self._plan(done, outlook, candidates)) is None:
                        return None
                size = max(map(len, plan.strings))
                return self._made(plan, self._steps)
            except _NO_MEMORY as error:
                self._limit = f"memory allows no more strings ({error})"
            self._runtime.release()
            self._most, self._steps_at_limit = round(math.sqrt(size * done.size)), _STEPS_AT_LIMIT
            if self._most < _LEAST_GAIN * done.size:
                return None
            if self._team.rank == 0:
                log.info("%s strings do not fit; trying %s", f"{size:,}", f"{self._most:,}")

    def _candidates(self, done: Solved, outlook: Outlook) -> Candidates:
        candidates = self._stepper.candidates(done, outlook.followed, self._steps[:-1])
        if self._opening.own is not None and len(self._steps) == 1:
            candidates.force(*(strings.words for strings in self._opening.own))
        return candidates

    def _plan(self, done: Solved, outlook: Outlook, candidates: Candidates) -> Plan | None:
        first, excess = len(self._steps) == 1, outlook.uncertainties.max() / self._accuracy
        fall = _OVERSHOOT * excess
        if _MOST_FALL < fall < _MOST_FALL**2:
            fall = math.sqrt(fall)
        fall = min(max(fall, _LEAST_FALL), _MOST_FALL)
        most = int(_MOST_GROWTH * done.size)
        least = max(math.ceil(_LEAST_GROWTH * done.size), min(most, _FEW_STRINGS))
        if own := self._opening.own if first else None:
            # Given strings may be poor ones, so that fewer do better.
            most += sum(map(len, own))
            least = min(most, _FEW_STRINGS + sum(map(len, own)))
        most = min(most, self._most)
        choice: Choice = self._team.broadcast(
            None if self._team.rank else candidates.choose(1 / fall, least, most)
        )
        if self._most <= done.size:
            self._steps_at_limit += 1
            idle = choice.left > _WORTH_A_STEP and not own
            if idle or self._steps_at_limit > _STEPS_AT_LIMIT:
                return None
        ends = not first and excess * choice.left < 1
        passing = not ends and max(map(len, choice.strings)) < self._most
        roots = self._opening.roots if first else outlook.followed
        return Plan(choice.strings, roots, done.as_guess(), passing, draws_candidates=not ends)
