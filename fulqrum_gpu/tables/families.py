"""Strings grouped by common parent.

Two strings share a parent with one (two) electrons removed exactly when they are one (at most two)
excitations apart, so hashing the parents finds every link without comparing all pairs.
"""

import math
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled, flip, leaf, list_occupied
from fulqrum_gpu.tables.workers import Workers, offsets

_PASS_ENTRIES = 1 << 17  # parents hashed in one pass: small enough to stay in cache
_MOST_PASSES = 64  # each pass scans every parent


class Families(NamedTuple):
    """Families of two or more strings; members ascend within a family."""

    starts: np.ndarray  # family -> its first member
    members: np.ndarray  # member -> string
    removed: np.ndarray  # member -> the orbitals removed, p + 128 q with p < q, or p alone
    string_starts: np.ndarray  # string -> its first entry of `of_string`
    of_string: np.ndarray  # the families that each string belongs to


def find_families(words: np.ndarray, nelec: int, order: int, workers: Workers) -> Families:
    """Group the strings by their parents with `order` (1 or 2) electrons removed."""
    total = len(words) * math.comb(nelec, order)
    passes = min(_MOST_PASSES, 1 << (total // _PASS_ENTRIES).bit_length())
    parts = workers.map(lambda part: _one_pass(words, order, part, passes), range(passes))
    sizes, members, removed = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    starts = offsets(sizes)
    string_starts = offsets(np.bincount(members, minlength=len(words)))
    of_string = np.empty(len(members), np.int32)
    _invert(starts, members, string_starts.copy(), of_string)
    return Families(starts, members, removed, string_starts, of_string)


@leaf
def _hash(lo: int, hi: int) -> int:
    mixed = (lo ^ hi * 0x2545F4914F6CDD1D) * 0x5851F42D4C957F2D
    mixed = (mixed ^ (mixed >> 32 & 0xFFFFFFFF)) * 0x14057B7EF767814F
    return mixed >> 24 & 0xFFFFFFFFFF


@compiled
def _scan(words: np.ndarray, order: int, part: int, passes: int, found: np.ndarray) -> int:
    """Count this pass's (parent, string, removed) entries, and write those that fit."""
    orbitals, count = np.empty(128, np.int64), 0
    for i in range(len(words)):
        n = list_occupied(words[i, 0], words[i, 1], orbitals)
        for first in range(n):
            lo, hi = flip(words[i, 0], words[i, 1], orbitals[first])
            for second in range(first + order - 1, n if order == 2 else first + 1):
                q = orbitals[second] if order == 2 else 0
                parent = flip(lo, hi, q) if order == 2 else (lo, hi)
                if _hash(parent[0], parent[1]) >> 34 & (passes - 1) == part:
                    if count < len(found):
                        found[count, 0], found[count, 1] = parent
                        found[count, 2] = i << 14 | q << 7 | orbitals[first]
                    count += 1
    return count


@compiled
def _one_pass(words: np.ndarray, order: int, part: int, passes: int) -> tuple[np.ndarray, ...]:
    count = _scan(words, order, part, passes, np.empty((0, 3), np.int64))
    found = np.empty((count, 3), np.int64)
    _scan(words, order, part, passes, found)
    slots = 2
    while slots < 2 * count:
        slots *= 2
    # An entry's head is the first entry with the same parent.
    table, head = np.zeros(slots, np.int64), np.empty(count, np.int64)
    size = np.zeros(count, np.int64)
    for e in range(count):
        slot = _hash(found[e, 0], found[e, 1]) & (slots - 1)
        while table[slot] and (
            found[table[slot] - 1, 0] != found[e, 0] or found[table[slot] - 1, 1] != found[e, 1]
        ):
            slot = (slot + 1) & (slots - 1)
        if table[slot] == 0:
            table[slot] = e + 1
        head[e] = table[slot] - 1
        size[head[e]] += 1
    sizes, families, kept = np.empty(count, np.int32), 0, 0
    members, removed = np.empty(count, np.int32), np.empty(count, np.int32)
    for e in range(count):
        if size[head[e]] > 1:
            if head[e] == e:
                table[e], sizes[families] = kept, size[e]
                kept += size[e]
                families += 1
            place = table[head[e]]
            table[head[e]] += 1
            members[place], removed[place] = found[e, 2] >> 14, found[e, 2] & 0x3FFF
    return sizes[:families].copy(), members[:kept].copy(), removed[:kept].copy()


@compiled
def _invert(starts: np.ndarray, members: np.ndarray, place: np.ndarray, out: np.ndarray) -> None:
    for family in range(len(starts) - 1):
        for member in range(starts[family], starts[family + 1]):
            out[place[members[member]]] = family
            place[members[member]] += 1
