"""One face for the operators that `distributed_primme_eigsh` accepts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from fulqrum_gpu.eigen.primme.device import ITEM, slab_rows
from fulqrum_gpu.eigen.primme.driver import Method, check_local_size
from fulqrum_gpu.eigen.primme.library import primme_status
from fulqrum_gpu.operators.list_operator import ListOperator
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.team import Team

_INNER_VECTORS = 6  # for each vector of a block, in the methods that have an inner solver


class Operand:
    """This package's operator, any object with `matvec_local`, or a matrix as one rank."""

    def __init__(self, operator: Any) -> None:
        self.distributed = hasattr(operator, "matvec_local")
        if not self.distributed:
            from scipy.sparse.linalg import aslinearoperator  # slow to import

            try:
                operator = aslinearoperator(operator)
            except TypeError:
                raise ValueError(
                    "H must have matvec_local, or be a matrix or a LinearOperator, "
                    f"not {type(operator).__name__}"
                ) from None
        self.operator = operator
        self.native = hasattr(operator, "_runtime")
        inner = getattr(operator, "_operator", None)
        #: H on the list of determinants, if it is this package's operator on one.
        self.on_list = inner if isinstance(inner, ListOperator) else None
        comm = getattr(operator, "comm", None) if self.distributed else None
        self.team: Team = (
            operator._runtime.team if self.native else Team(LocalComm() if comm is None else comm)
        )

    def close(self) -> None:
        if not self.native:
            self.team.close()

    def measure(self) -> None:
        """Check the shape, and find `n`, `n_local` and this rank's offset. Collective."""
        shape = tuple(self.operator.shape)
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"H must be square, not of shape {shape}")
        if np.dtype(getattr(self.operator, "dtype", float)).kind == "c":
            raise ValueError("H must be real")
        self.n = int(shape[0])
        self.n_local = int(self.operator.n_local) if self.distributed else self.n
        check_local_size(self.n_local)
        sizes = self.team.gather(self.n_local)
        if sum(sizes) != self.n:
            raise ValueError(f"the ranks hold {sum(sizes)} elements, but H has dimension {self.n}")
        self._offset = sum(sizes[: self.team.rank])

    def places(self, local: np.ndarray) -> np.ndarray:
        """Positions in the whole vector; blocks of unknown layout follow one another."""
        if not hasattr(self.operator, "alpha_range"):
            return local + self._offset
        (first, stop), top = self.operator.alpha_range, self.operator.beta_range[0]
        beta, alpha = np.divmod(local, max(stop - first, 1))
        return (top + beta) * len(self.operator.alpha_strings) + first + alpha

    @contextmanager
    def activate(self) -> Iterator[None]:
        """On the operator's GPU, and with BLAS held to this rank's share of the cores."""
        with ExitStack() as stack:
            if self.native:
                runtime = self.operator._runtime
                stack.enter_context(runtime.device.activate())
                stack.enter_context(runtime.limiting_blas(self.operator.n_local))
            yield

    def apply(self, x: Any, y: Any) -> None:
        if self.native:
            self.operator.matvec_local(x, out=y)
        elif self.distributed:
            self.team.check()  # its own collectives would not hear of a failure elsewhere
            y[...] = self.operator.matvec_local(x)
        else:
            y[...] = self.operator.matvec(x)

    def gpu_obstacle(self, method: Method, rows: int, check_memory: bool) -> str | None:
        """Why this rank cannot keep the basis on a GPU, or None."""
        if not getattr(self.operator, "supports_device_matvec", False):
            return "the operator does not multiply vectors on a GPU"
        if (status := primme_status(gpu=True)) or not check_memory:
            return status
        slab = min(slab_rows(self.n_local, method.basis), self.n_local)
        vectors = 2 * method.basis + rows + 2 + _INNER_VECTORS * method.block
        needed = ITEM * (vectors * self.n_local + 2 * method.basis * slab)
        if needed > (free := self._free_bytes()):
            return f"it needs {needed / 2**30:.1f} GiB and {free / 2**30:.1f} GiB are free"
        return None

    def _free_bytes(self) -> int:
        if self.native:
            return (
                self.operator._runtime.device.free_bytes() - self.operator.predicted_hbm_split()[1]
            )
        import cupy

        return cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes()

    def host_array(self, name: str, value: Any, dimensions: tuple[int, ...]) -> np.ndarray:
        """A checked, real host array whose first axis is this rank's block."""
        array = np.asarray(value.get() if hasattr(value, "__cuda_array_interface__") else value)
        if array.dtype.kind not in "fiu":
            raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
        if array.ndim not in dimensions or len(array) != self.n_local:
            raise ValueError(
                f"{name} has shape {array.shape}, but this rank holds {self.n_local} elements"
            )
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds non-finite numbers")
        return array.astype(np.float64, copy=False)
