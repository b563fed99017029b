"""The off-diagonal elements of a same-spin term, as the kernels of a list read them."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import distance, int64, leaf
from fulqrum_gpu.tables.elements import SpinIntegrals, double_element, single_element
from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.list_links import Pairing, over_rows
from fulqrum_gpu.tables.workers import Workers

_NO_INTEGRALS = SpinIntegrals(np.empty((0, 0)), np.empty((0, 0)), np.empty((0, 0), np.int32), 0.0)
for _array in _NO_INTEGRALS[1:3]:  # as real ones are, so that one compilation serves both
    np.asarray(_array).flags.writeable = False


class Elements(NamedTuple):
    """By the rows of a pairing."""

    starts: np.ndarray  # int64
    others: np.ndarray  # int32
    values: np.ndarray


class Source(NamedTuple):
    """What they are formed from: those of equal `irreps`, up to `order` excitations apart."""

    words: np.ndarray
    irreps: np.ndarray
    singles: Families
    doubles: Families
    order: int
    spin: SpinIntegrals  # if its arrays are empty, the values are zeros

    @classmethod
    def of(
        cls, graph: StringGraph, irreps: np.ndarray, spin: SpinIntegrals | None, order: int = 2
    ) -> "Source":
        """On the host."""
        return cls(graph.words, irreps, graph.singles, graph.doubles, order, spin or _NO_INTEGRALS)


def count_elements(source: Source, pairing: Pairing, workers: Workers) -> np.ndarray:
    """How many each row has."""
    counts = np.zeros(len(pairing.rows), np.int64)
    no_room = Elements(counts, np.empty(0, np.int32), np.empty(0))
    over_rows(_elements, len(counts), workers, source, pairing, no_room)
    return counts


def write_elements(source: Source, pairing: Pairing, table: Elements, workers: Workers) -> None:
    """Fill the rows for which `table.starts` leaves room."""
    if len(table.others):
        over_rows(_elements, len(pairing.rows), workers, source, pairing, table)


@leaf
def _elements(source: Source, pairing: Pairing, table: Elements, start: int, stop: int) -> None:
    """With no room at all, `table.starts` gets the counts.

    Two strings that are `apart` excitations apart share exactly one parent with so many less.
    """
    words, irreps, spin, keys = source.words, source.irreps, source.spin, pairing.keys
    starts, others, values = table
    counting = len(others) == 0
    for row in range(start, stop):
        if not counting and starts[row] == starts[row + 1]:
            continue
        i, bound, place = int64(pairing.rows[row]), pairing.bounds[row], starts[row]
        for apart in range(1, source.order + 1):
            families = source.singles if apart == 1 else source.doubles
            for entry in range(families.string_starts[i], families.string_starts[i + 1]):
                family = families.of_string[entry]
                for member in range(families.starts[family], families.starts[family + 1]):
                    j = int64(np.uint32(families.members[np.uint64(member)]))
                    wanted = (keys[j] <= bound) & (irreps[j] == irreps[i])
                    if not wanted or distance(words, i, j) != apart:
                        continue
                    if not counting:
                        others[place], values[place] = j, 0.0
                        if len(spin.h1) and apart == 1:
                            values[place] = single_element(spin, words, i, j)
                        elif len(spin.h1):
                            values[place] = double_element(spin, words, i, j)
                    place += 1
        if counting:
            starts[row] = place
