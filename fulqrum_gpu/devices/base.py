"""What the operators and the solvers ask of a device: memory, order of work, and kernels.

An array lives on its device. A matrix is a view whose rows are contiguous, and a stored vector is a
flat array with its `Rows`. The terms of H add to their output.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fulqrum_gpu.devices.lists import ListKernels
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.line_sums import Factors, Gaps, LineSums
from fulqrum_gpu.tables.merging import PanelCosts
from fulqrum_gpu.tables.mixed import Couplings, Items, MixedShape, Tiles
from fulqrum_gpu.tables.moves import Moves, Rows
from fulqrum_gpu.tables.observables import LabelGroups, LabelLists, Overlaps, RowLinks
from fulqrum_gpu.tables.panels import Panels

if TYPE_CHECKING:
    from fulqrum_gpu.devices.short import Short

#: A NumPy array, or a CuPy one, of which only what the two have in common is used.
Array: TypeAlias = np.ndarray
#: A point in the work of a lane.
Mark: TypeAlias = object
Lane = Literal["compute", "exchange"]
Table = TypeVar("Table", bound=tuple[object, ...])

DOUBLE = np.dtype(np.float64)


def table_bytes(table: tuple[object, ...]) -> int:
    """The memory that a table's arrays take."""
    return sum(getattr(field, "nbytes", 0) for field in table)


def is_cupy(array: object) -> bool:
    """Tell a CuPy array without importing CuPy."""
    return type(array).__module__.partition(".")[0] == "cupy"


class Lanes(ABC):
    """The order of work. Each lane runs its work in order; the two lanes may overlap."""

    @abstractmethod
    def use(self, lane: Lane) -> AbstractContextManager[object]:
        """Send the work started inside to this lane; outside, it goes to the compute lane."""

    @abstractmethod
    def mark(self) -> Mark:
        """The present point of the current lane."""

    @abstractmethod
    def wait_for(self, mark: Mark) -> None:
        """Hold the current lane, but not the host, until `mark` is reached."""

    @abstractmethod
    def reached(self, mark: Mark) -> bool:
        """Whether its lane has come so far."""

    @abstractmethod
    def finish(self) -> None:
        """Hold the host until the current lane is done."""

    @abstractmethod
    def seconds(self, start: Mark, stop: Mark) -> float:
        """The time between two marks that have been reached."""

    def phase(self, name: str) -> AbstractContextManager[object]:
        """Name the work inside for a profiler."""
        return nullcontext()


class VectorKernels(ABC):
    """Passes over this rank's part of flat vectors. A set of vectors is the rows of a matrix."""

    @abstractmethod
    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        """vectors @ other, on the host."""

    @abstractmethod
    def combine(self, weights: ArrayLike, vectors: Array, out: Array, keep: float = 0.0) -> None:
        """out = keep * out + weights @ vectors; `out` may be rows of `vectors`."""

    def add(self, weight: float, x: Array, y: Array, keep: float) -> None:
        """y = keep * y + weight * x; y may be x."""
        self.combine([[weight]], x[None], y[None], keep)

    def add_rows(self, vectors: Array, out: Array) -> None:
        """out += the sum of the vectors."""
        self.combine(np.ones((1, len(vectors))), vectors, out[None], 1.0)

    def take(self, x: Array, places: Array) -> np.ndarray:
        """x[places], on the host."""
        return x[places]

    def put(self, x: Array, places: Array, values: np.ndarray) -> None:
        """x[places] = values, which are on the host."""
        x[places] = values

    def scale_at(self, x: Array, places: Array, factor: float) -> None:
        """x[places] *= factor, for numbers of any type."""
        x[places] *= factor

    @abstractmethod
    def residual(
        self, weights: np.ndarray, value: float, vectors: Array, products: Array, out: Array
    ) -> float:
        """out = weights @ (products - value vectors); gives out @ out."""

    @abstractmethod
    def move(self, moves: Moves, starts: Array, source: Array, target: Array, *, add: bool) -> None:
        """Copy or add rectangles between two flat arrays; `starts` is of whichever is stored."""

    @abstractmethod
    def precondition(
        self, diagonal: Diagonal, rows: Rows, shift: float, least: float, x: Array, out: Array
    ) -> None:
        """out = x / max(|D - shift|, least) on one block; `out` may be x."""

    @abstractmethod
    def row_minima(self, diagonal: Diagonal, rows: Rows) -> np.ndarray:
        """The lowest stored entry in each row of a block of D, on the host."""

    @abstractmethod
    def line_sums(
        self, diagonal: Diagonal, rows: Rows, gaps: Gaps, factors: Factors, x: Array
    ) -> LineSums:
        """Of one block, along its rows and its columns. Factors and sums are on the host."""

    @abstractmethod
    def noise(self, row_keys: Array, column_keys: Array, rows: Rows, out: Array) -> None:
        """Fill a block with numbers in [-1, 1) that depend only on the uint64 keys."""

    @abstractmethod
    def row_sizes(self, x: Array, squares: Array, maxima: Array) -> None:
        """Add each row's squared norm to `squares`, and raise `maxima` to its largest magnitude."""

    @abstractmethod
    def row_dots(self, x: Array, y: Array, sums: Array) -> None:
        """sums[row] += x[row] @ y[row]."""


class TermKernels(ABC):
    """The terms of H, of S^2 and of the density matrices, in one precision."""

    form: str
    panel_costs: PanelCosts | None = None  # None: multiplying zeros never pays

    @abstractmethod
    def mixed_shape(self, links: float) -> MixedShape:
        """The limits of the mixed-spin kernel that suits items of about `links` links."""

    def preload(self, couplings: Couplings, columns: int) -> None:  # noqa: B027
        """Load the code that a solve will run, on source rows of this length."""

    @abstractmethod
    def mixed(
        self, couplings: Couplings, tiles: Tiles, items: Items, x: Array, y: Array, rows: Rows
    ) -> None:
        """The stored vector y += the mixed-spin term of the matrix x."""

    @abstractmethod
    def same_spin(self, panels: Panels, x: Array, y: Array) -> None:
        """The matrix y += a same-spin term, acting on the row index of the matrix x."""

    @abstractmethod
    def spin_flips(
        self, lists: LabelLists, links: RowLinks, scale: float, x: Array, y: Array, rows: Rows
    ) -> None:
        """The stored vector y += scale * sum over pq of E^alpha_qp E^beta_pq on the matrix x."""

    @abstractmethod
    def overlap_copies(self, labels: int) -> int:
        """How many copies of its result `overlaps` wants."""

    @abstractmethod
    def overlaps(self, table: Overlaps, bra: Array, ket: Array, out: Array) -> None:
        """out[some copy, label i, label j] += the signed overlap of rows i < j."""

    @abstractmethod
    def mixed_density(
        self, groups: LabelGroups, links: RowLinks, bra: Array, rows: Rows, ket: Array, out: Array
    ) -> None:
        """out[rs, pq] += <bra| E^alpha_pq E^beta_rs |ket>: a stored block, and a matrix."""


class Device(ABC):
    """One rank's GPU, or its share of the CPU: its memory, and the parts above."""

    name: Literal["gpu", "cpu"]
    description: str
    xp: ModuleType  # numpy or cupy
    lanes: Lanes
    vectors: VectorKernels
    terms: dict[np.dtype, TermKernels]  # by the type of the vectors that they take
    lists: ListKernels
    short: "Short | None" = None  # None if it has no cheap products
    spare_bytes = 0  # while its pool of memory is no larger, `release` leaves that as it is

    @abstractmethod
    def activate(self) -> AbstractContextManager[object]:
        """Make this the thread's current device."""

    @abstractmethod
    def free_bytes(self) -> int:
        """What this rank may still allocate."""

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most that has been held so far."""

    @abstractmethod
    def release(self) -> None:
        """Give back whatever freed memory is still cached."""

    @abstractmethod
    def holds(self, array: Array) -> bool:
        """Whether the array lives here; ValueError if it lives where no copy can reach it."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """The array on the host; it may be the array itself."""

    @abstractmethod
    def copy(self, source: Array, target: Array) -> None:
        """Copy a contiguous array between the host and like devices, in order with the lane."""

    @abstractmethod
    def staging(self, count: int, dtype: DTypeLike) -> np.ndarray | None:
        """Host memory for messages to pass through; None where arrays are there."""

    @abstractmethod
    def zero(self, array: Array) -> None:
        """Clear a contiguous array."""

    def empty(self, *shape: int, dtype: DTypeLike = DOUBLE) -> Array:
        """A new array."""
        return self.xp.empty(shape, dtype)

    def zeros(self, *shape: int, dtype: DTypeLike = DOUBLE) -> Array:
        """A new array of zeros."""
        return self.xp.zeros(shape, dtype)

    def upload(self, array: np.ndarray) -> Array:
        """A host array on the device; it may be the array itself."""
        return array

    def load(self, table: Table) -> Table:
        """The named tuple with its arrays on the device."""
        fields = (self.upload(f) if isinstance(f, np.ndarray) else f for f in table)
        return cast(Callable[..., Table], type(table))(*fields)
