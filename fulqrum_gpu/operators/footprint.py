"""What a job's tables take for each string, and what the host needs beside them."""

import math
from dataclasses import dataclass

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.devices.cpu_terms import STRIP
from fulqrum_gpu.devices.short import ShortTraits
from fulqrum_gpu.devices.simd import LANES
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.parallel.distribution import Pattern
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.tables.diagonal import varying_orbitals
from fulqrum_gpu.tables.elements import fold_reference
from fulqrum_gpu.tables.mixed import label_classes
from fulqrum_gpu.tables.sizes import PanelSample, flip_bytes, item_bytes, tile_bytes
from fulqrum_gpu.tables.symmetry import class_codes
from fulqrum_gpu.tables.workers import TASKS

_ROW_BYTES = 12  # where a stored row lies
_ORDER_BYTES = 48  # a string's index and position, and what the plan counts for it
_ADDRESS_BYTES = 24  # where a sector keeps a string's amplitudes
_LINK_BYTES, _BATCH_BYTES = 128, 4 << 20  # a link with its temporaries, and a full batch of them
_THREAD_BYTES = 1 << 19  # the scratch of a thread that hashes parents or cuts rows
_SOLVER_BYTES = 10 << 20  # the P-spaces, and the search for them in the diagonal
_LISTED_TILES = 3.0  # the CPU's mixed kernel lists a table of tiles in so many times its bytes


@dataclass(frozen=True)
class Uses:
    """Which tables a job builds."""

    hamiltonian: MolecularHamiltonian | None = None  # those of H, for these integrals
    solves: bool = False  # those of the diagonal and of S^2
    every_irrep: bool = True  # or only those of the strings that its longest vector has
    short: ShortTraits | None = None  # those of cheap products too


@dataclass(frozen=True, eq=False)
class SpinFootprint:
    """Arrays have bytes for each string."""

    panels: PanelSample | None
    mixed: np.ndarray  # the tiles of alpha, or the items of beta
    rest: np.ndarray  # S^2, the diagonal, and the rows of a storage
    groups: tuple[range, ...]  # of the strings in use


class Footprint:
    """The tables of one job, whatever its layout."""

    def __init__(self, subspace: Subspace, pattern: Pattern, found: Labels, uses: Uses) -> None:
        """`found` are the orbitals' labels by which zeros are skipped."""
        self._subspace = subspace
        self._found = found
        self._uses = uses
        hamiltonian, (alpha, beta) = uses.hamiltonian, subspace.graphs
        #: Whether the spins have the same panels, where they are cut alike.
        self.spins_alike = subspace.square and hamiltonian is not None and hamiltonian.restricted
        self.integral_bytes = 0
        short = uses.short
        #: The bytes of all forms of the panels and the integrals, over those of the FP64 form.
        self.forms = 1 + (short.itemsize / DOUBLE.itemsize if short else 0)
        self.short_scratch = short.scratch_bytes if short else 0
        tiles, items = np.zeros(len(alpha)), np.zeros(len(beta))
        if hamiltonian is not None:
            classes = label_classes(hamiltonian, alpha, beta, class_codes(subspace.orbsym, found))
            of_alpha, of_beta = np.zeros((2, len(hamiltonian.eri_pairs[1])), bool)
            for labels in classes:
                of_alpha[labels.alpha] = of_beta[labels.beta] = True
            widest = max((len(labels.alpha) for labels in classes), default=0)
            self.integral_bytes = DOUBLE.itemsize * widest * int(of_beta.sum())
            tiles = tile_bytes(alpha, of_alpha[hamiltonian.pair_index], len(classes))
            items = item_bytes(beta, of_beta[hamiltonian.pair_index], len(classes))
            tiles = tiles * (1 + (short.tile_copies if short else 0))

        by_column, by_row = np.zeros(len(alpha)), np.full(len(beta), float(_ROW_BYTES))
        if uses.solves:
            by_column += DOUBLE.itemsize + 2 * (alpha.occupations != alpha.reference).sum(1).max()
            by_row += DOUBLE.itemsize * (len(varying_orbitals(alpha)) + 2)
        if hamiltonian is None or (uses.solves and hamiltonian.restricted):
            by_column += flip_bytes(alpha, beta.plain_links > 0, alpha=True)
            by_row += flip_bytes(beta, alpha.plain_links > 0, alpha=False)

        columns, rows = pattern.column_groups, pattern.row_groups
        if not uses.every_irrep:
            columns = tuple(columns[j] for _, j in pattern.pairs)
            rows = tuple(rows[i] for i, _ in pattern.pairs)
        panels = self._panels(0, columns)
        self.alpha = _of_groups(panels, tiles, by_column, columns)
        panels = panels if self.spins_alike else self._panels(1, rows)
        self.beta = _of_groups(panels, items, by_row, rows)

    def _panels(self, spin: int, groups: tuple[range, ...]) -> PanelSample | None:
        if self._uses.hamiltonian is None:
            return None
        graphs = self._subspace.graphs
        integrals = fold_reference(self._uses.hamiltonian, *(graph.reference for graph in graphs))
        sectors = string_irreps(graphs[spin].occupations, self._found)
        rows = np.concatenate([np.arange(group.start, group.stop) for group in groups])
        return PanelSample(graphs[spin], integrals[spin], sectors, rows)

    def link_bytes(self) -> int:
        """What every rank keeps on the host about all strings."""
        subspace = self._subspace
        total = sum(graph.nbytes + _ORDER_BYTES * len(graph) for graph in set(subspace.graphs))
        if self._uses.solves:
            sectors = len(subspace.irreps) if self._uses.every_irrep else 1
            total += _ADDRESS_BYTES * sectors * sum(map(len, subspace.strings))
        return total

    def working_bytes(self, threads: int, grid: tuple[int, int], *, on_gpu: bool) -> int:
        """The host's temporaries. One thread reuses its own; with more, malloc may keep all."""
        phases = [max(self._building_bytes(threads), _SOLVER_BYTES * self._uses.solves)]
        if not on_gpu:
            phases += [self._same_spin_bytes(threads, grid), self._mixed_bytes(threads, grid)]
        return int(sum(phases) if threads > 1 else max(phases))

    def _building_bytes(self, threads: int) -> float:
        links = sum(int(graph.pair_use.links.sum()) for graph in self._subspace.graphs)
        batches = min(threads, TASKS) * min(_BATCH_BYTES, _LINK_BYTES * links)
        # A table of the mixed term is put together from those of its batches.
        largest = max(spin.mixed.sum() / len(spin.groups) for spin in (self.alpha, self.beta))
        return largest + batches + threads * _THREAD_BYTES

    def _same_spin_bytes(self, threads: int, grid: tuple[int, int]) -> float:
        """On the CPU, each thread copies a strip of the input, and sums one of the output."""
        columns, rows = (max(map(len, spin.groups)) for spin in (self.alpha, self.beta))

        def strips(height: int, across: int) -> int:
            width = LANES * math.ceil(across / (LANES * grid[0] * grid[1]))
            return 2 * DOUBLE.itemsize * height * min(width, STRIP * threads)

        return max(strips(columns, rows), strips(rows, columns))

    def _mixed_bytes(self, threads: int, grid: tuple[int, int]) -> float:
        """On the CPU, each thread lists the links of its tiles, and copies a signed row."""
        lists = _LISTED_TILES * self.alpha.mixed.sum() / len(self.alpha.groups) / grid[0]
        return lists + 2 * DOUBLE.itemsize * max(map(len, self.alpha.groups)) * threads


def _of_groups(
    panels: PanelSample | None, mixed: np.ndarray, rest: np.ndarray, groups: tuple[range, ...]
) -> SpinFootprint:
    """Without the strings of other groups, and without the links to them."""
    used = np.zeros(len(mixed))
    for group in groups:
        used[group.start : group.stop] = 1.0
    return SpinFootprint(panels, mixed * used * used.mean(), rest * used, groups)
