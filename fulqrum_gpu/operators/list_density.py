"""Density matrices and string weights of a state on a list of determinants. All is collective.

<x|H|x> is linear in the values of the product's tables. The same kernels therefore give the
density matrices, if each link adds its two amplitudes' product to its value in place of reading it.
"""

import math
from functools import partial

import numpy as np

from fulqrum_gpu.devices.lists import DENSITY
from fulqrum_gpu.operators.list_diagonal import lowest_places
from fulqrum_gpu.operators.list_operator import Visits, visits_program
from fulqrum_gpu.operators.list_tables import ListTables
from fulqrum_gpu.operators.weights import StringSizes, occupation_products
from fulqrum_gpu.parallel.schedule import TERMS, Term
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.list_storage import ListState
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
    rows = storage.by_determinant(np.arange(len(storage.subspace.beta), dtype=np.int32))

    def of(strings: np.ndarray, count: int) -> StringSizes:
        maxima = np.zeros(count)
        np.maximum.at(maxima, strings, sizes)
        return StringSizes(team.sum(np.bincount(strings, sizes**2, count)), team.maximum(maxima))

    return of(storage.columns, len(storage.subspace.alpha)), of(rows, len(storage.subspace.beta))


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


def list_densities(state: ListState, rank: int) -> tuple[Matrices, Matrices, np.ndarray]:
    """(ga, gb); for rank 2 also each spin's <p+ r+ s q> for p < r and q < s, and Gab."""
    storage, runtime = state.storage, state.storage.runtime
    listing, norb, orbsym = storage.tiling, storage.subspace.norb, storage.subspace.orbsym
    ordered = np.arange(norb**2, dtype=np.int32).reshape(norb, norb)
    tables = ListTables(listing, ordered, class_codes(orbsym, orbsym), orbsym, None, rank)
    terms: tuple[Term, ...] = TERMS if rank == 2 else ("alpha", "beta")
    mixed = runtime.device.zeros(*[norb**2 * (rank == 2)] * 2)
    graphs, labels = storage.subspace.graphs, math.comb(norb, 2) * (rank == 2)
    halves = [(np.zeros((norb, norb)), np.zeros((labels, labels))) for _ in graphs]

    def read(spin: int, rows: np.ndarray, overlaps: Elements) -> None:
        on_host = Elements(*map(runtime.device.to_host, overlaps))
        _add_overlaps(graphs[spin].words, rows, on_host, *halves[spin])

    program = visits_program(storage, terms, returning=False)
    tables.begin(program.schedule)
    visits = Visits(tables, storage, DENSITY, mixed, reader=read)
    runtime.executor.run(program, state.vector, state.vector, visits)
    weights = [sizes.weights for sizes in string_sizes(state)]
    ones, pairs = zip(*map(partial(_same_spin, runtime.team), graphs, halves, weights), strict=True)
    if rank == 1:
        return ones, (), mixed
    summed = runtime.team.sum(runtime.device.to_host(mixed))
    return ones, pairs, _opposite_spins(state, summed, ones, float(weights[0].sum()))


def _same_spin(
    team: Team, graph: StringGraph, halves: tuple[np.ndarray, np.ndarray], weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of one spin, from this rank's sums over each pair of strings once, and their weights."""
    one, two = (half + half.T for half in map(team.sum, halves))
    np.fill_diagonal(one, occupation_products(team, graph, weights, 1))
    if len(two):
        np.fill_diagonal(two, occupation_products(team, graph, weights, 2))
    return one, two


def _opposite_spins(
    state: ListState, halves: np.ndarray, ones: Matrices, square: float
) -> np.ndarray:
    """Gab from [rs, pq] = <E'^alpha_pq E'^beta_rs>, summed over each pair of determinants once."""
    alpha, beta = state.storage.subspace.graphs
    halves, p = halves.reshape((alpha.norb,) * 4), np.arange(alpha.norb)
    halves[p[:, None], p[:, None], p, p] /= 2  # there a determinant has met itself
    ab = np.add(halves.transpose(2, 3, 0, 1), halves.transpose(3, 2, 1, 0), order="C")
    # With E_pp = E'_pp + n_p.
    ab[p, p] += alpha.reference[:, None, None] * (ones[1] - square * np.diag(beta.reference))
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
