"""Ways to move one contiguous part of a vector between two ranks."""

import ctypes
import os
import warnings
from abc import ABC, abstractmethod
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from fulqrum_gpu.devices.base import Array, Device
from fulqrum_gpu.devices.cuda_memory import address
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.world import mpi_library

if TYPE_CHECKING:
    from mpi4py import MPI


class Transport(ABC):
    name: str

    def __init__(self, team: Team, device: Device) -> None:
        self._team = team
        self._device = device

    def reserve(self, n_bytes: int) -> None:  # noqa: B027
        """Allocate what messages of up to this size need, before any rank waits for one."""

    @abstractmethod
    def swap(self, to: int, source: Array, origin: int, target: Array) -> None:
        """Send and receive two arrays of bytes, in order with the other work of the current lane.

        An empty array is not sent, and not waited for.
        """

    def close(self) -> None:  # noqa: B027
        """Free communicators and buffers."""


class InProcess(Transport):
    """Threads of one process: the receiver copies straight from the sender's memory."""

    name = "inproc"
    _DATA, _TAKEN = 1, 2

    def swap(self, to: int, source: Array, origin: int, target: Array) -> None:
        comm = self._team.comm
        if source.size:
            self._device.lanes.finish()
            comm.send(source, to, self._DATA)
        if target.size:
            self._device.copy(cast(Array, comm.recv(source=origin, tag=self._DATA)), target)
            self._device.lanes.finish()
            comm.send(None, origin, self._TAKEN)
        if source.size:
            comm.recv(source=to, tag=self._TAKEN)


class DirectMpi(Transport):
    """MPI on the arrays themselves, which on a GPU takes a CUDA-aware library."""

    name = "cuda_mpi"

    def swap(self, to: int, source: Array, origin: int, target: Array) -> None:
        comm = cast("MPI.Intracomm", self._team.comm)
        self._device.lanes.finish()
        requests = []
        if target.size:
            requests.append(comm.Irecv(target, origin, 0))
        if source.size:
            requests.append(comm.Isend(source, to))
        self._team.patience.complete(*requests, peers=(to, origin))


class HostMpi(DirectMpi):
    """MPI on host memory; a GPU's messages pass through pinned buffers."""

    name = "host_mpi"
    _staging: np.ndarray | None = None

    def reserve(self, n_bytes: int) -> None:
        if n_bytes and (self._staging is None or self._staging.size < 2 * n_bytes):
            self._staging = self._device.staging(2 * n_bytes, np.uint8)

    def swap(self, to: int, source: Array, origin: int, target: Array) -> None:
        if self._staging is None:
            return super().swap(to, source, origin, target)
        outgoing, incoming = self._staging.reshape(2, -1)
        sent, got = outgoing[: source.size], incoming[: target.size]
        self._device.copy(source, sent)
        super().swap(to, sent, origin, got)
        self._device.copy(got, target)

    def close(self) -> None:
        self._staging = None


class Nccl(Transport):
    """NCCL on the exchange stream; the host never waits."""

    name = "nccl"

    def __init__(self, team: Team, device: Device) -> None:
        super().__init__(team, device)
        self._nccl = nccl = nccl_module()
        identity = team.broadcast(nccl.get_unique_id() if team.rank == 0 else None)
        try:
            self._comm = nccl.NcclCommunicator(team.size, identity, team.rank)
        except Exception as error:  # the other ranks may be waiting inside NCCL
            team.abort(
                RuntimeError(
                    f"NCCL did not start ({error}). NCCL_DEBUG=WARN says more, and "
                    "FQ_DIST_BACKEND=host_mpi does without it"
                )
            )

    def swap(self, to: int, source: Array, origin: int, target: Array) -> None:
        stream, kind = self._device.xp.cuda.get_current_stream().ptr, self._nccl.NCCL_UINT8
        self._nccl.groupStart()
        if source.size:
            self._comm.send(address(source), source.nbytes, kind, to, stream)
        if target.size:
            self._comm.recv(address(target), target.nbytes, kind, origin, stream)
        self._nccl.groupEnd()

    def close(self) -> None:
        self._comm.destroy()


def nccl_module() -> ModuleType:
    """CuPy's NCCL bindings; ImportError if they cannot be loaded."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from cupy.cuda import nccl
    if not nccl.available:
        raise ImportError("libnccl.so.2 was not found; install the cuda12 or cuda13 extra")
    return nccl


def mpi_is_cuda_aware() -> bool:
    from mpi4py import MPI

    if "1" in (os.environ.get("MPICH_GPU_SUPPORT_ENABLED"), os.environ.get("MV2_USE_CUDA")):
        vendor = MPI.Get_library_version()
        if "CRAY" in vendor or "MVAPICH" in vendor:  # these have no query, only the switch
            return True
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def _obstacle(name: str, team: Team, device: Device, cards: list[str]) -> str | None:
    """Why this rank cannot use the transport."""
    if name == "inproc":
        return None if team.in_process or team.size == 1 else "the ranks are separate processes"
    if name != "nccl" and team.in_process and (team.size > 1 or name == "cuda_mpi"):
        return "the communicator is a LocalComm, not MPI"
    if name == "host_mpi":
        return None
    if device.name != "gpu":
        return "the device is the CPU"
    if name == "cuda_mpi":
        return None if mpi_is_cuda_aware() else f"{mpi_library()} is not CUDA-aware"
    try:
        nccl_module()
    except ImportError as error:
        return f"NCCL cannot be loaded: {error}"
    return "ranks share a GPU, which NCCL refuses" if len(set(cards)) < len(cards) else None


def choose_transport(wanted: str, team: Team, device: Device, card: str) -> tuple[str, str]:
    """The transport's name and the reason for it; `card` identifies this rank's GPU."""
    if wanted == "auto" and (team.in_process or team.size == 1):
        return "inproc", "one rank" if team.size == 1 else "the ranks are threads of one process"
    # NCCL takes ranks with different NCCL_HOSTIDs to be on different nodes.
    cards = team.gather(f"{card} {os.environ.get('NCCL_HOSTID')}")
    name = "nccl" if wanted == "auto" else wanted
    obstacle = next(filter(None, team.gather(_obstacle(name, team, device, cards))), None)
    if obstacle is None:
        return name, "every rank has NCCL and a GPU" if wanted == "auto" else "asked for"
    if wanted == "auto":
        return "host_mpi", f"not NCCL, because {obstacle}"
    raise ValueError(f"the {wanted} backend cannot work here: {obstacle}")


TRANSPORTS = {kind.name: kind for kind in (InProcess, DirectMpi, HostMpi, Nccl)}
