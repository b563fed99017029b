"""A subspace laid out on the ranks of a runtime."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple, cast

from fulqrum_gpu.devices.base import Table, table_bytes
from fulqrum_gpu.parallel.layout import Layout
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.subspace import Subspace

_AnyTable = tuple[object, ...]


class Recipe(NamedTuple, Generic[Table]):
    """How to build a table on the host, and what tells it from others.

    One that is begun and never used stays in its cache, so `build` must not hold the cache's owner.
    """

    key: Hashable
    build: Callable[[], Table]


class TableCache:
    """Tables on the device, each built and uploaded when it is first asked for."""

    def __init__(self, runtime: Runtime) -> None:
        self._device = runtime.device
        self._workers = runtime.workers
        self._tables: dict[Hashable, _AnyTable] = {}
        self._begun: dict[Hashable, Callable[[], _AnyTable]] = {}

    def begin(self, recipes: Iterable[Recipe]) -> None:
        """Build these side by side, in the background."""
        for recipe in recipes:
            if recipe.key not in self._tables and recipe.key not in self._begun:
                self._begun[recipe.key] = self._workers.begin(recipe.build)

    def finish(self) -> None:
        """Wait for all that have been begun, and upload them."""
        for key in list(self._begun):
            self._tables[key] = self._device.load(self._begun.pop(key)())

    def get(self, recipe: Recipe[Table]) -> Table:
        """The table on the device."""
        table = self._tables.get(recipe.key)
        if table is None:
            table = self._device.load(self._begun.pop(recipe.key, recipe.build)())
            self._tables[recipe.key] = table
        return cast(Table, table)

    def clear(self) -> None:
        """Forget them all."""
        self._tables.clear()
        self._begun.clear()

    @property
    def nbytes(self) -> int:
        """What they take on the device."""
        return sum(map(table_bytes, {id(table): table for table in self._tables.values()}.values()))


class Forecast(NamedTuple):
    """What the plan expects of this rank, in bytes."""

    tables: int = 0  # on the device, once all are built
    links: int = 0  # on the host, about all strings
    working: int = 0  # on the host: temporaries, and what the CPU's kernels allocate


_UNPLANNED = Forecast()


class Tiling:
    """What all vectors of a subspace share: its layout, and the tables that need no integrals."""

    def __init__(
        self,
        runtime: Runtime,
        subspace: Subspace,
        layout: Layout,
        reason: str,
        forecast: Forecast = _UNPLANNED,
    ) -> None:
        self.runtime = runtime
        self.subspace = subspace
        self.layout = layout
        self.forecast = forecast
        self.tables = TableCache(runtime)
        self._reason = reason

    def record(self) -> dict[str, object]:
        """The settings and choices of it and its runtime, safe for JSON."""
        layout = self.layout
        return self.runtime.record() | {
            "dimension": self.subspace.dimension,
            "exchange": layout.exchange,
            "double_buffer": layout.double_buffer or layout.exchange != "ring",
            "process_grid": list(layout.grid.shape),
            "reasons": self.reasons(),
        }

    def reasons(self) -> dict[str, str]:
        """Why those choices were made."""
        options = self.runtime.options
        return self.runtime.reasons() | {
            "exchange": self._reason if options.config.exchange == "auto" else "asked for",
            "process_grid": self._reason if options.process_grid is None else "asked for",
        }
