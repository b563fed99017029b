"""Running the chosen solver to an honest end, with checkpoints on the way."""

import math
import time
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

from fulqrum_gpu.eigen.curvature import LIST_CHANCE, THOROUGH_CHANCE, Outcome, white_depth
from fulqrum_gpu.eigen.problem import Goal
from fulqrum_gpu.formats.states import Summary
from fulqrum_gpu.log import log
from fulqrum_gpu.methods import search
from fulqrum_gpu.methods.cheap_search import rounding_margin
from fulqrum_gpu.methods.choice import Choice, choose_again, largest_basis
from fulqrum_gpu.methods.penalty import Measure
from fulqrum_gpu.methods.problem import Problem
from fulqrum_gpu.methods.progress import Progress
from fulqrum_gpu.methods.pspace import too_small_to_iterate
from fulqrum_gpu.methods.saving import save_checkpoint
from fulqrum_gpu.methods.screen import Screen
from fulqrum_gpu.methods.sector import Sector
from fulqrum_gpu.operators.kinds import AnyState, state_of
from fulqrum_gpu.operators.plan import DoesNotFit

_RETRIES = 2  # of a solve whose own residuals passed and whose true ones did not
_STALLED = "the solver stalled, perhaps at the limit of double precision"
_UNSEARCHED = "a lower state may exist, as the search for one ran out of products or was stopped"


class Root(NamedTuple):
    """One of a sector's."""

    sector: Sector
    state: AnyState
    measure: Measure


class Search(TypedDict):
    """The search of one sector, in a result's record."""

    irrep: int
    sign: int | None
    strings: Literal["best quarter", "all"]
    products: int
    found: bool


class Iteration:
    """The sectors hold their starts before `run`, and the roots after it. All is collective.

    Freed memory is released between phases: a small array cut from a cached basis would pin it.
    """

    def __init__(
        self,
        problem: Problem,
        sectors: list[Sector],
        screen: Screen,
        choice: Choice,
        progress: Progress,
        checkpoint: Path | None,
    ) -> None:
        self._problem = problem
        self._settings = problem.settings
        self._sectors = sectors
        self._screen = screen
        #: It changes to FP64 if cheap products stop helping.
        self.choice = choice
        self._progress = progress
        self._checkpoint = checkpoint
        self._runtime = sectors[0].storage.runtime
        self._tally = sectors[0].tally
        self._margin: float | None = None
        self._screened: list[Sector] = []
        self.searches: list[Search] = []
        #: The stored numbers, over all ranks, of the longest vector so far.
        self.longest = max(sector.storage.dimension for sector in sectors if sector.count)

    def run(self, *, searching: bool) -> str | None:
        """Why the result has not converged, or None."""
        screen, exact = self._screen, all(sector.complete for sector in self._sectors)
        skipped = searching and self._settings.guard == "none" and not exact
        if searching and not (skipped or self._settings.thorough):
            screen.begin_tables()
        while True:
            if why := self._converge_all():
                return why
            missed = None if skipped else searching and self._search(screen)
            if missed is None:
                self._save(converged=False)
                return _UNSEARCHED
            if not missed:
                self._save(converged=True)
                return None

    def roots(self) -> list[Root]:
        """In ascending order of their values with the penalty."""
        roots = [
            Root(sector, state_of(sector.storage, x), measure)
            for sector in self._sectors
            for measure, x in zip(sector.measured(), sector.vectors, strict=True)
        ]
        return sorted(roots, key=lambda root: root.measure.value)

    def summary(self, *, converged: bool) -> Summary:
        """Of the roots as they stand."""
        roots = self.roots()
        return Summary(
            identity=self._problem.identity(),
            energies=[root.measure.energy for root in roots],
            residual_norms=[root.measure.residual_norm for root in roots],
            spin_square=[root.measure.spin_square for root in roots],
            irreps=[root.sector.key.irrep for root in roots],
            signs=[root.sector.key.sign for root in roots],
            orbsym=self._problem.symmetry.orbsym.tolist(),
            converged=converged,
            searched=converged,
            matvecs=self._tally.matvecs,
            solver=self.choice.solver,
        )

    def _left(self) -> int | None:
        """The products that the cap leaves, less those that check the result."""
        cap = self._settings.max_matvecs
        return None if cap is None else cap - self._tally.matvecs - self._settings.nroots

    def _allows(self, share: float) -> bool:
        cap = self._settings.max_matvecs if self._settings.guard == "full" else None
        within = cap is None or self._tally.counted + share <= cap - self._settings.nroots + 1e-9
        return within and not self._progress.terminated()

    def _converge_all(self) -> str | None:
        """A sector that has stalled leaves the others their turn."""
        stalled = None
        for sector in self._sectors:
            if not sector.converged(self._settings.tol) and (why := self._converge(sector)):
                if why != _STALLED:
                    return why
                stalled = why
        return stalled

    def _converge(self, sector: Sector) -> str | None:
        """Why its roots have not converged, or None."""
        progress, device = self._progress, self._runtime.device
        progress.turn_to(sum(other.count for other in self._sectors[: self._sectors.index(sector)]))
        retries = 0
        write_seconds = 0.0
        while True:
            progress.restart(write_seconds)
            with device.lanes.phase(self.choice.solver):
                passed, gave_up = self._run_solver(sector)
            device.release()
            with device.lanes.phase("check"):
                sector.measured()
            if sector.converged(self._settings.tol):
                return None
            write_seconds = self._save(converged=False)
            if gave_up is not None:
                if why := self._turn_to_double(gave_up):
                    return why
                continue
            retries += passed
            stopped = progress.pause in ("SIGTERM", "stall") or retries > _RETRIES
            if stopped or not (passed or progress.pause == "checkpoint"):
                break
        if progress.pause == "SIGTERM":
            return "SIGTERM arrived"
        if (left := self._left()) is not None and left <= sector.count:
            return f"the limit of {self._settings.max_matvecs} products (max_matvecs) was reached"
        return _STALLED

    def _turn_to_double(self, cause: str) -> str | None:
        """Go on without cheap products; or say why the solve cannot."""
        reason = f"cheap products stopped helping after {self._tally.matvecs} products ({cause})"
        for sector in self._sectors:
            sector.cheap = False
        try:
            self.choice = choose_again(self._sectors, self._problem, self.choice, reason)
        except DoesNotFit as refusal:
            return f"{reason}, and in FP64 {refusal}"
        if self._runtime.team.rank == 0:
            log.info("%s; going on in FP64", reason)
        return None

    def _run_solver(self, sector: Sector) -> tuple[bool, str | None]:
        """Run it until it stops, if it can run.

        Gives whether its own residuals have passed, and why it gave up cheap products if it did.
        """
        count, dimension, left = sector.count, sector.storage.dimension, self._left()
        exact = sector.complete and too_small_to_iterate(dimension, count)
        if self.choice.run is None or exact or (left is not None and left <= count):
            return False, None
        # The other sectors' roots take some of the room.
        basis = min(self.choice.basis - self._settings.nroots + count, largest_basis(count))
        basis = max(count + 2, min(basis, dimension - 1))
        goal = Goal(count, self._settings.tol, basis, left, self._progress, sector.rough)
        problem = sector.eigenproblem()
        self._runtime.device.release()
        ritz = self.choice.run(problem, sector.give_up_vectors, goal)
        sector.take(ritz)
        return ritz.converged, ritz.gave_up

    def _search(self, screen: Screen) -> bool | None:
        """Whether a missed state has replaced the highest root; None if that stays open."""
        roots = search.Roots.of(self._sectors, self._settings.tol)
        waiting = [sector for sector in self._sectors if not sector.searched]
        # The likeliest first, since whatever it finds lowers the level for the others.
        waiting.sort(key=lambda sector: sector.next_level(sector.count))
        saved = False
        for sector in waiting:
            if sector.complete:
                outcome = search.look_up(sector, roots.level)
            elif (depth := self._depth(sector, roots)) is not None:
                if not saved:
                    self._save(converged=False)
                    saved = True
                with self._runtime.device.lanes.phase("search"):
                    outcome = self._search_sector(screen, sector, roots, depth)
            else:
                continue
            if not outcome.finished:
                return None
            if outcome.missed is not None:
                self.roots()[-1].sector.drop_highest()
                sector.add(outcome.missed)
                while self._screened:  # the new root may gain or lose more than they allowed for
                    self._screened.pop().searched = False
                return True
            sector.searched = True  # this holds on, since the highest root only ever falls
        return False

    def _from_noise(self, sector: Sector) -> bool:
        """A list can fall into parts, of which the roots and the diagonal say nothing."""
        return self._settings.thorough or sector.listed

    def _depth(self, sector: Sector, roots: search.Roots) -> float | None:
        if not self._from_noise(sector):
            return self._runtime.team.decided(lambda: roots.depth(sector))
        chance = THOROUGH_CHANCE if self._settings.thorough else LIST_CHANCE
        return white_depth(chance, sector.storage.dimension)

    def _search_sector(
        self, screen: Screen, sector: Sector, roots: search.Roots, depth: float
    ) -> Outcome:
        before, from_noise = self._tally.products, self._from_noise(sector)
        outcome = Outcome(None, True)
        screening = sector.admixed and not from_noise
        cleared = screening and screen.clears(sector, roots, depth, self._allows)
        if cleared:
            self._screened.append(sector)
        else:
            self._runtime.device.release()
            self.longest = max(self.longest, sector.storage.dimension)
            if from_noise:
                outcome = search.search_from_noise(sector, roots, depth, self._allows)
            else:
                margin = self._rounding_margin() if sector.cheap else math.inf
                outcome = search.search_below(sector, roots, depth, self._allows, margin)
        record = Search(
            irrep=sector.key.irrep,
            sign=sector.key.sign,
            strings="best quarter" if cleared else "all",
            products=self._tally.products - before,
            found=outcome.missed is not None,
        )
        self.searches.append(record)
        if self._runtime.team.rank == 0 and outcome.finished:
            verdict = "a lower state" if record["found"] else "no lower state"
            strings = "the best quarter of the strings" if cleared else "all strings"
            log.info(
                "%s: %s, in %d products on %s",
                sector.key.named(self._problem.symmetry),
                verdict,
                record["products"],
                strings,
            )
        return outcome

    def _rounding_margin(self) -> float:
        """Measured once; infinite if the cap leaves no product to measure it."""
        holder = self.roots()[0].sector
        if self._margin is None and self._allows(holder.share):
            self._margin = rounding_margin(holder)
        return math.inf if self._margin is None else self._margin

    def _save(self, *, converged: bool) -> float:
        """Write the checkpoint, if there is one, and give the seconds taken."""
        if self._checkpoint is None:
            return 0.0
        began = time.monotonic()
        states = [root.state for root in self.roots()]
        save_checkpoint(self._checkpoint, states, self.summary(converged=converged))
        return time.monotonic() - began
