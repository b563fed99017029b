"""The text of a file of counts: reading it within limits, and parsing it as JSON or Python."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from fulqrum_gpu.formats import limits
from fulqrum_gpu.formats.files import LineError
from fulqrum_gpu.formats.limits import NESTING, Distinct, Limit
from fulqrum_gpu.formats.samples import Pairs
from fulqrum_gpu.model.memory import require_host_bytes

# An entry is what stands between two commas. Lists beside the counts may repeat theirs.
ENTRIES = Limit("entries", 1 << 25)
CHARACTERS = Limit("characters", 1 << 27, 512, "distinct entry")
ITEMS = Limit("lines or entries", 1 << 24, 4, "distinct entry")
MARKS = Limit("keys and brackets", 1 << 20, 4, "distinct entry")
ENTRY_CHARACTERS = Limit("characters without a comma", 1 << 24)
LITERAL_CHARACTERS = Limit("characters in one entry of a Python dict", 1 << 16)

EXPECTED = 'expected JSON counts such as {"0101": 12, "0110": 3}, or one shot a line'
_COMMENT = re.compile(r"#.*|```.*|//(?<!\S//).*")
# What printing a Counter, a defaultdict or NumPy scalars puts around the values.
_CONTAINER = re.compile(r"(?:[\w.]*+\((?:<class '\w+'>,)?\s*+)*+\{")
_SCALAR = re.compile(r"\b(?:np|numpy)\.(?:u?int\d+|float\d+|str_)(?=\()")
_WRAPPED = re.compile(
    r"\b(?:Counter|dict|(?:np|numpy)\.(?:u?int\d+|float\d+|str_))\(([^()]*+)\)|,(?=\s*+[]}])"
)
# Lines with nothing but bits, after any comments.
_SHOT_LINES = re.compile(r"(?:\s*+#.*+)*+\s*+[01][01\s]*+(?:#.*+[01\s]*+)*+")
_PIECE_CHARACTERS = 1 << 14
_LONGEST_KEY_SOUGHT = 1000
_BYTES_FOR_ENTRY = 150  # its key, its pair and its place in the result, beside the key's digits


def read_limited(stream: TextIO) -> str:
    """Return the whole text, which may be one line, unless it passes a limit on the way."""
    blocks: list[str] = []
    distinct, separator = Distinct(), ","
    characters = lines = commas = marks = since_comma = 0
    while block := stream.read(limits.BLOCK_CHARACTERS):
        if not blocks:
            limits.require_shallow(block)
            separator = "\n" if _SHOT_LINES.fullmatch(block) else ","
        blocks.append(block)
        entries = block.split(separator)
        ENTRY_CHARACTERS.require(since_comma + len(entries[0]))
        since_comma = len(entries[-1]) + (since_comma if len(entries) == 1 else 0)
        distinct.add(np.fromiter(map(hash, set(entries)), np.int64))
        characters += len(block)
        commas += len(entries) - 1
        lines += _count(block, "\n")
        marks += _count(block, ":[{(")
        ENTRIES.require(commas)
        distinct.require(CHARACTERS, characters)
        distinct.require(ITEMS, max(lines, commas))
        distinct.require(MARKS, marks)
        if len(blocks) % 64 == 0:
            require_host_bytes(characters + _BYTES_FOR_ENTRY * marks // 3, "the counts")
    return "".join(blocks)


def _count(text: str, marks: str) -> int:
    return sum(text.count(mark) for mark in marks if mark in text)


def parse(text: str) -> object:
    """Return the lists and objects as they are written, the latter as Pairs."""
    if not text or text.isspace():
        raise LineError(1, f"the file is empty; {EXPECTED}")
    limits.require_shallow(text)
    if _SHOT_LINES.match(text):
        bare = _COMMENT.sub("", text)
        if ":" not in bare and "," not in bare:
            return list(filter(None, map(str.strip, bare.split("\n"))))
    try:
        return json.loads(text, object_pairs_hook=Pairs)
    except json.JSONDecodeError as error:
        data = _python_literal(text) or _requoted(text)
        if data is None:
            raise LineError(error.lineno, f"not JSON ({error.msg}); {EXPECTED}") from None
        return data


def _requoted(text: str) -> object:
    """Parse printed Python lists, and dicts within dicts, by making JSON of them."""
    text = _COMMENT.sub("", text).replace("'", '"')
    for _ in ("scalars", "their containers"):
        text = _WRAPPED.sub(r"\1", text)
    try:
        return json.loads(text, object_pairs_hook=Pairs)
    except json.JSONDecodeError:
        return None


def _python_literal(text: str) -> Pairs | None:
    """Parse, without running anything, a dict with single quotes, comments or a trailing comma."""
    text = _COMMENT.sub("", text).strip()
    opening, stop = _CONTAINER.match(text), text.rfind("}")
    if not opening or "".join(text[stop:].split(maxsplit=NESTING.base)) != _closing(opening[0]):
        return None
    pairs = Pairs()
    for piece in _pieces(text, opening.end(), stop):
        members = _members(_SCALAR.sub("", piece))
        if members is None:
            return None
        pairs += members
    return pairs


def _closing(opening: str) -> str:
    return "}" + ")" * opening.count("(")


def _pieces(text: str, start: int, stop: int) -> Iterator[str]:
    """Cut the members of a dict at commas: a syntax tree takes a hundred times its text's room."""
    while start < stop:
        cut = text.find(",", start + _PIECE_CHARACTERS, stop) + 1 or stop
        LITERAL_CHARACTERS.require(cut - max(start, text.rfind(",", start, cut - 1)))
        yield text[start:cut]
        start = cut


def _members(piece: str) -> list[tuple[object, object]] | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            node = ast.parse(f"{{{piece}}}", mode="eval").body
        if not isinstance(node, ast.Dict) or None in node.keys:
            return None
        keys = [ast.literal_eval(key) for key in node.keys if key]
        return list(zip(keys, map(ast.literal_eval, node.values), strict=True))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def line_of(key: object, text: str) -> int:
    """Return the last line that has `key` as a key or a shot, or 1 if it is blank or huge."""
    written = str(key)
    if not written.strip() or len(written) > _LONGEST_KEY_SOUGHT:
        return 1
    places = re.finditer(rf"""(?<![\w.]){re.escape(written)}["']?\)?\s*+:""", text)
    if ":" not in text or re.search(r":\s*+\[", text):
        places = re.finditer(rf"(?<![\w.]){re.escape(written)}(?![\w.])", text)
    return text.count("\n", 0, max((place.start() for place in places), default=0)) + 1
