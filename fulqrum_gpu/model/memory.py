"""How much host memory this process may still take."""

import os
from collections.abc import Iterator
from pathlib import Path

# (folder under the cgroup mount, limit file, usage file, reclaimable entry of memory.stat)
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available_host_bytes(*, root: Path = Path("/")) -> int:
    """Return the kernel's MemAvailable, or what is left under a cgroup limit if that is less.

    Batch systems and containers set such limits, on the process's own cgroup or on one above it.
    `root` is the folder that holds ``proc`` and ``sys``.
    """
    kibibytes = _entry(root / "proc/meminfo", "MemAvailable:")
    if kibibytes is None:
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        machine = kibibytes * 1024
    return max(0, min([machine, *_cgroup_headrooms(root)]))


def require_host_bytes(needed: int, what: str) -> None:
    """Raise ValueError if `what`, which takes `needed` bytes, cannot fit in host memory."""
    available = available_host_bytes()
    if needed > available:
        raise ValueError(
            f"{what} cannot fit in memory: {needed / 2**30:.3g} GiB needed, "
            f"{available / 2**30:.3g} GiB available"
        )


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            limit = _number(folder / limit_file)
            if limit is not None:
                used = _number(folder / usage_file) or 0
                yield limit - used + (_entry(folder / "memory.stat", reclaimable) or 0)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _number(path: Path) -> int | None:
    lines = _lines(path)
    return int(lines[0]) if lines and lines[0].isdigit() else None


def _entry(path: Path, key: str) -> int | None:
    for fields in map(str.split, _lines(path)):
        if fields[:1] == [key]:
            return int(fields[1])
    return None
