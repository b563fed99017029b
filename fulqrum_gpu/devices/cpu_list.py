"""The kernels of a list of determinants, on a pool of threads.

An item is a whole row, so no two threads add to one held row.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from fulqrum_gpu.devices import cpu_list_pairs, cpu_list_product
from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.devices.cpu_launch import LEAST_ELEMENTS
from fulqrum_gpu.devices.lists import PRODUCT, ListKernels, Sides
from fulqrum_gpu.tables.list_elements import Elements, Source, write_elements
from fulqrum_gpu.tables.list_items import ListItems, ListRows, ListShape
from fulqrum_gpu.tables.list_links import Pairing, Singles
from fulqrum_gpu.tables.workers import Workers

_WHOLE = 1 << 40


class CpuLists(ListKernels):
    shape = ListShape(_WHOLE, _WHOLE, _WHOLE, _WHOLE)

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def _shares(self, items: ListItems) -> list[np.ndarray]:
        """The items of each thread, dealt forwards and backwards in turn."""
        threads = max(1, min(self._workers.count, len(items.heads), items.work // LEAST_ELEMENTS))
        if threads == 1:
            return [items.heads]
        turn = np.arange(len(items.heads)) % (2 * threads)
        return [items.heads[np.minimum(turn, 2 * threads - 1 - turn) == t] for t in range(threads)]

    def _product(
        self,
        kernel: Callable[..., None],
        items: ListItems,
        rows: ListRows,
        tables: tuple[object, ...],
        sides: Sides,
        *,
        across_rows: bool = True,
    ) -> None:
        """Threads that seek from other rows than they hold sum those sides apart."""
        shares = self._shares(items)
        apart = across_rows and len(shares) > 1

        def run(heads: np.ndarray) -> Array:
            out = np.zeros(sides.y.size) if apart else sides.y
            kernel(heads, rows, *tables, sides, np.zeros(2 * rows.strings), out)
            return out

        sums = self._workers.map(run, shares)
        if apart:
            parts = self._workers.split(range(sides.y.size), LEAST_ELEMENTS)
            self._workers.map(partial(_add_all, sums, sides.y), parts)

    def _pairs(
        self,
        kernel: Callable[..., None],
        items: ListItems,
        rows: ListRows,
        tables: tuple[object, ...],
        sides: Sides,
    ) -> None:
        def run(heads: np.ndarray) -> None:
            kernel(heads, rows, *tables, sides, np.full(rows.strings, -1, np.int32))

        self._workers.map(run, self._shares(items))

    def mixed(
        self,
        items: ListItems,
        rows: ListRows,
        partners: Singles,
        singles: Singles,
        integrals: Array,
        flip: float,
        sides: Sides,
    ) -> None:
        tables = partners.links, singles, integrals
        if sides.mode == PRODUCT:
            self._product(cpu_list_product.mixed, items, rows, (*tables, float(flip)), sides)
        else:
            self._pairs(cpu_list_pairs.mixed, items, rows, tables, sides)

    def beta(self, items: ListItems, rows: ListRows, elements: Elements, sides: Sides) -> None:
        if sides.mode == PRODUCT:
            self._product(cpu_list_product.beta, items, rows, (elements,), sides)
        else:
            self._pairs(cpu_list_pairs.same_spin, items, rows, (elements, True), sides)

    def alpha(self, items: ListItems, rows: ListRows, elements: Elements, sides: Sides) -> None:
        if sides.mode == PRODUCT:
            kernel = cpu_list_product.alpha
            self._product(kernel, items, rows, (elements,), sides, across_rows=False)
        else:
            self._pairs(cpu_list_pairs.same_spin, items, rows, (elements, False), sides)

    def elements(self, source: Source, pairing: Pairing, table: Elements) -> None:
        write_elements(source, pairing, table, self._workers)

    def diagonal(
        self, energies: Array, closed: Array, constant: float, factor: float, x: Array, y: Array
    ) -> None:
        for start in range(0, y.size, LEAST_ELEMENTS):
            part = slice(start, start + LEAST_ELEMENTS)
            entries = constant + (energies[part] if energies.size else 0.0)
            y[part] += (entries + factor * closed[part] if closed.size else entries) * x[part]


def _add_all(sums: list[Array], y: Array, part: range) -> None:
    for each in sums:
        y[part.start : part.stop] += each[part.start : part.stop]
