"""A grid with the exchange that serves it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from fulqrum_gpu.parallel.arrivals import arrivals_schedule
from fulqrum_gpu.parallel.distribution import Distribution
from fulqrum_gpu.parallel.grid import Grid
from fulqrum_gpu.parallel.messages import Nodes
from fulqrum_gpu.parallel.panel import panel_schedule
from fulqrum_gpu.parallel.ring import ring_route, two_level_route
from fulqrum_gpu.parallel.schedule import Schedule, Term
from fulqrum_gpu.parallel.windows import Factors


@dataclass(frozen=True, eq=False)
class Layout:
    """How matrices lie on the ranks, and how their parts travel.

    `reach` gives the matrix [rank, source rank] of the parts that H links, where not all are.
    """

    grid: Grid
    exchange: str
    double_buffer: bool
    nodes: Nodes
    reach: Callable[[Grid], np.ndarray] | None = None

    def linked(self, source: Distribution, target: Distribution) -> np.ndarray:
        """[rank, source rank]: whether the first needs the second's share."""
        both_hold = np.outer(target.sizes > 0, source.sizes > 0)
        return both_hold if self.reach is None else both_hold & self.reach(self.grid)

    def schedule(
        self,
        source: Distribution,
        target: Distribution,
        rank: int,
        terms: Collection[Term],
        reading: Factors | None = None,
    ) -> Schedule:
        """One rank's steps for y += terms x; with `reading`, y is read as a bra instead.

        Reading a same-spin term needs whole groups of strings, as only `panel` gathers them.
        """
        whole_groups = reading is not None and set(terms) != {"mixed"}
        if self.exchange == "panel" or self.grid.size == 1 or whole_groups:
            return panel_schedule(source, target, rank, terms, reading, self.nodes)
        sizes, linked = source.sizes.tolist(), self.linked(source, target)
        if self.exchange == "ring":
            route = ring_route(self.grid, sizes, linked, rank, double_buffer=self.double_buffer)
        else:
            route = two_level_route(self.nodes, sizes, linked, rank)
        return arrivals_schedule(route, source, target, rank, terms)
