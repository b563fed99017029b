"""Strings grouped by common parent.

Two strings share a parent with one (two) electrons removed exactly when they are one (at most two)
excitations apart, so hashing the parents finds every link without comparing all pairs.

The parents are hashed in passes that stay in cache. Each orbital has a random code, and a string or
a parent has the XOR of its orbitals' codes. A pass takes the parents of one code. For each choice
of the orbitals removed, they come from the strings of one code, so no pass looks at the rest.
"""

import math
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.orbsym import string_irreps
from fulqrum_gpu.tables.bits import compiled, flip, int64, leaf, lowest, popcount
from fulqrum_gpu.tables.room import require_room
from fulqrum_gpu.tables.workers import Workers, offsets, runs

_PASS_ENTRIES = 1 << 16  # parents hashed in one pass, at most about
_PILOT = 64  # one pass in so many runs first, to show whether the families will fit
_MEMBER_BYTES = 16  # while they are gathered


class Families(NamedTuple):
    """Families of two or more strings; members ascend within a family."""

    starts: np.ndarray  # family -> its first member
    members: np.ndarray  # member -> string
    removed: np.ndarray  # member -> the orbitals removed, p + 128 q with p < q, or p = q for one
    string_starts: np.ndarray  # string -> its first entry of `of_string`
    of_string: np.ndarray  # the families that each string belongs to
    relatives: np.ndarray  # string -> the other members of those families, with repeats


class _ByCode(NamedTuple):
    """The strings in the order of their codes."""

    strings: np.ndarray  # place -> string
    words: np.ndarray  # (places, 2)
    starts: np.ndarray  # code -> its first place
    holders: np.ndarray  # (places / 64, norb): a bit for each place whose string has the orbital
    removals: np.ndarray  # (choices, 3): p, q, and the code of the orbitals removed, ascending


def find_families(occupations: np.ndarray, order: int, workers: Workers) -> Families:
    """Group strings, given as (strings, norb) of 0 and 1, by parents with `order` (1 or 2) less."""
    total = len(occupations) * math.comb(int(occupations[0].sum()), order)
    passes = 1 << (total // _PASS_ENTRIES).bit_length()
    by_code = _by_code(occupations, order, passes)

    def one_pass(code: int) -> tuple[np.ndarray, ...]:
        keys = _shared_parents(by_code, code, total // passes * 5 // 4)
        keys.sort()
        family, string = np.divmod(keys >> 14, len(occupations))
        return np.diff(runs(family)), string.astype(np.int32), (keys & 0x3FFF).astype(np.int16)

    parts = workers.map(one_pass, range(passes // _PILOT))
    expected = _PILOT * sum(len(members) for _, members, _ in parts)
    require_room(_MEMBER_BYTES * expected, f"the links of {len(occupations):,} strings")
    parts += workers.map(one_pass, range(passes // _PILOT, passes))
    sizes, members, removed = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    del parts
    starts = offsets(sizes)
    return Families(starts, members, removed, *_invert(starts, members, len(occupations)))


def _by_code(occupations: np.ndarray, order: int, passes: int) -> _ByCode:
    norb = occupations.shape[1]
    codes = np.random.default_rng(0).integers(np.full(norb, passes))
    of_strings = string_irreps(occupations, codes)
    strings = np.argsort(of_strings, kind="stable")
    ordered = occupations[strings]
    if order == 1:
        removals = np.arange(norb), np.arange(norb), codes
    else:
        q, p = np.tril_indices(norb, -1)
        removals = p, q, codes[p] ^ codes[q]
    return _ByCode(
        strings=strings,
        words=_packed(ordered, 2),
        starts=offsets(np.bincount(of_strings, minlength=passes)),
        holders=_packed(np.ascontiguousarray(ordered.T), -(-len(strings) // 64)).T.copy(),
        removals=np.stack(removals, axis=1)[np.argsort(removals[2], kind="stable")],
    )


def _packed(bits: np.ndarray, words: int) -> np.ndarray:
    """Each row of 0 and 1 as so many int64, lowest bit first."""
    packed = np.zeros((len(bits), 8 * words), np.uint8)
    packed[:, : -(-bits.shape[1] // 8)] = np.packbits(bits, axis=1, bitorder="little")
    return packed.view("<i8")


@leaf
def hashed(lo: int, hi: int) -> int:
    """Forty bits that depend on all of a string."""
    mixed = (lo ^ hi * 0x2545F4914F6CDD1D) * 0x5851F42D4C957F2D
    mixed = (mixed ^ (mixed >> 32 & 0xFFFFFFFF)) * 0x14057B7EF767814F
    return mixed >> 24 & 0xFFFFFFFFFF


@leaf
def _scan(by_code: _ByCode, code: int, found: np.ndarray) -> int:
    """Count the parents of this code, and write those that fit: low, high, place and removed."""
    _, words, starts, holders, removals = by_code
    count = 0
    for k in range(len(removals)):
        p, q, theirs = removals[k, 0], removals[k, 1], code ^ removals[k, 2]
        first, stop = starts[theirs], starts[theirs + 1]
        for word in range(first >> 6, (stop + 63) >> 6):
            holding = holders[word, p] & holders[word, q]
            if word == first >> 6:
                holding &= -1 << (first & 63)
            if word == stop >> 6:
                holding &= ~(-1 << (stop & 63))
            while holding and count < len(found):
                place = 64 * word + lowest(holding, int64(0))
                holding &= holding - 1
                lo, hi = flip(words[place, 0], words[place, 1], p)
                found[count, 0], found[count, 1] = flip(lo, hi, q) if p < q else (lo, hi)
                found[count, 2] = place << 14 | q << 7 | p
                count += 1
            count += popcount(holding)
    return count


@compiled
def _shared_parents(by_code: _ByCode, code: int, room: int) -> np.ndarray:
    """(family x strings + string) << 14 | removed, for the members of one pass's families.

    It is quicker if the pass has no more than `room` parents.
    """
    found = np.empty((room, 3), np.int64)
    count = _scan(by_code, code, found)
    if count > room:
        found = np.empty((count, 3), np.int64)
        _scan(by_code, code, found)
    slots = 2
    while slots < 6 * count:  # a collision costs a mispredicted branch
        slots *= 2
    # A family goes by its first entry. The table holds that plus 1, negated once it has a second.
    table, keys = np.zeros(slots, np.int32), np.empty(count, np.int64)
    step, kept = len(by_code.strings) << 14, 0
    for e in range(count):
        slot = hashed(found[e, 0], found[e, 1]) & (slots - 1)
        head = abs(table[slot]) - 1
        while head >= 0 and (found[head, 0] != found[e, 0] or found[head, 1] != found[e, 1]):
            slot = (slot + 1) & (slots - 1)
            head = abs(table[slot]) - 1
        if head < 0:
            table[slot] = e + 1
            continue
        if table[slot] > 0:
            table[slot] = -table[slot]
            keys[kept] = head * step + found[head, 2]
            kept += 1
        keys[kept] = head * step + found[e, 2]
        kept += 1
    for k in range(kept):
        place = keys[k] % step >> 14
        keys[k] += (by_code.strings[place] - place) << 14
    return keys[:kept]


@compiled
def _invert(starts: np.ndarray, members: np.ndarray, strings: int) -> tuple[np.ndarray, ...]:
    """The last three fields of `Families`."""
    place, relatives = np.zeros(strings + 2, np.int64), np.zeros(strings, np.int64)
    for string in members:
        place[string + 2] += 1
    for string in range(strings):
        place[string + 2] += place[string + 1]
    of_string = np.empty(len(members), np.int32)
    for family in range(len(starts) - 1):
        for member in range(starts[family], starts[family + 1]):
            string = members[member]
            of_string[place[string + 1]] = family
            place[string + 1] += 1
            relatives[string] += starts[family + 1] - starts[family] - 1
    return place[:-1], of_string, relatives
