"""Tables for density matrices and S^2.

Unlike the product's tables they use ordered labels (p * norb + q), the plain E_pp and every common
parent, and they drop nothing that counts: no integrals enter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.tables.bits import below, compiled, int64, leaf
from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.links import (
    FIELDS,
    ODD,
    OTHER,
    ROW,
    Linking,
    P,
    Q,
    linking,
    linking_blocks,
    list_links,
)
from fulqrum_gpu.tables.room import require_room
from fulqrum_gpu.tables.workers import cut_runs, int32_rows, offsets

SIDE = 32  # the kernels work on squares of 32 x 32 sums
STRETCH = 512  # columns whose sums S^2 keeps in shared memory
_SEGMENT = 512  # alpha strings summed before the result is added to the density matrix
_STEP_BYTES = 528
_BY_OTHER, _BY_ROW, _BY_LABEL = range(3)  # how links are sorted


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
    back = linking(graph, sources, rows, wanted, shifted=False)
    return _row_links(*_sorted(back, _BY_OTHER, len(rows)), most=8 * graph.norb**2)


def density_links(
    graph: StringGraph, bras: np.ndarray, kets: np.ndarray, *, half: bool
) -> RowLinks:
    """For density matrices, the links of each ket. With `half`, only those with r >= s."""
    wanted = np.tri(graph.norb, dtype=bool).T if half else np.ones((graph.norb,) * 2, bool)
    links = linking(graph, kets, bras, wanted, shifted=False)
    return _row_links(*_sorted(links, _BY_ROW, len(kets)), most=SIDE)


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
    links = linking_blocks(graph, blocks, sources, wanted, shifted=False)
    starts, table = _sorted(links, _BY_LABEL, stretches * labels)
    return LabelLists(int32_rows(starts).ravel(), labels, table)


def _sorted(links: Linking, by: int, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each key starts, (n_keys + 1,), and the links in that order, (n, 2) int32."""
    places = np.zeros(n_keys, np.int64)
    _scatter(links, by, places, np.empty((0, 2), np.int32))
    starts = offsets(places)
    require_room(8 * int(starts[-1]), "a table of links")
    table = np.empty((starts[-1], 2), np.int32)
    _scatter(links, by, starts[:-1].copy(), table)
    return starts, table


@compiled
def _scatter(links: Linking, by: int, places: np.ndarray, out: np.ndarray) -> None:
    """Write each link at its key's place, which moves on; with an empty `out`, only count."""
    norb, listed = len(links.wanted), np.empty((links.most, FIELDS), np.int64)
    for number in range(len(links.rows)):
        for e in range(list_links(links, number, number + 1, listed)):
            row, other, p, q = listed[e, ROW], listed[e, OTHER], listed[e, P], listed[e, Q]
            if by == _BY_OTHER:
                key, first, second = other, row, p * norb + q
            elif by == _BY_ROW:
                key, first, second = row, other, q * norb + p
            else:
                key, first, second = (row // STRETCH * norb + p) * norb + q, row, other
            if len(out):
                out[places[key], 0], out[places[key], 1] = first, second << 1 | listed[e, ODD]
            places[key] += 1


def label_groups(graph: StringGraph, columns: np.ndarray, sources: np.ndarray) -> LabelGroups:
    """Labels E_pq share a group by p, so that only strings that hold p enter it."""
    norb, blocks = graph.norb, -(-graph.norb // SIDE)
    labels = np.full((norb, blocks * SIDE), -1, np.int32)
    labels[:, :norb] = np.arange(norb**2).reshape(norb, norb)
    links = linking(graph, columns, sources, np.ones((norb, norb), bool), shifted=False)
    sizes = np.zeros(norb * blocks, np.int64)
    _enter(links, sizes, np.empty(0, np.int32), np.empty((0, 8, 4, 4), np.int32))
    of_segment, _, count = cut_runs(offsets(sizes), _SEGMENT, 4)
    steps = -(-count // 4)
    first_step = offsets(steps)
    require_room(_STEP_BYTES * int(first_step[-1]), "a table of the two-particle density matrix")
    strings = np.zeros(4 * first_step[-1], np.int32)
    words = np.empty((first_step[-1], 8, 4, 4), np.int32)
    places = 4 * offsets(-(-sizes // 4))[:-1]  # only a group's last step can have gaps
    _enter(links, places, strings, words)
    # Segments over the same columns run one after another, while those are in cache.
    order = np.argsort(strings[4 * first_step[:-1]], kind="stable")
    heads = int32_rows(of_segment, first_step[:-1], steps)[order]
    return LabelGroups(heads, labels.reshape(-1, SIDE), strings, words)


@compiled
def _enter(links: Linking, places: np.ndarray, strings: np.ndarray, words: np.ndarray) -> None:
    """Write each column at its groups' places, which move on; with empty outputs, only count."""
    blocks, listed = len(places) // len(links.wanted), np.empty((links.most, FIELDS), np.int64)
    last_column = np.full(len(places), -1)
    words.fill(-1)
    for column in range(len(links.rows)):
        for e in range(list_links(links, column, column + 1, listed)):
            q = listed[e, Q]
            group = listed[e, P] * blocks + q // SIDE
            places[group] += last_column[group] != column
            last_column[group] = column
            if len(strings):
                at = places[group] - 1
                strings[at] = column
                words[at >> 2, q & 7, at & 3, q % SIDE >> 3] = (
                    listed[e, OTHER] << 1 | listed[e, ODD]
                )


def overlaps(
    graph: StringGraph, families: Families, order: int, bras: range, kets: range
) -> Overlaps:
    """Labels are the orbital p removed, or for order 2 the pair q (q - 1) / 2 + p with p < q."""
    given = graph.words, families, order, (bras.start, bras.stop, kets.start, kets.stop)
    n_heads, n_members = _squares(*given, np.empty((0, 4), np.int32), np.empty((0, 2), np.int32))
    if n_members > np.iinfo(np.int32).max:
        raise ValueError("a link table exceeds 2^31 entries; use more ranks")
    heads, members = np.empty((n_heads, 4), np.int32), np.empty((n_members, 2), np.int32)
    _squares(*given, heads, members)
    return Overlaps(heads, members, bras.start, kets.start)


@leaf
def _first_from(families: Families, family: int, string: int) -> int:
    """The family's first member that is not below the string."""
    member = families.starts[family]
    while member < families.starts[family + 1] and families.members[member] < string:
        member += 1
    return member


@leaf
def _squares(
    words: np.ndarray,
    families: Families,
    order: int,
    bounds: tuple[int, int, int, int],
    heads: np.ndarray,
    members: np.ndarray,
) -> tuple[int, int]:
    """Count the heads and the members, and write them unless the outputs are empty."""
    n_heads = n_members = 0
    for family in range(len(families.starts) - 1):
        bra, bra_stop = (
            _first_from(families, family, bounds[0]),
            _first_from(families, family, bounds[1]),
        )
        ket, ket_stop = (
            _first_from(families, family, bounds[2]),
            _first_from(families, family, bounds[3]),
        )
        before, shift = n_heads, n_members - min(bra, ket)
        for down in range(bra, bra_stop, SIDE):
            for right in range(ket, ket_stop, SIDE):
                height, width = min(SIDE, bra_stop - down), min(SIDE, ket_stop - right)
                if down < right + width - 1:
                    if len(heads):
                        heads[n_heads, 0], heads[n_heads, 1] = shift + down, height
                        heads[n_heads, 2], heads[n_heads, 3] = shift + right, width
                    n_heads += 1
        for member in range(min(bra, ket), max(bra_stop, ket_stop) if n_heads > before else 0):
            if len(members):
                string, removed = families.members[member], int64(families.removed[member])
                lo, hi, p, q = words[string, 0], words[string, 1], removed & 127, removed >> 7
                label = p if order == 1 else q * (q - 1) // 2 + p
                odd = below(lo, hi, p) + (1 if order == 1 else below(lo, hi, q))
                members[n_members, 0], members[n_members, 1] = string, label << 1 | odd & 1
            n_members += 1
    return n_heads, n_members


@leaf
def add_antisymmetric(pairs: np.ndarray, out: np.ndarray) -> None:
    """out[p, q, r, s] += <p+ r+ s q>, which `pairs` has for p < r and q < s by their labels."""
    norb = len(out)
    for p in range(norb):
        for q in range(norb):
            for r in range(norb):
                row = max(p, r) * (max(p, r) - 1) // 2 + min(p, r)
                for s in range(norb if r != p else 0):
                    if s != q:
                        value = pairs[row, max(q, s) * (max(q, s) - 1) // 2 + min(q, s)]
                        out[p, q, r, s] += value if (p < r) == (q < s) else -value
