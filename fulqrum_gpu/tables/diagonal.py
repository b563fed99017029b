"""The diagonal of H in a form that is cheaper to recompute than to store."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled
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


def row_energies(
    alpha: StringGraph,
    beta: StringGraph,
    spin: SpinIntegrals,
    coulomb: np.ndarray,
    strings: np.ndarray,
) -> RowEnergies:
    """Of some beta strings. `coulomb[p, r]` is (pp|rr), alpha first."""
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
    counts = np.zeros(len(strings), np.int64)
    for field, p in enumerate(varying):
        columns = np.flatnonzero(differs[:, p])
        terms[counts[columns], columns] = field
        counts[columns] += 1
    return ColumnEnergies(string_energies(spin, graph.words[strings]), terms)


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


@compiled
def string_energies(spin: SpinIntegrals, words: np.ndarray) -> np.ndarray:
    """<I| H_spin |I> of each string."""
    energies = np.empty(len(words))
    for i in range(len(words)):
        energies[i] = diagonal_element(spin, words[i, 0], words[i, 1])
    return energies
