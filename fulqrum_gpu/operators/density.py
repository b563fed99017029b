"""Reduced density matrices, in the conventions of PySCF's make_rdm12s(reorder=True).

g[p, q] = <q+ p>        G[p, q, r, s] = <p+ r+ s q>, with pq alpha and rs beta in Gab
"""

import functools
import math
import threading
from collections.abc import Iterator

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.operators.list_density import list_densities
from fulqrum_gpu.operators.weights import SPINS, SizeTerms, occupation_products
from fulqrum_gpu.parallel.distribution import Block
from fulqrum_gpu.parallel.schedule import Mixed, SameSpin, Term, steps_of
from fulqrum_gpu.parallel.windows import AMPLITUDES, FOR_PRODUCTS
from fulqrum_gpu.spaces.list_storage import ListState
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.tiling import Recipe
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.observables import (
    LabelGroups,
    Overlaps,
    RowLinks,
    add_antisymmetric,
    density_links,
    label_groups,
    overlaps,
)
from fulqrum_gpu.tables.workers import limiting_blas

_THREADED_LINKS = 1 << 17  # with fewer, threads wait for Python's lock longer than they work

Matrices = tuple[np.ndarray, ...]
#: g; (ga, gb); (g, G); or ((ga, gb), (Gaa, Gab, Gbb)).
Rdms = np.ndarray | Matrices | tuple[Matrices, Matrices]


def density_matrices(state: State | ListState, rank: int, spin_summed: bool) -> Rdms:
    """Collective. `rank` is the order, 1 or 2; the results are on the host of every rank."""
    if not spin_summed or isinstance(state, ListState):
        ones, twos = spin_resolved(state, rank)
        if spin_summed:
            return ones[0] + ones[1] if rank == 1 else (ones[0] + ones[1], summed_over_spins(twos))
        return ones if rank == 1 else (ones, twos)
    _check(state, rank)
    ones, pairs = _same_spin(state, rank)
    if rank == 1:
        return ones[0] + ones[1]
    total = _OppositeSpins(state.storage).both_orders(state.vector)
    add_antisymmetric(pairs[0] + pairs[1], total)
    return ones[0] + ones[1], total


def summed_over_spins(twos: Matrices) -> np.ndarray:
    """G from (Gaa, Gab, Gbb)."""
    aa, ab, bb = twos
    return aa + ab + ab.transpose(2, 3, 0, 1) + bb


def spin_resolved(state: State | ListState, rank: int) -> tuple[Matrices, Matrices]:
    """Collective. (ga, gb), and for rank 2 (Gaa, Gab, Gbb)."""
    _check(state, rank)
    if isinstance(state, ListState) and state.storage.tiling.mask:
        state = State(state.storage.in_product[0], state.storage.padded(state.vector))
    if isinstance(state, ListState):
        with limiting_blas(1):
            ones, pairs, ab = list_densities(state, int(rank))
    else:
        ones, pairs = _same_spin(state, rank)
        ab = _OppositeSpins(state.storage).of(state.vector) if rank == 2 else np.empty(0)
    if rank == 1:
        return ones, ()
    aa, bb = np.zeros(ab.shape), np.zeros(ab.shape)
    add_antisymmetric(pairs[0], aa)
    add_antisymmetric(pairs[1], bb)
    return ones, (aa, ab, bb)


def _check(state: State | ListState, rank: int) -> None:
    if rank not in (1, 2):
        raise ValueError(f"the rank of a density matrix must be 1 or 2; got {rank!r}")
    storage, norb = state.storage, state.storage.subspace.norb
    storage.runtime.team.require_same({"density matrix ranks": rank})
    if rank == 2:
        what = f"the two-particle density matrices of {norb} orbitals"
        require_host_bytes(5 * DOUBLE.itemsize * norb**4, what)


def _same_spin(state: State, rank: int) -> tuple[Matrices, Matrices]:
    with limiting_blas(1):
        return _SameSpin(state.storage, int(rank)).of(state.vector)


class _SameSpin(SizeTerms):
    """Overlaps of the rows of strings with a common parent give all but the diagonals."""

    def __init__(self, storage: Storage, rank: int) -> None:
        super().__init__(storage)
        norb = storage.subspace.norb
        self._kernels = self._device.terms[storage.dtype]
        self._graphs = dict(zip(SPINS, storage.subspace.graphs, strict=True))
        self._spins = SPINS[1:] if storage.sign else SPINS
        self._orders = range(1, rank + 1)
        labels = {order: math.comb(norb, order) for order in self._orders}
        self._sums = {
            (spin, order): self._device.zeros(self._kernels.overlap_copies(n), n, n)
            for spin in self._spins
            for order, n in labels.items()
        }
        self._parents = functools.cache(lambda graph, order: graph.parents(order))
        self._finding = threading.Lock()  # tables are built side by side, from the same parents

    def _table(self, step: SameSpin, order: int) -> Recipe[Overlaps]:
        graph, rows = self._graphs[step.term], step.source.frame.rows
        strings, finding, parents = range(rows.start, rows.stop), self._finding, self._parents

        def build() -> Overlaps:
            with finding:
                families = parents(graph, order)
            return overlaps(graph, families, order, strings, strings)

        return Recipe(("overlaps", graph, order, strings), build)

    def same_spin(self, step: SameSpin, x: Array, y: Array) -> None:
        super().same_spin(step, x, y)
        for order in self._orders:
            table = self._storage.tiling.tables.get(self._table(step, order))
            if len(table.heads):
                self._kernels.overlaps(table, y, x, self._sums[step.term, order])

    def _symmetric(self, spin: Term, order: int) -> np.ndarray:
        copies = self._device.to_host(self._sums.pop((spin, order)))
        half = self._storage.runtime.team.sum(copies.sum(axis=0))
        return half + half.T

    def of(self, x: Array) -> tuple[Matrices, Matrices]:
        """(ga, gb), and for rank 2 each spin's <p+ r+ s q> for p < r and q < s."""
        storage = self._storage
        program = storage.program(SPINS, storage, AMPLITUDES)
        steps = [step for step in steps_of(program.schedule) if isinstance(step, SameSpin)]
        storage.tiling.tables.begin(self._table(s, order) for s in steps for order in self._orders)
        storage.runtime.executor.run(program, x, x, self)
        sizes = dict(zip(SPINS, self.sizes(), strict=True))
        ones, twos = [], []
        for spin in self._spins:
            of_spin = storage.runtime.team, self._graphs[spin], sizes[spin].weights
            ones.append(self._symmetric(spin, 1) + np.diag(occupation_products(*of_spin, 1)))
            if 2 in self._orders:
                twos.append(self._symmetric(spin, 2))
                np.fill_diagonal(twos[-1], occupation_products(*of_spin, 2))
        if storage.sign:
            ones += [matrix.copy() for matrix in ones]
            twos += twos
        return tuple(ones), tuple(twos)


class _OppositeSpins:
    """Sums <bra| E^alpha_pq E^beta_rs |ket> over half of what it needs, and mirrors the rest."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._device = storage.runtime.device
        self._sums = self._device.zeros(*[storage.subspace.norb**2] * 2)  # [rs, pq]

    def _groups(self, step: Mixed, block: Block) -> Recipe[LabelGroups]:
        graph = self._storage.subspace.alpha.graph
        bras, kets = block.columns, step.source.frame.columns
        return Recipe(
            ("label groups", bras, kets),
            lambda: label_groups(graph, bras.members(), kets.members()),
        )

    def _links(self, step: Mixed, block: Block) -> Recipe[RowLinks]:
        graph = self._storage.subspace.beta.graph
        bras, kets = block.rows, step.source.frame.rows
        half = self._storage.sign is None
        return Recipe(
            ("density links", bras, kets, half),
            lambda: density_links(graph, bras.members(), kets.members(), half=half),
        )

    def _recipes(self, step: Mixed) -> Iterator[Recipe]:
        for block in step.target.share.blocks.values():
            yield from (self._groups(step, block), self._links(step, block))

    def mixed(self, step: Mixed, x: Array, y: Array, rows: Rows) -> None:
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

    def of(self, x: Array) -> np.ndarray:
        """Gab."""
        sums = self._summed(x)
        if (
            self._storage.sign
        ):  # the ket was sqrt(2) C, and L^T gives the same with the spins exchanged
            return (sums + sums.transpose(2, 3, 0, 1)) / 2
        return np.ascontiguousarray(sums.transpose(2, 3, 0, 1))

    def both_orders(self, x: Array) -> np.ndarray:
        """Gab + Gba."""
        sums = self._summed(x)
        return np.add(sums, sums.transpose(2, 3, 0, 1), order="C")

    def _summed(self, x: Array) -> np.ndarray:
        storage, norb = self._storage, self._storage.subspace.norb
        program = storage.program(("mixed",), storage, FOR_PRODUCTS)
        links = max(graph.single_counts.sum() for graph in storage.subspace.graphs)
        for step in steps_of(program.schedule):
            if isinstance(step, Mixed) and links >= _THREADED_LINKS:
                storage.tiling.tables.begin(self._recipes(step))
        # A packed matrix is (L + sign L^T) / sqrt(2), where L is x with its diagonal over sqrt(2).
        bra = x.copy() if storage.sign == 1 else x
        storage.scale_own_images(bra, math.sqrt(0.5))
        storage.runtime.executor.run(program, x, bra, self)
        sums = storage.runtime.team.sum(self._device.to_host(self._sums)).reshape((norb,) * 4)
        if not storage.sign:  # only r >= s was summed, and <E_pq E_rs> = <E_qp E_sr>
            r, s = np.tril_indices(norb, -1)
            sums[s, r] = sums[r, s].transpose(0, 2, 1)
        return sums
