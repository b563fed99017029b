"""The terms of H as tables on a device, for whichever windows a schedule applies them to."""

import hashlib
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.model.determinants import DeterminantList, Space, strings_of
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.parallel.schedule import Mixed, SameSpin, Schedule, steps_of
from fulqrum_gpu.parallel.stripe import Stripe
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.tiling import Recipe, TableCache, Tiling
from fulqrum_gpu.tables.elements import fold_reference
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.mixed import Couplings, Items, MixedLayout, Tiles
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.panels import Panels, build_panels
from fulqrum_gpu.tables.symmetry import class_codes
from fulqrum_gpu.tables.workers import Workers


def require_same_problem(team: Team, hamiltonian: MolecularHamiltonian, space: Space) -> None:
    """Collective. Raise on every rank if the ranks' integrals, strings or determinants differ."""
    if team.size > 1:
        alpha, beta = (hashlib.sha256(spin.words.data).hexdigest() for spin in strings_of(space))
        pairs = space.digest() if isinstance(space, DeterminantList) else "a product of strings"
        digests = {
            "integrals": hamiltonian.digest(),
            "determinants; each rank must pass the whole list": pairs,
            "alpha strings": alpha,
            "beta strings": beta,
        }
        team.require_same(digests)


def listed(stripes: tuple[Stripe, ...]) -> np.ndarray:
    """The members of the stripes, one after another."""
    return np.concatenate([stripe.members() for stripe in stripes])


class HamiltonianTerms:
    """Everything that depends on the integrals. All storages of a tiling share it.

    `found` are the orbitals' labels under all the symmetry that the integrals have, by which zeros
    are skipped. They may tell more apart than the subspace's own. `workers` build the tables, if
    not the runtime's. `graphs` are the subspace's, or those with further strings after its own.
    """

    def __init__(
        self,
        tiling: Tiling,
        hamiltonian: MolecularHamiltonian,
        found: Labels,
        workers: Workers | None = None,
        graphs: tuple[StringGraph, StringGraph] | None = None,
    ) -> None:
        self.tiling = tiling
        self.hamiltonian = hamiltonian
        self.found = found
        self.kernels = tiling.runtime.device.terms[DOUBLE]
        self.tables = TableCache(tiling.runtime)
        self._numbers: dict[Hashable, float] = {}
        self._workers = workers or tiling.runtime.workers
        self.graphs = alpha, beta = graphs or tiling.subspace.graphs
        self.spins = fold_reference(hamiltonian, alpha.reference, beta.reference)
        self._spins_alike = alpha is beta and hamiltonian.restricted
        self._irreps = [string_irreps(graph.occupations, found) for graph in self.graphs]
        codes = class_codes(tiling.subspace.orbsym, found)
        self.mixed_layout = MixedLayout(hamiltonian, alpha, beta, codes, self.kernels.mixed_shape)

    def remembered(self, key: Hashable, compute: Callable[[], float]) -> float:
        """A number that follows from the terms, computed once."""
        if key not in self._numbers:
            self._numbers[key] = compute()
        return self._numbers[key]

    def record(self) -> dict[str, object]:
        """What the integrals' symmetry made of the mixed term, safe for JSON."""
        return {
            "mixed_passes": len(self.mixed_layout.couplings.passes),
            "mixed_links": self.mixed_layout.couplings.most_links,
            "orbital_symmetries": self.found.tolist(),
        }

    def clear(self) -> None:
        """Forget the tables."""
        self.tables.clear()

    def preload(self) -> None:
        """Load the kernels of a solve."""
        widest = max(map(len, self.tiling.subspace.alpha.groups))
        self.kernels.preload(self.mixed_layout.couplings, widest)

    def recipes(self, schedule: Schedule) -> Iterator[Recipe]:
        """The tables that a schedule needs, the slowest to build first."""
        steps = list(steps_of(schedule))
        yield from (self.panels(step) for step in steps if isinstance(step, SameSpin))
        for step in steps:
            if isinstance(step, Mixed) and step.target.share.size:
                yield from (self.couplings(), self.tiles(step), self.items(step))

    def couplings(self) -> Recipe[Couplings]:
        """The integrals of the mixed term."""
        mixed = self.mixed_layout
        return Recipe("couplings", lambda: mixed.couplings)

    def tiles(self, step: Mixed) -> Recipe[Tiles]:
        """The alpha links of one mixed step."""
        mixed, targets, sources = (
            self.mixed_layout,
            step.target.share.columns,
            step.source.frame.columns,
        )
        return Recipe(
            ("tiles", targets, sources),
            lambda: mixed.tiles([stripe.members() for stripe in targets], sources.members()),
        )

    def items(self, step: Mixed) -> Recipe[Items]:
        """Its beta links."""
        mixed, targets, sources = self.mixed_layout, step.target.share.rows, step.source.frame.rows
        return Recipe(
            ("items", targets, sources), lambda: mixed.items(listed(targets), sources.members())
        )

    def panels(self, step: SameSpin) -> Recipe[Panels]:
        """The table of one same-spin step."""
        spin = int(step.term == "beta" and not self._spins_alike)
        targets, sources = step.target.frame.rows, step.source.frame.rows
        of_spin = self.graphs[spin], self.spins[spin], self._irreps[spin]
        workers, costs = self._workers, self.kernels.panel_costs
        return Recipe(
            ("panels", spin, targets, sources),
            lambda: build_panels(*of_spin, targets.members(), sources.members(), workers, costs),
        )

    def mixed(self, step: Mixed, x: Array, y: Array, rows: Rows) -> None:
        """y += sum of (pq|rs) E'^alpha_pq E'^beta_rs x."""
        if not y.size:
            return
        items = self.tables.get(self.items(step))
        if len(items.heads):
            couplings, tiles = (
                self.tables.get(self.couplings()),
                self.tables.get(self.tiles(step)),
            )
            self.kernels.mixed(couplings, tiles, items, x, y, rows)

    def same_spin(self, step: SameSpin, x: Array, y: Array) -> None:
        """y += H_spin x."""
        panels = self.tables.get(self.panels(step))
        if len(panels.heads):
            self.kernels.same_spin(panels, x, y)
