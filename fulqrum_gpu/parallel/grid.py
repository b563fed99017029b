"""The division of the (n_beta, n_alpha) matrix among the ranks."""

from dataclasses import dataclass

import numpy as np

Block = tuple[range, range]  # rows (beta strings), columns (alpha strings)


@dataclass(frozen=True, eq=False)
class Grid:
    """Rank i * p_beta + j holds the i-th range of columns and the j-th range of rows."""

    alpha_cuts: np.ndarray
    beta_cuts: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.alpha_cuts) - 1, len(self.beta_cuts) - 1

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def whole(self) -> Block:
        return range(self.beta_cuts[-1]), range(self.alpha_cuts[-1])

    def coords(self, rank: int) -> tuple[int, int]:
        return divmod(rank, self.shape[1])

    def rank(self, i: int, j: int) -> int:
        """The rank at these coordinates, which wrap around."""
        return i % self.shape[0] * self.shape[1] + j % self.shape[1]

    def block(self, rank: int) -> Block:
        i, j = self.coords(rank)
        return range(*self.beta_cuts[j : j + 2]), range(*self.alpha_cuts[i : i + 2])

    def block_sizes(self) -> np.ndarray:
        """The elements of each rank's block."""
        return np.outer(np.diff(self.alpha_cuts), np.diff(self.beta_cuts)).ravel()


def cut_by_work(weights: np.ndarray, parts: int, unit: int = 1) -> np.ndarray:
    """Cuts that give `parts` ranges about equal weight, on multiples of `unit` if that is fine."""
    n = len(weights)
    unit = unit if n >= 16 * unit * parts else 1
    places = np.append(np.arange(0, n, unit), n)
    total = np.concatenate([[0.0], np.cumsum(weights, dtype=np.float64)])[places]
    wanted = total[-1] * np.arange(parts + 1) / parts
    nearest = np.searchsorted((total[1:] + total[:-1]) / 2, wanted, side="right")
    return places[nearest]


def share(span: range, part: int, parts: int) -> range:
    """One of `parts` even pieces of a range."""
    return span[part * len(span) // parts : (part + 1) * len(span) // parts]


def grid_shapes(ranks: int) -> list[tuple[int, int]]:
    return [(p, ranks // p) for p in range(1, ranks + 1) if ranks % p == 0]
