"""Private copies of MPI communicators, of which none is ever freed by the garbage collector.

Freeing one is collective, and ranks collect at different moments. So a copy whose owner has gone
unclosed waits until all of its ranks make another, and have all lost their owners by then.
"""

from __future__ import annotations

import secrets
import weakref
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from fulqrum_gpu.parallel.waiting import Patience

if TYPE_CHECKING:
    from mpi4py import MPI


class _Copy(NamedTuple):
    comm: MPI.Intracomm
    owner: weakref.ref[object]


_copies: dict[str, _Copy] = {}  # by a name that is the same on all ranks


def private_copy(
    comm: MPI.Intracomm, owner: object, timeout: float | None
) -> tuple[MPI.Intracomm, str]:
    """Collective. The copy, and its name."""
    patience = Patience(comm, timeout, private=False)
    copy, request = comm.Idup()
    patience.until(request.Test)
    patience.met = True
    orphans = [name for name, each in list(_copies.items()) if each.owner() is None]
    with patience.blocked("a collective call"):
        names, lost = zip(*copy.allgather((secrets.token_hex(8), orphans)), strict=True)
    for name, ranks in Counter(name for of_rank in lost for name in of_rank).items():
        if name in _copies and ranks == _copies[name].comm.size:
            free_copy(name)
    _copies[names[0]] = _Copy(copy, weakref.ref(owner))
    return copy, names[0]


def free_copy(name: str) -> None:
    """Collective. Nothing happens if it has been freed."""
    if copy := _copies.pop(name, None):
        copy.comm.Free()
