"""The links and items of a list's product, for whichever shares a schedule brings together."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from fulqrum_gpu.devices.lists import Sides
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.operators import list_elements
from fulqrum_gpu.operators.list_elements import ElementParts, Former
from fulqrum_gpu.parallel.schedule import Schedule, Term, Visit, steps_of
from fulqrum_gpu.spaces.list_storage import ListStorage
from fulqrum_gpu.spaces.listing import Listing
from fulqrum_gpu.spaces.tiling import Recipe, TableCache
from fulqrum_gpu.tables.elements import SpinIntegrals
from fulqrum_gpu.tables.list_elements import Elements, Source
from fulqrum_gpu.tables.list_items import ListItems, alpha_items, partner_items, row_pieces
from fulqrum_gpu.tables.list_links import Pairing, Singles, singles

#: Gets the spin (0 for alpha), the string of each row, and a part that a kernel has been through.
Reader = Callable[[int, np.ndarray, Elements], None]


class ListTables:
    """All storages of a listing share the links; each has items of its own.

    The owner of the lighter beta string does a pair's work, on the other's row as it visits.

    Args:
        pair: the label of each pair of orbitals.
        codes: small labels of the orbitals, by which the mixed term skips zeros.
        found: those by which the same-spin terms do.
        spins: the same-spin integrals; without them the values are zeros.
        order: the most excitations of a same-spin link.
    """

    def __init__(
        self,
        listing: Listing,
        pair: np.ndarray,
        codes: Labels,
        found: Labels,
        spins: tuple[SpinIntegrals, SpinIntegrals] | None,
        order: int = 2,
    ) -> None:
        self._listing = listing
        self._runtime = listing.runtime
        self._graphs = listing.subspace.graphs
        self._labels = pair, codes
        self._sources = [
            Source.of(graph, string_irreps(graph.occupations, found), spin, order)
            for graph, spin in zip(self._graphs, spins or (None, None), strict=True)
        ]
        self.cache = TableCache(listing.runtime)
        self._formers: dict[Term, Former] = {}
        self._parts: dict[tuple[Term, int], ElementParts] = {}

    def clear(self) -> None:
        """Forget them all."""
        self.cache.clear()
        self._formers.clear()
        self._parts.clear()

    @property
    def nbytes(self) -> int:
        """What they take on the device, with the part of a product that does not keep its own."""
        held = sum(former.nbytes for former in self._formers.values())
        held += sum(parts.nbytes for parts in self._parts.values())
        sizes = [parts.size for (term, _), parts in self._parts.items() if not self._keeps(term)]
        passing = min(list_elements.PART, max(sizes, default=0))
        return self.cache.nbytes + held + list_elements.ELEMENT_BYTES * passing

    def _singles(self, origin: int) -> tuple[Recipe[Singles], Recipe[Singles]]:
        """The beta and the alpha links of the mixed term."""
        (alpha, beta), given = self._graphs, (*self._labels, self._runtime.workers)
        listing = self._listing

        def of_beta() -> Singles:
            return singles(beta, _beta_pairing(listing, origin), *given, beta=True)

        def of_alpha() -> Singles:
            every = np.arange(len(alpha))
            return singles(alpha, Pairing.among(every, every, len(every)), *given, beta=False)

        return Recipe(origin, of_beta), Recipe("alpha", of_alpha)

    def _same_spin(self, step: Visit) -> ElementParts:
        """H_alpha leads from each string to the heavier ones."""
        if step.term not in self._formers:
            self._formers[step.term] = Former(self._runtime, self._sources[step.term == "beta"])
        if (key := (step.term, step.origin)) not in self._parts:
            if step.term == "beta":
                pairing = _beta_pairing(self._listing, step.origin)
            else:
                pairing = Pairing.to_heavier(self._listing.subspace.rankings[0])
            self._parts[key] = ElementParts(self._formers[step.term], pairing)
        return self._parts[key]

    def _keeps(self, term: Term) -> bool:
        sizes = (parts.size for (of, _), parts in self._parts.items() if of == term)
        return sum(sizes) <= list_elements.PART

    def begin(self, schedule: Schedule) -> None:
        """Start building a schedule's links of the mixed term in the background."""
        mixed = (step for step in _visits(schedule) if step.term == "mixed")
        self.cache.begin(recipe for step in mixed for recipe in self._singles(step.origin))

    def build(self, storage: ListStorage, schedule: Schedule) -> None:
        """Build all that is kept between the products of a schedule."""
        self.begin(schedule)
        same_spin = [step for step in _visits(schedule) if step.term != "mixed"]
        for step, parts in [(step, self._same_spin(step)) for step in same_spin]:
            for table in parts.formed(keep=True) if self._keeps(step.term) else ():
                self._items(storage, step, table)
        for step in _visits(schedule):
            if step.term == "mixed":
                self._items(storage, step, self.cache.get(self._singles(step.origin)[0]))
        self.cache.finish()

    def _items(
        self, storage: ListStorage, step: Visit, links: Singles | Elements, part: int = 0
    ) -> ListItems:
        """Those of one step, on the device. All parts of the alpha term have the same."""
        device, rows = self._runtime.device, storage.table
        shape = device.lists.shape

        def build() -> ListItems:
            pieces = row_pieces(rows, self._listing.rows_of(step.origin), shape.width)
            if step.term == "alpha":
                return alpha_items(pieces[0], rows, shape.alpha, least=2)
            most = shape.mixed if step.term == "mixed" else shape.beta
            starts, others = map(device.to_host, links[:2])
            return partner_items(pieces, starts, others, rows.lengths, most)

        key = storage.irrep, step.term, step.origin, part * (step.term != "alpha")
        return self.cache.get(Recipe(key, build))

    def mixed(
        self, storage: ListStorage, step: Visit, sides: Sides, integrals: np.ndarray, flip: float
    ) -> None:
        """Run the kernel of a mixed step."""
        partners, alpha = map(self.cache.get, self._singles(step.origin))
        items = self._items(storage, step, partners)
        if len(items.heads):
            kernels = self._runtime.device.lists
            kernels.mixed(items, storage.rows, partners, alpha, integrals, flip, sides)

    def same_spin(
        self, storage: ListStorage, step: Visit, sides: Sides, reader: Reader | None
    ) -> None:
        """Run those of a same-spin step. Parts that are read are not kept."""
        kernels, parts = self._runtime.device.lists, self._same_spin(step)
        kernel, numbers = kernels.beta if step.term == "beta" else kernels.alpha, itertools.count()
        for table in parts.formed(keep=reader is None and self._keeps(step.term)):
            items = self._items(storage, step, table, next(numbers))
            if len(items.heads):
                kernel(items, storage.rows, table, sides)
            if reader is not None:
                reader(int(step.term == "beta"), parts.pairing.rows, table)
            del table  # so that the next can take its memory


def _beta_pairing(listing: Listing, origin: int) -> Pairing:
    """From a rank's beta strings to this rank's lighter ones."""
    visiting, own = listing.rows_of(origin), listing.rows_of(listing.runtime.team.rank)
    return Pairing.to_lighter(listing.subspace.rankings[1], visiting, own)


def _visits(schedule: Schedule) -> Iterator[Visit]:
    return (step for step in steps_of(schedule) if isinstance(step, Visit))
