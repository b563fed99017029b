"""Finding the half strings, or whole determinants, in the rows of a text file.

The first rows settle the column, the width and the titles. Then each block is checked and packed.
"""

import itertools
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.conversions import refuse_numbers
from fulqrum_gpu.formats.files import FilePath, LineError, quoted
from fulqrum_gpu.formats.limits import Limit
from fulqrum_gpu.formats.strings_rows import Fields, Rows, read_rows
from fulqrum_gpu.model.checks import MAX_ORBITALS
from fulqrum_gpu.model.words import (
    Words,
    bits_from_text,
    common_electron_count,
    words_from_bits,
)

_log = logging.getLogger("fulqrum_gpu")

TITLES = Limit("title lines before the first string of 0 and 1", 1000)

_NUMBER = re.compile(r"[-+]?[0-9.]+(?:E[-+]?[0-9]+)?|0X[0-9A-F]+", re.I)
_SPIN = re.compile(r"(?<![a-z])(?:alpha|beta)(?![a-z])")
_DIGIT_LIKE = re.compile(r"[01OoIl]")
_HALVES = {1: ("",), 2: (", alpha (right) half", ", beta (left) half")}
_ROWS_FOR_COLUMN = 100
_COLUMNS_SEARCHED = 1000
_ROWS_FOR_WIDTH = 10_000

_Row = tuple[int, Fields]


def read_text(
    stream: TextIO, path: FilePath, norb: int | None, spins: int = 1
) -> tuple[list[Words], int]:
    """Return the strings in the file's order, and their orbitals.

    With two `spins` a row has both halves, beta on the left, and the lists are alpha and beta.
    """
    blocks, given = read_rows(stream, determinants=spins == 2), norb and spins * norb
    first_blocks, head = _head(blocks)
    column = _string_column(head[:_ROWS_FOR_COLUMN], given)
    first_rows = head[:_ROWS_FOR_COLUMN]
    head = [(line, _rotated(fields, column)) for line, fields in head]
    if not column or (not given and _usual_width(head) <= 2):  # 1 and 11 are numbers too.
        refuse_numbers(first_rows, path, stream.encoding, norb, spins)
    if spins == 2:
        _require_both_halves(head, norb)
    width = given or _usual_width(head)
    titles = _skip_titles(head, width, path)
    if width > spins * MAX_ORBITALS:
        raise LineError(head[titles][0], f"{width} digits: the limit is {MAX_ORBITALS} orbitals")
    if width % spins:
        raise LineError(head[titles][0], f"{width} digits are not two halves of one width")

    sections, seconds = _SpinSections(width), _SecondStrings(width)
    packed, numbers = [], []
    for block in itertools.chain(first_blocks, blocks):
        rows = _strings_first(block, column, titles)
        titles = max(0, titles - len(block))
        if spins == 1:
            sections.check(rows)
        packed.append(_packed(rows, width, spins))
        numbers.append(rows.lines.astype(np.int32))
        seconds.add(rows)
    halves, lines = [*map(np.concatenate, zip(*packed, strict=True))], np.concatenate(numbers)
    for words, half in zip(halves, _HALVES[spins], strict=True):
        common_electron_count(words, partial(_at_line, lines, half))
    seconds.check(len(lines))
    return halves, width // spins


def _at_line(lines: NDArray[np.int32], half: str, position: int) -> str:
    return f"line {lines[position]}{half}"


def _require_both_halves(rows: list[_Row], norb: int | None) -> None:
    """Refuse halves that stand alone, or apart: programs differ in which comes first."""
    width = norb or _usual_width(rows)
    counts = [sum(_is_string(field, width) for field in fields) for _, fields in rows]
    form = "a determinant is one string, with its beta half on the left and alpha on the right"
    if 2 * counts.count(2) > len(rows):
        raise LineError(rows[counts.index(2)][0], f"two strings stand apart; {form}")
    if norb and 2 * counts.count(1) > len(rows):
        cause = f"{norb} digits are one spin's string (read_strings, --alpha-dets); {form}"
        raise LineError(rows[counts.index(1)][0], cause)


def _head(blocks: Iterator[Rows]) -> tuple[list[Rows], list[_Row]]:
    """Take blocks until they hold the first rows; return both."""
    taken: list[Rows] = []
    head: list[_Row] = []
    for rows in blocks:
        taken.append(rows)
        wanted = _ROWS_FOR_WIDTH - len(head)
        fields = [rows.distinct[position] for position in rows.which[:wanted]]
        head += zip(rows.lines[:wanted].tolist(), fields, strict=True)
        if len(head) == _ROWS_FOR_WIDTH:
            break
    return taken, head


def _string_column(rows: list[_Row], norb: int | None) -> int:
    """Find the column of strings, since row numbers or weights may come before it."""
    votes = Counter(
        (len(field), -column)
        for _, fields in rows
        for column, field in enumerate(fields[:_COLUMNS_SEARCHED])
        if _is_string(field, norb or len(field))
    )
    filled = [key for key, count in votes.items() if 2 * count >= len(rows)]
    return -max(filled)[1] if filled else 0


def _rotated(fields: Fields, column: int) -> Fields:
    return fields[column:] + fields[:column] if column else fields


def _usual_width(rows: list[_Row]) -> int:
    """Return the commonest width, or the greatest if all shorter strings lack leading zeros."""
    strings = [fields[0] for _, fields in rows if not fields[0].strip("01")]
    widths = Counter(map(len, strings))
    widest = max(widths, default=1)
    if all(string[0] == "1" for string in strings if len(string) < widest):
        return widest
    return widths.most_common(1)[0][0]


def _skip_titles(rows: list[_Row], width: int, path: FilePath) -> int:
    """Return the number of title rows, with a note on each."""
    titles = list(itertools.takewhile(lambda row: _is_title(row[1], width), rows))
    TITLES.require(len(titles))
    if len(titles) == len(rows):
        raise LineError(1, "the file has no strings of 0 and 1")
    for line, fields in titles:
        note = f"{path}, line {line}: skipped the title {quoted(' '.join(fields))}"
        if _resembles_string(fields, width):
            warnings.warn(f"{note}, which may be a mistyped string", stacklevel=4)
        else:
            _log.info("%s", note)
    return len(titles)


def _is_title(fields: Fields, width: int) -> bool:
    """Tell words from a mistyped string or a number, which must not be skipped."""
    if all(map(_NUMBER.fullmatch, fields)):
        return False
    digits = fields[0].count("0") + fields[0].count("1")
    mistyped = 2 * digits >= max(width, len(fields[0]))
    return not mistyped and not any(_is_string(field, width) for field in fields)


def _resembles_string(fields: Fields, width: int) -> bool:
    """Tell whether a title is mostly 0, 1 and letters like them, or has a string's width."""
    first = fields[0]
    texts = ["".join(fields)] + ([] if _NUMBER.fullmatch(first) else [first])
    mostly = any(2 * len(_DIGIT_LIKE.findall(text)) > len(text) + 1 for text in texts)
    as_wide = abs(len(first) - width) <= 1 and ("0" in first or "1" in first)
    return mostly or as_wide


def _is_string(field: str, width: int) -> bool:
    return len(field) == width and not field.strip("01")


def _strings_first(rows: Rows, column: int, titles: int) -> Rows:
    """Drop the first `titles` rows, and move the column of strings to the front."""
    distinct, which = rows.distinct, rows.which
    if titles:
        used, which = np.unique(which[titles:], return_inverse=True)
        distinct = [distinct[position] for position in used]
    distinct = [_rotated(fields, column) for fields in distinct]
    return replace(rows, distinct=distinct, which=which, lines=rows.lines[titles:])


def _packed(rows: Rows, width: int, spins: int) -> list[Words]:
    def locate(position: int) -> str:
        return f"line {rows.lines[np.argmax(rows.which == position)]}"

    bits = bits_from_text([fields[0] for fields in rows.distinct], width, locate)
    return [words_from_bits(half)[rows.which] for half in np.hsplit(bits, spins)]


@dataclass
class _SpinSections:
    """Refuses a heading, between strings, that names another spin than the one before it."""

    width: int
    spin: str = "alpha"
    after_strings: bool = False
    fault: LineError | None = None  # it counts once a string follows

    def check(self, rows: Rows) -> None:
        is_string = np.array([_is_string(fields[0], self.width) for fields in rows.distinct], bool)
        strings = rows.lines[is_string[rows.which]]
        if self.fault and len(strings):
            raise self.fault
        for line, spin in self._headings(rows, strings):
            follows_strings = self.after_strings or (len(strings) and strings[0] < line)
            if spin != self.spin and follows_strings and not self.fault:
                cause = f"a section of {spin} strings starts; give each spin a file of its own"
                self.fault = LineError(line, cause)
                if len(strings) and strings[-1] > line:
                    raise self.fault
            self.spin = spin
        self.after_strings |= len(strings) > 0

    def _headings(self, rows: Rows, strings: NDArray[np.intp]) -> Iterator[tuple[int, str]]:
        """Yield the lines without strings that name one spin, if any can name the other spin."""
        if "a" not in rows.text and "A" not in rows.text:
            return
        text = rows.text.lower()
        if ("beta" if self.spin == "alpha" else "alpha") not in text:
            return
        lines = text.split("\n")
        is_heading = np.ones(len(lines), bool)
        is_heading[strings - rows.first_line] = False
        named = {
            line: set(_SPIN.findall(line)) for line in set(itertools.compress(lines, is_heading))
        }
        for offset in np.flatnonzero(is_heading).tolist():
            if len(spins := named[lines[offset]]) == 1:
                yield rows.first_line + offset, min(spins)


@dataclass
class _SecondStrings:
    """Refuses further strings on a line, which would be dropped as weights.

    A count such as 1000 can pass for a string, but has no leading zero and does not fill a column.
    """

    width: int
    count: int = 0
    first: LineError | None = None

    def add(self, rows: Rows) -> None:
        seconds = [
            (position, field)
            for position, fields in enumerate(rows.distinct)
            for field in fields[1:]
            if _is_string(field, self.width)
        ]
        if not seconds:
            return
        self.count += int(np.bincount(rows.which)[[position for position, _ in seconds]].sum())
        self.first = self.first or self._error(rows, *seconds[0])
        for position, field in seconds:
            if field[0] == "0":
                raise self._error(rows, position, field)

    def check(self, strings: int) -> None:
        if self.first and self.count >= strings:
            raise self.first

    @staticmethod
    def _error(rows: Rows, position: int, field: str) -> LineError:
        line = rows.lines[np.argmax(rows.which == position)]
        advice = "write one string a line, or give measured counts as such (--counts)"
        return LineError(line, f"{quoted(field)} looks like a second string; {advice}")
