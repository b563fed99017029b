"""One irrep and sign, with the roots that lie in it so far."""

from functools import cached_property, partial

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.eigen.problem import Eigenproblem, Ritz
from fulqrum_gpu.methods.cheap import CheapSector
from fulqrum_gpu.methods.penalty import Measure, PenalisedHamiltonian, Penalty, Tally
from fulqrum_gpu.methods.problem import SectorKey
from fulqrum_gpu.methods.pspace import PSpace, Scale, Spectrum
from fulqrum_gpu.operators.cheap import CheapOperator
from fulqrum_gpu.operators.kinds import AnyStorage, AnyTerms, operator_on
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.spaces.storage import Storage


class Sector:
    """Methods that touch vectors are collective. What a sector never uses is never built.

    Attributes:
        share: what a product in the search counts as; see `Tally`.
        irreps: how many it holds, which is 1 unless they are merged.
        vectors: its roots, as rows.
        cheap: whether its solves and searches use cheap products.
        rough: whether all its roots are starts, and far from converged.
        admixed: False if a root began as a guess without the guard's admixture.
        searched: whether it is known to hold no further state below the highest root.
    """

    def __init__(
        self,
        storage: AnyStorage,
        terms: AnyTerms,
        spectrum: Spectrum,
        scale: Scale,
        penalty: Penalty | None,
        tally: Tally,
        share: float,
        irreps: int = 1,
    ) -> None:
        assert storage.irrep is not None
        self.key = SectorKey(storage.irrep, storage.sign)
        self.storage = storage
        self.terms = terms
        self.spectrum = spectrum
        self.scale = scale
        self.penalty = penalty
        self.tally = tally
        self.share = share
        self.irreps = irreps
        self.complete = len(spectrum.values) == storage.dimension
        self.vectors = storage.empty(0)
        self.cheap = False
        self.rough = False
        self.admixed = True
        self.searched = False
        self._measures: list[Measure] | None = []  # None when the vectors have changed
        self._judged: list[tuple[float, float]] | None = None  # a solver's values and residuals

    @cached_property
    def hamiltonian(self) -> PenalisedHamiltonian:
        """What is solved in it."""
        return PenalisedHamiltonian(operator_on(self.terms, self.storage), self.penalty, self.tally)

    @property
    def listed(self) -> bool:
        """Whether it is part of a list of determinants."""
        return not isinstance(self.storage, Storage)

    @property
    def product(self) -> tuple[HamiltonianTerms, Storage]:
        """Its terms and storage, for what only a product of strings has."""
        assert isinstance(self.terms, HamiltonianTerms) and isinstance(self.storage, Storage)
        return self.terms, self.storage

    def cheap_operator(self) -> CheapOperator:
        """The same on short vectors."""
        return CheapOperator(*self.product, self.penalty.terms if self.penalty else None)

    def cheap_problem(self, shift: float, share: float) -> CheapSector:
        """For energies near `shift`; each product counts as `share`."""
        return CheapSector(
            self.cheap_operator(),
            self.product[1],
            self.spectrum,
            self.scale,
            shift,
            self.tally,
            share,
        )

    @cached_property
    def pspace(self) -> PSpace:
        """Its start and preconditioner."""
        return PSpace(self.terms, self.storage, self.spectrum, self.scale)

    @property
    def count(self) -> int:
        """How many roots it has."""
        return len(self.vectors)

    def next_level(self, count: int) -> float:
        """The P-space's value for a further root beside so many; infinite if it has none."""
        values = self.spectrum.values
        return float(values[count]) if count < len(values) else np.inf

    def pspace_weights(self) -> np.ndarray:
        """[root, P-space state]: their squared overlaps."""
        inside = np.empty((self.count, len(self.spectrum.values)))
        for root, x in enumerate(self.vectors):
            inside[root] = self.pspace.read(x)
        return self.storage.runtime.team.agreed(np.square(inside @ self.spectrum.vectors))

    def leading_weight(self) -> float:
        """The least weight of a root's leading determinant; 1 if there is no root."""
        weights = (np.max(self.pspace.read(x) ** 2, initial=0) for x in self.vectors)
        return float(min(weights, default=1))

    def gains(self) -> list[float]:
        """How far each root lies below its P-space value; 0 if it lies above.

        A root may be a later P-space state than its number says, as when a guess has hidden one.
        """
        measures, values = self.measured(), self.spectrum.values
        return [
            max(0.0, values[max(root, weights.argmax())] - measures[root].value)
            for root, weights in enumerate(self.pspace_weights()[: len(values)])
        ]

    def eigenproblem(self, share: float = 1.0) -> Eigenproblem:
        """For a solver, whose products each count as `share`."""
        apply = partial(self.hamiltonian.apply, share=share)
        algebra = self.storage.runtime.algebra
        cheap = partial(self.cheap_problem, self.scale.lowest, share) if self.cheap else None
        return Eigenproblem(algebra, self.storage.dimension, apply, self.pspace.precondition, cheap)

    def give_up_vectors(self) -> Array:
        """Its roots, as a solver's start."""
        vectors = self.vectors
        self.replace(self.storage.empty(0))
        return vectors

    def replace(self, vectors: Array) -> None:
        """Take these as its roots."""
        self.vectors = vectors
        self._measures = None if len(vectors) else []
        self._judged = None
        self.rough = False

    def take(self, ritz: Ritz) -> None:
        """Take a solver's vectors as its roots, and its figures if a fresh product gave them."""
        self.replace(ritz.vectors)
        if ritz.exact:
            self._judged = list(
                zip(ritz.values.tolist(), ritz.residual_norms.tolist(), strict=True)
            )

    def add(self, x: Array) -> None:
        """Take a copy of x as a further root."""
        grown = self.storage.empty(self.count + 1)
        grown[:-1] = self.vectors
        grown[-1] = x
        self.replace(grown)

    def drop_highest(self) -> None:
        """Give up its highest root."""
        self._measures = self.measured()[:-1]
        self.vectors = self.vectors[:-1].copy()

    def measured(self) -> list[Measure]:
        """Normalise the roots, judge each by a fresh product, and sort them by value."""
        if self._measures is None:
            work = self.storage.empty()
            if self._judged is None:
                measures = [self.hamiltonian.measure(x, work) for x in self.vectors]
            else:
                pairs = zip(self.vectors, self._judged, strict=True)
                measures = [self.hamiltonian.completed(x, *judged, work) for x, judged in pairs]
            order = np.argsort([measure.value for measure in measures], kind="stable")
            if (np.diff(order) < 0).any():
                algebra = self.storage.runtime.algebra
                algebra.combine(np.eye(self.count)[order], self.vectors, self.vectors)
            self._measures = [measures[i] for i in order]
        return self._measures

    def converged(self, tol: float) -> bool:
        """Whether its roots have been measured, and have passed."""
        return self._measures is not None and all(m.residual_norm < tol for m in self._measures)
