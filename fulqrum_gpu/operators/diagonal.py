"""The diagonal D of H, which is recomputed from small tables whenever it is used."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.parallel.distribution import Block
from fulqrum_gpu.parallel.stripe import Stripe
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.tiling import Recipe
from fulqrum_gpu.tables.diagonal import (
    ColumnEnergies,
    Diagonal,
    Lowest,
    RowEnergies,
    column_energies,
    coulomb_matrix,
    diagonal_block,
    keep_lowest,
    row_energies,
)
from fulqrum_gpu.tables.moves import Rows

_NO_KEY = np.iinfo(np.int64).max


class _Half(NamedTuple):
    """What one spin gives to a `Diagonal`. A device leaves the last field on the host."""

    energies: Array
    terms: Array
    on_host: RowEnergies | ColumnEnergies

    @classmethod
    def of(cls, table: RowEnergies | ColumnEnergies) -> "_Half":
        return cls(table[0], table[1], table)


class StoredDiagonal:
    """D at the stored determinants of one storage."""

    def __init__(self, terms: HamiltonianTerms, storage: Storage) -> None:
        self._terms = terms
        self._storage = storage
        self._coulomb = coulomb_matrix(terms.hamiltonian)
        blocks = storage.share.blocks.values()
        recipes = [self._recipes(block.rows, block.columns) for block in blocks]
        terms.tables.begin(recipe for pair in recipes for recipe in pair)
        self._blocks: list[tuple[Block, Diagonal, Rows]] = []
        self.on_host: list[Diagonal] = []
        for block, pair in zip(blocks, recipes, strict=True):
            down, across = map(terms.tables.get, pair)
            self._blocks.append((block, Diagonal(*down[:2], *across[:2]), block.of(storage.rows)))
            self.on_host.append(Diagonal(*down.on_host, *across.on_host))

    def _recipes(self, rows: Stripe, columns: Stripe) -> tuple[Recipe[_Half], Recipe[_Half]]:
        (alpha, beta), spins = self._terms.graphs, self._terms.spins
        coulomb = self._coulomb
        of_rows = Recipe(
            ("row energies", rows),
            lambda: _Half.of(row_energies(alpha, beta, spins[1], coulomb, rows.members())),
        )
        of_columns = Recipe(
            ("column energies", columns),
            lambda: _Half.of(column_energies(alpha, spins[0], columns.members())),
        )
        return of_rows, of_columns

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
            diagonal_block(diagonal, np.arange(block.rows.size), self._lengths(block)).ravel()
            for (block, _, _), diagonal in zip(self._blocks, self.on_host, strict=True)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0), *parts])

    def _lengths(self, block: Block) -> np.ndarray:
        return block.of(self._storage.share.table).lengths

    def lowest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Collective. The rows and columns of the lowest stored entries, lowest first.

        Ties go by position, so they are the same on any grid and device.
        """
        every = self._storage.runtime.team.gather(self._own_lowest(count))
        values, keys = map(np.concatenate, zip(*every, strict=True))
        keys = keys[np.lexsort((keys, values))[:count]]
        return np.divmod(keys[keys != _NO_KEY], len(self._storage.subspace.alpha))

    def _own_lowest(self, count: int) -> Lowest:
        """Only rows whose minimum can still count are formed, the likeliest first."""
        kernels, n_alpha = self._storage.runtime.device.vectors, len(self._storage.subspace.alpha)
        minima = [kernels.row_minima(diagonal, rows) for _, diagonal, rows in self._blocks]
        # So many rows each have an entry up to the last of their minima.
        ceiling = np.sort(np.concatenate([np.full(count, np.finfo(float).max), *minima]))[count - 1]
        lowest = Lowest(np.full(count, ceiling), np.full(count, _NO_KEY))
        for number in np.argsort([of_block.min() for of_block in minima]):
            block, of_rows = self._blocks[number][0], minima[number]
            keys = block.rows.members() * n_alpha, block.columns.members()
            rows, lengths = np.argsort(of_rows), self._lengths(block)
            keep_lowest(self.on_host[number], rows, of_rows, lengths, keys, lowest)
        return lowest
