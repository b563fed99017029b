"""The P-space: a dense solve on an irrep's determinants of lowest diagonal.

Its eigenvectors are the start of a solve, and it makes the preconditioner exact where that matters.
"""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Array
from fulqrum_gpu.methods.penalty import Penalty
from fulqrum_gpu.methods.problem import Problem, SectorKey
from fulqrum_gpu.model.memory import available_host_bytes, require_host_bytes
from fulqrum_gpu.operators.kinds import AnyStorage, AnyTerms, diagonal_on, storage_on
from fulqrum_gpu.operators.spin import spin_constant
from fulqrum_gpu.parallel.distribution import Sign
from fulqrum_gpu.tables.dense import dense_matrices
from fulqrum_gpu.tables.workers import limiting_blas

#: Its determinants; half as many for each of several irreps, or for all that are merged.
SIZE = 500
_LEAST_GAP = 0.01  # in the preconditioner's denominators, as a share of the P-space's spectrum
_THREADED_SIZE = 1000  # below it BLAS threads gain nothing, and may wait on each other
_MANY_ROOTS = 30  # here a solver's dense steps take half of its time, on a small space


def too_small_to_iterate(dimension: int, nroots: int) -> bool:
    """Whether a solver's basis would take up most of the space."""
    return dimension <= 4 * nroots + 12


class Spectrum(NamedTuple):
    """A sector's eigenstates within the P-space, in the stored form; there may be none."""

    rows: np.ndarray  # the determinants, by position
    columns: np.ndarray
    values: np.ndarray  # ascending
    vectors: np.ndarray  # in columns


class Scale(NamedTuple):
    """Of the values in all sectors' P-spaces."""

    lowest: float
    middle: float
    least_gap: float

    @classmethod
    def of(cls, spectra: Collection[Spectrum]) -> "Scale":
        """At least one spectrum has a value."""
        levels = np.sort(np.concatenate([spectrum.values for spectrum in spectra]))
        spread = np.ptp(levels)
        least_gap = _LEAST_GAP * spread if spread > 1e-9 * abs(levels[0]) else _LEAST_GAP
        return cls(levels[0], levels[len(levels) // 2], least_gap)


def solve_pspaces(
    problem: Problem, terms: AnyTerms, *, here: bool = False
) -> tuple[dict[SectorKey, Spectrum], Scale]:
    """Collective. Every sector's spectrum, which is the same on any grid.

    `here` keeps the dense solves in this thread, for when the others are busy.
    """
    runtime = terms.tiling.runtime
    sizes = runtime.team.broadcast(_sizes(problem) if runtime.team.rank == 0 else None)
    sign: Sign | None = None if problem.largest.sign is None else 1
    pending = []
    with limiting_blas(1 if max(sizes.values()) <= _THREADED_SIZE else runtime.workers.count):
        for irrep, size in sizes.items():
            chosen = _determinants(terms, storage_on(terms, irrep, sign), size)
            if runtime.team.rank == 0:
                solve = partial(_spectra, problem, terms, irrep, *chosen)
                pending.append(solve if here or size > SIZE else runtime.workers.begin(solve))
        spectra = {key: spectrum for result in pending for key, spectrum in result().items()}
    spectra = runtime.team.broadcast(spectra)
    return {key: spectra[key] for key in problem.sectors}, Scale.of(spectra.values())


def _sizes(problem: Problem) -> dict[int, int]:
    """How many determinants each irrep's P-space has."""
    nroots = problem.settings.nroots
    irreps = list(dict.fromkeys(key.irrep for key in problem.sectors))
    wholes = {irrep: problem.subspace.count(irrep) for irrep in irreps}
    for_wholes = dense_bytes(problem, wholes.values())
    if _dense_is_cheaper(problem) and for_wholes <= available_host_bytes() / 2:
        return wholes
    few = len(irreps) * problem.symmetry.merged == 1 or problem.subspace.dimension <= SIZE
    sizes = dict.fromkeys(irreps, max(SIZE if few else SIZE // 2, 4 * nroots))
    for irrep, size in sizes.items():
        if problem.subspace.dimension <= size or too_small_to_iterate(wholes[irrep] // 2, nroots):
            sizes[irrep] = wholes[irrep]
    if (most := max(sizes.values())) > SIZE:
        needed = dense_bytes(problem, sizes.values())
        require_host_bytes(needed, f"a dense solve on {most} determinants")
    return sizes


def _dense_is_cheaper(problem: Problem) -> bool:
    """Whether diagonalising every sector whole costs less than iterating for the roots.

    In units of a dense solve's n^3, each further root takes about as long as one P-space does, for
    five digits. With many roots, the solver's own dense steps come to outweigh that.
    """
    nroots, digits = problem.settings.nroots, max(1.0, -math.log10(problem.settings.tol))
    iterating = SIZE**3 * (nroots - 1) * (1 + (nroots / _MANY_ROOTS) ** 2) * digits / 5
    dense = sum(dimension**3 for dimension in problem.sectors.values())
    return problem.settings.solver == "auto" and dense <= iterating


def dense_bytes(problem: Problem, sizes: Collection[int]) -> int:
    """Rank 0's peak for P-spaces of so many determinants, one for each irrep."""
    packed = problem.largest.sign is not None
    *others, largest = sorted(size**2 for size in sizes)
    # In matrices of that size: H with S^2, or H with LAPACK's copy, work and eigenvectors.
    matrices = max(4 if problem.penalty else 2, 2.75 if packed else 5)
    return int(DOUBLE.itemsize * (matrices * largest + sum(others) / (2 if packed else 1)))


def _spectra(
    problem: Problem, terms: AnyTerms, irrep: int, rows: np.ndarray, columns: np.ndarray
) -> dict[SectorKey, Spectrum]:
    matrix = _matrix(terms, problem.penalty, rows, columns)
    signs: Sequence[Sign | None] = (None,) if problem.largest.sign is None else (1, -1)
    # With the sign -1 alone, only determinants that are their own image may be left.
    if (rows != columns).any():
        signs = [sign for sign in signs if (irrep, sign) in problem.sectors]
    solve = partial(_spectrum, matrix, rows, columns)
    side_by_side = len(matrix) <= SIZE + 1  # larger ones would double the peak of memory
    spectra = terms.tiling.runtime.workers.map(solve, signs) if side_by_side else map(solve, signs)
    return {SectorKey(irrep, sign): found for sign, found in zip(signs, spectra, strict=True)}


def _determinants(terms: AnyTerms, storage: AnyStorage, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Their rows and columns, ascending. Where the storage is packed, each comes with its image."""
    rows, columns = diagonal_on(terms, storage).lowest(size)
    n_alpha = len(storage.subspace.alpha)
    if storage.sign is None:
        return np.divmod(np.sort(rows * n_alpha + columns), n_alpha)
    kept = np.searchsorted(np.cumsum(np.where(rows == columns, 1, 2)), size) + 1
    rows, columns = rows[:kept], columns[:kept]
    return np.divmod(np.union1d(rows * n_alpha + columns, columns * n_alpha + rows), n_alpha)


def _matrix(
    terms: AnyTerms, penalty: Penalty | None, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    subspace = terms.tiling.subspace
    alpha, beta = subspace.graphs
    matrix, flips = dense_matrices(
        terms.spins,
        terms.hamiltonian.eri_pairs[1],
        (alpha.words[columns], beta.words[rows]),
        (alpha.occupations[columns] - alpha.reference, beta.occupations[rows] - beta.reference),
    )
    if penalty:
        excess = (spin_constant(subspace.nelec) - penalty.value) * np.eye(len(flips)) - flips
        matrix += penalty.shift * (excess @ excess if penalty.squared else excess)
    if not np.isfinite(matrix).all():
        raise FloatingPointError("the Hamiltonian holds non-finite numbers (overflow)")
    return matrix


def _spectrum(
    matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray, sign: Sign | None
) -> Spectrum:
    if sign is not None:
        lower = np.flatnonzero(columns <= rows if sign == 1 else columns < rows)
        upper = np.lexsort((rows, columns))[lower]
        weights = np.where(lower == upper, np.sqrt(0.5), 1.0)
        folded = matrix[np.ix_(lower, lower)] + sign * matrix[np.ix_(lower, upper)]
        matrix = np.outer(weights, weights) * folded
        rows, columns = rows[lower], columns[lower]
    return Spectrum(rows, columns, *np.linalg.eigh(matrix))


class PSpace:
    """A spectrum, placed in the vectors of a storage. All methods are collective."""

    def __init__(
        self, terms: AnyTerms, storage: AnyStorage, spectrum: Spectrum, scale: Scale
    ) -> None:
        self.spectrum = spectrum
        self.values = spectrum.values
        self.vectors = spectrum.vectors
        self.scale = scale
        #: Whether it is the whole sector, so that its states are exact.
        self.complete = len(self.values) == storage.dimension
        self.diagonal = diagonal_on(terms, storage)
        self._runtime = storage.runtime
        places = storage.places(spectrum.rows, spectrum.columns)
        self._mine = places >= 0
        self._places = storage.runtime.device.upload(places[self._mine])

    def read(self, x: Array) -> np.ndarray:
        """The vector's entries on the P-space."""
        values = np.zeros(len(self._mine))
        values[self._mine] = self._runtime.device.vectors.take(x, self._places)
        return self._runtime.team.sum(values)

    def write(self, values: np.ndarray, x: Array) -> None:
        """Set those entries."""
        self._runtime.device.vectors.put(x, self._places, values[self._mine])

    def write_state(self, number: int, x: Array) -> None:
        """x = one of its eigenvectors, or 0 if it has too few."""
        self._runtime.device.zero(x)
        if number < len(self.values):
            self.write(self.vectors[:, number], x)

    def precondition(self, x: Array, out: Array, shift: float) -> None:
        """out = |H - shift|^-1 x, with H exact on the P-space and diagonal elsewhere.

        Taken in magnitude it is positive definite, so each step lowers the energy, and an admixture
        of a lower state grows instead of being projected away.
        """
        gaps = np.maximum(np.abs(self.values - shift), self.scale.least_gap)
        inside = self.vectors @ (self.read(x) @ self.vectors / gaps)
        self.diagonal.divide(x, out, shift, self.scale.least_gap)
        self.write(inside, out)
