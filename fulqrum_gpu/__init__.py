"""Lowest eigenstates of a molecular Hamiltonian on a product of half strings, or on a list.

Importing the package needs no GPU and does not start MPI. Each name is imported when it is first
used, so that the command can take charge of its signals before anything slow.
"""

import importlib
from typing import TYPE_CHECKING

from fulqrum_gpu.parallel import job as _job

if TYPE_CHECKING:
    from fulqrum_gpu.api.full_strs import FullStrsGPUHamiltonian
    from fulqrum_gpu.api.fulqrum import DistributedMPIGPUHamiltonian
    from fulqrum_gpu.api.orbitals import optimize_orbitals
    from fulqrum_gpu.api.pt2 import pt2
    from fulqrum_gpu.api.result import load_result
    from fulqrum_gpu.api.selected_ci import selected_ci
    from fulqrum_gpu.api.solve import solve
    from fulqrum_gpu.api.threaded import GPUHamiltonian
    from fulqrum_gpu.api.tile import TileGPUResidentHamiltonian
    from fulqrum_gpu.config import GpuConfig
    from fulqrum_gpu.eigen.primme import distributed_primme_eigsh
    from fulqrum_gpu.formats.counts import strings_from_counts
    from fulqrum_gpu.formats.determinants import read_determinants
    from fulqrum_gpu.formats.fcidump import read_fcidump
    from fulqrum_gpu.formats.strings import read_strings
    from fulqrum_gpu.formats.writers import write_fcidump, write_strings
    from fulqrum_gpu.log import configure_gpu_logging
    from fulqrum_gpu.methods.extrapolation import extrapolate
    from fulqrum_gpu.model.excitations import extend_strings
    from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
    from fulqrum_gpu.model.spin_completion import spin_complete
    from fulqrum_gpu.parallel.local import LocalComm

__all__ = [
    "DistributedMPIGPUHamiltonian",
    "FullStrsGPUHamiltonian",
    "GPUHamiltonian",
    "GpuConfig",
    "LocalComm",
    "MolecularHamiltonian",
    "TileGPUResidentHamiltonian",
    "configure_gpu_logging",
    "distributed_primme_eigsh",
    "extend_strings",
    "extrapolate",
    "load_result",
    "optimize_orbitals",
    "pt2",
    "read_determinants",
    "read_fcidump",
    "read_strings",
    "selected_ci",
    "solve",
    "spin_complete",
    "strings_from_counts",
    "write_fcidump",
    "write_strings",
]

_MODULES = {
    "DistributedMPIGPUHamiltonian": "api.fulqrum",
    "FullStrsGPUHamiltonian": "api.full_strs",
    "GPUHamiltonian": "api.threaded",
    "GpuConfig": "config",
    "LocalComm": "parallel.local",
    "MolecularHamiltonian": "model.hamiltonian",
    "TileGPUResidentHamiltonian": "api.tile",
    "configure_gpu_logging": "log",
    "distributed_primme_eigsh": "eigen.primme",
    "extend_strings": "model.excitations",
    "extrapolate": "methods.extrapolation",
    "load_result": "api.result",
    "optimize_orbitals": "api.orbitals",
    "pt2": "api.pt2",
    "read_determinants": "formats.determinants",
    "read_fcidump": "formats.fcidump",
    "read_strings": "formats.strings",
    "selected_ci": "api.selected_ci",
    "solve": "api.solve",
    "spin_complete": "model.spin_completion",
    "strings_from_counts": "formats.counts",
    "write_fcidump": "formats.writers",
    "write_strings": "formats.writers",
}

if _job.launched_ranks() > 1:
    _job.abort_on_lone_errors()

if not TYPE_CHECKING:  # or a type checker would pass any misspelt name

    def __getattr__(name: str) -> object:
        if name == "full_strs":
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
