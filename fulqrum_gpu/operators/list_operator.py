"""H and S^2 on a list of determinants: by its own kernels, or by the product's with a mask."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Array, table_bytes
from fulqrum_gpu.devices.lists import DENSITY, PRODUCT, Sides
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.operators.list_diagonal import ListDiagonal, closed_shells
from fulqrum_gpu.operators.list_tables import ListTables, Reader
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.spin import spin_constant
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.parallel.program import Program
from fulqrum_gpu.parallel.schedule import TERMS, Term, Visit
from fulqrum_gpu.parallel.visits import visits_schedule
from fulqrum_gpu.spaces.list_storage import ListStorage
from fulqrum_gpu.spaces.listing import Listing
from fulqrum_gpu.spaces.tiling import Forecast
from fulqrum_gpu.tables.diagonal import Diagonal, column_energies, coulomb_matrix, row_energies
from fulqrum_gpu.tables.elements import fold_reference
from fulqrum_gpu.tables.symmetry import class_codes


class ListTerms:
    """Everything that depends on the integrals. All storages of a listing share it.

    `found` are the orbitals' labels under all the symmetry that the integrals have.
    """

    def __init__(self, tiling: Listing, hamiltonian: MolecularHamiltonian, found: Labels) -> None:
        self.tiling = tiling
        self.hamiltonian = hamiltonian
        self.found = found
        self.graphs = alpha, beta = tiling.subspace.graphs
        self.spins = fold_reference(hamiltonian, alpha.reference, beta.reference)
        codes = class_codes(tiling.subspace.orbsym, found)
        self.links = ListTables(tiling, hamiltonian.pair_index, codes, found, self.spins)
        self.masked = HamiltonianTerms(tiling.mask, hamiltonian, found) if tiling.mask else None
        self._storages: dict[int | None, ListStorage] = {}
        self._diagonals: dict[int | None, ListDiagonal] = {}

    def record(self) -> dict[str, object]:
        """What was made of the integrals' symmetry, safe for JSON."""
        return self.masked.record() if self.masked else {"orbital_symmetries": self.found.tolist()}

    def clear(self) -> None:
        """Forget the tables, and all else that can be made again."""
        self.links.clear()
        if self.masked:
            self.masked.clear()
        self._diagonals.clear()
        vars(self).pop("integrals", None)
        vars(self).pop("_energies", None)
        for storage in self._storages.values():
            storage.release()

    def storage(self, irrep: int | None) -> ListStorage:
        """The one storage of this irrep."""
        if irrep not in self._storages:
            self._storages[irrep] = ListStorage(self.tiling, irrep)
        return self._storages[irrep]

    def diagonal(self, storage: ListStorage) -> ListDiagonal:
        """D on a storage."""
        if storage.irrep not in self._diagonals:
            self._diagonals[storage.irrep] = ListDiagonal(self._energies, storage)
        return self._diagonals[storage.irrep]

    def operator(self, storage: ListStorage) -> "ListOperator":
        """H on a storage."""
        return (MaskedOperator if self.masked else ListedOperator)(self, storage)

    @cached_property
    def _energies(self) -> Diagonal:
        (alpha, beta), coulomb = self.graphs, coulomb_matrix(self.hamiltonian)
        down = row_energies(alpha, beta, self.spins[1], coulomb, np.arange(len(beta)))
        return Diagonal(*down, *column_energies(alpha, self.spins[0], np.arange(len(alpha))))

    @cached_property
    def integrals(self) -> Array:
        """[rs, pq]: the mixed term's (pq|rs), on the device."""
        return self.tiling.runtime.device.upload(self.hamiltonian.eri_pairs[1].T.copy())

    def held_bytes(self) -> int:
        """What it and its storages have put on the device, beside the tables of links."""
        held = sum(diagonal.on_device.nbytes for diagonal in self._diagonals.values())
        if self.masked:
            return held + sum(DOUBLE.itemsize * each.size for each in self._storages.values())
        rows = sum(table_bytes(storage.table) for storage in self._storages.values())
        return held + rows + self.hamiltonian.eri_pairs[1].nbytes


class ListOperator(ABC):
    """Within one storage, with the methods of `Operator`. Those on vectors are collective."""

    def __init__(self, terms: ListTerms, source: ListStorage) -> None:
        self.terms = terms
        self.source = source

    @abstractmethod
    def begin_tables(self) -> None:
        """Start building its tables in the background."""

    @abstractmethod
    def build_tables(self) -> None:
        """Build its tables now."""

    def close(self) -> None:
        """Free what it holds on the device."""
        self.terms.clear()
        vars(self).pop("_closed_shells", None)
        if self.source.tiling.mask:
            self.source.tiling.mask.tables.clear()

    def apply(self, x: Array, y: Array) -> None:
        """y = H x."""
        self.apply_with_spin(x, y, 0.0, 0.0)

    @abstractmethod
    def apply_with_spin(self, x: Array, y: Array, scale: float, offset: float) -> None:
        """y = (H + scale (S^2 - offset)) x."""

    @abstractmethod
    def add_spin_square(self, x: Array, y: Array, scale: float, offset: float) -> None:
        """y += scale (S^2 - offset) x, with S^2 projected on the list."""

    @abstractmethod
    def _working(self) -> dict[str, int]:
        """The bytes of a product's exchange, tables and scratch."""

    @abstractmethod
    def pending_bytes(self) -> int:
        """What a product has still to allocate, beside its vectors."""

    def memory(self, vectors: float) -> dict[str, int]:
        """This rank's bytes on its device at the peak of a product, with so many vectors held."""
        memory, beside = (
            self._working(),
            self.source.tiling.forecast if self._on_cpu else Forecast(),
        )
        memory["tables"] += self.terms.held_bytes() + beside.links
        memory["scratch"] += beside.working
        return {"vectors": int(DOUBLE.itemsize * vectors * self.source.size), **memory}

    def host_bytes(self, vectors: float) -> int:
        """This rank's peak on the host. A GPU's tables are built there, and wait to be uploaded."""
        memory, forecast = self.memory(vectors), self.source.tiling.forecast
        if self._on_cpu:
            return sum(memory.values())
        return memory["tables"] + forecast.links + forecast.working

    def expected_bytes(self) -> int:
        """About what else the device needs: tables yet to be built, and the CPU's scratch."""
        forecast, held = self.source.tiling.forecast, self._working()["tables"]
        missing = max(0, forecast.tables - held - self.terms.held_bytes())
        return missing + forecast.working * self._on_cpu

    @property
    def _on_cpu(self) -> bool:
        return self.source.runtime.device.name == "cpu"


@dataclass(frozen=True)
class Visits:
    """What a schedule of visits applies to one storage. For DENSITY, y is the state that seeks."""

    tables: ListTables
    storage: ListStorage
    mode: int
    integrals: Array
    flip: float = 0.0
    reader: Reader | None = None

    def visit(self, step: Visit, their_x: Array, their_y: Array, x: Array, y: Array) -> None:
        storage, seeking = self.storage, y if self.mode == DENSITY else x
        held = their_x, their_y, storage.firsts[step.origin]
        sides = Sides(self.mode, *held, seeking, y, storage.first)
        if step.term == "mixed":
            self.tables.mixed(storage, step, sides, self.integrals, self.flip)
        else:
            self.tables.same_spin(storage, step, sides, self.reader)


def visits_program(storage: ListStorage, terms: tuple[Term, ...], *, returning: bool) -> Program:
    """This rank's steps for these terms."""
    runtime = storage.runtime
    schedule = visits_schedule(storage.sizes, runtime.team.rank, terms, returning=returning)
    return Program(schedule, runtime.device)


class ListedOperator(ListOperator):
    """Each determinant follows its strings' links, and looks their ends up in the list."""

    @cached_property
    def program(self) -> Program:
        """The steps of a product."""
        return visits_program(self.source, TERMS, returning=True)

    @cached_property
    def _spin_program(self) -> Program:
        return visits_program(self.source, ("mixed",), returning=True)

    @cached_property
    def _closed_shells(self) -> Array:
        return self.source.runtime.device.upload(closed_shells(self.source))

    def begin_tables(self) -> None:
        self.terms.links.begin(self.program.schedule)

    def build_tables(self) -> None:
        self.begin_tables()
        self.terms.diagonal(self.source)
        self.terms.links.build(self.source, self.program.schedule)

    def apply_with_spin(self, x: Array, y: Array, scale: float, offset: float) -> None:
        self.source.runtime.device.zero(y)
        self._add_diagonal(self.terms.diagonal(self.source).on_device, x, y, scale, offset)
        self._run(self.program, self.terms.integrals, x, y, scale)

    def add_spin_square(self, x: Array, y: Array, scale: float, offset: float) -> None:
        device = self.source.runtime.device
        self._add_diagonal(device.empty(0), x, y, scale, offset)
        self._run(self._spin_program, device.empty(0, 0), x, y, scale)

    def _add_diagonal(
        self, energies: Array, x: Array, y: Array, scale: float, offset: float
    ) -> None:
        """That of S^2 is S_z (S_z + 1) + n_beta, less the closed shells."""
        device = self.source.runtime.device
        closed = self._closed_shells if scale else device.empty(0, dtype=np.uint8)
        constant = scale * (spin_constant(self.source.subspace.nelec) - offset)
        device.lists.diagonal(energies, closed, constant, -scale, x, y)

    def _run(self, program: Program, integrals: Array, x: Array, y: Array, scale: float) -> None:
        visits = Visits(self.terms.links, self.source, PRODUCT, integrals, -scale)
        self.source.runtime.executor.run(program, x, y, visits)

    def _working(self) -> dict[str, int]:
        exchange = DOUBLE.itemsize * sum(self.program.buffer_sizes.values())
        return {"exchange": exchange, "tables": self.terms.links.nbytes, "scratch": 0}

    def pending_bytes(self) -> int:
        return self.source.runtime.executor.pending_bytes(self.program, DOUBLE)


class MaskedOperator(ListOperator):
    """A vector is padded with zeros to the product of the strings, and its product cut back."""

    @cached_property
    def _product(self) -> Operator:
        assert self.terms.masked is not None
        return Operator(self.terms.masked, self.source.in_product[0])

    def begin_tables(self) -> None:
        self._product.begin_tables()

    def build_tables(self) -> None:
        self._product.build_tables()

    def apply_with_spin(self, x: Array, y: Array, scale: float, offset: float) -> None:
        padded, out = self.source.padded(x), self._product.source.empty()
        if scale:
            self._product.apply_with_spin(padded, out, scale, offset)
        else:
            self._product.apply(padded, out)
        del padded
        y[...] = out[self.source.in_product[1]]

    def add_spin_square(self, x: Array, y: Array, scale: float, offset: float) -> None:
        out = self.source.padded(y)
        self._product.add_spin_square(self.source.padded(x), out, scale, offset)
        y[...] = out[self.source.in_product[1]]

    def _working(self) -> dict[str, int]:
        memory = self._product.memory(2)
        memory["scratch"] += memory.pop("vectors")
        return memory

    def pending_bytes(self) -> int:
        return self._product.pending_bytes() + 2 * DOUBLE.itemsize * self._product.source.size
