"""Compiled helpers for 128-bit strings held as two int64 words, low word first."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba import types
from numba.extending import intrinsic

from fulqrum_gpu.compiling import jitted

#: numba's cast. It also stops a literal argument from compiling a function once more.
int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    """Compile on first use, keep on disk, and run without the interpreter lock."""
    return jitted(function, error_model="numpy")


def leaf(function: _Function) -> _Function:
    """The same for a function that allocates nothing: threads then share no reference counts."""
    return jitted(function, error_model="numpy", _nrt=False)


def _popcount(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate


popcount: Callable[[int], int] = intrinsic(_popcount)


@leaf
def lowest(lo: int, hi: int) -> int:
    """The lowest occupied orbital of a string that is not empty."""
    return popcount(~lo & (lo - 1)) if lo else 64 + popcount(~hi & (hi - 1))


@leaf
def flip(lo: int, hi: int, p: int) -> tuple[int, int]:
    """The string with orbital p's occupation reversed."""
    return (lo ^ (1 << p), hi) if p < 64 else (lo, hi ^ (1 << (p - 64)))


@leaf
def below(lo: int, hi: int, p: int) -> int:
    """The number of electrons in orbitals below p."""
    if p < 64:
        return popcount(lo & ~(-1 << p))
    return popcount(lo) + popcount(hi & ~(-1 << (p - 64)))


@leaf
def lowest_two(lo: int, hi: int) -> tuple[int, int]:
    """The two lowest occupied orbitals, ascending."""
    p = lowest(lo, hi)
    lo, hi = flip(lo, hi, p)
    return p, lowest(lo, hi)


@leaf
def list_occupied(lo: int, hi: int, orbitals: np.ndarray) -> int:
    """Write the occupied orbitals, ascending, and return their number."""
    count = 0
    while lo or hi:
        p = lowest(lo, hi)
        lo, hi = flip(lo, hi, p)
        orbitals[count] = p
        count += 1
    return count


@leaf
def single(words: np.ndarray, i: int, j: int) -> tuple[int, int, int]:
    """(p, q, odd) with <i| E_pq |j> = (-1)^odd, for strings one excitation apart."""
    lo, hi = words[i, 0] & words[j, 0], words[i, 1] & words[j, 1]
    p = lowest(words[i, 0] ^ lo, words[i, 1] ^ hi)
    q = lowest(words[j, 0] ^ lo, words[j, 1] ^ hi)
    return p, q, (below(lo, hi, p) + below(lo, hi, q)) & 1


@leaf
def distance(words: np.ndarray, i: int, j: int) -> int:
    """The number of excitations between two strings."""
    return popcount(words[i, 0] & ~words[j, 0]) + popcount(words[i, 1] & ~words[j, 1])
