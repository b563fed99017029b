"""What the NVIDIA driver says, asked without CuPy and without making a context."""

import ctypes
import functools

#: CUDA 13 compiles for no card before this compute capability.
OLDEST_FOR_CUDA_13 = 75
_MAJOR, _MINOR = 75, 76  # the numbers of a card's attributes


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def driver_version() -> int | None:
    """The CUDA version that the driver supports, as 1000 major + 10 minor."""
    try:
        version = ctypes.c_int()
        failed = _driver().cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else version.value


def capabilities() -> list[int]:
    """Of each visible GPU, as 10 major + minor."""
    driver, count, found = _driver(), ctypes.c_int(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for gpu in range(count.value):
        major, minor = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, _handle(gpu))
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, _handle(gpu))
        found.append(10 * major.value + minor.value)
    return found


def cuda_major(version: int) -> int:
    """The newest CUDA that both a driver of this version and all visible GPUs can run."""
    old = any(capability < OLDEST_FOR_CUDA_13 for capability in capabilities())
    return min(version // 1000, 12 if old else 13)


def has_context(gpu: int) -> bool:
    """Whether this process uses that GPU already."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    _driver().cuDevicePrimaryCtxGetState(_handle(gpu), ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def _handle(gpu: int) -> ctypes.c_int:
    handle = ctypes.c_int()
    _driver().cuDeviceGet(ctypes.byref(handle), gpu)
    return handle
