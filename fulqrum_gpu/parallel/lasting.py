"""A runtime that lasts from one call to the next.

Closing one of several MPI ranks is collective, so it hangs on its communicator, and goes when that
is freed. Any other is the thread's, which has one at a time.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple, cast

from fulqrum_gpu import interrupts
from fulqrum_gpu.config import timeout_in
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.options import Keywords, check_options
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.seats import Seat, all_seated
from fulqrum_gpu.parallel.team import Communicator, Team
from fulqrum_gpu.parallel.waiting import inside_call
from fulqrum_gpu.parallel.world import world

#: GPU memory that stays in the pool, since a small solve would ask the driver for it 400 times.
_SPARE_BYTES = 1 << 28


class _Kept(NamedTuple):
    runtime: Runtime
    made_for: tuple[object, ...]
    seat: Seat


class _Slot:
    """Room for one runtime."""

    kept: _Kept | None = None

    def clear(self) -> None:
        kept, self.kept = self.kept, None
        if kept is not None:
            kept.runtime.close()


_of_thread = threading.local()


@functools.cache
def _attribute() -> int:
    """The key of a slot among a communicator's attributes."""
    from mpi4py import MPI

    def freed(_comm: MPI.Comm, _key: int, slot: _Slot) -> None:
        if not MPI.Is_finalized():
            slot.clear()

    return MPI.Comm.Create_keyval(delete_fn=freed)


def _slot(comm: Communicator) -> _Slot:
    if isinstance(comm, LocalComm) or comm.Get_size() == 1:
        return vars(_of_thread).setdefault("slot", _Slot())
    if comm.Get_attr(_attribute()) is None:
        comm.Set_attr(_attribute(), _Slot())
    return cast(_Slot, comm.Get_attr(_attribute()))


@contextmanager
def lasting_runtime(keywords: Keywords) -> Iterator[Runtime]:
    """Collective. The last call's runtime if a new one would be the same, else a new one.

    An error closes it. Otherwise it is left without buffers and with its threads idle.
    """
    given = keywords.get("comm")
    with interrupts.deferred(), inside_call():
        comm = world(timeout_in(keywords.get("config"))) if given is None else given
        with closing(Team(comm, keywords.get("config"))) as team:
            slot = _slot(comm)
            runtime = _renewed(slot, team, keywords)
        try:
            yield runtime
            runtime.workers.rest()
            runtime.release()
        except BaseException:
            slot.clear()
            raise


def _renewed(slot: _Slot, team: Team, keywords: Keywords) -> Runtime:
    with team.together():
        options = check_options(team.size, keywords)
        process = os.getpid(), os.sched_getaffinity(0), interrupts.in_main_thread()
        made_for = options, team.rank, team.in_process, process
        kept = slot.kept if slot.kept and slot.kept.made_for == made_for else None
        if all_seated(team, kept.seat if kept else None) and kept:
            return kept.runtime
        slot.clear()
        seat = Seat.taken(team)
    slot.kept = _Kept(Runtime(keywords), made_for, seat)
    slot.kept.runtime.device.spare_bytes = _SPARE_BYTES
    return slot.kept.runtime


def free_runtime(comm: Communicator | None) -> None:
    """Collective. Close the one that was kept for this communicator, by default the world."""
    _slot(world() if comm is None else comm).clear()
