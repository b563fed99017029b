"""A GPU as a device: CuPy's memory pool, and two streams."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from fulqrum_gpu.devices.base import DOUBLE, Array, Device, Lane, Lanes, Mark, is_cupy
from fulqrum_gpu.devices.cuda_driver import OLDEST_FOR_CUDA_13, has_context
from fulqrum_gpu.devices.cuda_kernels import FORMS, best_form, short_form
from fulqrum_gpu.devices.cuda_launch import CudaTerms, CudaVectors
from fulqrum_gpu.devices.cuda_list import CudaLists
from fulqrum_gpu.devices.cuda_memory import address, copy
from fulqrum_gpu.devices.cuda_short import CudaShort

if TYPE_CHECKING:
    import cupy


class _Card(NamedTuple):
    name: str
    capability: int
    multiprocessors: int
    most_shared: int


@functools.cache
def _card(cupy: ModuleType, gpu: int) -> _Card:
    """Kept, since CUDA takes milliseconds to answer."""
    card = cupy.cuda.runtime.getDeviceProperties(gpu)
    sizes = card["multiProcessorCount"], card["sharedMemPerBlockOptin"]
    return _Card(card["name"].decode(), 10 * card["major"] + card["minor"], *sizes)


class CudaLanes(Lanes):
    """The compute lane is the caller's current stream."""

    def __init__(self, cupy: ModuleType) -> None:
        self._cuda = cupy.cuda
        # High priority lets transfers start as soon as any block of a long kernel ends.
        self._exchange = cupy.cuda.Stream(non_blocking=True, priority=-1)

    def use(self, lane: Lane) -> AbstractContextManager[object]:
        return self._exchange if lane == "exchange" else nullcontext()

    def mark(self) -> Mark:
        return self._cuda.get_current_stream().record(self._cuda.Event())

    def wait_for(self, mark: Mark) -> None:
        self._cuda.get_current_stream().wait_event(mark)

    def reached(self, mark: Mark) -> bool:
        return cast("cupy.cuda.Event", mark).done

    def finish(self) -> None:
        self._cuda.get_current_stream().synchronize()

    def seconds(self, start: Mark, stop: Mark) -> float:
        return self._cuda.get_elapsed_time(start, stop) / 1e3

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        nvtx = self._cuda.nvtx
        with ExitStack() as stack:
            if getattr(nvtx, "available", True):
                nvtx.RangePush(name)
                stack.callback(nvtx.RangePop)
            yield


class CudaDevice(Device):
    """One GPU, of whose free memory this rank may take `memory_share`."""

    name = "gpu"
    vectors: CudaVectors

    def __init__(self, gpu: int, kernels: str, memory_share: float) -> None:
        import cupy

        self.xp = cupy
        self.gpu = gpu
        self._memory_share = memory_share
        self.description, capability, multiprocessors, most_shared = _card(cupy, gpu)
        form = best_form(capability) if kernels == "auto" else kernels
        if capability < FORMS[form][1]:
            raise ValueError(
                f"the {form} kernels need sm_{FORMS[form][1]} or later, but "
                f"{self.description} is sm_{capability}"
            )
        if capability < OLDEST_FOR_CUDA_13 and cupy.cuda.nvrtc.getVersion()[0] >= 13:
            raise ValueError(
                f"CUDA 13 cannot compile for {self.description}, which is sm_{capability}: "
                "pip uninstall cupy-cuda13x, and install the cuda12 extra"
            )
        self.vectors = CudaVectors(cupy, gpu, form, multiprocessors)
        self.terms = {DOUBLE: CudaTerms(cupy, gpu, form, most_shared)}
        self.lists = CudaLists(gpu, form, most_shared)
        if cheap := short_form(capability, kernels):
            self.short = CudaShort(self, gpu, cheap, multiprocessors, most_shared)
        with self.activate():
            self.lanes = CudaLanes(cupy)

    @contextmanager
    def activate(self) -> Iterator[None]:
        # To set a GPU makes a context there, so CuPy's own way back would cost GPU 0 half a GB.
        runtime = self.xp.cuda.runtime
        previous = runtime.getDevice()
        runtime.setDevice(self.gpu)
        try:
            yield
        finally:
            if previous != self.gpu and has_context(previous):
                runtime.setDevice(previous)

    def free_bytes(self) -> int:
        with self.activate():
            self._empty_pool()
            return int(self.xp.cuda.runtime.memGetInfo()[0] * self._memory_share)

    def peak_bytes(self) -> int:
        return self.xp.get_default_memory_pool().total_bytes()  # it keeps all that it ever held

    def release(self) -> None:
        self.vectors.kept.clear()
        if self.short is not None:
            self.short.release()
        with self.activate():
            self._empty_pool()

    def _empty_pool(self) -> None:
        pool = self.xp.get_default_memory_pool()
        if pool.total_bytes() > self.spare_bytes:
            pool.free_all_blocks()

    def holds(self, array: Array) -> bool:
        if not is_cupy(array):
            return False
        gpu = getattr(array.device, "id", None)
        if array.size and gpu != self.gpu:
            raise ValueError(f"the array is on GPU {gpu}, but this rank works on GPU {self.gpu}")
        return True

    def to_host(self, array: Array) -> np.ndarray:
        return self.xp.asnumpy(array)

    def upload(self, array: np.ndarray) -> Array:
        # CuPy's asarray stages through pinned memory, which takes longer than a small copy.
        on_device = self.xp.empty(array.shape, array.dtype)
        self.copy(np.ascontiguousarray(array), on_device)
        return on_device

    def copy(self, source: Array, target: Array) -> None:
        copy(self.xp, source, target)

    def staging(self, count: int, dtype: DTypeLike) -> np.ndarray:
        memory = self.xp.cuda.alloc_pinned_memory(count * np.dtype(dtype).itemsize)
        return np.frombuffer(memory, dtype, count)

    def zero(self, array: Array) -> None:
        if array.size:
            stream = self.xp.cuda.get_current_stream().ptr
            self.xp.cuda.runtime.memsetAsync(address(array), 0, array.nbytes, stream)
