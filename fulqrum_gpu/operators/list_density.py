"""Density matrices and string weights of states on a list of determinants. All is collective.

<x|H|x> is linear in the values of the product's tables. The same kernels therefore give the
density matrices, if each link adds its two amplitudes' product to its value in place of reading it.
"""

import math
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.devices.lists import DENSITY
from fulqrum_gpu.operators.list_diagonal import lowest_places
from fulqrum_gpu.operators.list_operator import Visits, visits_program
from fulqrum_gpu.operators.list_tables import ListTables
from fulqrum_gpu.operators.weights import StringSizes, occupation_products
from fulqrum_gpu.parallel.schedule import TERMS, Term
from fulqrum_gpu.spaces.list_storage import ListState, ListStorage
from fulqrum_gpu.tables.bits import distance, flip, int64, leaf, lowest, single
from fulqrum_gpu.tables.elements import double
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.list_elements import Elements
from fulqrum_gpu.tables.list_items import find_all
from fulqrum_gpu.tables.symmetry import class_codes

Matrices = tuple[np.ndarray, ...]


def string_sizes(state: ListState) -> tuple[StringSizes, StringSizes]:
    """Of the alpha and of the beta strings, by position."""
    storage, team = state.storage, state.storage.runtime.team
    sizes = np.abs(storage.runtime.device.to_host(state.vector))

    def of(graph: StringGraph, strings: np.ndarray) -> StringSizes:
        maxima, weights = np.zeros(len(graph)), np.bincount(strings, sizes**2, len(graph))
        np.maximum.at(maxima, strings, sizes)
        return StringSizes(team.sum(weights), team.maximum(maxima))

    alpha, beta = _strings_of_determinants(storage)
    return of(*alpha), of(*beta)


def leading_determinants(state: ListState, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The alpha strings, beta strings and amplitudes of largest magnitude, largest first."""
    storage, subspace = state.storage, state.storage.subspace
    values = storage.runtime.device.to_host(state.vector)
    places = lowest_places(-np.abs(values), count)
    own = storage.columns[places], storage.rows_at(places), values[places]
    a, b, values = map(np.concatenate, zip(*storage.runtime.team.gather(own), strict=True))
    if len(values) < count:  # those of other irreps follow, with zeros
        listed, first = subspace.listed, np.arange(min(count, subspace.dimension))
        rows = subspace.beta.positions[np.searchsorted(listed.starts, first, side="right") - 1]
        columns = subspace.alpha.positions[listed.columns[first]]
        absent = find_all(storage.table, rows, columns) < 0
        a, b = np.append(a, columns[absent]), np.append(b, rows[absent])
        values = np.append(values, np.zeros(len(absent))[absent])
    kept = np.lexsort((subspace.alpha.order[a], subspace.beta.order[b], -abs(values)))[:count]
    return a[kept], b[kept], values[kept]


class _Half(NamedTuple):
    """Sums of <held| ... |seeking> over each pair of determinants once, and over all ranks."""

    ones: Matrices  # each spin's <p+ q>
    pairs: Matrices  # its <p+ r+ s q> for p < r and q < s
    mixed: np.ndarray  # [rs, pq] = <E'^alpha_pq E'^beta_rs>; a determinant also meets itself


def list_densities(
    bra: ListState, ket: ListState, rank: int
) -> tuple[Matrices, Matrices, np.ndarray]:
    """Each spin's <p+ q>; for rank 2 also its <p+ r+ s q> for p < r and q < s, and Gab."""
    storage, x, y = ket.storage, bra.vector, ket.vector
    team, norb, orbsym = storage.runtime.team, storage.subspace.norb, storage.subspace.orbsym
    if bra.storage.irrep != storage.irrep:  # the kernels take both sides from one table of rows
        storage, orbsym = ListStorage(storage.tiling), np.zeros_like(orbsym)
        x, y = bra.storage.padded(x, storage), ket.storage.padded(y, storage)
    ordered = np.arange(norb**2, dtype=np.int32).reshape(norb, norb)
    tables = ListTables(storage.tiling, ordered, class_codes(orbsym, orbsym), orbsym, None, rank)
    forth = _half(tables, storage, x, y, rank)
    back = forth if bra is ket else _half(tables, storage, y, x, rank)
    products = storage.runtime.device.to_host(x) * storage.runtime.device.to_host(y)
    ones, pairs = [], []
    for spin, (graph, strings) in enumerate(_strings_of_determinants(storage)):
        weights = team.sum(np.bincount(strings, products, len(graph)))
        ones.append(forth.ones[spin] + back.ones[spin].T)
        np.fill_diagonal(ones[-1], occupation_products(team, graph, weights, 1))
        if rank == 2:
            pairs.append(forth.pairs[spin] + back.pairs[spin].T)
            np.fill_diagonal(pairs[-1], occupation_products(team, graph, weights, 2))
    if rank == 1:
        return tuple(ones), (), np.empty(0)
    halves = forth.mixed, back.mixed
    return tuple(ones), tuple(pairs), _opposite_spins(storage, halves, ones, float(weights.sum()))


def _strings_of_determinants(storage: ListStorage) -> list[tuple[StringGraph, np.ndarray]]:
    """For each spin, its graph and the position of each of this rank's determinants in it."""
    alpha, beta = storage.subspace.graphs
    rows = storage.by_determinant(np.arange(len(beta), dtype=np.int32))
    return [(alpha, storage.columns), (beta, rows)]


def _half(
    tables: ListTables, storage: ListStorage, held: Array, seeking: Array, rank: int
) -> _Half:
    runtime, norb, graphs = storage.runtime, storage.subspace.norb, storage.subspace.graphs
    terms: tuple[Term, ...] = TERMS if rank == 2 else ("alpha", "beta")
    mixed = runtime.device.zeros(*[norb**2 * (rank == 2)] * 2)
    labels = math.comb(norb, 2) * (rank == 2)
    sums = [(np.zeros((norb, norb)), np.zeros((labels, labels))) for _ in graphs]

    def read(spin: int, rows: np.ndarray, overlaps: Elements) -> None:
        on_host = Elements(*map(runtime.device.to_host, overlaps))
        _add_overlaps(graphs[spin].words, rows, on_host, *sums[spin])

    program = visits_program(storage, terms, returning=False)
    tables.begin(program.schedule)
    visits = Visits(tables, storage, DENSITY, mixed, reader=read)
    runtime.executor.run(program, held, seeking, visits)
    alpha, beta = ([*map(runtime.team.sum, matrices)] for matrices in sums)
    mixed = runtime.team.sum(runtime.device.to_host(mixed))
    # An alpha link starts from the string that seeks, and a beta link from the one that is held.
    return _Half((alpha[0].T, beta[0]), (alpha[1].T, beta[1]), mixed)


def _opposite_spins(
    storage: ListStorage, halves: Matrices, ones: list[np.ndarray], overlap: float
) -> np.ndarray:
    """Gab from the two halves' mixed sums, each spin's <p+ q>, and <bra|ket>."""
    alpha, beta = storage.subspace.graphs
    forth, back = (half.reshape((alpha.norb,) * 4) for half in halves)
    ab = np.add(forth.transpose(2, 3, 0, 1), back.transpose(3, 2, 1, 0), order="C")
    p = np.arange(alpha.norb)
    ab[p[:, None], p[:, None], p, p] /= 2  # there both halves have all of it
    # With E_pp = E'_pp + n_p.
    ab[p, p] += alpha.reference[:, None, None] * (ones[1] - overlap * np.diag(beta.reference))
    ab[:, :, p, p] += ones[0][:, :, None] * beta.reference
    return ab


@leaf
def _label(p: int, r: int) -> int:
    return max(p, r) * (max(p, r) - 1) // 2 + min(p, r)


@leaf
def _add_overlaps(
    words: np.ndarray, rows: np.ndarray, overlaps: Elements, one: np.ndarray, two: np.ndarray
) -> None:
    for row in range(len(rows)):
        for link in range(overlaps.starts[row], overlaps.starts[row + 1]):
            i, j, value = rows[row], int64(overlaps.others[link]), overlaps.values[link]
            if value == 0:
                continue
            if distance(words, i, j) == 2:
                p, r, q, s, sign = double(words[i, 0], words[i, 1], words[j, 0], words[j, 1])
                two[_label(p, r), _label(q, s)] += sign * value
                continue
            p, q, odd = single(words, i, j)
            value = -value if odd else value
            one[p, q] += value
            lo, hi = words[i, 0] & words[j, 0], words[i, 1] & words[j, 1]
            while (lo or hi) and len(two):
                k = lowest(lo, hi)
                lo, hi = flip(lo, hi, k)
                two[_label(p, k), _label(q, k)] += value if (p < k) == (q < k) else -value
