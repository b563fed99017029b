"""The public operator."""

import warnings
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from fulqrum_gpu.api.vectors import (
    checked_output,
    checked_vector,
    differs_between_ranks,
    on_host,
    to_device,
)
from fulqrum_gpu.config import GpuConfig
from fulqrum_gpu.devices.base import DOUBLE, Array, is_cupy
from fulqrum_gpu.formats.fulqrum import as_hamiltonian, as_problem
from fulqrum_gpu.log import log, size_text
from fulqrum_gpu.operators.cost import Cost, Loads
from fulqrum_gpu.operators.density import Rdms, density_matrices
from fulqrum_gpu.operators.diagonal import StoredDiagonal
from fulqrum_gpu.operators.plan import DoesNotFit
from fulqrum_gpu.operators.whole import whole_operator, with_integrals
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Communicator
from fulqrum_gpu.spaces.state import State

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


class TileGPUResidentHamiltonian(SymmetricOperator):
    """A molecular Hamiltonian on the product of alpha and beta strings, tiled over the ranks.

    A vector is the C-order matrix (n_beta, n_alpha), flattened, with each spin's strings in
    ascending order. Rank `coord_alpha * p_beta + coord_beta` holds the block `beta_range` by
    `alpha_range`. `op @ v` takes and gives the whole vector on every rank. Construction and all
    methods that touch a vector are collective, and an error on one rank is raised on all.

    Args:
        hsub: a MolecularHamiltonian, or a fulqrum SubspaceHamiltonian.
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
        self._runtime = runtime = Runtime(keywords)
        with runtime.closing_on_error(), runtime.active():
            with runtime.seconds.timing("checks"):
                hamiltonian, strings = as_problem(hsub, alpha_strs, beta_strs)
            self._operator = whole_operator(runtime, hamiltonian, strings)
        self._storage = storage = self._operator.source
        super().__init__(DOUBLE, (storage.dimension, storage.dimension))
        grid, rank = storage.tiling.layout.grid, runtime.team.rank
        (rows,), (columns,) = storage.share.rows, storage.share.columns
        self.comm = runtime.comm
        self.backend_name = runtime.backend
        self.alpha_strings, self.beta_strings = (spin.to_ints() for spin in strings)
        self.alpha_range = columns.start, columns.stop
        self.beta_range = rows.start, rows.stop
        self.n_a_local = columns.size
        self.n_b_local = rows.size
        self.n_local = storage.size
        self.process_grid = grid.shape
        self.coord_alpha, self.coord_beta = grid.coords(rank)
        self.supports_device_matvec = runtime.device.name == "gpu"
        #: Seconds of each phase of the set-up, and the total.
        self.construction_timing = {**runtime.seconds, "total": sum(runtime.seconds.values())}
        #: Seconds of the last product (wall, compute, exchange and each term) and bytes moved.
        self.last_timing: dict[str, float] = {}
        self._block_shape = rows.size, columns.size
        self._differed = False
        self._diagonal: np.ndarray | None = None
        memory = ", ".join(f"{name} {size_text(n)}" for name, n in self.predicted_hbm_bytes.items())
        log.debug("rank %d: beta %s, alpha %s; %s", rank, self.beta_range, self.alpha_range, memory)

    def _state(self, block: ArrayLike) -> State:
        checked = checked_vector(block, self._block_shape)
        return State(self._storage, to_device(self._runtime.device, checked))

    def matvec_local(self, v_local: ArrayLike, out: Array | None = None) -> Array:
        """This rank's block of H v. NumPy in, NumPy out; CuPy in, CuPy out, with no host copy."""
        device = self._runtime.device
        with self._runtime.active():
            vector = checked_vector(v_local, self._block_shape)
            x = to_device(device, vector)
            direct = out is not None and checked_output(device, out, vector, self._block_shape)
            y = out.reshape(-1) if out is not None and direct else self._storage.empty()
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

    def compute_rdms(
        self, evec_local: ArrayLike, *, rank: int = 1, spin_summed: bool = False
    ) -> Rdms:
        """The density matrices of a vector, which is not normalised first, as PySCF orders them.

        Rank 1 gives (ga, gb) or g. Rank 2 gives ((ga, gb), (Gaa, Gab, Gbb)) or (g, G).
        """
        with self._runtime.active():
            return density_matrices(self._state(evec_local), rank, spin_summed)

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

    @property
    def run_record(self) -> dict[str, object]:
        """The settings, each choice, and under "reasons" why; safe for JSON."""
        return self._storage.tiling.record() | self._operator.terms.record()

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
