"""Half strings as (N, 2) uint64 words, low word first, and conversions to them.

Bit p of a string is orbital p. As text, orbital 0 is the rightmost character.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.model.checks import MAX_ORBITALS, is_integer

Words = NDArray[np.uint64]
Locate = Callable[[int], str]
"""Names the string at a position for a message, such as 'alpha string 3' or 'a.txt, line 4'."""

WORD_BITS = 64
_WORD_MASK = (1 << WORD_BITS) - 1


def to_words(strs: object, norb: int, name: str, locate: Locate) -> Words:
    """Convert strings in any accepted form, keeping their order, and check that they fit `norb`."""
    if isinstance(strs, str | bytes | Mapping) or not isinstance(strs, Iterable):
        raise ValueError(
            f"the {name} strings must be a sequence of text or integers, not {type(strs).__name__}"
        )
    if isinstance(strs, np.ndarray):
        words = _from_array(strs, norb, name, locate)
    else:
        words = _from_items(list(strs), norb, locate)
    if len(words) == 0:
        raise ValueError(f"the list of {name} strings is empty")
    beyond = words & ~words_from_ints([(1 << norb) - 1])
    if beyond.any():
        first = int(np.argmax(beyond.any(axis=1)))
        raise _beyond_error(locate(first), int_from_words(words[first]), norb)
    return words


def words_from_ints(values: Sequence[int]) -> Words:
    """Split Python ints in [0, 2^128)."""
    words = np.empty((len(values), 2), np.uint64)
    words[:, 0] = np.array([value & _WORD_MASK for value in values], np.uint64)
    words[:, 1] = np.array([value >> WORD_BITS for value in values], np.uint64)
    return words


def to_ints(words: Words, norb: int) -> np.ndarray:
    """Return the strings as int64 below 64 orbitals, else as an object array of Python ints."""
    if norb < WORD_BITS:
        return words[:, 0].astype(np.int64)
    low, high = words.astype(object).T
    return np.asarray(low | high << WORD_BITS)


def int_from_words(pair: Words) -> int:
    """Join one string's two words."""
    return int(pair[0]) | int(pair[1]) << WORD_BITS


def words_from_bits(bits: NDArray[Any]) -> Words:
    """Pack an (N, norb) array of 0 and 1 whose column p is orbital p."""
    packed = np.zeros((len(bits), MAX_ORBITALS // 8), np.uint8)
    packed[:, : -(-bits.shape[1] // 8)] = np.packbits(bits, axis=1, bitorder="little")
    return packed.view("<u8").astype(np.uint64, copy=False)


def bits_from_text(texts: Sequence[str], width: int, locate: Locate) -> NDArray[np.uint8]:
    """Return the (N, width) digits of binary texts, the rightmost character in column 0."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    if (lengths != width).any():
        first = int(np.argmax(lengths != width))
        raise ValueError(f"{locate(first)}: {text_fault(texts[first], width)}")
    characters = np.frombuffer("".join(texts).encode("ascii", "replace"), np.uint8)
    bits = characters.reshape(len(texts), width) - np.uint8(ord("0"))
    if (bits > 1).any():
        first = int(np.argmax((bits > 1).any(axis=1)))
        raise ValueError(f"{locate(first)}: {text_fault(texts[first], width)}")
    return bits[:, ::-1]


def digits_of(words: Words, width: int) -> NDArray[np.uint8]:
    """Return the (N, width) ASCII characters of the strings as text."""
    octets = np.ascontiguousarray(words, "<u8").view(np.uint8)
    bits = np.unpackbits(octets, axis=1, count=width, bitorder="little")
    return bits[:, ::-1] + np.uint8(ord("0"))


def text_fault(text: str, width: int) -> str:
    """Say why `text` is not a string of `width` binary digits."""
    shown = repr(str(text[: 2 * MAX_ORBITALS]))
    if text.strip("01"):
        return f"{shown} has characters other than 0 and 1"
    hint = ""
    if len(text) < width and not text.startswith("0"):
        hint = "; were leading zeros lost?"
    elif len(text) == 2 * width:
        hint = "; does it hold both spins? A list of those is for --dets or read_determinants"
    return f"wrong width: {shown} has {len(text)} digits, not {width}{hint}"


def electron_counts(words: Words) -> NDArray[np.int64]:
    """Count the set bits of each string."""
    return np.bitwise_count(words).sum(axis=1, dtype=np.int64)


def common_electron_count(words: Words, locate: Locate) -> int:
    """Return the electron count that all strings share, or name the first that is out of line."""
    counts = electron_counts(words)
    tally = np.bincount(counts)
    usual = int(counts[np.argmax(tally[counts])])
    if tally[usual] != len(counts):
        first = int(np.argmax(counts != usual))
        raise ValueError(
            f"{locate(first)}: mixed electron counts: this string has {counts[first]} electrons, "
            f"but {tally[usual]} of the {len(counts)} strings have {usual}"
        )
    return usual


def sort_keys(words: Words, norb: int) -> NDArray[Any]:
    """Return one scalar for each string, ordered as the strings are."""
    if norb <= WORD_BITS:
        return words[:, 0]
    return np.ascontiguousarray(words[:, ::-1], ">u8").view("S16")[:, 0]


def distinct_words(words: Words, norb: int) -> Words:
    """Return the strings ascending, without repeats."""
    return words[np.unique(sort_keys(words, norb), return_index=True)[1]]


def _from_array(array: NDArray[Any], norb: int, name: str, locate: Locate) -> Words:
    kind = array.dtype.kind
    if array.ndim == 2 and array.shape[1] == 2 and kind == "u" and array.itemsize == 8:
        return np.asarray(array, np.uint64)
    if array.ndim != 1:
        raise ValueError(
            f"the {name} strings must be a 1-D array or (N, 2) uint64 words, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if kind in "iu" and not (array < 0).any():
        words = np.zeros((len(array), 2), np.uint64)
        words[:, 0] = array
        return words
    return _from_items(array.tolist(), norb, locate)


def _from_items(items: list[Any], norb: int, locate: Locate) -> Words:
    is_text = np.array([isinstance(item, str | bytes) for item in items], bool)
    words = np.empty((len(items), 2), np.uint64)
    for convert, which in ((_from_texts, is_text), (_from_integers, ~is_text)):
        places = np.flatnonzero(which)
        chosen = list(itertools.compress(items, which.tolist()))
        words[places] = convert(chosen, norb, partial(_locate_among, places, locate))
    return words


def _locate_among(places: NDArray[np.intp], locate: Locate, position: int) -> str:
    return locate(int(places[position]))


def _from_texts(items: list[Any], norb: int, locate: Locate) -> Words:
    texts = [item if isinstance(item, str) else item.decode("latin-1") for item in items]
    return words_from_bits(bits_from_text(texts, norb, locate))


def _from_integers(items: list[Any], norb: int, locate: Locate) -> Words:
    for position, item in enumerate(items):
        if not is_integer(item):
            hint = " (a float loses bits beyond 53 orbitals)" if isinstance(item, float) else ""
            raise ValueError(
                f"{locate(position)}: a string must be an integer or text, "
                f"but this is a {type(item).__name__}{hint}"
            )
        if item < 0:
            raise ValueError(f"{locate(position)}: {item} is negative; orbital 63 needs uint64")
        if int(item) >> norb:
            raise _beyond_error(locate(position), int(item), norb)
    return words_from_ints([int(item) for item in items])


def _beyond_error(where: str, value: int, norb: int) -> ValueError:
    return ValueError(
        f"{where}: orbital {value.bit_length() - 1} is occupied, "
        f"beyond the {norb} orbitals 0 to {norb - 1}"
    )
