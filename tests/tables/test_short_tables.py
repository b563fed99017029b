"""The GPU's short tables hold the links of the FP64 ones, each exactly once."""

import numpy as np
import pytest

from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.tables.mixed import WINDOW, MixedLayout, MixedShape
from fulqrum_gpu.tables.short_mixed import LABEL_BITS, bundled_heads, short_tiles
from fulqrum_gpu.tables.workers import Workers


def layout_of(case, shared):
    hamiltonian, strings = generated_problem(*case)
    graph = Subspace((strings, strings), None, Workers(1)).alpha.graph
    codes, shape = np.zeros(case[0], np.int64), MixedShape(shared, 40, 24)
    return MixedLayout(hamiltonian, graph, graph, codes, lambda _: shape), np.arange(case[2])


@pytest.mark.parametrize(
    ("case", "shared"),
    [((12, 5, 333), 1 << 17), ((20, 3, 500), 1 << 14), ((40, 4, 33_000), 1 << 18)],
)
def test_tiles(case, shared):
    layout, strings = layout_of(case, shared)
    tiles = layout.tiles([strings[-300:]], strings)
    short = short_tiles(tiles)
    quad, lane, step, half = np.nonzero(tiles.words)
    word, label = (
        tiles.words[quad, lane, step, half].astype(int),
        tiles.labels[quad, lane % 4, step],
    )
    group = np.searchsorted(short.firsts, quad, "right") - 1
    source = (label >> 16) * WINDOW + (word >> 1) - 1
    expected = np.stack([group, lane // 4 + 8 * half, label & 0xFFFF, source, word & 1], 1)

    quad, lane, h, s, e = np.nonzero(short.words)
    word, entry = short.words[quad, lane, h, s, e], short.entries[quad, 8 * h + lane % 4 * 2 + e]
    group = np.searchsorted(short.firsts, quad, "right") - 1
    source = short.windows[quad, lane % 4, h, e].astype(int) * WINDOW + (word & 0x7FFF) - 1
    found = np.stack([group, lane // 4 * 2 + s, entry % (1 << LABEL_BITS), source, word >> 15], 1)
    assert sorted(found.tolist()) == sorted(expected.tolist())
    assert (entry >> LABEL_BITS + 1 == group % short.tiles).all()
    assert ((entry >> LABEL_BITS & 1) == (quad + 1 == short.firsts[group + 1])).all()


@pytest.mark.parametrize(("rows", "groups"), [(2, 10), (4, 5), (4, 1)])
def test_bundles(rows, groups):
    layout, strings = layout_of((20, 3, 500), 1 << 14)
    items = layout.items(strings, strings[7:400])
    expected = [
        (r, p, k) for r, p, first, n in items.heads.tolist() for k in range(first, first + n)
    ]
    heads = bundled_heads(items, rows, groups)
    found = [
        (head[0] * rows + r, head[1], head[2 + r] - k)
        for head in heads.tolist()
        for r in range(rows)
        for k in range(head[2 + rows + r])
    ]
    assert sorted(found) == sorted(expected)
    assert heads[:, 2 + rows :].max() <= 8 * groups
    assert (np.diff(heads[:, 0]) >= 0).all()
