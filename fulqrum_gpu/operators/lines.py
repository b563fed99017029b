"""A stored vector summed along its rows and columns, with the gaps of its determinants."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.model.words import int_from_words
from fulqrum_gpu.operators.diagonal import StoredDiagonal
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.tables.line_sums import SUMS, Gaps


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
    for number, (block, tables, stored_rows) in enumerate(diagonal.blocks()):
        rows, columns = block.rows.members(), block.columns.members()
        factors = beta.factors[rows], alpha.factors[columns]
        found = kernels.line_sums(tables, stored_rows, gaps, factors, x)
        beta.sums[:, rows] += found.rows
        alpha.sums[:, columns] += found.columns
        totals += found.rows @ factors[0]
        row = int(found.intruders.argmax())
        if found.intruders[row]:
            bits, column = divmod(int(found.intruders[row]), 1 << 32)
            places = zip(terms.graphs, (columns[column], rows[row]), strict=True)
            strings = (int_from_words(graph.words[i].view(np.uint64)) for graph, i in places)
            gap = diagonal.entry(number, row, column) - gaps.energy
            intruders.append(Intruder(float(np.uint32(bits).view(np.float32)), gap, *strings))
    return totals, intruders
