"""The lines 'value i j k l' of an FCIDUMP file, as arrays.

The text is taken in chunks. A compiled scanner reads a chunk of ordinary lines; a chunk that it
rejects is read again line by line, which accepts rarer spellings and finds the faulty line.
"""

import re
from dataclasses import dataclass
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats import limits
from fulqrum_gpu.formats.fcidump_header import Header
from fulqrum_gpu.formats.fcidump_scan import scan
from fulqrum_gpu.formats.files import LineError, quoted
from fulqrum_gpu.formats.limits import Distinct, Limit
from fulqrum_gpu.model.memory import require_host_bytes

CHUNK_CHARACTERS = limits.BLOCK_CHARACTERS
ENTRIES = Limit("entries", 1 << 18, 16, "distinct set of indices")
# An imaginary part, or an integral that couples the spins, counts as zero up to this size.
NEGLIGIBLE = 1e-12

# What sorting the entries into arrays takes, beside the entries themselves.
_WORKING_BYTES = 48
_ROW = np.dtype([("value", np.float64), ("indices", np.int16, 4)])
_MAX_INDEX = np.iinfo(np.int16).max
_COMMENT = re.compile(r"[!#\x1a].*")
_FIELD = re.compile(r"[^\s,;()]+")
_STRAY_TERMINATOR = re.compile(r"[&$]END|/", re.I)
# Fortran drops the letter of an exponent with three digits: 0.1-100.
_REAL = re.compile(
    r"([-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+))(?:[EDQ]([-+]?[0-9]+)|([-+][0-9]{3}))?", re.I
)
_NON_FINITE = re.compile(r"[-+]?(?:NAN|INF|INFINITY)|\*+", re.I)
_DECIMAL_COMMA = re.compile(r"\s*[-+]?[0-9]+,[0-9][^,]*$")


@dataclass(frozen=True)
class Entries:
    """Lines of the body: `values` (n,), `indices` (4, n) as written, and `lines` (n,) from 1."""

    values: NDArray[np.float64]
    indices: NDArray[np.int16]
    lines: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.values)

    def where(self, mask: NDArray[np.bool_]) -> "Entries":
        """Return the entries that `mask` selects; one unbroken run is not copied."""
        start = int(np.argmax(mask)) if len(mask) else 0
        run = slice(start, start + np.count_nonzero(mask))
        rows = run if mask[run].all() else mask
        return Entries(self.values[rows], self.indices[:, rows], self.lines[rows])

    def refuse(self, faulty: NDArray[np.bool_] | np.bool_, cause: str) -> None:
        """Raise an error that names the first entry that `faulty` selects, if there is one."""
        if faulty.any():
            row = int(np.argmax(faulty))
            written = " ".join(map(str, [self.values[row], *self.indices[:, row]]))
            raise LineError(self.lines[row], f"{cause}: '{written}'")


def read_body(stream: TextIO, header: Header) -> Entries:
    """Read the lines after the header; the values are finite and real."""
    columns = _Columns()
    chunks = [_parse_lines([header.rest], header.last_line, columns)]
    next_line, ends_in_digit = header.last_line + 1, False
    size = _Size(header.norb)
    for text in limits.blocks_of(stream, CHUNK_CHARACTERS):
        if limits.has_long_line(text):
            raise limits.long_line_error(next_line + text.count("\n", 0, -1))
        entries, next_line = _parse_chunk(text, next_line, columns)
        size.add(entries, len(text), next_line - 1)
        chunks.append(entries)
        ends_in_digit = text[-1].isdigit()
    del size
    body = Entries(
        np.concatenate([chunk.values for chunk in chunks]),
        np.concatenate([chunk.indices for chunk in chunks], axis=1),
        np.concatenate([chunk.lines for chunk in chunks]),
    )
    if not len(body):
        raise LineError(header.last_line, "no integrals follow the header")
    body.refuse(~np.isfinite(body.values), "non-finite value")
    if ends_in_digit and 0 < 10 * int(body.indices[3, -1]) <= body.indices.max():
        raise LineError(
            body.lines[-1],
            "the last line may be cut short inside its last index; end it if it is whole",
        )
    return body


class _Size:
    """Holds the body to the limits while it is read."""

    def __init__(self, norb: int) -> None:
        # Indices may reach 2 NORB, so this is twice all that they can spell.
        self._most = Limit(f"entries for NORB={norb}", ENTRIES.base + 2 * (2 * norb) ** 4)
        self._distinct = Distinct()
        self._entries = self._characters = self._entries_that_fit = 0

    def add(self, entries: Entries, characters: int, last_line: int) -> None:
        self._entries += len(entries)
        self._characters += characters
        self._distinct.add(np.ascontiguousarray(entries.indices.T).view(np.int64).ravel())
        self._most.require(self._entries)
        self._distinct.require(ENTRIES, self._entries)
        limits.LINES.require(last_line, self._entries)
        limits.CHARACTERS.require(self._characters, self._entries)
        if self._entries > max(self._entries_that_fit, ENTRIES.base):
            require_host_bytes(_WORKING_BYTES * self._entries, f"{self._entries:,} entries")
            self._entries_that_fit = 2 * self._entries


@dataclass
class _Columns:
    """The number of fields on a line, which the first line settles: 5, or 6 with 're im'."""

    count: int = 0


def _parse_chunk(text: str, first_line: int, columns: _Columns) -> tuple[Entries, int]:
    """Return the entries of `text`, and the number of the line after it."""
    scanned = scan(text, first_line, imaginary_column=columns.count == 6)
    if scanned is None:
        lines = text.removesuffix("\n").split("\n")
        return _parse_lines(lines, first_line, columns), first_line + len(lines)
    values, indices, numbers, next_line = scanned
    if len(values):
        columns.count = columns.count or 5
    return Entries(values, indices, numbers), next_line


def _parse_lines(lines: list[str], first_line: int, columns: _Columns) -> Entries:
    rows, numbers = [], []
    for number, line in enumerate(lines, first_line):
        line = _COMMENT.sub("", line).replace("\N{MINUS SIGN}", "-")
        fields = _FIELD.findall(line)
        if not fields or (len(fields) == 1 and _STRAY_TERMINATOR.fullmatch(fields[0])):
            continue
        try:
            rows.append(_parse_fields(fields, line, columns))
        except ValueError as error:
            raise LineError(number, f"{error}: {quoted(line)}") from None
        numbers.append(number)
    table = np.array(rows, _ROW)
    return Entries(table["value"], table["indices"].T.copy(), np.array(numbers, np.int64))


def _parse_fields(fields: list[str], line: str, columns: _Columns) -> tuple[float, list[int]]:
    if len(fields) == 6 and _DECIMAL_COMMA.match(line):
        raise ValueError("the value has a decimal comma; write a point")
    columns.count = columns.count or (6 if len(fields) == 6 else 5)
    if len(fields) != columns.count:
        fault = "is cut short" if len(fields) < columns.count else "has too many fields"
        layout = "value i j k l" if columns.count == 5 else "re im i j k l"
        raise ValueError(f"the line {fault}; expected '{layout}'")
    value = _real(fields[0])
    if columns.count == 6 and abs(_real(fields[1])) > NEGLIGIBLE:
        raise ValueError("complex integrals are not supported, and this has an imaginary part")
    return value, [_index(field) for field in fields[-4:]]


def _real(field: str) -> float:
    if match := _REAL.fullmatch(field):
        return float(f"{match[1]}e{match[2] or match[3] or 0}")
    if _NON_FINITE.fullmatch(field):
        raise ValueError("non-finite value")
    raise ValueError(f"{quoted(field)} is not a number")


def _index(field: str) -> int:
    index = _real(field)
    if abs(index) > _MAX_INDEX:
        raise ValueError("index out of range")
    if not index.is_integer():
        raise ValueError(f"the index {quoted(field)} is not an integer")
    return int(index)
