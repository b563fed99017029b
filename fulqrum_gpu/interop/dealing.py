"""Which subspaces of a batch single ranks take, and which all ranks solve together.

A solve is taken to last as long as its determinants, plus a fixed number of them for the host's
work, which more ranks do not shorten.
"""

from collections.abc import Sequence

_FIXED_ON_GPU = 3e7
_FIXED_FOR_A_THREAD = 1e5
_EFFICIENCY = 0.8  # of ranks that solve together


def fixed_cost(device: str, threads: int) -> float:
    """The determinants whose products take as long as the rest of a solve."""
    return _FIXED_ON_GPU if device == "gpu" else _FIXED_FOR_A_THREAD * threads


def deal(sizes: Sequence[int], ranks: int, fixed: float) -> list[int | None]:
    """Each subspace's rank, or None for all ranks: as many of the largest as ends soonest."""
    descending = sorted(range(len(sizes)), key=lambda number: -sizes[number])

    def plan(shared: int) -> tuple[float, list[int | None]]:
        owners: list[int | None] = [None] * len(sizes)
        loads = [0.0] * ranks
        for number in descending[shared:]:
            owners[number] = rank = loads.index(min(loads))
            loads[rank] += fixed + sizes[number]
        together = sum(fixed + sizes[n] / (_EFFICIENCY * ranks) for n in descending[:shared])
        return together + max(loads), owners

    return min(map(plan, range(len(sizes), -1, -1)), key=lambda planned: planned[0])[1]
