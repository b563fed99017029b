"""One root of one Hamiltonian on each of several subspaces."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Generic, TypeVar

from fulqrum_gpu.api.result import Result
from fulqrum_gpu.interop.dealing import deal, fixed_cost
from fulqrum_gpu.interop.roots import require_root
from fulqrum_gpu.interop.warm import KeptState
from fulqrum_gpu.log import log
from fulqrum_gpu.methods.lowest import Solution, lowest_states
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operators.plan import DoesNotFit
from fulqrum_gpu.operators.terms import require_same_problem
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.subspace import Strings

_Report = TypeVar("_Report")
_START_SHARE = 0.25  # of a rank's free host memory: the most that its copy of a start may take


@dataclass(frozen=True)
class Outcome(Generic[_Report]):
    """Of one subspace."""

    report: _Report
    solution: Solution  # without its states


@dataclass
class Batch(Generic[_Report]):
    """Methods are collective, within `runtime.active()`.

    Attributes:
        settings: the highest of its roots is the one that is followed.
        report: makes of a result what every rank is to get.
        problem: names what a start must have been found for; None for no warm starts.
        start: where the next solve starts. A converged solve whose root lies below `lowest`,
            the least of this batch so far, takes its place.
    """

    runtime: Runtime
    hamiltonian: MolecularHamiltonian
    settings: Settings
    report: Callable[[Result], _Report]
    problem: Hashable | None
    start: KeptState | None = None
    lowest: float = math.inf

    def solve(self, subspaces: Sequence[Strings]) -> list[Outcome[_Report]]:
        """All outcomes, in order, on every rank."""
        require_root(self.runtime, self.hamiltonian, subspaces, self.settings)
        self.lowest = math.inf
        owners = self._owners(subspaces)
        dealt = {number: owner for number, owner in enumerate(owners) if owner is not None}
        found = self._solve_dealt(subspaces, dealt) if dealt else {}
        return [found.get(n) or self._solve(strings) for n, strings in enumerate(subspaces)]

    def _owners(self, subspaces: Sequence[Strings]) -> Sequence[int | None]:
        runtime, team = self.runtime, self.runtime.team
        if team.size == 1 or runtime.options.process_grid is not None:
            return [None] * len(subspaces)
        team.require_same_values(asdict(self.settings))
        for strings in subspaces:
            require_same_problem(team, self.hamiltonian, strings)
        sizes = [len(alpha) * len(beta) for alpha, beta in subspaces]
        threads = min(team.gather(runtime.workers.count))
        return deal(sizes, team.size, fixed_cost(runtime.device.name, threads))

    def _solve(self, strings: Strings) -> Outcome[_Report]:
        """With all ranks of its runtime."""
        guess = self.start.as_guess(self.runtime.team) if self.start else None
        # Merged, the partners of a degenerate excited state would mix anew in each subspace.
        merge = self.settings.nroots == 1 and self._waits_for_host(strings)
        settings = replace(self.settings, merge_irreps=merge)
        problem = self.hamiltonian, strings, settings
        solution = lowest_states(self.runtime, *problem, guess=guess)
        report, energy = self.report(Result(solution)), solution.summary.energies[-1]
        if self.problem is not None and solution.summary.converged and energy < self.lowest:
            self.start, self.lowest = KeptState.of(solution, self.problem), energy
        return Outcome(report, replace(solution, states=[], record={}))

    def _waits_for_host(self, strings: Strings) -> bool:
        """Whether a product without symmetry blocks takes less than the calls for the blocks."""
        short = self.runtime.device.short
        least = min(self.runtime.team.gather(short.traits.least_size if short else 0))
        return len(strings[0]) * len(strings[1]) <= least // 2

    def _solve_dealt(
        self, subspaces: Sequence[Strings], owners: dict[int, int]
    ) -> dict[int, Outcome[_Report]]:
        """The outcomes of those that fit their ranks."""
        team, start = self.runtime.team, self._whole_start()
        mine = {}
        with self.runtime.alone() as runtime:
            own = replace(self, runtime=runtime, start=start)
            for number in (number for number, owner in owners.items() if owner == team.rank):
                try:
                    mine[number] = own._solve(subspaces[number])
                except DoesNotFit as refusal:
                    log.info("subspace %d is left to all ranks: %s", number, refusal)
        lowest, finder = min(team.gather((own.lowest, team.rank)))
        if lowest < self.lowest:
            self.start, self.lowest = KeptState.of_owner(team, finder, own.start), lowest
        found = {}
        for number, owner in owners.items():
            if (outcome := team.broadcast(mine.get(number), root=owner)) is not None:
                # Threads pass objects by reference.
                found[number] = copy.deepcopy(outcome) if team.in_process else outcome
        return found

    def _whole_start(self) -> KeptState | None:
        """The start for a rank that solves alone, if every rank has room for all of it."""
        team = self.runtime.team
        if self.start is None:
            return None
        room = min(team.gather(self.runtime.placement.host.room().free))
        if team.sum(self.start.nbytes) <= _START_SHARE * room:
            return self.start.whole(team)
        if team.rank == 0:
            log.info("the dealt subspaces start cold: the last states are too large for one rank")
        return None
