"""The diagonals of H and of S^2 on a list of determinants, which are stored."""

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.spaces.list_storage import ListStorage
from fulqrum_gpu.tables.bits import leaf, popcount
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.list_items import ListRows

_LEAST_ROWS = 256  # of one thread's turn


class ListDiagonal:
    """D at this rank's determinants of one storage; `tables` give it for all strings."""

    def __init__(self, tables: Diagonal, storage: ListStorage) -> None:
        self._storage = storage
        device, workers = storage.runtime.device, storage.runtime.workers
        values = np.empty(storage.size)
        workers.map(
            lambda part: _entries(
                tables, storage.table, storage.own[part.start : part.stop], storage.first, values
            ),
            workers.split(range(len(storage.own)), _LEAST_ROWS),
        )
        self.on_device = device.upload(values)
        no_terms = device.empty(0, storage.size, dtype=np.int16)
        self._as_block = Diagonal(device.zeros(1), device.zeros(1, 1), self.on_device, no_terms)

    def values(self) -> np.ndarray:
        """This rank's share, on the host."""
        return self._storage.runtime.device.to_host(self.on_device)

    def divide(self, x: Array, out: Array, shift: float, least: float) -> None:
        """out = x / max(|D - shift|, least); `out` may be x."""
        kernels, rows = self._storage.runtime.device.vectors, self._storage.as_one_row
        kernels.precondition(self._as_block, rows, shift, least, x, out)

    def lowest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Collective. The rows and columns of the lowest entries, lowest first.

        Ties go by position, so they are the same on any ranks and device.
        """
        storage, values = self._storage, self.values()
        places = lowest_places(values, count)
        own = values[places], storage.rows_at(places), storage.columns[places].astype(np.int64)
        values, rows, columns = map(
            np.concatenate, zip(*storage.runtime.team.gather(own), strict=True)
        )
        kept = np.lexsort((columns, rows, values))[:count]
        return rows[kept], columns[kept]


def lowest_places(values: np.ndarray, count: int) -> np.ndarray:
    """Where the lowest so many are; of equal ones, the first."""
    if len(values) <= count:
        return np.arange(len(values))
    last = np.partition(values, count - 1)[count - 1]
    below = np.flatnonzero(~(values >= last))  # with any NaN, which the solve then reports
    return np.append(below, np.flatnonzero(values == last)[:count])[:count]


def closed_shells(storage: ListStorage) -> np.ndarray:
    """The doubly occupied orbitals of each of this rank's determinants."""
    alpha, beta = storage.subspace.graphs
    counts = np.empty(storage.size, np.uint8)
    _closed_shells(alpha.words, beta.words, storage.table, storage.own, storage.first, counts)
    return counts


@leaf
def _entries(
    tables: Diagonal, rows: ListRows, own: np.ndarray, first: int, out: np.ndarray
) -> None:
    for row in own:
        for place in range(rows.starts[row], rows.starts[row] + rows.lengths[row]):
            column = rows.columns[place]
            value = tables.rows[row] + tables.columns[column]
            for k in range(len(tables.terms)):
                value += tables.fields[row, tables.terms[k, column]]
            out[place - first] = value


@leaf
def _closed_shells(
    alpha: np.ndarray,
    beta: np.ndarray,
    rows: ListRows,
    own: np.ndarray,
    first: int,
    out: np.ndarray,
) -> None:
    for row in own:
        for place in range(rows.starts[row], rows.starts[row] + rows.lengths[row]):
            low, high = alpha[rows.columns[place], 0], alpha[rows.columns[place], 1]
            out[place - first] = popcount(low & beta[row, 0]) + popcount(high & beta[row, 1])
