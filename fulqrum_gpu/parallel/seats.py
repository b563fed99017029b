"""Telling whether the ranks that meet now are those that made something together."""

import secrets
from typing import NamedTuple

from fulqrum_gpu.parallel.team import Team


class Seat(NamedTuple):
    """A meeting of some ranks, and one rank's place in it."""

    meeting: str
    rank: int
    ranks: int

    @classmethod
    def taken(cls, team: Team) -> "Seat":
        """Collective. In a new meeting."""
        return cls(team.broadcast(secrets.token_hex()), team.rank, team.size)


def all_seated(team: Team, mine: Seat | None) -> bool:
    """Collective. Whether the team holds all seats of one meeting, in any order."""
    seats = team.gather(mine)
    if seats[0] is None:
        return False
    return set(seats) == {Seat(seats[0].meeting, rank, team.size) for rank in range(team.size)}
