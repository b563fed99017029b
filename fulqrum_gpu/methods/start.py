"""Starting vectors, and the guard against a start that misses a lower state of its own sector.

H keeps the spin of a vector, and any symmetry finer than the sector's, and so nearly does the
preconditioner. A start of the wrong kind would converge to the wrong state. Each start therefore
gets a small admixture of the P-space's next eigenvectors, and of noise for states that it lacks.
"""

from collections.abc import Iterator

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.sector import Sector

_ADMIXED = 64  # eigenvectors of the P-space beyond the roots
_AMPLITUDE = 0.01  # of the first of them; the later ones get less
_NOISE = 0.3  # its norm, relative to that amplitude
_NOISE_POWER = 3  # noise falls with this power of the diagonal's height
_WARM_AMPLITUDE = 100.0  # times the tolerance: enough to show a state 0.01 hartree lower
_LEAST_GUESS = 0.5  # the norm that must be left of a guess in a sector


def take_guess(sectors: list[Sector], guess: Guess, nroots: int) -> None:
    """Collective. Give each of the guess's first states to the sector with most of it new."""
    for root in range(min(guess.nroots, nroots)):
        best: tuple[Sector, Array] | None = None
        best_norm = _LEAST_GUESS
        for sector in _likely_sectors(sectors, guess, root):
            algebra, x = sector.storage.runtime.algebra, sector.storage.empty()
            sector.storage.fill(guess.strings, guess.chunks(root), x)
            algebra.remove(sector.vectors, x)
            if (norm := algebra.norm(x)) > best_norm:
                algebra.scale(x, 1 / norm)
                best, best_norm = (sector, x), norm
            if best_norm**2 > 0.5:  # no other sector can have more
                break
        if best is not None:
            best[0].add(best[1])


def _likely_sectors(sectors: list[Sector], guess: Guess, root: int) -> Iterator[Sector]:
    irreps = {sector.key.irrep for sector in sectors}
    weights = dict.fromkeys(irreps, 1.0)
    if len(irreps) > 1:
        weights = guess.irrep_weights(root, sectors[0].storage.subspace)
    sign = guess.sign(root)
    for sector in sorted(sectors, key=lambda sector: -weights.get(sector.key.irrep, 0.0)):
        opposite = sign is not None and sector.key.sign == -sign
        if weights.get(sector.key.irrep, 0.0) > _LEAST_GUESS**2 and not opposite:
            yield sector


def complete_starts(sectors: list[Sector], nroots: int, warm_amplitude: float) -> None:
    """Collective. Bring the sectors' vectors to `nroots` in all, with the lowest P-space states.

    Those that they have already get an admixture of `warm_amplitude`.
    """
    counts = [sector.count for sector in sectors]
    for _ in range(nroots - sum(counts)):
        with_room = [i for i, sector in enumerate(sectors) if counts[i] < sector.storage.dimension]
        counts[min(with_room, key=lambda i: sectors[i].next_level(counts[i]))] += 1
    rng = np.random.default_rng(0)
    for sector, count in zip(sectors, counts, strict=True):
        warm = 0 if sector.complete else sector.count
        vectors = sector.storage.empty(count)
        vectors[:warm] = sector.vectors[:warm]
        sector.replace(vectors)
        for root, x in enumerate(vectors):
            if root >= warm:
                sector.pspace.write_state(root, x)
                if not sector.complete:
                    admix(sector, rng, x, _AMPLITUDE, count)
            elif warm_amplitude:  # a guess may lack the P-space's lowest states too
                admix(sector, rng, x, warm_amplitude, 0)


def warm_amplitude(tol: float) -> float:
    """The admixture that guards a guess from another problem."""
    return min(_AMPLITUDE, _WARM_AMPLITUDE * tol)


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
