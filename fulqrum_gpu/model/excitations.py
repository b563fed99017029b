"""The strings a few excitations from given ones."""

import math

import numpy as np

from fulqrum_gpu.model.checks import require_count
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.model.strings import StringSet, as_string_set
from fulqrum_gpu.model.words import Words, distinct_words, words_from_ints

MAX_FORMED = 2e8
_WORKING_BYTES = 80  # for each string that is formed, repeats included


def extend_strings(strings: object, norb: int, *, rank: int = 1) -> np.ndarray:
    """The strings together with all that are up to `rank` excitations from one of them.

    They are taken in any form that `solve` takes, and returned ascending: as int64 below 64
    orbitals, else as Python ints.
    """
    rank = require_count("rank", rank, 0)
    given = as_string_set(strings, norb, name="given")
    # Strings one excitation apart share a parent with an electron, or a hole, less. Going through
    # the parents forms far fewer repeats than exciting each string would.
    by_holes = 2 * given.nelec > given.norb
    empty = given.norb - given.nelec
    steps = min(rank, given.nelec, empty)
    # What one string alone would give.
    _require_few(sum(math.comb(given.nelec, k) * math.comb(empty, k) for k in range(steps + 1)))
    every, newest = given.words, given.words
    for _ in range(steps):
        parents = _flipped(newest, given.norb, occupied=not by_holes)
        reached = StringSet(
            _flipped(parents, given.norb, occupied=by_holes), given.norb, given.nelec
        )
        newest = reached.words[StringSet(every, given.norb, given.nelec).find(reached.words) < 0]
        if not len(newest):
            break
        every = distinct_words(np.concatenate([every, newest]), given.norb)
    return StringSet(every, given.norb, given.nelec).to_ints()


def _require_few(formed: int) -> None:
    if formed > MAX_FORMED:
        raise ValueError(
            f"the extension would form {formed:.3g} strings or more, repeats included, and the "
            f"limit is {MAX_FORMED:.3g}; extend fewer strings, or by a lower rank"
        )
    require_host_bytes(_WORKING_BYTES * formed, "the extended strings")


def _flipped(words: Words, norb: int, *, occupied: bool) -> Words:
    """The distinct strings that have one occupied orbital emptied, or one empty orbital filled."""
    bits = words_from_ints([1 << p for p in range(norb)])
    held = int(np.bitwise_count(words[0]).sum())
    formed = len(words) * (held if occupied else norb - held)
    _require_few(formed)
    parts = [words[(words & bit).any(axis=1) == occupied] ^ bit for bit in bits]
    return distinct_words(np.concatenate(parts), norb)
