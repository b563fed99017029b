"""The diagonal of H in a form that is cheaper to recompute than to store."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.tables.bits import compiled, int64, leaf
from fulqrum_gpu.tables.elements import SpinIntegrals, diagonal_element
from fulqrum_gpu.tables.graph import StringGraph


class RowEnergies(NamedTuple):
    """What beta strings give to the diagonal."""

    energies: np.ndarray
    fields: np.ndarray  # (strings, fields): each varying alpha orbital's term, and a zero


class ColumnEnergies(NamedTuple):
    """What alpha strings give to the diagonal."""

    energies: np.ndarray
    terms: np.ndarray  # (most terms, strings) int16


class Diagonal(NamedTuple):
    """D[b, a] = rows[b] + columns[a] + sum over k of fields[b, terms[k, a]].

    An entry's bits do not depend on which other strings are listed, nor on the device.
    """

    rows: np.ndarray
    fields: np.ndarray
    columns: np.ndarray
    terms: np.ndarray


def varying_orbitals(graph: StringGraph) -> np.ndarray:
    """Those in which some string differs from the reference, ascending."""
    return np.flatnonzero(graph.pair_use.links.diagonal())


def coulomb_matrix(hamiltonian: MolecularHamiltonian) -> np.ndarray:
    """[p, r] = (pp|rr), alpha first."""
    pairs = hamiltonian.pair_index.diagonal()
    return hamiltonian.eri_pairs[1][np.ix_(pairs, pairs)]


def row_energies(
    alpha: StringGraph,
    beta: StringGraph,
    spin: SpinIntegrals,
    coulomb: np.ndarray,
    strings: np.ndarray,
) -> RowEnergies:
    """Of some beta strings."""
    varying = varying_orbitals(alpha)
    signed = (1 - 2 * alpha.reference[varying, None]) * coulomb[varying]  # times E'_pp, where not 0
    fields = _fields(beta.occupations[strings] - beta.reference, signed)
    return RowEnergies(string_energies(spin, beta.words[strings]), fields)


@compiled
def _fields(shifted: np.ndarray, coulomb: np.ndarray) -> np.ndarray:
    fields = np.zeros((len(shifted), len(coulomb) + 1))
    for i in range(len(shifted)):
        for r in range(shifted.shape[1]):
            for p in range(len(coulomb) if shifted[i, r] else 0):
                fields[i, p] += shifted[i, r] * coulomb[p, r]
    return fields


def column_energies(graph: StringGraph, spin: SpinIntegrals, strings: np.ndarray) -> ColumnEnergies:
    """A string has one term for each orbital in which it differs from the reference."""
    varying = varying_orbitals(graph)
    differs = graph.occupations[strings] != graph.reference
    most = np.count_nonzero(differs, axis=1).max(initial=0)
    terms = np.full((most, len(strings)), len(varying), np.int16)
    _list_terms(differs, varying, terms)
    return ColumnEnergies(string_energies(spin, graph.words[strings]), terms)


@leaf
def _list_terms(differs: np.ndarray, varying: np.ndarray, terms: np.ndarray) -> None:
    for string in range(len(differs)):
        count = 0
        for field in range(len(varying)):
            if differs[string, varying[field]]:
                terms[count, string] = field
                count += 1


@compiled
def diagonal_row(diagonal: Diagonal, row: int, out: np.ndarray) -> None:
    """Write D[row, :]."""
    rows, fields, columns, terms = diagonal
    field = fields[row]
    for a in range(len(out)):
        out[a] = rows[row] + columns[a]
    for k in range(len(terms)):
        for a in range(len(out)):
            out[a] += field[np.uint16(terms[k, a])]


@compiled
def diagonal_block(diagonal: Diagonal, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """D[rows, :], infinite from column lengths[row] on."""
    block = np.empty((len(rows), len(diagonal.columns)))
    for i, row in enumerate(rows):
        diagonal_row(diagonal, row, block[i, : lengths[row]])
        block[i, lengths[row] :] = np.inf
    return block


class Lowest(NamedTuple):
    """The lowest entries so far, by value and then by key, in a heap with the highest first."""

    values: np.ndarray
    keys: np.ndarray


@compiled
def keep_lowest(
    diagonal: Diagonal,
    rows: np.ndarray,
    minima: np.ndarray,
    lengths: np.ndarray,
    keys: tuple[np.ndarray, np.ndarray],
    lowest: Lowest,
) -> None:
    """Offer it these rows, whose minima ascend. The key of D[b, a] is keys[0][b] + keys[1][a]."""
    entries = np.empty(len(diagonal.columns))
    for row in rows:
        if minima[row] > lowest.values[0]:
            return
        diagonal_row(diagonal, row, entries[: lengths[row]])
        for a in range(lengths[row]):
            if entries[a] <= lowest.values[0]:
                _offer(lowest, entries[a], keys[0][row] + keys[1][a])


@leaf
def _above(value: float, key: int, lowest: Lowest, at: int) -> bool:
    return value > lowest.values[at] or (value == lowest.values[at] and key > lowest.keys[at])


@leaf
def _offer(lowest: Lowest, value: float, key: int) -> None:
    values, keys = lowest
    at = int64(0)
    if _above(value, key, lowest, at):
        return
    while 2 * at + 1 < len(values):
        child = 2 * at + 1
        if child + 1 < len(values) and _above(values[child + 1], keys[child + 1], lowest, child):
            child += 1
        if _above(value, key, lowest, child):
            break
        values[at], keys[at] = values[child], keys[child]
        at = child
    values[at], keys[at] = value, key


@compiled
def string_energies(spin: SpinIntegrals, words: np.ndarray) -> np.ndarray:
    """<I| H_spin |I> of each string."""
    energies = np.empty(len(words))
    for i in range(len(words)):
        energies[i] = diagonal_element(spin, words[i, 0], words[i, 1])
    return energies
