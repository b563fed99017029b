"""How many bytes the tables will take, judged before they are built."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.elements import SpinIntegrals
from fulqrum_gpu.tables.graph import TILE, StringGraph
from fulqrum_gpu.tables.observables import STRETCH
from fulqrum_gpu.tables.pieces import LEAST_PIECE, row_pieces
from fulqrum_gpu.tables.workers import Workers, expand

_SAMPLED_ROWS = 48
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and keep step with no pattern of strings
_SLOT_BYTES = 38  # of a label in a tile
_EMPTY_SLOTS = 7  # in a tile's last quad, for each class
_ITEM_BYTES, _ITEM_LINK_BYTES = 16, 12
_FLIP_BYTES = 8


class _PieceBytes(NamedTuple):
    """What pieces come to in panels, with their padding.

    Fitted to the tables of molecules, of generated and of random strings, mostly to within 20%.
    """

    element: float
    piece: float
    left_element: float
    left_piece: float


_PLAIN, _MERGED = _PieceBytes(9.8, 120, 60, 45), _PieceBytes(9.0, 235, 58, 45)


class PanelSample:
    """A few rows of a same-spin matrix, cut into pieces, that stand for all the `rows`.

    So zeros count as they will in the tables, whether or not a symmetry explains them.
    """

    def __init__(
        self, graph: StringGraph, spin: SpinIntegrals, sectors: np.ndarray, rows: np.ndarray
    ) -> None:
        self._weights = np.zeros(len(graph))
        self._weights[rows] = graph.single_counts[rows] + graph.double_counts[rows] + 1
        # A row is drawn the more often, the more elements it may have.
        marks = np.arange(1, _SAMPLED_ROWS + 1) * _GOLDEN % 1 * self._weights.sum()
        drawn = np.searchsorted(np.cumsum(self._weights), marks, side="right")
        sample, times = np.unique(drawn, return_counts=True)
        self._shares = times / self._weights[sample] / _SAMPLED_ROWS
        self._pieces = row_pieces(graph, spin, sectors, sample, np.arange(len(graph)), Workers(1))
        self._known: dict[tuple[int, int, bool], float] = {}

    def row_bytes(self, parts: int, run: int, *, merged: bool) -> np.ndarray:
        """For each string. The sources are dealt to so many tables, in runs of `run`."""
        if (key := (parts, run, merged)) not in self._known:
            by_row = self._sampled_bytes(parts, run, _MERGED if merged else _PLAIN)
            self._known[key] = float(self._shares @ by_row)
        return self._known[key] * self._weights

    def _sampled_bytes(self, parts: int, run: int, cost: _PieceBytes) -> np.ndarray:
        pieces, rows = self._pieces, len(self._shares)
        keys, lengths = np.arange(len(pieces.row)), pieces.length
        if parts > 1:
            piece, place = expand(pieces.length)
            table = pieces.columns[pieces.start[piece] + place] // run % parts
            keys, lengths = np.unique(piece * parts + table, return_counts=True)
        piece, table = np.divmod(keys, parts)
        row = pieces.row[piece].astype(np.int64)
        left = ~pieces.in_clique[piece] | (lengths < LEAST_PIECE)
        sizes = np.where(left, cost.left_element * lengths, cost.element * lengths + cost.piece)
        left_rows = np.unique((row * parts + table)[left]) // parts
        return np.bincount(row, sizes, rows) + cost.left_piece * np.bincount(left_rows, None, rows)


def tile_bytes(graph: StringGraph, wanted: np.ndarray, classes: int) -> np.ndarray:
    """For each alpha string, with the links of the (norb, norb) pairs `wanted`."""
    use = graph.pair_use
    slots = use.by_tile * use.links[wanted].sum() / max(1, use.links.sum())
    slots += _EMPTY_SLOTS * np.minimum(slots, classes)
    return np.repeat(_SLOT_BYTES / TILE * slots, TILE)[: len(graph)]


def item_bytes(graph: StringGraph, wanted: np.ndarray, classes: int) -> np.ndarray:
    """For each beta string. Its diagonal links are one link, with a term of 4 bytes for each."""
    links = graph.pair_use.links * wanted
    singles = _spread(graph, links.sum() - links.trace())
    own = min(1.0, links.trace() / len(graph))
    items = np.minimum(singles + own, classes)
    return _ITEM_LINK_BYTES * (singles + own) + 4 * links.trace() / len(graph) + _ITEM_BYTES * items


def flip_bytes(graph: StringGraph, wanted: np.ndarray, *, alpha: bool) -> np.ndarray:
    """For each string, in the tables of S^2."""
    links = graph.plain_links * wanted
    heads = 4 * graph.norb**2 / STRETCH if alpha else 12
    singles = _spread(graph, links.sum() - links.trace())
    return _FLIP_BYTES * (singles + links.trace() / len(graph)) + heads


def _spread(graph: StringGraph, links: int) -> np.ndarray:
    """So many links, shared out as the strings' singles are."""
    return graph.single_counts * (links / max(1, graph.single_counts.sum()))
