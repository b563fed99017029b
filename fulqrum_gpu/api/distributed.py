"""What the public operators have in common."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from fulqrum_gpu.api.vectors import (
    checked_output,
    checked_vector,
    differs_between_ranks,
    to_device,
)
from fulqrum_gpu.devices.base import DOUBLE, Array, is_cupy
from fulqrum_gpu.log import size_text
from fulqrum_gpu.operators.density import Rdms, density_matrices
from fulqrum_gpu.operators.kinds import AnyOperator, state_of
from fulqrum_gpu.operators.plan import DoesNotFit

_VECTORS = 2  # of a product: its input and its output


class SymmetricOperator(LinearOperator):
    """A real symmetric operator that holds resources until it is closed."""

    def _product(self, vector: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _matvec(self, x: np.ndarray) -> np.ndarray:
        x = np.asarray(x).ravel()
        if np.iscomplexobj(x):
            return self._product(x.real) + 1j * self._product(x.imag)
        return self._product(x)

    def _adjoint(self) -> Self:
        return self

    _transpose = _adjoint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class DistributedOperator(SymmetricOperator):
    """H on vectors of which each rank has a block, of the shape `block_shape`."""

    def __init__(self, operator: AnyOperator, block_shape: tuple[int, ...]) -> None:
        storage = operator.source
        super().__init__(DOUBLE, (storage.dimension, storage.dimension))
        self._operator = operator
        self._runtime = runtime = storage.runtime
        self._block_shape = block_shape
        self._differed = False
        self.comm = runtime.comm
        self.backend_name = runtime.backend
        self.n_local = storage.size
        self.supports_device_matvec = runtime.device.name == "gpu"
        #: Seconds of each phase of the set-up, and the total.
        self.construction_timing = {**runtime.seconds, "total": sum(runtime.seconds.values())}
        #: Seconds of the last product (wall, compute, exchange and each term) and bytes moved.
        self.last_timing: dict[str, float] = {}

    def scatter(self, v: ArrayLike) -> Array:
        raise NotImplementedError

    def gather(self, v_local: ArrayLike) -> np.ndarray:
        raise NotImplementedError

    def matvec_local(self, v_local: ArrayLike, out: Array | None = None) -> Array:
        """This rank's block of H v. NumPy in, NumPy out; CuPy in, CuPy out, with no host copy."""
        device = self._runtime.device
        with self._runtime.active():
            vector = checked_vector(v_local, self._block_shape)
            x = to_device(device, vector)
            direct = out is not None and checked_output(device, out, vector, self._block_shape)
            y = out.reshape(-1) if out is not None and direct else self._operator.source.empty()
            self._operator.apply(x, y)
            self.last_timing = self._runtime.executor.timing
            y = y if is_cupy(vector) else device.to_host(y)
            if out is not None and not direct:
                out[...] = y.reshape(out.shape)
        return y.reshape(vector.shape) if out is None else out

    def matvec(self, x: ArrayLike) -> np.ndarray:
        with self._runtime.active():  # so that SciPy's own refusals reach every rank
            return super().matvec(x)

    def matmat(self, X: ArrayLike) -> np.ndarray:
        with self._runtime.active():
            return super().matmat(X)

    def _product(self, vector: np.ndarray) -> np.ndarray:
        block = self.scatter(vector)
        # ARPACK's unseeded start differs between ranks, but it keeps only that vector's product.
        differed_before = self._differed
        self._differed = differs_between_ranks(self._runtime.team, vector)
        if self._differed:
            cause = "op @ v needs the same v on every rank (seed a random one, or pass v0)"
            if differed_before:
                raise ValueError(f"{cause}, and the ranks' vectors differ again")
            warnings.warn(f"{cause}; each block is its own rank's", RuntimeWarning, stacklevel=2)
        return self.gather(self.matvec_local(block))

    def compute_rdms(
        self, evec_local: ArrayLike, *, rank: int = 1, spin_summed: bool = False
    ) -> Rdms:
        """The density matrices of a vector, which is not normalised first, as PySCF orders them.

        Rank 1 gives (ga, gb) or g. Rank 2 gives ((ga, gb), (Gaa, Gab, Gbb)) or (g, G).
        """
        with self._runtime.active():
            x = to_device(self._runtime.device, checked_vector(evec_local, self._block_shape))
            return density_matrices(state_of(self._operator.source, x), rank, spin_summed)

    @property
    def run_record(self) -> dict[str, object]:
        """The settings, each choice, and under "reasons" why; safe for JSON."""
        return self._operator.source.tiling.record() | self._operator.terms.record()

    @property
    def predicted_hbm_bytes(self) -> dict[str, int]:
        """This rank's peak during a product: vectors (in and out), exchange, tables, scratch."""
        return self._operator.memory(_VECTORS)

    def predicted_hbm_split(self) -> tuple[int, int]:
        """The predicted bytes that are allocated already, and those still to come."""
        memory = self.predicted_hbm_bytes
        pending = memory["vectors"] + self._operator.pending_bytes()
        return sum(memory.values()) - pending, pending

    @property
    def min_free_hbm_bytes(self) -> int:
        """The least free memory of any rank, at set-up or at the last verify_hbm_fits()."""
        return self._runtime.least_free

    def verify_hbm_fits(self) -> None:
        """Raise RuntimeError on every rank if what is still to come does not fit on one."""
        with self._runtime.active():
            mine = self.predicted_hbm_split()[1], self._runtime.measure_memory()
            for rank, (pending, free) in enumerate(self._runtime.team.gather(mine)):
                if pending > free:
                    raise DoesNotFit(
                        f"a product needs {size_text(pending)} ({pending} bytes) more on rank "
                        f"{rank}, where {size_text(free)} are free"
                    )
