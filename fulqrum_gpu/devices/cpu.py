"""The CPU as a device: compiled kernels on a pool of threads."""

import resource
import time
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from fulqrum_gpu.devices.base import (
    DOUBLE,
    Array,
    Device,
    Lane,
    Lanes,
    Mark,
    is_cupy,
)
from fulqrum_gpu.devices.cpu_launch import CpuTerms, CpuVectors
from fulqrum_gpu.devices.cpu_list import CpuLists
from fulqrum_gpu.devices.cpu_short import CpuShort
from fulqrum_gpu.model.memory import HostShare
from fulqrum_gpu.tables.workers import Workers

_COEFFICIENT_BYTES = 1 << 19  # an item's coefficients should stay in a core's L2


class CpuLanes(Lanes):
    """Work is done before each call returns, so both lanes are the caller's own thread."""

    def use(self, lane: Lane) -> AbstractContextManager[object]:
        return nullcontext()

    def mark(self) -> Mark:
        return time.perf_counter()

    def wait_for(self, mark: Mark) -> None:
        """Every mark has been reached."""

    def reached(self, mark: Mark) -> bool:
        return True

    def finish(self) -> None:
        """No work is ever pending."""

    def seconds(self, start: Mark, stop: Mark) -> float:
        return cast(float, stop) - cast(float, start)


class CpuDevice(Device):
    """Host memory, of which this rank may take `memory_share`."""

    name = "cpu"
    xp = np

    def __init__(self, workers: Workers, memory_share: HostShare) -> None:
        self.description = f"CPU, {workers.count} thread{'s' if workers.count > 1 else ''}"
        self.lanes = CpuLanes()
        self.vectors = CpuVectors(workers)
        terms = CpuTerms(workers, _COEFFICIENT_BYTES)
        self.terms = {DOUBLE: terms}
        self.lists = CpuLists(workers)
        self.short = CpuShort(workers, terms)
        self._memory_share = memory_share

    def activate(self) -> AbstractContextManager[object]:
        return nullcontext()

    def free_bytes(self) -> int:
        return self._memory_share.room().free

    def peak_bytes(self) -> int:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def release(self) -> None:
        """NumPy caches no large arrays."""

    def holds(self, array: Array) -> bool:
        if is_cupy(array):
            raise ValueError("a CuPy array was given to an operator that runs on the CPU")
        return True

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def copy(self, source: Array, target: Array) -> None:
        target[...] = source

    def staging(self, count: int, dtype: DTypeLike) -> None:
        return None

    def zero(self, array: Array) -> None:
        array.fill(0.0)
