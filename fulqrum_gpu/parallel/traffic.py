"""The elements that each rank receives in a product, from its own node and from others."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.parallel.layout import Layout
from fulqrum_gpu.parallel.messages import Nodes, node_numbers
from fulqrum_gpu.parallel.schedule import Schedule, Swap, steps_of


class Traffic(NamedTuple):
    """Arrays have an entry for each rank."""

    inside: np.ndarray
    between: np.ndarray

    @classmethod
    def counted(cls, schedules: Sequence[Schedule], nodes: Nodes) -> "Traffic":
        """From the schedules of all ranks."""
        node_of, counts = node_numbers(nodes), np.zeros((2, len(schedules)), np.int64)
        for rank, schedule in enumerate(schedules):
            for step in steps_of(schedule):
                if isinstance(step, Swap):
                    counts[int(node_of[step.origin] != node_of[rank]), rank] += step.target.size
        return cls(*counts)

    @property
    def total(self) -> np.ndarray:
        """From anywhere."""
        return self.inside + self.between

    def plus(self, other: "Traffic") -> "Traffic":
        """Both together."""
        return Traffic(self.inside + other.inside, self.between + other.between)


class Estimate:
    """Traffic from the sizes of the shares alone, which is quick for any number of ranks.

    It takes all shares to be linked, and a packed matrix to be dealt in short runs.
    """

    def __init__(self, layout: Layout, shares: np.ndarray, *, packed: bool) -> None:
        self._layout = layout
        self._shares = shares
        self._packed = packed
        self._node = np.array(node_numbers(layout.nodes))
        self._ones = np.ones(len(shares))
        p_alpha, p_beta = layout.grid.shape
        self._i = layout.grid.by_rank(np.arange(p_alpha)[:, None])
        self._j = layout.grid.by_rank(np.arange(p_beta))

    def _sums(self, values: np.ndarray, theirs: np.ndarray, own: np.ndarray) -> np.ndarray:
        """For each rank, sums over the ranks whose key `theirs` is its key `own`.

        The rows are over all of them, over those of its node, and over itself.
        """
        ranks, rows = len(values), []
        for keys in (
            np.append(theirs, own),
            np.append(theirs, own) + ranks * np.tile(self._node, 2),
        ):
            numbers = np.unique(keys, return_inverse=True)[1]
            rows.append(np.bincount(numbers[:ranks], values, 2 * ranks)[numbers[ranks:]])
        return np.array([*rows, values * (theirs == own)])

    def inputs(self, overhangs: tuple[float, float] = (0.0, 0.0)) -> Traffic:
        """All that can travel while kernels run: the input, and the same-spin terms' results.

        The messages of the mixed and of the same-spin terms are larger by these shares.
        """
        shares, i, j, layout = self._shares, self._i, self._j, self._layout
        if layout.exchange != "panel":
            relays = self._sums(self._ones, 0 * i, 0 * i)[1] if layout.exchange != "ring" else 1
            return _split(self._sums(shares, 0 * i, 0 * i), relays)
        p_alpha, p_beta = layout.grid.shape
        rows, beta = self._sums(shares, j, j), self._sums(shares, i, i) / p_beta
        if self._packed:
            common = math.gcd(p_alpha, p_beta)
            rows += self._sums(shares, i % common, j % common) * common / p_beta
            same_spin = beta + self._sums(shares, j % common, i % common) * common / len(shares)
        else:
            same_spin = beta + rows / p_alpha
        mixed = _split((1 + overhangs[0]) * rows, self._sums(self._ones, j, j)[1])
        return mixed.plus(_split(2 * (1 + overhangs[1]) * same_spin, 1))

    def sums(self) -> Traffic:
        """The partial sums of the mixed term, which travel only once it is complete."""
        shares, i = self._shares, self._i
        if self._layout.exchange != "panel":
            return Traffic(0 * shares, 0 * shares)
        near = self._sums(self._ones, i, i)[1]
        of_line, of_node, _ = self._sums(shares, i, i)
        nodes = self._sums(1 / near, i, i)[0].round()
        return Traffic((near - 1) * (shares + (of_line - of_node) / near), (nodes - 1) * shares)


def _split(sums: np.ndarray, relays: np.ndarray | int) -> Traffic:
    """Where so many ranks of a node share out the receiving of what comes from other nodes."""
    everywhere, in_node, own = sums
    between = (everywhere - in_node) / relays
    return Traffic(everywhere - own - between, between)


def of_visits(shares: np.ndarray, nodes: Nodes) -> Traffic:
    """Of a list: each rank that holds any of it sends its share to the others, and their sums."""
    node, holds = np.array(node_numbers(nodes)), shares > 0
    inside = np.bincount(node, shares)[node] + (np.bincount(node, holds)[node] - 2) * shares
    total = shares.sum() + (holds.sum() - 2) * shares
    return Traffic(inside * holds, (total - inside) * holds)
