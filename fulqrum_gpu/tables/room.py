"""Host memory for large tables: checked before it is taken, and given back when done with."""

import mmap
import threading
from contextlib import suppress

import numpy as np

from fulqrum_gpu.model.memory import require_host_bytes

#: Smaller allocations are not worth a look at the free memory.
LARGE = 1 << 23
_GROWTH = 1.25


def require_room(needed: int, what: str) -> None:
    """Raise ValueError if a large table cannot fit, where the plan has judged it too small."""
    if needed >= LARGE:
        require_host_bytes(needed, what)


class Spool:
    """A list of int32 to which threads append, and whose length is not known beforehand.

    It is a memory map of its own. So it grows without being copied, and when it is dropped its
    pages go back to the system, whereas malloc would keep them for the threads that filled them.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._map = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self._used = 0  # bytes
        self._lock = threading.Lock()

    def append(self, values: np.ndarray) -> int:
        """Add the values at the end, and return the place of the first."""
        with self._lock:
            start = self._used
            if start + values.nbytes > len(self._map):
                self._grow(int(_GROWTH * (start + values.nbytes)))
            np.frombuffer(self._map, np.int32, len(values), start)[:] = values
            self._used += values.nbytes
        return start // values.itemsize

    def _grow(self, size: int) -> None:
        require_room(size - len(self._map), self._what)
        self._map.resize(size + -size % mmap.PAGESIZE)
        if size >= LARGE:
            with suppress(OSError):  # a kernel without huge pages
                self._map.madvise(mmap.MADV_HUGEPAGE)

    def array(self) -> np.ndarray:
        """All that was appended. Nothing can be appended afterwards."""
        return np.frombuffer(self._map, np.int32, self._used // 4)
