"""Opening users' input files: compression, text encodings, and errors that name the place."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

FilePath = str | os.PathLike[str]

ZIP_MAGIC = b"PK\x03\x04"
NPY_MAGIC = b"\x93NUMPY"

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"BZh91AY&SY": bz2.open,
}
# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_NUMPY_ERRORS = (
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError),  # a damaged array header
    *(OverflowError, MemoryError),  # an absurd shape
    RuntimeError,  # an encrypted archive, or an unknown compression
)
_SHOWN_CHARACTERS = 80


class LineError(ValueError):
    """A fault on one line of a file; `open_input` adds the file's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@contextmanager
def open_input(path: FilePath) -> Iterator[io.BufferedReader]:
    """Open a file as bytes, undoing gzip, xz or bzip2 whatever its name.

    A failure to read, and any ValueError of the block, leaves as a ValueError that names the file.
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"expected the path of a file, not a {type(path).__name__}")
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(open(os.path.expanduser(path), "rb"))
            for magic, decompressor in _DECOMPRESSORS.items():
                if starts_with(stream, magic):
                    stream = stack.enter_context(decompressor(stream))
                    break
            yield stream
    except ValueError as error:
        joint = "," if str(error).startswith("line ") else ":"
        raise ValueError(f"{os.fspath(path)}{joint} {error}") from None
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise ValueError(f"{os.fspath(path)}: cannot read the file: {cause}") from None


@contextmanager
def numpy_errors() -> Iterator[None]:
    """Turn the many ways in which loading a NumPy file fails into a ValueError."""
    try:
        yield
    except _NUMPY_ERRORS as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                "it holds pickled Python objects, which are never loaded; "
                "save an array of numbers or text"
            ) from None
        raise ValueError(f"not a readable NumPy file: {error}") from None


def starts_with(stream: io.BufferedReader, magic: bytes | tuple[bytes, ...]) -> bool:
    """Look at the first bytes without consuming them, so that pipes can be read too."""
    return stream.peek(16).startswith(magic)


def as_text(stream: io.BufferedReader) -> TextIO:
    """Decode as UTF-8, or as a byte-order mark says, with every line ending made a newline."""
    marked = (name for marks, name in _ENCODINGS.items() if starts_with(stream, marks))
    return io.TextIOWrapper(stream, encoding=next(marked, "utf-8-sig"), errors="replace")


def quoted(text: str) -> str:
    """Quote a piece of a file for a message."""
    text = " ".join(text.split())
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")
