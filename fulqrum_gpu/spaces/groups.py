"""Strings by irrep, and the blocks that two such lists form."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.parallel.distribution import Pattern, Sign


class Groups(NamedTuple):
    """Positions by irrep. A subspace's own irreps come first and in its order, empty or not."""

    irreps: tuple[int, ...]
    ranges: tuple[range, ...]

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
