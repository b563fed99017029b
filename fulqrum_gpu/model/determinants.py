"""A plain list of determinants, held as rows: for each beta string, its alpha strings."""

import hashlib
from collections.abc import Sequence, Set, Sized
from dataclasses import dataclass

import numpy as np

from fulqrum_gpu.compiling import jitted
from fulqrum_gpu.model.checks import checked_norb
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.model.strings import StringSet, both_spins
from fulqrum_gpu.model.words import (
    common_electron_count,
    distinct_words,
    electron_counts,
    sort_keys,
    to_words,
)

#: Repeats included.
MAX_DETERMINANTS = 2**31 - 1
_WORKING_BYTES = 48  # for each determinant given, while they are sorted
_FIRST_ROOM = 1 << 16  # for distinct strings; it grows if they overflow it


@dataclass(frozen=True, eq=False)
class DeterminantList:
    """Distinct determinants, ascending by beta string and then by alpha string.

    Made by `as_determinants`, which establishes those properties.

    Attributes:
        strings: the alpha and the beta strings that occur; one object twice if they are equal.
        starts: (n_beta + 1,) int64, where each beta string's determinants begin.
        columns: int32, the index of each determinant's alpha string.
    """

    strings: tuple[StringSet, StringSet]
    starts: np.ndarray
    columns: np.ndarray

    def __len__(self) -> int:
        return len(self.columns)

    def rows(self) -> np.ndarray:
        """The index of each determinant's beta string."""
        return np.repeat(np.arange(len(self.strings[1]), dtype=np.int32), np.diff(self.starts))

    def to_ints(self) -> tuple[np.ndarray, np.ndarray]:
        """Each determinant's alpha and beta string, in the form of `StringSet.to_ints`."""
        alpha, beta = (spin.to_ints() for spin in self.strings)
        return alpha[self.columns], np.repeat(beta, np.diff(self.starts))

    def digest(self) -> str:
        """The SHA-256, in hex, of the strings and of which are paired."""
        sha = hashlib.sha256()
        for array in (*(spin.words for spin in self.strings), self.starts, self.columns):
            sha.update(array.data)
        return sha.hexdigest()


#: What a state is expanded in: the product of alpha and beta strings, or a list.
Space = tuple[StringSet, StringSet] | DeterminantList


def strings_of(space: Space) -> tuple[StringSet, StringSet]:
    """Its alpha and its beta strings."""
    return space.strings if isinstance(space, DeterminantList) else space


def size_of(space: Space) -> int:
    """How many determinants it has."""
    return len(space) if isinstance(space, DeterminantList) else len(space[0]) * len(space[1])


def same_space(first: Space, second: Space) -> bool:
    """Whether both are of one kind, and have the same determinants on the same orbitals."""
    if not all(map(StringSet.same_as, strings_of(first), strings_of(second))):
        return False
    if isinstance(first, tuple) or isinstance(second, tuple):
        return isinstance(first, tuple) and isinstance(second, tuple)
    return np.array_equal(first.starts, second.starts) and np.array_equal(
        first.columns, second.columns
    )


def require_few(count: float, what: str = "the list has") -> None:
    """Refuse a list that is past the limit, or that the host has no room to sort."""
    if count > MAX_DETERMINANTS:
        raise ValueError(f"{what} {count:.3g} determinants, and the limit is {MAX_DETERMINANTS:,}")
    require_host_bytes(int(_WORKING_BYTES * count), f"a list of {count:.3g} determinants")


def as_determinants(given: object, norb: int) -> DeterminantList:
    """Check and sort (alpha, beta): two equally long sequences of strings. Repeats are dropped."""
    norb = checked_norb(norb)
    if isinstance(given, DeterminantList):
        if (theirs := given.strings[0].norb) != norb:
            raise ValueError(f"the determinants are for {theirs} orbitals, not {norb}")
        return given
    is_sequence = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    if not (is_sequence or (isinstance(given, np.ndarray) and given.ndim)):
        raise ValueError(
            f"determinants must be the pair (alpha strings, beta strings), not a "
            f"{type(given).__name__}; read_determinants reads a file"
        )
    assert isinstance(given, Sequence | np.ndarray)
    if len(given) != 2 or isinstance(given[0], str):
        raise ValueError(
            f"determinants must be the pair (alpha strings, beta strings), but has {len(given)} "
            f"item(s){_how_to_pair(given[0], norb) if len(given) else ''}"
        )
    if any(isinstance(spin, Set) for spin in given):
        raise ValueError(
            "the strings of determinants are paired one by one, and a set has no order. For the "
            "product of two sets, pass them as alpha_strs and beta_strs"
        )
    require_few(max((len(spin) for spin in given if isinstance(spin, Sized)), default=0))
    alpha, columns = _indexed(given[0], norb, "alpha")
    beta, rows = _indexed(given[1], norb, "beta")
    if len(columns) != len(rows):
        raise ValueError(
            f"the lists of determinants have unequal lengths: {len(columns)} alpha strings and "
            f"{len(rows)} beta strings, which are paired one by one. For the product of two lists, "
            "pass them as alpha_strs and beta_strs"
        )
    return paired(both_spins(alpha, beta), columns, rows)


def _how_to_pair(item: object, norb: int) -> str:
    """Advice for a list of such items."""
    if isinstance(item, str):
        return (
            f" of text. For whole bit strings with beta on the left, pass ([s[{norb}:] for s in "
            f"strings], [s[:{norb}] for s in strings])"
        )
    if isinstance(item, Sized) and len(item) == 2:
        return ". For a list of (alpha, beta) pairs, pass tuple(zip(*pairs))"
    return ""


def paired(
    strings: tuple[StringSet, StringSet], columns: np.ndarray, rows: np.ndarray
) -> DeterminantList:
    """The determinants with these indices of their alpha and their beta strings."""
    keys = rows.astype(np.int64)
    keys <<= 32
    keys |= columns
    if not (keys[1:] > keys[:-1]).all():
        keys.sort()
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
    starts = np.searchsorted(keys, np.arange(len(strings[1]) + 1) << 32)
    return DeterminantList(strings, starts, keys.astype(np.int32))


def united(shares: Sequence[DeterminantList]) -> DeterminantList:
    """The determinants of the ranks' lists, which have the same orbitals."""
    if len(shares) == 1:
        return shares[0]
    require_few(sum(map(len, shares)), "the ranks' lists have")
    strings, indices = [], []
    for spin, name in enumerate(("alpha", "beta")):
        sets = [share.strings[spin] for share in shares]
        if len(counts := sorted({each.nelec for each in sets})) > 1:
            raise ValueError(f"mixed electron counts: the ranks' {name} strings have {counts}")
        words = distinct_words(np.concatenate([each.words for each in sets]), sets[0].norb)
        strings.append(StringSet(words, sets[0].norb, sets[0].nelec))
        parts = [
            strings[spin].find(own.words).astype(np.int32)[share.rows() if spin else share.columns]
            for own, share in zip(sets, shares, strict=True)
        ]
        indices.append(np.concatenate(parts))
    return paired(both_spins(*strings), *indices)


def _all_fit(integers: np.ndarray, norb: int) -> bool:
    union = int(np.bitwise_or.reduce(integers))
    return len(integers) > 0 and 0 <= union < 1 << norb


def _indexed(given: object, norb: int, name: str) -> tuple[StringSet, np.ndarray]:
    """The set of one spin's strings, and there the index of each."""

    def locate(position: int) -> str:
        return f"{name} string of the determinant at index {position}"

    is_plain = isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "iu"
    if isinstance(given, np.ndarray) and is_plain and _all_fit(given, norb):
        words = given.astype(np.uint64)[:, None]  # which spares a long list the high words
    else:
        words = to_words(given, norb, name, locate)
    signed = np.require(words, requirements=("C", "W")).view(np.int64)
    numbers, room = np.empty(len(words), np.int32), min(len(words), _FIRST_ROOM)
    while True:
        found = np.empty((room, 2), np.int64)
        count = _number(signed, np.zeros(2 << room.bit_length(), np.int32), found, numbers)
        if count <= room:
            break
        room = min(len(words), 16 * room)
    distinct = found[:count].view(np.uint64)
    electrons = electron_counts(distinct)
    if electrons.min() != electrons.max():
        common_electron_count(words, locate)  # which names the first that is out of line
    ascending = np.argsort(sort_keys(distinct, norb))
    strings = StringSet(distinct[ascending], norb, int(electrons[0]))
    return strings, np.argsort(ascending).astype(np.int32)[numbers]


@jitted
def _number(words: np.ndarray, table: np.ndarray, found: np.ndarray, numbers: np.ndarray) -> int:
    """Number the strings as they first occur, and count them; stop once `found` overflows."""
    count, last = 0, len(table) - 1
    for i in range(len(words)):
        lo, hi = words[i, 0], words[i, 1] if words.shape[1] == 2 else 0
        mixed = (lo ^ hi * 0x2545F4914F6CDD1D) * 0x5851F42D4C957F2D
        slot = (mixed ^ (mixed >> 32 & 0xFFFFFFFF)) * 0x14057B7EF767814F >> 24 & last
        while table[slot] and (found[table[slot] - 1, 0] != lo or found[table[slot] - 1, 1] != hi):
            slot = (slot + 1) & last
        if not table[slot]:
            if count == len(found):
                return count + 1
            found[count, 0], found[count, 1] = lo, hi
            count += 1
            table[slot] = count
        numbers[i] = table[slot] - 1
    return count
