"""Reduced density matrices, in the conventions of PySCF's make_rdm12s(reorder=True).

g[p, q] = <q+ p>        G[p, q, r, s] = <p+ r+ s q>, with pq alpha and rs beta in Gab

Between two states, <...> is <bra| ... |ket>. All is collective, and the results are on the host of
every rank. `rank` is the order, 1 or 2.
"""

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.operators.density_terms import OppositeSpinSums, SameSpinSums
from fulqrum_gpu.operators.kinds import AnyState
from fulqrum_gpu.operators.list_density import list_densities
from fulqrum_gpu.spaces.list_storage import ListState
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.tables.observables import add_antisymmetric
from fulqrum_gpu.tables.workers import limiting_blas

Matrices = tuple[np.ndarray, ...]
#: g; (ga, gb); (g, G); or ((ga, gb), (Gaa, Gab, Gbb)), with Gba after Gab between two states.
Rdms = np.ndarray | Matrices | tuple[Matrices, Matrices]


def density_matrices(state: AnyState, rank: int, spin_summed: bool) -> Rdms:
    """Those of one state."""
    if spin_summed:
        return summed_between(state, state, rank)
    ones, twos = spin_resolved(state, rank)
    return ones if rank == 1 else (ones, twos)


def summed_over_spins(twos: Matrices) -> np.ndarray:
    """G from (Gaa, Gab, Gbb)."""
    aa, ab, bb = twos
    return aa + ab + ab.transpose(2, 3, 0, 1) + bb


def spin_resolved(state: AnyState, rank: int) -> tuple[Matrices, Matrices]:
    """(ga, gb), and for rank 2 (Gaa, Gab, Gbb)."""
    return resolved_between(state, state, rank)


def resolved_between(bra: AnyState, ket: AnyState, rank: int) -> tuple[Matrices, Matrices]:
    """The same between two states of one tiling."""
    ones, pairs, ab = _sums(bra, ket, rank, both_orders=False)
    if rank == 1:
        return ones, ()
    aa, bb = np.zeros(ab.shape), np.zeros(ab.shape)
    add_antisymmetric(pairs[0], aa)
    add_antisymmetric(pairs[1], bb)
    return ones, (aa, ab, bb)


def summed_between(bra: AnyState, ket: AnyState, rank: int) -> np.ndarray | Matrices:
    """g, or for rank 2 (g, G)."""
    ones, pairs, total = _sums(bra, ket, rank, both_orders=True)
    if rank == 1:
        return ones[0] + ones[1]
    add_antisymmetric(pairs[0] + pairs[1], total)
    return ones[0] + ones[1], total


def _sums(
    bra: AnyState, ket: AnyState, rank: int, *, both_orders: bool
) -> tuple[Matrices, Matrices, np.ndarray]:
    """(ga, gb); for rank 2 also each spin's G for p < r and q < s, and Gab or Gab + Gba."""
    _check(ket, rank)
    if bra is ket:
        bra = ket = _unmasked(ket)
    else:
        bra, ket = _unmasked(bra), _unmasked(ket)
    mixed = np.empty(0)
    if isinstance(bra, ListState) and isinstance(ket, ListState):
        with limiting_blas(1):
            ones, pairs, mixed = list_densities(bra, ket, int(rank))
        if rank == 2 and both_orders:
            mixed = np.add(mixed, mixed.transpose(2, 3, 0, 1), order="C")
    else:
        assert isinstance(bra, State) and isinstance(ket, State)
        with limiting_blas(1):
            ones, pairs = SameSpinSums(bra, ket, int(rank)).run()
        if rank == 2:
            opposite = OppositeSpinSums(bra, ket)
            mixed = opposite.both_orders() if both_orders else opposite.run()
    return tuple(one.T.copy() for one in ones), pairs, mixed


def _unmasked(state: AnyState) -> AnyState:
    """On the product of its strings, if that is where its list's work is done."""
    if isinstance(state, ListState) and state.storage.tiling.mask:
        return State(state.storage.in_product[0], state.storage.padded(state.vector))
    return state


def _check(state: AnyState, rank: int) -> None:
    if rank not in (1, 2):
        raise ValueError(f"the rank of a density matrix must be 1 or 2; got {rank!r}")
    storage, norb = state.storage, state.storage.subspace.norb
    storage.runtime.team.require_same({"density matrix ranks": rank})
    if rank == 2:
        what = f"the two-particle density matrices of {norb} orbitals"
        require_host_bytes(5 * DOUBLE.itemsize * norb**4, what)
