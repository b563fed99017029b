"""Finding measured samples in what holds them: dicts, lists, and Qiskit's results.

Qiskit's classes are known by their names and attributes, so it is never imported.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.files import quoted
from fulqrum_gpu.formats.limits import NESTING

Counted = Iterable[tuple[object, object]]

_LIKE_A_SAMPLE = re.compile(r"[\s\d]*|\s*0[xb][\da-f\s]+", re.I)
_SHOT = str | int | np.integer
_NAMES_SHOWN = 8


class Pairs(list[tuple[object, object]]):
    """The members of an object, kept as a list so that repeated keys are seen."""


@runtime_checkable
class BitArray(Protocol):
    """Shots as big-endian bytes, of shape (..., shots, bytes). Bits past `num_bits` are junk."""

    array: NDArray[np.uint8]
    num_bits: int


def batches(given: object, depth: int = 0) -> Iterator[Counted | BitArray]:
    """Yield each BitArray in `given`, and the (sample, count) of each dict or list of shots."""
    NESTING.require(depth)
    kind = type(given).__name__
    if isinstance(given, BitArray):
        yield given
    elif isinstance(given, Pairs | Mapping) or kind == "DataBin":
        members = given if isinstance(given, Pairs) else given.items()  # type: ignore[attr-defined]
        register = _register(members)
        yield from [members] if register is None else batches(register, depth + 1)
    elif kind.endswith("PubResult") and hasattr(given, "data"):
        yield from batches(given.data, depth + 1)
    elif isinstance(given, Iterable) and _is_list(given):
        yield from _batches_in_list(given, depth)
    else:
        raise ValueError(
            "counts must map samples to counts, or be a BitArray, a list of shots or a list of "
            f"such, not a {kind}"
        )


def count_shots(shots: BitArray, width: int) -> Iterator[tuple[int, int]]:
    """Yield each sample as an integer, with its count over all of the array's shape."""
    if shots.num_bits != width:
        raise ValueError(
            f"the BitArray has {shots.num_bits} bits a shot, but both spins take {width}; join "
            "registers with join_data(), or drop ancillas with slice_bits()"
        )
    octets = np.ascontiguousarray(shots.array)
    mask = (1 << width) - 1
    for shot, count in Counter(octets.view(f"V{octets.shape[-1]}").ravel().tolist()).items():
        yield int.from_bytes(shot, "big") & mask, count


def _is_list(given: object) -> bool:
    is_list = isinstance(given, Sequence | Set | Iterator) and not isinstance(given, str | bytes)
    is_array = isinstance(given, np.ndarray) and given.ndim > 0
    return is_list or is_array or type(given).__name__ == "PrimitiveResult"


def _register(members: Counted) -> object:
    """What stands under the one register's name, or None if the members are samples."""
    named = [
        (key, value)
        for key, value in members
        if not isinstance(value, int | float | np.generic)
        and isinstance(key, str)
        and not _LIKE_A_SAMPLE.fullmatch(key)
        and (_is_list(value) or isinstance(value, Mapping | BitArray))
    ]
    names = [name for name, _ in named]
    if not named or "counts" in names:
        return dict(named).get("counts")
    if len(named) > 1:
        shown = ", ".join(map(quoted, names[:_NAMES_SHOWN]))
        raise ValueError(
            f"the samples stand under {len(named)} names ({shown}). Give the one register that "
            "holds both spins; registers that hold a part each must be joined shot by shot, "
            "alpha first, as Qiskit's join_data() does"
        )
    # Beside samples, a stray name must not take their place.
    if any(_LIKE_A_SAMPLE.fullmatch(str(key)) for key, _ in members):
        return None
    return named[0][1]


def _batches_in_list(given: Iterable[object], depth: int) -> Iterator[Counted | BitArray]:
    items = given.tolist() if isinstance(given, np.ndarray) else list(given)
    kinds = set(map(type, items))
    if all(issubclass(kind, _SHOT) and kind is not bool for kind in kinds):
        yield Counter(items).items()
        return
    for item in items:
        if isinstance(item, _SHOT | float | np.generic) or item is None:
            odd = next(x for x in items if not isinstance(x, _SHOT) or isinstance(x, bool))
            raise ValueError(f"a shot must be text or an integer, not a {type(odd).__name__}")
        if isinstance(item, list | tuple | np.ndarray) and not isinstance(item, Pairs):
            _refuse_row(item)
        yield from batches(item, depth + 1)


def _refuse_row(row: Sequence[object] | np.ndarray) -> None:
    """An inner list may be one job's shots, but only as text: numbers may be bits, or a count."""
    if any(isinstance(item, int | float | np.number | np.bool_) for item in row):
        raise ValueError(
            "rows of numbers are not read as samples. For (sample, count) pairs, pass dict(pairs). "
            "For rows of bits, whose order differs among programs, write each shot as text with "
            "beta on the left and orbital 0 rightmost, or pass BitArray.from_bool_array(rows)"
        )
