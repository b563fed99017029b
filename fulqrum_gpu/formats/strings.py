"""Reading half strings from text, a NumPy array file or a packed binary file."""

import io
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats import npy, strings_rows
from fulqrum_gpu.formats.conversions import pickled_strings
from fulqrum_gpu.formats.files import (
    NPY_MAGIC,
    ZIP_MAGIC,
    FilePath,
    as_text,
    open_input,
    starts_with,
)
from fulqrum_gpu.formats.strings_text import read_text
from fulqrum_gpu.model.checks import MAX_ORBITALS, checked_norb
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.model.words import Words, common_electron_count, digits_of, to_words

_BINARY_NAME = re.compile(r"\.bin(\.gz|\.xz|\.bz2|\.zst)?$", re.I)
_STRINGS_AT_ONCE = 1 << 16
_BYTES_BESIDE_DIGITS = 57  # of a Python string in a list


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
            return _read_array(stream, path, norb)
        if _BINARY_NAME.search(os.fspath(path)):
            if norb is None:
                raise ValueError("a .bin file does not say how wide its strings are; pass norb")
            return _as_texts(_read_packed(stream, norb), norb)
        if starts_with(stream, ZIP_MAGIC):
            raise ValueError("this is an archive or a workbook; save text or one .npy array")
        with as_text(stream) as text:
            (words,), width = read_text(text, path, norb)
            return _as_texts(words, width)


def _at_index(position: int) -> str:
    return f"string at index {position}"


def _read_array(stream: io.BufferedReader, path: FilePath, norb: int | None) -> npy.Array:
    header = npy.read_array_header(stream, lambda _: pickled_strings(path, norb))
    has_two_words = header.shape[1:] == (2,)
    strings_rows.STRINGS.require(header.size // 2 if has_two_words else header.size)
    if not header.size:
        raise ValueError("the list of half strings is empty")
    if has_two_words and header.dtype.kind == "u" and header.dtype.itemsize == 8:
        array = npy.read_array_data(stream, header)
        common_electron_count(to_words(array, norb or MAX_ORBITALS, "half", _at_index), _at_index)
        return array
    if len(header.shape) != 1 and (header.shape[1:] != (1,) or norb == 1):
        raise ValueError(
            "the half strings must be a 1-D array or (N, 2) uint64 words, "
            f"not {header.dtype} of shape {header.shape}"
        )

    packed: list[Words] = []

    def pack(block: npy.Array, start: int) -> None:
        nonlocal norb
        if norb is None and block.dtype.kind in "SU":
            norb = checked_norb(max(map(len, block.tolist())))
        width = norb or MAX_ORBITALS
        packed.append(to_words(block, width, "half", lambda at: _at_index(start + at)))

    array = npy.read_array_data(stream, header, pack)
    common_electron_count(np.concatenate(packed), _at_index)
    return array.ravel()


def _read_packed(stream: io.BufferedReader, norb: int) -> Words:
    size = -(-norb // 8)
    data = bytearray()
    while block := stream.read(npy.BLOCK_BYTES):
        data += block
        strings_rows.STRINGS.require(len(data) // size)
    if len(data) % size:
        raise ValueError(
            f"{len(data)} bytes are not a whole number of {size}-byte strings ({norb} orbitals)"
        )
    octets = np.zeros((len(data) // size, MAX_ORBITALS // 8), np.uint8)
    octets[:, :size] = np.frombuffer(data, np.uint8).reshape(-1, size)[:, ::-1]
    words = to_words(octets.view("<u8"), norb, "half", _at_index)
    common_electron_count(words, _at_index)
    return words


def _as_texts(words: Words, width: int) -> list[str]:
    require_host_bytes(len(words) * (width + _BYTES_BESIDE_DIGITS), f"{len(words):,} strings")
    texts: list[str] = []
    for start in range(0, len(words), _STRINGS_AT_ONCE):
        digits = digits_of(words[start : start + _STRINGS_AT_ONCE], width).tobytes().decode()
        texts += [digits[at : at + width] for at in range(0, len(digits), width)]
    return texts
