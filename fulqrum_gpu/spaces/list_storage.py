"""The form in which the vectors of a list of determinants are held."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.formats.chunks import AnyChunk, ListChunk
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.spaces.listing import Listing
from fulqrum_gpu.spaces.storage import CHUNK, Storage
from fulqrum_gpu.spaces.subspace import Strings
from fulqrum_gpu.tables.bits import compiled, leaf
from fulqrum_gpu.tables.list_items import ListRows, find, find_all
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.workers import batches, offsets

_ROOT_HALF = math.sqrt(0.5)


class ListStorage:
    """The determinants of one irrep, or with None all. Each rank has whole rows in a flat array.

    A determinant's *place* counts through the ranks' arrays, one after another.

    Attributes:
        table: all ranks' rows, on the host.
        sizes, firsts: each rank's number of determinants, and its first place.
        own: this rank's rows that are not empty, in the order in which they lie.
    """

    sign = None
    dtype = DOUBLE

    def __init__(self, tiling: Listing, irrep: int | None = None) -> None:
        self.tiling = tiling
        self.runtime = tiling.runtime
        self.subspace = tiling.subspace
        self.irrep = irrep
        team = self.runtime.team
        self.table = self.subspace.rows(irrep, np.argsort(tiling.owners, kind="stable"))
        sizes = np.bincount(tiling.owners, self.table.lengths, team.size).astype(np.int64)
        self.sizes: list[int] = sizes.tolist()
        self.firsts: list[int] = offsets(sizes).tolist()
        self.size, self.first = self.sizes[team.rank], self.firsts[team.rank]
        self.dimension = self.firsts[-1]
        self.own = np.flatnonzero((tiling.owners == team.rank) & (self.table.lengths > 0))

    def empty(self, *count: int) -> Array:
        """A vector, or `count` of them as rows."""
        return self.runtime.device.empty(*count, self.size)

    def release(self) -> None:
        """Free what it has put on the device, until that is needed again."""
        for name in ("rows", "in_product"):
            vars(self).pop(name, None)

    @cached_property
    def rows(self) -> ListRows:
        """`table` on the device."""
        return self.runtime.device.load(self.table)

    @cached_property
    def as_one_row(self) -> Rows:
        """This rank's array, for the kernels that take a block."""
        table = Rows(np.zeros(1, np.int64), np.full(1, self.size, np.int32), self.size)
        return self.runtime.device.load(table)

    @property
    def columns(self) -> np.ndarray:
        """The position of the alpha string of each of this rank's determinants."""
        return self.table.columns[self.first : self.first + self.size]

    def by_determinant(self, of_rows: np.ndarray) -> np.ndarray:
        """Something that each beta string has, for each of this rank's determinants."""
        return np.repeat(of_rows[self.own], self.table.lengths[self.own], axis=0)

    def rows_at(self, places: np.ndarray) -> np.ndarray:
        """The position of the beta string at each of these places of this rank's array."""
        ends = self.table.starts[self.own] + self.table.lengths[self.own] - self.first
        return self.own[np.searchsorted(ends, places, side="right")]

    @cached_property
    def _own_table(self) -> ListRows:
        """Only this rank's rows, by their places in its array."""
        mine = self.tiling.owners == self.runtime.team.rank
        starts, lengths = self.table.starts - self.first, self.table.lengths * mine
        return ListRows(starts, lengths, self.columns, self.table.strings)

    def places(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where this rank stores the elements [rows, columns], given by position, or -1."""
        return find_all(self._own_table, rows, columns)

    @cached_property
    def in_product(self) -> tuple[Storage, Array]:
        """The same irrep on the mask, and there the place of each of this rank's determinants."""
        assert self.tiling.mask is not None
        product = Storage(self.tiling.mask, self.irrep)
        return product, self._places_in(product)

    def _places_in(self, larger: "Storage | ListStorage") -> Array:
        rows = self.by_determinant(np.arange(len(self.subspace.beta)))
        return self.runtime.device.upload(larger.places(rows, self.columns))

    def padded(self, x: Array, larger: "ListStorage | None" = None) -> Array:
        """x with zeros for the further determinants of a storage; by default, of the mask."""
        target, places = (larger, self._places_in(larger)) if larger else self.in_product
        whole = target.empty()
        self.runtime.device.zero(whole)
        whole[places] = x
        return whole

    def noise(self, rng: np.random.Generator, x: Array) -> None:
        """Fill x with its part of a random vector that is the same on any ranks and device."""
        device = self.runtime.device
        row_keys = rng.integers(2**64, size=len(self.subspace.beta), dtype=np.uint64)
        column_keys = rng.integers(2**64, size=len(self.subspace.alpha), dtype=np.uint64)
        keys = self.by_determinant(row_keys)
        keys += column_keys[self.columns]
        one_row = device.zeros(1, dtype=np.uint64)
        device.vectors.noise(one_row, device.upload(keys), self.as_one_row, x)

    def chunks(self, x: Array) -> Iterator[ListChunk]:
        """This rank's part of x, on the host; on the CPU the values are views of it."""
        lengths = self.table.lengths[self.own].astype(np.int64)
        starts, alpha_indices = offsets(lengths), self.subspace.alpha.order.astype(np.int32)
        for part in batches(lengths, CHUNK) if self.size else ():
            span = slice(starts[part.start], starts[part.stop])
            yield ListChunk(
                self.subspace.beta.order[self.own[part]],
                alpha_indices[self.columns[span]],
                lengths[part],
                self.runtime.device.to_host(x[span]),
            )

    def fill(self, strings: Strings, chunks: Iterable[AnyChunk], x: Array) -> None:
        """x = the part that lies here of a vector on `strings`, from the chunks of all ranks."""
        device, subspace, values = self.runtime.device, self.subspace, np.zeros(self.size)
        positions = subspace.alpha.find(strings[0]), subspace.beta.find(strings[1])
        for chunk in chunks:
            if isinstance(chunk, ListChunk):
                _add_listed(chunk, *positions, self._own_table, values)
            else:
                _add_matrix(chunk[:4], chunk.sign or 0, *positions, self._own_table, values)
        device.copy(values, x)
        device.lanes.finish()


@dataclass(frozen=True, eq=False)
class ListState:
    """`vector` is this rank's share, on its device."""

    storage: ListStorage
    vector: Array

    def chunks(self) -> Iterator[ListChunk]:
        """This rank's part, on the host."""
        return self.storage.chunks(self.vector)

    def amplitudes(self) -> np.ndarray:
        """Collective. One for each determinant of the list, in its order, on the host."""
        listed, team = self.storage.subspace.listed, self.storage.runtime.team
        require_host_bytes(2 * self.vector.itemsize * len(listed), "the whole vector")
        alpha, beta = (np.arange(len(spin)) for spin in listed.strings)
        lengths = np.diff(listed.starts).astype(np.int32)
        rows, whole = (
            ListRows(listed.starts, lengths, listed.columns, len(alpha)),
            np.zeros(len(listed)),
        )
        for chunk in self.chunks():
            _add_listed(chunk, alpha, beta, rows, whole)
        return team.sum(whole) if team.size > 1 else whole


@leaf
def _add_listed(
    chunk: ListChunk, alpha: np.ndarray, beta: np.ndarray, rows: ListRows, out: np.ndarray
) -> None:
    """`alpha` and `beta` give the number in `rows` of each of the chunk's strings, or -1."""
    stop = 0
    for i in range(len(chunk.rows)):
        row, first, stop = beta[chunk.rows[i]], stop, stop + chunk.lengths[i]
        for j in range(first, stop if row >= 0 and rows.lengths[row] else first):
            place = find(rows, row, alpha[chunk.columns[j]])
            if place >= 0:
                out[place] += chunk.values[j]


@compiled
def _add_matrix(
    stored: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    sign: int,
    alpha: np.ndarray,
    beta: np.ndarray,
    rows: ListRows,
    out: np.ndarray,
) -> None:
    """The same for part of a product, of which only the list's determinants are read."""
    down, across, lengths, values = stored
    firsts = np.zeros(len(down) + 1, np.int64)
    for i in range(len(down)):
        firsts[i + 1] = firsts[i] + lengths[i]
    for mirrored in range(2 if sign else 1):
        as_beta, as_alpha = (across, down) if mirrored else (down, across)
        numbers = np.full(rows.strings, -1, np.int64)
        for k in range(len(as_alpha)):
            if alpha[as_alpha[k]] >= 0:
                numbers[alpha[as_alpha[k]]] = k
        for k in range(len(as_beta)):
            row = beta[as_beta[k]]
            for place in range(rows.starts[row], rows.starts[row] + rows.lengths[row] * (row >= 0)):
                other = numbers[rows.columns[place]]
                i, j = (other, k) if mirrored else (k, other)
                if other < 0 or j >= lengths[i]:
                    continue
                if sign and down[i] != across[j]:
                    out[place] += (sign if mirrored else 1) * _ROOT_HALF * values[firsts[i] + j]
                elif not mirrored:
                    out[place] += values[firsts[i] + j]
