"""Starting vectors, and the guard against a start that misses a lower state.

H keeps every symmetry of a vector, and so nearly does the preconditioner, so a start of the wrong
symmetry or spin would converge to the wrong state. Each start therefore gets a small admixture of
the core's next eigenvectors, and of noise on all determinants for states that the core lacks.
"""

from collections.abc import Iterable

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.solvers.branch import Branch

_ADMIXED = 64  # core eigenvectors beyond the roots
_AMPLITUDE = 0.01  # of the first of them; the later ones get less
_NOISE = 0.3  # its norm, relative to that amplitude
_NOISE_POWER = 3  # noise falls with this power of the diagonal's height
_WARM_AMPLITUDE = 100.0  # times the tolerance: enough to show a state 0.01 hartree lower
_LEAST_GUESS = 0.5  # the norm that must be left of a guess on these strings


def starting_vectors(
    branches: list[Branch], guesses: Iterable[Array], nroots: int, tol: float, *, guard: bool
) -> None:
    """Give the branches `nroots` vectors in all; `guesses` are ordinary blocks. Collective."""
    for block in () if branches[0].core.complete else guesses:
        _take_guess(branches, block)
    block = None
    guessed = [len(branch.vectors) for branch in branches]
    counts = list(guessed)
    for _ in range(nroots - sum(counts)):
        values = [
            np.append(b.core.values[n:], np.inf)[0] for b, n in zip(branches, counts, strict=True)
        ]
        counts[int(np.argmin(values))] += 1
    rng = np.random.default_rng(0)
    for branch, warm, count in zip(branches, guessed, counts, strict=True):
        core, vectors = branch.core, branch.target.space.empty(count)
        vectors[:warm], branch.vectors = branch.vectors, vectors
        for root, x in enumerate(vectors):
            if root < warm:
                if guard:  # a guess may lack the core's lowest states too
                    add_traces(branch, rng, x, min(_AMPLITUDE, _WARM_AMPLITUDE * tol), 0)
                continue
            branch.target.device.zero(x)
            if root < len(core.values):
                core.write(core.vectors[:, root], x)
            if not core.complete:
                add_traces(branch, rng, x, _AMPLITUDE, count)


def _take_guess(branches: list[Branch], block: Array) -> None:
    """Add it to the branch in which most of it is new."""
    parts, norms = [], []
    for branch in branches:
        target, x = branch.target, branch.target.space.empty()
        target.space.take(block, x)
        target.remove(branch.vectors, x)
        parts.append(x)
        norms.append(target.norm(x))
    best = int(np.argmax(norms))
    if norms[best] > _LEAST_GUESS:
        branches[best].target.scale(parts[best], 1 / norms[best])
        branches[best].add(parts[best])


def add_traces(
    branch: Branch,
    rng: np.random.Generator,
    x: Array,
    amplitude: float,
    first: int,
    noise_norm: float = _NOISE,
) -> None:
    """Add to x a random mixture of the core's eigenvectors from `first` on, and noise."""
    target, core, nroots = branch.target, branch.core, len(branch.vectors)
    states = np.arange(first, min(nroots + _ADMIXED, len(core.values)))
    weights = rng.choice([-1, 1], len(states)) * rng.uniform(0.7, 1.3, len(states))
    weights /= np.sqrt(1 + np.maximum(states - nroots, 0) / 2)
    core.write(core.read(x) + amplitude * (core.vectors[:, states] @ weights), x)

    noise = target.space.empty()
    target.space.noise(rng, noise)
    least = max(core.least_gap, core.middle - core.lowest)
    for _ in range(_NOISE_POWER):
        core.divide(noise, noise, core.lowest, least)
    target.space.project(noise)
    weight = noise_norm * amplitude / target.norm(noise)
    target.device.combine([[weight]], noise[None], x[None], 1.0)
