"""Private copies of MPI communicators, of which none is ever freed by the garbage collector.

Freeing one is collective, and ranks collect at different moments. So a copy whose owner has gone
unclosed waits until all of its ranks make another, and have all lost their owners by then.
"""

from __future__ import annotations

import functools
import secrets
import weakref
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple, cast

from fulqrum_gpu.parallel.waiting import Patience, note_collective

if TYPE_CHECKING:
    from mpi4py import MPI


class _Copy(NamedTuple):
    comm: MPI.Intracomm
    owner: weakref.ref[object]


_copies: dict[str, _Copy] = {}  # by a name that is the same on all ranks


def _free(comm: MPI.Intracomm) -> None:
    from mpi4py import MPI

    if not MPI.Is_finalized():
        comm.Free()


@functools.cache
def _channel_key() -> int:
    """Among a communicator's attributes, that of the copy for roll calls. The two go together."""
    from mpi4py import MPI

    return MPI.Comm.Create_keyval(delete_fn=lambda _comm, _key, channel: _free(channel))


def _duplicate(comm: MPI.Intracomm, patience: Patience) -> MPI.Intracomm:
    copy, request = comm.Idup()
    patience.until(request.Test)
    note_collective(comm.size)
    return copy


def private_copy(
    comm: MPI.Intracomm, owner: object, timeout: float | None
) -> tuple[MPI.Intracomm, str, Patience]:
    """Collective. The copy, its name, and the means to wait on it."""
    if comm.Get_attr(_channel_key()) is None:
        comm.Set_attr(_channel_key(), _duplicate(comm, Patience(comm, timeout)))
    channel = cast("MPI.Intracomm", comm.Get_attr(_channel_key()))
    copy = _duplicate(comm, Patience(comm, timeout, channel))
    patience = Patience(copy, timeout, channel, copy)
    orphans = [name for name, each in list(_copies.items()) if each.owner() is None]
    with patience.blocked("a collective call"):
        names, lost = zip(*copy.allgather((secrets.token_hex(8), orphans)), strict=True)
    for name, ranks in Counter(name for of_rank in lost for name in of_rank).items():
        if name in _copies and ranks == _copies[name].comm.size:
            free_copy(name)
    _copies[names[0]] = _Copy(copy, weakref.ref(owner))
    return copy, names[0], patience


def free_copy(name: str) -> None:
    """Collective. Nothing happens if it has been freed."""
    if copy := _copies.pop(name, None):
        _free(copy.comm)
