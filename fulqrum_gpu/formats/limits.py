"""Reading text in blocks, within limits that grow with the data found in it.

Real files reach many gigabytes, so no fixed size could stop a runaway one early. What gives that
away is that it grows while its data do not.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.files import LineError

BLOCK_CHARACTERS = 1 << 19
MAX_LINE_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Limit:
    """At most `base` of `what`, and `each` more for each `item` found so far."""

    what: str
    base: int
    each: int = 0
    item: str = ""

    def allows(self, amount: int, items: int = 0) -> bool:
        return amount <= self.base + self.each * items

    def require(self, amount: int, items: int = 0) -> None:
        """Raise a ValueError that names the limit, if `amount` is past it."""
        if not self.allows(amount, items):
            more = f", plus {self.each} for each {self.item} ({items:,} found)" if self.each else ""
            raise ValueError(f"too many {self.what}: the limit is {self.base:,}{more}")


LINES = Limit("lines", 1 << 20, 4, "entry")
CHARACTERS = Limit("characters", 1 << 24, 512, "entry")
NESTING = Limit("levels of nested brackets", 100)
_ALL_BUT_BRACKETS = re.compile(r"""(?s)(?:"(?:[^"\\]++|\\.)*+"?|[^][{}()"]++)++""")


def require_shallow(text: str) -> None:
    """Parsers recurse, and Python's own guard is gone if a program raises the recursion limit."""
    if NESTING.allows(sum(map(text.count, "[{("))):
        return
    brackets = np.frombuffer(_ALL_BUT_BRACKETS.sub("", text).encode(), np.uint8)
    steps = np.where(np.isin(brackets, list(b"[{(")), np.int8(1), np.int8(-1))
    NESTING.require(int(np.cumsum(steps, dtype=np.int32).max(initial=0)))


class Distinct:
    """Counts distinct keys for the limits that depend on them, sorting as seldom as it can."""

    def __init__(self) -> None:
        self._keys: list[NDArray[np.int64]] = []
        self._count = 0
        self._next_check: dict[Limit, int] = {}

    def add(self, keys: NDArray[np.int64]) -> None:
        self._keys.append(keys)

    def require(self, limit: Limit, amount: int) -> None:
        """Apply `limit` with the distinct keys as its items; `amount` may overrun by an eighth."""
        if limit.allows(amount, self._count) or amount < self._next_check.get(limit, 0):
            return
        keys = np.concatenate(self._keys)
        keys.sort()
        self._keys = [np.append(keys[:1], keys[1:][keys[1:] != keys[:-1]])]
        self._count = len(self._keys[0])
        self._next_check[limit] = amount + amount // 8
        limit.require(amount, self._count)


def blocks_of(stream: TextIO, size: int) -> Iterator[str]:
    """Yield `size` characters at a time and the rest of their line, unless that is too long."""
    while block := stream.read(size) + stream.readline(MAX_LINE_CHARACTERS + 1):
        yield block


def has_long_line(block: str) -> bool:
    """Tell whether a block's last line is past the limit; no other line of a block can be."""
    block = block.removesuffix("\n")
    return len(block) - block.rfind("\n") - 1 > MAX_LINE_CHARACTERS


def long_line_error(line: int) -> LineError:
    return LineError(line, f"the line is too long: the limit is {MAX_LINE_CHARACTERS:,} characters")
