"""Checks of the small integers that describe a problem."""

from typing import Any

import numpy as np

MAX_ORBITALS = 128


def is_integer(value: object) -> bool:
    """Tell whether `value` is a Python or NumPy integer; a bool is not."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def checked_norb(norb: Any) -> int:
    """Return the number of spatial orbitals as an int from 1 to 128."""
    if not is_integer(norb):
        raise ValueError(f"the number of orbitals must be an integer, not {norb!r}")
    if not 1 <= norb <= MAX_ORBITALS:
        raise ValueError(f"{norb} orbitals: the limits are 1 to {MAX_ORBITALS} orbitals")
    return int(norb)


def checked_nelec(nelec: Any, norb: int) -> tuple[int, int]:
    """Return (n_alpha, n_beta) from a pair, or from a total split as PySCF does (odd one alpha)."""
    if isinstance(nelec, np.ndarray):
        nelec = nelec.tolist()
    pair = (nelec - nelec // 2, nelec // 2) if is_integer(nelec) else nelec
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(is_integer, pair))):
        raise ValueError(f"nelec must be two integers (n_alpha, n_beta), not {nelec!r}")
    n_alpha, n_beta = map(int, pair)
    if not (0 <= n_alpha <= norb and 0 <= n_beta <= norb):
        raise ValueError(
            f"nelec (--nelec) is ({n_alpha}, {n_beta}), but {norb} orbitals hold "
            f"0 to {norb} electrons of each spin"
        )
    return n_alpha, n_beta


def checked_symmetry(symmetry: Any) -> int:
    """Return the permutational symmetry of the two-electron integrals, 8 or 4."""
    if not is_integer(symmetry) or symmetry not in (8, 4):
        raise ValueError(f"symmetry (--symmetry) must be 8 or 4, not {symmetry!r}")
    return int(symmetry)
