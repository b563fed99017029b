"""When a pair counts as converged, and when a solve has stopped making progress."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

MODES = ("abs", "rel", "norm", "energy")
ROUNDING = 16 * float(np.finfo(float).eps)  # times the norm of H: no residual is surely smaller
_PATIENCE = 1000  # outer iterations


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


class StallDetector:
    """Trips after many iterations without a new root, a smaller residual or a value not yet met."""

    def __init__(self) -> None:
        self._roots, self._idle = -1, 0
        self._residual, self._low, self._high = np.inf, np.inf, -np.inf

    def stalled(self, roots: int, value: float, residual: float, norm: float) -> bool:
        if roots > self._roots:
            self._roots, self._residual, self._low, self._high = roots, np.inf, np.inf, -np.inf
        self._idle += 1
        if residual < 0.99 * self._residual:
            self._residual, self._idle = residual, 0
        # A single step of steepest descent would move the value by about r^2 / ||H||.
        margin = max(100 * ROUNDING * norm, residual**2 / norm if norm else 0.0)
        if not self._low - margin < value < self._high + margin:
            self._low, self._high, self._idle = min(self._low, value), max(self._high, value), 0
        return self._idle > _PATIENCE
