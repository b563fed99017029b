"""Integrals in other orbitals: new orbital p is the sum over a of u[a, p] times old orbital a."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.model.integrals import Floats, averaged, real_array
from fulqrum_gpu.model.orbsym import Labels, pair_labels

#: How far u^T u may be from 1; an energy is then off by about as much, relatively.
ORTHOGONALITY = 1e-8
_UNMIXED = 1e-13  # a coefficient up to this size mixes no irreps
_AT_ONCE = 1 << 21  # integrals that are unpacked together


def checked_rotation(u: object, norb: int) -> Floats:
    """Refuse all but a real, orthogonal (norb, norb) matrix."""
    matrix = real_array(u, "the rotation u")
    if matrix.shape != (norb, norb):
        raise ValueError(f"the rotation u must have the shape {(norb, norb)}, not {matrix.shape}")
    if (error := np.abs(matrix.T @ matrix - np.eye(norb)).max()) > ORTHOGONALITY:
        raise ValueError(
            f"the rotation u is not orthogonal: u.T @ u is off 1 by {error:.2g}. It must give the "
            "new orbitals in the present ones, not in atomic orbitals, and in double precision; "
            "scipy.linalg.polar(u)[0] undoes rounding"
        )
    return matrix


def rotated_matrix(matrix: Floats, u: Floats) -> Floats:
    """u^T matrix u for a symmetric matrix, exactly symmetric."""
    product = u.T @ matrix @ u
    return averaged(product, product.T)


def rotated_pairs(matrix: Floats, pair_index: NDArray[np.int32], u: Floats) -> Floats:
    """(pq|rs) = sum u[a, p] u[b, q] u[c, r] u[d, s] (ab|cd), as a matrix over orbital pairs."""
    _, of_pairs = np.unique(pair_index, return_index=True)
    step = max(1, _AT_ONCE // pair_index.size)
    for _ in range(2):
        half = np.empty(matrix.shape)
        for start in range(0, len(matrix), step):
            rows = u.T @ matrix[start : start + step].take(pair_index, axis=1) @ u
            half[:, start : start + step] = rows.reshape(len(rows), -1)[:, of_pairs].T
        matrix = half
    return matrix


def rotated_labels(labels: tuple[int, ...], u: Floats) -> tuple[int, ...] | None:
    """Those of the new orbitals; None if one of them mixes old orbitals of different labels."""
    old = np.array(labels)
    new = old[np.abs(u).argmax(axis=0)]
    mixing = np.abs(u[old[:, None] != new]).max(initial=0)
    return tuple(new.tolist()) if mixing <= _UNMIXED else None


def drop_forbidden(
    orbsym: Labels, h1: Iterable[Floats], eri: Iterable[Floats], pair_index: NDArray[np.int32]
) -> None:
    """Zero, in place, the integrals whose orbitals' labels do not multiply to 0."""
    products, of_pairs = pair_labels(orbsym, pair_index)
    for matrix in h1:
        matrix[products != 0] = 0.0
    for matrix in eri:
        matrix[of_pairs[:, None] != of_pairs] = 0.0
