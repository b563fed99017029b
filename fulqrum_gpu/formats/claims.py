"""Who may write to a folder of states, and which of its generations are being read.

Both are locks that the kernel drops when their process dies, so a dead job blocks nothing.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from weakref import WeakSet

from fulqrum_gpu.log import log

CLAIM = ".claim"
_WAIT_SECONDS = 3.0  # for a save that is about to end, or a killed job that is still dying
_claimed: set[tuple[int, Path]] = set()  # by thread
_streams: WeakSet[FileIO] = WeakSet()


def _drop_in_child() -> None:
    """A forked worker would keep its parent's locks alive after the parent's death."""
    _claimed.clear()
    for stream in _streams:
        stream.close()


os.register_at_fork(after_in_child=_drop_in_child)


def _opened(path: Path, mode: str) -> FileIO:
    stream = FileIO(path, mode)
    _streams.add(stream)
    return stream


def _lock(stream: FileIO, kind: int) -> bool:
    """False if another holds the file, or has removed it. OSError where there are no locks."""
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(stream.fileno()), os.stat(stream.name))
    except (BlockingIOError, FileNotFoundError):
        return False


def _take_claim(folder: Path) -> FileIO:
    deadline, holder = time.monotonic() + _WAIT_SECONDS, b""
    while time.monotonic() < deadline:
        try:
            folder.mkdir(exist_ok=True)
            stream = _opened(folder / CLAIM, "a+")
        except OSError as error:
            if isinstance(error, FileNotFoundError) and Path(error.filename).name == CLAIM:
                continue  # the last holder has just removed its empty folder
            raise ValueError(f"cannot write {folder}: {error.strerror}") from None
        try:
            if _lock(stream, fcntl.LOCK_EX):
                return stream
        except OSError as error:
            text = "%s cannot be locked (%s), so make sure that no other job writes to it"
            log.warning(text, folder, error.strerror)
            return stream
        with stream:
            holder = os.pread(stream.fileno(), 200, 0)
        time.sleep(0.02)
    raise ValueError(
        f"{folder} is being written by another job ({holder.decode(errors='replace')}); wait for "
        "it to end, or choose another path"
    )


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Be the only writer of a folder, or raise ValueError. A thread may claim one again.

    The folder is made, and removed again if it was absent and has stayed empty.
    """
    key = threading.get_ident(), folder.resolve()
    if key in _claimed:
        yield
        return
    absent = not folder.exists()
    stream = _take_claim(folder)
    _claimed.add(key)
    try:
        with suppress(OSError):  # the lock holds on a full disk too
            stream.truncate(0)
            stream.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield
    finally:
        _claimed.discard(key)
        if not stream.closed:
            with stream, suppress(OSError):
                (key[1] / CLAIM).unlink()
        if absent:
            with suppress(OSError):
                key[1].rmdir()


@contextmanager
def pinned(path: Path) -> Iterator[bool]:
    """Keep `remove_unless_pinned` from a file. Gives False if it has come too late for that."""
    try:
        stream = _opened(path, "r")
    except OSError:
        yield False
        return
    with stream:
        held = True
        with suppress(OSError):  # without locks, a reader can only report a file that has gone
            held = _lock(stream, fcntl.LOCK_SH)
        yield held


def remove_unless_pinned(path: Path) -> bool:
    """False if a reader has pinned the file."""
    with suppress(OSError), _opened(path, "r+") as stream:
        if not _lock(stream, fcntl.LOCK_EX):
            return False
        path.unlink()
    return True
