"""Choosing the next strings of a selected CI. It needs no device.

A string's worth is an energy, summed over the roots. Outside the subspace it is what PT2 gives
along its line. Inside it is the sum of C^2 |D - E|, which is the same for first-order amplitudes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.methods.perturbation import Perturbation
from fulqrum_gpu.model.strings import as_string_set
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


class Candidates:
    """All strings that a step has seen."""

    def __init__(
        self,
        subspace: Subspace,
        roots: Sequence[Perturbation],
        forced: Strings | None,
        paired: bool,
    ) -> None:
        """`forced` strings are taken whatever their worth. With `paired`, one list serves both."""
        self._subspace = subspace
        self._missing = 0.0  # the worth of all outside strings, drawn or not
        offers: list[list[tuple[Words, np.ndarray, bool]]] = [[], []]
        for spin, strings in enumerate((subspace.alpha, subspace.beta)):
            for root in roots:
                weights, losses = root.inside.weights[spin], root.inside.losses[spin]
                # A determinant whose diagonal is the energy is not worthless.
                worths = losses + weights * (losses.sum() + abs(root.sums.correction) or 1.0)
                offers[spin].append((strings.strings.words[strings.order], worths, True))
                for words, probabilities, sums in root.neighbours[spin : spin + 1]:
                    # Two levels repel each other by no more than their coupling.
                    gains = np.minimum(sums[GAIN], np.sqrt(sums[SQUARES]))
                    offers[spin].append((words, gains, False))
                    self._missing += float(gains @ (1 / probabilities))
                if root.intruder is not None:
                    intruder = words_from_ints([(root.intruder.alpha, root.intruder.beta)[spin]])
                    offers[spin].append((intruder, np.array([np.inf]), False))
            if forced is not None:
                offers[spin].append((forced[spin].words, np.full(len(forced[spin]), np.inf), False))
        self._pools = [self._pool(each) for each in ([offers[0] + offers[1]] if paired else offers)]

    def _pool(self, offers: list[tuple[Words, np.ndarray, bool]]) -> _Pool:
        words = np.concatenate([words for words, _, _ in offers])
        keys = sort_keys(words, self._subspace.norb)
        _, first, index = np.unique(keys, return_index=True, return_inverse=True)
        worths = np.concatenate([worths for _, worths, _ in offers])
        inside = np.concatenate([np.full(len(words), held) for words, _, held in offers])
        forced = np.isinf(worths)
        summed = np.bincount(index, np.where(forced, 0.0, worths))
        floor = _FORCED * summed.max() * (np.bincount(index, forced) > 0)
        # Without their last digits, so that strings of equal worth come in one order on any ranks.
        merits = (np.maximum(summed, floor) / summed.max()).astype(np.float32) * summed.max()
        order = np.argsort(-merits, kind="stable")[: np.count_nonzero(merits)]
        return _Pool(words[first[order]], summed[order], merits[order], float(worths[inside].sum()))

    def choose(self, share: float, least: int, most: int) -> Choice:
        """The fewest strings that leave this share of the correction.

        The longer list has from `least` to `most`, if there are so many.
        """
        pools = self._pools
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
        alpha, beta = lists[0], lists[0] if lists[0].same_as(lists[-1]) else lists[-1]
        return Choice((alpha, beta), float(left[last]) / self._missing if self._missing else 1.0)
