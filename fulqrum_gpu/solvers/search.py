"""Looking for a state below the highest root found, where the spectrum is crowded.

Converging one root after another can lose the trace of a degenerate partner or a close neighbour.
So, with the roots found lifted out of the way, a fresh random vector is relaxed. Either its energy
falls below the highest root, which proves that a state was missed, or it settles above with a
residual so small that it can hold next to nothing of a lower state.
"""

from collections.abc import Callable

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.solvers.core import Core
from fulqrum_gpu.solvers.davidson import run_davidson
from fulqrum_gpu.solvers.start import add_traces
from fulqrum_gpu.solvers.target import Target

LEAST_BASIS = 3
_CLEAR_GAP = 0.5  # of the energy that the roots gained outside the core
_TRACE = 0.02  # the most of a lower state that a settled vector may hold
_MARGIN = 0.01  # times the tolerance: a state closer than this to the highest root equals it
_MOST_PRODUCTS = 1000


def crowded(core: Core, values: np.ndarray) -> bool:
    """Whether the core's next state could well pass the highest of these roots."""
    if core.complete:
        return False
    gained = (core.values[: len(values)] - values).max()
    return bool(core.values[len(values)] - (1 + _CLEAR_GAP) * gained <= values.max())


class _Deflated(Target):
    """The target with the states `found` raised by `lifts`."""

    def __init__(self, target: Target, found: Array, lifts: np.ndarray) -> None:
        super().__init__(target.engine, None)
        self._target, self._found, self._lifts = target, found, lifts

    def apply(self, x: Array, y: Array) -> None:
        self._target.apply(x, y)
        self.matvecs += 1
        self.add_found(self._lifts, x, y)

    def add_found(self, weights: np.ndarray | float, x: Array, y: Array) -> None:
        weights = weights * self.dots(self._found, x)
        self.device.combine(np.atleast_2d(weights), self._found, y[None], 1.0)


def search_below(
    target: Target,
    core: Core,
    found: Array,
    values: np.ndarray,
    *,
    tol: float,
    basis: int,
    max_matvecs: int | None,
    interrupted: Callable[[], bool],
) -> bool | None:
    """Collective. Whether a state was missed, or None if the search had to stop undecided.

    A missed state takes the place of the highest row of `found`, and has yet to be converged.
    """
    top, verdict = values.max(), None
    deflated = _Deflated(target, found, core.values[-1] + core.least_gap - values)
    room = target.device.empty(basis, target.engine.n_local)
    target.device.zero(room[0])
    add_traces(target, core, np.random.default_rng(target.matvecs), room[0], 1.0, 0, len(found))
    deflated.add_found(-1.0, room[0], room[0])
    target.device.release()

    def precondition(x: Array, out: Array, shift: float) -> None:
        core.precondition(x, out, min(shift, top))  # aims at the lowest, not the nearest
        deflated.add_found(-1.0, out, out)

    def judge(_: int, value: np.ndarray, residual: np.ndarray) -> bool:
        nonlocal verdict
        if value[0] < top - max(_MARGIN * tol, 1e-13 * abs(top)):
            verdict = True
        elif residual[0] < max(_TRACE * (value[0] - top), tol):
            verdict = False
        return verdict is not None or interrupted()

    most = min(max_matvecs or _MOST_PRODUCTS, _MOST_PRODUCTS)
    run_davidson(
        deflated, precondition, room, nroots=1, tol=tol, max_matvecs=most, on_iteration=judge
    )
    if verdict:
        found[int(values.argmax())] = room[0]
    return verdict
