"""One rank's part of the distributed Hamiltonian, working on flat blocks on its device."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats.fulqrum import as_problem
from fulqrum_gpu.log import log, size_text
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operator import plan
from fulqrum_gpu.operator.layout import spin_loads
from fulqrum_gpu.operator.options import Options, check_options, require_same, require_same_problem
from fulqrum_gpu.operator.terms import HamiltonianTerms, TableCache, applies, string_ranges
from fulqrum_gpu.parallel.executor import Executor, Kernel, all_buffer_sizes
from fulqrum_gpu.parallel.placement import place
from fulqrum_gpu.parallel.schedule import TERMS, Schedule, Term
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import TRANSPORTS, Transport, choose_transport
from fulqrum_gpu.parallel.world import abort_on_lone_errors, world
from fulqrum_gpu.tables.symmetry import find_irreps
from fulqrum_gpu.tables.workers import limiting_blas

_THREADED_BLAS = 1 << 21
_QUICK_STRINGS = 50_000  # beyond this, a job that clearly cannot fit is refused without a plan


class Engine:
    """All methods that touch vectors are collective.

    `vectors` is how many blocks the caller will hold at the least; the plan leaves room for them.
    `vectors_alone` is that number on one rank, if it is less. `meanwhile` is given the unfinished
    engine while other threads build its tables.
    """

    def __init__(
        self,
        hsub: Any,
        alpha_strs: Any,
        beta_strs: Any,
        *,
        vectors: float = 2,
        vectors_alone: float | None = None,
        meanwhile: Callable[["Engine"], None] = lambda engine: None,
        comm: Any = None,
        **options: Any,
    ) -> None:
        self.comm = world() if comm is None else comm
        self.team = Team(self.comm)
        abort_on_lone_errors(self.comm)
        self.vectors = vectors_alone if vectors_alone and self.team.size == 1 else vectors
        self._grid_vectors, self.closed = vectors, False
        self.timing: dict[str, float] = {}
        self._schedules: dict[Any, Schedule] = {}
        self._transport: Transport | None = None
        try:
            with self._timed("total"):
                with self._timed("checks"):
                    hamiltonian, self.strings = as_problem(hsub, alpha_strs, beta_strs)
                    self.options = check_options(self.team.size, **options)
                    require_same_problem(self.team, hamiltonian, self.strings, self.options)
                self._build(hamiltonian, self.options, lambda: meanwhile(self))
        except BaseException:
            if self._transport is not None:
                self._transport.close()
            self.team.close()
            raise
        self._log()

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        with self.team.together():
            yield
        self.timing[phase] = time.perf_counter() - began

    def _build(
        self, hamiltonian: MolecularHamiltonian, options: Options, meanwhile: Callable[[], None]
    ) -> None:
        team, config = self.team, options.config
        with self._timed("device"):
            self.placement = placed = place(team, options.device, options.gpu_ids, config)
            self.device, self.workers = placed.device, placed.workers
            self.backend, why_backend = choose_transport(
                config.backend, team, self.device, placed.card
            )
            self.measure_memory()
        with self._timed("plan"), self.device.phase("plan"):
            irreps = find_irreps(hamiltonian, config.symmetry_threshold)
            why_layout = self._plan(hamiltonian, irreps)
        self.rows, self.columns = self.layout.grid.block(team.rank)
        self.n_local = len(self.rows) * len(self.columns)
        with self._timed("tables"), self.device.activate(), self.device.phase("tables"):
            self.terms = HamiltonianTerms(
                hamiltonian, irreps, self.graphs, self.device, self.workers
            )
            self.observables = TableCache(self.device, self.workers)
            self.terms.prepare(self.schedule(), meanwhile)
        with self._timed("transport"), self.device.activate():
            self._transport = TRANSPORTS[self.backend](team, self.device)
            self.executor = Executor(team, self.device, self._transport)
        self.reasons = {
            "device": placed.reason,
            "backend": why_backend,
            "exchange": why_layout if config.exchange == "auto" else "asked for",
            "process_grid": why_layout if options.process_grid is None else "asked for",
            "kernels": "the best for this device" if config.kernels == "auto" else "asked for",
        }

    def _plan(self, hamiltonian: MolecularHamiltonian, irreps: np.ndarray) -> str:
        options, (alpha, beta) = self.options, self.strings
        per_node = options.intra_node_size
        request = plan.request_for(
            options,
            hamiltonian,
            nodes=plan.nodes_of(self.team.size, per_node) if per_node else self.placement.nodes,
            free_bytes=self.least_free,
            vectors=self.vectors,
            grid_vectors=self._grid_vectors,
            link="cpu" if self.device.name == "cpu" else self.backend,
        )
        self.dimension = dimension = len(alpha) * len(beta)
        least = plan.least_ranks(dimension, request)
        if least > self.team.size and max(len(alpha), len(beta)) > _QUICK_STRINGS:
            need = int(8 * self.vectors * dimension / self.team.size)
            raise plan.refusal(dimension, need, request, f"it takes more than {least} ranks")
        loads = spin_loads(self.strings, irreps, self.workers)
        self.graphs = loads[0].graph, loads[1].graph
        self.layout, reason = plan.choose_layout(*loads, request)
        return reason

    def _log(self) -> None:
        record = self.record()
        if self.team.rank == 0:
            log.info(
                "%s x %s strings, %s determinants in %d orbitals; set up in %.2f s",
                *(f"{n:,}" for n in (*map(len, self.strings), self.dimension)),
                self.strings[0].norb, self.timing["total"],
            )  # fmt: skip
            log.info("device: %s (%s)", self.device.description, self.reasons["device"])
        if self.team.rank == 0 and self.team.size > 1:
            log.info("grid: %dx%d (%s)", *self.layout.grid.shape, self.reasons["process_grid"])
            for choice in ("exchange", "backend"):
                log.info("%s: %s (%s)", choice, record[choice], self.reasons[choice])
        memory = ", ".join(f"{name} {size_text(n)}" for name, n in self.memory().items())
        log.debug("rank %d: beta %s, alpha %s; %s", self.team.rank, self.rows, self.columns, memory)

    def record(self) -> dict[str, Any]:
        """The settings, the choices and their reasons, safe for JSON."""
        couplings = self.terms.mixed.couplings
        return {
            "settings": asdict(self.options.config),
            "dimension": self.dimension,
            "ranks": self.team.size,
            "nodes": len(self.layout.nodes),
            "device": self.device.name,
            "hardware": self.device.description,
            "ranks_sharing_device": self.placement.sharers,
            "threads": self.workers.count,
            "kernels": self.device.kernels,
            "mixed_passes": len(couplings.passes),
            "mixed_links": couplings.most_links,
            "orbital_symmetries": self.terms.irreps.tolist(),
            "backend": self.backend,
            "exchange": self.layout.exchange,
            "double_buffer": self.layout.double_buffer or self.layout.exchange != "ring",
            "process_grid": list(self.layout.grid.shape),
            "reasons": dict(self.reasons),
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """The frame of every collective call: on the device, with errors shared."""
        if self.closed:
            raise ValueError("the operator has been closed")
        with self.team.together(), self.device.activate():
            yield

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def schedule(self, terms: Sequence[Term] = TERMS, *, fetch: bool = False) -> Schedule:
        key = tuple(terms), fetch
        if key not in self._schedules:
            self._schedules[key] = self.layout.schedule(self.team.rank, terms, fetch=fetch)
        return self._schedules[key]

    def apply(self, x: Array, y: Array, kernel: Kernel | None = None) -> None:
        """y = H x; `kernel` may stand in for the terms of H."""
        self.device.zero(y)
        self.executor.run(self.schedule(), x, y, kernel or self.terms.apply)

    def update_integrals(self, hamiltonian: MolecularHamiltonian) -> None:
        """Keep the strings' families, the grid and the exchange; decide the zeros afresh."""
        if hamiltonian.norb != self.strings[0].norb:
            raise ValueError(
                f"the new integrals have {hamiltonian.norb} orbitals, not {self.strings[0].norb}"
            )
        hamiltonian.check_electrons(*(strings.nelec for strings in self.strings))
        if self.team.size > 1:
            require_same(self.team, {"integrals": hamiltonian.digest()})
        irreps = find_irreps(hamiltonian, self.options.config.symmetry_threshold)
        self.terms.cache.clear()
        self.terms = HamiltonianTerms(hamiltonian, irreps, self.graphs, self.device, self.workers)
        self.terms.prepare(self.schedule())

    def measure_memory(self) -> int:
        """Collective. This rank's free bytes; `least_free` becomes the least of any rank."""
        self.team.check()
        free = self.device.free_bytes()
        self.least_free: int = min(self.team.gather(free))
        return free

    def memory(self) -> dict[str, int]:
        """This rank's bytes at the peak of a product, by category."""
        scratch = [
            self.device.scratch_bytes(max(map(len, string_ranges(step, 0))), len(step.target.rows))
            for step in applies(self.schedule())
            if step.term == "alpha"
        ]
        return {
            "vectors": int(8 * self.vectors * self.n_local),
            "exchange": 8 * sum(all_buffer_sizes(self.schedule()).values()),
            "tables": self.terms.cache.nbytes + self.observables.nbytes,
            "scratch": max(scratch, default=0),
        }

    def resident_bytes(self) -> int:
        """The part of `memory()` that is allocated now."""
        memory = self.memory()
        return memory["tables"] + bool(self.executor.timing) * (
            memory["exchange"] + memory["scratch"]
        )

    def spare_bytes(self) -> int:
        """Collective. What this rank can allocate beside all that a product needs."""
        memory = self.memory()
        pending = sum(memory.values()) - memory["vectors"] - self.resident_bytes()
        return self.measure_memory() - pending

    def limiting_blas(self) -> AbstractContextManager[Any]:
        """Only long host vectors gain from BLAS threads, which spin while they wait."""
        long = self.device.name == "cpu" and self.n_local >= _THREADED_BLAS
        return limiting_blas(self.workers.count if long else 1)

    def reset_cache(self) -> None:
        self.executor.buffers.clear()
        self.executor.timing = {}
        self.observables.clear()
        self.device.release()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.terms.cache.clear()
        self.reset_cache()
        with self.device.activate():
            if self._transport is not None:
                self._transport.close()
        self.workers.close()
        self.team.close()
