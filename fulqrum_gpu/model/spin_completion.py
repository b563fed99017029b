"""Lists of determinants on which spin is exact."""

import math
from collections.abc import Iterable

import numpy as np

from fulqrum_gpu.model.checks import MAX_ORBITALS
from fulqrum_gpu.model.determinants import as_determinants, require_few
from fulqrum_gpu.model.strings import StringSet, all_strings
from fulqrum_gpu.model.words import Words, electron_counts, int_from_words

_ONE = np.uint64(1)


def spin_complete(alpha: object, beta: object) -> tuple[np.ndarray, np.ndarray]:
    """The determinants with all that differ from them only in the spins of their open shells.

    S^2 never leaves such a list, so its states have exact spins. The strings are paired, in any
    form that `solve` takes. They are returned ascending by beta and then alpha, without repeats: as
    int64 if they fit, else as Python ints.
    """
    alpha, beta = (_as_sequence(spin) for spin in (alpha, beta))
    given = as_determinants((alpha, beta), _width(alpha) or _width(beta) or MAX_ORBITALS)
    of_alpha, of_beta = given.strings
    up, down = of_alpha.words[given.columns], of_beta.words[given.rows()]
    closed, opened = _distinct_configurations(up & down, up ^ down)
    shells, excess = electron_counts(opened), of_alpha.nelec - of_beta.nelec
    kinds = [(n, (n + excess) // 2, shells == n) for n in np.unique(shells).tolist()]
    formed = sum(math.comb(n, ups) * int(which.sum()) for n, ups, which in kinds)
    require_few(formed, "spin completion would form")
    parts = [_arrangements(closed[which], opened[which], n, ups) for n, ups, which in kinds]
    highest = int_from_words(np.bitwise_or.reduce(closed | opened)).bit_length()
    both = [np.concatenate(spin) for spin in zip(*parts, strict=True)]
    return as_determinants(both, max(1, highest)).to_ints()


def _as_sequence(strings: object) -> object:
    """An iterator is read twice."""
    once = isinstance(strings, Iterable) and iter(strings) is strings
    return list(strings) if once and isinstance(strings, Iterable) else strings


def _width(strings: object) -> int:
    """That of the first string given as text, or else 0."""
    is_numeric = isinstance(strings, np.ndarray) and strings.dtype.kind in "iu"
    if is_numeric or not isinstance(strings, Iterable):
        return 0
    return next((len(string) for string in strings if isinstance(string, str | bytes)), 0)


def _distinct_configurations(closed: Words, opened: Words) -> tuple[Words, Words]:
    """Without repeats of the pair (doubly occupied orbitals, singly occupied ones)."""
    both = np.hstack([closed, opened])
    both = both[np.lexsort(both.T[both.any(axis=0) | (np.arange(4) == 0)])]
    both = both[np.append(True, (both[1:] != both[:-1]).any(axis=1))]
    return both[:, :2], both[:, 2:]


def _arrangements(closed: Words, opened: Words, shells: int, ups: int) -> tuple[Words, Words]:
    """The alpha and beta strings of every way to put `ups` alpha electrons in the open shells."""
    if shells == 0:
        return closed, closed
    choices: StringSet = all_strings(shells, ups)
    alpha = np.repeat(closed[None], len(choices), axis=0)  # [choice, configuration, word]
    left = opened.copy()
    for is_up in choices.occupations().T.astype(bool):
        lowest = left & (~left + _ONE)
        lowest[left[:, 0] != 0, 1] = 0
        left ^= lowest
        alpha[is_up] |= lowest
    return alpha.reshape(-1, 2), (alpha ^ opened).reshape(-1, 2)
