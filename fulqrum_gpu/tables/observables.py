"""Tables for density matrices and S^2.

Unlike the product's tables they use ordered labels (p * norb + q), the plain E_pp and every common
parent, and they drop nothing: no integrals enter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import Links, StringGraph, links_into_blocks
from fulqrum_gpu.tables.workers import cut_runs, expand, int32_rows, offsets, runs

SIDE = 32  # the kernels work on squares of 32 x 32 sums
STRETCH = 512  # columns whose sums S^2 keeps in shared memory
_SEGMENT = 512  # alpha strings summed before the result is added to the density matrix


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


def row_links(links: Links, norb: int, *, most: int, half: bool = False) -> RowLinks:
    """The links by row, in runs of at most `most`. With `half`, only those with r >= s."""
    order = np.flatnonzero(links.q >= links.p) if half else np.arange(len(links.p))
    order = order[np.argsort(links.row[order], kind="stable")]
    row = links.row[order]
    _, first, count = cut_runs(runs(row), most, 8)
    label = (links.q * norb + links.p) << 1 | links.odd
    return RowLinks(
        int32_rows(row[first], first, count), int32_rows(links.other[order], label[order])
    )


def label_lists(
    graph: StringGraph, blocks: Sequence[np.ndarray], sources: np.ndarray
) -> LabelLists:
    """The output columns are listed by block; the links of one label must all end in one."""
    links = links_into_blocks(graph, blocks, sources, shifted=False)
    labels = graph.norb**2
    stretches = -(-max(map(len, blocks)) // STRETCH)
    key = links.row // STRETCH * labels + links.p * graph.norb + links.q
    order = np.lexsort((links.row, key))
    starts = offsets(np.bincount(key, minlength=stretches * labels))
    table = int32_rows(links.row[order], (links.other << 1 | links.odd)[order])
    return LabelLists(int32_rows(starts).ravel(), labels, table)


def label_groups(graph: StringGraph, columns: np.ndarray, sources: np.ndarray) -> LabelGroups:
    """Labels E_pq share a group by p, so that only strings that hold p enter it."""
    links, norb = graph.links(columns, sources, shifted=False), graph.norb
    blocks = -(-norb // SIDE)
    labels = np.full((norb, blocks * SIDE), -1, np.int32)
    labels[:, :norb] = np.arange(norb**2).reshape(norb, norb)
    group = links.p * blocks + links.q // SIDE
    keys, entry = np.unique(group * len(columns) + links.row, return_inverse=True)
    group, column = np.divmod(keys, len(columns))
    _, first, count = cut_runs(runs(group), _SEGMENT, 4)
    steps = -(-count // 4)
    first_step = offsets(steps)
    segment, place = expand(count)
    place += 4 * first_step[segment]
    strings = np.zeros(4 * first_step[-1], np.int32)
    strings[place] = column
    words = np.full((first_step[-1], 8, 4, 4), -1, np.int32)
    at = place[entry]
    words[at // 4, links.q % 8, at % 4, links.q % SIDE // 8] = links.other << 1 | links.odd
    # Segments over the same columns run one after another, while those are in cache.
    order = np.argsort(column[first], kind="stable")
    heads = int32_rows(group[first], first_step[:-1], steps)[order]
    return LabelGroups(heads, labels.reshape(-1, SIDE), strings, words)


def overlaps(
    graph: StringGraph, families: Families, order: int, bras: range, kets: range
) -> Overlaps:
    """Labels are the orbital p removed, or for order 2 the pair q (q - 1) / 2 + p with p < q."""
    first, last = min(bras.start, kets.start), max(bras.stop, kets.stop)
    kept = np.flatnonzero((families.members >= first) & (families.members < last))
    string = families.members[kept].astype(np.int64)
    removed = families.removed[kept].astype(np.int64)
    p, q = removed & 127, removed >> 7
    before = np.cumsum(graph.occupations, axis=1, dtype=np.uint8)
    label = p if order == 1 else q * (q - 1) // 2 + p
    odd = (before[string, p] if order == 1 else before[string, p] ^ before[string, q]) & 1
    family = np.searchsorted(families.starts, kept, side="right") - 1
    keys, bases = family * len(graph) + string, np.arange(len(families.starts) - 1) * len(graph)
    bra, ket = (np.searchsorted(keys, bases + span.start) for span in (bras, kets))
    n_bra = np.searchsorted(keys, bases + bras.stop) - bra
    n_ket = np.searchsorted(keys, bases + kets.stop) - ket
    across = -(-n_ket // SIDE)
    family, square = expand(-(-n_bra // SIDE) * across)
    down, right = (SIDE * index for index in np.divmod(square, across[family]))
    heads = int32_rows(
        bra[family] + down,
        np.minimum(SIDE, n_bra[family] - down),
        ket[family] + right,
        np.minimum(SIDE, n_ket[family] - right),
    )
    heads = heads[heads[:, 0] < heads[:, 2] + heads[:, 3] - 1]
    return Overlaps(heads, int32_rows(string, label << 1 | odd), bras.start, kets.start)
