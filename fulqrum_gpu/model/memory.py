"""How much host memory this process may still take."""

import ctypes
import functools
import os
import resource
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# (folder under the cgroup mount, limit file, usage file, reclaimable entry of memory.stat)
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
# (limit, the entry of /proc/self/status that counts against it, its name in messages)
_PROCESS_LIMITS = (
    (resource.RLIMIT_AS, "VmSize:", "the limit on address space (ulimit -v, RLIMIT_AS)"),
    (resource.RLIMIT_DATA, "VmData:", "the limit on data (ulimit -d, RLIMIT_DATA)"),
)
_ROOT = Path("/")
_NO_LIMIT = 1 << 62  # version 1 of cgroups writes a number above this for none
_M_ARENA_MAX = -8  # of glibc's mallopt
_USUAL_STACK = 8 << 20
# Address space that no array accounts for. Libraries crash or hang where they are refused it.
_RUNNING_BYTES = 96 << 20  # always left over: a solver's BLAS buffer, and kernels to be compiled
_NUMBA_BYTES = 32 << 20  # taken by the first call of compiled code
_COMPILER_BYTES = 64 << 20  # taken by the first set-up
_BLAS_BYTES = 32 << 20  # taken by each thread that calls BLAS beside others
_warm = threading.Event()  # whether this process has come as far as a set-up


class NoHostRoom(ValueError):
    """Something cannot fit in the host's memory."""


class Room(NamedTuple):
    """Free bytes, and the process's own limit if that is what leaves no more."""

    free: int
    limit: str = ""

    @property
    def cause(self) -> str:
        """To follow the number in a message."""
        return f" under {self.limit}" if self.limit else ""


@dataclass(frozen=True)
class HostShare:
    """A rank may take `fraction` of what is left to it.

    It shares the machine's memory with the ranks of its node, but a process's limits only with the
    ranks that are threads of the same process.
    """

    fraction: float = 1.0
    node_ranks: int = 1
    process_ranks: int = 1

    def room(self, reserve: int = 0) -> Room:
        """What arrays may take, beside `reserve` bytes of address space that stay untouched."""
        rooms = [Room(_machine_bytes(_ROOT) // self.node_ranks)]
        for free, limit in _process_rooms(_ROOT):
            rooms.append(Room(free // self.process_ranks - _RUNNING_BYTES - reserve, limit))
        free, limit = min(rooms)
        return Room(max(0, int(free * self.fraction)), limit)


def has_process_limit() -> bool:
    """Whether ulimit -v or -d is set."""
    return any(_process_rooms(_ROOT))


def prepare_for_limits() -> None:
    """Before a job starts threads or compiled code. Raise ValueError if a limit leaves no room."""
    needed = _RUNNING_BYTES + (0 if _warm.is_set() else _NUMBA_BYTES)
    for room in _process_rooms(_ROOT):
        if room.free < needed:
            raise NoHostRoom(_shortage("the libraries of a solve", needed, room))
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        with suppress(AttributeError):  # a C library other than glibc
            # Or each thread's first allocation would reserve 64 MiB for an arena of its own.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def set_up_reserve(new_threads: int, blas_callers: int) -> int:
    """The address space that a set-up takes beside its arrays. Libraries take theirs only once."""
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stacks = new_threads * (_USUAL_STACK if limit == resource.RLIM_INFINITY else limit)
    return stacks + (0 if _warm.is_set() else _COMPILER_BYTES + blas_callers * _BLAS_BYTES)


def note_set_up() -> None:
    """Say that a set-up goes ahead, and with it takes what libraries need."""
    _warm.set()


def available_host_bytes(*, root: Path = _ROOT) -> int:
    """Return the kernel's MemAvailable, or what is left under a limit if that is less.

    Batch systems and containers set limits on the process, on its cgroup, or on one above that.
    `root` is the folder that holds ``proc`` and ``sys``.
    """
    return min([_machine_bytes(root), *(room.free for room in _process_rooms(root))])


def require_host_bytes(needed: int, what: str) -> None:
    """Raise ValueError if `what`, which takes `needed` bytes, cannot fit in host memory."""
    available = available_host_bytes()
    if needed > available:
        tightest = min(_process_rooms(_ROOT), default=Room(0))
        limit = tightest.limit if needed > tightest.free else ""
        raise NoHostRoom(_shortage(what, needed, Room(available, limit)))


def return_freed_memory() -> None:
    """Give the system the pages of freed arrays, which malloc keeps for smaller ones to come."""
    with suppress(AttributeError):  # a C library other than glibc
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _shortage(what: str, needed: int, room: Room) -> str:
    return (
        f"{what} cannot fit in memory: {needed / 2**30:.3g} GiB needed, "
        f"{room.free / 2**30:.3g} GiB available{room.cause}"
    )


def _machine_bytes(root: Path) -> int:
    kibibytes = _entry(f"{root}/proc/meminfo", "MemAvailable:")
    if kibibytes is None:
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        machine = kibibytes * 1024
    return max(0, min([machine, *_cgroup_headrooms(root)]))


def _process_rooms(root: Path) -> Iterator[Room]:
    """These limits count all that is mapped, whether or not it has been touched."""
    for kind, entry, name in _PROCESS_LIMITS:
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            used = 1024 * (_entry(f"{root}/proc/self/status", entry) or 0)
            yield Room(max(0, limit - used), f"{name} of {limit / 2**30:.3g} GiB")


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for folder, files in _cgroup_folders(root, _text(f"{root}/proc/self/cgroup")):
        _, limit_file, usage_file, reclaimable = files
        limit = _number(f"{folder}/{limit_file}")
        if limit is not None and limit < _NO_LIMIT:
            used = _number(f"{folder}/{usage_file}") or 0
            yield limit - used + (_entry(f"{folder}/memory.stat", reclaimable) or 0)


@functools.lru_cache(maxsize=1)
def _cgroup_folders(root: Path, listing: str) -> list[tuple[str, tuple[str, ...]]]:
    """Those of the process's groups and of all above them, each with the names of its files."""
    folders: list[tuple[str, tuple[str, ...]]] = []
    for line in listing.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _CGROUP_V1 if controllers else _CGROUP_V2
        mount, own = root / "sys/fs/cgroup" / files[0], Path(group.lstrip("/"))
        folders += [(str(mount / level), files) for level in (own, *own.parents)]
    return folders


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _number(path: str) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdigit() else None


def _entry(path: str, key: str) -> int | None:
    for fields in map(str.split, _text(path).splitlines()):
        if fields[:1] == [key]:
            return int(fields[1])
    return None
