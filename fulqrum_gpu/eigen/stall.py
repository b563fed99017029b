"""Noticing that an iteration has stopped making progress."""

import numpy as np

ROUNDING = 16 * float(np.finfo(float).eps)  # times the norm of A: no residual is surely smaller


class StallDetector:
    """Trips after `patience` iterations with no new root, smaller residual or value not yet met."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._roots, self._idle = -1, 0
        self._residual, self._low, self._high = np.inf, np.inf, -np.inf

    def stalled(self, roots: int, value: float, residual: float, norm: float) -> bool:
        """Note one iteration; `norm` is about that of the operator."""
        if roots > self._roots:
            self._roots, self._residual, self._low, self._high = roots, np.inf, np.inf, -np.inf
        self._idle += 1
        if residual < 0.99 * self._residual:
            self._residual, self._idle = residual, 0
        # A single step of steepest descent would move the value by about r^2 / ||H||.
        margin = max(100 * ROUNDING * norm, residual * residual / norm if norm else 0.0)
        if not self._low - margin < value < self._high + margin:
            self._low, self._high, self._idle = min(self._low, value), max(self._high, value), 0
        return self._idle > self._patience
