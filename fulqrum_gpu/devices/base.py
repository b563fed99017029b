"""What the operator and the solvers ask of a device.

Arrays are float64 and live on the device. A matrix is a view whose rows are contiguous. The terms
of H add to their output. With a `sign`, a vector is the flat triangle of tables/triangle.py.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.merging import PanelCosts
from fulqrum_gpu.tables.mixed import Couplings, Items, MixedShape, Tiles
from fulqrum_gpu.tables.observables import LabelGroups, LabelLists, Overlaps, RowLinks
from fulqrum_gpu.tables.panels import Panels

Array = Any
Lane = Literal["compute", "exchange"]
Table = TypeVar("Table", bound=tuple)


def table_bytes(table: tuple) -> int:
    return sum(getattr(field, "nbytes", 0) for field in table)


class Device(ABC):
    """One rank's GPU, or its share of the CPU."""

    name: str  # "gpu" or "cpu"
    description: str
    kernels: str
    xp: Any  # numpy or cupy
    panel_costs: PanelCosts | None = None  # None: multiplying zeros never pays

    # Memory

    @abstractmethod
    def activate(self) -> AbstractContextManager[Any]:
        """Make this the thread's current device."""

    @abstractmethod
    def free_bytes(self) -> int:
        """What this rank may still allocate."""

    @abstractmethod
    def scratch_bytes(self, strings: int, width: int) -> int:
        """The scratch of a same-spin term on `strings` strings and `width` of the other spin."""

    @abstractmethod
    def release(self) -> None:
        """Give back scratch and whatever freed memory is still cached."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """The array on the host; it may be the array itself."""

    def empty(self, *shape: int) -> Array:
        return self.xp.empty(shape)

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape)

    def load(self, table: Table) -> Table:
        """The table with its arrays on the device."""
        fields = (self.xp.asarray(f) if isinstance(f, np.ndarray) else f for f in table)
        return type(table)(*fields)

    @abstractmethod
    def zero(self, array: Array) -> None:
        """Clear a contiguous array."""

    @abstractmethod
    def copy(self, source: Array, target: Array, *, add: bool = False) -> None:
        """Copy or add one matrix to another."""

    @abstractmethod
    def unpack(self, x: Array, sign: int, scale: float, out: Array, top: int, left: int) -> None:
        """out = the rectangle from [top, left] of the whole matrix, times scale sqrt(2)."""

    @abstractmethod
    def fold(self, y: Array, sign: int, scale: float, matrix: Array, top: int, left: int) -> None:
        """The transpose of `unpack`, added to y."""

    # Order of work. Each lane runs its work in order; the two lanes may overlap.

    @abstractmethod
    def lane(self, lane: Lane) -> AbstractContextManager[Any]:
        """Send the work started inside to this lane; outside, it goes to the compute lane."""

    @abstractmethod
    def mark(self) -> Any:
        """The present point of the current lane."""

    @abstractmethod
    def wait_for(self, mark: Any) -> None:
        """Hold the current lane, but not the host, until `mark` is reached."""

    @abstractmethod
    def finish(self) -> None:
        """Hold the host until the current lane is done."""

    @abstractmethod
    def seconds(self, start: Any, stop: Any) -> float:
        """The time between two marks that have been reached."""

    def phase(self, name: str) -> AbstractContextManager[Any]:
        """Name the work inside for a profiler."""
        return nullcontext()

    # The Hamiltonian. With `transposed`, a table's strings index columns instead of rows.

    @abstractmethod
    def mixed_shape(self, links: float) -> MixedShape:
        """The limits of the mixed-spin kernel that suits items of about `links` links."""

    def preload(self, couplings: Couplings, columns: int) -> None:  # noqa: B027
        """Load the code that a solve will run, on source rows of this length."""

    @abstractmethod
    def mixed(
        self, couplings: Couplings, tiles: Tiles, items: Items, x: Array, y: Array, sign: int = 0
    ) -> None:
        """y += the mixed-spin term of x; a sign is that of y alone."""

    @abstractmethod
    def same_spin(self, panels: Panels, x: Array, y: Array, *, transposed: bool) -> None:
        """y += a same-spin term of x."""

    @abstractmethod
    def spin_flips(
        self, lists: LabelLists, links: RowLinks, scale: float, x: Array, y: Array, sign: int = 0
    ) -> None:
        """y += scale * sum over pq of E^alpha_qp E^beta_pq x."""

    # Density matrices

    @abstractmethod
    def overlap_copies(self, labels: int) -> int:
        """How many copies of its result `overlaps` wants."""

    @abstractmethod
    def overlaps(
        self, table: Overlaps, bra: Array, ket: Array, out: Array, *, transposed: bool
    ) -> None:
        """out[some copy, label i, label j] += the signed overlap of strings i < j."""

    @abstractmethod
    def mixed_density(
        self, groups: LabelGroups, links: RowLinks, bra: Array, ket: Array, out: Array
    ) -> None:
        """out[rs, pq] += <bra| E^alpha_pq E^beta_rs |ket>."""

    @abstractmethod
    def square_sums(self, x: Array) -> tuple[np.ndarray, np.ndarray]:
        """The squared norms of the rows and of the columns."""

    # Solver passes. Vectors are flat blocks, and sets of them are the rows of a matrix.

    @abstractmethod
    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        """vectors @ other, for this rank's block."""

    @abstractmethod
    def combine(self, weights: ArrayLike, vectors: Array, out: Array, keep: float = 0.0) -> None:
        """out = keep * out + weights @ vectors; `out` may be rows of `vectors`."""

    @abstractmethod
    def residual(
        self, weights: np.ndarray, value: float, vectors: Array, products: Array, out: Array
    ) -> float:
        """out = weights @ (products - value vectors); gives out @ out."""

    @abstractmethod
    def precondition(
        self, diagonal: Diagonal, shift: float, least: float, x: Array, out: Array, sign: int = 0
    ) -> None:
        """out = x / max(|D - shift|, least); `out` may be x."""

    @abstractmethod
    def row_minima(self, diagonal: Diagonal) -> np.ndarray:
        """The lowest entry in each row of D."""

    @abstractmethod
    def noise(self, row_keys: np.ndarray, column_keys: np.ndarray, out: Array) -> None:
        """Fill a block with numbers in [-1, 1) that depend only on the uint64 keys."""
