"""Starting vectors, and the guard against a start that misses a lower state.

H keeps every symmetry of a vector, and so nearly does the preconditioner, so a start of the wrong
symmetry or spin would converge to the wrong state. Each start therefore gets a small admixture of
the core's next eigenvectors, and of noise on all determinants for states that the core lacks.
"""

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operator.vectors import fill_noise
from fulqrum_gpu.solvers.core import Core
from fulqrum_gpu.solvers.target import Target

_ADMIXED = 64  # core eigenvectors beyond the roots
_AMPLITUDE = 0.01  # of the first of them; the later ones get less
_NOISE = 0.3  # its norm, relative to that amplitude
_NOISE_POWER = 3  # noise falls with this power of the diagonal's height
_WARM_AMPLITUDE = 100.0  # times the tolerance: enough to show a state 0.01 hartree lower


def starting_vectors(
    target: Target, core: Core, vectors: Array, guessed: int, tol: float, *, guard: bool
) -> None:
    """Fill the rows of `vectors`, of which the first `guessed` hold a guess. Collective."""
    rng, nroots = np.random.default_rng(0), len(vectors)
    for root, x in enumerate(vectors):
        norm = target.norm(x) if root < guessed else 0.0
        if norm > 0.5 and not core.complete:  # else too little of the guess is on these strings
            target.scale(x, 1 / norm)
            if guard:  # a guess may lack the core's lowest states too
                add_traces(target, core, rng, x, min(_AMPLITUDE, _WARM_AMPLITUDE * tol), 0, nroots)
        else:
            target.device.zero(x)
            core.write(core.vectors[:, root], x)
            if not core.complete:
                add_traces(target, core, rng, x, _AMPLITUDE, nroots, nroots)


def add_traces(
    target: Target,
    core: Core,
    rng: np.random.Generator,
    x: Array,
    amplitude: float,
    first: int,
    nroots: int,
) -> None:
    """Add to x a random mixture of the core's eigenvectors from `first` on, and noise."""
    states = np.arange(first, min(nroots + _ADMIXED, core.vectors.shape[1]))
    weights = rng.choice([-1, 1], len(states)) * rng.uniform(0.7, 1.3, len(states))
    weights /= np.sqrt(1 + np.maximum(states - nroots, 0) / 2)
    core.write(core.read(x) + amplitude * (core.vectors[:, states] @ weights), x)

    noise = target.device.empty(target.engine.n_local)
    fill_noise(target.engine, rng, noise)
    least = max(core.least_gap, core.values[len(core.values) // 2] - core.values[0])
    for _ in range(_NOISE_POWER):
        core.divide(noise, noise, core.values[0], least)
    target.device.combine([[_NOISE * amplitude / target.norm(noise)]], noise[None], x[None], 1.0)
