"""Choosing the next strings of a selected CI. It needs no device.

A string's worth is an energy, summed over the roots. Outside the subspace it is what PT2 gives
along its line. Inside it is the sum of C^2 |D - E|, which is the same for first-order amplitudes.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.methods.perturbation import Neighbours, Perturbation
from fulqrum_gpu.model.strings import as_string_set, both_spins
from fulqrum_gpu.model.words import Words, sort_keys, words_from_ints
from fulqrum_gpu.spaces.subspace import Strings, Subspace
from fulqrum_gpu.tables.line_sums import GAIN, SQUARES

_FORCED = 1e-3  # times the best worth: where a forced string ranks, behind those that lead a state


class _Pool(NamedTuple):
    """The candidates for one list, best first."""

    words: Words
    worths: np.ndarray
    merits: np.ndarray  # by which they are ranked: the worth, or more for one that is forced
    held: float  # the worth of those that the subspace has


class Choice(NamedTuple):
    """The strings, and about the share of the present correction that they leave."""

    strings: Strings
    left: float


class _Offer(NamedTuple):
    words: Words
    worths: np.ndarray
    held: bool = False  # whether the subspace has them
    forced: bool = False


class Candidates:
    """All strings that a step has seen. With `paired`, one list serves both spins."""

    def __init__(self, subspace: Subspace, paired: bool) -> None:
        self._subspace = subspace
        self._missing = 0.0  # the worth of all outside strings, drawn or not
        self._offers: list[list[_Offer]] = [[]] if paired else [[], []]

    def add_root(self, root: Perturbation, partners: Sequence[Neighbours]) -> None:
        """Its spin partners, if it has any, are together worth as much as its PT2."""
        for spin, strings in enumerate((self._subspace.alpha, self._subspace.beta)):
            weights, losses = root.inside.weights[spin], root.inside.losses[spin]
            # A determinant whose diagonal is the energy is not worthless.
            worths = losses + weights * (losses.sum() + abs(root.sums.correction) or 1.0)
            self._offers[spin % len(self._offers)].append(
                _Offer(strings.strings.words[strings.order], worths, True)
            )
        # Two levels repel each other by no more than their coupling.
        gains = [np.minimum(sums[GAIN], np.sqrt(sums[SQUARES])) for _, _, sums in root.neighbours]
        missing = self._add_outside(root.neighbours, gains)
        squares = [each.sums[SQUARES] for each in partners]
        if total := _total(partners, squares):
            self._add_outside(partners, [each * missing / total for each in squares])
        if root.intruder is not None:
            self.force(
                words_from_ints([root.intruder.alpha]), words_from_ints([root.intruder.beta])
            )

    def _add_outside(self, lists: Sequence[Neighbours], worths: list[np.ndarray]) -> float:
        for offers, neighbours, of_list in zip(cycle(self._offers), lists, worths, strict=False):
            offers.append(_Offer(neighbours.words, of_list))
        self._missing += (total := _total(lists, worths))
        return total

    def force(self, alpha: Words, beta: Words) -> None:
        """Rank these high, whatever they are worth."""
        for offers, words in zip(cycle(self._offers), (alpha, beta), strict=False):
            offers.append(_Offer(words, np.zeros(len(words)), forced=True))

    def _pool(self, offers: list[_Offer]) -> _Pool:
        words = np.concatenate([offer.words for offer in offers])
        keys = sort_keys(words, self._subspace.norb)
        _, first, index = np.unique(keys, return_index=True, return_inverse=True)
        worths = np.bincount(index, np.concatenate([offer.worths for offer in offers]))
        forced = np.concatenate([np.full(len(offer.words), offer.forced) for offer in offers])
        merits = np.maximum(worths, _FORCED * worths.max() * (np.bincount(index, forced) > 0))
        # Without their last digits, so that strings of equal worth come in one order on any ranks.
        merits = (merits / worths.max()).astype(np.float32) * worths.max()
        order = np.argsort(-merits, kind="stable")[: np.count_nonzero(merits)]
        held = sum(float(offer.worths.sum()) for offer in offers if offer.held)
        return _Pool(words[first[order]], worths[order], merits[order], held)

    def choose(self, share: float, least: int, most: int) -> Choice:
        """The fewest strings that leave this share of the correction.

        The longer list has from `least` to `most`, if there are so many.
        """
        pools = list(map(self._pool, self._offers))
        merits = np.concatenate([pool.merits[:most] for pool in pools])
        order = np.argsort(-merits, kind="stable")
        owners = np.concatenate(
            [np.full(len(pool.merits[:most]), i) for i, pool in enumerate(pools)]
        )
        counts = np.cumsum(owners[order] == np.arange(len(pools))[:, None], axis=1)
        taken = np.cumsum(np.concatenate([pool.worths[:most] for pool in pools])[order])
        left = self._missing + sum(pool.held for pool in pools) - taken
        enough = (left <= share * self._missing) & (counts.max(axis=0) >= least)
        enough &= counts.all(axis=0)
        last = int(enough.argmax()) if enough.any() else len(order) - 1
        lists = [
            as_string_set(pool.words[:count], self._subspace.norb)
            for pool, count in zip(pools, counts[:, last], strict=True)
        ]
        share_left = float(left[last]) / self._missing if self._missing else 1.0
        return Choice(both_spins(lists[0], lists[-1]), share_left)


def _total(lists: Sequence[Neighbours], worths: list[np.ndarray]) -> float:
    """The worth of all outside strings, from that of the drawn ones."""
    pairs = zip(lists, worths, strict=True)
    return sum(float(of_list @ (1 / drawn.probabilities)) for drawn, of_list in pairs)
