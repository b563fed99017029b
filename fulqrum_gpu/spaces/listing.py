"""A list of determinants laid out on the ranks of a runtime."""

import numpy as np

from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.list_subspace import ListSubspace
from fulqrum_gpu.spaces.tiling import Forecast, Tiling


class Listing:
    """What a `Tiling` is to a product.

    Attributes:
        owners: the rank that has each beta string's determinants, by position.
        mask: the product of the list's strings, if its kernels do the work. Its rows lie on the
            same ranks.
    """

    def __init__(
        self,
        runtime: Runtime,
        subspace: ListSubspace,
        owners: np.ndarray,
        mask: Tiling | None,
        reason: str,
        forecast: Forecast,
    ) -> None:
        self.runtime = runtime
        self.subspace = subspace
        self.owners = owners
        self.mask = mask
        self.forecast = forecast
        self._reason = reason

    @property
    def engine(self) -> str:
        """Which kernels do the work."""
        return "masked" if self.mask else "listed"

    def rows_of(self, rank: int) -> np.ndarray:
        """A rank's beta strings, by position."""
        return np.flatnonzero(self.owners == rank)

    def record(self) -> dict[str, object]:
        """The settings and choices of it and its runtime, safe for JSON."""
        visits = {"exchange": "visits", "double_buffer": True}
        return (self.mask.record() if self.mask else self.runtime.record() | visits) | {
            "dimension": self.subspace.dimension,
            "strings": [len(spin) for spin in self.subspace.strings],
            "engine": self.engine,
            "process_grid": [1, self.runtime.team.size],
            "reasons": self.reasons(),
        }

    def reasons(self) -> dict[str, str]:
        """Why those choices were made."""
        visits = {"exchange": "the listed engine has no other"}
        reasons = self.mask.reasons() if self.mask else self.runtime.reasons() | visits
        return reasons | {"engine": self._reason, "process_grid": "a list is divided by rows"}
