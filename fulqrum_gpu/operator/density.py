"""Reduced density matrices, in the conventions of PySCF's make_rdm12s(reorder=True).

g[p, q] = <q+ p>        G[p, q, r, s] = <p+ r+ s q>, with pq alpha and rs beta in Gab
"""

import functools
import threading
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.options import require_same
from fulqrum_gpu.operator.terms import Recipes, applies, string_ranges
from fulqrum_gpu.parallel.schedule import TERMS, Apply
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.observables import Overlaps, label_groups, overlaps, row_links


def string_weights(engine: Engine, x: Array) -> tuple[np.ndarray, np.ndarray]:
    """Collective. The squared norm of each alpha string's column and each beta string's row."""
    of_rows, of_columns = engine.device.square_sums(
        x.reshape(len(engine.rows), len(engine.columns))
    )
    alpha, beta = (np.zeros(len(graph)) for graph in engine.graphs)
    alpha[engine.columns.start : engine.columns.stop] = of_columns
    beta[engine.rows.start : engine.rows.stop] = of_rows
    return engine.team.sum(alpha), engine.team.sum(beta)


def density_matrices(engine: Engine, x: Array, rank: int, spin_summed: bool) -> Any:
    """Collective. `rank` is the order, 1 or 2; the results are on the host of every rank."""
    if rank not in (1, 2):
        raise ValueError(f"the rank of a density matrix must be 1 or 2; got {rank!r}")
    require_same(engine.team, {"density matrix ranks": rank})
    device, norb = engine.device, engine.graphs[0].norb
    if rank == 2:
        require_host_bytes(5 * 8 * norb**4, f"the two-particle density matrices of {norb} orbitals")
    orders = range(1, rank + 1)
    labels = {1: norb, 2: norb * (norb - 1) // 2}
    same = {
        (spin, k): device.zeros(device.overlap_copies(labels[k]), labels[k], labels[k])
        for spin in (0, 1)
        for k in orders
    }
    mixed = device.zeros(norb**2, norb**2) if rank == 2 else None
    parents = functools.cache(lambda graph, order: graph.parents(order))
    finding = threading.Lock()  # tables are built side by side, and several need the same parents

    def same_spin(graph: StringGraph, order: int, ranges: tuple[range, range]) -> Overlaps:
        with finding:
            families = parents(graph, order)
        return overlaps(graph, families, order, *ranges)

    def recipes(step: Apply) -> Recipes:
        alpha, beta = engine.graphs
        columns, rows = string_ranges(step, 0), string_ranges(step, 1)
        if step.term == "mixed":
            return {
                ("groups", columns): lambda: label_groups(alpha, *columns),
                ("half links", rows): lambda: row_links(beta, rows[1], rows[0], half=True),
            }
        graph, ranges = (alpha, columns) if step.term == "alpha" else (beta, rows)
        return {(graph, k, ranges): functools.partial(same_spin, graph, k, ranges) for k in orders}

    def contract(step: Apply, ket: Array, bra: Array) -> None:
        found = engine.observables.get_all(recipes(step))
        if step.term != "mixed":
            for k, table in zip(orders, found, strict=True):
                if len(table.heads):
                    out = same[int(step.term == "beta"), k]
                    device.overlaps(table, bra, ket, out, transposed=step.term == "alpha")
        elif len(found[0].heads) and len(found[1].heads):
            device.mixed_density(found[0], found[1], bra, ket, mixed)

    schedule = engine.schedule(TERMS if rank == 2 else ("alpha", "beta"), fetch=True)
    engine.observables.get_all({k: b for s in applies(schedule) for k, b in recipes(s).items()})
    engine.executor.run(schedule, x, x, contract)
    weights = string_weights(engine, x)

    def symmetric(spin: int, order: int) -> np.ndarray:
        half = engine.team.sum(device.to_host(same.pop((spin, order))).sum(axis=0))
        return half + half.T

    ones, twos = [], []
    for spin, graph in enumerate(engine.graphs):
        held = graph.occupations.astype(np.float64)
        ones.append(symmetric(spin, 1) + np.diag(weights[spin] @ held))
        if rank == 2:
            twos.append(_antisymmetric(symmetric(spin, 2), held.T * weights[spin] @ held))
    one = ones[0] + ones[1] if spin_summed else tuple(ones)
    if rank == 1:
        return one
    # Only r >= s was summed; the rest follows from <E_pq E_rs> = <E_qp E_sr>.
    summed = engine.team.sum(device.to_host(mixed)).reshape((norb,) * 4)
    r, s = np.tril_indices(norb, -1)
    summed[s, r] = summed[r, s].transpose(0, 2, 1)
    ab = np.ascontiguousarray(summed.transpose(2, 3, 0, 1))
    return one, (twos[0] + ab + summed + twos[1] if spin_summed else (twos[0], ab, twos[1]))


def _antisymmetric(pairs: np.ndarray, both_held: np.ndarray) -> np.ndarray:
    """G from <p+ r+ s q> for p < r and q < s, whose diagonal is to come from `both_held`."""
    norb = len(both_held)
    high, low = np.tril_indices(norb, -1)
    pairs[np.diag_indices_from(pairs)] += both_held[high, low]
    full = np.zeros((norb,) * 4)
    p, r = low[:, None], high[:, None]
    full[p, low, r, high] = full[r, high, p, low] = pairs
    full[r, low, p, high] = full[p, high, r, low] = -pairs
    return full
