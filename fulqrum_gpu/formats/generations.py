"""The life of a folder of saved states.

Each save writes a new generation of files, and then replaces the manifest in one step. Whatever
happens before that step, the previous generation stays whole. Only the holder of the folder's claim
may begin a generation.
"""

import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from fulqrum_gpu.formats.atomic import PARTIAL, atomic_file
from fulqrum_gpu.formats.claims import CLAIM, pinned, remove_unless_pinned

FORMAT = "fulqrum_gpu states"
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 1 << 26  # four times that of 65,536 ranks
_PREFIX = "states-"
_PINNED_FILE = "alpha.npy"  # stands for its whole generation


def manifest_bytes(folder: Path) -> bytes:
    """OSError if there is no manifest, and ValueError if it is past the limit."""
    with open(folder / MANIFEST, "rb") as stream:
        data = stream.read(MAX_MANIFEST_BYTES + 1)
    if len(data) > MAX_MANIFEST_BYTES:
        raise ValueError(f"it is too large: the limit is {MAX_MANIFEST_BYTES:,} bytes")
    return data


def _manifest_or_nothing(folder: Path) -> bytes:
    try:
        return manifest_bytes(folder)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return b""


def _is_generation(entry: Path) -> bool:
    token = entry.name.removeprefix(_PREFIX)
    return entry.name.startswith(_PREFIX) and len(token) == 16 and token.isalnum()


def _is_ours(entry: Path) -> bool:
    return _is_generation(entry) or entry.name == CLAIM or entry.name.endswith(PARTIAL)


def holds_nothing(folder: Path) -> bool:
    """Whether the path is absent, empty, or holds only a first save that never finished."""
    try:
        return all(map(_is_ours, folder.iterdir()))
    except (FileNotFoundError, NotADirectoryError):
        return not folder.is_file()


def forget_absence(folder: Path) -> None:
    """Make a folder visible here that another node has made.

    An NFS client remembers for a minute that a name was absent, but takes mkdir to the server.
    Where that succeeds the file system is not shared, and nothing is left behind.
    """
    for path in (*reversed(folder.parents), folder):
        if not os.path.exists(path):
            with suppress(OSError):
                path.mkdir(mode=0)  # so that the node's other ranks put nothing in it
                path.rmdir()


def require_usable(folder: Path) -> None:
    """Raise ValueError if states could be saved here only over something else."""
    if not holds_nothing(folder) and FORMAT.encode() not in _manifest_or_nothing(folder):
        cause = "it holds no saved states, and"
        if (folder / MANIFEST).exists():
            cause = f"its {MANIFEST} is damaged, or it"
        raise ValueError(f"cannot save states in {folder}: {cause} holds something else")


def pinned_generation(generation: Path) -> AbstractContextManager[bool]:
    """Keep writers from removing it. Gives False if it has come too late for that."""
    return pinned(generation / _PINNED_FILE)


def _remove(generations: Iterable[Path]) -> None:
    """One that is being read is left to a later save."""
    for generation in generations:
        if remove_unless_pinned(generation / _PINNED_FILE):
            shutil.rmtree(generation, ignore_errors=True)


def _listed(folder: Path, *, current: bool) -> list[Path]:
    """The generation that the manifest names, or else all others."""
    entries = list(filter(_is_generation, folder.iterdir()))
    manifest = _manifest_or_nothing(folder)
    return [entry for entry in entries if (entry.name.encode() in manifest) == current]


def begin(folder: Path) -> Path:
    """A new, empty generation, after making room: what dead jobs have left is removed."""
    folder.mkdir(exist_ok=True)
    _remove(_listed(folder, current=False))
    for scratch in folder.glob(f".{MANIFEST}*{PARTIAL}"):
        scratch.unlink(missing_ok=True)
    generation = folder / f"{_PREFIX}{secrets.token_hex(8)}"
    generation.mkdir()
    return generation


def make_current(generation: Path, manifest: bytes) -> None:
    """Replace the manifest by one that names this generation, and remove the one before."""
    previous = _listed(generation.parent, current=True)
    with atomic_file(generation.parent / MANIFEST) as stream:
        stream.write(manifest)
    _remove(previous)


def discard(generation: Path) -> None:
    """Remove a generation, unless the manifest has come to name it."""
    if generation.name.encode() not in _manifest_or_nothing(generation.parent):
        _remove([generation])
