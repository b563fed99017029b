"""Labels of orbitals under an abelian point group: integers from 0 that multiply by XOR."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.model.integrals import Floats

Labels = NDArray[np.int64]

#: Integrals up to this size do not count against a symmetry, unless the user says otherwise.
SYMMETRY_THRESHOLD = 1e-11


def scaled_threshold(threshold: float, integrals: Iterable[Floats]) -> float:
    """The threshold, which shrinks with integrals that are all below 1."""
    largest = max(max(array.max(), -array.min()) for array in integrals)
    return threshold * min(1.0, float(largest))


def pair_labels(orbsym: Labels, pair_index: NDArray[np.int32]) -> tuple[Labels, Labels]:
    """The product of two orbitals' labels: as [p, q], and by the pair's index."""
    products = orbsym[:, None] ^ orbsym
    of_pairs = np.zeros(pair_index.max() + 1, np.int64)
    of_pairs[pair_index] = products
    return products, of_pairs


def largest_forbidden(
    orbsym: Labels, h1: Sequence[Floats], eri: Sequence[Floats], pair_index: NDArray[np.int32]
) -> float:
    """The largest |h[p, q]| or |(pq|rs)| whose orbitals' labels do not multiply to 0.

    Each of `eri` is a matrix over orbital pairs: (pq|rs) = M[pair_index[p, q], pair_index[r, s]].
    """
    products, of_pairs = pair_labels(orbsym, pair_index)
    largest = max(np.abs(matrix[products != 0]).max(initial=0) for matrix in h1)
    for matrix in eri:
        for label, row in zip(of_pairs, matrix, strict=True):
            largest = max(largest, np.abs(row[of_pairs != label]).max(initial=0))
    return float(largest)


def string_irreps(occupations: NDArray[np.integer], orbsym: Labels) -> Labels:
    """The XOR of the labels of each string's orbitals; `occupations` is (strings, orbitals)."""
    irreps = np.zeros(len(occupations), np.int64)
    for p in np.flatnonzero(orbsym):
        irreps ^= occupations[:, p].astype(np.int64) * orbsym[p]
    return irreps
