"""Several GPUs from one process, without MPI."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fulqrum_gpu.formats.fulqrum import as_problem
from fulqrum_gpu.model.checks import require_counts
from fulqrum_gpu.operator.tile import SymmetricOperator, TileGPUResidentHamiltonian
from fulqrum_gpu.operator.vectors import checked_vector
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.placement import visible_cards


class GPUHamiltonian(SymmetricOperator):
    """The Hamiltonian on whole host vectors, with one worker thread for each entry of `gpu_ids`.

    Ids may repeat; by default each visible GPU is used once. With device="cpu" only their number
    counts. Other keywords are those of TileGPUResidentHamiltonian.
    """

    def __init__(
        self,
        hsub: Any,
        gpu_ids: Sequence[int] | None = None,
        threads_per_block: int = 256,
        *,
        alpha_strs: Any = None,
        beta_strs: Any = None,
        device: str = "auto",
        **options: Any,
    ) -> None:
        if gpu_ids is None and device != "cpu":
            gpu_ids = range(len(visible_cards()[0])) or None
        ids = None if gpu_ids is None else require_counts("gpu_ids", gpu_ids, 0)
        hsub, (alpha_strs, beta_strs) = as_problem(hsub, alpha_strs, beta_strs)
        comms = LocalComm.group(len(ids) if ids else 1)
        self._pool = ThreadPoolExecutor(len(comms), "fulqrum_gpu_worker")
        options |= {"gpu_ids": ids, "threads_per_block": threads_per_block, "device": device}
        self._tiles: list[Any] = comms
        try:
            self._tiles = self._each(
                lambda comm: TileGPUResidentHamiltonian(
                    hsub, alpha_strs, beta_strs, comm=comm, **options
                )
            )
        except BaseException:
            self._pool.shutdown()
            raise
        first = self._tiles[0]
        super().__init__(first.dtype, first.shape)
        self.alpha_strings, self.beta_strings = first.alpha_strings, first.beta_strings
        self.run_record = first.run_record
        self._matrix_shape = len(self.beta_strings), len(self.alpha_strings)

    def _each(self, call: Callable[[Any], Any]) -> list[Any]:
        if not self._tiles:
            raise ValueError("the operator has been closed")
        return list(self._pool.map(call, self._tiles))

    def _product(self, vector: np.ndarray) -> np.ndarray:
        whole = np.empty(self._matrix_shape)

        def fill(tile: TileGPUResidentHamiltonian) -> None:
            block = whole[slice(*tile.beta_range), slice(*tile.alpha_range)]
            block[...] = tile.matvec_local(tile.scatter(vector)).reshape(block.shape)

        self._each(fill)
        return whole.reshape(-1)

    def compute_rdms(self, evec: Any, *, rank: int = 1, spin_summed: bool = False) -> Any:
        """As TileGPUResidentHamiltonian.compute_rdms, for a whole vector."""
        evec = checked_vector(evec, self._matrix_shape)
        return self._each(
            lambda tile: tile.compute_rdms(tile.scatter(evec), rank=rank, spin_summed=spin_summed)
        )[0]

    def close(self) -> None:
        """Free the memory and end the workers."""
        if self._tiles:
            self._each(TileGPUResidentHamiltonian.close)
            self._tiles = []
            self._pool.shutdown()
