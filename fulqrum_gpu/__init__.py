"""Lowest eigenstates of a molecular Hamiltonian on a product of alpha and beta half strings.

Importing the package needs no GPU and does not start MPI.
"""

from fulqrum_gpu.api.fulqrum import DistributedMPIGPUHamiltonian
from fulqrum_gpu.api.result import load_result
from fulqrum_gpu.api.solve import solve
from fulqrum_gpu.api.threaded import GPUHamiltonian
from fulqrum_gpu.api.tile import TileGPUResidentHamiltonian
from fulqrum_gpu.config import GpuConfig
from fulqrum_gpu.eigen.primme import distributed_primme_eigsh
from fulqrum_gpu.formats.counts import strings_from_counts
from fulqrum_gpu.formats.fcidump import read_fcidump
from fulqrum_gpu.formats.strings import read_strings
from fulqrum_gpu.log import configure_gpu_logging
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.local import LocalComm

__all__ = [
    "DistributedMPIGPUHamiltonian",
    "GPUHamiltonian",
    "GpuConfig",
    "LocalComm",
    "MolecularHamiltonian",
    "TileGPUResidentHamiltonian",
    "configure_gpu_logging",
    "distributed_primme_eigsh",
    "load_result",
    "read_fcidump",
    "read_strings",
    "solve",
    "strings_from_counts",
]
