"""A stored vector summed along its rows and columns, with the gaps of its determinants."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array, VectorKernels
from fulqrum_gpu.model.words import int_from_words
from fulqrum_gpu.operators.diagonal import StoredDiagonal
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.tables.diagonal import Diagonal, diagonal_row
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.line_sums import SUMS, Gaps
from fulqrum_gpu.tables.moves import Rows


class Intruder(NamedTuple):
    """An outside determinant D whose gap <D|H|D> - <H> is negative, or below its coupling."""

    amplitude: float  # |coupling / gap|
    gap: float
    alpha: int
    beta: int


class Lines:
    """This rank's sums for the strings of one graph, by position, and the strings' factors."""

    def __init__(self, factors: np.ndarray) -> None:
        self.factors = factors
        self.sums = np.zeros((SUMS, len(factors)))


def add_line_sums(
    terms: HamiltonianTerms, storage: Storage, x: Array, gaps: Gaps, beta: Lines, alpha: Lines
) -> tuple[np.ndarray, list[Intruder]]:
    """Add this rank's share of x to the lines of both spins, which may be one object.

    Gives its totals, with both factors, and each block's worst intruder.
    """
    diagonal, kernels = StoredDiagonal(terms, storage), storage.runtime.device.vectors
    totals, intruders = np.zeros(SUMS), []
    for (block, tables, stored_rows), on_host in zip(
        diagonal.blocks(), diagonal.on_host, strict=True
    ):
        described = tables, on_host, stored_rows, block.rows.members(), block.columns.members()
        sums, found = add_block_sums(kernels, terms.graphs, *described, x, gaps, beta, alpha)
        totals += sums
        intruders += found
    return totals, intruders


def add_block_sums(
    kernels: VectorKernels,
    graphs: tuple[StringGraph, StringGraph],
    diagonal: Diagonal,
    on_host: Diagonal,
    stored_rows: Rows,
    rows: np.ndarray,
    columns: np.ndarray,
    x: Array,
    gaps: Gaps,
    beta: Lines,
    alpha: Lines,
) -> tuple[np.ndarray, list[Intruder]]:
    """The same for one block, whose strings are at the positions `rows` and `columns`."""
    factors = beta.factors[rows], alpha.factors[columns]
    found = kernels.line_sums(diagonal, stored_rows, gaps, factors, x)
    beta.sums[:, rows] += found.rows
    alpha.sums[:, columns] += found.columns
    totals, row = found.rows @ factors[0], int(found.intruders.argmax())
    if not found.intruders[row]:
        return totals, []
    bits, column = divmod(int(found.intruders[row]), 1 << 32)
    places = zip(graphs, (columns[column], rows[row]), strict=True)
    strings = (int_from_words(graph.words[i].view(np.uint64)) for graph, i in places)
    entries = np.empty(column + 1)
    diagonal_row(on_host, row, entries)
    gap = float(entries[column]) - gaps.energy
    return totals, [Intruder(float(np.uint32(bits).view(np.float32)), gap, *strings)]
