"""Host collectives in which a failure on one rank becomes an error on all of them.

Every collective opens with the same fixed-size sum, whose first entry is a failure flag. A rank
that fails enters that sum with the flag set. It therefore meets the others in whichever collective
they reach next, and all raise together.
"""

from __future__ import annotations

import os
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn, TypeAlias, TypeVar, Union, cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.parallel.local import LocalComm

if TYPE_CHECKING:
    from mpi4py import MPI

Communicator: TypeAlias = Union["MPI.Intracomm", LocalComm]
_Item = TypeVar("_Item")

_RIDERS = 63  # sums this short travel with the flag
_PIECE = 1 << 24  # elements in one message, since many MPI libraries count in 32 bits
_KEPT_TYPES = (ValueError, TypeError, MemoryError, OSError, FloatingPointError, KeyboardInterrupt)


def shared_by(error: BaseException) -> int:
    """How many ranks are known to be raising this error."""
    return getattr(error, "_shared_by", 1)


def wait(*requests: MPI.Request) -> None:
    """Complete MPI requests, giving the core away meanwhile: ranks may outnumber cores."""
    for request in requests:
        while not request.Test():
            os.sched_yield()


class Team:
    """The ranks of `comm`, on a private copy of it."""

    def __init__(self, comm: Communicator) -> None:
        if not hasattr(comm, "Dup"):
            raise ValueError(
                f"comm must be an mpi4py communicator or a LocalComm, not {type(comm).__name__}"
            )
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.in_process = isinstance(comm, LocalComm)
        self.comm: Communicator = comm.Dup() if self.size > 1 else LocalComm()
        self._free = weakref.finalize(self, self.comm.Free)
        self._free.atexit = False

    def close(self) -> None:
        self._free()

    def check(self) -> None:
        """Wait for all ranks; raise if one of them has failed."""
        self.sum(())

    def sum(self, values: ArrayLike) -> np.ndarray:
        """The elementwise sum over the ranks, as a new float64 array."""
        values = np.array(values, dtype=np.float64, order="C")
        if self.size == 1:
            return values
        flat = values.reshape(-1)
        head = np.zeros(1 + _RIDERS)
        riders = flat[:_RIDERS]
        head[1 : 1 + riders.size] = riders
        head = self._reduce(head)
        if head[0]:
            raise self._rebuild(self.comm.allgather(None))
        riders[:] = head[1 : 1 + riders.size]
        for start in range(_RIDERS, flat.size, _PIECE):
            flat[start : start + _PIECE] = self._reduce(flat[start : start + _PIECE])
        return values

    def maximum(self, values: np.ndarray) -> np.ndarray:
        """The elementwise maximum over the ranks of a short array."""
        return np.max(self.gather(np.array(values)), axis=0)

    def gather(self, obj: _Item) -> list[_Item]:
        """Every rank's small object, on every rank."""
        self.check()
        return self.comm.allgather(obj) if self.size > 1 else [obj]

    def broadcast(self, obj: _Item | None, root: int = 0) -> _Item:
        """The root's object, of any size, on every rank."""
        self.check()
        if isinstance(self.comm, LocalComm):
            return cast(_Item, self.comm.bcast(obj, root))
        from mpi4py.util import pkl5

        return pkl5.Intracomm(self.comm).bcast(obj, root)

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raise on every rank if any of the named values differs between ranks."""
        every = self.gather(facts)
        for rank, theirs in enumerate(every):
            for name, value in every[0].items():
                if theirs[name] != value:
                    raise ValueError(
                        f"ranks 0 and {rank} were given different {name} "
                        f"({str(value)[:64]} and {str(theirs[name])[:64]})"
                    )

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank what is raised inside on any."""
        try:
            yield
        except BaseException as error:
            self.announce(error)
            raise
        self.check()

    def announce(self, error: BaseException) -> None:
        """Make the other ranks raise `error` from the collective that they enter next."""
        if shared_by(error) >= self.size:
            return
        head = np.zeros(1 + _RIDERS)
        head[0] = 1.0
        self._reduce(head)
        kind = next((kind for kind in _KEPT_TYPES if isinstance(error, kind)), RuntimeError)
        text = str(error) if type(error) is kind else f"{type(error).__name__}: {error}"
        self.comm.allgather((kind, str(error) if kind is ValueError else text))
        error._shared_by = self.size  # type: ignore[attr-defined]

    def abort(self, error: BaseException) -> NoReturn:
        """End all ranks, after a failure that leaves them no way to meet."""
        cause = f"rank {self.rank} failed during an exchange: {type(error).__name__}: {error}"
        if isinstance(self.comm, LocalComm):
            if self.in_process:
                self.comm.fail(cause)
        else:
            if isinstance(error, KeyboardInterrupt):
                cause = f"rank {self.rank} was interrupted, perhaps because another one died"
            else:
                traceback.print_exception(error)
            print(f"fulqrum_gpu: {cause}", file=sys.stderr, flush=True)
            self.comm.Abort(1)
        error._shared_by = self.size  # type: ignore[attr-defined]
        raise error

    def _reduce(self, values: np.ndarray) -> np.ndarray:
        total = np.empty_like(values)
        if isinstance(self.comm, LocalComm):
            self.comm.Allreduce(values, total)
        else:
            wait(self.comm.Iallreduce(values, total))
        return total

    def _rebuild(self, reports: list[tuple[type[BaseException], str] | None]) -> BaseException:
        rank, (kind, text) = next((r, report) for r, report in enumerate(reports) if report)
        error = kind(f"{text} (on rank {rank})")
        error._shared_by = self.size  # type: ignore[attr-defined]
        return error
