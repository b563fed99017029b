"""The diagonal D of H, which is recomputed from small tables whenever it is used."""

from collections.abc import Iterator

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.parallel.distribution import Block
from fulqrum_gpu.parallel.stripe import Stripe
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.tiling import Recipe
from fulqrum_gpu.tables.diagonal import Diagonal, column_energies, diagonal_block, row_energies
from fulqrum_gpu.tables.moves import Rows

_ROW_ELEMENTS = 1 << 20  # of the diagonal, formed on the host in one go


class StoredDiagonal:
    """D at the stored determinants of one storage."""

    def __init__(self, terms: HamiltonianTerms, storage: Storage) -> None:
        self._terms = terms
        self._storage = storage
        pairs = terms.hamiltonian.pair_index.diagonal()
        self._coulomb = terms.hamiltonian.eri_pairs[1][np.ix_(pairs, pairs)]
        self._blocks = [
            (block, self._on_device(block.rows, block.columns), block.of(storage.rows))
            for block in storage.share.blocks.values()
        ]

    def _on_device(self, rows: Stripe, columns: Stripe) -> Diagonal:
        (alpha, beta), spins = self._storage.subspace.graphs, self._terms.spins
        of_rows = Recipe(
            ("row energies", rows),
            lambda: row_energies(alpha, beta, spins[1], self._coulomb, rows.members()),
        )
        of_columns = Recipe(
            ("column energies", columns),
            lambda: column_energies(alpha, spins[0], columns.members()),
        )
        return Diagonal(*self._terms.tables.get(of_rows), *self._terms.tables.get(of_columns))

    def blocks(self) -> list[tuple[Block, Diagonal, Rows]]:
        """This rank's blocks, each with its tables on the device."""
        return self._blocks

    def divide(self, x: Array, out: Array, shift: float, least: float) -> None:
        """out = x / max(|D - shift|, least); `out` may be x."""
        kernels = self._storage.runtime.device.vectors
        for _, diagonal, rows in self._blocks:
            kernels.precondition(diagonal, rows, shift, least, x, out)

    def values(self) -> np.ndarray:
        """This rank's share of D, on the host, for a storage that is not packed."""
        assert self._storage.sign is None
        parts = [
            diagonal_block(
                self._on_host(diagonal), np.arange(block.rows.size), self._lengths(block)
            ).ravel()
            for block, diagonal, _ in self._blocks
        ]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0), *parts])

    def _lengths(self, block: Block) -> np.ndarray:
        return block.of(self._storage.share.table).lengths

    def _on_host(self, diagonal: Diagonal) -> Diagonal:
        return Diagonal(*map(self._storage.runtime.device.to_host, diagonal))

    def lowest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Collective. The rows and columns of the lowest stored entries, lowest first.

        Ties go by position, so they are the same on any grid and device.
        """
        kernels = self._storage.runtime.device.vectors
        n_alpha = len(self._storage.subspace.alpha)
        by_block = (kernels.row_minima(diagonal, rows) for _, diagonal, rows in self._blocks)
        minima = np.concatenate([np.empty(0), *by_block])
        # They lie in the rows with the lowest minima, and no higher than the last of those.
        chosen = np.argsort(minima, kind="stable")[:count]
        ceiling = minima[chosen[-1]] if len(chosen) == count else np.inf
        values, keys = np.empty(0), np.empty(0, np.int64)
        for block, rows, entries in self._formed(chosen):
            if ceiling == np.inf and entries.size > count:
                ceiling = np.partition(entries, count - 1, axis=None)[count - 1]
            low = np.flatnonzero(entries <= min(ceiling, np.finfo(float).max))
            i, j = np.divmod(low, block.columns.size)
            found = block.rows.members()[rows[i]] * n_alpha + block.columns.members()[j]
            values, keys = _lowest(np.append(values, entries[i, j]), np.append(keys, found), count)
        every = self._storage.runtime.team.gather((values, keys))
        values, keys = map(np.concatenate, zip(*every, strict=True))
        return np.divmod(_lowest(values, keys, count)[1], n_alpha)

    def _formed(self, chosen: np.ndarray) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
        """Rows that are numbered through all blocks, a few at a time; infinite where unstored."""
        for block, diagonal, _ in self._blocks:
            mine = chosen[(chosen >= 0) & (chosen < block.rows.size)]
            chosen = chosen - block.rows.size
            if not len(mine):
                continue
            on_host = self._on_host(diagonal)
            lengths = self._lengths(block)
            step = max(1, _ROW_ELEMENTS // block.columns.size)
            for start in range(0, len(mine), step):
                rows = mine[start : start + step]
                yield block, rows, diagonal_block(on_host, rows, lengths)


def _lowest(values: np.ndarray, keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((keys, values))[:count]
    return values[order], keys[order]
