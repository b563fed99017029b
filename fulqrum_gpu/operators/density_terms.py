"""The sums behind density matrices on a product of strings, between any two states of a tiling.

They run the product's schedules with other kernels: the ket is the input, and the bra is read where
the output would be. The two may differ in irrep and in sign. Where they are one object, half of the
sums are mirrored. All is collective.
"""

import functools
import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operators.weights import SPINS, occupation_products
from fulqrum_gpu.parallel.distribution import Block
from fulqrum_gpu.parallel.schedule import Mixed, SameSpin, Term, steps_of
from fulqrum_gpu.parallel.windows import AMPLITUDES, FOR_PRODUCTS
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.tiling import Recipe
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.observables import (
    LabelGroups,
    Overlaps,
    RowLinks,
    density_links,
    label_groups,
    overlaps,
)

_THREADED_LINKS = 1 << 17  # with fewer, threads wait for Python's lock longer than they work

Matrices = tuple[np.ndarray, ...]


def _exchange_sign(bra: State, ket: State) -> int:
    """What exchanging the spins does to a sum; 0 where the states are not packed."""
    assert bra.storage.tiling is ket.storage.tiling
    assert (bra.storage.sign is None) == (ket.storage.sign is None)
    return (bra.storage.sign or 0) * (ket.storage.sign or 0)


class _Side(NamedTuple):
    """The kernel sums over pairs of strings i < j. With `swapped`, string i is the ket's."""

    spin: Term
    order: int
    swapped: bool


class SameSpinSums:
    """Overlaps of the rows of strings with a common parent give all but the diagonals."""

    def __init__(self, bra: State, ket: State, rank: int) -> None:
        storage = ket.storage
        self._bra, self._ket = bra, ket
        self._runtime, self._tables = storage.runtime, storage.tiling.tables
        device, norb = storage.runtime.device, storage.subspace.norb
        self._kernels = device.terms[storage.dtype]
        self._graphs = dict(zip(SPINS, storage.subspace.graphs, strict=True))
        self._sign = _exchange_sign(bra, ket)
        self._spins = SPINS[1:] if self._sign else SPINS
        self._orders = range(1, rank + 1)
        labels = {order: math.comb(norb, order) for order in self._orders}
        self._sums = {
            _Side(spin, order, swapped): device.zeros(self._kernels.overlap_copies(n), n, n)
            for spin in self._spins
            for order, n in labels.items()
            for swapped in ((False,) if bra is ket else (False, True))
        }
        self._weights = {spin: device.zeros(len(self._graphs[spin])) for spin in self._spins}
        self._parents = functools.cache(lambda graph, order: graph.parents(order))
        self._finding = threading.Lock()  # tables are built side by side, from the same parents

    def _sides(self, step: SameSpin) -> Iterator[_Side]:
        """Those that have pairs. Each window has a whole group of strings."""
        bras, kets = step.target.frame.rows.start, step.source.frame.rows.start
        for side in self._sums:
            if side.spin == step.term and (kets <= bras if side.swapped else bras <= kets):
                yield side

    def _table(self, step: SameSpin, side: _Side) -> Recipe[Overlaps]:
        graph, finding, parents = self._graphs[side.spin], self._finding, self._parents
        windows = (step.source, step.target) if side.swapped else (step.target, step.source)
        lower, upper = (range(w.frame.rows.start, w.frame.rows.stop) for w in windows)

        def build() -> Overlaps:
            with finding:
                families = parents(graph, side.order)
            return overlaps(graph, families, side.order, lower, upper)

        return Recipe(("overlaps", graph, side.order, lower, upper), build)

    def mixed(self, step: Mixed, x: Array, y: Array, rows: Rows) -> None:
        """There is no such step."""

    def same_spin(self, step: SameSpin, x: Array, y: Array) -> None:
        """x is a window of the ket, and y one of the bra."""
        rows = step.source.frame.rows
        if rows.start == step.target.frame.rows.start:
            weights = self._weights[step.term][rows.start : rows.stop]
            self._runtime.device.vectors.row_dots(x, y, weights)
        for side in self._sides(step):
            table = self._tables.get(self._table(step, side))
            if len(table.heads):
                lower, upper = (x, y) if side.swapped else (y, x)
                self._kernels.overlaps(table, lower, upper, self._sums[side])

    def _total(self, side: _Side) -> np.ndarray:
        copies = self._runtime.device.to_host(self._sums.pop(side))
        return self._runtime.team.sum(copies.sum(axis=0))

    def _matrix(self, spin: Term, order: int, weights: np.ndarray) -> np.ndarray:
        upper = self._total(_Side(spin, order, swapped=False))
        lower = upper if self._bra is self._ket else self._total(_Side(spin, order, swapped=True))
        matrix, graph = upper + lower.T, self._graphs[spin]
        np.fill_diagonal(matrix, occupation_products(self._runtime.team, graph, weights, order))
        return matrix

    def run(self) -> tuple[Matrices, Matrices]:
        """Each spin's <p+ q>, and for rank 2 its <p+ r+ s q> for p < r and q < s."""
        bra, ket, runtime = self._bra, self._ket, self._runtime
        program = ket.storage.program(SPINS, bra.storage, AMPLITUDES)
        steps = [step for step in steps_of(program.schedule) if isinstance(step, SameSpin)]
        self._tables.begin(self._table(step, side) for step in steps for side in self._sides(step))
        runtime.executor.run(program, ket.vector, bra.vector, self)
        by_order: tuple[list[np.ndarray], list[np.ndarray]] = [], []
        for spin in self._spins:
            weights = runtime.team.sum(runtime.device.to_host(self._weights[spin]))
            for order in self._orders:
                matrices = by_order[order - 1]
                matrices.append(self._matrix(spin, order, weights))
                if self._sign:
                    matrices.insert(0, self._sign * matrices[0])
        return tuple(by_order[0]), tuple(by_order[1])


class OppositeSpinSums:
    """Sums <bra| E^alpha_pq E^beta_rs |ket>."""

    def __init__(self, bra: State, ket: State) -> None:
        self._bra, self._ket = bra, ket
        self._storage = ket.storage
        self._device = ket.storage.runtime.device
        self._sign = _exchange_sign(bra, ket)
        self._half = bra is ket and not self._sign  # whether only r >= s is summed
        self._sums = self._device.zeros(*[ket.storage.subspace.norb**2] * 2)  # [rs, pq]

    def _groups(self, step: Mixed, block: Block) -> Recipe[LabelGroups]:
        graph = self._storage.subspace.alpha.graph
        bras, kets = block.columns, step.source.frame.columns
        return Recipe(
            ("label groups", bras, kets),
            lambda: label_groups(graph, bras.members(), kets.members()),
        )

    def _links(self, step: Mixed, block: Block) -> Recipe[RowLinks]:
        graph, half = self._storage.subspace.beta.graph, self._half
        bras, kets = block.rows, step.source.frame.rows
        return Recipe(
            ("density links", bras, kets, half),
            lambda: density_links(graph, bras.members(), kets.members(), half=half),
        )

    def _recipes(self, step: Mixed) -> Iterator[Recipe]:
        for block in step.target.share.blocks.values():
            yield from (self._groups(step, block), self._links(step, block))

    def mixed(self, step: Mixed, x: Array, y: Array, rows: Rows) -> None:
        """x is a window of the ket, and y the stored bra."""
        tables, kernels = self._storage.tiling.tables, self._device.terms[self._storage.dtype]
        for block in step.target.share.blocks.values():
            groups, links = (
                tables.get(self._groups(step, block)),
                tables.get(self._links(step, block)),
            )
            if len(groups.heads) and len(links.heads):
                kernels.mixed_density(groups, links, y, block.of(rows), x, self._sums)

    def same_spin(self, step: SameSpin, x: Array, y: Array) -> None:
        """There is no such step."""

    def run(self) -> np.ndarray:
        """Gab."""
        sums = self._summed()
        if not self._sign:
            return np.ascontiguousarray(sums.transpose(2, 3, 0, 1))
        # The ket was sqrt(2) C, and L^T gives the same as L with the spins exchanged.
        combine = np.add if self._sign == 1 else np.subtract
        return combine(sums.transpose(2, 3, 0, 1), sums, order="C") / 2

    def both_orders(self) -> np.ndarray:
        """Gab + Gba."""
        if self._sign == -1:
            return np.zeros((self._storage.subspace.norb,) * 4)
        sums = self._summed()
        return np.add(sums, sums.transpose(2, 3, 0, 1), order="C")

    def _summed(self) -> np.ndarray:
        storage, bra, norb = self._storage, self._bra, self._storage.subspace.norb
        program = storage.program(("mixed",), bra.storage, FOR_PRODUCTS)
        links = max(graph.single_counts.sum() for graph in storage.subspace.graphs)
        for step in steps_of(program.schedule):
            if isinstance(step, Mixed) and links >= _THREADED_LINKS:
                storage.tiling.tables.begin(self._recipes(step))
        # A packed matrix is (L + sign L^T) / sqrt(2), where L is x with its diagonal over sqrt(2).
        lower = bra.vector.copy() if bra.storage.sign == 1 else bra.vector
        bra.storage.scale_own_images(lower, math.sqrt(0.5))
        storage.runtime.executor.run(program, self._ket.vector, lower, self)
        sums = storage.runtime.team.sum(self._device.to_host(self._sums)).reshape((norb,) * 4)
        if self._half:  # <E_pq E_rs> = <E_qp E_sr>
            r, s = np.tril_indices(norb, -1)
            sums[s, r] = sums[r, s].transpose(0, 2, 1)
        return sums
