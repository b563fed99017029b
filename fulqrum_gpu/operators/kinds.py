"""Storages, operators and states of either kind: on a product of strings, or on a list."""

from collections.abc import Sequence

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.operators import list_density, weights
from fulqrum_gpu.operators.diagonal import StoredDiagonal
from fulqrum_gpu.operators.footprint import Uses
from fulqrum_gpu.operators.list_diagonal import ListDiagonal
from fulqrum_gpu.operators.list_operator import ListOperator, ListTerms
from fulqrum_gpu.operators.list_plan import ListDemand, log_listing, plan_listing
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.plan import Demand, log_tiling, plan_tiling
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.operators.weights import StringSizes
from fulqrum_gpu.parallel.distribution import Sign
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.list_storage import ListState, ListStorage
from fulqrum_gpu.spaces.list_subspace import ListSubspace
from fulqrum_gpu.spaces.listing import Listing
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.subspace import Subspace
from fulqrum_gpu.spaces.tiling import Tiling

AnyTiling = Tiling | Listing
AnyStorage = Storage | ListStorage
AnyState = State | ListState
AnyTerms = HamiltonianTerms | ListTerms
AnyOperator = Operator | ListOperator


def laid_out(
    runtime: Runtime,
    subspace: Subspace,
    sectors: Sequence[tuple[int, Sign | None]],
    vectors: float,
    found: Labels,
    hamiltonian: MolecularHamiltonian | None = None,
) -> AnyTiling:
    """Collective. For so many vectors of these irreps and signs, and any integrals' tables."""
    if isinstance(subspace, ListSubspace):
        irreps = tuple(dict.fromkeys(irrep for irrep, _ in sectors))
        return plan_listing(runtime, ListDemand(subspace, irreps, vectors, found, hamiltonian))
    longest = max((subspace.pattern(*key) for key in sectors), key=lambda p: p.dimension)
    return plan_tiling(runtime, Demand(subspace, longest, vectors, found, Uses(hamiltonian)))


def log_layout(tiling: AnyTiling, seconds: float) -> None:
    """Say what was set up."""
    if isinstance(tiling, Listing):
        log_listing(tiling, seconds)
    else:
        log_tiling(tiling, seconds)


def terms_on(tiling: AnyTiling, hamiltonian: MolecularHamiltonian, found: Labels) -> AnyTerms:
    """H on a tiling."""
    if isinstance(tiling, Listing):
        return ListTerms(tiling, hamiltonian, found)
    return HamiltonianTerms(tiling, hamiltonian, found)


def storage_on(where: AnyTiling | AnyTerms, irrep: int, sign: Sign | None) -> AnyStorage:
    """That of one sector. The terms of a list keep theirs, which are costly."""
    if isinstance(where, ListTerms):
        return where.storage(irrep)
    if isinstance(where, Listing):
        return ListStorage(where, irrep)
    return Storage(where if isinstance(where, Tiling) else where.tiling, irrep, sign)


def state_of(storage: AnyStorage, vector: Array) -> AnyState:
    """A vector with its storage."""
    return (
        ListState(storage, vector) if isinstance(storage, ListStorage) else State(storage, vector)
    )


def operator_on(terms: AnyTerms, storage: AnyStorage) -> AnyOperator:
    """H within a storage of the terms' tiling."""
    if isinstance(terms, ListTerms) and isinstance(storage, ListStorage):
        return terms.operator(storage)
    assert isinstance(terms, HamiltonianTerms) and isinstance(storage, Storage)
    return Operator(terms, storage)


def diagonal_on(terms: AnyTerms, storage: AnyStorage) -> StoredDiagonal | ListDiagonal:
    """Its diagonal."""
    if isinstance(terms, ListTerms) and isinstance(storage, ListStorage):
        return terms.diagonal(storage)
    assert isinstance(terms, HamiltonianTerms) and isinstance(storage, Storage)
    return StoredDiagonal(terms, storage)


def string_sizes(state: AnyState) -> tuple[StringSizes, StringSizes]:
    """Collective. Of the alpha and of the beta strings, by position."""
    if isinstance(state, ListState):
        return list_density.string_sizes(state)
    return weights.string_sizes(state)


def leading_determinants(state: AnyState, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Collective. The strings' positions and the amplitudes of largest magnitude, largest first."""
    if isinstance(state, ListState):
        return list_density.leading_determinants(state, count)
    return weights.leading_determinants(state, count)
