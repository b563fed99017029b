"""S^2 = S_z (S_z + 1) + n_beta - sum over pq of E^alpha_qp E^beta_pq, within the subspace."""

import math
from collections.abc import Iterator

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operators.terms import listed
from fulqrum_gpu.parallel.executor import Terms
from fulqrum_gpu.parallel.schedule import Mixed, SameSpin, Schedule, steps_of
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.spaces.tiling import Recipe
from fulqrum_gpu.tables.moves import Rows
from fulqrum_gpu.tables.observables import LabelLists, RowLinks, flip_links, label_lists


def spin_constant(nelec: tuple[int, int]) -> float:
    """S_z (S_z + 1) + n_beta."""
    z = (nelec[0] - nelec[1]) / 2
    return z * (z + 1) + nelec[1]


def largest_spin_square(subspace: Subspace) -> float:
    """S (S + 1) with as many electrons unpaired as the orbitals allow."""
    spin = min(sum(subspace.nelec), 2 * subspace.norb - sum(subspace.nelec)) / 2
    return spin * (spin + 1)


class SpinTerms:
    """scale (S^2 - offset) on one storage, and beside it the terms of H if they are given.

    Without `diagonal`, the flips leave out p = q.
    """

    def __init__(
        self,
        storage: Storage,
        scale: float,
        offset: float,
        beside: Terms | None = None,
        *,
        diagonal: bool = True,
    ) -> None:
        self._diagonal = diagonal
        self._storage = storage
        self._scale = scale
        self._beside = beside
        #: What the flips leave to be added: this times x.
        self.constant = scale * (spin_constant(storage.subspace.nelec) - offset)

    def recipes(self, schedule: Schedule) -> Iterator[Recipe]:
        """The tables that a schedule needs."""
        for step in steps_of(schedule):
            if isinstance(step, Mixed) and step.target.share.size:
                yield from (self._lists(step), self._links(step))

    def _lists(self, step: Mixed) -> Recipe[LabelLists]:
        """A flip takes a link of each spin, so each lists only the pairs that the other has."""
        alpha, beta = self._storage.subspace.graphs
        targets, sources = step.target.share.columns, step.source.frame.columns

        def build() -> LabelLists:
            blocks = [stripe.members() for stripe in targets]
            return label_lists(alpha, blocks, sources.members(), beta.plain_links > 0)

        return Recipe(("lists", targets, sources), build)

    def _links(self, step: Mixed) -> Recipe[RowLinks]:
        alpha, beta = self._storage.subspace.graphs
        targets, sources = step.target.share.rows, step.source.frame.rows
        diagonal = self._diagonal

        def build() -> RowLinks:
            wanted = (alpha.plain_links > 0) & (diagonal | ~np.eye(alpha.norb, dtype=bool))
            return flip_links(beta, listed(targets), sources.members(), wanted)

        return Recipe(("flips", diagonal, targets, sources), build)

    def mixed(self, step: Mixed, x: Array, y: Array, rows: Rows) -> None:
        """y -= scale * sum over pq of E^alpha_qp E^beta_pq x."""
        if self._beside is not None:
            self._beside.mixed(step, x, y, rows)
        storage = self._storage
        if y.size and len((links := storage.tiling.tables.get(self._links(step))).heads):
            lists = storage.tiling.tables.get(self._lists(step))
            runtime = storage.runtime
            kernels = runtime.short.terms if storage.short else runtime.device.terms[storage.dtype]
            kernels.spin_flips(lists, links, -self._scale, x, y, rows)

    def same_spin(self, step: SameSpin, x: Array, y: Array) -> None:
        """S^2 has no such term."""
        if self._beside is not None:
            self._beside.same_spin(step, x, y)


def begin_spin_tables(storage: Storage, *, diagonal: bool = True) -> None:
    """Have the host build them while the device works."""
    schedule = storage.program(("mixed",), storage).schedule
    storage.tiling.tables.begin(SpinTerms(storage, 1.0, 0.0, diagonal=diagonal).recipes(schedule))


def add_spin_square(storage: Storage, x: Array, y: Array, scale: float, offset: float) -> None:
    """Collective. y += scale (S^2 - offset) x."""
    runtime, terms = storage.runtime, SpinTerms(storage, scale, offset)
    storage.scale_own_images(y, math.sqrt(2))
    runtime.executor.run(storage.program(("mixed",), storage), x, y, terms)
    storage.scale_own_images(y, math.sqrt(0.5))
    runtime.algebra.add(terms.constant, x, y)


def spin_square(state: State) -> float:
    """Collective. <S^2> times the squared norm."""
    storage, y = state.storage, state.storage.empty()
    storage.runtime.device.zero(y)
    add_spin_square(storage, state.vector, y, 1.0, 0.0)
    return max(0.0, storage.runtime.algebra.dot(state.vector, y))
