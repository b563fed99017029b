"""Several GPUs from one process, without MPI."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu import interrupts
from fulqrum_gpu.api.distributed import SymmetricOperator
from fulqrum_gpu.api.tile import TileGPUResidentHamiltonian
from fulqrum_gpu.api.vectors import checked_vector
from fulqrum_gpu.config import GpuConfig
from fulqrum_gpu.formats.fulqrum import as_problem
from fulqrum_gpu.model.checks import require_counts
from fulqrum_gpu.operators.density import Rdms
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.placement import visible_cards

_Result = TypeVar("_Result")


class _OtherKeywords(TypedDict, total=False):
    process_grid: tuple[int, int] | None
    comm_backend: str
    intra_node_size: int | None
    build_threads: int
    config: GpuConfig | None


class GPUHamiltonian(SymmetricOperator):
    """The Hamiltonian on whole host vectors, with one worker thread for each entry of `gpu_ids`.

    Ids may repeat; by default each visible GPU is used once. With device="cpu" only their number
    counts. Other keywords are those of TileGPUResidentHamiltonian.
    """

    def __init__(
        self,
        hsub: object,
        gpu_ids: Sequence[int] | None = None,
        threads_per_block: int = 256,
        *,
        alpha_strs: object = None,
        beta_strs: object = None,
        device: str = "auto",
        **options: Unpack[_OtherKeywords],
    ) -> None:
        if gpu_ids is None and device != "cpu":
            gpu_ids = range(len(visible_cards()[0])) or None
        ids = None if gpu_ids is None else require_counts("gpu_ids", gpu_ids, 0)
        hsub, (alpha_strs, beta_strs) = as_problem(hsub, alpha_strs, beta_strs)
        comms = LocalComm.group(len(ids) if ids else 1)
        self._pool = ThreadPoolExecutor(len(comms), "fulqrum_gpu_worker")

        def build(comm: LocalComm) -> TileGPUResidentHamiltonian:
            return TileGPUResidentHamiltonian(
                hsub, alpha_strs, beta_strs, gpu_ids=ids, comm=comm,
                threads_per_block=threads_per_block, device=device, **options,
            )  # fmt: skip

        try:
            with interrupts.deferred():
                self._tiles = list(self._pool.map(build, comms))
        except BaseException:
            self._pool.shutdown()
            raise
        first = self._tiles[0]
        super().__init__(first.dtype, first.shape)
        self.alpha_strings, self.beta_strings = first.alpha_strings, first.beta_strings
        self.run_record = first.run_record
        self._matrix_shape = len(self.beta_strings), len(self.alpha_strings)

    def _each(self, call: Callable[[TileGPUResidentHamiltonian], _Result]) -> list[_Result]:
        if not self._tiles:
            raise ValueError("the operator has been closed")
        if self._tiles[0]._runtime.team.forked:  # there are no threads; a tile works or says why
            return list(map(call, self._tiles))
        with interrupts.deferred():  # or only some of the ranks might be started
            return list(self._pool.map(call, self._tiles))

    def _product(self, vector: np.ndarray) -> np.ndarray:
        whole = np.empty(self._matrix_shape)

        def fill(tile: TileGPUResidentHamiltonian) -> None:
            block = whole[slice(*tile.beta_range), slice(*tile.alpha_range)]
            block[...] = tile.matvec_local(tile.scatter(vector)).reshape(block.shape)

        self._each(fill)
        return whole.reshape(-1)

    def compute_rdms(self, evec: ArrayLike, *, rank: int = 1, spin_summed: bool = False) -> Rdms:
        """As TileGPUResidentHamiltonian.compute_rdms, for a whole vector."""
        vector = checked_vector(evec, self._matrix_shape)
        return self._each(
            lambda tile: tile.compute_rdms(tile.scatter(vector), rank=rank, spin_summed=spin_summed)
        )[0]

    def close(self) -> None:
        """Free the memory and end the workers."""
        if self._tiles:
            self._each(TileGPUResidentHamiltonian.close)
            self._tiles = []
            self._pool.shutdown()
