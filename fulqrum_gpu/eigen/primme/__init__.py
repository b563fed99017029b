"""The PRIMME eigensolver library, driven through its C interface."""

from fulqrum_gpu.eigen.primme.eigsh import distributed_primme_eigsh
from fulqrum_gpu.eigen.primme.library import primme_status
from fulqrum_gpu.eigen.primme.run import primme_vectors, run_primme, run_primme_on_host

__all__ = [
    "distributed_primme_eigsh",
    "primme_status",
    "primme_vectors",
    "run_primme",
    "run_primme_on_host",
]
