"""Reading half strings from text, a NumPy array file or a packed binary file."""

import io
import logging
import os
import re
import warnings
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.files import (
    NPY_MAGIC,
    ZIP_MAGIC,
    FilePath,
    LineError,
    as_text,
    numpy_errors,
    open_input,
    quoted,
    starts_with,
)
from fulqrum_gpu.model.checks import MAX_ORBITALS, checked_norb
from fulqrum_gpu.model.words import Locate, common_electron_count, to_words

_log = logging.getLogger("fulqrum_gpu")

_BINARY_NAME = re.compile(r"\.bin(\.gz|\.xz|\.bz2)?$", re.I)
_COMMENT = re.compile(r"(?:[#!%\x1a]|//).*")
_FIELD = re.compile(r"""[^\s,;:|="'`\u2018\u2019\u201c\u201d\ufeff()\[\]{}<>]+""")
_NUMBER = re.compile(r"[-+]?[0-9.]+(?:E[-+]?[0-9]+)?|0X[0-9A-F]+", re.I)
_DECORATION = re.compile(r"\b0b|(?<!\S)[-_*~+]+(?!\S)")  # a binary prefix, a rule or a bullet
_SPIN = re.compile(r"(?<![a-z])(?:alpha|beta)(?![a-z])")
_DIGIT_LIKE = re.compile(r"[01OoIl]")
_ROWS_SAMPLED = 100

_Row = tuple[int, list[str]]


def read_strings(path: FilePath, *, norb: int | None = None) -> list[str] | NDArray[Any]:
    """Read one spin's half strings, in the file's order and with any repeats.

    Text has one string a line, orbital 0 rightmost, and may have comments, blank lines, a title,
    quotes and other columns. An .npy file holds an array in an accepted form. A file named .bin
    has ceil(norb / 8) big-endian bytes a string, and needs `norb`. Each may be compressed.

    Returns:
        A list of text or, for an .npy file, its array.

    Raises:
        ValueError: with the file's name, the line and the cause.
    """
    if norb is not None:
        norb = checked_norb(norb)
    with open_input(path) as stream:
        if starts_with(stream, NPY_MAGIC):
            return _read_array(stream.read(), norb)
        if _BINARY_NAME.search(os.fspath(path)):
            return _read_packed(stream.read(), norb)
        if starts_with(stream, ZIP_MAGIC):
            raise ValueError("this is an archive or a workbook; save text or one .npy array")
        with as_text(stream) as text:
            return _read_text(text.read(), path, norb)


def _check(strings: Any, norb: int, locate: Locate) -> None:
    common_electron_count(to_words(strings, norb, "half", locate), locate)


def _at_index(position: int) -> str:
    return f"string at index {position}"


def _read_array(data: bytes, norb: int | None) -> NDArray[Any]:
    with numpy_errors():
        array: NDArray[Any] = np.load(io.BytesIO(data), allow_pickle=False)
    if array.ndim == 2 and array.shape[1] == 1 and norb != 1:
        array = array[:, 0]
    if norb is None and array.dtype.kind in "SU" and array.size:
        norb = checked_norb(np.char.str_len(array).max())
    _check(array, norb or MAX_ORBITALS, _at_index)
    return array


def _read_packed(data: bytes, norb: int | None) -> list[str]:
    if norb is None:
        raise ValueError("a .bin file does not say how wide its strings are; pass norb")
    size = -(-norb // 8)
    if len(data) % size:
        raise ValueError(
            f"{len(data)} bytes are not a whole number of {size}-byte strings ({norb} orbitals)"
        )
    values = [int.from_bytes(data[at : at + size], "big") for at in range(0, len(data), size)]
    _check(values, norb, _at_index)
    return [f"{value:0{norb}b}" for value in values]


def _read_text(text: str, path: FilePath, norb: int | None) -> list[str]:
    rows = _strings_first(_rows(text), norb)
    width = norb or _usual_width(rows)
    titles = next((n for n, (_, fields) in enumerate(rows) if not _is_title(fields, width)), None)
    if titles is None:
        raise LineError(1, "the file has no strings of 0 and 1")
    for line, fields in rows[:titles]:
        note = f"{path}, line {line}: skipped the title {quoted(' '.join(fields))}"
        if _resembles_string(fields, width):
            warnings.warn(f"{note}, which may be a mistyped string", stacklevel=3)
        else:
            _log.info("%s", note)
    rows = rows[titles:]
    _refuse_spin_sections(text, rows, width)
    if width > MAX_ORBITALS:
        raise LineError(rows[0][0], f"{width} digits: the limit is {MAX_ORBITALS} orbitals")
    strings = [fields[0] for _, fields in rows]
    _check(strings, width, lambda position: f"line {rows[position][0]}")
    _refuse_second_strings(rows, width)
    return strings


def _rows(text: str) -> list[_Row]:
    """Return the number and the fields of each line that has any; of each item, for a list."""
    text = _DECORATION.sub("", _COMMENT.sub("", text))
    lines = enumerate(map(_FIELD.findall, text.split("\n")), 1)
    rows = [(line, fields) for line, fields in lines if fields]
    if text.lstrip().startswith("[") and text.count("[") == 1 and "(" not in text:
        return [(line, [field]) for line, fields in rows for field in fields]
    return rows


def _strings_first(rows: list[_Row], norb: int | None) -> list[_Row]:
    """Move the column of strings to the front, if row numbers or weights come before it."""
    votes = Counter(
        (len(field), -column)
        for _, fields in rows[:_ROWS_SAMPLED]
        for column, field in enumerate(fields)
        if _is_string(field, norb or len(field))
    )
    filled = [key for key, count in votes.items() if 2 * count >= len(rows[:_ROWS_SAMPLED])]
    column = -max(filled)[1] if filled else 0
    return [(line, fields[column:] + fields[:column]) for line, fields in rows] if column else rows


def _usual_width(rows: list[_Row]) -> int:
    """Return the commonest width, or the greatest if all shorter strings lack leading zeros."""
    strings = [fields[0] for _, fields in rows if not fields[0].strip("01")]
    widths = Counter(map(len, strings))
    widest = max(widths, default=1)
    if all(string[0] == "1" for string in strings if len(string) < widest):
        return widest
    return widths.most_common(1)[0][0]


def _is_title(fields: list[str], width: int) -> bool:
    """Tell words from a mistyped string or a number, which must not be skipped."""
    if all(map(_NUMBER.fullmatch, fields)):
        return False
    digits = fields[0].count("0") + fields[0].count("1")
    mistyped = 2 * digits >= max(width, len(fields[0]))
    return not mistyped and not any(_is_string(field, width) for field in fields)


def _resembles_string(fields: list[str], width: int) -> bool:
    """Tell whether a title is mostly 0, 1 and letters like them, or has a string's width."""
    first = fields[0]
    texts = ["".join(fields)] + ([] if _NUMBER.fullmatch(first) else [first])
    mostly = any(2 * len(_DIGIT_LIKE.findall(text)) > len(text) + 1 for text in texts)
    as_wide = abs(len(first) - width) <= 1 and ("0" in first or "1" in first)
    return mostly or as_wide


def _refuse_spin_sections(text: str, rows: list[_Row], width: int) -> None:
    """Refuse a heading, between strings, that names another spin than the one before it."""
    text = text.lower()
    if "beta" not in text:
        return
    lines = {line for line, fields in rows if _is_string(fields[0], width)}
    first, last, spin = min(lines, default=0), max(lines, default=0), "alpha"
    for line, content in enumerate(text.split("\n")[:last], 1):
        named = set() if line in lines else set(_SPIN.findall(content))
        if len(named) == 1 and spin not in named:
            (spin,) = named
            if line > first:
                raise LineError(
                    line, f"a section of {spin} strings starts; give each spin a file of its own"
                )


def _is_string(field: str, width: int) -> bool:
    return len(field) == width and not field.strip("01")


def _refuse_second_strings(rows: list[_Row], width: int) -> None:
    """Refuse further strings on a line, which would be dropped as weights.

    A count such as 1000 can pass for a string, but has no leading zero and does not fill a column.
    """
    seconds = [
        (line, field) for line, fields in rows for field in fields[1:] if _is_string(field, width)
    ]
    for line, field in seconds:
        if field[0] == "0" or len(seconds) >= len(rows):
            raise LineError(
                line, f"{quoted(field)} looks like a second string; write one string a line"
            )
