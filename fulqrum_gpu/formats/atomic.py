"""Writing a file so that a reader sees the old one or the new one, whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}{PARTIAL}")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Give the system's errors the path that the user knows: a failed write names none."""
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            error.filename = os.fspath(path)
        raise


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream that replaces `path` once it is complete and on disk."""
    path = Path(path).expanduser().resolve()
    scratch = _scratch_name(path)
    try:
        with naming(path), open(scratch, "xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(scratch, path)
        sync_folder(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise ValueError now if `atomic_file(path)` would fail later. Nothing is left behind."""
    full = Path(path).expanduser().resolve()
    try:
        if full.exists() and not full.is_file():
            raise ValueError(f"cannot write {path}: it is not an ordinary file")
        scratch = _scratch_name(full)
        try:
            scratch.write_bytes(b"\0")
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
