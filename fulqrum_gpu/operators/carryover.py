"""The strings that are worth keeping for the next subspace."""

from collections.abc import Sequence

import numpy as np

from fulqrum_gpu.operators.kinds import AnyState, string_sizes


def carried_over(states: Sequence[AnyState], threshold: float) -> list[np.ndarray]:
    """Collective. For alpha and beta, the indices of strings with an |amplitude| >= threshold.

    The states share a subspace, and any of them may have that amplitude. The order is by the
    strings' weights, summed over the states, heaviest first.
    """
    subspace = states[0].storage.subspace
    by_spin = zip(*map(string_sizes, states), strict=True)
    lists = []
    for spin, sizes in zip((subspace.alpha, subspace.beta), by_spin, strict=True):
        weights = np.sum([each.weights for each in sizes], axis=0)[spin.positions]
        maxima = np.max([each.maxima for each in sizes], axis=0)[spin.positions]
        kept = np.flatnonzero(maxima >= threshold)
        lists.append(kept[np.argsort(-weights[kept], kind="stable")])
    return lists
