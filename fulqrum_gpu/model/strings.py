"""The sorted set of half strings of one spin."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.model.checks import checked_norb, is_integer
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.model.words import (
    Words,
    common_electron_count,
    distinct_words,
    sort_keys,
    to_ints,
    to_words,
    words_from_ints,
)

_BYTES_PER_STRING = 16


@dataclass(frozen=True, eq=False)
class StringSet:
    """Distinct half strings with one electron count, ascending. Bit p is orbital p.

    Made by `as_string_set` or `all_strings`, which establish those properties.

    Attributes:
        words: read-only, C-contiguous (N, 2) uint64, the low word first.
        norb: the number of spatial orbitals.
        nelec: the number of set bits in every string.
    """

    words: Words
    norb: int
    nelec: int

    def __post_init__(self) -> None:
        self.words.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return StringSet, (self.words, self.norb, self.nelec)

    def __len__(self) -> int:
        return len(self.words)

    @property
    def complete(self) -> bool:
        """Whether it holds every string of its electrons and orbitals."""
        return len(self) == math.comb(self.norb, self.nelec)

    def to_ints(self) -> NDArray[Any]:
        """Return the strings as int64 below 64 orbitals, else as an object array of Python ints."""
        return to_ints(self.words, self.norb)

    def occupations(self) -> NDArray[np.uint8]:
        """Return the (N, norb) array whose entry [i, p] is 1 if string i occupies orbital p."""
        octets = self.words.astype("<u8", copy=False).view(np.uint8)
        return np.unpackbits(octets, axis=1, count=self.norb, bitorder="little")

    def same_as(self, other: "StringSet") -> bool:
        """Tell whether both sets hold the same strings on the same orbitals."""
        return self is other or (
            self.norb == other.norb and np.array_equal(self.words, other.words)
        )

    def find(self, other_words: Words) -> NDArray[np.int64]:
        """Return the position here of each of the (M, 2) `other_words`, or -1 if it is absent."""
        places = np.searchsorted(
            sort_keys(self.words, self.norb), sort_keys(other_words, self.norb)
        ).clip(max=len(self) - 1)
        found = (self.words[places] == other_words).all(axis=1)
        return np.where(found, places, -1).astype(np.int64, copy=False)


def as_string_set(strs: object, norb: int, *, name: str = "alpha") -> StringSet:
    """Check and sort half strings, dropping repeats with a warning.

    `strs` is a sequence of text (`norb` characters, orbital 0 rightmost) or of integers, a 1-D
    integer, text or object array, (N, 2) uint64 with the low word first, or a StringSet.
    `name` says in messages which list is meant.
    """
    norb = checked_norb(norb)
    if isinstance(strs, StringSet):
        if strs.norb != norb:
            raise ValueError(f"the {name} strings are for {strs.norb} orbitals, not {norb}")
        return strs

    def locate(position: int) -> str:
        return f"{name} string at index {position}"

    words = to_words(strs, norb, name, locate)
    nelec = common_electron_count(words, locate)
    distinct = distinct_words(words, norb)
    if len(distinct) < len(words):
        warnings.warn(
            f"dropped {len(words) - len(distinct)} repeated {name} strings; {len(distinct)} remain",
            stacklevel=2,
        )
    return StringSet(np.ascontiguousarray(distinct), norb, nelec)


def all_strings(norb: int, nelec: int) -> StringSet:
    """Return every string of `nelec` electrons in `norb` orbitals."""
    norb = checked_norb(norb)
    if not is_integer(nelec) or not 0 <= nelec <= norb:
        raise ValueError(f"{norb} orbitals hold 0 to {norb} electrons of one spin, not {nelec!r}")
    nelec = int(nelec)
    count = math.comb(norb, nelec)
    require_host_bytes(
        2 * _BYTES_PER_STRING * count,
        f"the {count:.3g} strings of {nelec} electrons in {norb} orbitals",
    )
    # In ascending order, the strings of k electrons whose highest orbital is `top` are the first
    # C(top, k - 1) strings of k - 1 electrons with that bit added.
    words = np.zeros((1, 2), np.uint64)
    for k in range(1, nelec + 1):
        span = norb - nelec + k
        longer = np.empty((math.comb(span, k), 2), np.uint64)
        for top in range(k - 1, span):
            block = longer[math.comb(top, k) : math.comb(top + 1, k)]
            np.bitwise_or(words[: len(block)], words_from_ints([1 << top]), out=block)
        words = longer
    return StringSet(words, norb, nelec)


def both_spins(alpha: StringSet, beta: StringSet) -> tuple[StringSet, StringSet]:
    """Return the two, as one object twice if they are equal: that is how a square is known."""
    return alpha, alpha if alpha.same_as(beta) else beta


def union(first: StringSet, second: StringSet) -> StringSet:
    """Return the strings of either set; both have the same orbitals and electrons."""
    words = distinct_words(np.concatenate([first.words, second.words]), first.norb)
    return StringSet(words, first.norb, first.nelec)
