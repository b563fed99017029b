"""Parts of a state on the host, named by string indices: the form of guesses and files."""

from typing import Literal, NamedTuple

import numpy as np


class Chunk(NamedTuple):
    """Stored amplitudes: for beta string rows[i], those of the first lengths[i] of `columns`.

    Strings are numbered in ascending order, and lengths never fall. With a sign, an amplitude also
    stands for its mirror image, which is sign times it, and is then stored times sqrt(2).
    """

    rows: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray
    values: np.ndarray
    sign: Literal[1, -1] | None

    @classmethod
    def of_matrix(cls, rows: range, columns: range, matrix: np.ndarray) -> "Chunk":
        """A plain [beta, alpha] rectangle."""
        down, across = np.arange(rows.start, rows.stop), np.arange(columns.start, columns.stop)
        return cls(down, across, np.full(len(rows), len(columns)), np.ravel(matrix), None)


class ListChunk(NamedTuple):
    """Of a list of determinants: beta string rows[i] has the next lengths[i] columns and values."""

    rows: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray
    values: np.ndarray


AnyChunk = Chunk | ListChunk
