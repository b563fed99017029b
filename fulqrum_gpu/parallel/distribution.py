"""Which elements of a matrix are stored, and which rank holds each of them where."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fulqrum_gpu.parallel.grid import Grid
from fulqrum_gpu.parallel.stripe import Stripe
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.workers import offsets

Sign = Literal[1, -1]
#: A block of the matrix, by the numbers of its group of rows and its group of columns.
Pair = tuple[int, int]


class Pattern(NamedTuple):
    """The blocks of a matrix that can be non-zero; a group of strings is in at most one.

    With a sign the matrix is packed: C = sign C^T, the rows and the columns have the same groups,
    and only what lies below the diagonal is stored, times the square root of 2. For +1 the diagonal
    is stored too, as it is. Inner products are then those of the whole matrices.
    """

    row_groups: tuple[range, ...]
    column_groups: tuple[range, ...]
    pairs: tuple[Pair, ...]
    sign: Sign | None

    def stores(self, pair: Pair) -> bool:
        """Whether any of this block is stored."""
        return pair in self.pairs and (self.sign is None or pair[0] >= pair[1])

    def is_triangle(self, pair: Pair) -> bool:
        """Whether the block is its own mirror image."""
        return self.sign is not None and pair[0] == pair[1]

    @property
    def dimension(self) -> int:
        """The stored numbers."""
        total = 0
        for pair in filter(self.stores, self.pairs):
            rows, columns = len(self.row_groups[pair[0]]), len(self.column_groups[pair[1]])
            total += (
                rows * (rows + self.sign) // 2
                if self.sign and self.is_triangle(pair)
                else rows * columns
            )
        return total


class Frame(NamedTuple):
    """Where a rectangle of the matrix lies in a flat buffer.

    Its r-th row and c-th column meet at offset + r row_stride + c column_stride. A triangle has no
    row stride: there they meet at starts[offset + r] + c, with the starts of its share.
    """

    rows: Stripe
    columns: Stripe
    offset: int
    row_stride: int
    column_stride: int = 1

    def transposed(self) -> "Frame":
        """The same memory, read as the transposed matrix."""
        return Frame(self.columns, self.rows, self.offset, self.column_stride, self.row_stride)

    def with_columns(self, columns: Stripe) -> "Frame":
        """Some consecutive columns of it."""
        skipped = self.columns.place(columns.member(0)) * self.column_stride
        return self._replace(columns=columns, offset=self.offset + skipped)


class Block(NamedTuple):
    """What a share has of one stored block."""

    rows: Stripe
    columns: Stripe
    first_row: int  # among the share's rows
    frame: Frame

    def of(self, rows: Rows) -> Rows:
        """Its part of the share's table of rows."""
        return rows.part(self.first_row, self.rows.size, self.columns.size)


@dataclass(frozen=True, eq=False)
class Share:
    """Stored numbers in one flat array, block after block and row after row.

    `rows` and `columns` have an entry for every group, in a block or not, so that link tables
    serve all patterns with the same groups.
    """

    rows: tuple[Stripe, ...]
    columns: tuple[Stripe, ...]
    blocks: dict[Pair, Block]
    table: Rows  # on the host
    size: int


class Distribution:
    """A pattern on a grid. Every stored row begins at a multiple of `alignment`."""

    def __init__(self, pattern: Pattern, grid: Grid, alignment: int = 1) -> None:
        self.alignment = alignment
        self.pattern = pattern
        self.grid = grid
        self._shares: dict[int, Share] = {}

    def share(self, rank: int) -> Share:
        """What a rank holds."""
        if rank not in self._shares:
            rows = tuple(self.grid.rows(rank, group) for group in self.pattern.row_groups)
            self._shares[rank] = self._lay_out(rows, self._columns(rank))
        return self._shares[rank]

    def column_share(self, rank: int, owners: list[int]) -> tuple[Share, list[range]]:
        """All rows of a rank's columns, and where the part of each of their `owners` lies.

        The parts are those ranks' own shares, one after another.
        """
        shares = [*map(self.share, owners)]
        bounds = offsets(np.array([share.size for share in shares])).tolist()
        whole = self._lay_out(tuple(map(Stripe.of, self.pattern.row_groups)), self._columns(rank))
        firsts = offsets(np.array([rows.size for rows in whole.rows]))
        for share, start in zip(shares, bounds, strict=False):
            groups = zip(share.rows, whole.rows, firsts, strict=False)
            places = [first + mine.members() - group.start for mine, group, first in groups]
            whole.table.starts[np.concatenate(places)] = start + share.table.starts
        for pair, block in whole.blocks.items():
            whole.blocks[pair] = block._replace(frame=Frame(*block[:3], 0))
        return whole, list(map(range, bounds, bounds[1:]))

    @cached_property
    def sizes(self) -> np.ndarray:
        """The size of every rank's share, gaps included."""
        if self.alignment > 1:
            return np.array([self.share(rank).size for rank in range(self.grid.size)])
        pattern, alpha, beta = self.pattern, self.grid.alpha, self.grid.beta
        sizes = np.zeros(self.grid.shape, np.int64)
        for pair in filter(pattern.stores, pattern.pairs):
            row_owners = beta.owners(pattern.row_groups[pair[0]])
            column_owners = alpha.owners(pattern.column_groups[pair[1]])
            if not pattern.is_triangle(pair):
                widths = np.bincount(column_owners, minlength=alpha.parts)
                sizes += np.outer(widths, np.bincount(row_owners, minlength=beta.parts))
                continue
            for i in range(alpha.parts):
                mine = column_owners == i
                lengths = np.cumsum(mine) - (mine if pattern.sign == -1 else 0)
                sizes[i] += np.bincount(row_owners, lengths, beta.parts).astype(np.int64)
        return self.grid.by_rank(sizes)

    def _columns(self, rank: int) -> tuple[Stripe, ...]:
        return tuple(self.grid.columns(rank, group) for group in self.pattern.column_groups)

    def _lay_out(self, rows: tuple[Stripe, ...], columns: tuple[Stripe, ...]) -> Share:
        pattern = self.pattern
        firsts = offsets(np.array([stripe.size for stripe in rows])).tolist()
        lengths = np.zeros(firsts[-1], np.int32)
        blocks, size = {}, 0
        for pair in sorted(filter(pattern.stores, pattern.pairs)):
            down, across, first = rows[pair[0]], columns[pair[1]], firsts[pair[0]]
            mine = lengths[first : first + down.size]
            if pattern.is_triangle(pair):
                side: Literal["left", "right"] = "right" if pattern.sign == 1 else "left"
                mine[:] = np.searchsorted(across.members(), down.members(), side)
                frame = Frame(down, across, first, 0)
            else:
                mine[:] = across.size
                frame = Frame(down, across, size, across.size + -across.size % self.alignment)
            if mine.any():
                blocks[pair] = Block(down, across, first, frame)
                size += int((mine + -mine % self.alignment).sum(dtype=np.int64))
        starts = offsets(lengths + -lengths % self.alignment)[:-1]
        table = Rows(starts, lengths, int(lengths.max(initial=0)))
        return Share(rows, columns, blocks, table, size)
