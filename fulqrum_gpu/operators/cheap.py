"""Cheap products: H, and perhaps a penalty on the spin, on short vectors.

The terms leave out the diagonal, whose elements are large and would drown the rest in rounding. It
is kept as a short vector of its own, less a shift near the energies that are sought. Everything is
multiplied by a power of two that brings H into the range of FP16.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.devices.short import ShortTable
from fulqrum_gpu.operators.diagonal import StoredDiagonal
from fulqrum_gpu.operators.spin import SpinTerms, largest_spin_square, spin_constant
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.parallel.distribution import Block
from fulqrum_gpu.parallel.schedule import TERMS, Mixed, SameSpin, Schedule, steps_of
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.tiling import Recipe
from fulqrum_gpu.tables.diagonal import Diagonal, string_energies, varying_orbitals
from fulqrum_gpu.tables.moves import Rows

_SCALED_NORM = 32.0  # about the most that the scaled operator magnifies a vector


class SpinPenalty(NamedTuple):
    """shift (S^2 - value), or shift (S^2 - value)^2."""

    value: float
    shift: float
    squared: bool


def scale_factor(terms: HamiltonianTerms, penalty: SpinPenalty | None) -> float:
    """The power of two that the operator is multiplied by."""
    subspace = terms.tiling.subspace
    size = 0.0
    for spin, graph in zip(terms.spins, subspace.graphs, strict=True):
        hopping = spin.h1 - np.diag(spin.h1.diagonal())
        size += np.ptp(string_energies(spin, graph.words)) + np.linalg.norm(hopping)
    size += np.linalg.norm(terms.hamiltonian.eri_pairs[1])
    if penalty is not None:
        size += penalty.shift * largest_spin_square(subspace) ** (1 + penalty.squared)
    return 2.0 ** math.floor(math.log2(_SCALED_NORM / size)) if 0 < size < math.inf else 1.0


class CheapTerms:
    """factor (H - D), from the FP64 tables, beside which its own are kept."""

    def __init__(self, terms: HamiltonianTerms, factor: float) -> None:
        self._terms = terms
        self._factor = factor
        self._kernels = terms.tiling.runtime.short.terms

    def _table(self, exact: Recipe, build: Callable[[], ShortTable]) -> ShortTable:
        return self._terms.tables.get(Recipe((exact.key, self._factor), build))

    def _mixed_tables(self, step: Mixed) -> tuple[ShortTable, ShortTable, ShortTable] | None:
        terms, kernels = self._terms, self._kernels
        tiles, items, exact = terms.tiles(step), terms.items(step), terms.tables.get
        if not (step.target.share.size and len(exact(items).heads)):
            return None
        layout = terms.mixed_layout
        return (
            self._table(
                terms.couplings(), lambda: kernels.couplings(layout.off_diagonal(self._factor))
            ),
            self._table(tiles, lambda: kernels.tiles(exact(tiles))),
            self._table(items, lambda: kernels.items(layout.couplings, exact(items))),
        )

    def _panels(self, step: SameSpin) -> ShortTable | None:
        recipe = self._terms.panels(step)
        panels = self._terms.tables.get(recipe)

        def build() -> ShortTable:
            rows, sources = step.target.frame.rows.members(), step.source.frame.rows.members()
            places = np.searchsorted(sources, rows).clip(max=len(sources) - 1)
            own = np.where(sources[places] == rows, places, -1).astype(np.int32)
            return self._kernels.panels(panels, self._factor, own)

        return self._table(recipe, build) if len(panels.heads) else None

    def build_tables(self, schedule: Schedule) -> None:
        """Make all that a schedule needs now."""
        for step in steps_of(schedule):
            if isinstance(step, Mixed):
                self._mixed_tables(step)
            elif isinstance(step, SameSpin):
                self._panels(step)

    def mixed(self, step: Mixed, x: Array, y: Array, rows: Rows) -> None:
        """y += the mixed term of x."""
        if tables := self._mixed_tables(step):
            self._kernels.mixed(*tables, x, y, rows)

    def same_spin(self, step: SameSpin, x: Array, y: Array) -> None:
        """y += a same-spin term of x."""
        if panels := self._panels(step):
            self._kernels.same_spin(panels, x, y)


class CheapOperator:
    """factor (H + penalty - shift) within the short form of one storage. To make is collective."""

    def __init__(
        self, terms: HamiltonianTerms, storage: Storage, penalty: SpinPenalty | None = None
    ) -> None:
        self.storage = storage.shortened
        own = terms.remembered(("factor", penalty), lambda: scale_factor(terms, penalty))
        self.factor = float(storage.runtime.team.agreed(own))
        self.program = self.storage.program(TERMS, self.storage)
        self._exact_terms = terms
        self.terms = CheapTerms(terms, self.factor)
        self._penalty = penalty
        self._runtime = storage.runtime

    def build_tables(self) -> None:
        """Make its tables now, from the FP64 ones."""
        self.terms.build_tables(self.program.schedule)

    def diagonal(self, shift: float) -> Array:
        """factor (D - shift) as a short vector, infinite in the gaps.

        D takes in the diagonal of a penalty that is not squared.
        """
        out, kernels = self.storage.empty(), self._runtime.short.vectors
        out.fill(np.inf)
        penalty, tables = self._penalty, StoredDiagonal(self._exact_terms, self.storage)
        for block, diagonal, rows in tables.blocks():
            if penalty is not None and not penalty.squared:
                diagonal = self._with_spin(diagonal, block, penalty)
            kernels.write_diagonal(diagonal, rows, shift, self.factor, out)
        return out

    def _with_spin(self, diagonal: Diagonal, block: Block, penalty: SpinPenalty) -> Diagonal:
        """The diagonal of S^2 is its constant less the number of doubly occupied orbitals."""
        subspace, device = self.storage.subspace, self._runtime.device
        alpha, beta = subspace.graphs
        held, varying = beta.occupations[block.rows.members()], varying_orbitals(alpha)
        paired = held[:, alpha.reference != 0].sum(axis=1, dtype=np.int64)
        of_rows = spin_constant(subspace.nelec) - penalty.value - paired
        fields = np.pad(held[:, varying] * (2.0 * alpha.reference[varying] - 1), ((0, 0), (0, 1)))
        return diagonal._replace(
            rows=device.upload(device.to_host(diagonal.rows) + penalty.shift * of_rows),
            fields=device.upload(device.to_host(diagonal.fields) + penalty.shift * fields),
        )

    def apply(self, d: Array, x: Array, y: Array, slack: float = 0.0) -> None:
        """Collective. y = the product of x, for the diagonal d - slack |d|."""
        runtime, storage, penalty = self._runtime, self.storage, self._penalty
        runtime.device.zero(y)
        if penalty is not None and penalty.squared:
            self._add_squared_penalty(penalty, x, y)
        if penalty is None or penalty.squared:
            runtime.executor.run(self.program, x, y, self.terms)
        else:
            scale = self.factor * penalty.shift
            both = SpinTerms(storage, scale, penalty.value, beside=self.terms, diagonal=False)
            runtime.executor.run(self.program, x, y, both)
        storage.scale_own_images(y, math.sqrt(0.5))  # the terms gave sqrt(2) H C throughout
        runtime.short.vectors.add_diagonal(d, slack, x, y)

    def _add_squared_penalty(self, penalty: SpinPenalty, x: Array, y: Array) -> None:
        """To y, which is zero. Like the terms, it leaves the factor sqrt(2) on own images."""
        storage, largest = self.storage, max(1.0, largest_spin_square(self.storage.subspace))
        program, excess = storage.program(("mixed",), storage), storage.empty()
        scales = 1 / largest, self.factor * penalty.shift * largest
        for source, target, scale in zip((x, excess), (excess, y), scales, strict=True):
            terms = SpinTerms(storage, scale, penalty.value)
            self._runtime.device.xp.multiply(source, storage.dtype.type(terms.constant), out=target)
            storage.scale_own_images(target, math.sqrt(2))
            self._runtime.executor.run(program, source, target, terms)
            if target is excess:
                storage.scale_own_images(excess, math.sqrt(0.5))
