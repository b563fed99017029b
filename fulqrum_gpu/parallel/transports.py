"""Ways to move contiguous parts of vectors between ranks; nccl.py has one more."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from fulqrum_gpu.devices.base import Array, Device, Mark
from fulqrum_gpu.parallel.team import Team

if TYPE_CHECKING:
    from mpi4py import MPI

#: The most bytes that MPI gets at once. That bounds the host's staging memory, and keeps every
#: count far below 2^31.
PIECE = 1 << 25
_TAG = 0


class Message(NamedTuple):
    """Bytes for one rank, and room for those of another. An empty array does not travel."""

    to: int
    source: Array
    origin: int
    target: Array


class Transport(ABC):
    name: str

    def __init__(self, team: Team, device: Device) -> None:
        self._team = team
        self._device = device

    def reserve(self, n_bytes: int) -> None:  # noqa: B027
        """Allocate what messages of up to this size need, before any rank waits for one."""

    @abstractmethod
    def trade(self, messages: Sequence[Message]) -> None:
        """In order with the other work of the current lane; all at once, or one by one."""

    def complete(self, mark: Mark, peers: Collection[int]) -> None:  # noqa: B027
        """Hold the host until a trade with these ranks, which ends at `mark`, is done."""

    def watching(self, peers: Collection[int]) -> AbstractContextManager[object]:
        """Around the start of any work that a hung rank could hold up, without a time limit."""
        return nullcontext()

    def close(self) -> None:  # noqa: B027
        """Collective. Free communicators and buffers."""


class InProcess(Transport):
    """Threads of one process: the receiver copies straight from the sender's memory."""

    name = "inproc"
    _DATA, _TAKEN = 1, 2

    def trade(self, messages: Sequence[Message]) -> None:
        comm, takers = self._team.comm, [m.to for m in messages if m.source.size]
        self._device.lanes.finish()
        for to, source, _, _ in messages:
            if source.size:
                comm.send(source, to, self._DATA)
        for _, _, origin, target in messages:
            if target.size:
                self._device.copy(cast(Array, comm.recv(source=origin, tag=self._DATA)), target)
                self._device.lanes.finish()
                comm.send(None, origin, self._TAKEN)
        for to in takers:
            comm.recv(source=to, tag=self._TAKEN)


class DirectMpi(Transport):
    """MPI on the arrays themselves, which on a GPU takes a CUDA-aware library."""

    name = "cuda_mpi"

    def trade(self, messages: Sequence[Message]) -> None:
        comm, pieces = cast("MPI.Intracomm", self._team.comm), list(_pieces(messages))
        self._device.lanes.finish()
        posted = [(comm.Irecv(m.target, m.origin, _TAG), m.origin) for m in pieces if m.target.size]
        posted += [(comm.Isend(m.source, m.to, _TAG), m.to) for m in pieces if m.source.size]
        for request, peer in posted:
            self._team.patience.until(request.Test, (peer,))


class HostMpi(DirectMpi):
    """MPI on host memory; a GPU's messages pass through pinned buffers, a piece at a time."""

    name = "host_mpi"
    _staging: np.ndarray | None = None

    def reserve(self, n_bytes: int) -> None:
        n_bytes = min(n_bytes, PIECE)
        if n_bytes and (self._staging is None or self._staging.size < 2 * n_bytes):
            self._staging = self._device.staging(2 * n_bytes, np.uint8)

    def trade(self, messages: Sequence[Message]) -> None:
        if self._staging is None:
            return super().trade(messages)
        outgoing, incoming = self._staging.reshape(2, -1)
        for to, source, origin, target in _pieces(messages):
            sent, got = outgoing[: source.size], incoming[: target.size]
            self._device.copy(source, sent)
            super().trade([Message(to, sent, origin, got)])
            self._device.copy(got, target)

    def close(self) -> None:
        self._staging = None


def _pieces(messages: Sequence[Message]) -> Iterator[Message]:
    for to, source, origin, target in messages:
        for start in range(0, max(source.size, target.size), PIECE):
            yield Message(to, source[start : start + PIECE], origin, target[start : start + PIECE])
