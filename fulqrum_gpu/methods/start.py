"""Starting vectors, and the guard against a start that misses a lower state of its own sector.

H keeps the spin of a vector, and any symmetry finer than the sector's, and so nearly does the
preconditioner. A start of the wrong kind would converge to the wrong state. Each start therefore
gets a small admixture of the P-space's next eigenvectors, and of noise for states that it lacks.
"""

import heapq
import itertools
from collections.abc import Iterator

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.methods.sector import Sector

_ADMIXED = 64  # eigenvectors of the P-space beyond the roots
AMPLITUDE = 0.01  # of the first of them; the later ones get less
_NOISE = 0.3  # its norm, relative to that amplitude
_NOISE_POWER = 3  # noise falls with this power of the diagonal's height


def complete_starts(sectors: list[Sector], nroots: int) -> None:
    """Collective. Bring the sectors' vectors to `nroots` in all, with the lowest P-space states."""
    for sector in sectors:
        if sector.complete:  # its states are known exactly, so a guess adds nothing
            sector.give_up_vectors()
    missing = nroots - sum(sector.count for sector in sectors)
    candidates = heapq.merge(*(_free_states(sector, i) for i, sector in enumerate(sectors)))
    chosen = list(itertools.islice(candidates, missing))
    rng = np.random.default_rng(0)
    for i, sector in enumerate(sectors):
        guessed, states = sector.count, [state for _, owner, state in chosen if owner == i]
        if not states:
            continue
        vectors = sector.storage.empty(guessed + len(states))
        vectors[:guessed] = sector.vectors
        rough = not sector.complete and (sector.rough or not guessed)
        sector.replace(vectors)
        sector.rough = rough
        for state, x in zip(states, vectors[guessed:], strict=True):
            sector.pspace.write_state(state, x)
            if not sector.complete:
                admix(sector, rng, x, AMPLITUDE, 0 if guessed else sector.count)


def _free_states(sector: Sector, owner: int) -> Iterator[tuple[float, int, int]]:
    """(value, owner, number) of the P-space states that its vectors do not stand for, ascending."""
    covered = sector.pspace_weights().sum(axis=0)
    taken = set(np.argsort(-covered, kind="stable")[: sector.count].tolist())
    free = (state for state in itertools.count() if state not in taken)
    for state in itertools.islice(free, sector.storage.dimension - sector.count):
        yield sector.next_level(state), owner, state


def admix(
    sector: Sector,
    rng: np.random.Generator,
    x: Array,
    amplitude: float,
    first: int,
    noise_norm: float = _NOISE,
) -> None:
    """Add to x a random mixture of the P-space's eigenvectors from `first` on, and noise."""
    pspace, scale, algebra = sector.pspace, sector.scale, sector.storage.runtime.algebra
    states = np.arange(first, min(sector.count + _ADMIXED, len(pspace.values)))
    weights = rng.choice([-1, 1], len(states)) * rng.uniform(0.7, 1.3, len(states))
    weights /= np.sqrt(1 + np.maximum(states - sector.count, 0) / 2)
    pspace.write(pspace.read(x) + amplitude * (pspace.vectors[:, states] @ weights), x)

    noise = sector.storage.empty()
    sector.storage.noise(rng, noise)
    least = max(scale.least_gap, scale.middle - scale.lowest)
    for _ in range(_NOISE_POWER):
        pspace.diagonal.divide(noise, noise, scale.lowest, least)
    algebra.add(noise_norm * amplitude / algebra.norm(noise), noise, x)
