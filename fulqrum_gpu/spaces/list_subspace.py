"""A list of determinants, within the product of its strings."""

from functools import cached_property

import numpy as np

from fulqrum_gpu.model.determinants import DeterminantList, Space
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.parallel.distribution import Sign
from fulqrum_gpu.spaces.subspace import OrderedStrings, Subspace
from fulqrum_gpu.tables.bits import compiled, leaf
from fulqrum_gpu.tables.list_items import ListRows
from fulqrum_gpu.tables.workers import Workers, offsets


class ListSubspace(Subspace):
    """Its strings, graphs and patterns are those of the product; its counts are the list's."""

    def __init__(self, listed: DeterminantList, orbsym: Labels | None, workers: Workers) -> None:
        super().__init__(listed.strings, orbsym, workers)
        self.listed = listed
        self.dimension = len(listed)
        self._alpha_groups = _group_numbers(self.alpha)[self.alpha.positions]
        shape = len(self.beta), len(self.alpha.groups)
        counts, self._alpha_weights = _tally(
            listed.starts, listed.columns, self._alpha_groups, shape
        )
        self._counts = counts[self.beta.order]  # [beta position, alpha group]
        self._beta_irreps = np.array(self.beta.irreps)[_group_numbers(self.beta)]

    @property
    def space(self) -> Space:
        return self.listed

    @property
    def packable(self) -> bool:
        return False

    @property
    def irreps(self) -> list[int]:
        return [irrep for irrep in super().irreps if self.count(irrep)]

    def count(self, irrep: int | None, sign: Sign | None = None) -> int:
        return int(self.lengths(irrep).sum())

    def _group_of_rows(self, irrep: int | None) -> np.ndarray:
        """The group of alpha strings that gives each row this irrep; -1 for all, -2 for none."""
        groups = np.full(len(self.beta), -1 if irrep is None else -2, np.int32)
        for group, of_alpha in enumerate(self.alpha.irreps):
            groups[self._beta_irreps ^ of_alpha == irrep] = group
        return groups

    def lengths(self, irrep: int | None) -> np.ndarray:
        """The determinants of this irrep in each row, by position."""
        if irrep is None:
            return self._counts.sum(axis=1, dtype=np.int32)
        groups = self._group_of_rows(irrep)
        return np.where(groups >= 0, self._counts[np.arange(len(groups)), groups.clip(0)], 0)

    @property
    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """In how many determinants each alpha and each beta string is, by position."""
        return self._alpha_weights[self.alpha.order], self.lengths(None)

    @cached_property
    def rankings(self) -> tuple[np.ndarray, np.ndarray]:
        """Each string's number, by position, when those of a spin are sorted heaviest first."""
        alpha, beta = (np.argsort(np.argsort(-w, kind="stable")) for w in self.weights)
        return alpha, beta

    def rows(self, irrep: int | None, order: np.ndarray) -> ListRows:
        """The determinants of an irrep by position, with the rows laid out in this order."""
        lengths, starts = self.lengths(irrep), np.empty(len(order), np.int64)
        starts[order] = offsets(lengths[order])[:-1]
        rows = ListRows(starts, lengths, np.empty(lengths.sum(), np.int32), len(self.alpha))
        maps = self.beta.order, self.alpha.positions, self._alpha_groups, self._group_of_rows(irrep)
        _copy_rows(self.listed.starts, self.listed.columns, *maps, len(self.alpha.groups), rows)
        return rows


def subspace_of(space: Space, orbsym: Labels | None, workers: Workers) -> Subspace:
    """Of either kind."""
    if isinstance(space, DeterminantList):
        return ListSubspace(space, orbsym, workers)
    return Subspace(space, orbsym, workers)


def _group_numbers(strings: OrderedStrings) -> np.ndarray:
    sizes = [len(group) for group in strings.groups]
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


@compiled
def _tally(
    starts: np.ndarray, columns: np.ndarray, groups: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The determinants of each row in each group of alpha strings, and of each alpha string."""
    counts, weights = np.zeros(shape, np.int32), np.zeros(len(groups), np.int32)
    for row in range(shape[0]):
        for place in range(starts[row], starts[row + 1]):
            counts[row, groups[columns[place]]] += 1
            weights[columns[place]] += 1
    return counts, weights


@leaf
def _copy_rows(
    starts: np.ndarray,
    columns: np.ndarray,
    indices: np.ndarray,
    positions: np.ndarray,
    groups: np.ndarray,
    wanted: np.ndarray,
    n_groups: int,
    rows: ListRows,
) -> None:
    """Group after group, so that the positions ascend."""
    for row in range(len(indices)):
        at, index = rows.starts[row], indices[row]
        for group in range(n_groups if rows.lengths[row] else 0):
            if wanted[row] == -1 or wanted[row] == group:
                for place in range(starts[index], starts[index + 1]):
                    if groups[columns[place]] == group:
                        rows.columns[at] = positions[columns[place]]
                        at += 1
