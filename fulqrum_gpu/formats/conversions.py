"""Refusing files that can be converted, with a line of Python that does it."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fulqrum_gpu.formats.files import FilePath, LineError, quoted
from fulqrum_gpu.formats.strings_rows import Fields

_FIELDS = 100  # of a row, that are looked at


class _Spelling(NamedTuple):
    """A way to write a string as a number, and how Python reads it, as a function and as text."""

    name: str
    pattern: str
    value: Callable[[str], int]
    code: str

    def electrons(self, field: str) -> int | None:
        return self.value(field).bit_count() if re.fullmatch(self.pattern, field) else None


_SPELLINGS = (
    _Spelling("decimal", r"[1-9]\d{0,77}\b", int, "int(s)"),
    _Spelling("hexadecimal", r"0[xX][\da-fA-F]{1,64}\b", lambda s: int(s, 16), "int(s, 16)"),
    # NumPy's savetxt writes these. Larger ones have lost bits.
    _Spelling(
        "floating-point", r"\d\.\d+e\+(?:0\d|1[0-4])\b", lambda s: int(float(s)), "int(float(s))"
    ),
)


def _names(path: FilePath, ending: str) -> tuple[str, str]:
    """The file and a new one beside it, as Python spells them."""
    full = os.path.expanduser(path)
    return repr(full), repr(f"{full}{ending}")


def _advice(line: str, norb: int | None) -> str:
    unknown = "" if norb else ", with the number of orbitals for NORB"
    return f"convert it in Python{unknown}:\n    {line}"


def refuse_numbers(
    rows: Sequence[tuple[int, Fields]], path: FilePath, encoding: str, norb: int | None, spins: int
) -> None:
    """Refuse rows that mostly start with strings as numbers: those with one count of set bits."""
    for spelling in _SPELLINGS:
        found = [row for row in rows if re.fullmatch(spelling.pattern, row[1][0])]
        if not found or 2 * len(found) < len(rows):
            continue
        other_than_bits = [row for row in found if row[1][0].strip("01")]
        electrons = Counter(spelling.electrons(fields[0]) for _, fields in found)
        if 2 * min(len(other_than_bits), max(electrons.values())) <= len(found):
            continue
        # Further fields are strings too, not weights, if they have the same electrons.
        in_rows = {spelling.electrons(field) for _, fields in found for field in fields[:_FIELDS]}
        side_by_side = len(in_rows) == 1 and len(found[0][1]) > 1
        if spins == 2 and side_by_side:
            continue
        is_list = side_by_side or len({line for line, _ in found}) < len(found)
        width = str(spins * norb) if norb else "NORB" if spins == 1 else "2 * NORB"
        line, (first, *_) = other_than_bits[0]
        raise LineError(
            line,
            f"{quoted(first)} is a {spelling.name} number, but a text file holds strings of 0 and "
            f"1; {_advice(_to_bits(spelling, path, encoding, width, is_list), norb)}",
        )


def _to_bits(spelling: _Spelling, path: FilePath, encoding: str, width: str, is_list: bool) -> str:
    """Python that takes every number of a list, or else the first of each line."""
    old, new = _names(path, ".bits.txt")
    text = f"xopen.xopen({old}, encoding={encoding!r}).read()"
    if is_list:
        strings = rf"re.findall(r'\b{spelling.pattern}', re.sub('[#!%/].*', '', {text}))"
    else:
        strings = rf"re.findall(r'(?m)^[^\w#!%/]*({spelling.pattern})', {text})"
    bits = f"[format({spelling.code}, 'b').zfill({width}) for s in {strings}]"
    return f"import numpy, re, xopen; numpy.savetxt({new}, {bits}, '%s')"


def _pickled(advice: str) -> ValueError:
    return ValueError(
        "it holds pickled Python objects, which are never loaded, since that can run any code. "
        f"If you trust the file, {advice}"
    )


def pickled_strings(path: FilePath, norb: int | None) -> ValueError:
    old, new = _names(path, ".txt")
    strings = f"numpy.load({old}, allow_pickle=True).tolist()"
    line = (
        f"import fulqrum_gpu, numpy; fulqrum_gpu.write_strings({new}, {strings}, {norb or 'NORB'})"
    )
    return _pickled(_advice(line, norb))


def pickled_determinants(path: FilePath, norb: int | None, shape: tuple[int, ...]) -> ValueError:
    """The array has a row (alpha, beta) for each determinant, or is those two lists."""
    old, new = _names(path, ".txt")
    width = norb or "NORB"
    pairs = f"numpy.load({old}, allow_pickle=True){'' if shape[1:] == (2,) else '.T'}"
    text = f"format(b, 'b').zfill({width}) + format(a, 'b').zfill({width})"
    line = f"import numpy; numpy.savetxt({new}, [{text} for a, b in {pairs}], '%s')"
    return _pickled(f"and it holds alpha and then beta strings as integers, {_advice(line, norb)}")


def counts_in_array(path: FilePath) -> ValueError:
    old, new = _names(path, ".txt")
    return ValueError(
        "counts are read from text, and this is a NumPy file, which may be pickled. If you trust "
        "it, convert it in Python:\n    import numpy, pathlib; "
        f"pathlib.Path({new}).write_text(repr(numpy.load({old}, allow_pickle=True).tolist()))"
    )
