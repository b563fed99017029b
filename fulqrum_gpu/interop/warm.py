"""The last SQD state, kept as the start of the next solve.

Each rank keeps its own share on the host, so no GPU memory or communicator outlives a call. The
store is per thread, since threads may be the ranks of a LocalComm group.
"""

import threading
import uuid
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from fulqrum_gpu.formats.states import Chunk, Summary
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.lowest import Solution
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.state import everyones_chunks
from fulqrum_gpu.spaces.subspace import Strings

_store = threading.local()


class Seat(NamedTuple):
    """The solve that made a state, and this rank's place in it."""

    solve: str
    rank: int
    ranks: int


@dataclass(frozen=True)
class KeptState:
    """This rank's chunks of a lowest state."""

    strings: Strings
    chunks: list[Chunk]
    summary: Summary
    problem: Hashable
    seat: Seat

    @classmethod
    def of(cls, solution: Solution, problem: Hashable) -> "KeptState":
        """Collective."""
        state = solution.states[0]
        team = state.storage.runtime.team
        seat = Seat(team.broadcast(uuid.uuid4().hex), team.rank, team.size)
        # As if of another problem, so that the solver always guards this start.
        identity = replace(solution.summary.identity, integrals="")
        summary = replace(solution.summary, identity=identity)
        return cls(state.storage.subspace.strings, list(state.chunks()), summary, problem, seat)

    def as_guess(self, team: Team) -> Guess:
        """The whole state, which the ranks pass to each other when it is read."""
        return Guess(self.strings, 1, lambda _: everyones_chunks(team, self.chunks), self.summary)


def keep(state: KeptState | None) -> None:
    """Replace the kept state."""
    _store.state = state


def recall(team: Team, problem: Hashable) -> KeptState | None:
    """Collective. The kept state, if the ranks hold all shares of one solve of this problem."""
    state: KeptState | None = getattr(_store, "state", None)
    seats = team.gather(state.seat if state is not None and state.problem == problem else None)
    first = seats[0]
    if first is None or set(seats) != {Seat(first.solve, r, team.size) for r in range(team.size)}:
        return None
    return state
