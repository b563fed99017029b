"""How much of a rotation of two orbitals takes a state out of its subspace."""

from collections.abc import Iterator

import numpy as np

from fulqrum_gpu.operators.kinds import AnyState, string_sizes
from fulqrum_gpu.spaces.list_storage import ListState
from fulqrum_gpu.tables.bits import int64, leaf, single
from fulqrum_gpu.tables.families import Families
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.list_items import ListRows, find

_SAMPLES = 1 << 16  # determinants of a list, on each rank
_NO_ROWS = ListRows(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32), 0)


def excited_weights(state: AnyState) -> np.ndarray:
    """Collective. (2, norb, norb): the weight that E_pq + E_qp moves, and that which stays inside.

    Both are sums over determinants and spins of squared amplitudes, for p != q. A long list is
    sampled.
    """
    storage, team = state.storage, state.storage.runtime.team
    rows = state.storage.table if isinstance(state, ListState) else _NO_ROWS
    sums = np.zeros((2, *[storage.subspace.norb] * 2))
    for spin, (graph, strings, others, weights) in enumerate(_weighted_strings(state)):
        held = graph.occupations.astype(float)
        sums[0] += held.T * np.bincount(strings, weights, len(graph)) @ (1 - held)
        _add_inside(graph.words, graph.singles, strings, others, weights, rows, spin, sums[1])
    sums = team.sum(sums)
    return sums + sums.transpose(0, 2, 1)


def _weighted_strings(
    state: AnyState,
) -> Iterator[tuple[StringGraph, np.ndarray, np.ndarray, np.ndarray]]:
    """For each spin, this rank's part: its strings, on a list the other spin's, and the weights."""
    graphs, team = state.storage.subspace.graphs, state.storage.runtime.team
    if not isinstance(state, ListState):
        for graph, sizes in zip(graphs, string_sizes(state), strict=True):
            mine = np.arange(team.rank, len(graph), team.size)
            yield graph, mine, mine[:0], sizes.weights[mine]
        return
    sizes = np.abs(state.storage.runtime.device.to_host(state.vector))
    # Evenly spaced marks on the running sum choose each with a chance of min(1, size / spacing).
    spacing = sizes.sum() / _SAMPLES if len(sizes) > _SAMPLES else 0.0
    marks = np.cumsum(sizes) // spacing if spacing else np.arange(1, len(sizes) + 1)
    places = np.flatnonzero(np.diff(marks, prepend=0))
    weights = sizes[places] * np.maximum(sizes[places], spacing)
    alpha, beta = state.storage.columns[places].astype(np.int64), state.storage.rows_at(places)
    yield from ((graphs[0], alpha, beta, weights), (graphs[1], beta, alpha, weights))


@leaf
def _add_inside(
    words: np.ndarray,
    families: Families,
    strings: np.ndarray,
    others: np.ndarray,
    weights: np.ndarray,
    rows: ListRows,
    spin: int,
    inside: np.ndarray,
) -> None:
    for k in range(len(strings)):
        i = strings[k]
        for entry in range(families.string_starts[i], families.string_starts[i + 1]):
            family = families.of_string[entry]
            for member in range(families.starts[family], families.starts[family + 1]):
                j = int64(families.members[member])
                if j == i:
                    continue
                if len(others):
                    row, column = (j, others[k]) if spin else (others[k], j)
                    if find(rows, row, column) < 0:
                        continue
                p, q, _ = single(words, i, j)
                inside[p, q] += weights[k]
