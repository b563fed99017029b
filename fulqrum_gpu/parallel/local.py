"""A communicator between the threads of one process."""

from __future__ import annotations

import functools
import operator
import threading
from collections import defaultdict, deque
from typing import TypeVar, cast

import numpy as np

_Item = TypeVar("_Item")
_Number = TypeVar("_Number", int, float, np.ndarray)


class _Post:
    """The mailboxes of one group: a queue for each (sender, receiver, tag)."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.boxes: dict[tuple[int, int, int], deque[object]] = defaultdict(deque)
        self.failure: str | None = None


class LocalComm:
    """A communicator that needs no MPI, with mpi4py's names for the calls that it has.

    `LocalComm()` has one rank. `LocalComm.group(n)` gives n linked ones, one for each thread.
    Objects pass by reference.
    """

    _COLLECTIVE_TAG = -1
    timeout: float | None = None  # the seconds of a wait, after which the whole group fails

    def __init__(self) -> None:
        self.rank, self.size, self._post = 0, 1, _Post()

    @classmethod
    def group(cls, n: int) -> list[LocalComm]:
        """Return n linked communicators, of ranks 0 to n - 1."""
        if n < 1:
            raise ValueError(f"a group needs at least one rank, not {n}")
        post = _Post()
        return [cls._member(rank, n, post) for rank in range(n)]

    @classmethod
    def _member(cls, rank: int, size: int, post: _Post) -> LocalComm:
        comm = cls()
        comm.rank, comm.size, comm._post = rank, size, post
        return comm

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def Dup(self) -> LocalComm:
        return self._member(self.rank, self.size, self.bcast(_Post()))

    def Free(self) -> None:
        """Nothing is held that garbage collection does not free."""

    def fail(self, cause: str) -> None:
        """Make every present and future wait in the group raise RuntimeError(cause)."""
        with self._post.changed:
            self._post.failure = self._post.failure or cause
            self._post.changed.notify_all()

    def send(self, obj: object, dest: int, tag: int = 0) -> None:
        with self._post.changed:
            self._post.boxes[self.rank, dest, tag].append(obj)
            self._post.changed.notify_all()

    def recv(self, *, source: int, tag: int = 0) -> object:
        with self._post.changed:
            box = self._post.boxes[source, self.rank, tag]
            if not self._post.changed.wait_for(lambda: box or self._post.failure, self.timeout):
                self.fail(f"rank {self.rank} waited {self.timeout:g} s in vain for rank {source}")
            if not box:
                raise RuntimeError(self._post.failure)
            return box.popleft()

    def allgather(self, obj: _Item) -> list[_Item]:
        if self.size == 1:
            return [obj]
        for dest in range(self.size):
            self.send(obj, dest, self._COLLECTIVE_TAG)
        every = [self.recv(source=rank, tag=self._COLLECTIVE_TAG) for rank in range(self.size)]
        return cast(list[_Item], every)

    def bcast(self, obj: _Item, root: int = 0) -> _Item:
        return self.allgather(obj)[root]

    def allreduce(self, value: _Number) -> _Number:
        """Sum over the ranks, in rank order."""
        first, *rest = self.allgather(value)
        return functools.reduce(operator.add, rest, first)

    def Allreduce(self, sendbuf: np.ndarray, recvbuf: np.ndarray) -> None:
        recvbuf[...] = self.allreduce(np.array(sendbuf))

    def Barrier(self) -> None:
        self.allgather(None)

    barrier = Barrier
