"""Starting CUDA in the background, while Python imports. This module imports nothing slow.

Failures are left for `visible_cards` and CuPy to report, which make the same calls again.
"""

import argparse
import ctypes
import importlib.util
import threading
from collections.abc import Sequence
from contextlib import suppress

from fulqrum_gpu.parallel.job import may_have_peers


def wake_gpu(words: Sequence[str]) -> None:
    """If the command with these arguments will look for one."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--device")
    with suppress(argparse.ArgumentError, OSError):
        wanted = parser.parse_known_args(words)[0].device != "cpu"
        if wanted and words[:1] in (["solve"], ["bench"]) and importlib.util.find_spec("cupy"):
            threading.Thread(target=_start, args=(ctypes.CDLL("libcuda.so.1"),)).start()


def _start(driver: ctypes.CDLL) -> None:
    """A process on its own takes the first GPU; a rank does not know its own yet."""
    gpu, context = ctypes.c_int(), ctypes.c_void_p()
    if driver.cuInit(0) or may_have_peers() or driver.cuDeviceGet(ctypes.byref(gpu), 0):
        return
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
