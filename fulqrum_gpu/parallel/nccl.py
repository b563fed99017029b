"""NCCL as a transport.

The ranks of a node must destroy a communicator together, and CuPy destroys one when it is
collected. So the same ranks on the same GPUs share one, which goes only when all that have used it
have been closed. A loop that never closes its results then needs no more than that one.
"""

import ctypes
import os
import socket
import threading
import warnings
from collections.abc import Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from fulqrum_gpu.devices.base import Mark
from fulqrum_gpu.devices.cuda_memory import address
from fulqrum_gpu.parallel.placement import Placement
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import Message, Transport
from fulqrum_gpu.parallel.trial import greet

if TYPE_CHECKING:
    from cupy.cuda.nccl import NcclCommunicator


def nccl_module() -> ModuleType:
    """CuPy's NCCL bindings; ImportError if they cannot be loaded."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from cupy.cuda import nccl
    if not nccl.available:
        raise ImportError("libnccl.so.2 was not found; install the cuda12 or cuda13 extra")
    return nccl


@dataclass
class _Shared:
    comm: "NcclCommunicator"
    users: int = 0  # that have not been closed


_shared: dict[Hashable, _Shared] = {}


class Nccl(Transport):
    """On the exchange stream, with one launch for each trade."""

    name = "nccl"

    def __init__(self, team: Team, placement: Placement) -> None:
        super().__init__(team, placement.device)
        self._nccl = nccl_module()
        place = socket.gethostname(), os.getpid(), threading.get_ident(), placement.card
        self._key = team.rank, *team.gather(place)
        if all(team.gather(self._key in _shared)):
            self._shared = _shared[self._key]
        else:
            self._connect(placement)
            _shared[self._key] = self._shared
        self._shared.users += 1

    def _connect(self, placement: Placement) -> None:
        """NCCL connects two ranks at their first message, so some are sent at once."""
        team = self._team
        identity = team.decided(self._nccl.get_unique_id)
        try:
            with team.patience.blocked("the start of NCCL"):
                self._shared = _Shared(self._nccl.NcclCommunicator(team.size, identity, team.rank))
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._shared.comm))  # Python's exit too
            greet(team, self._device, self, placement.nodes)
        except Exception as error:  # the other ranks may be waiting inside NCCL
            team.abort(
                RuntimeError(
                    f"NCCL did not start ({error}). Under Slurm, each task must see all GPUs of "
                    "its node: use --gpu-bind=none, or add --gres-flags=allow-task-sharing. "
                    "NCCL_DEBUG=WARN says more, and FQ_DIST_BACKEND=host_mpi does without NCCL"
                )
            )

    def trade(self, messages: Sequence[Message]) -> None:
        stream, kind = self._device.xp.cuda.get_current_stream().ptr, self._nccl.NCCL_UINT8
        comm = self._shared.comm
        self._nccl.groupStart()
        for to, source, origin, target in messages:
            if source.size:
                comm.send(address(source), source.nbytes, kind, to, stream)
            if target.size:
                comm.recv(address(target), target.nbytes, kind, origin, stream)
        self._nccl.groupEnd()

    def complete(self, mark: Mark, peers: Collection[int]) -> None:
        """It polls, since after an error in the network the stream never ends."""

        def done() -> bool:
            reached = self._device.lanes.reached(mark)
            self._shared.comm.check_async_error()
            return reached

        try:
            self._team.patience.until(done, peers)
        except Exception:
            if self._team.in_process:  # else the whole job ends
                _shared.pop(self._key, None)
                self._shared.comm.abort()
            raise

    def watching(self, peers: Collection[int]) -> AbstractContextManager[object]:
        what = "a transfer" if peers else "a launch behind a transfer"
        return self._team.patience.blocked(what, peers)

    def close(self) -> None:
        self._shared.users -= 1
        if not self._shared.users:
            _shared.pop(self._key, None)
            with self._team.patience.blocked("the closing of NCCL"):
                self._shared.comm.destroy()
