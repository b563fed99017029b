"""The last call's integrals, which need no second check if the next call brings them again."""

import hashlib
import threading

import numpy as np

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian

_store = threading.local()


def checked_integrals(
    h1: object, eri: object, nelec: object, symmetry: int
) -> MolecularHamiltonian:
    """Arrays are known by their contents, since a caller may change them in place."""
    marks = _mark(h1), _mark(eri), repr(nelec), repr(symmetry)
    if None in marks or marks != getattr(_store, "marks", None):
        forget_integrals()
        _store.hamiltonian = MolecularHamiltonian(h1, eri, nelec=nelec, symmetry=symmetry)
        _store.marks = marks
    return _store.hamiltonian


def forget_integrals() -> None:
    """Free them."""
    vars(_store).clear()


def _mark(array: object) -> tuple[object, ...] | None:
    """None for anything but an array of real numbers."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f":
        return None
    return array.dtype, array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()
