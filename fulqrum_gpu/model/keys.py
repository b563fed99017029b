"""Determinants as keys: (n, 2 W) uint64, with W alpha words and then W beta words, low first."""

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.model.words import WORD_BITS, Words


def words_per_spin(norb: int) -> int:
    """W."""
    return -(-norb // WORD_BITS)


def words_of_keys(keys: ArrayLike, norb: int) -> tuple[np.ndarray, np.ndarray]:
    """The alpha and the beta strings, in a form that `to_words` takes."""
    array, width = np.asarray(keys), words_per_spin(norb)
    if array.shape[:1] == (0,):
        return np.empty(0, np.uint64), np.empty(0, np.uint64)
    if array.ndim != 2 or array.shape[1] != 2 * width or array.dtype.kind not in "iu":
        orbitals = f"{(width - 1) * WORD_BITS + 1} to {width * WORD_BITS}"
        raise ValueError(
            f"the keys of {orbitals} orbitals must be (n, {2 * width}) uint64, with "
            f"{width} alpha and then {width} beta word(s) for each determinant; got {array.dtype} "
            f"of shape {array.shape}"
        )
    if array.dtype.kind == "i" and array.min() < 0:
        raise ValueError("the keys hold negative numbers; orbital 63 needs uint64")
    array = array.astype(np.uint64, copy=False)
    return (array[:, 0], array[:, 1]) if width == 1 else (array[:, :2], array[:, 2:])


def keys_of(alpha: Words, beta: Words, norb: int) -> np.ndarray:
    """The keys of paired strings."""
    width = words_per_spin(norb)
    return np.hstack([alpha[:, :width], beta[:, :width]])
