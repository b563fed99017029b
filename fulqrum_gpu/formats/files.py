"""Opening users' input files: compression, text encodings, and errors that name the place."""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

FilePath = str | os.PathLike[str]

ZIP_MAGIC = b"PK\x03\x04"
NPY_MAGIC = b"\x93NUMPY"

_READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile)
_SHOWN_CHARACTERS = 80


class LineError(ValueError):
    """A fault on one line of a file; `open_input` adds the file's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class _Expanded(io.RawIOBase):
    """A decompressor's output, with its failures as OSError: each has error classes of its own."""

    def __init__(self, source: BinaryIO) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._source.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with _as_os_error():
            return self._source.seek(offset, whence)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        with _as_os_error():
            data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise OSError(str(error)) from None


@contextmanager
def open_input(path: FilePath) -> Iterator[io.BufferedReader]:
    """Open a file as bytes, undoing gzip, xz, bzip2 or zstd whatever its name.

    A failure to read, and any ValueError of the block, leaves as a ValueError that names the file.
    """
    from xopen import xopen

    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"expected the path of a file, not a {type(path).__name__}")
    try:
        with (
            open(os.path.expanduser(path), "rb") as file,
            # xopen would trust a name over the content, so it gets the file without one.
            open(file.fileno(), "rb", closefd=False) as nameless,
            xopen(nameless, "rb", threads=0) as source,
        ):
            yield nameless if source is nameless else io.BufferedReader(_Expanded(source))
    except ValueError as error:
        joint = "," if str(error).startswith("line ") else ":"
        raise ValueError(f"{os.fspath(path)}{joint} {error}") from None
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise ValueError(f"{os.fspath(path)}: cannot read the file: {cause}") from None
    except MemoryError:
        raise ValueError(
            f"{os.fspath(path)}: its content cannot fit within this process's memory limit"
        ) from None


def is_compressed(stream: io.BufferedReader) -> bool:
    """Tell whether a stream from `open_input` comes from a decompressor."""
    return isinstance(stream.raw, _Expanded)


def starts_with(stream: io.BufferedReader, magic: bytes) -> bool:
    """Look at the first bytes without consuming them, so that pipes can be read too."""
    return stream.peek(len(magic)).startswith(magic)


def as_text(stream: io.BufferedReader) -> TextIO:
    """Decode UTF-8, UTF-16 or UTF-32, with every line ending made a newline."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace")


def quoted(text: str) -> str:
    """Quote a piece of a file for a message."""
    text = " ".join(text.split(maxsplit=_SHOWN_CHARACTERS))
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")
