"""Abelian symmetry found from the integrals themselves, since ORBSYM is often absent or wrong."""

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.tables.bits import compiled, lowest

_MOST_GENERATORS = 62


def find_irreps(hamiltonian: MolecularHamiltonian, threshold: float) -> np.ndarray:
    """A bit mask for each orbital, such that integrals whose masks do not XOR to 0 vanish.

    Each orbital starts with a bit of its own, and each integral above the threshold that breaks
    the rule eliminates one bit. The threshold shrinks with integrals that are all below 1.
    """
    norb, pair_index = hamiltonian.norb, hamiltonian.pair_index
    masks = np.zeros((norb, 2), np.int64)
    orbitals = np.arange(1, norb)  # a common factor means nothing, so orbital 0 keeps mask 0
    masks[orbitals, orbitals // 64] = np.left_shift(1, orbitals % 64)
    pairs = np.empty((pair_index.max() + 1, 2), np.int64)
    pairs[pair_index] = np.moveaxis(np.indices((norb, norb)), 0, -1)
    distinct = list({id(block): block for block in hamiltonian.eri_pairs}.values())
    largest = max(max(a.max(), -a.min()) for a in (*distinct, *hamiltonian.h1_spin))
    threshold *= min(1.0, largest)
    for block in distinct:
        _impose(masks, pairs, pairs, block, threshold)
    for h1 in hamiltonian.h1_spin:
        column = np.abs(h1).reshape(-1, 1)
        column.flags.writeable = False
        rows = np.ascontiguousarray(np.indices((norb, norb)).reshape(2, -1).T)
        _impose(masks, rows, np.zeros((1, 2), np.int64), column, threshold)
    bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
    bits = bits[:, bits.any(axis=0)][:, :_MOST_GENERATORS].astype(np.int64)
    return bits @ np.left_shift(1, np.arange(bits.shape[1]))


def string_sectors(occupations: np.ndarray, irreps: np.ndarray) -> np.ndarray:
    """The symmetry of each string: the XOR of its orbitals' masks."""
    sectors = np.zeros(len(occupations), np.int64)
    for p in np.flatnonzero(irreps):
        sectors ^= occupations[:, p] * irreps[p]
    return sectors


@compiled
def _impose(
    masks: np.ndarray, rows: np.ndarray, columns: np.ndarray, block: np.ndarray, threshold: float
) -> None:
    for i in range(len(rows)):
        p, q = rows[i, 0], rows[i, 1]
        for j in range(len(columns)):
            if abs(block[i, j]) > threshold:
                r, s = columns[j, 0], columns[j, 1]
                lo = masks[p, 0] ^ masks[q, 0] ^ masks[r, 0] ^ masks[s, 0]
                hi = masks[p, 1] ^ masks[q, 1] ^ masks[r, 1] ^ masks[s, 1]
                if lo or hi:
                    bit = lowest(lo, hi)
                    for t in range(len(masks)):
                        if masks[t, bit >> 6] >> (bit & 63) & 1:
                            masks[t, 0] ^= lo
                            masks[t, 1] ^= hi
