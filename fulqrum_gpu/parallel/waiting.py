"""Waiting for other ranks, for a limited time, and finding out which of them have hung."""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from mpi4py import MPI

#: The seconds for which a rank waits, unless the user has set them.
DEFAULT_TIMEOUT = 1800.0
_LOOK_SECONDS = 0.25  # between two looks for a roll call, or for a call that is overdue
_ROLL_SECONDS = 3.0  # in which a waiting rank answers one
_ASK, _ANSWER = 32766, 32767  # tags
_REMEDY = "If the job is only slow, raise FQ_TIMEOUT or GpuConfig.timeout"


def ranks_text(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs = ([r for _, r in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0]))
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {listed}"


def end_job(comm: MPI.Intracomm, cause: str) -> NoReturn:
    """Say why, and end all ranks."""
    print(f"fulqrum_gpu: {cause}", file=sys.stderr, flush=True)
    time.sleep(_LOOK_SECONDS)  # a launcher may drop what it has not passed on yet
    comm.Abort(1)


class _Meeting(threading.local):
    """Until they meet in a call of this package, ranks may be at work of their own."""

    depth = 0
    ranks = 0  # that have met


_meeting = _Meeting()


@contextmanager
def inside_call() -> Iterator[None]:
    """At the end of the outermost, the ranks part."""
    _meeting.depth += 1
    try:
        yield
    finally:
        _meeting.depth -= 1
        if not _meeting.depth:
            note_parting()


def note_meeting(ranks: int) -> None:
    """From now on, waits among so many ranks have a limit by default."""
    _meeting.ranks = max(_meeting.ranks, ranks)


def note_collective(ranks: int) -> None:
    """So many have just completed one."""
    if _meeting.depth:
        note_meeting(ranks)


def note_parting() -> None:
    """Some ranks may now work alone, for however long, before the next collective."""
    _meeting.ranks = 0


class Patience:
    """How long a rank waits for the others of `comm`, which is None if they are threads.

    The roll is called on the first of `channels` that has not been freed. They are copies of `comm`
    that carry nothing of the user's.
    """

    def __init__(
        self, comm: MPI.Intracomm | None, timeout: float | None, *channels: MPI.Intracomm | None
    ) -> None:
        self._comm = comm
        self._size = 1 if comm is None else comm.size
        self._timeout = timeout
        self._channels = channels
        self._present: set[int] = set()
        self._askers: set[int] = set()

    @property
    def seconds(self) -> float:
        """The limit at this moment. One that the user has set always holds."""
        return self._timeout or (DEFAULT_TIMEOUT if _meeting.ranks >= self._size else math.inf)

    @property
    def _channel(self) -> MPI.Intracomm | None:
        return next(filter(None, self._channels), None)

    def until(self, done: Callable[[], bool], peers: Collection[int] = ()) -> None:
        """Poll, and give the core away meanwhile, since ranks may outnumber cores.

        That is for a transfer with `peers`, or without any for a collective. When the time is up it
        ends the job, or among threads raises TimeoutError.
        """
        began = looked = time.monotonic()
        while not done():
            os.sched_yield()
            now = time.monotonic()
            if now - looked > _LOOK_SECONDS:
                if now - looked > _ROLL_SECONDS:  # this process, or its whole job, was suspended
                    began += now - looked
                looked = now
                if now - began > self.seconds:
                    self._give_up(peers)
                if channel := self._channel:
                    self._listen(channel)

    @contextmanager
    def blocked(self, what: str, peers: Collection[int] = ()) -> Iterator[None]:
        """For calls that wait inside a library. A thread ends the job if they do not return."""
        comm, seconds = self._comm, self.seconds
        if comm is None or seconds == math.inf:
            yield
            return

        def end() -> NoReturn:
            where = f"{what} with {ranks_text(peers)}" if peers else what
            cause = f"rank {comm.rank} made no progress for {seconds:g} s in {where}"
            end_job(comm, f"{cause}: another rank has hung. {_REMEDY}")

        # Ranks that poll come first, since they can tell which one it is.
        call = _Call(seconds + 3 * _ROLL_SECONDS, end)
        _overseen().add(call)
        try:
            yield
        finally:
            _overseen().discard(call)

    def _listen(self, comm: MPI.Intracomm) -> None:
        from mpi4py import MPI

        status = MPI.Status()
        for tag in (_ASK, _ANSWER):
            while comm.Iprobe(MPI.ANY_SOURCE, tag, status):
                comm.Recv(bytearray(), status.source, tag)
                self._present.add(status.source)
                if tag == _ASK:
                    self._askers.add(status.source)
                    comm.Isend(b"", status.source, _ANSWER).Free()

    def _give_up(self, peers: Collection[int]) -> NoReturn:
        comm, channel = self._comm, self._channel
        where = f"a transfer with {ranks_text(peers)}" if peers else "a collective call"
        waited = f"made no progress for {self.seconds:g} s in {where}"
        if comm is None:
            raise TimeoutError(f"it {waited}. {_REMEDY}")
        found = self._call_roll(channel) if channel else "Not all ranks have made their first call"
        end_job(comm, f"rank {comm.rank} {waited}. {found}. {_REMEDY}")

    def _call_roll(self, comm: MPI.Intracomm) -> str:
        """Whoever waits as well answers, so the silent ones are the cause."""
        others = set(range(comm.size)) - {comm.rank}
        for rank in others:
            comm.Isend(b"", rank, _ASK).Free()
        self._listen_for(comm, _ROLL_SECONDS)
        if min(self._askers, default=comm.size) < comm.rank:  # one report is enough
            self._listen_for(comm, _ROLL_SECONDS)
        if silent := others - self._present:
            return f"No answer from {ranks_text(silent)}: stopped, hung, cut off or busy elsewhere"
        return "All ranks answer: the network has failed, or they have made different calls"

    def _listen_for(self, comm: MPI.Intracomm, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._listen(comm)
            time.sleep(1e-3)


class _Call:
    """One that blocks its thread, with the seconds that it has left."""

    def __init__(self, seconds: float, end: Callable[[], NoReturn]) -> None:
        self.seconds = seconds
        self.end = end


@functools.cache
def _overseen() -> set[_Call]:
    """The calls under way. Their time is counted in looks, so a suspended job loses none."""
    calls: set[_Call] = set()

    def oversee() -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            for call in list(calls):
                call.seconds -= _LOOK_SECONDS
                if call.seconds < 0:
                    call.end()

    threading.Thread(target=oversee, name="fulqrum_gpu timeouts", daemon=True).start()
    return calls
