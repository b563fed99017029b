"""How much each excitation of one spin can give to the second-order energy.

The importance of the link from a string to one of its excitations is the string's weight in the
state times the excitation's *strength*, coupling^2 / gap. A strength is an estimate that holds for
all strings alike. It steers the sampling and cannot bias it, but is 0 only where the coupling is.

An excitation empties the orbitals q <= s and fills p <= r; a single has q = s and p = r.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.tables.bits import leaf
from fulqrum_gpu.tables.elements import antisymmetrized
from fulqrum_gpu.tables.room import require_room
from fulqrum_gpu.tables.workers import Workers

_ENTRY_BYTES = 6
_ROWS_AT_ONCE = 64
_OCCUPANCY_STEPS = 64
# The strings that have outside neighbours are excited ones, so their occupations are not the mean.
_FILLED = 0.9  # how surely an orbital that is full on average blocks an excitation into it
_FLUCTUATION = 0.05  # added to the variance of every occupation
_FLOOR = 0.002  # the share of every (pq|rs)^2 that counts whatever the occupations


class Strengths(NamedTuple):
    """A row for each choice of the orbitals emptied, and a column for each of those filled."""

    rows: np.ndarray  # [q, s] -> row, or -1 if no string holds both
    filled: np.ndarray  # column -> p, r; the column of p <= r is r (r + 1) / 2 + p
    values: np.ndarray  # float32, at most 1
    order: np.ndarray  # each row's columns, strongest first
    lengths: np.ndarray  # how many of them are not 0
    unit: float  # the strength, in hartree, that a value of 1 stands for


def excitation_strengths(
    hamiltonian: MolecularHamiltonian,
    found: Labels,
    spin: int,
    occupations: np.ndarray,
    occupancies: tuple[np.ndarray, np.ndarray],
    workers: Workers,
) -> Strengths:
    """Those of alpha (0) or beta (1).

    Args:
        found: the orbitals' labels; the operator drops what they forbid.
        occupations: (strings, orbitals), of this spin.
        occupancies: the state's mean occupations, alpha and beta.
    """
    # In coarse steps, so that a state's rounding cannot reorder excitations of equal strength.
    own, other = (
        np.floor(_OCCUPANCY_STEPS * occupancies[x] + 1 / np.e) / _OCCUPANCY_STEPS
        for x in (spin, 1 - spin)
    )
    levels, couplings = _singles(hamiltonian, spin, own, other)
    eri, pair = hamiltonian.eri_pairs[2 * spin], hamiltonian.pair_index
    on_site = np.abs(hamiltonian.eri_pairs[1].diagonal()[pair.diagonal()]).mean()
    least_gap = float(on_site + 0.1 * levels.std()) or 1.0
    singles = couplings / (np.maximum(levels[:, None] - levels, 0) + least_gap)
    unit = float(max(singles.max(), 4 * max(eri.max(), -eri.min()) ** 2 / least_gap)) or 1.0

    held = occupations.astype(np.float32)
    emptied = np.argwhere(np.triu(held.T @ held))
    rows = np.full((hamiltonian.norb,) * 2, -1, np.int64)
    rows[tuple(emptied.T)] = np.arange(len(emptied))
    filled = np.stack(np.tril_indices(hamiltonian.norb)[::-1], axis=1)
    shape = len(emptied), len(filled)
    require_room(_ENTRY_BYTES * shape[0] * shape[1], "the strengths of the excitations")
    values, order = np.zeros(shape, np.float32), np.empty(shape, np.int16)

    def fill(first: int) -> None:
        part = slice(first, first + _ROWS_AT_ONCE)
        integrals = eri, pair, found, levels, least_gap
        _fill(*integrals, singles, unit, emptied[part].copy(), filled, values[part])
        order[part] = np.argsort(-values[part], axis=1, kind="stable")

    workers.map(fill, range(0, len(emptied), _ROWS_AT_ONCE))
    return Strengths(rows, filled, values, order, np.count_nonzero(values, axis=1), unit)


def _singles(
    hamiltonian: MolecularHamiltonian, spin: int, own: np.ndarray, other: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The Fock matrix's diagonal, and [p, q]: the squared coupling of the single q -> p.

    That is f_pq^2, its variance over the strings, and the sum of n_s (1 - n_r) (pq|rs)^2 over the
    excitations of the other spin that can go with it.
    """
    pair, same = hamiltonian.pair_index, hamiltonian.eri_pairs[2 * spin]
    mixed = hamiltonian.eri_pairs[1].T if spin else hamiltonian.eri_pairs[1]
    coulomb = mixed[:, pair.diagonal()][pair]  # [p, q, r] = (pq|rr)
    exchanged = same[:, pair.diagonal()][pair] - same[pair[:, None, :], pair.T[None, :, :]]
    fock = hamiltonian.h1_spin[spin] + coulomb @ other + exchanged @ own

    shares = (1 - _FILLED * other[:, None]) * other + _FLOOR
    np.fill_diagonal(shares, other * (1 - other) + _FLUCTUATION)
    of_pairs = np.bincount(pair.ravel(), shares.ravel())
    couplings = fock**2 + np.einsum("ij,ij,j->i", mixed, mixed, of_pairs)[pair]
    couplings += exchanged**2 @ (own * (1 - own) + _FLUCTUATION)
    np.fill_diagonal(couplings, 0.0)
    return fock.diagonal().copy(), couplings


@leaf
def _fill(
    eri: np.ndarray,
    pair: np.ndarray,
    found: np.ndarray,
    levels: np.ndarray,
    least_gap: float,
    singles: np.ndarray,
    unit: float,
    emptied: np.ndarray,
    filled: np.ndarray,
    values: np.ndarray,
) -> None:
    for row in range(len(emptied)):
        q, s = emptied[row, 0], emptied[row, 1]
        for column in range(len(filled)):
            p, r = filled[column, 0], filled[column, 1]
            if (p == r) != (q == s) or p in (q, s) or r in (q, s):
                continue
            if q == s:
                values[row, column] = singles[p, q] / unit
            elif found[p] ^ found[r] == found[q] ^ found[s]:
                gap = max(levels[p] + levels[r] - levels[q] - levels[s], 0.0) + least_gap
                values[row, column] = antisymmetrized(eri, pair, p, r, q, s) ** 2 / (gap * unit)
