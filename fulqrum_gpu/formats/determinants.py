"""Reading a list of determinants from text or a NumPy array file."""

import io

import numpy as np

from fulqrum_gpu.formats import npy
from fulqrum_gpu.formats.conversions import pickled_determinants
from fulqrum_gpu.formats.files import (
    NPY_MAGIC,
    ZIP_MAGIC,
    FilePath,
    as_text,
    open_input,
    starts_with,
)
from fulqrum_gpu.formats.strings_rows import DETERMINANTS
from fulqrum_gpu.formats.strings_text import read_text
from fulqrum_gpu.model.checks import checked_norb
from fulqrum_gpu.model.keys import words_of_keys
from fulqrum_gpu.model.words import WORD_BITS, Words, common_electron_count, to_ints, to_words


def read_determinants(path: FilePath, *, norb: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Read the alpha and the beta string of each determinant, in the file's order and with repeats.

    Text has one determinant a line: 2 norb bits, beta on the left and orbital 0 rightmost in each
    half. It may have all that `read_strings` allows beside them. An .npy file holds the keys that
    FullStrsGPUHamiltonian takes. Each may be compressed.

    Returns:
        Two integer arrays: int64 below 64 orbitals, else of Python ints.

    Raises:
        ValueError: with the file's name, the line and the cause.
    """
    (alpha, beta), norb = read_words(path, norb)
    return to_ints(alpha, norb), to_ints(beta, norb)


def read_words(path: FilePath, norb: int | None) -> tuple[list[Words], int]:
    """The same as words, and a number of orbitals that holds them."""
    if norb is not None:
        norb = checked_norb(norb)
    with open_input(path) as stream:
        if starts_with(stream, NPY_MAGIC):
            return _read_keys(stream, path, norb)
        if starts_with(stream, ZIP_MAGIC):
            raise ValueError("this is an archive or a workbook; save text or one .npy array")
        with as_text(stream) as text:
            return read_text(text, path, norb, spins=2)


def _read_keys(
    stream: io.BufferedReader, path: FilePath, norb: int | None
) -> tuple[list[Words], int]:
    header = npy.read_array_header(stream, lambda of: pickled_determinants(path, norb, of.shape))
    DETERMINANTS.require(header.shape[0] if header.shape else 0)
    if not header.size:
        raise ValueError("the list of determinants is empty")
    keys = npy.read_array_data(stream, header)
    width = norb or (2 * WORD_BITS if header.shape[1:] == (4,) else WORD_BITS)
    halves = []
    for name, strings in zip(("alpha", "beta"), words_of_keys(keys, width), strict=True):

        def locate(position: int, name: str = name) -> str:
            return f"{name} string of the key at index {position}"

        halves.append(to_words(strings, width, name, locate))
        common_electron_count(halves[-1], locate)
    fits_int64 = width == WORD_BITS and int(keys.max()) >> (WORD_BITS - 1) == 0
    return halves, norb or width - fits_int64
