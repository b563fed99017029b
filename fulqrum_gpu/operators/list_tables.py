"""The links and items of a list's product, for whichever shares a schedule brings together."""

from collections.abc import Hashable, Iterator

import numpy as np

from fulqrum_gpu.devices.lists import Sides
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.parallel.schedule import Schedule, Visit, steps_of
from fulqrum_gpu.spaces.list_storage import ListStorage
from fulqrum_gpu.spaces.listing import Listing
from fulqrum_gpu.spaces.tiling import Recipe, TableCache
from fulqrum_gpu.tables.elements import SpinIntegrals
from fulqrum_gpu.tables.list_items import ListItems, alpha_items, partner_items, row_pieces
from fulqrum_gpu.tables.list_links import Elements, Pairing, Singles, elements, singles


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
        self._irreps = [string_irreps(graph.occupations, found) for graph in self._graphs]
        self._spins = spins or (None, None)
        self._order = order
        self.cache = TableCache(listing.runtime)
        self._on_host: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}

    def clear(self) -> None:
        """Forget them all."""
        self.cache.clear()
        self._on_host.clear()

    def _of_beta(self, origin: int) -> Pairing:
        listing = self._listing
        visiting, own = listing.rows_of(origin), listing.rows_of(self._runtime.team.rank)
        return Pairing.to_lighter(listing.subspace.rankings[1], visiting, own)

    def _same_spin(self, spin: int, pairing: Pairing) -> Elements:
        given = self._irreps[spin], self._spins[spin], self._runtime.workers, self._order
        return elements(self._graphs[spin], pairing, *given)

    def alpha_singles(self) -> Recipe[Singles]:
        """The alpha links of the mixed term."""
        graph, every = self._graphs[0], np.arange(len(self._graphs[0]))
        given = Pairing.among(every, every, len(every)), *self._labels, self._runtime.workers
        return Recipe("alpha singles", lambda: singles(graph, *given, beta=False))

    def alpha_elements(self) -> Recipe[Elements]:
        """H_alpha, from each string to the heavier ones."""
        ranking = self._listing.subspace.rankings[0]
        return Recipe("alpha", lambda: self._same_spin(0, Pairing.to_heavier(ranking)))

    def beta_singles(self, origin: int) -> Recipe[Singles]:
        """The beta links of the mixed term, from a rank's strings to this rank's lighter ones."""

        def build() -> Singles:
            given = self._of_beta(origin), *self._labels, self._runtime.workers
            table = singles(self._graphs[1], *given, beta=True)
            self._on_host["mixed", origin] = table.starts, table.links
            return table

        return Recipe(("mixed", origin), build)

    def beta_elements(self, origin: int) -> Recipe[Elements]:
        """The same of H_beta."""

        def build() -> Elements:
            table = self._same_spin(1, self._of_beta(origin))
            self._on_host["beta", origin] = table.starts, table.others
            return table

        return Recipe(("beta", origin), build)

    def _links(self, step: Visit) -> Iterator[Recipe]:
        if step.term == "mixed":
            yield from (self.beta_singles(step.origin), self.alpha_singles())
        else:
            yield self.beta_elements(step.origin) if step.term == "beta" else self.alpha_elements()

    def begin(self, schedule: Schedule) -> None:
        """Start building a schedule's links in the background."""
        visits = [step for step in steps_of(schedule) if isinstance(step, Visit)]
        self.cache.begin(recipe for step in visits for recipe in self._links(step))

    def items(self, storage: ListStorage, step: Visit) -> ListItems:
        """Those of one step, on the device."""
        shape, rows = self._runtime.device.lists.shape, storage.table

        def build() -> ListItems:
            pieces = row_pieces(rows, self._listing.rows_of(step.origin), shape.width)
            if step.term == "alpha":
                return alpha_items(pieces[0], rows, shape.alpha, least=2)
            self.cache.get(next(self._links(step)))
            most = shape.mixed if step.term == "mixed" else shape.beta
            return partner_items(pieces, *self._on_host[step.term, step.origin], rows.lengths, most)

        return self.cache.get(Recipe(("items", storage.irrep, step.term, step.origin), build))

    def apply(
        self, storage: ListStorage, step: Visit, sides: Sides, integrals: np.ndarray, flip: float
    ) -> None:
        """Run one step's kernel. The last two are those of the mixed term."""
        items, kernels, get = self.items(storage, step), self._runtime.device.lists, self.cache.get
        if not len(items.heads):
            return
        if step.term == "mixed":
            links = get(self.beta_singles(step.origin)), get(self.alpha_singles())
            kernels.mixed(items, storage.rows, *links, integrals, flip, sides)
        elif step.term == "beta":
            kernels.beta(items, storage.rows, get(self.beta_elements(step.origin)), sides)
        else:
            kernels.alpha(items, storage.rows, get(self.alpha_elements()), sides)
