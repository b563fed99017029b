"""Choosing the next rotation of the orbitals. It needs no device, and one rank does it.

The energy with relaxed amplitudes has the gradient of that at fixed densities, but curves less: the
amplitudes undo as much of a rotation as stays within the subspace. So the Hessian at fixed
densities is scaled down by each pair's leak, and then corrected by BFGS from the steps so far.
Far from a minimum no quadratic model holds, and the step is that of plain alternation.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.integrals import Floats
from fulqrum_gpu.model.orbital_energy import OrbitalEnergy

_FIRST_RADIUS, _LARGEST_RADIUS = 0.5, 0.6  # the norm of a step's angles, in radians
_LEAK_COST = 1.5  # what leaks is more highly excited than the rest, and costs about this much more
_LEAST_SCALE = 1e-3
_LEAST_DIAGONAL = 1e-6  # hartree; pairs that are full or empty have none
_DIAGONAL_SHARE = 0.1  # of the model's Hessian, which keeps it from being singular
_LEAST_CURVATURE = 0.2  # Powell's damping: the share of the model's that a step counts as having
_MEMORY, _REACH = 20, 1.5  # the steps that BFGS remembers, and their total length
_LONG = 0.2  # from this length on, a step is compared with plain alternation's
_PLAIN_SHARE = 0.7  # of the model's gain, that the plain step must be sure of
_PLAIN_ITERATIONS, _PLAIN_FALL = 12, 1e-2  # until the gradient has fallen so far
_BISECTIONS = 50


class Step(NamedTuple):
    """`gain` is the fall of the energy that is expected."""

    rotation: Floats
    angles: Floats
    gain: float
    plain: bool = False


class _Quadratic:
    """The change gradient @ x + x @ hessian @ x / 2."""

    def __init__(self, energy: OrbitalEnergy, hessian: Floats) -> None:
        self._pairs = energy.pairs
        self._curvatures, self._modes = np.linalg.eigh(hessian)
        self._slopes = energy.gradient @ self._modes

    def step(self, radius: float) -> Step:
        """To its least value within the radius, by a level shift."""
        curvatures, slopes = self._curvatures, self._slopes
        low = shift = max(0.0, -curvatures[0]) + 1e-12
        if np.linalg.norm(slopes / (curvatures + shift)) > radius:
            shift = low + float(np.linalg.norm(slopes)) / radius
            for _ in range(_BISECTIONS):
                middle = (low + shift) / 2
                too_long = np.linalg.norm(slopes / (curvatures + middle)) > radius
                low, shift = (middle, shift) if too_long else (low, middle)
        x = -slopes / (curvatures + shift)
        angles, gain = self._modes @ x, -float(x @ (slopes + curvatures * x / 2))
        return Step(self._pairs.rotation(angles), angles, gain)


def _next_radius(radius: float, step: Step, gain: float) -> float:
    """By how the true gain compares with the expected one."""
    length = float(np.linalg.norm(step.angles))
    if gain < 0.25 * step.gain:
        return length / 2
    return min(_LARGEST_RADIUS, max(radius, length * (2 if gain > 0.75 * step.gain else 1.2)))


def plain_step(start: OrbitalEnergy, hessian: Floats) -> Step:
    """To the least energy of the densities as they are, by Newton's method with a trust radius."""
    energy, rotation, radius = start, np.eye(start.pairs.norb), _FIRST_RADIUS
    enough = _PLAIN_FALL * np.linalg.norm(start.gradient)
    model = None
    for _ in range(_PLAIN_ITERATIONS):
        model = model or _Quadratic(energy, hessian if energy is start else energy.hessian())
        step = model.step(radius)
        trial = energy.rotated(step.rotation)
        radius = _next_radius(radius, step, energy.value - trial.value)
        if trial.value < energy.value:
            energy, rotation, model = trial, rotation @ step.rotation, None
            if np.linalg.norm(energy.gradient) < enough:
                break
    return Step(rotation, start.pairs.angles(rotation), start.value - energy.value, plain=True)


class Stepper:
    """After `arrive`, it proposes steps from there, and learns from each."""

    def __init__(self) -> None:
        self._radius = _FIRST_RADIUS
        self._history: list[tuple[Floats, Floats]] = []  # angles, and the change of the gradient

    def arrive(self, energy: OrbitalEnergy, leaks: Floats) -> None:
        """`leaks` has for each pair the share of a rotation that leaves the subspace."""
        self._energy, self._fixed, self._plain_tried = energy, energy.hessian(), False
        sizes = np.sqrt(np.abs(self._fixed.diagonal()).clip(_LEAST_DIAGONAL))
        values, modes = np.linalg.eigh(self._fixed / np.outer(sizes, sizes))
        modes *= (sizes * np.sqrt((_LEAK_COST * leaks).clip(_LEAST_SCALE, 1)))[:, None]
        self._base = modes * ((1 - _DIAGONAL_SHARE) * abs(values) + _DIAGONAL_SHARE) @ modes.T

    def step(self) -> Step:
        """The next to try."""
        hessian = self._base.copy()
        for angles, change in self._history:
            expected = hessian @ angles
            modelled, found = angles @ expected, angles @ change
            if found < _LEAST_CURVATURE * modelled:
                share = (1 - _LEAST_CURVATURE) * modelled / (modelled - found)
                change = share * change + (1 - share) * expected
            hessian += np.outer(change, change / (angles @ change))
            hessian -= np.outer(expected, expected / modelled)
        step = _Quadratic(self._energy, hessian).step(self._radius)
        if self._plain_tried or np.linalg.norm(step.angles) <= _LONG:
            return step
        self._plain_tried, plain = True, plain_step(self._energy, self._fixed)
        return plain if plain.gain > _PLAIN_SHARE * step.gain else step

    def learn(self, step: Step, gain: float, gradient: Floats) -> None:
        """From the true gain of a step, and the gradient at its end."""
        if not step.plain:
            self._radius = _next_radius(self._radius, step, gain)
        change = gradient - self._energy.gradient
        self._history = [*self._history[1 - _MEMORY :], (step.angles, change)]
        lengths = np.cumsum([np.linalg.norm(angles) for angles, _ in reversed(self._history)])
        del self._history[: np.count_nonzero(lengths > _REACH)]
        if step.plain and np.linalg.norm(step.rotation - np.eye(len(step.rotation))) > _REACH:
            self._history.clear()  # its angles are not those of a short rotation
