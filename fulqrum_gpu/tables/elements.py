"""Matrix elements of the two same-spin terms.

With E_pp = E'_pp + n_p for a reference occupation n,

    H = H_alpha + H_beta + sum over pq, rs of (pq|rs) E'^alpha_pq E'^beta_rs,

where each spin's one-electron integrals have taken in the other spin's reference.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.tables.bits import below, flip, leaf, lowest, lowest_two, single


class SpinIntegrals(NamedTuple):
    """One spin's term; (pq|rs) = eri[pair[p, q], pair[r, s]]."""

    h1: np.ndarray
    eri: np.ndarray
    pair: np.ndarray
    constant: float


def fold_reference(
    hamiltonian: MolecularHamiltonian, alpha_reference: np.ndarray, beta_reference: np.ndarray
) -> tuple[SpinIntegrals, SpinIntegrals]:
    """The integrals of H_alpha and H_beta, each with half of the constant."""
    pair, (aa, ab, bb) = hamiltonian.pair_index, hamiltonian.eri_pairs
    held_a, held_b = (pair.diagonal()[n != 0] for n in (alpha_reference, beta_reference))
    half = float(hamiltonian.constant - ab[np.ix_(held_a, held_b)].sum()) / 2
    h_a = hamiltonian.h1_spin[0] + ab[:, held_b].sum(axis=1)[pair]
    h_b = hamiltonian.h1_spin[1] + ab[held_a].sum(axis=0)[pair]
    return SpinIntegrals(h_a, aa, pair, half), SpinIntegrals(h_b, bb, pair, half)


@leaf
def diagonal_element(spin: SpinIntegrals, lo: int, hi: int) -> float:
    """<I| H_spin |I>."""
    h1, eri, pair, value = spin
    while lo or hi:
        p = lowest(lo, hi)
        lo, hi = flip(lo, hi, p)
        value += h1[p, p]
        rest_lo, rest_hi = lo, hi
        while rest_lo or rest_hi:
            q = lowest(rest_lo, rest_hi)
            rest_lo, rest_hi = flip(rest_lo, rest_hi, q)
            value += eri[pair[p, p], pair[q, q]] - eri[pair[p, q], pair[q, p]]
    return value


@leaf
def single_element(spin: SpinIntegrals, words: np.ndarray, i: int, j: int) -> float:
    """<i| H_spin |j> for strings one excitation apart."""
    h1, eri, pair, _ = spin
    p, q, odd = single(words, i, j)
    value = h1[p, q]
    lo, hi = words[i, 0] & words[j, 0], words[i, 1] & words[j, 1]
    while lo or hi:
        k = lowest(lo, hi)
        lo, hi = flip(lo, hi, k)
        value += eri[pair[p, q], pair[k, k]] - eri[pair[p, k], pair[k, q]]
    return -value if odd else value


@leaf
def double_element(spin: SpinIntegrals, words: np.ndarray, i: int, j: int) -> float:
    """<i| H_spin |j> for strings two excitations apart."""
    _, eri, pair, _ = spin
    lo, hi = words[i, 0] & words[j, 0], words[i, 1] & words[j, 1]
    p, r = lowest_two(words[i, 0] ^ lo, words[i, 1] ^ hi)
    q, s = lowest_two(words[j, 0] ^ lo, words[j, 1] ^ hi)
    value = eri[pair[p, q], pair[r, s]] - eri[pair[p, s], pair[r, q]]
    odd = (below(lo, hi, p) + below(lo, hi, q) + below(lo, hi, r) + below(lo, hi, s)) & 1
    return -value if odd else value
