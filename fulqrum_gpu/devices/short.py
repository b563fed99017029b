"""What cheap products ask of a device: kernels on short numbers, FP16 on a GPU and FP32 on the CPU.

A short vector is a flat array whose stored rows each begin at a multiple of `alignment`. The gaps
hold zeros. Callers scale their numbers into the range of FP16, on any device.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.mixed import Couplings, Items, Tiles
from fulqrum_gpu.tables.moves import Moves, Rows
from fulqrum_gpu.tables.observables import LabelLists, RowLinks
from fulqrum_gpu.tables.panels import Panels

#: A named tuple on the device, in whatever form its own kernels read.
ShortTable: TypeAlias = tuple[object, ...]


class ShortVectors(ABC):
    """Passes over short vectors. A set of them is a matrix, whose rows may lie at any stride."""

    #: The side of the squares in which `move` wants its table counted.
    square: int

    @abstractmethod
    def narrow(self, factor: float, x: Array, rows: Rows, out: Array, out_rows: Rows) -> None:
        """The short vector out = factor * the FP64 vector x; its gaps are not written."""

    @abstractmethod
    def widen(self, factor: float, x: Array, rows: Rows, out: Array, out_rows: Rows) -> None:
        """The FP64 vector out += factor * the short vector x."""

    @abstractmethod
    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        """vectors @ other, on the host and as FP64."""

    @abstractmethod
    def combine(self, weights: ArrayLike, vectors: Array, out: Array) -> None:
        """out = weights @ vectors; `out` may be rows of `vectors`.

        A vector whose weights are all zero is not read, and may hold anything.
        """

    @abstractmethod
    def add_rows(self, vectors: Array, out: Array) -> None:
        """out += the sum of the vectors, rounded once."""

    @abstractmethod
    def move(self, moves: Moves, starts: Array, source: Array, target: Array, *, add: bool) -> None:
        """As `VectorKernels.move`."""

    @abstractmethod
    def write_diagonal(
        self, diagonal: Diagonal, rows: Rows, shift: float, factor: float, out: Array
    ) -> None:
        """out = factor (D - shift) on one block, from tables in FP64; gaps are not written."""

    @abstractmethod
    def add_diagonal(self, d: Array, slack: float, x: Array, y: Array) -> None:
        """y += (d - slack |d|) x, but y = 0 in the gaps, where d is infinite."""

    @abstractmethod
    def divide(
        self, d: Array, shift: float, least: float, factor: float, x: Array, out: Array
    ) -> None:
        """out = factor x / max(|d - shift|, least); `out` may be x."""


class ShortTerms(ABC):
    """The terms of H and S^2 on short windows. Their tables come from the device's FP64 ones."""

    @abstractmethod
    def couplings(self, couplings: Couplings) -> ShortTable:
        """From a table on the host, whose integrals are scaled already."""

    @abstractmethod
    def tiles(self, tiles: Tiles) -> ShortTable:
        """From a table on the device."""

    @abstractmethod
    def items(self, couplings: Couplings, items: Items) -> ShortTable:
        """From a table on the device; `couplings` are those on the host."""

    @abstractmethod
    def panels(self, panels: Panels, factor: float, own_sources: np.ndarray) -> ShortTable:
        """From a table on the device, times `factor` and without the diagonal.

        own_sources[row] is the source that is the same string as that row, or -1 (int32).
        """

    @abstractmethod
    def mixed(
        self,
        couplings: ShortTable,
        tiles: ShortTable,
        items: ShortTable,
        x: Array,
        y: Array,
        rows: Rows,
    ) -> None:
        """As `TermKernels.mixed`, but it may add anything to the gaps of y."""

    @abstractmethod
    def same_spin(self, panels: ShortTable, x: Array, y: Array) -> None:
        """As `TermKernels.same_spin`. Rows are aligned, and their gaps count as columns."""

    @abstractmethod
    def spin_flips(
        self, lists: LabelLists, links: RowLinks, scale: float, x: Array, y: Array, rows: Rows
    ) -> None:
        """As `TermKernels.spin_flips`."""


class ShortTraits(NamedTuple):
    """What a plan needs to know of a device's short arithmetic."""

    itemsize: int
    alignment: int
    least_size: int  # the amplitudes a rank from which a solve is faster with cheap products
    tile_copies: int = 0  # of the mixed term's tiles, beside the FP64 ones
    scratch_bytes: int = 0  # at the most


class Short(ABC):
    """One device's short arithmetic."""

    dtype: np.dtype
    form: str
    error: float  # of a cheap product, relative to its norm: about the most that is seen
    traits: ShortTraits
    vectors: ShortVectors
    terms: ShortTerms

    @property
    def alignment(self) -> int:
        """Of the stored rows, in elements."""
        return self.traits.alignment

    def preload(self) -> None:  # noqa: B027
        """Load the code that a solve will run."""

    def release(self) -> None:  # noqa: B027
        """Give back the kernels' own scratch."""
