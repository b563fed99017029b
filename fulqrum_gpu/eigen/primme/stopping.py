"""When a pair counts as converged."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

MODES = ("abs", "rel", "norm", "energy")


@dataclass
class Rule:
    """The test of a pair (value, residual norm r).

    "abs": r < tol. "rel": r <= tol |value|. "norm": r < tol ||H||, with PRIMME's estimate of the
    norm. "energy": r < `resnorm_cap`, and either "rel" holds or the last `energy_window` samples
    of the value lie within `energy_tol` of one another.
    """

    tol: float
    mode: str = "abs"
    energy_tol: float = 0.0
    energy_window: int = 2
    resnorm_cap: float = np.inf
    _samples: dict[int, deque[float]] = field(default_factory=lambda: defaultdict(deque))

    def sample(self, root: int, value: float) -> None:
        """Note the value of a root that is about to be improved."""
        samples = self._samples[root]
        samples.append(value)
        if len(samples) >= self.energy_window:
            samples.popleft()

    def accepts(self, value: float, residual: float, norm: float) -> bool:
        if self.mode == "abs":
            return residual < self.tol
        if self.mode == "norm":
            return residual < self.tol * norm or residual == 0
        relative = residual <= self.tol * abs(value)
        if self.mode == "rel":
            return relative
        return residual < self.resnorm_cap and (relative or self._steady(value))

    def _steady(self, value: float) -> bool:
        # PRIMME does not say which root it is testing; the value itself picks the series.
        return any(
            len(samples) == self.energy_window - 1
            and max(value, *samples) - min(value, *samples) <= self.energy_tol
            for samples in self._samples.values()
        )
