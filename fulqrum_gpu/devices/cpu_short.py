"""Cheap products on the CPU: the same kernels and tables, in FP32 and without gaps."""

from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.devices import cpu_terms, cpu_vectors
from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.devices.cpu_launch import LEAST_ELEMENTS, CpuTerms, CpuVectors, Threaded
from fulqrum_gpu.devices.short import Short, ShortTable, ShortTerms, ShortTraits, ShortVectors
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.mixed import Couplings, Items, Tiles
from fulqrum_gpu.tables.moves import SQUARE, Moves, Rows
from fulqrum_gpu.tables.observables import LabelLists, RowLinks
from fulqrum_gpu.tables.panels import Panels
from fulqrum_gpu.tables.workers import Workers

_LEAST_PANELS = 256  # for one thread


class CpuShortVectors(Threaded, ShortVectors):
    square = SQUARE

    def __init__(self, workers: Workers) -> None:
        super().__init__(workers)
        self._kernels = CpuVectors(workers)

    def narrow(self, factor: float, x: Array, rows: Rows, out: Array, out_rows: Rows) -> None:
        args = float(factor), x, rows, out, out_rows, False
        self._split_rows(cpu_vectors.convert, len(rows.starts), rows.longest, *args)

    def widen(self, factor: float, x: Array, rows: Rows, out: Array, out_rows: Rows) -> None:
        args = float(factor), x, rows, out, out_rows, True
        self._split_rows(cpu_vectors.convert, len(rows.starts), rows.longest, *args)

    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        return self._kernels.dots(vectors, other)

    def combine(self, weights: ArrayLike, vectors: Array, out: Array) -> None:
        self._kernels.combine(weights, vectors, out)

    def add_rows(self, vectors: Array, out: Array) -> None:
        self._kernels.add_rows(vectors, out)

    def move(self, moves: Moves, starts: Array, source: Array, target: Array, *, add: bool) -> None:
        self._kernels.move(moves, starts, source, target, add=add)

    def write_diagonal(
        self, diagonal: Diagonal, rows: Rows, shift: float, factor: float, out: Array
    ) -> None:
        args = diagonal, rows, float(shift), float(factor), out
        self._split_rows(cpu_vectors.write_diagonal, len(rows.starts), rows.longest, *args)

    def add_diagonal(self, d: Array, slack: float, x: Array, y: Array) -> None:
        args = d, np.float32(slack), x, y
        self._split(cpu_vectors.add_diagonal, len(d), LEAST_ELEMENTS, *args)

    def divide(
        self, d: Array, shift: float, least: float, factor: float, x: Array, out: Array
    ) -> None:
        args = d, np.float32(shift), np.float32(least), np.float32(factor), x, out
        self._split(cpu_vectors.divide, len(d), LEAST_ELEMENTS, *args)


class CpuShortTerms(Threaded, ShortTerms):
    def __init__(self, workers: Workers, kernels: CpuTerms) -> None:
        super().__init__(workers)
        self._kernels = kernels

    def couplings(self, couplings: Couplings) -> Couplings:
        return couplings._replace(integrals=couplings.integrals.astype(np.float32))

    def tiles(self, tiles: Tiles) -> Tiles:
        return tiles

    def items(self, couplings: Couplings, items: Items) -> Items:
        return items

    def panels(self, panels: Panels, factor: float, own_sources: np.ndarray) -> Panels:
        short = panels._replace(fragments=np.empty_like(panels.fragments, np.float32))
        np.multiply(panels.fragments, factor, out=short.fragments)
        self._split(cpu_terms.clear_diagonal, len(short.heads), _LEAST_PANELS, short, own_sources)
        return short

    def mixed(
        self,
        couplings: ShortTable,
        tiles: ShortTable,
        items: ShortTable,
        x: Array,
        y: Array,
        rows: Rows,
    ) -> None:
        tables = cast(Couplings, couplings), cast(Tiles, tiles), cast(Items, items)
        self._kernels.mixed(*tables, x, y, rows)

    def same_spin(self, panels: ShortTable, x: Array, y: Array) -> None:
        self._kernels.same_spin(cast(Panels, panels), x, y)

    def spin_flips(
        self, lists: LabelLists, links: RowLinks, scale: float, x: Array, y: Array, rows: Rows
    ) -> None:
        self._kernels.spin_flips(lists, links, scale, x, y, rows)


class CpuShort(Short):
    dtype = np.dtype(np.float32)
    form = "numba"
    error = 1e-6
    traits = ShortTraits(itemsize=4, alignment=1, least_size=1 << 14)

    def __init__(self, workers: Workers, terms: CpuTerms) -> None:
        self.vectors = CpuShortVectors(workers)
        self.terms = CpuShortTerms(workers, terms)
