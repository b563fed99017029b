"""Tables of the mixed-spin term, sum over pq, rs of (pq|rs) E'^alpha_pq E'^beta_rs.

A label is an orbital pair. Labels of different symmetry never couple, so each class is a pass of
its own, and a class too large for shared memory is cut into several. An item is one source row with
some of its beta links in one pass. A tile is 16 consecutive output alpha strings, with the labels
that any of them uses in that pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.tables.graph import TILE, StringGraph
from fulqrum_gpu.tables.items import some_items
from fulqrum_gpu.tables.links import linking, linking_blocks
from fulqrum_gpu.tables.room import require_room
from fulqrum_gpu.tables.tiles import trace_tiles
from fulqrum_gpu.tables.workers import batches, cut_runs, expand, int32_rows, offsets

WINDOW = 0x7FFF  # source columns that a 15-bit word can name
_BATCH_INTEGRALS = 1 << 17  # that are looked at or copied in one go
_BATCH_LINKS = 1 << 17  # that are made into items in one go
_QUAD_BYTES = 584


class MixedShape(NamedTuple):
    """What a device's kernel can take."""

    shared_bytes: int
    most_links: int  # a multiple of 8
    least_links: int  # classes are cut rather than give items fewer links than this


def shared_bytes(labels: int, links: int) -> int:
    """The shared memory that the CUDA kernel needs for an item's coefficients."""
    return 8 * labels * (links | 8)


class Couplings(NamedTuple):
    """The integrals by pass."""

    passes: np.ndarray  # (n, 2): first column of `integrals`, labels (a multiple of 4)
    integrals: np.ndarray  # [beta label, place of the alpha label in their class]
    most_labels: int
    most_links: int


class Tiles(NamedTuple):
    """A step is 4 labels, and a quad 4 steps. Lane 4g + t reads label t of strings g and g + 8."""

    spans: np.ndarray  # (passes, tiles, 2): first quad, steps
    labels: np.ndarray  # (quads + 1, t, step) uint32: label in the pass | window << 16
    words: np.ndarray  # (quads + 1, lane, step, 2) uint16: (window's column + 1) << 1 | odd, or 0
    ends: np.ndarray  # (quads + 1, 2): its tile, and the steps from its start to the tile's end


class Items(NamedTuple):
    """A link's coefficient is a sum of terms: one, or all E'_rr for the row's link to itself."""

    heads: np.ndarray  # (n, 4): source row, pass, first link, links
    rows: np.ndarray  # link -> output row
    term_starts: np.ndarray
    terms: np.ndarray  # beta label << 1 | odd


class LabelClass(NamedTuple):
    """The labels of one symmetry that each spin has links for, and that couple to the other's."""

    value: int
    alpha: np.ndarray
    beta: np.ndarray


def label_classes(
    hamiltonian: MolecularHamiltonian, alpha: StringGraph, beta: StringGraph, codes: np.ndarray
) -> list[LabelClass]:
    """Those that are not empty. The class of the orbital pair pq is codes[p] ^ codes[q]."""
    pair, eri = hamiltonian.pair_index, hamiltonian.eri_pairs[1]
    used_a, used_b = np.full((2, len(eri)), -1)  # a label's class, if it has links
    for used, graph in ((used_a, alpha), (used_b, beta)):
        linked = graph.pair_use.links > 0
        used[pair[linked]] = (codes[:, None] ^ codes)[linked]
    classes = []
    for value in np.intersect1d(used_a[used_a >= 0], used_b).tolist():
        a, of_class = np.flatnonzero(used_a == value), used_b == value
        coupled_a, coupled_b = np.zeros((2, len(eri)), bool)
        for some in _row_batches(len(a), eri):
            coupled = (eri[a[some]] != 0) & of_class
            coupled_a[a[some]] = coupled.any(axis=1)
            coupled_b |= coupled.any(axis=0)
        if coupled_a.any():
            classes.append(LabelClass(value, np.flatnonzero(coupled_a), np.flatnonzero(coupled_b)))
    return classes


def _row_batches(count: int, eri: np.ndarray) -> list[slice]:
    step = max(1, _BATCH_INTEGRALS // len(eri))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class MixedLayout:
    """The assignment of labels to passes, shared by the tables of all blocks."""

    def __init__(
        self,
        hamiltonian: MolecularHamiltonian,
        alpha: StringGraph,
        beta: StringGraph,
        codes: np.ndarray,
        shape_for: Callable[[float], MixedShape],
    ) -> None:
        """The class of the orbital pair pq is codes[p] ^ codes[q]."""
        self._alpha, self._beta, self._pair = alpha, beta, hamiltonian.pair_index
        eri = hamiltonian.eri_pairs[1]
        self._class = np.empty(len(eri), np.int64)
        self._class[self._pair] = codes[:, None] ^ codes
        self._classes = int(self._class.max()) + 1
        classes = label_classes(hamiltonian, alpha, beta, codes)
        widest = 4 * -(-max((len(a) for _, a, _ in classes), default=1) // 4)
        shape = shape_for((float(beta.single_counts.mean()) + 1) / max(1, len(classes)))
        links = shape.most_links
        while links > shape.least_links and shared_bytes(widest, links) > shape.shared_bytes:
            links -= 8
        room = shape.shared_bytes // shared_bytes(4, links) * 4

        integrals = np.zeros((sum(len(b) for _, _, b in classes), widest))
        self._pass, self._slot, self._beta_row = np.full((3, len(eri)), -1)
        self._class_passes = np.zeros((self._classes, 2), np.int64)  # first pass, passes
        passes: list[tuple[int, int]] = []
        for value, a, b in classes:
            self._beta_row[b] = self._beta_row.max() + 1 + np.arange(len(b))
            for some in _row_batches(len(a), eri):
                integrals[self._beta_row[b], some] = eri[a[some]][:, b].T
            _, firsts, sizes = cut_runs(np.array([0, len(a)]), room, 4)
            part, self._slot[a] = expand(sizes)
            self._pass[a] = len(passes) + part
            self._class_passes[value] = len(passes), len(sizes)
            passes += zip(firsts, -(-sizes // 4) * 4, strict=True)
        table = np.array(passes, np.int32).reshape(-1, 2)
        self.couplings = Couplings(table, integrals, int(table[:, 1].max(initial=4)), links)

    def off_diagonal(self, factor: float) -> Couplings:
        """The couplings times `factor`, without the (pp|rr), which only add to the diagonal."""
        integrals, own = factor * self.couplings.integrals, self._pair.diagonal()
        alpha, beta = own[self._pass[own] >= 0], own[self._beta_row[own] >= 0]
        columns = self.couplings.passes[self._pass[alpha], 0] + self._slot[alpha]
        integrals[np.ix_(self._beta_row[beta], columns)] = 0.0
        return self.couplings._replace(integrals=integrals)

    def tiles(self, blocks: Sequence[np.ndarray], sources: np.ndarray) -> Tiles:
        """The alpha links from `sources` to the output columns, which are listed by block.

        The links of one pass must all end in one block, since each block's columns count from 0.
        """
        shape = (len(self.couplings.passes), -(-max(map(len, blocks)) // TILE))
        wanted = self._pass[self._pair] >= 0
        links = linking_blocks(self._alpha, blocks, sources, wanted, shifted=True)
        of_pairs = self._pass[self._pair], self._slot[self._pair]
        given = links, *of_pairs, self.couplings.most_labels, WINDOW, -(-len(sources) // WINDOW)
        spans = np.zeros((*shape, 2), np.int32)
        trace_tiles(*given, spans, *_blank_quads(0))
        steps = spans[..., 1].ravel()
        first_quad = offsets(-(-steps // 4))
        require_room(_QUAD_BYTES * int(first_quad[-1]), "a table of the mixed-spin term")
        spans = int32_rows(first_quad[:-1], steps).reshape(spans.shape)
        labels, words = _blank_quads(first_quad[-1] + 1)
        trace_tiles(*given, spans, labels, words)
        group, place = expand(np.diff(first_quad))
        ends = np.zeros((len(labels), 2), np.int32)
        ends[:-1, 0], ends[:-1, 1] = group % shape[1], steps[group] - 4 * place
        return Tiles(spans, labels, words, ends)

    def items(self, rows: np.ndarray, sources: np.ndarray) -> Items:
        """The beta links from `sources` to the output `rows`."""
        labels = np.ascontiguousarray(self._pair.T)
        links = linking(self._beta, sources, rows, self._beta_row[labels] >= 0, shifted=True)
        given = links, self._class[labels], self._beta_row[labels], self._class_passes
        bounds = self._beta.single_counts[sources] + self._beta.norb
        parts = [(np.empty((0, 4), np.int32), *np.empty((3, 0), np.int32))]
        n_links = n_terms = 0
        for batch in batches(bounds, _BATCH_LINKS):
            span = batch.start, batch.stop, int(bounds[batch].sum())
            parts.append(some_items(*given, self.couplings.most_links, span, (n_links, n_terms)))
            n_links += len(parts[-1][1])
            n_terms += len(parts[-1][3])
        heads, outputs, term_starts, terms = map(np.concatenate, zip(*parts, strict=True))
        return Items(heads, outputs, np.append(term_starts, int32_rows(np.array([n_terms]))), terms)


def _blank_quads(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `labels` and `words` of so many quads without links."""
    labels = np.empty((count, 4, 4), np.uint32)
    labels[:] = np.arange(4)[:, None]
    return labels, np.zeros((count, 32, 4, 2), np.uint16)
