"""H from a subspace to determinants outside it, summed as they are formed.

H psi reaches three regions: outside beta strings with inside alpha ones, the mirror image of that,
and outside singles of both spins. Each is an output of the product's own schedules and kernels, cut
in halves until it fits the memory.

Of a packed state the kernels give sqrt(2) H psi, whose squares count the mirror image too. So the
second region is left out, and of the third only a triangle is formed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.log import size_text
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.operators.lines import Intruder, Lines, add_line_sums
from fulqrum_gpu.operators.plan import DoesNotFit
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.parallel.program import Program
from fulqrum_gpu.parallel.schedule import Term
from fulqrum_gpu.spaces.border import Border
from fulqrum_gpu.spaces.groups import Groups, pattern_of
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.subspace import OrderedStrings, Subspace
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.line_sums import SUMS, Gaps

#: More memory than this, or than so many copies of the state, would make no region much faster.
AMPLE_BYTES = {"gpu": 8 << 30, "cpu": 1 << 30}
_AMPLE_VECTORS = 4
FREE_SHARE = 0.9
# The most that a link takes in a table: alone in a tile, alone in an item, and alone in a panel.
_TILE_BYTES, _ITEM_BYTES, _PANEL_BYTES = 40, 28, 80


class Side(NamedTuple):
    """The strings of one spin in a region."""

    graph: StringGraph
    groups: Groups
    lines: Lines
    parents: np.ndarray  # (2, positions): the inside strings one, and two, excitations away
    outside: bool

    @classmethod
    def inside(cls, strings: OrderedStrings) -> "Side":
        """The subspace's own."""
        graph = strings.graph
        parents = np.stack([graph.single_counts + graph.nelec, graph.double_counts])
        return cls(graph, strings.grouped(), Lines(np.ones(len(graph))), parents, False)

    def links(self) -> np.ndarray:
        """The singles and the doubles that end in its strings."""
        return self.parents[:, self.groups.members()].sum(axis=1)


class Drawn(NamedTuple):
    """A border whose strings count 1 / probability each. Arrays go by position."""

    border: Border
    probabilities: np.ndarray
    parents: np.ndarray
    lines: Lines

    def side(self, groups: Groups) -> Side:
        """Some of its strings."""
        return Side(self.border.graph, groups, self.lines, self.parents, True)


class Region(NamedTuple):
    """Where the two sides are one object, only a triangle is meant."""

    beta: Side
    alpha: Side

    @property
    def terms(self) -> tuple[Term, ...]:
        """Those that reach it."""
        if self.beta.outside and self.alpha.outside:
            return ("mixed",)
        return "mixed", "beta" if self.beta.outside else "alpha"

    def halves(self) -> list["Region"]:
        """Smaller regions that cover it; none if it has no two outside strings of one spin."""
        beta, alpha = self
        cut = max(self, key=lambda side: side.outside * side.groups.size)
        if cut.groups.size < 2:
            return []
        first, second = (cut._replace(groups=groups) for groups in cut.groups.halves())
        if beta is alpha:
            return [Region(first, first), Region(second, first), Region(second, second)]
        return [
            Region(half, alpha) if cut is beta else Region(beta, half) for half in (first, second)
        ]

    def table_bytes(self) -> int:
        """A bound on what its tables take."""
        beta, alpha = self.beta.links(), self.alpha.links()
        same_spin = beta.sum() * ("beta" in self.terms) + alpha.sum() * ("alpha" in self.terms)
        diagonal = DOUBLE.itemsize * (self.beta.graph.norb + 2 * SUMS + 4)
        strings = self.beta.groups.size + self.alpha.groups.size
        mixed = _ITEM_BYTES * beta[0] + _TILE_BYTES * alpha[0]
        return int(mixed + _PANEL_BYTES * same_spin + diagonal * strings)


def regions_of(
    subspace: Subspace, alpha: Sequence[Drawn], beta: Sequence[Drawn], *, packed: bool
) -> list[Region]:
    """All that H reaches on these outside strings. A packed state has one list for both."""
    inside_alpha, inside_beta = Side.inside(subspace.alpha), Side.inside(subspace.beta)
    rows = [drawn.side(drawn.border.singles) for drawn in beta]
    columns = rows if packed else [drawn.side(drawn.border.singles) for drawn in alpha]
    regions = [Region(drawn.side(drawn.border.groups), inside_alpha) for drawn in beta]
    if not packed:
        regions += [Region(inside_beta, drawn.side(drawn.border.groups)) for drawn in alpha]
    for i, row in enumerate(rows):
        regions += [Region(row, column) for column in (columns[: i + 1] if packed else columns)]
    return regions


class Outside:
    """The sums of one state over regions. All methods are collective.

    Attributes:
        budget: the bytes that a rank may take beside the state.
        peak: the most that a region has been counted to take.
    """

    def __init__(
        self, state: State, hamiltonian: MolecularHamiltonian, found: Labels, gaps: Gaps
    ) -> None:
        self._state = state
        self._integrals = hamiltonian, found
        self._gaps = gaps
        self._runtime = runtime = state.storage.runtime
        runtime.release()
        runtime.measure_memory()
        share = DOUBLE.itemsize * int(state.storage.distribution.sizes.max())
        ample = max(AMPLE_BYTES[runtime.device.name], _AMPLE_VECTORS * share)
        self.budget = min(runtime.team.gather(min(ample, int(FREE_SHARE * runtime.least_free))))
        self.peak = 0

    def regions(self, alpha: Sequence[Drawn], beta: Sequence[Drawn]) -> list[Region]:
        """All that H reaches on these outside strings."""
        storage = self._state.storage
        return regions_of(storage.subspace, alpha, beta, packed=storage.sign is not None)

    def determinants(self, region: Region) -> int:
        """How many of a region's are formed."""
        return self._target(region).dimension

    def add_up(
        self, regions: Sequence[Region], advance: Callable[[int], None]
    ) -> tuple[np.ndarray, list[Intruder]]:
        """Add to the regions' lines, and give this rank's totals and intruders.

        `advance` is told the number of determinants in each part that has been summed.
        """
        totals, intruders = np.zeros(SUMS), []
        for region in regions:
            for part, target, program in self._fitting(region):
                with self._runtime.team.together():
                    sums, found = self._sum(part, target, program)
                self._runtime.release()
                totals += sums
                intruders += found
                advance(target.dimension)
        return totals, intruders

    def _target(self, region: Region) -> Storage:
        source = self._state.storage
        assert source.irrep is not None
        sign = source.sign if region.beta is region.alpha else None
        pattern = pattern_of(region.beta.groups, region.alpha.groups, source.irrep, sign)
        return Storage(source.tiling, source.irrep, sign, pattern=pattern)

    def _fitting(self, region: Region) -> Iterator[tuple[Region, Storage, Program]]:
        """Its parts that are not empty, each small enough for the budget."""
        target = self._target(region)
        if not target.dimension:
            return
        program = self._state.storage.program(region.terms, target)
        elements = target.size + sum(program.buffer_sizes.values())
        own = DOUBLE.itemsize * elements + program.table_bytes + region.table_bytes()
        need = max(self._runtime.team.gather(own))
        if need <= self.budget:
            self.peak = max(self.peak, need)
            yield region, target, program
            return
        if not (halves := region.halves()):
            raise DoesNotFit(
                f"PT2 does not fit beside the state: the fullest rank needs {size_text(need)} for "
                f"one outside string, and may take {size_text(self.budget)}; use more ranks"
            )
        for half in halves:
            yield from self._fitting(half)

    def _sum(
        self, region: Region, target: Storage, program: Program
    ) -> tuple[np.ndarray, list[Intruder]]:
        runtime, graphs = self._runtime, (region.alpha.graph, region.beta.graph)
        terms = HamiltonianTerms(target.tiling, *self._integrals, graphs=graphs)
        terms.tables.begin(terms.recipes(program.schedule))
        y = runtime.device.zeros(target.size)
        terms.tables.finish()
        runtime.executor.run(program, self._state.vector, y, terms)
        if target.sign == 1:
            self._weigh_own_images(region.beta, target, y)
        return add_line_sums(terms, target, y, self._gaps, region.beta.lines, region.alpha.lines)

    def _weigh_own_images(self, side: Side, target: Storage, y: Array) -> None:
        """A determinant with one string twice has no mirror image, and was drawn only once."""
        device, strings = self._runtime.device, side.groups.members()
        places = target.places(strings, strings)
        if (held := places >= 0).any():
            at = device.upload(places[held])
            factors = np.sqrt(0.5 / side.lines.factors[strings[held]])
            device.vectors.put(y, at, factors * device.vectors.take(y, at))
