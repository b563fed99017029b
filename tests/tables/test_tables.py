"""The host tables against comparisons of all pairs."""

import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from reference import ladder, random_integrals, random_problem, random_strings

from fulqrum_gpu import MolecularHamiltonian
from fulqrum_gpu.devices.cuda_launch import CudaTerms
from fulqrum_gpu.model.orbsym import string_irreps
from fulqrum_gpu.model.strings import as_string_set
from fulqrum_gpu.tables import families
from fulqrum_gpu.tables.elements import fold_reference
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.links import FIELDS, linking, list_links
from fulqrum_gpu.tables.panels import build_panels
from fulqrum_gpu.tables.symmetry import find_irreps
from fulqrum_gpu.tables.workers import Workers


@pytest.mark.parametrize("seed", range(10))
def test_links_and_counts(seed, monkeypatch):
    monkeypatch.setattr(families, "_PASS_ENTRIES", 50)
    rng = np.random.default_rng(seed)
    norb = int(rng.choice([9, 64, 65, 128]))
    active = rng.choice(norb, 9, replace=False).tolist()
    filled = sum(1 << p for p in range(norb) if p not in active and rng.random() < seed / 9)
    patterns = random_strings(rng, 9, rng.integers(1, 9), 40)
    strings = sorted(
        filled + sum(1 << p for i, p in enumerate(active) if s >> i & 1) for s in patterns
    )
    graph = StringGraph(as_string_set(strings, norb), np.arange(len(strings)), Workers(2))
    apart = np.array([[(a & ~b).bit_count() for b in strings] for a in strings])
    np.testing.assert_array_equal(graph.single_counts, (apart == 1).sum(axis=1))
    np.testing.assert_array_equal(graph.double_counts, (apart == 2).sum(axis=1))

    rows, others = np.arange(2, len(strings)), np.arange(1, len(strings) - 2, 2)
    meant = linking(graph, rows, others, np.ones((norb, norb), bool), shifted=False)
    table = np.empty((len(rows) * meant.most, FIELDS), np.int64)
    links = table[: list_links(meant, 0, len(rows), table)].tolist()
    assert len(set(map(tuple, links))) == len(links)
    block = apart[np.ix_(rows, others)]
    assert len(links) == (block == 1).sum() + graph.nelec * (block == 0).sum()
    for row, other, p, q, odd in links:
        assert ladder(strings[others[other]], (p, 1), (q, 0)) == (strings[rows[row]], (-1) ** odd)

    cuts = np.sort(np.append([0, len(strings)], rng.integers(len(strings), size=9)))
    spans = list(map(slice, cuts[:-1], cuts[1:]))
    for most, linked in enumerate(graph.linked_ranges(cuts), 1):
        assert linked.tolist() == [[(apart[i, j] <= most).any() for j in spans] for i in spans]


@pytest.mark.parametrize("seed", range(6))
def test_symmetry_found_is_exactly_that_of_the_integrals(seed):
    rng = np.random.default_rng(seed)
    h1, eri = random_integrals(rng, 9, ["restricted", "unrestricted", "fourfold"][seed % 3], 8)
    irreps = find_irreps(MolecularHamiltonian(h1, eri, symmetry=4), 0.0)
    pair = irreps[:, None] ^ irreps
    np.testing.assert_array_equal(pair[:, :, None, None] == pair, eri[1] != 0)


def test_no_work_outlives_an_interrupted_map():
    started, ended = threading.Event(), []

    def work(item):
        if item == 0:
            started.wait()
            raise KeyboardInterrupt
        started.set()
        time.sleep(0.1)
        ended.append(item)

    with closing(Workers(2)) as workers:
        with pytest.raises(KeyboardInterrupt):
            workers.map(work, range(50))
        seen = list(ended)
    assert 1 in seen and ended == seen and len(seen) < 49


def same_spin_panels(hamiltonian, strings, rows, sources, costs):
    with closing(Workers(2)) as workers:
        graph = StringGraph(
            as_string_set(strings, hamiltonian.norb), np.arange(len(strings)), workers
        )
        spin = fold_reference(hamiltonian, graph.reference, 0 * graph.reference)[0]
        sectors = string_irreps(graph.occupations, find_irreps(hamiltonian, 0.0))
        return build_panels(graph, spin, sectors, rows, sources, workers, costs)


def few_excitations(norb, nelec):
    """All singles and doubles of the lowest string."""
    return [s for s in range(1 << norb) if s.bit_count() == nelec and (s >> nelec).bit_count() < 3]


@pytest.mark.parametrize("costs", [None, CudaTerms.panel_costs])
@pytest.mark.parametrize("seed", range(6))
def test_panels_add_up_to_the_matrix(seed, costs):
    """Read as the CUDA kernel does. With no beta electrons they are H less half its constant."""
    norb, nelec = [(11, 5), (13, 2), (10, 4)][seed % 3]
    problem = random_problem(seed, norb, (nelec, 0), (70, 1), irreps=[1, 4][seed // 3])
    if seed % 3 == 0:
        problem = replace(problem, alpha=few_excitations(norb, nelec))
    n = len(problem.alpha)
    rows, sources = np.arange(seed, n), np.arange(n - seed)
    panels = same_spin_panels(problem.hamiltonian(), problem.alpha, rows, sources, costs)
    found, fragments = np.zeros((len(rows) + 1, len(sources))), panels.fragments.reshape(-1, 8, 8)
    for (first, width, tiles, _), outputs in zip(panels.heads, panels.rows, strict=True):
        assert (outputs[: 8 * tiles - 7] >= 0).all() and (outputs[8 * tiles :] < 0).all()
        for step in panels.orders.reshape(-1, 8, 2)[first : first + -(-width // 8)]:
            assert (step[:tiles, 1] >= 0).all() and (step[tiles:, 1] < 0).all()
            places = np.ix_(outputs[: 8 * tiles], step[:, 0])
            np.add.at(found, places, fragments[step[:tiles, 1]].reshape(-1, 8))
    expected = (problem.dense() - problem.constant / 2 * np.eye(n))[np.ix_(rows, sources)]
    np.testing.assert_allclose(found[:-1], expected, rtol=0, atol=1e-12)
    assert not found[-1].any()


def test_few_excitations_of_many_electrons_take_few_atomic_additions():
    strings = few_excitations(16, 8)
    hamiltonian = MolecularHamiltonian(*random_integrals(np.random.default_rng(0), 16), symmetry=8)
    every = np.arange(len(strings))
    plain, merged = (
        np.count_nonzero(same_spin_panels(hamiltonian, strings, every, every, costs).rows >= 0)
        for costs in (None, CudaTerms.panel_costs)
    )
    # A double needs 12 cliques of one kind for its neighbours, but only 4 balls and 2 others.
    assert merged <= plain <= 7 * len(strings)
