"""Choosing the transport."""

import ctypes
import os

from fulqrum_gpu.log import log, size_text
from fulqrum_gpu.parallel.nccl import Nccl, nccl_module
from fulqrum_gpu.parallel.placement import Placement
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import DirectMpi, HostMpi, InProcess, Transport
from fulqrum_gpu.parallel.trial import bandwidth
from fulqrum_gpu.parallel.world import mpi_library

_SLOWER = 2.0  # than MPI between nodes, at which NCCL's speed inside them no longer pays


def mpi_is_cuda_aware() -> bool:
    from mpi4py import MPI

    if "1" in (os.environ.get("MPICH_GPU_SUPPORT_ENABLED"), os.environ.get("MV2_USE_CUDA")):
        vendor = MPI.Get_library_version()
        if "CRAY" in vendor or "MVAPICH" in vendor:  # these have no query, only the switch
            return True
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def _obstacle(name: str, team: Team, placement: Placement, cards: list[str]) -> str | None:
    """Why this rank cannot use the transport."""
    if name == "inproc":
        return None if team.in_process or team.size == 1 else "the ranks are separate processes"
    if name != "nccl" and team.in_process and (team.size > 1 or name == "cuda_mpi"):
        return "the communicator is a LocalComm, not MPI"
    if name == "host_mpi":
        return None
    if placement.device.name != "gpu":
        return "the device is the CPU"
    if name == "cuda_mpi":
        return None if mpi_is_cuda_aware() else f"{mpi_library()} is not CUDA-aware"
    try:
        nccl_module()
    except ImportError as error:
        return f"NCCL cannot be loaded: {error}"
    if placement.is_mig and team.size > 1:
        return "a GPU is a MIG instance, which NCCL does not support"
    return "ranks share a GPU, which NCCL refuses" if len(set(cards)) < len(cards) else None


def open_transport(wanted: str, team: Team, placement: Placement) -> tuple[Transport, str]:
    """Collective, on the rank's device. The transport, and the reason for it."""
    device = placement.device
    if wanted == "auto" and (team.in_process or team.size == 1):
        reason = "one rank" if team.size == 1 else "the ranks are threads of one process"
        return InProcess(team, device), reason
    # NCCL takes ranks with different NCCL_HOSTIDs to be on different nodes.
    cards = team.gather(f"{placement.card} {os.environ.get('NCCL_HOSTID')}")
    name = "nccl" if wanted == "auto" else wanted
    obstacle = next(filter(None, team.gather(_obstacle(name, team, placement, cards))), None)
    if obstacle is not None and wanted != "auto":
        raise ValueError(f"the {wanted} backend cannot work here: {obstacle}")
    if obstacle is not None:
        return HostMpi(team, device), f"not NCCL, because {obstacle}"
    if wanted == "auto":
        return _faster(Nccl(team, placement), HostMpi(team, device), team, placement)
    if wanted == "nccl":
        return Nccl(team, placement), "asked for"
    kinds = {kind.name: kind for kind in (InProcess, DirectMpi, HostMpi)}
    return kinds[wanted](team, device), "asked for"


def _faster(nccl: Nccl, mpi: HostMpi, team: Team, placement: Placement) -> tuple[Transport, str]:
    """Without its plugin for the network, NCCL falls back to TCP and does not say so."""
    device, nodes = placement.device, placement.nodes
    ours, theirs = (bandwidth(team, device, each, nodes, between=True) for each in (nccl, mpi))
    if ours is None or theirs is None or theirs < _SLOWER * ours:
        mpi.close()
        return nccl, "every rank has NCCL and a GPU"
    nccl.close()
    reason = (
        f"not NCCL, because between nodes it carried {size_text(int(ours))}/s and MPI "
        f"{size_text(int(theirs))}/s; on Slingshot or EFA, NCCL needs the aws-ofi-nccl plugin"
    )
    if team.rank == 0:
        log.warning("the backend is host_mpi and %s", reason)
    return mpi, reason
