"""The public operator on a product of strings."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.api.distributed import DistributedOperator
from fulqrum_gpu.api.vectors import checked_vector, on_host
from fulqrum_gpu.config import GpuConfig
from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.formats.fulqrum import as_hamiltonian, as_problem
from fulqrum_gpu.log import log, size_text
from fulqrum_gpu.operators.cost import Cost, Loads
from fulqrum_gpu.operators.diagonal import StoredDiagonal
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.whole import whole_operator, with_integrals
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Communicator


class TileGPUResidentHamiltonian(DistributedOperator):
    """A molecular Hamiltonian on the product of alpha and beta strings, tiled over the ranks.

    A vector is the C-order matrix (n_beta, n_alpha), flattened, with each spin's strings in
    ascending order. Rank `coord_alpha * p_beta + coord_beta` holds the block `beta_range` by
    `alpha_range`. `op @ v` takes and gives the whole vector on every rank. Construction and all
    methods that touch a vector are collective, and an error on one rank is raised on all.

    Args:
        hsub: a MolecularHamiltonian (ours or ffsim's), or a fulqrum SubspaceHamiltonian.
        alpha_strs, beta_strs: half strings, as text or integers whose bit p is orbital p.
        gpu_ids: the GPUs that a node's ranks take in turn; by default all that are visible.
        comm: an mpi4py communicator or a LocalComm; by default MPI.COMM_WORLD.
        process_grid: (p_alpha, p_beta); by default chosen from work, traffic and memory.
        threads_per_block: a hint, which the present kernels do not need.
        comm_backend: auto, nccl, host_mpi, cuda_mpi or inproc.
        intra_node_size: the ranks that count as one node; by default those of a real node.
        build_threads: host threads of this rank; 0 divides the node's cores.
        config: the remaining settings; by default GpuConfig.from_environ().
        device: auto, gpu or cpu.
    """

    _operator: Operator

    def __init__(
        self,
        hsub: object,
        alpha_strs: object,
        beta_strs: object,
        *,
        gpu_ids: Sequence[int] | None = None,
        comm: Communicator | None = None,
        process_grid: tuple[int, int] | None = None,
        threads_per_block: int = 256,
        comm_backend: str = "auto",
        intra_node_size: int | None = None,
        build_threads: int = 0,
        config: GpuConfig | None = None,
        device: str = "auto",
    ) -> None:
        keywords = Keywords(
            gpu_ids=gpu_ids, comm=comm, process_grid=process_grid,
            threads_per_block=threads_per_block, comm_backend=comm_backend,
            intra_node_size=intra_node_size, build_threads=build_threads, config=config,
            device=device,
        )  # fmt: skip
        runtime = Runtime(keywords)
        with runtime.closing_on_error(), runtime.active():
            with runtime.seconds.timing("checks"):
                hamiltonian, strings = as_problem(hsub, alpha_strs, beta_strs)
            operator = whole_operator(runtime, hamiltonian, strings)
        self._storage = storage = operator.source
        grid, rank = storage.tiling.layout.grid, runtime.team.rank
        (rows,), (columns,) = storage.share.rows, storage.share.columns
        super().__init__(operator, (rows.size, columns.size))
        self.alpha_strings, self.beta_strings = (spin.to_ints() for spin in strings)
        self.alpha_range = columns.start, columns.stop
        self.beta_range = rows.start, rows.stop
        self.n_a_local = columns.size
        self.n_b_local = rows.size
        self.process_grid = grid.shape
        self.coord_alpha, self.coord_beta = grid.coords(rank)
        self._diagonal: np.ndarray | None = None
        memory = ", ".join(f"{name} {size_text(n)}" for name, n in self.predicted_hbm_bytes.items())
        log.debug("rank %d: beta %s, alpha %s; %s", rank, self.beta_range, self.alpha_range, memory)

    def scatter(self, v: ArrayLike) -> Array:
        """This rank's block of a whole vector, as a flat copy."""
        shape = len(self.beta_strings), len(self.alpha_strings)
        matrix = checked_vector(v, shape).reshape(shape)
        return matrix[slice(*self.beta_range), slice(*self.alpha_range)].flatten()

    def gather(self, v_local: ArrayLike) -> np.ndarray:
        """The whole vector, on the host of every rank."""
        team = self._runtime.team
        with self._runtime.active():
            block = on_host(checked_vector(v_local, self._block_shape))
            whole = np.zeros((len(self.beta_strings), len(self.alpha_strings)))
            whole[slice(*self.beta_range), slice(*self.alpha_range)] = block.reshape(
                self._block_shape
            )
            return (team.sum(whole) if team.size > 1 else whole).reshape(-1)

    def update_integrals(self, hsub: object) -> None:
        """Take new integrals for the same strings, keeping the links found, grid and exchange."""
        with self._runtime.active():
            self._operator = with_integrals(self._operator, as_hamiltonian(hsub))
        self._diagonal = None

    @property
    def diag_local(self) -> np.ndarray:
        """This block of the diagonal, with the constant, on the host."""
        if self._diagonal is None:
            with self._runtime.device.activate():
                self._diagonal = StoredDiagonal(self._operator.terms, self._storage).values()
        return self._diagonal

    @property
    def source_ranks(self) -> list[int]:
        """The ranks whose blocks contribute to this one, itself included."""
        rank, distribution = self._runtime.team.rank, self._storage.distribution
        linked = self._storage.tiling.layout.linked(distribution, distribution)
        return sorted({rank, *np.flatnonzero(linked[rank]).tolist()})

    assigned_source_ranks = source_ranks

    def partition_diagnostic(self) -> dict[str, float]:
        """The link counts and counted work of this block; `imbalance` is busiest over mean."""
        storage, rank, counts = self._storage, self._runtime.team.rank, {}
        spans = slice(*self.alpha_range), slice(*self.beta_range)
        for spin, graph, span in zip(
            ("alpha", "beta"), storage.subspace.graphs, spans, strict=True
        ):
            counts[f"{spin}_singles"] = int(graph.single_counts[span].sum())
            counts[f"{spin}_doubles"] = int(graph.double_counts[span].sum())
        loads = Loads.of(storage.subspace, self._operator.terms.found)
        work = Cost(
            loads, storage.distribution.pattern, storage.tiling.layout, DOUBLE.itemsize
        ).work()
        return {
            "rank": rank,
            "n_local": self.n_local,
            **counts,
            "sources": len(self.source_ranks),
            "work": float(work[rank]),
            "imbalance": float(work.max() / work.mean()),
        }

    def reset_cache(self) -> None:
        """Free buffers and tables that the next call can build again."""
        self._storage.tiling.tables.clear()
        self._runtime.release()
        self._diagonal = None

    def run_workers(self) -> None:
        """Does nothing: every rank runs the same program."""

    def stop_workers(self) -> None:
        """Does nothing: every rank runs the same program."""

    def close(self) -> None:
        """Free the memory and the communicators."""
        self._operator.terms.tables.clear()
        self._storage.tiling.tables.clear()
        self._runtime.close()
