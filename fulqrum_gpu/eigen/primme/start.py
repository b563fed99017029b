"""Starting vectors that depend on an element's place in the whole vector, not on its rank."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fulqrum_gpu.parallel.algebra import plain_norm
from fulqrum_gpu.parallel.team import Team

Places = Callable[[np.ndarray], np.ndarray]  # local positions to increasing global ones

_CHUNK = 1 << 20
_NEIGHBOURS = 64  # the next best diagonal elements, where states of other symmetries have weight
_NEIGHBOUR_NORM = 0.2
_BACKGROUND_NORM = 0.01
_PREFERENCE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "SA": lambda d: d,
    "LA": lambda d: -d,
    "SM": np.abs,
    "LM": lambda d: -np.abs(d),
}


def _noise(places: np.ndarray, row: int) -> np.ndarray:
    """Numbers of mean 0 and variance 1 from a hash (the SplitMix64 finaliser) of place and row."""
    x = (places.astype(np.uint64) + np.uint64(1 + (row << 44))) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return ((x >> np.uint64(11)) * 2.0**-53 - 0.5) * np.sqrt(12.0)


def _best(diagonal: np.ndarray, which: str, count: int) -> np.ndarray:
    """The positions of the `count` preferred elements; of equal ones, the first."""
    best = np.empty(0, dtype=np.int64)
    for first in range(0, diagonal.size, _CHUNK):
        keys = _PREFERENCE[which](diagonal[first : first + _CHUNK])
        last = min(count, keys.size) - 1
        near = first + np.flatnonzero(keys <= np.partition(keys, last)[last])
        pool = np.concatenate([best, near])
        best = pool[np.argsort(_PREFERENCE[which](diagonal[pool]), kind="stable")[:count]]
    return best


def fill_start(
    team: Team,
    start: np.ndarray,
    given: int,
    *,
    n: int,
    places: Places,
    diagonal: np.ndarray | None,
    which: str,
) -> None:
    """Write the rows of `start` after the first `given`. Collective.

    Without a diagonal they are noise. With one, row j is the unit vector of the j-th best element,
    plus some noise on the next best and a little everywhere, so that it has no symmetry.
    """
    rows, n_local = start.shape
    scale = (1.0 if diagonal is None else _BACKGROUND_NORM) / np.sqrt(n)
    for first in range(0, n_local, _CHUNK):
        where = places(np.arange(first, min(first + _CHUNK, n_local)))
        for row in range(given, rows):
            start[row, first : first + _CHUNK] = scale * _noise(where, row)
    if diagonal is None or given >= rows:
        return
    count = rows + _NEIGHBOURS
    local = _best(diagonal, which, count)
    keys = _PREFERENCE[which](diagonal[local])
    offers = zip(keys.tolist(), places(local).tolist(), local.tolist(), strict=True)
    everyone = team.gather([(key, place, team.rank, at) for key, place, at in offers])
    chosen = sorted(offer for part in everyone for offer in part)[:count]
    mine = [(order, at) for order, (_, _, rank, at) in enumerate(chosen) if rank == team.rank]
    order, at = np.array(mine, dtype=np.int64).reshape(-1, 2).T
    weights = 1 / np.sqrt(1.0 + np.arange(len(chosen)))
    weights *= _NEIGHBOUR_NORM / plain_norm(weights)
    for row in range(given, rows):
        start[row, at] += weights[order] * _noise(places(at), rows + row) + (order == row)
