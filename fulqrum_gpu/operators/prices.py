"""How long a product takes in a layout, in units of counted work."""

import math
from typing import NamedTuple

from fulqrum_gpu.operators.cost import Cost
from fulqrum_gpu.parallel.panel import slabs


class _Prices(NamedTuple):
    """Of one element, in units of counted work, of which an H200 does 5e13 a second."""

    moved: float  # within the device
    inside: float  # received from the same node
    between: float


_PRICES = {
    "nccl": _Prices(270, 2e3, 8e3),  # 200 and 50 GB/s
    "cuda_mpi": _Prices(270, 3e3, 8e3),
    "inproc": _Prices(270, 3e3, 8e3),
    "host_mpi": _Prices(270, 4e4, 8e4),
    "cpu": _Prices(30, 1e2, 8e2),
}
_LAUNCH_WORK = 5e9  # the host's calls for one block in one round, which a cheap product waits for
_RING_PADDING = 0.18  # tables cut by source share pad this much more for each doubling of ranks


def expected_time(cost: Cost, link: str) -> float:
    """The slowest rank's work, and the traffic that it cannot hide, over a `Machine.link`."""
    layout, (moved, inside, between) = cost.layout, _PRICES[link]
    work = float((cost.work() + moved * cost.moved()).max())
    inputs, sums = cost.traffic
    # A buffer of inputs takes no more until it has been unpacked.
    early = float((inside * inputs.inside + between * inputs.between + moved * inputs.total).max())
    late = float((inside * sums.inside + between * sums.between).max())
    rounds = slabs(cost.pattern, layout.grid)[0]
    if layout.exchange != "panel":
        work *= 1 + _RING_PADDING * math.log2(layout.grid.size)
        rounds = layout.grid.size
    if link == "cpu":
        return work + early * (1 if layout.double_buffer else 2) + late
    work += _LAUNCH_WORK * rounds * len(cost.pattern.pairs)
    if layout.exchange == "ring" and not layout.double_buffer:
        return work + early
    # Of the two lanes the slower sets the pace, and the other adds one round.
    return max(work, early) + min(work, early) / max(rounds, 2) + late
