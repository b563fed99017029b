"""The last SQD state, kept as the start of the next solve.

Each rank keeps its own block on the host, so no GPU memory or communicator outlives a call. The
store is per thread, since threads may be the ranks of a LocalComm group.
"""

import threading
import uuid
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats.states import Piece
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.solvers.guess import Guess
from fulqrum_gpu.solvers.result import Result
from fulqrum_gpu.solvers.storage import place_pieces, row_slabs

_store = threading.local()


@dataclass(frozen=True)
class KeptState(Guess):
    """`pieces` gives this rank's alone. With no `facts`, the solver always guards this start."""

    problem: Hashable
    seat: tuple[str, int, int]  # the solve that made it, and the rank and size there

    @classmethod
    def of(cls, result: Result, problem: Hashable) -> "KeptState":
        """Collective."""
        engine = result._engine
        rows, columns, team = engine.rows, engine.columns, engine.team
        with engine.active():
            seat = team.broadcast(uuid.uuid4().hex), team.rank, team.size
            block = np.reshape(engine.device.to_host(result._vector(0)), (len(rows), len(columns)))
        pieces = [
            (rows[part.start : part.stop], columns, block[part.start : part.stop])
            for part in row_slabs(rows, columns)
        ]
        return cls(engine.strings, 1, lambda _: pieces, {}, problem, seat)

    def fill(self, engine: Engine, vectors: Array) -> int:
        place_pieces(engine, self.strings, self._everyones(engine.team), vectors[0])
        return 1

    def _everyones(self, team: Team) -> Iterator[Piece]:
        mine = list(self.pieces(0))
        for rank, count in enumerate(team.gather(len(mine))):
            for i in range(count):
                yield team.broadcast(mine[i] if rank == team.rank else None, root=rank)


def keep(state: KeptState | None) -> None:
    _store.state = state


def recall(team: Team, problem: Hashable) -> KeptState | None:
    """Collective. The kept state, if the ranks hold all blocks of one solve of this problem."""
    state: KeptState | None = getattr(_store, "state", None)
    seats = team.gather(state.seat if state is not None and state.problem == problem else None)
    if None in seats or set(seats) != {(seats[0][0], r, team.size) for r in range(team.size)}:
        return None
    return state
