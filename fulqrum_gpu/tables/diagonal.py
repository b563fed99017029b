"""The diagonal of H in a form that is cheaper to recompute than to store."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import compiled
from fulqrum_gpu.tables.elements import SpinIntegrals, diagonal_element
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.workers import expand


class Diagonal(NamedTuple):
    """D[b, a] = rows[b] + columns[a] + sum over k of fields[b, terms[k, a]]."""

    rows: np.ndarray
    columns: np.ndarray
    fields: np.ndarray  # (rows, 2 norb + 1): E'_pp's coefficient, its negative, and a zero
    terms: np.ndarray  # (most terms, columns) int16


def build_diagonal(
    graphs: tuple[StringGraph, StringGraph],
    spins: tuple[SpinIntegrals, SpinIntegrals],
    coulomb: np.ndarray,
    rows: range,
    columns: range,
) -> Diagonal:
    """`coulomb[p, r]` is (pp|rr), alpha first. An entry's bits do not depend on the block."""
    norb, spans = graphs[0].norb, (columns, rows)
    alpha, beta = (
        graph.occupations[span.start : span.stop] - graph.reference
        for graph, span in zip(graphs, spans, strict=True)
    )
    energies = [
        _string_energies(spin, graph.words[span.start : span.stop])
        for spin, graph, span in zip(spins, graphs, spans, strict=True)
    ]
    field = np.zeros((len(rows), norb))
    for r in range(norb):
        field += beta[:, r, None] * coulomb[:, r]
    counts = np.count_nonzero(alpha, axis=1)
    terms = np.full((counts.max(initial=0), len(columns)), 2 * norb, np.int16)
    column, p = np.nonzero(alpha)
    terms[expand(counts)[1], column] = p + norb * (alpha[column, p] < 0)
    fields = np.hstack([field, -field, np.zeros((len(rows), 1))])
    return Diagonal(energies[1], energies[0], fields, terms)


@compiled
def diagonal_row(diagonal: Diagonal, row: int, out: np.ndarray) -> None:
    """Write D[row, :]."""
    rows, columns, fields, terms = diagonal
    field = fields[row]
    for a in range(len(out)):
        out[a] = rows[row] + columns[a]
    for k in range(len(terms)):
        for a in range(len(out)):
            out[a] += field[np.uint16(terms[k, a])]


@compiled
def diagonal_block(diagonal: Diagonal, rows: np.ndarray) -> np.ndarray:
    """D[rows, :]."""
    block = np.empty((len(rows), len(diagonal.columns)))
    for i in range(len(rows)):
        diagonal_row(diagonal, rows[i], block[i])
    return block


@compiled
def _string_energies(spin: SpinIntegrals, words: np.ndarray) -> np.ndarray:
    energies = np.empty(len(words))
    for i in range(len(words)):
        energies[i] = diagonal_element(spin, words[i, 0], words[i, 1])
    return energies
