"""The tables of H on a device, for the blocks that a schedule applies."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array, Device, table_bytes
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.grid import Block
from fulqrum_gpu.parallel.schedule import Apply, Schedule
from fulqrum_gpu.tables.diagonal import Diagonal, build_diagonal
from fulqrum_gpu.tables.elements import fold_reference
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.mixed import MixedLayout
from fulqrum_gpu.tables.panels import build_panels
from fulqrum_gpu.tables.symmetry import string_sectors
from fulqrum_gpu.tables.workers import Workers

Recipes = dict[Hashable, Callable[[], tuple]]


class TableCache:
    """Tables on the device, each built and uploaded when it is first asked for."""

    def __init__(self, device: Device, workers: Workers) -> None:
        self._device, self._workers = device, workers
        self.tables: dict[Hashable, Any] = {}
        self._begun: Recipes = {}

    def begin(self, recipes: Recipes) -> None:
        """Build these side by side, in the background."""
        for key, build in recipes.items():
            if key not in self.tables and key not in self._begun:
                self._begun[key] = self._workers.begin(build)

    def get(self, key: Hashable, build: Callable[[], tuple]) -> Any:
        if key not in self.tables:
            self.tables[key] = self._device.load(self._begun.pop(key, build)())
        return self.tables[key]

    def get_all(self, recipes: Recipes) -> tuple[Any, ...]:
        self.begin(recipes)
        return tuple(self.get(*recipe) for recipe in recipes.items())

    def clear(self) -> None:
        self.tables.clear()
        self._begun.clear()

    @property
    def nbytes(self) -> int:
        return sum(map(table_bytes, self.tables.values()))


def applies(schedule: Schedule) -> list[Apply]:
    return [step for step in schedule if isinstance(step, Apply)]


def string_ranges(step: Apply, spin: int) -> tuple[range, range]:
    """The target's and the source's alpha (0) or beta (1) strings."""
    if spin == 0:
        return step.target.columns, step.source.columns
    return step.target.rows, step.source.rows


class HamiltonianTerms:
    """Everything that depends on the integrals."""

    def __init__(
        self,
        hamiltonian: MolecularHamiltonian,
        irreps: np.ndarray,
        graphs: tuple[StringGraph, StringGraph],
        device: Device,
        workers: Workers,
    ) -> None:
        self.hamiltonian, self.irreps, self.graphs = hamiltonian, irreps, graphs
        self.spins = fold_reference(hamiltonian, graphs[0].reference, graphs[1].reference)
        self.sectors = [string_sectors(graph.occupations, irreps) for graph in graphs]
        self.spins_alike = graphs[0] is graphs[1] and hamiltonian.restricted
        self.mixed = MixedLayout(hamiltonian, *graphs, irreps, device.mixed_shape)
        self.cache = TableCache(device, workers)
        self._device, self._workers = device, workers

    def prepare(self, schedule: Schedule, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Hold the tables that the schedule needs, and no others."""
        wanted = {k: b for step in applies(schedule) for k, b in self._recipes(step).items()}
        self.cache.begin(wanted)
        meanwhile()
        self.cache.tables = dict(zip(wanted, self.cache.get_all(wanted), strict=True))

    def tables(self, step: Apply) -> tuple[Any, ...]:
        return self.cache.get_all(self._recipes(step))

    def _recipes(self, step: Apply) -> Recipes:
        columns, rows = string_ranges(step, 0), string_ranges(step, 1)
        if step.term == "mixed":
            return {
                "couplings": lambda: self.mixed.couplings,
                ("tiles", columns): lambda: self.mixed.tiles(*columns),
                ("items", rows): lambda: self.mixed.items(*rows),
            }
        spin = int(step.term == "beta" and not self.spins_alike)
        ranges = columns if step.term == "alpha" else rows
        parts = self.graphs[spin], self.spins[spin], self.sectors[spin]
        rest = self._workers, self._device.panel_costs
        return {(spin, ranges): lambda: build_panels(*parts, *ranges, *rest)}

    def apply(self, step: Apply, x: Array, y: Array) -> None:
        tables = self.tables(step)
        if step.term != "mixed":
            if len(tables[0].heads):
                self._device.same_spin(tables[0], x, y, transposed=step.term == "alpha")
        elif len(tables[2].heads):
            self._device.mixed(tables[0], tables[1], tables[2], x, y)

    def diagonal(self, block: Block) -> Diagonal:
        """On the host."""
        pairs = self.hamiltonian.pair_index.diagonal()
        coulomb = self.hamiltonian.eri_pairs[1][np.ix_(pairs, pairs)]
        return build_diagonal(self.graphs, self.spins, coulomb, *block)
