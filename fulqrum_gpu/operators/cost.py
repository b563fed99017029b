"""What a layout costs each rank in work, traffic and memory. It needs no device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.operators.footprint import Footprint, SpinFootprint
from fulqrum_gpu.parallel import windows
from fulqrum_gpu.parallel.distribution import Pattern
from fulqrum_gpu.parallel.grid import Axis, Cuts, Deal, Grid, cut_by_work
from fulqrum_gpu.parallel.layout import Layout
from fulqrum_gpu.parallel.panel import gathers_rows, slabs
from fulqrum_gpu.parallel.traffic import Estimate, Traffic
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.tables.graph import TILE, StringGraph

# Work is counted in padded multiply-adds of the mixed kernel. The constants give what else the
# kernels do in that unit: adding up a column, gathering for a row, and a same-spin element.
_COLUMN_WORK = 60
_ROW_WORK = 16
_ELEMENT_WORK = 3.0
_LABEL_WORK = 100  # to load a label's integrals, which each rank along alpha does anew
_WINDOW_MOVES = 2.5  # for each element of a same-spin window, beside those of its messages
_STAGING_SLACK = 1.15  # a triangle travels in rectangles that overhang it


class SpinLoad:
    """What each string of one spin costs."""

    def __init__(self, graph: StringGraph, found: Labels) -> None:
        self.graph = graph
        counts = np.unique(string_irreps(graph.occupations, found), return_counts=True)[1]
        allowed = float(((counts / len(graph)) ** 2).sum())
        self.labels = np.count_nonzero(np.tril(graph.pair_use.links))
        self.links = graph.single_counts + 1.0
        self.elements = (graph.single_counts + graph.double_counts) * allowed + 1
        self.slots = np.repeat(graph.pair_use.by_tile, TILE)[: len(graph)].astype(np.float64)


@dataclass(frozen=True, eq=False)
class Loads:
    """Of both spins; one object twice if their strings are."""

    alpha: SpinLoad
    beta: SpinLoad

    @classmethod
    def of(cls, subspace: Subspace, found: Labels) -> "Loads":
        """`found` are the orbitals' labels by which zeros are skipped."""
        alpha = SpinLoad(subspace.alpha.graph, found)
        return cls(alpha, alpha if subspace.square else SpinLoad(subspace.beta.graph, found))

    def cut(self, shape: tuple[int, int], exchange: str) -> Grid:
        """Ranges of equal work."""
        alpha, beta = self.alpha, self.beta
        columns, rows = alpha.slots + _COLUMN_WORK, beta.links + _ROW_WORK
        by_column = columns * rows.mean() + _ELEMENT_WORK * beta.elements.mean()
        by_row = rows * columns.mean() + _ELEMENT_WORK * alpha.elements.mean()
        # A panel rank takes an even share of its own spin's term, whichever strings it holds.
        if exchange != "panel":
            by_column = by_column + _ELEMENT_WORK * alpha.elements
            by_row = by_row + _ELEMENT_WORK * beta.elements
        return Grid(cut_by_work(by_column, shape[0], TILE), cut_by_work(by_row, shape[1]))

    def reach(self, grid: Grid) -> np.ndarray:
        """[rank, source rank]: whether H links the two ranks' blocks of a grid that is cut."""
        assert isinstance(grid.alpha, Cuts) and isinstance(grid.beta, Cuts)
        single_a, double_a = self.alpha.graph.linked_ranges(grid.alpha.cuts)
        single_b, double_b = self.beta.graph.linked_ranges(grid.beta.cuts)
        return (
            np.kron(double_a, np.diag(double_b.diagonal()))
            | np.kron(np.diag(double_a.diagonal()), double_b)
            | np.kron(single_a, single_b)
        )


@dataclass(frozen=True, eq=False)
class Cost:
    """Estimates for vectors of one pattern. Arrays have an entry for each rank."""

    loads: Loads
    pattern: Pattern
    layout: Layout
    itemsize: int

    @cached_property
    def _owners(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Of each group of columns, and of rows."""
        pattern, alpha, beta = self.pattern, self.layout.grid.alpha, self.layout.grid.beta
        return [*map(alpha.owners, pattern.column_groups)], [*map(beta.owners, pattern.row_groups)]

    def _by_column(self, values: np.ndarray) -> np.ndarray:
        """Sums over each rank's alpha strings, as a column."""
        return _sums(self.layout.grid.alpha, self._owners[0], values)[:, None]

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        """Sums over each rank's beta strings, as a row."""
        return _sums(self.layout.grid.beta, self._owners[1], values)[None, :]

    @cached_property
    def _shares(self) -> tuple[np.ndarray, np.ndarray]:
        """A close bound on the stored numbers, and the matrix elements that they stand for."""
        pattern, grid = self.pattern, self.layout.grid
        stored, whole = np.zeros((2, *grid.shape))
        run = grid.alpha.run if isinstance(grid.alpha, Deal) else 1
        overhang = run * (sum(grid.shape) - 2) / grid.alpha.parts + (pattern.sign or 0)
        for pair in pattern.pairs:
            columns = np.bincount(self._owners[0][pair[1]], minlength=grid.alpha.parts)
            rows = np.bincount(self._owners[1][pair[0]], minlength=grid.beta.parts)
            whole += np.outer(columns, rows)
            if pattern.is_triangle(pair):
                stored += np.outer(columns + overhang, rows).clip(0) / 2
            elif pattern.stores(pair):
                stored += np.outer(columns, rows)
        return grid.by_rank(stored), grid.by_rank(whole)

    def _same_spin(self, alpha: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sums over the rows of H_alpha that each rank holds, as a column; of H_beta, as a row."""
        alpha, beta = self._by_column(alpha), self._by_row(beta)
        if self.layout.exchange == "panel":
            return np.full_like(alpha, alpha.sum()), np.full_like(beta, beta.sum())
        return alpha, beta

    def work(self) -> np.ndarray:
        """The counted work of one product."""
        alpha, beta, grid = self.loads.alpha, self.loads.beta, self.layout.grid
        panel = self.layout.exchange == "panel" or grid.size == 1
        fraction = self.pattern.dimension / (len(alpha.graph) * len(beta.graph))
        if self.pattern.sign and not panel:  # a share is applied as two images
            fraction *= 2
        loading = _LABEL_WORK * alpha.labels * (1 if panel else grid.alpha.parts)
        mixed = fraction * self._by_column(alpha.slots + _COLUMN_WORK) + loading
        mixed = mixed * self._by_row(beta.links + _ROW_WORK)
        columns = self._by_column(np.ones(len(alpha.graph)))
        rows = self._by_row(np.ones(len(beta.graph)))
        of_alpha, of_beta = self._same_spin(alpha.elements, beta.elements)
        p_alpha, p_beta = grid.shape if panel else (1, 1)
        same_spin = of_alpha * rows / p_alpha + of_beta * columns / p_beta
        return grid.by_rank(mixed + _ELEMENT_WORK * fraction * same_spin)

    @cached_property
    def traffic(self) -> tuple[Traffic, Traffic]:
        """The elements received in one product: while kernels run, and after them."""
        stored, whole = self._shares
        packed = self.pattern.sign is not None
        estimate = Estimate(self.layout, whole / 2 if packed else stored, packed=packed)
        return estimate.inputs(self._overhangs()), estimate.sums()

    def _overhangs(self) -> tuple[float, float]:
        """Of the mixed and the same-spin term, whose rounds cut a triangle in consecutive parts."""
        pattern, p_beta = self.pattern, self.layout.grid.beta.parts
        found, rounds = np.zeros(2), slabs(pattern, self.layout.grid)[0]
        for pair in filter(pattern.is_triangle, pattern.pairs):
            side = len(pattern.row_groups[pair[0]])
            found += [side**2 / 2 * windows.overhang(n, side / p_beta) for n in (rounds, p_beta)]
        return tuple(found / max(1, pattern.dimension))

    def received(self) -> Traffic:
        """All of `traffic`."""
        return Traffic.plus(*self.traffic)

    def moved(self) -> np.ndarray:
        """About the elements that a rank packs or unpacks in one product. Adding sums is hidden."""
        if self.layout.exchange != "panel":
            return np.zeros(self.layout.grid.size)
        terms = 2 if self.pattern.sign is None and self.layout.grid.beta.parts > 1 else 1
        return self.traffic[0].total + terms * _WINDOW_MOVES * self._shares[1]

    def _buffers(self) -> tuple[np.ndarray, np.ndarray]:
        """The elements of the exchange's buffers, and of the windows."""
        pattern, grid, (stored, whole) = self.pattern, self.layout.grid, self._shares
        strings = max(len(self.loads.alpha.graph), len(self.loads.beta.graph))
        if self.layout.exchange != "panel" and grid.size > 1:
            buffers = 2 if self.layout.double_buffer or self.layout.exchange == "two_level" else 1
            held = min(buffers, grid.size - 1) * stored.max()
            return np.full(grid.size, held), 2 * np.minimum(whole, windows.SLAB)
        rounds, slab = slabs(pattern, grid)
        own_rows = whole / rounds if gathers_rows(pattern, grid) else 0 * whole
        rows = grid.alpha.parts * own_rows
        columns = np.minimum(whole, strings * windows.slab_width(strings, slab))
        window = np.maximum(rows, 2 * columns)
        if grid.size == 1:
            return 0 * window, window
        # The sums arrive in two of the buffers, once those are free.
        sums = grid.beta.parts * stored if grid.beta.parts > 1 else 0 * stored
        arriving = np.minimum(sums, slab)
        lines = _STAGING_SLACK * columns
        staging = np.maximum(_STAGING_SLACK * rows, arriving) + _STAGING_SLACK * own_rows
        staging += 3 * lines + np.maximum(lines, arriving * (sums > slab))
        return staging + sums, window

    def _tables(self, footprint: Footprint, merged: bool) -> np.ndarray:
        """The bytes of all tables, as a grid."""
        alpha, beta, grid = footprint.alpha, footprint.beta, self.layout.grid
        whole = self.layout.exchange == "panel" or grid.size == 1

        def panels(spin: SpinFootprint, axis: Axis) -> np.ndarray:
            if spin.panels is None:
                return 0 * spin.rest
            parts = 1 if whole else axis.parts
            run = axis.run if isinstance(axis, Deal) else -(-len(spin.rest) // parts)
            return spin.panels.row_bytes(parts, run if parts > 1 else 1, merged=merged)

        of_alpha, of_beta = self._same_spin(panels(alpha, grid.alpha), panels(beta, grid.beta))
        if footprint.spins_alike and whole:
            of_beta = 0 * of_beta
        by_column, by_row = (
            self._by_column(alpha.mixed + alpha.rest),
            self._by_row(beta.mixed + beta.rest),
        )
        # A packed share arrives with its image, which on a square grid has another share's strings.
        images = 2 if self.pattern.sign and not whole and grid.shape[0] != grid.shape[1] else 1
        shortened = footprint.forms * (images * (of_alpha + of_beta) + footprint.integral_bytes)
        return shortened + images * (by_column + by_row)

    def memory(
        self, vectors: float, footprint: Footprint, *, on_gpu: bool
    ) -> dict[str, np.ndarray]:
        """Bytes on the device by category, with so many vectors held."""
        tables = self._tables(footprint, merged=on_gpu)
        (exchange, scratch), whole = self._buffers(), self._shares[1]
        categories = {
            "vectors": self.itemsize * vectors * self._shares[0],
            "exchange": self.itemsize * exchange,
            "tables": self.layout.grid.by_rank(tables),
            "scratch": self.itemsize * scratch + np.minimum(footprint.short_scratch, 2 * whole),
        }
        return {name: np.ceil(values).astype(np.int64) for name, values in categories.items()}


def _sums(axis: Axis, owners: list[np.ndarray], values: np.ndarray) -> np.ndarray:
    return np.bincount(np.concatenate(owners), values, axis.parts)
