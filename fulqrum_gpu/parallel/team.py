"""Host collectives in which a failure on one rank becomes an error on all of them.

Every collective opens with the same fixed-size sum, whose first entry is a failure flag. A rank
that fails enters that sum with the flag set. It therefore meets the others in whichever collective
they reach next, and all raise together. An interrupt is put off until then, and shared in that way.

Nodes may differ in their processors and libraries, and so in their rounding. Sums are therefore the
same to the bit on all ranks, and whatever else steers the ranks is taken from rank 0.
"""

from __future__ import annotations

import os
import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn, TypeAlias, TypeVar, Union, cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu import interrupts
from fulqrum_gpu.config import timeout_in
from fulqrum_gpu.model.memory import NoHostRoom
from fulqrum_gpu.parallel.copies import free_copy, private_copy
from fulqrum_gpu.parallel.job import guard_mpi_rank, lineage, require_running_mpi, shared_by
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.waiting import Patience, end_job, inside_call, note_collective

if TYPE_CHECKING:
    from mpi4py import MPI

Communicator: TypeAlias = Union["MPI.Intracomm", LocalComm]
_Item = TypeVar("_Item")

_RIDERS = 63  # sums this short travel with the flag
_PIECE = 1 << 24  # elements in one message, since many MPI libraries count in 32 bits
_FORKED = (
    "a forked process cannot take part in its parent's ranks: make this call in the parent, or "
    "load a saved result with comm=LocalComm()"
)
_KEPT_TYPES = (
    NoHostRoom,
    ValueError,
    TypeError,
    MemoryError,
    OSError,
    FloatingPointError,
    KeyboardInterrupt,
)


class Team:
    """The ranks of `comm`, on a private copy of it. Of `config` only the timeout counts."""

    def __init__(self, comm: Communicator, config: object = None) -> None:
        if not hasattr(comm, "Dup"):
            raise ValueError(
                f"comm must be an mpi4py communicator or a LocalComm, not {type(comm).__name__}"
            )
        if not isinstance(comm, LocalComm):
            require_running_mpi()
            if not comm:
                raise ValueError("comm is MPI.COMM_NULL, or has been freed")
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.in_process = isinstance(comm, LocalComm)
        self._pid = os.getpid()
        self._name = ""
        self.comm: Communicator
        timeout = timeout_in(config)
        if self.size > 1 and not self.in_process:
            if lineage.forked_from_mpi:
                raise ValueError(_FORKED)
            guard_mpi_rank()
        with interrupts.deferred():
            if isinstance(comm, LocalComm) or self.size == 1:
                self.comm = local = comm.Dup() if isinstance(comm, LocalComm) else LocalComm()
                local.timeout = timeout
                self.patience = Patience(None, timeout)
            else:
                self.comm, self._name, self.patience = private_copy(comm, self, timeout)

    @property
    def forked(self) -> bool:
        """Whether this process is a child of the one that made the team."""
        return os.getpid() != self._pid

    def require_own(self) -> None:
        """Raise in a forked child, which would wait for ever for the other ranks."""
        if self.size > 1 and self.forked:
            raise ValueError(_FORKED)

    def close(self) -> None:
        """Collective."""
        if not self.forked:
            free_copy(self._name)

    def check(self) -> None:
        """Wait for all ranks; raise if one of them has failed."""
        self.sum(())

    def sum(self, values: ArrayLike) -> np.ndarray:
        """The elementwise sum over the ranks, as a new float64 array."""
        values = np.array(values, dtype=np.float64, order="C")
        if interrupts.noted() and interrupts.in_main_thread():
            raise self.announce(KeyboardInterrupt())
        if self.size == 1:
            return values
        flat = values.reshape(-1)
        head = np.zeros(1 + _RIDERS)
        riders = flat[:_RIDERS]
        head[1 : 1 + riders.size] = riders
        head = self._reduce(head)
        if head[0]:
            raise self._rebuild(self._allgather(None))
        riders[:] = head[1 : 1 + riders.size]
        for start in range(_RIDERS, flat.size, _PIECE):
            flat[start : start + _PIECE] = self._reduce(flat[start : start + _PIECE])
        return values

    def agreed(self, values: ArrayLike) -> np.ndarray:
        """Rank 0's numbers, of which every rank has computed its own, as a new float64 array."""
        return self.sum(np.zeros(np.shape(values)) if self.rank else values)

    def decided(self, decide: Callable[[], _Item]) -> _Item:
        """What `decide` gives on rank 0, which alone calls it. It must not be collective.

        It is for small things. Unlike `broadcast` it polls, and so can name a rank that hangs.
        """
        if isinstance(self.comm, LocalComm):
            return self.broadcast(None if self.rank else decide())
        decision = None if self.rank else decide()
        message = bytearray(b"" if self.rank else pickle.dumps(decision))
        length = int(self.sum(len(message)))
        message = bytearray(length) if self.rank else message
        self.patience.until(self.comm.Ibcast(message).Test)
        return pickle.loads(message) if self.rank else cast(_Item, decision)

    def maximum(self, values: np.ndarray) -> np.ndarray:
        """The elementwise maximum over the ranks of a short array."""
        return np.max(self.gather(np.array(values)), axis=0)

    def gather(self, obj: _Item) -> list[_Item]:
        """Every rank's small object, on every rank."""
        self.check()
        return self._allgather(obj)

    def broadcast(self, obj: _Item | None, root: int = 0) -> _Item:
        """The root's object, of any size, on every rank."""
        self.check()
        if isinstance(self.comm, LocalComm):
            return cast(_Item, self.comm.bcast(obj, root))
        from mpi4py.util import pkl5

        with self.patience.blocked(f"a broadcast from rank {root}"):
            return pkl5.Intracomm(self.comm).bcast(obj, root)

    def require_same(self, facts: Mapping[str, object]) -> None:
        """Raise on every rank if any of the named values differs between ranks."""
        every = self.gather(facts)
        for rank, theirs in enumerate(every):
            if theirs.keys() != every[0].keys():
                raise ValueError(f"ranks 0 and {rank} made different calls; all must make the same")
            for name, value in every[0].items():
                if theirs[name] != value:
                    raise ValueError(
                        f"ranks 0 and {rank} were given different {name} "
                        f"({str(value)[:64]} and {str(theirs[name])[:64]})"
                    )

    def require_same_values(self, arguments: Mapping[str, object]) -> None:
        """The same for a call's arguments, by their names."""
        self.require_same({f"values of {name}": value for name, value in arguments.items()})

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank what is raised inside on any."""
        self.require_own()
        with interrupts.deferred(), inside_call():
            try:
                yield
            except BaseException as error:
                if (shared := self.announce(error)) is not error:
                    raise shared from error
                raise
            self.check()
            if not isinstance(self.comm, LocalComm):
                interrupts.forget_unshared()

    def announce(self, error: BaseException) -> BaseException:
        """Make the other ranks raise `error` from the collective that they enter next.

        Gives what this rank must raise: the same, unless another rank has been interrupted.
        """
        if shared_by(error) >= self.size:
            return error
        head = np.zeros(1 + _RIDERS)
        head[0] = 1.0
        self._reduce(head)
        kind = next((kind for kind in _KEPT_TYPES if isinstance(error, kind)), RuntimeError)
        plain = type(error) is kind or kind in (ValueError, OSError)
        text = str(error) if plain else f"{type(error).__name__}: {error}"
        theirs = self._rebuild(self._allgather((kind, text)))
        error._shared_by = self.size  # type: ignore[attr-defined]
        overruled = isinstance(theirs, KeyboardInterrupt) and kind is not KeyboardInterrupt
        return theirs if overruled else error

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
            end_job(self.comm, cause)
        error._shared_by = self.size  # type: ignore[attr-defined]
        raise error

    def _reduce(self, values: np.ndarray) -> np.ndarray:
        """Summed on rank 0, since MPI's all-reduce may round differently for each rank."""
        total = np.empty_like(values)
        if isinstance(self.comm, LocalComm):
            self.comm.Allreduce(values, total)
        else:
            self.patience.until(self.comm.Ireduce(values, None if self.rank else total).Test)
            self.patience.until(self.comm.Ibcast(total).Test)
        note_collective(self.size)
        return total

    def _allgather(self, obj: _Item) -> list[_Item]:
        with self.patience.blocked("a collective call"):
            return self.comm.allgather(obj)

    def _rebuild(self, reports: list[tuple[type[BaseException], str] | None]) -> BaseException:
        """The first rank's error. An interrupt comes before any, as it must end them all."""
        failures = [(rank, *report) for rank, report in enumerate(reports) if report]
        rank, kind, text = min(failures, key=lambda failure: failure[1] is not KeyboardInterrupt)
        error = kind(f"{text} (on rank {rank})".lstrip())
        error._shared_by = self.size  # type: ignore[attr-defined]
        return error
