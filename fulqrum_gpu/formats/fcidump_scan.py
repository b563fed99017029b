"""A compiled scanner for the ordinary lines of an FCIDUMP body.

It only accepts: at anything unusual it gives up, and the caller reads that text line by line.
Values are converted by the C library's strtod, so they are rounded exactly as Python's float does.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu import interrupts
from fulqrum_gpu.compiling import jitted

_strtod = numba.types.ExternalFunction(
    "strtod", numba.types.float64(numba.types.uintp, numba.types.uintp)
)

_NEWLINE, _TAB, _BLANK, _COMMA = b"\n\t ,"
_ZERO, _NINE, _POINT, _PLUS, _MINUS = b"09.+-"
_LOWER_D, _LOWER_E = b"de"
_LOWER_CASE_BIT = 0x20
_MAX_INDEX_DIGITS = 4
_SHORTEST_LINE = len("1 1 1 1 1\n")

Scanned = tuple[NDArray[np.float64], NDArray[np.int16], NDArray[np.int64], int]


def scan(text: str, first_line: int, *, imaginary_column: bool) -> Scanned | None:
    """Return (values, (4, n) indices, line numbers, the next line's number), or None.

    A line is blank or 'value i j k l'; with `imaginary_column`, a zero follows the value.
    """
    data = bytearray(text, "ascii", "replace")
    if not text.endswith("\n"):
        data += b"\n"
    room = len(data) // _SHORTEST_LINE + 1
    values, lines = np.empty(room), np.empty(room, np.int64)
    indices = np.empty((4, room), np.int16)
    with interrupts.deferred():
        rows, next_line = _scan(
            np.frombuffer(data, np.uint8), first_line, int(imaginary_column), values, indices, lines
        )
        interrupts.check()
    if rows < 0:
        return None
    return values[:rows].copy(), indices[:, :rows].copy(), lines[:rows].copy(), next_line


@jitted
def _scan(
    data: NDArray[np.uint8],
    line: int,
    imaginary: int,
    values: NDArray[np.float64],
    indices: NDArray[np.int16],
    lines: NDArray[np.int64],
) -> tuple[int, int]:
    """Fill the arrays from `data`, which ends in a newline; the row count is -1 on giving up."""
    stop = np.zeros(1, np.uintp)
    # Beside an imaginary column, a comma could be a decimal one.
    comma = _BLANK if imaginary else _COMMA
    rows = field = at = 0
    while at < len(data):
        byte, start = data[at], at
        if byte == _BLANK or byte == _TAB or byte == comma:  # noqa: SIM109
            at += 1
        elif byte == _NEWLINE:
            if field == 5 + imaginary:
                lines[rows] = line
                rows += 1
            elif field:
                return -1, line
            field, line, at = 0, line + 1, at + 1
        elif field <= imaginary:
            while _ZERO <= byte <= _NINE or byte in (_POINT, _MINUS, _PLUS) or _is_exponent(byte):
                if byte > _NINE:
                    data[at] = _LOWER_E
                at += 1
                byte = data[at]
            if at == start or (byte > _BLANK and byte != comma):
                return -1, line
            address = np.intp(data.ctypes.data)
            value = _strtod(np.uintp(address + start), stop.ctypes.data)
            if np.intp(stop[0]) != address + at or (field == 1 and value != 0):
                return -1, line
            if field == 0:
                values[rows] = value
            field += 1
        else:
            index = 0
            while _ZERO <= data[at] <= _NINE:
                index = 10 * index + data[at] - _ZERO
                at += 1
            if not 0 < at - start <= _MAX_INDEX_DIGITS or field > 4 + imaginary:
                return -1, line
            indices[field - 1 - imaginary, rows] = index
            field += 1
    return rows, line


@jitted
def _is_exponent(byte: int) -> bool:
    return _LOWER_D <= byte | _LOWER_CASE_BIT <= _LOWER_E
