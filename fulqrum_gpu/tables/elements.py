"""Matrix elements of the two same-spin terms.

With E_pp = E'_pp + n_p for a reference occupation n,

    H = H_alpha + H_beta + sum over pq, rs of (pq|rs) E'^alpha_pq E'^beta_rs,

where each spin's one-electron integrals have taken in the other spin's reference.
"""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.tables.bits import below, distance, flip, leaf, lowest, lowest_two, single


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
def antisymmetrized(eri: np.ndarray, pair: np.ndarray, p: int, r: int, q: int, s: int) -> float:
    """(pq|rs) - (ps|rq): up to its sign, the element of the double excitation qs -> pr."""
    at = np.uint32  # which spares numba the test for a negative index
    direct = eri[at(pair[at(p), at(q)]), at(pair[at(r), at(s)])]
    return direct - eri[at(pair[at(p), at(s)]), at(pair[at(r), at(q)])]


@leaf
def double(bra_lo: int, bra_hi: int, ket_lo: int, ket_hi: int) -> tuple[int, int, int, int, int]:
    """(p, r, q, s, sign) of the double excitation qs -> pr from the ket to the bra."""
    lo, hi = bra_lo & ket_lo, bra_hi & ket_hi
    p, r = lowest_two(bra_lo ^ lo, bra_hi ^ hi)
    q, s = lowest_two(ket_lo ^ lo, ket_hi ^ hi)
    odd = (below(lo, hi, p) + below(lo, hi, q) + below(lo, hi, r) + below(lo, hi, s)) & 1
    return p, r, q, s, 1 - 2 * odd


@leaf
def double_element(spin: SpinIntegrals, words: np.ndarray, i: int, j: int) -> float:
    """<i| H_spin |j> for strings two excitations apart."""
    p, r, q, s, sign = double(words[i, 0], words[i, 1], words[j, 0], words[j, 1])
    return sign * antisymmetrized(spin.eri, spin.pair, p, r, q, s)


@leaf
def same_spin_element(spin: SpinIntegrals, words: np.ndarray, i: int, j: int) -> float:
    """<i| H_spin |j> for strings at most two excitations apart."""
    apart = distance(words, i, j)
    if apart == 2:
        return double_element(spin, words, i, j)
    if apart == 1:
        return single_element(spin, words, i, j)
    return diagonal_element(spin, words[i, 0], words[i, 1])
