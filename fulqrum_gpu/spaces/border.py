"""Strings outside a subspace, numbered after its own so that one graph links the two."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.model.words import Words, sort_keys
from fulqrum_gpu.parallel.distribution import Pattern, Sign
from fulqrum_gpu.spaces.subspace import OrderedStrings
from fulqrum_gpu.tables.families import find_families
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.workers import Workers


class Groups(NamedTuple):
    """Positions by irrep. The subspace's irreps come first and in its order, empty or not."""

    irreps: tuple[int, ...]
    ranges: tuple[range, ...]

    @classmethod
    def of(cls, inside: OrderedStrings) -> "Groups":
        """The subspace's own."""
        return cls(tuple(inside.irreps), inside.groups)

    @property
    def size(self) -> int:
        """How many strings there are."""
        return sum(map(len, self.ranges))

    def members(self) -> np.ndarray:
        """Their positions."""
        return np.concatenate([np.arange(group.start, group.stop) for group in self.ranges])

    def halves(self) -> tuple["Groups", "Groups"]:
        """Each group cut in two; neither half is empty if there are two strings."""
        passed = np.cumsum([0, *map(len, self.ranges)]) // 2
        cuts = list(zip(self.ranges, np.diff(passed).tolist(), strict=True))
        first, second = (tuple(g[:n] for g, n in cuts), tuple(g[n:] for g, n in cuts))
        return Groups(self.irreps, first), Groups(self.irreps, second)


def pattern_of(rows: Groups, columns: Groups, irrep: int, sign: Sign | None) -> Pattern:
    """The blocks of one irrep on these beta and alpha strings."""
    pairs = tuple(
        (i, j)
        for i, of_beta in enumerate(rows.irreps)
        for j, of_alpha in enumerate(columns.irreps)
        if of_alpha ^ of_beta == irrep and rows.ranges[i] and columns.ranges[j]
    )
    return Pattern(rows.ranges, columns.ranges, pairs, sign)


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
    singles = find_families(strings.occupations()[index], 1, workers)
    has_inside = singles.members[singles.starts[:-1]] < len(inside)  # members ascend
    near = np.zeros(len(strings), bool)
    near[singles.members[np.repeat(has_inside, np.diff(singles.starts))]] = True
    return near[len(inside) :]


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
        first, near = len(inside), are_singles(inside, outside, workers)
        strings, index = _joined(inside, outside)
        of_strings = string_irreps(strings.occupations()[index[first:]], orbsym)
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
