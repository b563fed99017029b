"""The last SQD states, kept as the start of the next solve.

Each rank keeps its own share on the host, so it takes no GPU memory between calls. The store is per
thread, since threads may be the ranks of a LocalComm group.
"""

import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from fulqrum_gpu.formats.chunks import AnyChunk
from fulqrum_gpu.formats.states import Summary
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.lowest import Solution
from fulqrum_gpu.parallel.seats import Seat, all_seated
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.state import everyones_chunks
from fulqrum_gpu.spaces.subspace import Strings

_store = threading.local()


@dataclass(frozen=True)
class KeptState:
    """This rank's chunks of the lowest states, a list for each root."""

    strings: Strings
    chunks: list[list[AnyChunk]]
    summary: Summary
    problem: Hashable
    seat: Seat

    @classmethod
    def of(cls, solution: Solution, problem: Hashable) -> "KeptState":
        """Collective."""
        storage = solution.states[0].storage
        chunks: list[list[AnyChunk]] = [list(state.chunks()) for state in solution.states]
        seat = Seat.taken(storage.runtime.team)
        summary = solution.summary.as_foreign()
        return cls(storage.subspace.strings, chunks, summary, problem, seat)

    @classmethod
    def of_owner(cls, team: Team, owner: int, mine: "KeptState | None") -> "KeptState":
        """Collective. The states that one rank has found alone; the others' shares are empty."""
        empty = team.broadcast(mine and replace(mine, chunks=[[] for _ in mine.chunks]), root=owner)
        chunks = mine.chunks if mine and team.rank == owner else empty.chunks
        return replace(empty, chunks=chunks, seat=Seat.taken(team))

    @property
    def nbytes(self) -> int:
        """What this rank's amplitudes take."""
        return sum(chunk.values.nbytes for of_root in self.chunks for chunk in of_root)

    def whole(self, team: Team) -> "KeptState":
        """Collective. With the chunks of all ranks, for a rank that solves alone."""
        return replace(self, chunks=[list(everyones_chunks(team, mine)) for mine in self.chunks])

    def as_guess(self, team: Team) -> Guess:
        """The whole states, which the ranks pass to each other when they are read."""

        def chunks(root: int) -> Iterator[AnyChunk]:
            return everyones_chunks(team, self.chunks[root])

        return Guess(self.strings, len(self.chunks), chunks, self.summary)


def keep(state: KeptState | None) -> None:
    """Replace the kept state."""
    _store.state = state


def recall(team: Team, problem: Hashable) -> KeptState | None:
    """Collective. The kept state, if the ranks hold all shares of one solve of this problem."""
    state: KeptState | None = getattr(_store, "state", None)
    seat = state.seat if state is not None and state.problem == problem else None
    return state if all_seated(team, seat) else None
