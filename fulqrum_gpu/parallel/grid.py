"""The division of the (beta, alpha) matrix among the ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fulqrum_gpu.parallel.stripe import Stripe

_UNEVENNESS = 0.08  # by which dealing in runs may leave a rank's share above the mean


@dataclass(frozen=True, eq=False)
class Cuts:
    """An axis in consecutive ranges, so that a rank's part is a plain block of the matrix."""

    cuts: np.ndarray

    @property
    def parts(self) -> int:
        """How many ranks lie along the axis."""
        return len(self.cuts) - 1

    def stripe(self, part: int, group: range) -> Stripe:
        """The strings of `group` that this part has."""
        return Stripe.of(group).within(*self.cuts[part : part + 2].tolist())

    def owners(self, group: range) -> np.ndarray:
        """The part that has each string of `group`."""
        return np.searchsorted(self.cuts, np.arange(group.start, group.stop), side="right") - 1


@dataclass(frozen=True)
class Deal:
    """An axis dealt to its parts in turn, in short runs, afresh for each group of strings.

    Every rank then has a like share of each symmetry block, and a near-triangle of each triangle.
    """

    parts: int
    run: int

    def stripe(self, part: int, group: range) -> Stripe:
        """The strings of `group` that this part has."""
        if self.parts == 1:
            return Stripe.of(group)
        return Stripe(group.start, group.stop, group.start, self.run, self.parts, part)

    def owners(self, group: range) -> np.ndarray:
        """The part that has each string of `group`."""
        return np.arange(len(group)) // self.run % self.parts


Axis = Cuts | Deal


@dataclass(frozen=True, eq=False)
class Grid:
    """Cell i * p_beta + j has part i of the columns (alpha) and part j of the rows (beta).

    `seating` gives the rank in each cell; without it, that is the cell's own number.
    """

    alpha: Axis
    beta: Axis
    seating: tuple[int, ...] | None = None

    @classmethod
    def dealt(cls, shape: tuple[int, int], strings: float, longest_run: int) -> "Grid":
        """Dealt in the longest runs that keep the shares of groups of `strings` strings even."""
        run = longest_run
        while run > 1 and run * (sum(shape) - 2) > _UNEVENNESS * strings:
            run //= 2
        return cls(Deal(shape[0], run), Deal(shape[1], run))

    @property
    def shape(self) -> tuple[int, int]:
        """(p_alpha, p_beta)."""
        return self.alpha.parts, self.beta.parts

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.alpha.parts * self.beta.parts

    @cached_property
    def _ranks(self) -> list[int]:
        return list(self.seating or range(self.size))

    @cached_property
    def _cells(self) -> list[int]:
        return np.argsort(self._ranks).tolist()

    def coords(self, rank: int) -> tuple[int, int]:
        """(i, j) of a rank."""
        return divmod(self._cells[rank], self.beta.parts)

    def rank(self, i: int, j: int) -> int:
        """The rank at these coordinates, which wrap around."""
        return self._ranks[i % self.alpha.parts * self.beta.parts + j % self.beta.parts]

    def by_rank(self, values: np.ndarray) -> np.ndarray:
        """Values by [i, j] in the order of the ranks."""
        return np.broadcast_to(values, self.shape).ravel()[self._cells]

    def with_rows_of(self, rank: int) -> list[int]:
        """The ranks that have the same beta strings, itself included."""
        return self._ranks[self.coords(rank)[1] :: self.beta.parts]

    def with_columns_of(self, rank: int) -> list[int]:
        """The ranks that have the same alpha strings, itself included."""
        first = self.coords(rank)[0] * self.beta.parts
        return self._ranks[first : first + self.beta.parts]

    def rows(self, rank: int, group: range) -> Stripe:
        """A rank's beta strings in a group."""
        return self.beta.stripe(self.coords(rank)[1], group)

    def columns(self, rank: int, group: range) -> Stripe:
        """A rank's alpha strings in a group."""
        return self.alpha.stripe(self.coords(rank)[0], group)


def seatings(shape: tuple[int, int], nodes: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
    """The ways to give each node whole rectangles of cells, one for each shape of rectangle."""
    ranks = np.concatenate(nodes)
    cells = math.gcd(*map(len, nodes))
    tiles = [(a, b) for a, b in grid_shapes(cells) if shape[0] % a == shape[1] % b == 0]
    for a, b in tiles if cells > 1 else [(1, shape[1]), (shape[0], 1)]:
        tiled = ranks.reshape(shape[0] // a, shape[1] // b, a, b)
        yield tuple(tiled.transpose(0, 2, 1, 3).ravel().tolist())


def cut_by_work(weights: np.ndarray, parts: int, unit: int = 1) -> Cuts:
    """`parts` ranges of about equal weight, cut on multiples of `unit` if that is fine enough."""
    n = len(weights)
    unit = unit if n >= 16 * unit * parts else 1
    places = np.append(np.arange(0, n, unit), n)
    total = np.concatenate([[0.0], np.cumsum(weights, dtype=np.float64)])[places]
    wanted = total[-1] * np.arange(parts + 1) / parts
    nearest = np.searchsorted((total[1:] + total[:-1]) / 2, wanted, side="right")
    return Cuts(places[nearest])


def grid_shapes(ranks: int) -> list[tuple[int, int]]:
    """Every (p_alpha, p_beta) with this product."""
    return [(p, ranks // p) for p in range(1, ranks + 1) if ranks % p == 0]
