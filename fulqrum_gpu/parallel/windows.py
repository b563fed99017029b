"""Between stored shares and windows: the dense slabs of the whole matrix that kernels work on.

A window is filled from patches. A patch is a rectangle of one share, which lies in the window as
it is or, in a packed matrix, as its mirror image. Adding a window to the shares goes the same way
back. No window is larger than a slab, so a packed vector is never expanded whole.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fulqrum_gpu.parallel.distribution import Distribution, Frame, Pair, Pattern
from fulqrum_gpu.parallel.schedule import Rectangle, Term
from fulqrum_gpu.parallel.stripe import Stripe
from fulqrum_gpu.tables.moves import EVERYTHING

WINDOW = "window"  # the buffer in which they lie
#: Elements of a window of a same-spin term, at the least; one of the mixed term has twice as many.
SLAB = 1 << 24
_SLAB_COLUMNS, _LEAST_COLUMNS = 128, 32  # what a block of the same-spin kernel takes, and a warp
_LINE, _SECTORS = 16, 4  # doubles in a line of a GPU's cache, and its sectors
_BANDS, _LEAST_BANDED = 8, 256  # a triangle of so many rows travels as so many rectangles


class Factors(NamedTuple):
    """What a window gets of a packed matrix's stored numbers, off the diagonal and on it."""

    off: float
    on: float


#: The window holds sqrt(2) C, on which every term gives numbers that can be stored as they are.
FOR_PRODUCTS = Factors(1.0, math.sqrt(2))
#: The window holds C.
AMPLITUDES = Factors(math.sqrt(0.5), 1.0)


class Region(NamedTuple):
    """Rows and columns of one block of the whole matrix."""

    pair: Pair
    rows: Stripe
    columns: Stripe

    @property
    def size(self) -> int:
        """Its elements."""
        return self.rows.size * self.columns.size


class Patch(NamedTuple):
    """A part of a stored block, and the number of the region in which it lies."""

    stored: Region
    region: int
    mirrored: bool


def slab_width(strings: int, elements: int) -> int:
    """The columns of a same-spin window with so many rows, in about so many elements."""
    fitting = elements // max(strings, 1)
    return fitting // _SLAB_COLUMNS * _SLAB_COLUMNS or _LEAST_COLUMNS


def frames_for(
    regions: Iterable[Region], term: Term, alignment: int, offset: int = 0
) -> tuple[list[Frame], int]:
    """Windows one after another, and where they end. Those of the alpha term lie transposed.

    Their rows are aligned at least as the stored ones are, and long rows to a line of the cache.
    """
    frames, line = [], max(_LINE, _SECTORS * alignment)
    for _, rows, columns in regions:
        lines, across = (columns, rows) if term == "alpha" else (rows, columns)
        unit = line if across.size > 4 * line else max(2, alignment)
        frame = Frame(lines, across, offset, -(-across.size // unit) * unit)
        frames.append(frame.transposed() if term == "alpha" else frame)
        offset += -(-lines.size * frame.row_stride // line) * line
    return frames, offset


def patches(distribution: Distribution, holder: int, regions: Sequence[Region]) -> list[Patch]:
    """All that a rank holds of the regions."""
    pattern, grid, found = distribution.pattern, distribution.grid, []
    # On one rank nothing travels, and bands only spare the kernel some empty squares.
    least_banded = _LEAST_BANDED * (_BANDS if grid.size == 1 else 1)
    for number, (pair, rows, columns) in enumerate(regions):
        images = [(pair, rows, columns, False)]
        if pattern.sign:
            images.append(((pair[1], pair[0]), columns, rows, True))
        for block, down, across, mirrored in images:
            if pattern.stores(block):
                down = down.meet(grid.rows(holder, pattern.row_groups[block[0]]))
                across = across.meet(grid.columns(holder, pattern.column_groups[block[1]]))
                parts = _trimmed(pattern, Region(block, down, across), least_banded)
                found += [Patch(part, number, mirrored) for part in parts if part.size]
    return found


def overhang(parts: int, rows: float) -> float:
    """The share by which rectangles exceed a triangle of so many rows, cut in so many parts."""
    return 1 / (parts * (_BANDS if rows / parts >= _LEAST_BANDED else 1))


def _trimmed(pattern: Pattern, region: Region, least_banded: int) -> Iterator[Region]:
    """Rectangles that cover what is stored of a region, and little else."""
    pair, rows, columns = region
    if not pattern.is_triangle(pair):
        yield region
        return
    crossing = rows.within(columns.start, columns.stop)
    bands = _BANDS if crossing.size >= least_banded else 1
    for k in range(bands):
        band = crossing.part(k, bands)
        yield Region(pair, band, columns.within(columns.start, band.stop))
    yield Region(pair, rows.within(columns.stop, rows.stop), columns)


def _in_window(patch: Patch, frames: Sequence[Frame]) -> Frame:
    frame = frames[patch.region]
    return frame.transposed() if patch.mirrored else frame


def _stored_reach(pattern: Pattern, patch: Patch) -> int:
    return int(pattern.sign == 1) if pattern.is_triangle(patch.stored.pair) else EVERYTHING


def carried(pattern: Pattern, patch: Patch, source: Frame, target: Frame) -> Rectangle:
    """The stored numbers of a patch, as they are."""
    return Rectangle(*patch.stored[1:], source, target, _stored_reach(pattern, patch), 1.0, 1.0)


def unpacked(
    pattern: Pattern, patch: Patch, source: Frame, windows: Sequence[Frame], factors: Factors
) -> Rectangle:
    """A patch on its way into its window."""
    factor = factors.off if pattern.sign else 1.0
    if patch.mirrored and pattern.sign == -1:
        factor = -factor
    reach, on_diagonal = EVERYTHING, factor
    if pattern.is_triangle(patch.stored.pair):  # the diagonal comes with the unmirrored half
        reach = 0 if patch.mirrored else 1
        on_diagonal = factors.on if pattern.sign == 1 else 0.0
    target = _in_window(patch, windows)
    return Rectangle(*patch.stored[1:], source, target, reach, factor, on_diagonal)


def folded(pattern: Pattern, patch: Patch, windows: Sequence[Frame], target: Frame) -> Rectangle:
    """A patch on its way out of a window Y. Together they give Y + sign Y^T."""
    factor = -1.0 if patch.mirrored and pattern.sign == -1 else 1.0
    source, reach = _in_window(patch, windows), _stored_reach(pattern, patch)
    return Rectangle(*patch.stored[1:], source, target, reach, factor, factor)


def held_frame(distribution: Distribution, rank: int, patch: Patch) -> Frame:
    """Where a patch's block lies in its holder's share."""
    block = distribution.share(rank).blocks.get(patch.stored.pair)
    # A share lacks a block only if it has none of it but places on an unstored diagonal.
    return block.frame if block else Frame(*patch.stored[1:], 0, 1)
