"""The diagonal of H in a form that is cheaper to recompute than to store."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled
from fulqrum_gpu.tables.elements import SpinIntegrals, diagonal_element
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.workers import expand


class RowEnergies(NamedTuple):
    """What beta strings give to the diagonal."""

    energies: np.ndarray
    fields: np.ndarray  # (strings, 2 norb + 1): E'_pp's coefficient, its negative, and a zero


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


def row_energies(
    graph: StringGraph, spin: SpinIntegrals, coulomb: np.ndarray, strings: np.ndarray
) -> RowEnergies:
    """`coulomb[p, r]` is (pp|rr), alpha first."""
    shifted = graph.occupations[strings] - graph.reference
    return RowEnergies(string_energies(spin, graph.words[strings]), _fields(shifted, coulomb))


@compiled
def _fields(shifted: np.ndarray, coulomb: np.ndarray) -> np.ndarray:
    count, norb = shifted.shape
    fields = np.zeros((count, 2 * norb + 1))
    for i in range(count):
        for r in np.flatnonzero(shifted[i]):
            for p in range(norb):
                fields[i, p] += shifted[i, r] * coulomb[p, r]
        for p in range(norb):
            fields[i, norb + p] = -fields[i, p]
    return fields


def column_energies(graph: StringGraph, spin: SpinIntegrals, strings: np.ndarray) -> ColumnEnergies:
    """A string has one term for each orbital in which it differs from the reference."""
    shifted = graph.occupations[strings] - graph.reference
    counts = np.count_nonzero(shifted, axis=1)
    terms = np.full((counts.max(initial=0), len(strings)), 2 * graph.norb, np.int16)
    column, p = np.nonzero(shifted)
    terms[expand(counts)[1], column] = p + graph.norb * (shifted[column, p] < 0)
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
