"""The form in which the vectors of one symmetry are held."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.formats.chunks import AnyChunk, Chunk
from fulqrum_gpu.parallel.distribution import Distribution, Pattern, Sign
from fulqrum_gpu.parallel.program import Program
from fulqrum_gpu.parallel.schedule import Schedule, Term
from fulqrum_gpu.parallel.windows import Factors
from fulqrum_gpu.spaces.addresses import Addresses, add_chunks, locate_all, share_addresses
from fulqrum_gpu.spaces.subspace import Strings
from fulqrum_gpu.spaces.tiling import Tiling
from fulqrum_gpu.tables.moves import SQUARE, Rows

CHUNK = 1 << 23  # amplitudes that pass through the host at a time


class Storage:
    """Each rank holds a flat array of `size` numbers, and inner products are those of the states.

    Args:
        irrep: only this irrep's blocks are held; with None, the whole matrix.
        sign: if given, C = sign C^T, and only half of it is held.
        inner: whether only the subspace's inner strings take part.
        short: whether the numbers are the device's short ones, with gaps that align the rows.
        pattern: its blocks, where they lie on other strings than the subspace's. Only an operator's
            output can be held so.
    """

    def __init__(
        self,
        tiling: Tiling,
        irrep: int | None = None,
        sign: Sign | None = None,
        *,
        inner: bool = False,
        short: bool = False,
        pattern: Pattern | None = None,
    ) -> None:
        self.tiling = tiling
        self.runtime = tiling.runtime
        self.subspace = tiling.subspace
        self.irrep = irrep
        self.sign = sign
        self.short = short
        self.dtype = self.runtime.short.dtype if short else DOUBLE
        self._inner = inner
        pattern = pattern or tiling.subspace.pattern(irrep, sign, inner=inner)
        alignment = self.runtime.short.alignment if short else 1
        self.distribution = Distribution(pattern, tiling.layout.grid, alignment)
        self.share = self.distribution.share(self.runtime.team.rank)
        #: The stored numbers on this rank, and on all.
        self.size = self.share.size
        self.dimension = pattern.dimension
        self._programs: dict[tuple[tuple[Term, ...], Factors | None], Program] = {}

    @cached_property
    def shortened(self) -> Storage:
        """The same determinants in short numbers."""
        return Storage(self.tiling, self.irrep, self.sign, inner=self._inner, short=True)

    def empty(self, *count: int) -> Array:
        """A vector, or `count` of them as rows."""
        return self.runtime.device.empty(*count, self.size, dtype=self.dtype)

    @cached_property
    def rows(self) -> Rows:
        """Where its rows lie, on the device."""
        return self.runtime.device.load(self.share.table)

    def program(
        self, terms: tuple[Term, ...], target: Storage, reading: Factors | None = None
    ) -> Program:
        """This rank's steps for applying the terms from here to `target`."""
        if target is self and (terms, reading) in self._programs:
            return self._programs[terms, reading]
        schedule = self.tiling.layout.schedule(
            self.distribution, target.distribution, self.runtime.team.rank, terms, reading
        )
        program = self.ready(schedule)
        if target is self:
            self._programs[terms, reading] = program
        return program

    def ready(self, schedule: Schedule) -> Program:
        """A schedule with the tables that move numbers of this type."""
        square = self.runtime.short.vectors.square if self.short else SQUARE
        return Program(schedule, self.runtime.device, square)

    @cached_property
    def _addresses(self) -> Addresses:
        pattern = self.distribution.pattern
        n_beta = max(len(self.subspace.beta), *(group.stop for group in pattern.row_groups))
        n_alpha = max(len(self.subspace.alpha), *(group.stop for group in pattern.column_groups))
        return share_addresses(self.share, n_beta, n_alpha)

    def places(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where this rank stores the elements [rows, columns], given by position, or -1."""
        return locate_all(self._addresses, rows, columns)

    @cached_property
    def _own_images(self) -> Array:
        strings = np.arange(len(self.subspace.alpha))
        places = self.places(strings, strings)
        return self.runtime.device.upload(places[places >= 0])

    def scale_own_images(self, x: Array, factor: float) -> None:
        """Scale the diagonal of a packed matrix, which unlike the rest is stored as it is."""
        if self.sign == 1 and len(self._own_images):
            self.runtime.device.vectors.scale_at(x, self._own_images, factor)

    def noise(self, rng: np.random.Generator, x: Array) -> None:
        """Fill x with its part of a random vector that is the same on any grid and device."""
        device = self.runtime.device
        row_keys = rng.integers(2**64, size=len(self.subspace.beta), dtype=np.uint64)
        column_keys = rng.integers(2**64, size=len(self.subspace.alpha), dtype=np.uint64)
        for block in self.share.blocks.values():
            down = device.upload(row_keys[block.rows.members()])
            across = device.upload(column_keys[block.columns.members()])
            device.vectors.noise(down, across, block.of(self.rows), x)

    def chunks(self, x: Array) -> Iterator[Chunk]:
        """This rank's part of x, on the host; on the CPU the values are views of it."""
        subspace = self.subspace
        for block in self.share.blocks.values():
            starts, lengths, longest = block.of(self.share.table)
            rows = subspace.beta.order[block.rows.members()]
            columns = subspace.alpha.order[block.columns.members()]
            step = max(1, CHUNK // longest)
            for first in range(0, len(rows), step):
                part = slice(first, first + step)
                counts = lengths[part].astype(np.int64)
                values = self.runtime.device.to_host(
                    x[starts[first] : starts[first] + counts.sum()]
                )
                yield Chunk(rows[part], columns[: counts[-1]], counts, values, self.sign)

    def fill(self, strings: Strings, chunks: Iterable[AnyChunk], x: Array) -> None:
        """x = the part that lies here of a vector on `strings`, from the chunks of all ranks."""
        device, subspace = self.runtime.device, self.subspace
        values = np.zeros(self.size, self.dtype)
        positions = subspace.alpha.find(strings[0]), subspace.beta.find(strings[1])
        add_chunks(chunks, *positions, self._addresses, self.sign, values)
        device.copy(values, x)
        device.lanes.finish()
