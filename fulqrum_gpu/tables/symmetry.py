"""Abelian symmetry found from the integrals themselves, since ORBSYM is often absent or wrong."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.tables.bits import compiled, lowest

_MOST_GENERATORS = 62
#: Up to 8 irreps, as in D2h. Finer blocks and classes would leave the kernels nearly empty.
USEFUL_GENERATORS = 3
_found: WeakKeyDictionary[MolecularHamiltonian, dict[float, Labels]] = WeakKeyDictionary()


def find_irreps(hamiltonian: MolecularHamiltonian, threshold: float) -> np.ndarray:
    """A bit mask for each orbital, such that integrals whose masks do not XOR to 0 vanish.

    The threshold shrinks with integrals that are all below 1. The answer is kept while they last.
    """
    known = _found.setdefault(hamiltonian, {})
    if threshold not in known:
        known[threshold] = _masks(hamiltonian, threshold)
    return known[threshold].copy()


def _masks(hamiltonian: MolecularHamiltonian, threshold: float) -> np.ndarray:
    """Each orbital starts with a bit of its own; each integral that breaks the rule takes one."""
    norb, pair_index = hamiltonian.norb, hamiltonian.pair_index
    masks = np.zeros((norb, 2), np.int64)
    orbitals = np.arange(1, norb)  # a common factor means nothing, so orbital 0 keeps mask 0
    masks[orbitals, orbitals // 64] = np.left_shift(1, orbitals % 64)
    pairs = np.empty((pair_index.max() + 1, 2), np.int64)
    pairs[pair_index] = np.moveaxis(np.indices((norb, norb)), 0, -1)
    threshold = hamiltonian._negligible(threshold)
    for block in hamiltonian._distinct_eri():
        _impose(masks, pairs, pairs, block, threshold)
    for h1 in hamiltonian.h1_spin:
        column = np.abs(h1).reshape(-1, 1)
        column.flags.writeable = False
        rows = np.ascontiguousarray(np.indices((norb, norb)).reshape(2, -1).T)
        _impose(masks, rows, np.zeros((1, 2), np.int64), column, threshold)
    bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
    bits = bits[:, bits.any(axis=0)][:, :_MOST_GENERATORS].astype(np.int64)
    return bits @ np.left_shift(1, np.arange(bits.shape[1]))


def generators(*labellings: Labels) -> list[Labels]:
    """The bits of the labellings in turn, as 0 or 1 for each orbital, less those that add nothing.

    A bit adds nothing if it is the XOR of earlier ones and of the constant 1.
    """
    norb = len(labellings[0])
    reduced = [(1 << norb) - 1]
    found = []
    for labels in labellings:
        for bit in range(int(labels.max()).bit_length()):
            column = labels >> bit & 1
            rest = sum(1 << p for p in np.flatnonzero(column).tolist())
            for earlier in reduced:
                rest = min(rest, rest ^ earlier)
            if rest:
                reduced.append(rest)
                found.append(column)
    return found


def labels_from(columns: Sequence[Labels], norb: int) -> Labels:
    """The labels whose bit k is columns[k]."""
    return sum((column << k for k, column in enumerate(columns)), np.zeros(norb, np.int64))


def class_codes(orbsym: Labels, found: Labels) -> Labels:
    """Small labels that tell apart all that `orbsym` does, and some more of what `found` does."""
    count = max(USEFUL_GENERATORS, len(generators(orbsym)))
    return labels_from(generators(orbsym, found)[:count], len(orbsym))


def most_even_labels(found: Labels, occupations: Sequence[np.ndarray]) -> Labels:
    """At most eight irreps: `found`, or the subgroup of it that splits the strings most evenly.

    Model Hamiltonians can have dozens of generators. Each new bit is a product of those, to which
    factors are added for as long as the blocks shrink.
    """
    candidates = generators(found)
    if len(candidates) <= USEFUL_GENERATORS:
        return found
    parities = [[string_irreps(spin, column) for spin in occupations] for column in candidates]

    def crowding(irreps: Sequence[Labels]) -> int:
        return sum(int(np.square(np.bincount(spin)).sum()) for spin in irreps)

    labels = np.zeros_like(found)
    irreps = [np.zeros(len(spin), np.int64) for spin in occupations]
    for bit in range(USEFUL_GENERATORS):
        while True:
            trials = [
                [old ^ new << bit for old, new in zip(irreps, parity, strict=True)]
                for parity in parities
            ]
            best = int(np.argmin([crowding(trial) for trial in trials]))
            if crowding(trials[best]) >= crowding(irreps):
                break
            irreps = trials[best]
            labels ^= candidates[best] << bit
    return labels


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
