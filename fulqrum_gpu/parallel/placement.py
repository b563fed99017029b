"""Which node, cores and GPU each rank has."""

import importlib.util
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fulqrum_gpu.compiling import prepare_cupy_cache
from fulqrum_gpu.config import GpuConfig
from fulqrum_gpu.devices.base import Device
from fulqrum_gpu.devices.cpu import CpuDevice
from fulqrum_gpu.devices.cuda import CudaDevice
from fulqrum_gpu.devices.cuda_driver import cuda_major, driver_version
from fulqrum_gpu.log import log
from fulqrum_gpu.model.memory import HostShare, prepare_for_limits
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.tables.workers import Workers


class Seat(NamedTuple):
    """What one rank sees."""

    host: str
    cores: frozenset[int]
    cards: tuple[str, ...]  # the visible GPUs, by bus address
    no_gpu: str | None  # why there is none


@dataclass(frozen=True)
class Placement:
    device: Device
    workers: Workers
    reason: str
    card: str  # names this rank's GPU among those of all nodes
    sharers: int  # ranks that use this GPU, or this node's memory
    nodes: list[list[int]]
    host: HostShare

    @property
    def is_mig(self) -> bool:
        """Whether the GPU is an instance, which is a part of a card."""
        return self.device.name == "gpu" and (_mig_mask() != "" or "MIG" in self.device.description)


def _mig_mask() -> str:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return mask if mask.startswith("MIG") else ""


def visible_cards() -> tuple[tuple[str, ...], str | None]:
    """The GPUs that CUDA_VISIBLE_DEVICES and the scheduler leave, or why there are none."""
    driver = driver_version()
    if driver is None:
        return (), "there is no NVIDIA driver"
    if importlib.util.find_spec("cupy") is not None:
        prepare_cupy_cache()
    try:
        import cupy
    except ImportError as error:
        cause = "not installed" if error.name == "cupy" else f"broken ({str(error).strip()})"
        return (), f"CuPy is {cause}; install the cuda{cuda_major(driver)} extra"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return (), f"CUDA finds no usable GPU ({error})"
    instance = _mig_mask()  # instances share their card's address
    cards = tuple(cupy.cuda.Device(gpu).pci_bus_id + instance for gpu in range(count))
    return cards, None if cards else "CUDA finds no GPU"


def pick_gpu(seats: Sequence[Seat], rank: int, gpu_ids: Sequence[int] | None) -> int:
    """Ranks of a node that see the same GPUs take them, or `gpu_ids`, in turn."""
    seat = seats[rank]
    place = sum((other.host, other.cards) == (seat.host, seat.cards) for other in seats[:rank])
    gpu = place % len(seat.cards) if gpu_ids is None else gpu_ids[place % len(gpu_ids)]
    if gpu >= len(seat.cards):
        raise ValueError(f"gpu_ids names GPU {gpu}, but {seat.host} shows {len(seat.cards)}")
    return int(gpu)


def share_of_cores(seats: Sequence[Seat], rank: int) -> int:
    """A core that several ranks may run on counts in part for each."""
    seat = seats[rank]
    near = [other.cores for other in seats if other.host == seat.host]
    return max(1, int(sum(1 / sum(core in cores for cores in near) for core in seat.cores) + 1e-9))


def nodes_of(ranks: int, per_node: int) -> list[range]:
    """The ranks of each node, where so many in a row count as one."""
    return [range(ranks)[start : start + per_node] for start in range(0, ranks, per_node)]


def place(team: Team, device: str, gpu_ids: Sequence[int] | None, config: GpuConfig) -> Placement:
    """Collective."""
    prepare_for_limits()
    cards, no_gpu = ((), "asked for") if device == "cpu" else visible_cards()
    seat = Seat(socket.gethostname(), frozenset(os.sched_getaffinity(0)), cards, no_gpu)
    seats: list[Seat] = team.gather(seat)
    hosts = list(dict.fromkeys(other.host for other in seats))
    nodes = [[r for r, other in enumerate(seats) if other.host == host] for host in hosts]
    workers = Workers(config.build_threads or share_of_cores(seats, team.rank))
    without = [rank for rank, other in enumerate(seats) if not other.cards]
    if without and device != "cpu":
        reason = seats[without[0]].no_gpu
        if device == "gpu" or gpu_ids is not None:
            raise ValueError(f"a GPU was asked for, but on rank {without[0]} {reason}")
        if len(without) < team.size:
            raise ValueError(
                f"some ranks have a GPU, but on rank {without[0]} {reason}; give every rank one, "
                'or use device="cpu"'
            )
        if team.rank == 0 and driver_version() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            log.warning("running on the CPU although there is an NVIDIA driver: %s", reason)
    sharers = len(nodes[hosts.index(seat.host)])
    memory = HostShare(config.memory_fraction, sharers, team.size if team.in_process else 1)
    if without:
        cpu = CpuDevice(workers, memory)
        return Placement(cpu, workers, str(no_gpu), seat.host, sharers, nodes, memory)
    gpu = pick_gpu(seats, team.rank, gpu_ids)
    card = f"{cards[gpu]} of {seat.host}"
    sharing = [rank for rank, other in enumerate(team.gather(card)) if other == card]
    if len(sharing) > 1 and team.rank == sharing[0]:
        log.warning("ranks %s share GPU %s, and divide its memory and its time", sharing, card)
    cuda = CudaDevice(gpu, config.kernels, config.memory_fraction / len(sharing))
    reason = "asked for" if device == "gpu" else "every rank has a GPU"
    return Placement(cuda, workers, reason, card, len(sharing), nodes, memory)
