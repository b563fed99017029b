"""The Hamiltonian, from the vectors of one storage to those of another."""

import math

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operators.spin import SpinTerms, add_spin_square
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.parallel.executor import Terms
from fulqrum_gpu.parallel.schedule import TERMS
from fulqrum_gpu.parallel.windows import WINDOW
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.tiling import Forecast


class Operator:
    """<target| H |source>. The two lie on the terms' tiling, and have one irrep and one sign."""

    def __init__(
        self, terms: HamiltonianTerms, source: Storage, target: Storage | None = None
    ) -> None:
        self.terms = terms
        self.source = source
        self.target = target or source
        assert source.tiling is self.target.tiling is terms.tiling
        assert (source.irrep, source.sign) == (self.target.irrep, self.target.sign)
        self.program = source.program(TERMS, self.target)

    def begin_tables(self) -> None:
        """Start building its tables in the background; `terms.tables.finish()` waits for them."""
        self.terms.tables.begin(self.terms.recipes(self.program.schedule))

    def build_tables(self) -> None:
        """Build its tables now, side by side."""
        self.begin_tables()
        self.terms.tables.finish()

    def apply(self, x: Array, y: Array) -> None:
        """Collective. y = H x."""
        self._run(self.terms, x, y)

    def apply_with_spin(self, x: Array, y: Array, scale: float, offset: float) -> None:
        """Collective. y = (H + scale (S^2 - offset)) x within one storage, in a single exchange."""
        assert self.source is self.target
        terms = SpinTerms(self.source, scale, offset, beside=self.terms)
        self._run(terms, x, y)
        self.source.runtime.algebra.add(terms.constant, x, y)

    def add_spin_square(self, x: Array, y: Array, scale: float, offset: float) -> None:
        """Collective. y += scale (S^2 - offset) x, within its source."""
        add_spin_square(self.source, x, y, scale, offset)

    def _run(self, terms: Terms, x: Array, y: Array) -> None:
        runtime = self.source.runtime
        runtime.device.zero(y)
        runtime.executor.run(self.program, x, y, terms)
        self.target.scale_own_images(y, math.sqrt(0.5))  # the terms gave sqrt(2) H C throughout

    def memory(self, vectors: float) -> dict[str, int]:
        """This rank's bytes on its device at the peak of a product, with so many vectors held.

        Where the device is the CPU, that takes in all that the host holds for the job.
        """
        itemsize, buffers = self.source.dtype.itemsize, self.program.buffer_sizes
        windows = buffers.get(WINDOW, 0)
        beside = self.source.tiling.forecast if self._on_cpu else Forecast()
        return {
            "vectors": int(itemsize * vectors * self.source.size),
            "exchange": itemsize * (sum(buffers.values()) - windows),
            "tables": self._table_bytes + beside.links,
            "scratch": itemsize * windows + beside.working,
        }

    def host_bytes(self, vectors: float) -> int:
        """This rank's peak on the host. A GPU's tables are built there, and wait to be uploaded."""
        if self._on_cpu:
            return sum(self.memory(vectors).values())
        forecast = self.source.tiling.forecast
        return self._table_bytes + forecast.links + forecast.working

    def pending_bytes(self) -> int:
        """What a product has still to allocate, beside its vectors."""
        return self.source.runtime.executor.pending_bytes(self.program, self.source.dtype)

    def expected_bytes(self) -> int:
        """About what else the device needs: tables yet to be built, and the CPU's scratch."""
        forecast = self.source.tiling.forecast
        return max(0, forecast.tables - self._table_bytes) + forecast.working * self._on_cpu

    @property
    def _on_cpu(self) -> bool:
        return self.source.runtime.device.name == "cpu"

    @property
    def _table_bytes(self) -> int:
        return (
            self.terms.tables.nbytes + self.source.tiling.tables.nbytes + self.program.table_bytes
        )
