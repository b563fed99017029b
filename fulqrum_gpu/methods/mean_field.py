"""Unrestricted Hartree-Fock within the given orbitals, and the strings of its determinant.

In localised orbitals the diagonal of H misleads: a configuration that lies high on it can gain far
more than the lowest one once its orbitals relax, as the d5-d5 one of Fe2S2 does.
"""

import heapq
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.tables.bits import leaf
from fulqrum_gpu.tables.workers import Workers

_MOST_CYCLES = 30
_TOLERANCE = 1e-4  # hartree; it shrinks with integrals that are all below 1
_LEAST_ROWS = 32  # of an exchange matrix, for one thread
_TRIED = 8  # strings among which the heaviest is sought
_UNRELAXED = (
    0.8  # a determinant with this weight in its own mean field has about the right orbitals
)
_RISES = 2  # the spin is raised until the energy has risen so often in a row
_COVERED = 0.98  # the weight at which a determinant has strings enough


class MeanField(NamedTuple):
    """One determinant of relaxed orbitals."""

    energy: float  # less the constant
    orbitals: list[np.ndarray]  # of alpha and of beta: (norb, electrons)

    def leading(self) -> tuple[float, int, int]:
        """The weight, and the alpha and the beta string, of its heaviest determinant."""
        (of_alpha, alpha), (of_beta, beta) = (
            heaviest_strings(each, _TRIED)[0] for each in self.orbitals
        )
        return of_alpha * of_beta, alpha, beta


def _occupied(string: int, norb: int) -> np.ndarray:
    return np.array([p for p in range(norb) if string >> p & 1], np.int64)


def _occupations(alpha: int, beta: int, norb: int) -> np.ndarray:
    return np.array([[string >> p & 1 for p in range(norb)] for string in (alpha, beta)], float)


def lowest_mean_field(
    hamiltonian: MolecularHamiltonian, alpha: int, beta: int, workers: Workers
) -> MeanField | None:
    """The best that is found with this determinant's electrons; None if it hardly relaxes itself.

    Unpaired electrons find their places most surely when all are parallel. So even occupations are
    relaxed at each higher spin, and the best result is brought back to the projection wanted.
    """
    norb, nelec = hamiltonian.norb, (alpha.bit_count(), beta.bit_count())
    found = [_relaxed(hamiltonian, _occupations(alpha, beta, norb), workers)]
    weight, *strings = found[0].leading()
    if weight > _UNRELAXED and strings == [alpha, beta]:
        return None
    found.append(_relaxed(hamiltonian, np.outer(nelec, np.ones(norb)) / norb, workers))
    more, fewer = max(nelec), min(nelec)
    ladder: list[MeanField] = []
    for k in range(1, min(fewer, norb - more) + 1 if hamiltonian.restricted else 0):
        even = np.outer([more + k, fewer - k], np.ones(norb)) / norb
        ladder.append(_relaxed(hamiltonian, even, workers))
        rises = np.diff([each.energy for each in ladder[-1 - _RISES :]]) > 0
        if rises.sum() == _RISES:
            break
    if ladder:
        _, *parallel = min(ladder, key=lambda each: each.energy).leading()
        flipped = _flipped(hamiltonian, _occupations(parallel[0], parallel[1], norb), nelec[0])
        found.append(_relaxed(hamiltonian, flipped, workers))
    return min(found, key=lambda each: each.energy)


def _flipped(
    hamiltonian: MolecularHamiltonian, occupations: np.ndarray, n_alpha: int
) -> np.ndarray:
    """With the open shells dealt to the two spins so that little exchange is lost between them."""
    closed, single = occupations.min(axis=0), np.flatnonzero(occupations.sum(axis=0) == 1)
    pairs = hamiltonian.pair_index[np.ix_(single, single)]
    exchange = np.abs(hamiltonian.eri_pairs[1][pairs, pairs.T])
    # The second eigenvector of a graph's Laplacian orders its nodes across its weakest cut.
    order = np.argsort(np.linalg.eigh(np.diag(exchange.sum(axis=0)) - exchange)[1][:, 1])
    flipped, count = np.array([closed, closed]), n_alpha - int(closed.sum())
    flipped[0, single[order[:count]]] = flipped[1, single[order[count:]]] = 1.0
    return flipped


def _relaxed(
    hamiltonian: MolecularHamiltonian, occupations: np.ndarray, workers: Workers
) -> MeanField:
    """Downhill from these occupations, (2, norb), by optimal damping."""
    h1, nelec = np.array(hamiltonian.h1_spin), np.rint(occupations.sum(axis=1)).astype(int)
    density = occupations[:, None] * np.eye(hamiltonian.norb)
    fock, found = h1 + _potential(hamiltonian, density, workers), []
    tolerance = hamiltonian._negligible(_TOLERANCE)
    for _ in range(_MOST_CYCLES):
        orbitals = [c[:, :n] for c, n in zip(np.linalg.eigh(fock)[1], nelec, strict=True)]
        new_density = np.array([each @ each.T for each in orbitals])
        new_fock = h1 + _potential(hamiltonian, new_density, workers)
        found.append(MeanField(float(np.vdot(h1 + new_fock, new_density)) / 2, orbitals))
        step = new_density - density
        slope, curvature = np.vdot(fock, step), np.vdot(new_fock - fock, step)
        if -slope <= tolerance:
            break
        share = -slope / curvature if curvature > -slope else 1.0
        density, fock = density + share * step, fock + share * (new_fock - fock)
    return min(found, key=lambda each: each.energy)


def _potential(
    hamiltonian: MolecularHamiltonian, density: np.ndarray, workers: Workers
) -> np.ndarray:
    """Coulomb less exchange, (2, norb, norb)."""
    pair, (aa, ab, bb) = hamiltonian.pair_index, hamiltonian.eri_pairs
    of_alpha, of_beta = (np.bincount(pair.ravel(), each.ravel()) for each in density)
    coulomb = np.array([aa @ of_alpha + ab @ of_beta, of_alpha @ ab + bb @ of_beta])
    potential = np.ascontiguousarray(coulomb[:, pair])

    def exchange(rows: range) -> None:
        for eri, own, out in zip((aa, bb), density, potential, strict=True):
            _subtract_exchange(eri, pair, own, out, rows.start, rows.stop)

    workers.map(exchange, workers.split(range(len(pair)), 1 + _LEAST_ROWS**4 // len(pair) ** 3))
    return potential


@leaf
def _subtract_exchange(
    eri: np.ndarray, pair: np.ndarray, density: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    """out[p, q] -= the sum of (ps|rq) density[r, s], for the rows [start, stop)."""
    for p in range(start, stop):
        for s in range(len(pair)):
            integrals = eri[pair[p, s]]
            for r in range(len(pair)):
                for q in range(len(pair) if density[r, s] else 0):
                    out[p, q] -= integrals[np.uint32(pair[r, q])] * density[r, s]


def heaviest_strings(orbitals: np.ndarray, count: int) -> list[tuple[float, int]]:
    """Up to `count` of one spin as (weight, string), heaviest first: the squared minors."""
    norb, electrons = orbitals.shape
    rest, first = orbitals.copy(), 0
    for _ in range(electrons):  # by pivoting, so that its minor is far from zero
        p = int(np.square(rest).sum(axis=1).argmax())
        rest -= np.outer(rest @ rest[p], rest[p]) / (rest[p] @ rest[p])
        first |= 1 << p
    waiting, seen = [(0.0, first)], {first}
    found: list[tuple[float, int]] = []
    while waiting and len(found) < count and sum(weight for weight, _ in found) < _COVERED:
        string = heapq.heappop(waiting)[1]
        occupied = _occupied(string, norb)
        weight = float(np.linalg.det(orbitals[occupied])) ** 2
        found.append((weight, string))
        # [p, k]: the weight with its k-th electron moved to p.
        weights = weight * np.square(orbitals @ np.linalg.inv(orbitals[occupied]))
        weights[occupied] = 0.0
        for at in np.argsort(-weights, axis=None, kind="stable")[:count].tolist():
            p, k = divmod(at, electrons)
            moved = string ^ 1 << int(occupied[k]) | 1 << p
            if weights[p, k] > 1e-6 * weight and moved not in seen:
                seen.add(moved)
                heapq.heappush(waiting, (-weights[p, k], moved))
    return sorted(found, reverse=True)
