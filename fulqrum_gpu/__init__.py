"""Lowest eigenstates of a molecular Hamiltonian on a product of alpha and beta half strings.

Importing the package needs no GPU and does not start MPI.
"""

from fulqrum_gpu.config import GpuConfig
from fulqrum_gpu.log import configure_gpu_logging
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operator.threaded import GPUHamiltonian
from fulqrum_gpu.operator.tile import TileGPUResidentHamiltonian
from fulqrum_gpu.parallel.local import LocalComm
