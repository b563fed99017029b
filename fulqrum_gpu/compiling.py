"""Compiling on first use, with a cache on disk wherever one can be written."""

import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from typing import TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.runtime import rtsys

from fulqrum_gpu.log import log
from fulqrum_gpu.model.memory import has_process_limit

_Function = TypeVar("_Function", bound=Callable[..., object])
_told: set[str] = set()

# numba's compiler and PRIMME load SciPy's BLAS when they need it. Under a limit, there may be no
# room for it by then.
if has_process_limit():
    importlib.import_module("scipy.linalg")


def _tell_once(kernels: str, variable: str, cause: str) -> None:
    if kernels not in _told:
        _told.add(kernels)
        text = "%s are compiled anew in every run, because %s. To keep them, set %s to a writable "
        log.warning(text + "folder", kernels, cause, variable)


class _NoCache(NullCache):
    def save_overload(self, *_: object) -> None:
        cause = "neither the package's folder nor the home folder can be written"
        _tell_once("the CPU's kernels", "NUMBA_CACHE_DIR", cause)


class _CheckedFiles(IndexDataCacheFile):
    """Code is stored with what it was compiled from, and is used for that alone.

    numba writes its index before the code, and uses the names of files again. After a failed write,
    or beside another writer, the index can name an older kernel or one for other types.
    """

    def save(self, key: object, code: object) -> None:
        super().save(key, ((self._version, self._source_stamp, key), code))

    def load(self, key: object) -> object:
        origin, code = super().load(key) or (None, None)
        return code if origin == (self._version, self._source_stamp, key) else None


class _DiskCache(FunctionCache):
    """numba's own, but a full disk or another user's file costs only time."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        name = f"{self._impl.filename_base}.checked"  # apart from files in numba's own layout
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, name, stamp)

    def load_overload(self, signature: object, context: object) -> object:
        """numba's would first import all of its compiler, of which loading needs the allocator."""
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except OSError:
            return None

    def save_overload(self, *arguments: object) -> None:
        try:
            super().save_overload(*arguments)
        except OSError as error:
            cause = f"{self.cache_path} cannot be written ({error.strerror})"
            _tell_once("the CPU's kernels", "NUMBA_CACHE_DIR", cause)


def jitted(function: _Function, **options: object) -> _Function:
    """numba's `njit(cache=True, nogil=True)`, which would fail without a writable cache."""
    dispatcher = numba.njit(nogil=True, **options)(function)
    try:
        dispatcher._cache = _DiskCache(function)
    except RuntimeError:  # numba has found no folder
        dispatcher._cache = _NoCache()
    return cast(_Function, dispatcher)


def prepare_cupy_cache() -> None:
    """Have CuPy compile in memory if its cache cannot be written; it would not even import."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1" and "cupy" in sys.modules:
        return
    folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
    except OSError as error:
        # Importing CuPy makes the folder unless it exists. In memory, it is never used.
        os.environ.update(CUPY_CACHE_IN_MEMORY="1", CUPY_CACHE_DIR=os.path.dirname(__file__))
        cause = f"{folder} cannot be written ({error.strerror})"
        _tell_once("the GPU's kernels", "CUPY_CACHE_DIR", cause)
