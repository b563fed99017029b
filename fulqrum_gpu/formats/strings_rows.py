"""Cutting the text of a string file into rows of fields, a block at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats import limits
from fulqrum_gpu.formats.files import LineError
from fulqrum_gpu.formats.limits import Distinct, Limit

STRINGS = Limit("strings", 1 << 24)
REPEATS = Limit("repeated strings", 5_000_000, 1000, "distinct line")
ALL_CHARACTERS = Limit("characters", 1 << 32)
DETERMINANTS = Limit("determinants", 1 << 28)
ALL_CHARACTERS_OF_DETERMINANTS = Limit("characters", 1 << 37)

_COMMENT_MARKS = ("#", "!", "%", "\x1a", "//")
_COMMENT = re.compile(f"(?:{'|'.join(_COMMENT_MARKS)}).*")
_PUNCTUATION = ",;:|=\"'`\u2018\u2019\u201c\u201d\ufeff()[]{}<>"
_TO_BLANKS = str.maketrans(_PUNCTUATION, " " * len(_PUNCTUATION))
# A pattern is found much faster if it looks behind only after its first character.
_RULE_OR_BULLET = re.compile(r"[-_*~+](?<!\S.)[-_*~+]*+(?!\S)")
_BINARY_PREFIX = re.compile(r"0b(?<!\w0b)")

Fields = list[str]


@dataclass(frozen=True)
class Rows:
    """The lines of a block that have fields, or the items of a list. Equal rows are cut once.

    Attributes:
        text: the block as it is written.
        first_line: the number of its first line.
        distinct: the fields of the distinct rows.
        which: each row's position in `distinct`.
        lines: each row's line number.
    """

    text: str
    first_line: int
    distinct: list[Fields]
    which: NDArray[np.intp]
    lines: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.which)


def read_rows(stream: TextIO, *, determinants: bool = False) -> Iterator[Rows]:
    """Yield the file's rows, within the limits on its size. Only a list may have longer lines."""
    line, characters, count = 1, 0, 0
    is_list: bool | None = None
    unfinished, distinct = "", Distinct()
    for block in limits.blocks_of(stream, limits.BLOCK_CHARACTERS):
        characters += len(block)
        block, unfinished = unfinished + block, ""
        opens = is_list is None
        if opens:
            is_list = _opens_list(block)
        if limits.has_long_line(block):
            block, unfinished = _cut_long_line(block, line, is_list)
        rows, line = _items(block, line, opens) if is_list else _lines(block, line)
        count += len(rows)
        distinct.add(np.fromiter(map(hash, map(tuple, rows.distinct)), np.int64))
        (DETERMINANTS if determinants else STRINGS).require(count)
        distinct.require(REPEATS, count)
        (ALL_CHARACTERS_OF_DETERMINANTS if determinants else ALL_CHARACTERS).require(characters)
        limits.LINES.require(line - 1, count)
        limits.CHARACTERS.require(characters, count)
        yield rows
    if unfinished:
        yield _items(unfinished, line, False)[0]


def _has_comment(text: str) -> bool:
    return any(mark[0] in text and mark in text for mark in _COMMENT_MARKS)


def _bare(text: str) -> str:
    """Drop comments and decoration; the lines stay. Looking for a mark is quicker than a regex."""
    text = _COMMENT.sub("", text) if _has_comment(text) else text
    text = _RULE_OR_BULLET.sub("", text) if any(mark in text for mark in "-_*~+") else text
    return _BINARY_PREFIX.sub("", text) if "b" in text else text


def _opens_list(block: str) -> bool | None:
    """Tell whether the file is one list, or return None if this block has nothing to go by."""
    text = _bare(block).lstrip()
    return text[0] == "[" and text.count("[") == 1 and "(" not in text if text else None


def _cut_long_line(block: str, first_line: int, is_list: bool | None) -> tuple[str, str]:
    """Cut a list's long line between two items."""
    start = block.rfind("\n", 0, -1) + 1
    cut = max(block.rfind(","), block.rfind(" ")) + 1
    if block.endswith("\n") and is_list:
        return block, ""
    too_long = len(block) - cut > limits.MAX_LINE_CHARACTERS
    if not is_list or too_long or _has_comment(block[start:]):
        raise limits.long_line_error(first_line + block.count("\n", 0, start))
    return block[:cut], block[cut:]


def _lines(block: str, first_line: int) -> tuple[Rows, int]:
    """Return a row for each line, and the number of the line that the next block starts on."""
    lines = block.split("\n")
    numbers = first_line + np.arange(len(lines))
    return _rows(block, first_line, lines, numbers), int(numbers[-1])


def _items(block: str, first_line: int, opens: bool) -> tuple[Rows, int]:
    """As `_lines`, with a row for each item of a list."""
    text = _bare(block)
    after = text.find("[") + 1 if opens else 0
    if (second := max(text.find("[", after), text.find("(", after))) >= 0:
        line = first_line + text.count("\n", 0, second)
        raise LineError(line, "a second list starts; write one list, or one string a line")
    # Punctuation is gone by then, so a semicolon can stand for the end of a line.
    items = text.translate(_TO_BLANKS).replace("\n", " ; ").split()
    numbers = np.full(len(items), first_line)
    if "\n" in text:
        numbers += np.cumsum(np.array(items, object) == ";")
    return _rows(block, first_line, items, numbers), first_line + text.count("\n")


def _rows(block: str, first_line: int, texts: list[str], numbers: NDArray[np.intp]) -> Rows:
    positions = {text: position for position, text in enumerate(dict.fromkeys(texts))}
    which = np.fromiter(map(positions.__getitem__, texts), np.intp, len(texts))
    cut = [text.split() for text in _bare("\n".join(positions)).translate(_TO_BLANKS).split("\n")]
    filled = np.fromiter(map(bool, cut), bool, len(cut))
    kept = filled[which]
    among_filled = np.cumsum(filled) - 1
    return Rows(
        block, first_line, list(filter(None, cut)), among_filled[which[kept]], numbers[kept]
    )
