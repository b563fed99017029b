"""Operators on storages, set up without a solve."""

from contextlib import closing, contextmanager

import numpy as np

from fulqrum_gpu import GpuConfig
from fulqrum_gpu.formats.chunks import Chunk
from fulqrum_gpu.model.subspace import resolve_strings
from fulqrum_gpu.operators.plan import Demand, plan_tiling
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.parallel import grid, windows
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces import storage as storage_module
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.tables.symmetry import find_irreps

EXCHANGES = ["panel", "ring", "two_level"]


def use_small_parts(monkeypatch):
    """Several slabs, bands and chunks, and runs of several strings."""
    monkeypatch.setattr(windows, "SLAB", 40)
    monkeypatch.setattr(windows, "_LEAST_COLUMNS", 3)
    monkeypatch.setattr(windows, "_LEAST_BANDED", 9)
    monkeypatch.setattr(storage_module, "CHUNK", 30)
    monkeypatch.setattr(grid, "_UNEVENNESS", 0.6)


@contextmanager
def terms_on(comm, hamiltonian, strings, orbsym, exchange="auto", inner=None, **keywords):
    config = GpuConfig(exchange=exchange, kernels=keywords.pop("kernels", "auto"))
    keywords |= {"comm": comm, "config": config, "intra_node_size": 2}
    with closing(Runtime(keywords)) as runtime, runtime.active():
        subspace = Subspace(resolve_strings(hamiltonian, *strings), orbsym, runtime.workers, inner)
        found = find_irreps(hamiltonian, 0.0)
        demand = Demand(subspace, subspace.pattern(subspace.irreps[0], None), 2, found)
        yield HamiltonianTerms(plan_tiling(runtime, demand), hamiltonian, found)


def stored(storage, matrix):
    state = State(storage, storage.empty())
    chunk = Chunk.of_matrix(*map(range, matrix.shape), matrix)
    storage.fill(storage.subspace.strings, [chunk], state.vector)
    return state


def product(operator, state):
    y = State(operator.target, operator.target.empty())
    y.vector[:] = np.nan
    operator.apply(state.vector, y.vector)
    return y
