"""Tables for density matrices and S^2.

Unlike the product's tables they use ordered labels (p * norb + q), the plain E_pp and every common
parent, and they drop nothing that counts: no integrals enter.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.links import Links, link_batches, links_into_blocks, sorted_pairs
from fulqrum_gpu.tables.room import require_room
from fulqrum_gpu.tables.workers import batches, cut_runs, expand, int32_rows, offsets

SIDE = 32  # the kernels work on squares of 32 x 32 sums
STRETCH = 512  # columns whose sums S^2 keeps in shared memory
_SEGMENT = 512  # alpha strings summed before the result is added to the density matrix
_BATCH_MEMBERS = 1 << 15  # of families, worked on in one go
_STEP_BYTES = 528

_Keyed = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]


class RowLinks(NamedTuple):
    """Beta links <other| E_rs |row>, by row."""

    heads: np.ndarray  # (n, 3): row, first link, links
    links: np.ndarray  # (n, 2): other row, (r * norb + s) << 1 | odd


class LabelLists(NamedTuple):
    """Alpha links <column| E_pq |source>, by stretch of columns and then by label."""

    starts: np.ndarray
    labels: int
    links: np.ndarray  # (n, 2): column, source << 1 | odd


class LabelGroups(NamedTuple):
    """Groups of 32 alpha labels, each with the output strings that have a link in it."""

    heads: np.ndarray  # (n, 3): group, first step, steps; a step is 4 strings
    labels: np.ndarray  # (groups, 32), -1 where there is none
    columns: np.ndarray  # 4 output strings a step
    words: np.ndarray  # (steps, g, t, 4) for label g + 8k of string t: source << 1 | odd, or -1


class Overlaps(NamedTuple):
    """Squares of pairs of strings with a common parent; only bra < ket counts."""

    heads: np.ndarray  # (n, 4): first bra, bras, first ket, kets
    members: np.ndarray  # (n, 2): string, label << 1 | odd
    bra_start: int
    ket_start: int


def flip_links(
    graph: StringGraph, rows: np.ndarray, sources: np.ndarray, wanted: np.ndarray
) -> RowLinks:
    """For S^2, the links from `sources` to `rows`. `wanted` is (norb, norb), and symmetric."""

    def by_row() -> _Keyed:
        for back in link_batches(graph, sources, rows, wanted, shifted=False):
            yield back.other, back.row, (back.p * graph.norb + back.q) << 1 | back.odd

    return _row_links(*sorted_pairs(by_row, len(rows)), most=8 * graph.norb**2)


def density_links(
    graph: StringGraph, bras: np.ndarray, kets: np.ndarray, *, half: bool
) -> RowLinks:
    """For density matrices, the links of each ket. With `half`, only those with r >= s."""
    every = np.ones((graph.norb, graph.norb), bool)

    def by_row() -> _Keyed:
        for links in link_batches(
            graph, kets, bras, np.triu(every) if half else every, shifted=False
        ):
            yield links.row, links.other, (links.q * graph.norb + links.p) << 1 | links.odd

    return _row_links(*sorted_pairs(by_row, len(kets)), most=SIDE)


def _row_links(starts: np.ndarray, links: np.ndarray, most: int) -> RowLinks:
    """With each row's links in runs of at most `most`."""
    return RowLinks(int32_rows(*cut_runs(starts, most, 8)), links)


def label_lists(
    graph: StringGraph, blocks: Sequence[np.ndarray], sources: np.ndarray, wanted: np.ndarray
) -> LabelLists:
    """The output columns are listed by block; the links of one label must all end in one.

    `wanted` is (norb, norb), and says which labels are listed.
    """
    labels = graph.norb**2
    stretches = -(-max(map(len, blocks)) // STRETCH)

    def by_list() -> _Keyed:
        for links in links_into_blocks(graph, blocks, sources, wanted, shifted=False):
            key = links.row // STRETCH * labels + links.p * graph.norb + links.q
            yield key, links.row, links.other << 1 | links.odd

    starts, table = sorted_pairs(by_list, stretches * labels)
    return LabelLists(int32_rows(starts).ravel(), labels, table)


def label_groups(graph: StringGraph, columns: np.ndarray, sources: np.ndarray) -> LabelGroups:
    """Labels E_pq share a group by p, so that only strings that hold p enter it."""
    norb, blocks = graph.norb, -(-graph.norb // SIDE)
    labels = np.full((norb, blocks * SIDE), -1, np.int32)
    labels[:, :norb] = np.arange(norb**2).reshape(norb, norb)

    def entries() -> Iterator[tuple[Links, np.ndarray, np.ndarray, np.ndarray]]:
        """Links, each one's entry, and the entries' groups and columns, ascending by both."""
        every = np.ones((norb, norb), bool)
        for links in link_batches(graph, columns, sources, every, shifted=False):
            first, count = links.row[0], links.row[-1] - links.row[0] + 1
            key = (links.p * blocks + links.q // SIDE) * count + links.row - first
            met = np.zeros(norb * blocks * count, bool)
            met[key] = True
            keys, entry = np.flatnonzero(met), np.empty(len(met), np.int32)
            entry[keys] = np.arange(len(keys))
            yield links, entry[key], keys // count, first + keys % count

    sizes = np.zeros(norb * blocks, np.int64)
    for _, _, group, _ in entries():
        sizes += np.bincount(group, minlength=len(sizes))
    of_segment, _, count = cut_runs(offsets(sizes), _SEGMENT, 4)
    steps = -(-count // 4)
    first_step = offsets(steps)
    require_room(_STEP_BYTES * int(first_step[-1]), "a table of the two-particle density matrix")
    strings = np.zeros(4 * first_step[-1], np.int32)
    words = np.full((first_step[-1], 8, 4, 4), -1, np.int32)
    next_place = 4 * offsets(-(-sizes // 4))[:-1]  # only a group's last step can have gaps
    for links, entry, group, column in entries():
        counts = np.bincount(group, minlength=len(sizes))
        place = next_place[group] + expand(counts)[1]
        next_place += counts
        strings[place] = column
        at = place[entry]
        words[at >> 2, links.q & 7, at & 3, links.q % SIDE >> 3] = links.other << 1 | links.odd
    # Segments over the same columns run one after another, while those are in cache.
    order = np.argsort(strings[4 * first_step[:-1]], kind="stable")
    heads = int32_rows(of_segment, first_step[:-1], steps)[order]
    return LabelGroups(heads, labels.reshape(-1, SIDE), strings, words)


def overlaps(
    graph: StringGraph, families: Families, order: int, bras: range, kets: range
) -> Overlaps:
    """Labels are the orbital p removed, or for order 2 the pair q (q - 1) / 2 + p with p < q."""
    before = np.cumsum(graph.occupations, axis=1, dtype=np.uint8)
    heads, members = [np.empty((0, 4), np.int32)], [np.empty((0, 2), np.int32)]
    count = 0
    for batch in batches(np.diff(families.starts), _BATCH_MEMBERS):
        starts = families.starts[batch.start : batch.stop + 1]
        strings, removed = (
            of[starts[0] : starts[-1]] for of in (families.members, families.removed)
        )
        kept = np.flatnonzero(
            (strings >= min(bras.start, kets.start)) & (strings < max(bras.stop, kets.stop))
        )
        string, removed = strings[kept].astype(np.int64), removed[kept].astype(np.int64)
        p, q = removed & 127, removed >> 7
        label = p if order == 1 else q * (q - 1) // 2 + p
        odd = (before[string, p] if order == 1 else before[string, p] ^ before[string, q]) & 1
        family = np.searchsorted(starts, starts[0] + kept, side="right") - 1
        bases = np.arange(len(starts) - 1) * len(graph)
        heads.append(_squares(family * len(graph) + string, bases, bras, kets, count))
        members.append(int32_rows(string, label << 1 | odd))
        count += len(kept)
    return Overlaps(np.concatenate(heads), np.concatenate(members), bras.start, kets.start)


def _squares(
    keys: np.ndarray, bases: np.ndarray, bras: range, kets: range, first: int
) -> np.ndarray:
    """Heads for the members from `first` on, whose keys are their family's base + their string."""
    bra, ket = (np.searchsorted(keys, bases + span.start) for span in (bras, kets))
    n_bra = np.searchsorted(keys, bases + bras.stop) - bra
    n_ket = np.searchsorted(keys, bases + kets.stop) - ket
    across = -(-n_ket // SIDE)
    family, square = expand(-(-n_bra // SIDE) * across)
    down, right = (SIDE * index for index in np.divmod(square, across[family]))
    heads = int32_rows(
        first + bra[family] + down,
        np.minimum(SIDE, n_bra[family] - down),
        first + ket[family] + right,
        np.minimum(SIDE, n_ket[family] - right),
    )
    return heads[heads[:, 0] < heads[:, 2] + heads[:, 3] - 1]
