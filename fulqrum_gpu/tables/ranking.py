"""How much each string can matter to states of which a few leading strings are known."""

import numpy as np

from fulqrum_gpu.tables.bits import distance, leaf
from fulqrum_gpu.tables.diagonal import string_energies
from fulqrum_gpu.tables.elements import SpinIntegrals, double_element
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.workers import Workers

_MOST_PARENTS = 256
_LEAST_STRINGS = 1024  # for one thread
_LEAST_GAP = 0.1  # times the mean height of the strings' energies


def ranked_strings(
    graph: StringGraph, spin: SpinIntegrals, weights: np.ndarray, workers: Workers
) -> np.ndarray:
    """All strings, by falling first-order weight: sum over parents of weight coupling^2 / gap.

    `weights` has an entry for each string, and the parents are the heaviest. Strings that no
    parent reaches come last, lowest in energy first.
    """
    parents = np.argsort(-weights, kind="stable")[: min(_MOST_PARENTS, np.count_nonzero(weights))]
    heights = string_energies(spin, graph.words)
    heights -= heights.min()
    gaps = heights + (_LEAST_GAP * heights.mean() or 1.0)
    of_singles, of_doubles = np.zeros((2, len(graph)))
    given = graph.words, spin, parents, weights, of_singles, of_doubles
    parts = workers.split(range(len(graph)), _LEAST_STRINGS, per_thread=1)
    strongest = max(workers.map(lambda part: _couple(*given, part.start, part.stop), parts))
    # A single couples through every excitation of the other spin: as the strongest double.
    couplings = of_doubles + (strongest or 1.0) * of_singles
    return np.lexsort((heights, -couplings / gaps))


@leaf
def _couple(
    words: np.ndarray,
    spin: SpinIntegrals,
    parents: np.ndarray,
    weights: np.ndarray,
    of_singles: np.ndarray,
    of_doubles: np.ndarray,
    start: int,
    stop: int,
) -> float:
    """Add up what the parents give to these strings, and give the largest squared double."""
    strongest = 0.0
    for j in parents:
        for i in range(start, stop):
            apart = distance(words, i, j)
            if apart == 1:
                of_singles[i] += weights[j]
            elif apart == 2:
                square = double_element(spin, words, i, j) ** 2
                of_doubles[i] += weights[j] * square
                strongest = max(strongest, square)
    return strongest
