"""Starting from a guess, with as little risk of missing a lower state as a cold start has.

A guess from another problem can be an exact excited state of this one. It gets the admixture of a
cold start, since with less it would hide states that a cold start finds. Only where the deepest
search must follow anyway does that take the admixture's place.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.search import CROWDED_WEIGHT
from fulqrum_gpu.methods.sector import Sector
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.methods.start import AMPLITUDE, admix

_LEAST_GUESS = 0.5  # the norm that must be left of a guess in a sector
_RECOGNISED = 0.5  # the weight of one P-space state that makes a guess count as that state
_SEARCHED_TOL = 1e-6  # below this tolerance the admixture shows fainter states than the search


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
            if best_norm * best_norm > 0.5:  # no other sector can have more
                break
        if best is not None:
            best[0].add(best[1])


def _likely_sectors(sectors: list[Sector], guess: Guess, root: int) -> Iterator[Sector]:
    irreps = {sector.key.irrep for sector in sectors}
    weights = dict.fromkeys(irreps, 1.0)
    if len(irreps) > 1:
        storage = sectors[0].storage
        weights = storage.runtime.team.broadcast(guess.irrep_weights(root, storage.subspace))
    sign = guess.sign(root)
    for sector in sorted(sectors, key=lambda sector: -weights.get(sector.key.irrep, 0.0)):
        opposite = sign is not None and sector.key.sign == -sign
        if weights.get(sector.key.irrep, 0.0) > _LEAST_GUESS**2 and not opposite:
            yield sector


class _Estimate(NamedTuple):
    """Where a guessed state lies."""

    energy: float
    gain: float  # outside the P-space; infinite if it is none of the P-space's states


def _estimates(sector: Sector, *, may_multiply: bool) -> Iterator[_Estimate]:
    """To second order for a state of the P-space; any other takes a product."""
    values, algebra = sector.spectrum.values, sector.storage.runtime.algebra
    for x, weights in zip(sector.vectors, sector.pspace_weights(), strict=True):
        if weights.max(initial=0) > _RECOGNISED:
            level = values[weights.argmax()]
            gain = (1 - weights.sum()) * (values[-1] - level)
            yield _Estimate(level - gain, gain)
        elif may_multiply:
            product = sector.storage.empty()
            sector.hamiltonian.apply(x, product)
            yield _Estimate(algebra.dot(x, product), np.inf)
        else:
            yield _Estimate(-np.inf, np.inf)


def guard_guess(sectors: list[Sector], settings: Settings) -> None:
    """Collective. Prepare the states that the sectors took from another problem.

    One that lies above a cold start's is given up. It follows a level crossing, or lacks important
    strings, and would cost more products than it saves.
    """
    nroots, cap = settings.nroots, settings.max_matvecs
    highest = np.sort(np.concatenate([s.spectrum.values for s in sectors]))[:nroots][-1]
    rng = np.random.default_rng(1)
    for sector in sectors:
        if sector.complete:
            continue
        estimates = list(_estimates(sector, may_multiply=cap is None or cap > 4 * nroots))
        kept = [root for root, (energy, _) in enumerate(estimates) if energy <= highest]
        if len(kept) < sector.count:
            sector.replace(sector.vectors[np.array(kept, np.int64)])
        if not kept:
            continue
        gain = max(estimates[root].gain for root in kept)
        close_rival = sector.next_level(sector.count) <= highest + gain
        crowded = close_rival or sector.leading_weight() < CROWDED_WEIGHT
        if crowded and settings.tol >= _SEARCHED_TOL:
            sector.admixed = False
        else:
            for x in sector.vectors:
                admix(sector, rng, x, AMPLITUDE, 0)  # it may lack the P-space's lowest states too
            sector.rough = True
