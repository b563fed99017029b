"""The host tables against comparisons of all pairs."""

import threading
import time
from contextlib import closing

import numpy as np
import pytest
from reference import ladder, random_integrals, random_strings

from fulqrum_gpu import MolecularHamiltonian
from fulqrum_gpu.model.strings import as_string_set
from fulqrum_gpu.tables import families
from fulqrum_gpu.tables.graph import StringGraph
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
    graph = StringGraph(as_string_set(strings, norb), Workers(2))
    apart = np.array([[(a & ~b).bit_count() for b in strings] for a in strings])
    np.testing.assert_array_equal(graph.single_counts, (apart == 1).sum(axis=1))
    np.testing.assert_array_equal(graph.double_counts, (apart == 2).sum(axis=1))

    rows, others = range(2, len(strings)), range(1, len(strings) - 2)
    links = np.transpose(graph.links(rows, others, shifted=False)).tolist()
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
