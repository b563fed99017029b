"""Addresses and copies, without the checks and the staging that CuPy's own calls add."""

from types import ModuleType

import numpy as np

from fulqrum_gpu.devices.base import Array


def address(array: Array) -> int:
    """Where an array begins, on a GPU or on the host."""
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def copy(cupy: ModuleType, source: Array, target: Array) -> None:
    """Of contiguous arrays, on the current stream. Pageable memory has been read on return."""
    if target.size:
        stream, kind = cupy.cuda.get_current_stream().ptr, cupy.cuda.runtime.memcpyDefault
        cupy.cuda.runtime.memcpyAsync(address(target), address(source), target.nbytes, kind, stream)
