"""Strings outside a subspace, numbered after its own so that one graph links the two."""

import numpy as np

from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.model.words import Words, sort_keys
from fulqrum_gpu.spaces.groups import Groups
from fulqrum_gpu.spaces.subspace import OrderedStrings
from fulqrum_gpu.tables.families import find_families
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.workers import Workers


def _joined(inside: OrderedStrings, outside: Words) -> tuple[StringSet, np.ndarray]:
    """All as one set, and there the index of each inside position and then each outside string."""
    words = np.concatenate([inside.strings.words[inside.order], outside])
    ascending = np.argsort(sort_keys(words, inside.strings.norb))
    return StringSet(words[ascending], inside.strings.norb, inside.strings.nelec), np.argsort(
        ascending
    )


def are_singles(inside: OrderedStrings, outside: Words, workers: Workers) -> np.ndarray:
    """Whether each outside string is one excitation from an inside one."""
    strings, index = _joined(inside, outside)
    return _are_singles(strings.occupations()[index], len(inside), workers)


def _are_singles(occupations: np.ndarray, inside: int, workers: Workers) -> np.ndarray:
    """The same from the occupations of so many inside strings, followed by the outside ones."""
    singles = find_families(occupations, 1, workers)
    has_inside = singles.members[singles.starts[:-1]] < inside  # members ascend
    near = np.zeros(len(occupations), bool)
    near[singles.members[np.repeat(has_inside, np.diff(singles.starts))]] = True
    return near[inside:]


class Border:
    """Some outside strings of one spin, by irrep, then the singles first, then ascending.

    Attributes:
        graph: of the inside strings, at their own positions, and these.
        groups: the positions of these.
        singles: those of the ones that are one excitation from an inside string. H reaches no
            other together with an outside string of the other spin.
    """

    def __init__(
        self, inside: OrderedStrings, outside: Words, orbsym: Labels, workers: Workers
    ) -> None:
        """`outside` ascends."""
        strings, index = _joined(inside, outside)
        first, occupations = len(inside), strings.occupations()[index]
        near = _are_singles(occupations, first, workers)
        of_strings = string_irreps(occupations[first:], orbsym)
        index[first:] = index[first:][np.lexsort((~near, of_strings))]
        self.graph = StringGraph(strings, index, workers)
        irreps = (*inside.irreps, *np.setdiff1d(of_strings, inside.irreps).tolist())
        starts = [first + int(np.count_nonzero(of_strings < irrep)) for irrep in irreps]

        def groups(chosen: np.ndarray) -> Groups:
            sizes = (int(np.count_nonzero(chosen == irrep)) for irrep in irreps)
            return Groups(
                irreps, tuple(range(a, a + n) for a, n in zip(starts, sizes, strict=True))
            )

        self.groups, self.singles = groups(of_strings), groups(of_strings[near])
