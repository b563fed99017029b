"""Checks of arguments. Each raises a ValueError that names the argument and its value."""

from collections.abc import Iterable
from numbers import Real
from typing import TypeGuard

import numpy as np

MAX_ORBITALS = 128


def is_integer(value: object) -> TypeGuard[int]:
    """Tell whether `value` is a Python or NumPy integer; a bool is not."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def require_choice(name: str, value: object, choices: tuple[str, ...], prefix: str = "") -> str:
    """Return the choice that `value` is, or is but for `prefix`."""
    for choice in choices:
        if isinstance(value, str) and choice in (value, prefix + value):
            return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def require_count(name: str, value: object, least: int) -> int:
    """Return a whole number of at least `least` as an int."""
    if not is_integer(value) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")
    return int(value)


def require_counts(name: str, values: object, least: int) -> tuple[int, ...]:
    """Return one or more whole numbers of at least `least` as a tuple."""
    given = tuple(values) if isinstance(values, Iterable) else (values,)
    counts = tuple(int(value) for value in given if is_integer(value) and value >= least)
    if not given or len(counts) < len(given):
        raise ValueError(f"{name} must hold whole numbers of at least {least}; got {given}")
    return counts


def require_number(name: str, value: object, low: float, high: float, *, open_low: bool) -> float:
    """Return a real number from `low` to `high` as a float; `open_low` rules out `low` itself."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number <= high or (number == low and not open_low):
            return number
    limits = f"above {low:g}" if open_low else f"at least {low:g}"
    if high < np.inf:
        limits += f" and at most {high:g}"
    raise ValueError(f"{name} must be a number {limits}; got {value!r}")


def checked_norb(norb: object) -> int:
    """Return the number of spatial orbitals as an int from 1 to 128."""
    if not is_integer(norb):
        raise ValueError(f"the number of orbitals must be an integer, not {norb!r}")
    if not 1 <= norb <= MAX_ORBITALS:
        raise ValueError(f"{norb} orbitals: the limits are 1 to {MAX_ORBITALS} orbitals")
    return int(norb)


def checked_nelec(nelec: object, norb: int) -> tuple[int, int]:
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


def checked_symmetry(symmetry: object) -> int:
    """Return the permutational symmetry of the two-electron integrals, 8 or 4."""
    if not is_integer(symmetry) or symmetry not in (8, 4):
        raise ValueError(f"symmetry (--symmetry) must be 8 or 4, not {symmetry!r}")
    return int(symmetry)
