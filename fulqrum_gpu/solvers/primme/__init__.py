"""The PRIMME eigensolver library, driven through its C interface."""

from fulqrum_gpu.solvers.primme.eigsh import distributed_primme_eigsh
from fulqrum_gpu.solvers.primme.library import primme_status
from fulqrum_gpu.solvers.primme.run import primme_vectors, run_primme

__all__ = ["distributed_primme_eigsh", "primme_status", "primme_vectors", "run_primme"]
