"""Random sets of the strings outside a state's subspace. Rank 0 draws them for all ranks."""

import math
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.model.words import Words
from fulqrum_gpu.operators.kinds import AnyStorage
from fulqrum_gpu.operators.lines import Lines
from fulqrum_gpu.operators.outside import Drawn
from fulqrum_gpu.operators.weights import occupation_products
from fulqrum_gpu.spaces.border import Border, are_singles
from fulqrum_gpu.tables.importance import excitation_strengths
from fulqrum_gpu.tables.sampling import draw_probabilities, drawn_strings

#: Outside strings that share a graph, unless the subspace has more: its cost grows with their links
#: to each other.
BORDER_STRINGS = 1 << 16
_SIZE_TOLERANCE = 1.25
_MOST_TRIALS = 40


class Draw(NamedTuple):
    """A link of importance u, in hartree, was taken with the probability min(1, rate u)."""

    rate: float  # infinite if all strings that H reaches were taken
    strings: list[Words]  # of alpha and beta, or one list for a packed state

    @property
    def size(self) -> int:
        """The strings of the spin that has more."""
        return max(map(len, self.strings))


def on_ladder(rate: float) -> float:
    """The next power of sqrt(2), so that rounding in what led to a rate does not change a draw."""
    return 2 ** (math.ceil(2 * math.log2(rate) - 1 / math.e) / 2)


class Sampler:
    """All methods are collective."""

    def __init__(
        self,
        storage: AnyStorage,
        hamiltonian: MolecularHamiltonian,
        found: Labels,
        weights: tuple[np.ndarray, np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        """`weights` are the alpha and the beta strings' shares of the state, by position."""
        subspace, runtime = storage.subspace, storage.runtime
        self._team, self._workers = runtime.team, runtime.workers
        self._orbsym, self._rng = subspace.orbsym, rng
        self._spins = [subspace.alpha] if storage.sign else [subspace.alpha, subspace.beta]
        self._weights = weights
        # The strengths round these, so their last bits count.
        alpha, beta = (
            occupation_products(self._team, graph, of_spin, 1)
            for graph, of_spin in zip(subspace.graphs, weights, strict=True)
        )
        self._strengths = [
            excitation_strengths(
                hamiltonian, found, spin, inside.graph.occupations, (alpha, beta), self._workers
            )
            for spin, inside in enumerate(self._spins)
        ]

    def _rates(self, spin: int, rate: float) -> np.ndarray:
        weights = self._weights[spin]
        return np.where(weights > 0, rate * self._strengths[spin].unit, 0.0) * weights

    def draw(self, rate: float, most: int) -> Draw | None:
        """A fresh one; None if it has more than `most` strings of a spin."""
        keys = self._rng.integers(1 << 62, size=len(self._spins)).tolist()
        return self._team.broadcast(self._draw(rate, most, keys) if self._team.rank == 0 else None)

    def _draw(self, rate: float, most: int, keys: list[int]) -> Draw | None:
        draw = Draw(rate, [])
        for spin, inside in enumerate(self._spins):
            strings: Words | None = np.empty((0, 2), np.uint64)
            if not inside.strings.complete:
                links = inside.graph.words, self._rates(spin, rate), self._strengths[spin]
                strings = drawn_strings(*links, keys[spin], most, self._workers)
            if strings is None:
                return None
            draw.strings.append(strings)
        return draw

    def _on_ladder(self, rate: float) -> float:
        return self._team.decided(lambda: on_ladder(rate))

    def rate_for(self, size: int) -> float:
        """One that draws about so many strings, where H reaches more than that."""
        low, high = 0.0, math.inf
        rate = self._on_ladder(size / max(strengths.unit for strengths in self._strengths))
        for _ in range(_MOST_TRIALS):
            draw = self.draw(rate, 4 * size)
            shortfall = size / max(1, draw.size) if draw else 1 / 4
            if 1 / _SIZE_TOLERANCE <= shortfall <= _SIZE_TOLERANCE:
                return rate
            low, high = (rate, high) if shortfall > 1 else (low, rate)
            # The strings grow about as the root of the rate.
            rate = self._on_ladder(rate * min(shortfall**2, 1e3))
            if not low < rate < high:
                if high <= 1.5 * low:
                    break
                rate = self._on_ladder(math.sqrt(low * high))
        return low

    def singles(self, draw: Draw) -> list[int]:
        """How many of each list are one excitation from the subspace."""
        pairs = zip(self._spins, draw.strings, strict=True)
        return [int(are_singles(inside, words, self._workers).sum()) for inside, words in pairs]

    def borders(self, draw: Draw) -> list[list[Drawn]]:
        """Each list of a draw with its links, in parts."""
        return [
            [self._border(spin, draw.rate, part) for part in self._parts(spin, words)]
            for spin, words in enumerate(draw.strings)
        ]

    def _parts(self, spin: int, words: Words) -> list[Words]:
        parts = math.ceil(len(words) / max(BORDER_STRINGS, len(self._spins[spin])))
        return np.array_split(words, parts) if parts else []

    def _border(self, spin: int, rate: float, words: Words) -> Drawn:
        border = Border(self._spins[spin], words, self._orbsym, self._workers)
        links = border.graph, self._rates(spin, rate), self._strengths[spin]
        probabilities, parents = draw_probabilities(*links, self._workers)
        return Drawn(border, probabilities, parents, Lines(1 / probabilities))
