"""Ruling a sector out on the best quarter of the strings, a sixteenth of its size.

Searching up to sixteen sectors at full size would undo what symmetry gains. A state lies higher on
fewer strings, so the search there is for anything below a raised level. A sector in which that
finds nothing is clear; any other is searched at full size. The level is raised by the larger of

- ten times what the roots themselves lose on those strings, and
- a quarter of the way to the sector's next P-space value.

The strings are ranked for P-space states. Beside a root of several determinants there can be states
that the P-space lacks and that need other strings, so all sectors are then searched at full size.
"""

from dataclasses import replace

import numpy as np

from fulqrum_gpu.eigen.davidson import run_davidson
from fulqrum_gpu.eigen.problem import Goal
from fulqrum_gpu.methods.choice import largest_basis
from fulqrum_gpu.methods.precision import Precision
from fulqrum_gpu.methods.problem import SectorKey
from fulqrum_gpu.methods.search import Allowance, Roots, is_clear
from fulqrum_gpu.methods.sector import Sector
from fulqrum_gpu.methods.start import complete_starts
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.operators.plan import dealt_grid
from fulqrum_gpu.operators.spin import begin_spin_tables
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.subspace import OrderedStrings, Subspace
from fulqrum_gpu.spaces.tiling import Tiling
from fulqrum_gpu.tables.ranking import ranked_strings
from fulqrum_gpu.tables.workers import Workers

#: Shorter vectors are searched at full size sooner than the tables of fewer strings are built.
LEAST_DIMENSION = 1 << 15
_GPU_FACTOR = 1 << 6  # its small products take no less time than their launches
_ONE_IRREP_FACTOR = 1 << 7  # there they serve only one or two searches
_FRACTION = 4  # one string in so many is kept
_RANKED_STATES = 4  # of each sector's P-space, beside its roots, that the strings are ranked for
_LOSS_FACTOR = 10.0
_GAP_SHARE = 0.25
_PRODUCTS_A_ROOT = 20  # a root that is left too high only raises the level further


class Screen:
    """All methods are collective."""

    def __init__(self, sectors: list[Sector], precision: Precision, nroots: int) -> None:
        levels = np.sort(np.concatenate([sector.spectrum.values for sector in sectors]))
        self._top = levels[:nroots][-1]  # of the P-space states that a cold solve starts from
        self._precision = precision
        self._sectors = sectors
        self._several_irreps = len({sector.key.irrep for sector in sectors}) > 1
        self._terms: HamiltonianTerms | None = None
        self._small: dict[SectorKey, Sector] = {}
        self._values: dict[SectorKey, np.ndarray] = {}  # of the roots, on the fewer strings

    def begin_tables(self) -> None:
        """Have the host build them in the background, if they are likely to be of use."""
        if self._several_irreps:
            for sector in filter(self._applies_to, self._sectors):
                self._on_fewer_strings(sector)

    def _applies_to(self, sector: Sector) -> bool:
        least = LEAST_DIMENSION * (1 if self._several_irreps else _ONE_IRREP_FACTOR)
        least *= _GPU_FACTOR if sector.storage.runtime.device.name == "gpu" else 1
        return sector.storage.dimension >= least and not sector.listed

    def clears(self, sector: Sector, roots: Roots, depth: float, allows: Allowance) -> bool:
        """Whether the sector has no further state below the highest root, nor near it."""
        gap = sector.next_level(sector.count) - roots.level
        if roots.crowded or not (self._applies_to(sector) and roots.gained < gap < np.inf):
            return False
        margin = max(_LOSS_FACTOR * self._loss(allows), _GAP_SHARE * gap)
        if margin >= gap:
            return False
        small = self._on_fewer_strings(sector)
        if small.count > sector.count:  # it has given up a root since
            small.replace(small.vectors[: sector.count])
        ranks = small.storage.runtime.team.size
        small.cheap = sector.cheap and self._precision.suits(small.storage.dimension, ranks)
        return is_clear(small, roots._replace(level=roots.level + margin), depth, allows)

    def _loss(self, allows: Allowance) -> float:
        """The most that a root lies higher on the fewer strings."""
        losses = []
        for sector in self._sectors:
            if sector.count == 0:
                continue
            small = self._on_fewer_strings(sector)
            if small.count < sector.count:
                products = _PRODUCTS_A_ROOT * sector.count
                if small.storage.dimension <= products or not allows(products * small.share):
                    return np.inf
                self._solve(small, sector.count, products)
            found = zip(self._values[sector.key], sector.measured(), strict=False)
            losses += [value - measure.value for value, measure in found]
        return max(losses)

    def _solve(self, small: Sector, count: int, products: int) -> None:
        small.give_up_vectors()
        complete_starts([small], count)
        goal = Goal(count, small.scale.least_gap / 4, largest_basis(count), products)
        ritz = run_davidson(small.eigenproblem(small.share), small.give_up_vectors, goal)
        small.replace(ritz.vectors)
        self._values[small.key] = ritz.values

    def _on_fewer_strings(self, sector: Sector) -> Sector:
        if sector.key not in self._small:
            terms = self._terms = self._terms or self._build_terms()
            whole = sector.storage.subspace
            fewer = terms.tiling.subspace
            spectrum = sector.spectrum._replace(
                rows=_moved(sector.spectrum.rows, whole.beta, fewer.beta),
                columns=_moved(sector.spectrum.columns, whole.alpha, fewer.alpha),
            )
            storage = Storage(terms.tiling, *sector.key)
            share = sector.share * storage.dimension / sector.storage.dimension
            small = Sector(
                storage, terms, spectrum, sector.scale, sector.penalty, sector.tally, share
            )
            small.hamiltonian.operator.begin_tables()
            if small.penalty is not None:
                begin_spin_tables(storage)
            self._small[sector.key] = small
        return self._small[sector.key]

    def _build_terms(self) -> HamiltonianTerms:
        """H on the best strings, laid out as the whole subspace is."""
        terms = self._sectors[0].product[0]
        tiling, whole = terms.tiling, terms.tiling.subspace
        runtime = tiling.runtime
        alike = self._sectors[0].key.sign is not None
        chosen = None
        if runtime.team.rank == 0:
            chosen = [self._best_strings(spin) for spin in ((0,) if alike else (0, 1))]
        strings = runtime.team.broadcast(chosen)
        fewer = Subspace((strings[0], strings[-1]), whole.orbsym, runtime.workers)
        grid = dealt_grid(fewer.pattern(*self._sectors[0].key), tiling.layout.grid.shape)
        layout = replace(tiling.layout, grid=replace(grid, seating=tiling.layout.grid.seating))
        # More threads would hold up the products that run meanwhile, by taking Python's lock.
        small = Tiling(runtime, fewer, layout, "")
        return HamiltonianTerms(small, terms.hamiltonian, terms.found, workers=Workers(1))

    def _best_strings(self, spin: int) -> StringSet:
        """Those of the P-spaces, and the ones that their lowest states reach best."""
        terms = self._sectors[0].terms
        subspace = terms.tiling.subspace
        ordered = (subspace.alpha, subspace.beta)[spin]
        weights = np.zeros(len(ordered))
        kept = np.zeros(len(ordered), bool)
        for sector in self._sectors:
            rows, columns, values, vectors = sector.spectrum
            roots = sector.count or np.count_nonzero(values <= self._top)
            squares = np.square(vectors[:, : roots + _RANKED_STATES]).sum(axis=1)
            for strings in (columns, rows) if sector.key.sign else ((columns, rows)[spin],):
                np.add.at(weights, strings, squares)
                kept[strings] = True
        workers = terms.tiling.runtime.workers
        ranked = ranked_strings(ordered.graph, terms.spins[spin], weights, workers)
        wanted = max(0, len(ordered) // _FRACTION - int(kept.sum()))
        kept[ranked[~kept[ranked]][:wanted]] = True
        every = ordered.strings
        return StringSet(every.words[np.sort(ordered.order[kept])], every.norb, every.nelec)


def _moved(positions: np.ndarray, whole: OrderedStrings, fewer: OrderedStrings) -> np.ndarray:
    """The positions among the fewer strings of some that are among them."""
    return fewer.positions[fewer.strings.find(whole.strings.words[whole.order[positions]])]
