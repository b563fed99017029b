"""Drawing the strings outside a list, each with a known probability, without listing them all.

Every link from an inside string j is taken with the probability min(1, rate_j strength), and an
outside string is drawn if any link to it is. So it has the probability 1 - prod (1 - those), and
strings are drawn independently. The links of one choice of electrons are visited strongest first,
with geometric skips, so a draw costs about as much as the links that it takes.
"""

import math

import numpy as np

from fulqrum_gpu.model.words import Words, distinct_words
from fulqrum_gpu.tables.bits import (
    compiled,
    distance,
    flip,
    int64,
    leaf,
    list_occupied,
    lowest,
    lowest_two,
)
from fulqrum_gpu.tables.families import Families, hashed
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.importance import Strengths
from fulqrum_gpu.tables.workers import Workers

_FIRST_ROOM = 1 << 16  # for one thread's strings; it grows if they overflow it
_LEAST_PARENTS = 256  # of one thread


def drawn_strings(
    words: np.ndarray,
    rates: np.ndarray,
    strengths: Strengths,
    key: int,
    most: int,
    workers: Workers,
) -> Words | None:
    """The outside strings of one draw, ascending; None if there are more than `most`.

    `words` are the inside strings, and `rates` may be infinite. The draw depends on `key`, and not
    on the threads.
    """
    parts = max(1, min(workers.count, len(words) // _LEAST_PARENTS))

    def draw(part: int) -> np.ndarray | None:
        room = min(most, _FIRST_ROOM)
        while True:
            found = np.empty((room, 2), np.int64)
            table = np.zeros((2 << (len(words) + room).bit_length(), 2), np.int64)
            count = _draw(words, rates, strengths, key, part, parts, table, found)
            if count <= room:
                return found[:count]
            if room == most:
                return None
            room = min(most, 6 * room)

    drawn = [found for found in workers.map(draw, range(parts)) if found is not None]
    if len(drawn) < parts:
        return None
    distinct = distinct_words(np.concatenate(drawn).view(np.uint64), len(strengths.rows))
    return distinct if len(distinct) <= most else None


@leaf
def is_new(table: np.ndarray, lo: int, hi: int) -> bool:
    """Put a string that is not empty in a hash table of 2^k rows; say whether it was absent."""
    slot = hashed(lo, hi) & (len(table) - 1)
    while table[slot, 0] or table[slot, 1]:
        if table[slot, 0] == lo and table[slot, 1] == hi:
            return False
        slot = (slot + 1) & (len(table) - 1)
    table[slot, 0], table[slot, 1] = lo, hi
    return True


@leaf
def _uniform(counter: int) -> float:
    """A number in [0, 1), by SplitMix64."""
    bits = np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ bits >> np.uint64(31)) >> np.uint64(11)) / 2.0**53


@compiled
def _draw(
    words: np.ndarray,
    rates: np.ndarray,
    strengths: Strengths,
    key: int,
    part: int,
    parts: int,
    table: np.ndarray,
    found: np.ndarray,
) -> int:
    """Draw from every `parts`-th string into `found`, and count; stop once it overflows."""
    rows, filled, values, order, lengths, _ = strengths
    for j in range(len(words)):
        is_new(table, words[j, 0], words[j, 1])
    orbitals, count = np.empty(len(rows), np.int64), 0
    for j in range(part, len(words), parts):
        electrons = list_occupied(words[j, 0], words[j, 1], orbitals) if rates[j] > 0 else 0
        for second in range(electrons):
            for first in range(second + 1):
                q, s = orbitals[first], orbitals[second]
                row, counter = rows[q, s], key + (j << 32 | s << 23 | q << 16)
                k, chance = 0, 1.0
                while k < lengths[row]:
                    bound = min(1.0, rates[j] * values[row, order[row, k]])
                    if bound < 1.0:  # skip to the next link that would be taken at this rate
                        counter += 2
                        luck, left = _uniform(counter), lengths[row] - k
                        if luck >= bound * left:
                            break
                        skipped = math.log1p(-luck) / math.log1p(-bound)
                        if skipped >= left:
                            break
                        k += int(skipped)
                        chance = rates[j] * values[row, order[row, k]] / bound
                    p, r = filled[order[row, k], 0], filled[order[row, k], 1]
                    k += 1
                    if (words[j, p >> 6] >> (p & 63) | words[j, r >> 6] >> (r & 63)) & 1:
                        continue
                    if chance < 1.0 and _uniform(counter + 1) >= chance:
                        continue
                    lo, hi = flip(words[j, 0], words[j, 1], q)
                    lo, hi = flip(lo, hi, p)
                    if q < s:
                        lo, hi = flip(lo, hi, s)
                        lo, hi = flip(lo, hi, r)
                    if is_new(table, lo, hi):
                        if count == len(found):
                            return count + 1
                        found[count, 0], found[count, 1] = lo, hi
                        count += 1
    return count


def draw_probabilities(
    graph: StringGraph, rates: np.ndarray, strengths: Strengths, workers: Workers
) -> tuple[np.ndarray, np.ndarray]:
    """For a graph of the inside strings followed by drawn ones, the probability of each.

    Also gives how many inside strings are one, and two, excitations from each drawn one: (2, n).
    """
    misses, parents = np.zeros(len(graph)), np.zeros((2, len(graph)), np.int64)

    def add(part: range) -> None:
        for rank, families in enumerate((graph.singles, graph.doubles), 1):
            given = graph.words, families, rank, rates, strengths
            _add_parents(*given, part.start, part.stop, misses, parents[rank - 1])

    workers.map(add, workers.split(range(len(rates), len(graph)), _LEAST_PARENTS))
    misses[: len(rates)] = -np.inf
    return -np.expm1(misses), parents


@leaf
def _add_parents(
    words: np.ndarray,
    families: Families,
    rank: int,
    rates: np.ndarray,
    strengths: Strengths,
    start: int,
    stop: int,
    misses: np.ndarray,
    parents: np.ndarray,
) -> None:
    """Add log(1 - probability) of the links of this rank that end in the strings [start, stop)."""
    for i in range(start, stop):
        for entry in range(families.string_starts[i], families.string_starts[i + 1]):
            family = families.of_string[entry]
            for member in range(families.starts[family], families.starts[family + 1]):
                j = int64(families.members[member])
                if j >= len(rates) or distance(words, i, j) != rank:
                    continue
                parents[i] += 1
                lost = words[j, 0] & ~words[i, 0], words[j, 1] & ~words[i, 1]
                gained = words[i, 0] & ~words[j, 0], words[i, 1] & ~words[j, 1]
                if rank == 2:
                    (q, s), (p, r) = lowest_two(*lost), lowest_two(*gained)
                else:
                    q = s = lowest(*lost)
                    p = r = lowest(*gained)
                strength = strengths.values[strengths.rows[q, s], r * (r + 1) // 2 + p]
                if strength > 0 and misses[i] > -np.inf:
                    misses[i] += math.log1p(-min(1.0, rates[j] * strength))
