"""A solve's problem, checked and divided into sectors. It needs no device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from fulqrum_gpu.devices.short import ShortTraits
from fulqrum_gpu.formats.states import Identity
from fulqrum_gpu.methods.penalty import Penalty
from fulqrum_gpu.methods.precision import DOUBLE_PRECISION, Precision, choose_precision
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.methods.symmetry import Symmetry, choose_symmetry
from fulqrum_gpu.model.checks import is_integer
from fulqrum_gpu.model.determinants import Space, size_of, strings_of
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operators.footprint import Uses
from fulqrum_gpu.operators.list_plan import ListDemand
from fulqrum_gpu.operators.plan import Demand, DoesNotFit
from fulqrum_gpu.parallel.distribution import Sign
from fulqrum_gpu.spaces.list_subspace import ListSubspace, subspace_of
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.tables.workers import Workers

_Plan = TypeVar("_Plan")


class SectorKey(NamedTuple):
    """What H keeps: the irrep, and where the spins are alike the sign of C = sign C^T."""

    irrep: int
    sign: Sign | None

    def named(self, symmetry: Symmetry) -> str:
        """For a message."""
        return symmetry.named(self.irrep) + (f", sign {self.sign:+d}" if self.sign else "")


@dataclass(frozen=True, eq=False)
class Problem:
    """`sectors` are those in which the roots may lie, with their dimensions; none is empty."""

    hamiltonian: MolecularHamiltonian
    subspace: Subspace
    settings: Settings
    symmetry: Symmetry
    penalty: Penalty | None
    sectors: dict[SectorKey, int]
    precision: Precision = DOUBLE_PRECISION

    def on_device(self, short: ShortTraits | None, ranks: int) -> "Problem":
        """With its precision chosen, for so many devices with this short arithmetic."""
        pattern = None if self.listed else self.subspace.pattern(*self.largest)
        return replace(self, precision=choose_precision(self.settings, short, pattern, ranks))

    @property
    def listed(self) -> bool:
        """Whether it is posed on a list of determinants."""
        return isinstance(self.subspace, ListSubspace)

    @property
    def largest(self) -> SectorKey:
        """The sector with the longest vectors."""
        return max(self.sectors, key=self.sectors.__getitem__)

    @property
    def spare_vectors(self) -> int:
        """What a product holds beside its input and output."""
        return int(self.penalty is not None and self.penalty.squared)

    @property
    def least_vectors(self) -> float:
        """What the leanest solver holds, if all roots lie in the largest sector."""
        return self.precision.least_vectors(self.settings.nroots) + self.spare_vectors

    def list_demand(self) -> ListDemand:
        """What that solver needs on a list."""
        assert isinstance(self.subspace, ListSubspace)
        irreps, found = tuple(key.irrep for key in self.sectors), self.symmetry.found
        return ListDemand(self.subspace, irreps, self.least_vectors, found, self.hamiltonian)

    def demand(self) -> Demand:
        """What it needs on a product."""
        every_irrep, short = self.symmetry.irrep is None, self.precision.short
        return Demand(
            subspace=self.subspace,
            pattern=self.subspace.pattern(*self.largest),
            vectors=self.least_vectors,
            found=self.symmetry.found,
            uses=Uses(self.hamiltonian, solves=True, every_irrep=every_irrep, short=short),
        )

    def planned(self, plan: Callable[[Demand], _Plan]) -> tuple["Problem", _Plan]:
        """With its plan; in FP64 if only that fits, as where tables outweigh the vectors."""
        try:
            return self, plan(self.demand())
        except DoesNotFit as refusal:
            if self.precision.short is None or self.precision.forced:
                raise
            double = replace(self, precision=Precision(None, "the short tables do not fit"))
            try:
                return double, plan(double.demand())
            except DoesNotFit as other:
                raise min(refusal, other, key=lambda error: error.enough) from None

    def identity(self) -> Identity:
        """What a checkpoint of it must agree on, beside the strings."""
        penalty, symmetry = self.penalty, self.symmetry
        spin = irrep = None
        if penalty is not None:
            spin = {"spin_sq": penalty.value, "spin_shift": penalty.shift}
        if symmetry.irrep is not None:
            irrep = {"irrep": symmetry.irrep, "orbsym": symmetry.orbsym.tolist()}
        return Identity(self.hamiltonian.digest(), spin, irrep)

    def packing(self) -> tuple[str, str]:
        """What is made of alpha-beta symmetry, and why."""
        signs = sorted({sign for _, sign in self.sectors if sign}, reverse=True)
        if self.listed:
            return "unused", "a list of determinants is stored whole"
        if not signs:
            return "unused", "the two spins differ in their strings or integrals"
        listed = " and ".join(f"{sign:+d}" for sign in signs)
        return f"packed, sign {listed}", "the two spins are alike"


def pose(
    hamiltonian: MolecularHamiltonian,
    space: Space,
    settings: Settings,
    threshold: float,
    workers: Workers,
    earlier: Subspace | None = None,
) -> Problem:
    """Check the settings and find the sectors.

    `earlier` is a subspace of the same strings, whose links are kept if its labels still hold.
    """
    settings.check(size_of(space))
    symmetry = choose_symmetry(hamiltonian, strings_of(space), settings, threshold)
    if settings.merge_irreps and symmetry.irrep is None:
        symmetry = symmetry.without_blocks()
    if earlier is not None and np.array_equal(earlier.orbsym, symmetry.orbsym):
        subspace = earlier
    else:
        subspace = subspace_of(space, symmetry.orbsym, workers)
    penalty = None
    if settings.spin_sq is not None:
        penalty = Penalty.checked(
            settings.spin_sq, settings.spin_shift, hamiltonian, subspace.nelec
        )
    irreps = subspace.irreps if symmetry.irrep is None else [symmetry.irrep]
    packed = subspace.packable and hamiltonian.restricted
    signs: tuple[Sign | None, ...] = (1, -1) if packed else (None,)
    keys = [SectorKey(irrep, sign) for irrep in irreps for sign in signs]
    sectors = {key: size for key in keys if (size := subspace.count(*key))}
    states = sum(sectors.values())
    if settings.or_fewer:
        settings = replace(settings, nroots=min(settings.nroots, states))
    _require_room(states, settings, symmetry, subspace)
    if penalty is not None:
        of_spin = {key: size for key, size in sectors.items() if key.sign == penalty.sign}
        if sum(of_spin.values()) >= settings.nroots:
            sectors = of_spin
    return Problem(hamiltonian, subspace, settings, symmetry, penalty, sectors)


def _require_room(count: int, settings: Settings, symmetry: Symmetry, subspace: Subspace) -> None:
    asked = symmetry.named(symmetry.irrep or 0)
    if not is_integer(settings.irrep):
        asked = f"the irrep of the determinant {settings.irrep}"
    if count == 0:
        holder = "the list has" if isinstance(subspace, ListSubspace) else "the strings form"
        raise ValueError(
            f"{holder} no determinant of {asked}: with orbsym={symmetry.orbsym.tolist()} "
            f"({symmetry.reason}), they have the irreps {subspace.irreps}"
        )
    if count < settings.nroots:
        raise ValueError(
            f"only {count} determinants have {asked}, which is too few for nroots={settings.nroots}"
        )
