"""H from a list of determinants to those outside it, summed as they are formed.

The regions are those of a product, and one more: what the list leaves out of the product of its own
strings. Every rank has the whole state, and takes a share of each region's rows. The list's kernels
spread H psi over slabs of those rows, which are summed and dropped.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.devices.lists import SPREAD, Sides
from fulqrum_gpu.log import size_text
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.operators.lines import Intruder, add_block_sums
from fulqrum_gpu.operators.list_elements import ElementParts, Former
from fulqrum_gpu.operators.outside import AMPLE_BYTES, FREE_SHARE, Drawn, Region, Side, regions_of
from fulqrum_gpu.operators.plan import DoesNotFit
from fulqrum_gpu.spaces.groups import pattern_of
from fulqrum_gpu.spaces.list_storage import ListState
from fulqrum_gpu.tables.diagonal import Diagonal, column_energies, coulomb_matrix, row_energies
from fulqrum_gpu.tables.elements import fold_reference
from fulqrum_gpu.tables.line_sums import SUMS, Gaps
from fulqrum_gpu.tables.list_elements import Source
from fulqrum_gpu.tables.list_items import alpha_items, dense_pieces, partner_items
from fulqrum_gpu.tables.list_links import Pairing, singles
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.symmetry import class_codes
from fulqrum_gpu.tables.workers import expand

#: A slab takes at most this share of the budget, and the tables the rest.
_SLAB_SHARE = 0.25
Sums = tuple[np.ndarray, list[Intruder]]


class ListOutside:
    """As `Outside`. All methods are collective."""

    def __init__(
        self, state: ListState, hamiltonian: MolecularHamiltonian, found: Labels, gaps: Gaps
    ) -> None:
        self.storage = storage = state.storage
        self.runtime = runtime = storage.runtime
        self.hamiltonian, self.found, self.gaps = hamiltonian, found, gaps
        self.vector = state.vector
        if runtime.team.size > 1:
            whole = np.zeros(storage.dimension)
            whole[storage.first : storage.first + storage.size] = runtime.device.to_host(
                self.vector
            )
            self.vector = runtime.device.upload(runtime.team.sum(whole))
        self.integrals = runtime.device.upload(hamiltonian.eri_pairs[1].T.copy())
        runtime.release()
        runtime.measure_memory()
        ample = AMPLE_BYTES[runtime.device.name]
        self.budget = min(runtime.team.gather(min(ample, int(FREE_SHARE * runtime.least_free))))
        self.peak = 0
        self._own: Sums | None = None

    def regions(self, alpha: Sequence[Drawn], beta: Sequence[Drawn]) -> list[Region]:
        """All that H reaches on these outside strings."""
        return regions_of(self.storage.subspace, alpha, beta, packed=False)

    def _blocks(self, region: Region) -> Iterator[tuple[range, range]]:
        """The rows and the columns of each of its blocks of the state's irrep."""
        assert self.storage.irrep is not None
        pattern = pattern_of(region.beta.groups, region.alpha.groups, self.storage.irrep, None)
        return ((pattern.row_groups[i], pattern.column_groups[j]) for i, j in pattern.pairs)

    def determinants(self, region: Region) -> int:
        """How many of a region's are formed."""
        return sum(len(rows) * len(columns) for rows, columns in self._blocks(region))

    def add_up(self, regions: Sequence[Region], advance: Callable[[int], None]) -> Sums:
        """Add to the regions' lines, and give this rank's totals and intruders.

        They include what lies on the list's own strings, which is summed once and in full.
        """
        self._own = totals, intruders = self._own or self._on_own_strings()
        for region in regions:
            sums, found = self._sum(region, advance)
            totals, intruders = totals + sums, intruders + found
        return totals, intruders

    def _on_own_strings(self) -> Sums:
        subspace = self.storage.subspace
        region = Region(Side.inside(subspace.beta), Side.inside(subspace.alpha))
        if self.determinants(region) == self.storage.dimension:
            return np.zeros(SUMS), []
        return self._sum(region, lambda _: None)

    def _sum(self, region: Region, advance: Callable[[int], None]) -> Sums:
        team, totals, intruders = self.runtime.team, np.zeros(SUMS), list[Intruder]()
        for rows, columns in self._blocks(region):
            height = int(_SLAB_SHARE * self.budget) // (DOUBLE.itemsize * len(columns))
            if not height:
                raise DoesNotFit(
                    f"PT2 does not fit beside the state: a row has {len(columns):,} determinants, "
                    f"and a rank may take {size_text(self.budget)}; use more ranks"
                )
            with team.together():
                block = _Block(self, region, columns)
            for first in range(0, len(rows), height * team.size):
                slab = rows[first : first + height * team.size]
                self.peak = max(self.peak, DOUBLE.itemsize * len(columns) * len(slab[:: team.size]))
                with team.together():
                    if mine := slab[team.rank :: team.size]:
                        sums, found = block.sum(np.array(mine))
                        totals, intruders = totals + sums, intruders + found
                advance(len(slab) * len(columns))
        self.runtime.release()
        return totals, intruders


class _Block:
    """The tables that lead from the list's alpha strings to some columns of a region."""

    def __init__(self, outside: ListOutside, region: Region, columns: range) -> None:
        self._outside, self._region, self._columns = outside, region, columns
        hamiltonian, subspace = outside.hamiltonian, outside.storage.subspace
        device, workers = outside.runtime.device, outside.runtime.workers
        self._graphs = alpha, beta = region.alpha.graph, region.beta.graph
        self._spins = fold_reference(hamiltonian, alpha.reference, beta.reference)
        self._labels = hamiltonian.pair_index, class_codes(subspace.orbsym, outside.found)
        of_alpha, self._of_beta = (
            Former(
                outside.runtime,
                Source.of(graph, string_irreps(graph.occupations, outside.found), spin),
            )
            for graph, spin in zip(self._graphs, self._spins, strict=True)
        )
        self._members = np.arange(columns.start, columns.stop)
        pairing = Pairing.among(np.arange(len(subspace.alpha)), self._members, len(alpha))
        self._singles = device.load(singles(alpha, pairing, *self._labels, workers, beta=False))
        self._elements = None if region.beta.outside else ElementParts(of_alpha, pairing)
        self._across = column_energies(alpha, self._spins[0], self._members)

    def sum(self, rows: np.ndarray) -> Sums:
        """Of these beta strings."""
        outside, region, width = self._outside, self._region, len(self._columns)
        device, y = outside.runtime.device, self._spread(rows)
        if not (region.alpha.outside or region.beta.outside):
            y[device.upload(self._listed(rows))] = 0.0
        coulomb = coulomb_matrix(outside.hamiltonian)
        diagonal = Diagonal(
            *row_energies(*self._graphs, self._spins[1], coulomb, rows), *self._across
        )
        table = Rows(width * np.arange(len(rows)), np.full(len(rows), width, np.int32), width)
        block = device.load(diagonal), diagonal, device.load(table), rows, self._members
        lines = region.beta.lines, region.alpha.lines
        return add_block_sums(device.vectors, self._graphs, *block, y, outside.gaps, *lines)

    def _listed(self, rows: np.ndarray) -> np.ndarray:
        """Where the list's own determinants lie in the slab of these rows."""
        row, columns = self._determinants(rows)
        return row * len(self._columns) + columns - self._columns.start

    def _determinants(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each determinant that the list has in these rows: its row's number, and its column."""
        table = self._outside.storage.table
        row, number = expand(table.lengths[rows])
        return row, table.columns[table.starts[rows][row] + number]

    def _spread(self, rows: np.ndarray) -> Array:
        """H psi on these rows; on the list's own determinants it lacks the diagonal."""
        outside, beta = self._outside, self._graphs[1]
        storage, device, workers = outside.storage, outside.runtime.device, outside.runtime.workers
        kernels, lengths = device.lists, storage.table.lengths
        y = device.zeros(len(rows) * len(self._columns))
        sides = Sides(SPREAD, y, y, 0, outside.vector, outside.vector, 0)
        pieces = dense_pieces(rows, self._columns)
        pairing = Pairing.among(rows, np.flatnonzero(lengths), len(beta))

        partners = singles(beta, pairing, *self._labels, workers, beta=True)
        items = partner_items(pieces, partners.starts, partners.links, lengths, kernels.shape.mixed)
        links = device.load(partners), self._singles, outside.integrals
        kernels.mixed(device.load(items), storage.rows, *links, 0.0, sides)
        if not self._region.alpha.outside:
            for table in ElementParts(self._of_beta, pairing).formed(keep=False):
                starts, others = map(device.to_host, table[:2])
                items = partner_items(pieces, starts, others, lengths, kernels.shape.beta)
                kernels.beta(device.load(items), storage.rows, table, sides)
        if self._elements is not None:
            items = device.load(alpha_items(pieces[0], storage.table, kernels.shape.alpha))
            seeking = np.bincount(self._determinants(rows)[1], minlength=storage.table.strings) > 0
            for table in self._elements.formed(keep=True, wanted=seeking):
                kernels.alpha(items, storage.rows, table, sides)
        return y
