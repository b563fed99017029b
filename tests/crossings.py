"""Problems whose lowest states in two irreps are tuned to nearly cross."""

import functools
from dataclasses import replace

import numpy as np
from reference import determinant_irreps, symmetric
from scipy.optimize import brentq


@functools.cache
def near_crossing(gap):
    """The problem, and its lowest energy. The sign of `gap` says which irrep has that."""
    problem, orbsym = symmetric(1, 7, (3, 2), irreps=2)
    irreps, dense = determinant_irreps(problem, orbsym), problem.dense()

    def in_field(strength):
        return replace(problem, h1=tuple(h + strength * np.diag(orbsym) for h in problem.h1))

    slope = in_field(1.0).dense() - dense

    def lowest(strength):
        blocks = ((dense + strength * slope)[np.ix_(irreps == i, irreps == i)] for i in (0, 1))
        return np.array([np.linalg.eigvalsh(block)[0] for block in blocks])

    grid = np.linspace(-1, 1, 9)
    left = np.flatnonzero(np.diff(np.sign([np.diff(lowest(x))[0] for x in grid])))[0]
    strength = brentq(lambda x: np.diff(lowest(x))[0] - gap, *grid[left : left + 2])
    return in_field(strength), lowest(strength).min()
