"""H and S^2 as dense matrices on a few determinants."""

import numpy as np

from fulqrum_gpu.tables.bits import compiled, distance, leaf, popcount, single
from fulqrum_gpu.tables.elements import SpinIntegrals, same_spin_element


@leaf
def _terms(
    words: np.ndarray, shifted: np.ndarray, pair: np.ndarray, i: int, j: int, out: np.ndarray
) -> int:
    """Write (label, <i|E'_label|j>) for strings at most one excitation apart."""
    if distance(words, i, j):
        p, q, odd = single(words, i, j)
        out[0, 0], out[0, 1] = pair[p, q], 1 - 2 * odd
        return 1
    count = 0
    for p in range(len(pair)):
        if shifted[i, p]:
            out[count, 0], out[count, 1] = pair[p, p], shifted[i, p]
            count += 1
    return count


@compiled
def dense_matrices(
    spins: tuple[SpinIntegrals, SpinIntegrals],
    mixed: np.ndarray,
    words: tuple[np.ndarray, np.ndarray],
    shifted: tuple[np.ndarray, np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """H, and the sum over pq of E^alpha_qp E^beta_pq.

    `words` and `shifted` (occupations less the reference) have a row for each determinant.
    """
    (alpha, beta), pair, n = words, spins[0].pair, len(words[0])
    energy, flips = np.zeros((n, n)), np.zeros((n, n))
    left, right = np.empty((len(pair), 2), np.int64), np.empty((len(pair), 2), np.int64)
    for i in range(n):
        flips[i, i] = popcount(alpha[i, 0] & beta[i, 0]) + popcount(alpha[i, 1] & beta[i, 1])
        for j in range(i + 1):
            a, b = distance(alpha, i, j), distance(beta, i, j)
            if a + b > 2:
                continue
            value = 0.0
            if b == 0:
                value += same_spin_element(spins[0], alpha, i, j)
            if a == 0:
                value += same_spin_element(spins[1], beta, i, j)
            if a < 2 and b < 2:
                n_right = _terms(beta, shifted[1], pair, i, j, right)
                for k in range(_terms(alpha, shifted[0], pair, i, j, left)):
                    for m in range(n_right):
                        value += left[k, 1] * right[m, 1] * mixed[left[k, 0], right[m, 0]]
            energy[i, j] = energy[j, i] = value
            if a == 1 and b == 1:
                (p, q, odd_a), (r, s, odd_b) = single(alpha, i, j), single(beta, i, j)
                if p == s and q == r:
                    flips[i, j] = flips[j, i] = 1 - 2 * (odd_a ^ odd_b)
    return energy, flips
