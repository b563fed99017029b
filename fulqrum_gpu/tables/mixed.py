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
from fulqrum_gpu.tables.links import Links, link_batches, links_into_blocks
from fulqrum_gpu.tables.room import require_room
from fulqrum_gpu.tables.workers import cut_runs, expand, int32_rows, offsets, runs

WINDOW = 0x7FFF  # source columns that a 15-bit word can name
_BATCH_INTEGRALS = 1 << 17  # that are looked at or copied in one go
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


class _SomeTiles(NamedTuple):
    """Those of one batch of links."""

    groups: np.ndarray  # pass x tiles + tile, ascending
    steps: np.ndarray  # of each group
    labels: np.ndarray  # as in `Tiles`, group after group
    words: np.ndarray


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


def _deal(columns: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The t and step of each label, from the ascending 4 x its tile + the label modulo 4.

    Labels that differ modulo 4 lie in different banks of shared memory. So each takes that t while
    there is room, and the rest fill the tile's gaps, from its last step back.
    """
    counts, room = np.bincount(columns, minlength=4 * len(steps)), np.repeat(steps, 4)
    t, step = columns & 3, expand(counts)[1]
    extra = np.flatnonzero(step >= room[columns])
    gap, back = expand(np.maximum(room - counts, 0))
    order, tile = np.lexsort((back, gap >> 2)), columns[extra] >> 2
    taken = order[np.searchsorted(gap >> 2, tile) + expand(np.bincount(tile))[1]]
    t[extra], step[extra] = gap[taken] & 3, steps[tile] - 1 - back[taken]
    return t, step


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
        batches = links_into_blocks(self._alpha, blocks, sources, wanted, shifted=True)
        parts = [self._some_tiles(links, shape[1]) for links in batches]
        steps = np.zeros(shape[0] * shape[1], np.int64)
        for part in parts:
            steps[part.groups] = part.steps
        first_quad = offsets(-(-steps // 4))
        require_room(_QUAD_BYTES * int(first_quad[-1]), "a table of the mixed-spin term")
        labels, words = _blank_quads(first_quad[-1] + 1)
        while parts:
            part = parts.pop()
            group, place = expand(-(-part.steps // 4))
            quads = first_quad[part.groups[group]] + place
            labels[quads], words[quads] = part.labels, part.words
        group, place = expand(np.diff(first_quad))
        ends = np.pad(int32_rows(group % shape[1], steps[group] - 4 * place), ((0, 1), (0, 0)))
        return Tiles(int32_rows(first_quad[:-1], steps).reshape(*shape, 2), labels, words, ends)

    def _some_tiles(self, links: Links, n_tiles: int) -> _SomeTiles:
        """`links` are all those of some whole tiles."""
        row, other, label = links.row, links.other, self._pair[links.p, links.q]
        slot = self._slot[label]
        group = self._pass[label] * n_tiles + row // TILE
        keys, entry = np.unique(
            group << 34 | (slot & 3) << 32 | other // WINDOW << 16 | slot, return_inverse=True
        )
        starts = runs(keys >> 34)
        counts = np.diff(starts)
        steps, number = -(-counts // 4), expand(counts)[0]
        first_quad = offsets(-(-steps // 4))
        t, step = _deal(4 * number + (keys >> 32 & 3), steps)
        quad, step = first_quad[number] + step // 4, step % 4
        labels, words = _blank_quads(first_quad[-1])
        labels[quad, t, step] = keys & 0xFFFFFFFF
        at = (256 * quad + 8 * t + 2 * step)[entry] + 32 * (row & 7) + (row >> 3 & 1)
        words.ravel()[at] = (other % WINDOW + 1) << 1 | links.odd  # [quad, 4g + t, step, half]
        return _SomeTiles(keys[starts[:-1]] >> 34, steps, labels, words)

    def items(self, rows: np.ndarray, sources: np.ndarray) -> Items:
        """The beta links from `sources` to the output `rows`."""
        wanted = self._beta_row[self._pair.T] >= 0
        heads, outputs = [np.empty((0, 4), np.int32)], [np.empty(0, np.int32)]
        term_starts, terms = [np.zeros(1, np.int32)], [np.empty(0, np.int32)]
        n_links = n_terms = 0
        for links in link_batches(self._beta, sources, rows, wanted, shifted=True):
            part = self._some_items(links, len(rows), n_links, n_terms)
            heads.append(part.heads)
            outputs.append(part.rows)
            term_starts.append(part.term_starts[1:])
            terms.append(part.terms)
            n_links += len(part.rows)
            n_terms += len(part.terms)
        return Items(*(np.concatenate(parts) for parts in (heads, outputs, term_starts, terms)))

    def _some_items(self, links: Links, n_rows: int, first_link: int, first_term: int) -> Items:
        """`links` are all those of some sources, whose links and terms count from those given."""
        label = self._pair[links.q, links.p]
        group = links.row * self._classes + self._class[label]
        order = np.argsort(group * n_rows + links.other, kind="stable")
        term_starts = runs(group[order], links.other[order])
        first_terms = order[term_starts[:-1]]
        _, first, count = cut_runs(runs(group[first_terms]), self.couplings.most_links, 8)
        source, value = np.divmod(group[first_terms[first]], self._classes)
        part, place = expand(self._class_passes[value, 1])
        the_pass = self._class_passes[value[part], 0] + place
        return Items(
            int32_rows(source[part], the_pass, first_link + first[part], count[part]),
            links.other[first_terms].astype(np.int32),
            int32_rows(first_term + term_starts).ravel(),
            (self._beta_row[label[order]] << 1 | links.odd[order]).astype(np.int32),
        )


def _blank_quads(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `labels` and `words` of so many quads without links."""
    labels = np.empty((count, 4, 4), np.uint32)
    labels[:] = np.arange(4)[:, None]
    return labels, np.zeros((count, 32, 4, 2), np.uint16)
