"""The public operator."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator

from fulqrum_gpu.config import GpuConfig
from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats.fulqrum import as_hamiltonian
from fulqrum_gpu.log import size_text
from fulqrum_gpu.operator.density import density_matrices
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.plan import DoesNotFit
from fulqrum_gpu.operator.vectors import (
    checked_output,
    checked_vector,
    differs_between_ranks,
    gather,
    on_gpu,
    to_device,
)
from fulqrum_gpu.parallel.schedule import needed
from fulqrum_gpu.tables.diagonal import diagonal_block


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
        hsub: Any,
        alpha_strs: Any,
        beta_strs: Any,
        *,
        gpu_ids: Sequence[int] | None = None,
        comm: Any = None,
        process_grid: tuple[int, int] | None = None,
        threads_per_block: int = 256,
        comm_backend: str = "auto",
        intra_node_size: int | None = None,
        build_threads: int = 0,
        config: GpuConfig | None = None,
        device: str = "auto",
    ) -> None:
        self._engine = engine = Engine(
            hsub, alpha_strs, beta_strs, gpu_ids=gpu_ids, comm=comm, process_grid=process_grid,
            threads_per_block=threads_per_block, comm_backend=comm_backend,
            intra_node_size=intra_node_size, build_threads=build_threads, config=config,
            device=device,
        )  # fmt: skip
        super().__init__(np.dtype(np.float64), (engine.dimension, engine.dimension))
        self._team, self._device = engine.team, engine.device
        self.comm, self.backend_name = engine.comm, engine.backend
        self.alpha_strings, self.beta_strings = (strings.to_ints() for strings in engine.strings)
        self.alpha_range = engine.columns.start, engine.columns.stop
        self.beta_range = engine.rows.start, engine.rows.stop
        self.n_a_local, self.n_b_local = len(engine.columns), len(engine.rows)
        self.n_local = engine.n_local
        self.process_grid = engine.layout.grid.shape
        self.coord_alpha, self.coord_beta = engine.layout.grid.coords(engine.team.rank)
        self.supports_device_matvec = engine.device.name == "gpu"
        #: Seconds of each phase of the set-up, and the total.
        self.construction_timing = dict(engine.timing)
        #: Seconds of the last product (wall, compute, exchange and each term) and bytes moved.
        self.last_timing: dict[str, float] = {}
        self._differed = False
        self._diagonal: np.ndarray | None = None

    def matvec_local(self, v_local: Any, out: Any = None) -> Any:
        """This rank's block of H v. NumPy in, NumPy out; CuPy in, CuPy out, with no host copy."""
        engine = self._engine
        with engine.active():
            v_local = checked_vector(v_local, (self.n_b_local, self.n_a_local))
            x = to_device(engine, v_local)
            in_place = out is not None and checked_output(engine, out, v_local)
            y = out.reshape(-1) if in_place else engine.device.empty(self.n_local)
            engine.apply(x, y)
            self.last_timing = engine.executor.timing
            y = y if on_gpu(v_local) else engine.device.to_host(y)
            if out is not None and not in_place:
                out[...] = y.reshape(out.shape)
        return y.reshape(v_local.shape) if out is None else out

    def matvec(self, x: Any) -> np.ndarray:
        with self._engine.active():  # so that SciPy's own refusals reach every rank
            return super().matvec(x)

    def matmat(self, X: Any) -> np.ndarray:
        with self._engine.active():
            return super().matmat(X)

    def _product(self, vector: np.ndarray) -> np.ndarray:
        block = self.scatter(vector)
        # ARPACK's unseeded start differs between ranks, but it keeps only that vector's product.
        differed, self._differed = self._differed, differs_between_ranks(self._team, vector)
        if self._differed:
            cause = "op @ v needs the same v on every rank (seed a random one, or pass v0)"
            if differed:
                raise ValueError(f"{cause}, and the ranks' vectors differ again")
            warnings.warn(f"{cause}; each block is its own rank's", RuntimeWarning, stacklevel=2)
        return self.gather(self.matvec_local(block))

    def scatter(self, v: Any) -> Array:
        """This rank's block of a whole vector, as a flat copy."""
        shape = len(self.beta_strings), len(self.alpha_strings)
        matrix = checked_vector(v, shape).reshape(shape)
        return matrix[slice(*self.beta_range), slice(*self.alpha_range)].flatten()

    def gather(self, v_local: Any) -> np.ndarray:
        """The whole vector, on the host of every rank."""
        with self._engine.active():
            block = checked_vector(v_local, (self.n_b_local, self.n_a_local))
            return gather(self._engine, block).reshape(-1)

    def compute_rdms(self, evec_local: Any, *, rank: int = 1, spin_summed: bool = False) -> Any:
        """The density matrices of a vector, which is not normalised first, as PySCF orders them.

        Rank 1 gives (ga, gb) or g. Rank 2 gives ((ga, gb), (Gaa, Gab, Gbb)) or (g, G).
        """
        with self._engine.active():
            block = checked_vector(evec_local, (self.n_b_local, self.n_a_local))
            return density_matrices(self._engine, to_device(self._engine, block), rank, spin_summed)

    def update_integrals(self, hsub: Any) -> None:
        """Take new integrals for the same strings, keeping the links found, grid and exchange."""
        with self._engine.active():
            self._engine.update_integrals(as_hamiltonian(hsub))
        self._diagonal = None

    @property
    def diag_local(self) -> np.ndarray:
        """This block of the diagonal, with the constant, on the host."""
        engine = self._engine
        if self._diagonal is None:
            tables = engine.terms.diagonal((engine.rows, engine.columns))
            self._diagonal = diagonal_block(tables, np.arange(self.n_b_local)).reshape(-1)
        return self._diagonal

    @property
    def source_ranks(self) -> list[int]:
        """The ranks whose blocks contribute to this one, itself included."""
        rank = self._team.rank
        return sorted({rank, *np.flatnonzero(needed(self._engine.layout.reach)[rank]).tolist()})

    assigned_source_ranks = source_ranks

    @property
    def run_record(self) -> dict[str, Any]:
        """The settings, each choice, and under "reasons" why; safe for JSON."""
        return self._engine.record()

    @property
    def predicted_hbm_bytes(self) -> dict[str, int]:
        """This rank's peak during a product: vectors (in and out), exchange, tables, scratch."""
        return self._engine.memory()

    def predicted_hbm_split(self) -> tuple[int, int]:
        """The predicted bytes that are allocated already, and those still to come."""
        resident = self._engine.resident_bytes()
        return resident, sum(self._engine.memory().values()) - resident

    @property
    def min_free_hbm_bytes(self) -> int:
        """The least free memory of any rank, at set-up or at the last verify_hbm_fits()."""
        return self._engine.least_free

    def verify_hbm_fits(self) -> None:
        """Raise RuntimeError on every rank if what is still to come does not fit on one."""
        with self._engine.active():
            mine = self.predicted_hbm_split()[1], self._engine.measure_memory()
            for rank, (pending, free) in enumerate(self._team.gather(mine)):
                if pending > free:
                    raise DoesNotFit(
                        f"a product needs {size_text(pending)} ({pending} bytes) more on rank "
                        f"{rank}, where {size_text(free)} are free"
                    )

    def partition_diagnostic(self) -> dict[str, Any]:
        """The link counts and counted work of this block; `imbalance` is busiest over mean."""
        engine, counts = self._engine, {}
        spans = slice(*self.alpha_range), slice(*self.beta_range)
        for spin, graph, span in zip(("alpha", "beta"), engine.graphs, spans, strict=True):
            counts[f"{spin}_singles"] = int(graph.single_counts[span].sum())
            counts[f"{spin}_doubles"] = int(graph.double_counts[span].sum())
        work = engine.layout.work()
        return {
            "rank": self._team.rank,
            "n_local": self.n_local,
            **counts,
            "sources": len(self.source_ranks),
            "work": float(work[self._team.rank]),
            "imbalance": float(work.max() / work.mean()),
        }

    def reset_cache(self) -> None:
        """Free buffers and tables that the next call can build again."""
        self._engine.reset_cache()
        self._diagonal = None

    def run_workers(self) -> None:
        """Does nothing: every rank runs the same program."""

    def stop_workers(self) -> None:
        """Does nothing: every rank runs the same program."""

    def close(self) -> None:
        """Free the memory and the communicators."""
        self._engine.close()
