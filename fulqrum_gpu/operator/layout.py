"""How a subspace is laid out on some ranks, and what that costs each. It needs no device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fulqrum_gpu.devices.cuda import slab_width
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.parallel.executor import PIECE
from fulqrum_gpu.parallel.grid import Grid, cut_by_work
from fulqrum_gpu.parallel.panel import chunk_width, panel_elements, panel_schedule
from fulqrum_gpu.parallel.ring import ring_schedule, two_level_schedule
from fulqrum_gpu.parallel.schedule import TERMS, Reach, Schedule, Term, needed
from fulqrum_gpu.tables.graph import TILE, StringGraph
from fulqrum_gpu.tables.symmetry import string_sectors
from fulqrum_gpu.tables.workers import Workers

# Work is counted in padded multiply-adds of the mixed kernel. The constants give what else the
# kernels do in that unit: adding up a column, gathering for a row, and a same-spin element.
_COLUMN_WORK = 60
_ROW_WORK = 16
_ELEMENT_WORK = 3.0
_LABEL_WORK = 100  # to load a label's integrals, which each launch of the mixed kernel does anew
_PANEL_BYTES = 9  # for a same-spin element
_CLIQUE_BYTES = 130  # the padding of a row, for each clique that it is in
_SLOT_BYTES = 44  # for a label of a tile, with its padding
_LINK_BYTES = 14


class SpinLoad:
    """What each string of one spin costs."""

    def __init__(self, graph: StringGraph, irreps: np.ndarray) -> None:
        self.graph = graph
        sectors = np.unique(string_sectors(graph.occupations, irreps), return_counts=True)[1]
        allowed = float(((sectors / len(graph)) ** 2).sum())
        self.labels = np.count_nonzero(np.tril(graph.tile_pairs[1]))
        self.links = graph.single_counts + 1.0
        self.elements = (graph.single_counts + graph.double_counts) * allowed + 1
        cliques = np.diff(graph.doubles.string_starts)
        self.panel_bytes = _PANEL_BYTES * self.elements + _CLIQUE_BYTES * cliques
        self.slots = np.repeat(graph.tile_pairs[0], TILE)[: len(graph)].astype(np.float64)


def spin_loads(
    strings: Sequence[StringSet], irreps: np.ndarray, workers: Workers
) -> tuple[SpinLoad, SpinLoad]:
    """Of alpha and beta; one object twice if their strings are."""
    alpha = SpinLoad(StringGraph(strings[0], workers), irreps)
    same = strings[0] is strings[1]
    return alpha, alpha if same else SpinLoad(StringGraph(strings[1], workers), irreps)


def _by_range(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return np.diff(np.concatenate([[0.0], np.cumsum(values)])[cuts])


@dataclass(frozen=True, eq=False)
class Layout:
    """A grid with its exchange. Arrays have one entry for each rank."""

    alpha: SpinLoad
    beta: SpinLoad
    grid: Grid
    exchange: str
    double_buffer: bool
    nodes: Sequence[Sequence[int]]

    @classmethod
    def cut(cls, alpha: SpinLoad, beta: SpinLoad, shape: tuple[int, int], exchange: str) -> Grid:
        """Ranges of equal work."""
        columns, rows = alpha.slots + _COLUMN_WORK, beta.links + _ROW_WORK
        # A panel rank takes an even share of each same-spin term, whichever strings it holds.
        own_a, own_b = (
            load.elements.mean() if exchange == "panel" else load.elements for load in (alpha, beta)
        )
        by_column = columns * rows.mean() + _ELEMENT_WORK * (own_a + beta.elements.mean())
        by_row = rows * columns.mean() + _ELEMENT_WORK * (own_b + alpha.elements.mean())
        if exchange == "panel":  # that share follows the width for beta, the height for alpha
            by_column = by_column - _ELEMENT_WORK * alpha.elements.mean()
            by_row = by_row - _ELEMENT_WORK * beta.elements.mean()
        return Grid(cut_by_work(by_column, shape[0], TILE), cut_by_work(by_row, shape[1]))

    @cached_property
    def reach(self) -> Reach:
        (single_a, double_a), (single_b, double_b) = (
            self.alpha.graph.linked_ranges(self.grid.alpha_cuts),
            self.beta.graph.linked_ranges(self.grid.beta_cuts),
        )
        return {
            "alpha": np.kron(double_a, np.diag(double_b.diagonal())),
            "beta": np.kron(np.diag(double_a.diagonal()), double_b),
            "mixed": np.kron(single_a, single_b),
        }

    def schedule(
        self, rank: int, terms: Sequence[Term] = TERMS, *, fetch: bool = False
    ) -> Schedule:
        """With `fetch`, y is read as the bra of an expectation value, and not written."""
        if self.exchange == "panel":
            return panel_schedule(self.grid, terms, rank, fetch=fetch)
        reach = {term: self.reach[term] for term in terms}
        if self.exchange == "ring":
            return ring_schedule(self.grid, reach, rank, double_buffer=self.double_buffer)
        return two_level_schedule(self.grid, reach, rank, self.nodes)

    def _same_spin(self, alpha: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sums over the rows of H_alpha that each rank holds, as a column; of H_beta, as a row."""
        alpha = _by_range(alpha, self.grid.alpha_cuts)[:, None]
        beta = _by_range(beta, self.grid.beta_cuts)[None, :]
        if self.exchange == "panel":
            return np.full_like(alpha, alpha.sum()), np.full_like(beta, beta.sum())
        return alpha, beta

    def work(self) -> np.ndarray:
        """The counted work of one product."""
        grid, (alpha, beta) = self.grid, self._same_spin(self.alpha.elements, self.beta.elements)
        columns, rows = np.diff(grid.alpha_cuts)[:, None], np.diff(grid.beta_cuts)[None, :]
        launches = [grid.shape[0]] * grid.shape[0]
        if self.exchange == "panel":
            shape = len(grid.whole[0]), grid.shape[1]
            launches = [-(-n // chunk_width(n, *shape)) for n in columns[:, 0].tolist()]
        loading = _LABEL_WORK * self.alpha.labels * np.array(launches)
        mixed = np.outer(
            _by_range(self.alpha.slots + _COLUMN_WORK, grid.alpha_cuts) + loading,
            _by_range(self.beta.links + _ROW_WORK, grid.beta_cuts),
        )
        p_alpha, p_beta = grid.shape if self.exchange == "panel" else (1, 1)
        return (mixed + _ELEMENT_WORK * (alpha * rows / p_alpha + beta * columns / p_beta)).ravel()

    def received(self) -> np.ndarray:
        """The elements received in one product; for two_level, at most."""
        if self.exchange == "panel":
            return panel_elements(self.grid)[1]
        wanted, sizes = needed(self.reach), self.grid.block_sizes()
        if self.exchange == "two_level":
            for ranks in self.nodes:
                wanted[list(ranks)] = wanted[list(ranks)].any(axis=0)
        np.fill_diagonal(wanted, False)
        return wanted @ sizes

    def memory(self, vectors: float, integral_bytes: int) -> dict[str, np.ndarray]:
        """Bytes by category, for `vectors` blocks; those of the tables are estimated."""
        grid, sizes = self.grid, self.grid.block_sizes()
        n_alpha = len(grid.whole[1])
        width, height = int(np.diff(grid.alpha_cuts).max()), int(np.diff(grid.beta_cuts).max())
        if self.exchange == "panel":
            held, width = panel_elements(grid)[0], n_alpha
        else:
            buffers = 2 if self.double_buffer or self.exchange == "two_level" else 1
            held = np.full(grid.size, min(buffers, grid.size - 1) * sizes.max())
        pieces = 2 * min(max(PIECE, n_alpha), held.max())
        alpha, beta = self._same_spin(self.alpha.panel_bytes, self.beta.panel_bytes)
        shared = self.alpha is self.beta and (self.exchange == "panel" or grid.size == 1)
        tables = (
            alpha
            + beta * (not shared)
            + _SLOT_BYTES / TILE * _by_range(self.alpha.slots, grid.alpha_cuts)[:, None]
            + _LINK_BYTES * _by_range(self.beta.links, grid.beta_cuts)[None, :]
        )
        return {
            "vectors": np.ceil(8 * vectors * sizes).astype(np.int64),
            "exchange": 8 * (held + pieces),
            "tables": tables.ravel().astype(np.int64) + integral_bytes,
            "scratch": np.full(grid.size, 16 * width * slab_width(width, height)),
        }
