"""NCCL's ways of failing, on a stand-in that carries the messages between threads."""

import ctypes
import gc
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from reference import on_ranks

from fulqrum_gpu.devices.cpu import CpuDevice, CpuLanes
from fulqrum_gpu.model.memory import HostShare
from fulqrum_gpu.parallel import backends, nccl, trial
from fulqrum_gpu.parallel.placement import Placement
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import InProcess, Message
from fulqrum_gpu.tables.workers import Workers


class Library:
    """With CuPy's names. A communicator that is collected is destroyed, as there."""

    NCCL_UINT8 = 1

    def __init__(self):
        self.events, self.here = [], threading.local()
        self.lazy_error = self.network_error = None
        self.delay = 0.0
        library = self

        class Communicator:
            def __init__(self, *_):
                library.events.append("made")

            def send(self, address, count, _kind, to, _stream):
                library.here.team.comm.send(ctypes.string_at(address, count), to, 7)

            def recv(self, address, count, _kind, origin, _stream):
                library.here.receives.append((address, count, origin))

            def check_async_error(self):
                if library.network_error:
                    raise RuntimeError(library.network_error)

            def abort(self):
                library.events.append("aborted")

            def destroy(self):
                library.events.append("destroyed")

            __del__ = destroy

        self.NcclCommunicator = Communicator

    def get_unique_id(self):
        return b"id"

    def groupStart(self):
        self.here.receives = []

    def groupEnd(self):
        if self.lazy_error and self.here.team.rank == 1:
            raise RuntimeError(self.lazy_error)
        time.sleep(self.delay)
        for address, count, origin in self.here.receives:
            ctypes.memmove(address, self.here.team.comm.recv(source=origin, tag=7), count)

    def seat(self, comm, nodes=((0, 1, 2),), description="A100"):
        """A team, and a CPU that poses as its GPU."""
        self.here.team = team = Team(comm)
        workers, memory = Workers(1), HostShare(0.9, 1, 1)
        device = CpuDevice(workers, memory)
        stream = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=0))
        device.xp = SimpleNamespace(cuda=stream, zeros=np.zeros)
        device.name, device.description = "gpu", description
        return team, Placement(device, workers, "", f"card {team.rank}", 1, nodes, memory)


@pytest.fixture
def library(monkeypatch):
    found = Library()
    for module in (nccl, backends):
        monkeypatch.setattr(module, "nccl_module", lambda: found)
    monkeypatch.setattr(nccl, "_shared", {})
    monkeypatch.setattr(trial, "_BYTES", 64)
    return found


def test_only_the_last_explicit_close_destroys_a_communicator(library):
    def run(comm):
        team, placement = library.seat(comm)
        first, second = (nccl.Nccl(team, placement) for _ in range(2))
        first.close()
        team.check()
        assert library.events == ["made"] * 3
        team.check()
        second.close()

    on_ranks(3, run)
    assert library.events == ["made"] * 3 + ["destroyed"] * 3


def test_unclosed_transports_share_one_that_no_collection_destroys(library):
    def run(comm):
        team, placement = library.seat(comm)
        for _ in range(20):
            nccl.Nccl(team, placement)

    on_ranks(3, run)
    nccl._shared.clear()  # as when Python exits
    gc.collect()
    assert library.events == ["made"] * 3


def test_a_peer_that_slurm_hides_is_found_at_the_start(library):
    library.lazy_error = "invalid device ordinal"

    def run(comm):
        team, placement = library.seat(comm)
        remedy = r"invalid device.*gpu-bind=none.*allow-task-sharing"
        with pytest.raises(RuntimeError, match=remedy), team.together():
            nccl.Nccl(team, placement)

    on_ranks(3, run)


@pytest.mark.parametrize(
    ("error", "cause"), [("remote error", "remote error"), (None, "no progress.*with ranks 1-2")]
)
def test_a_transfer_that_never_ends_is_aborted(library, monkeypatch, error, cause):
    monkeypatch.setenv("FQ_TIMEOUT", "0.1")

    def run(comm):
        transport = nccl.Nccl(*library.seat(comm))
        comm.Barrier()
        if comm.rank == 0:
            library.network_error = error
            monkeypatch.setattr(CpuLanes, "reached", lambda *_: False)
            with pytest.raises((RuntimeError, TimeoutError), match=cause):
                transport.complete(0.0, {1, 2})

    on_ranks(3, run)
    assert library.events[-1] == "aborted"


def test_a_batch_is_one_group(library):
    def run(comm):
        transport, got = nccl.Nccl(*library.seat(comm)), np.zeros((2, 1), np.uint8)
        own, rank = np.array([10 + comm.rank], np.uint8), comm.rank
        transport.trade([Message((rank + d) % 3, own, (rank - d) % 3, got[d - 1]) for d in (1, 2)])
        return got.ravel().tolist(), len(library.here.receives)

    assert on_ranks(3, run) == [([12, 11], 2), ([10, 12], 2), ([11, 10], 2)]


class PosingAsMpi(InProcess):
    name = "host_mpi"
    delay = 0.0

    def trade(self, messages):
        time.sleep(self.delay)
        super().trade(messages)


def opened(library, monkeypatch, wanted="auto", **seat):
    monkeypatch.setattr(backends, "HostMpi", PosingAsMpi)

    def run(comm):
        team, placement = library.seat(comm, **seat)
        team.in_process = False
        transport, reason = backends.open_transport(wanted, team, placement)
        return transport.name, reason

    (found,) = set(on_ranks(3, run))
    return found


def test_nccl_on_tcp_gives_way_to_a_faster_mpi(library, monkeypatch):
    library.delay, apart = 0.1, ((0, 1), (2,))
    name, reason = opened(library, monkeypatch, nodes=apart)
    assert name == "host_mpi" and "aws-ofi-nccl" in reason and "destroyed" in library.events
    assert opened(library, monkeypatch, "nccl", nodes=apart)[0] == "nccl"
    library.delay = 0.0
    monkeypatch.setattr(PosingAsMpi, "delay", 0.1)
    assert opened(library, monkeypatch, nodes=apart)[0] == "nccl"


@pytest.mark.parametrize(
    ("description", "mask"), [("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "0"), ("A100", "MIG-4a1c")]
)
def test_mig_instances_take_host_mpi(library, monkeypatch, description, mask):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    name, reason = opened(library, monkeypatch, description=description)
    assert name == "host_mpi" and "MIG" in reason and not library.events
    with pytest.raises(ValueError, match="MIG instance"):
        opened(library, monkeypatch, "nccl", description=description)
