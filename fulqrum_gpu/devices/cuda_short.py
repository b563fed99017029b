"""A GPU's short arithmetic: FP16 in memory and on the tensor cores."""

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE, Device
from fulqrum_gpu.devices.cuda_kernels import SHORT_KERNELS, load_kernel
from fulqrum_gpu.devices.cuda_short_terms import INTERLEAVED, CudaShortTerms
from fulqrum_gpu.devices.cuda_short_vectors import CudaShortVectors
from fulqrum_gpu.devices.short import Short, ShortTraits

#: Of a card with fast FP64, on which shorter vectors' products wait for the host and not for it.
GPU_TRAITS = ShortTraits(2, 16, least_size=1 << 22, tile_copies=1, scratch_bytes=2 * INTERLEAVED)
_SLOW_FP64 = GPU_TRAITS._replace(least_size=1 << 18)


class CudaShort(Short):
    dtype = np.dtype(np.float16)
    error = 2e-3
    vectors: CudaShortVectors
    terms: CudaShortTerms

    def __init__(
        self, device: Device, gpu: int, form: str, multiprocessors: int, most_shared: int
    ) -> None:
        self.form = form
        self.traits = _SLOW_FP64 if device.terms[DOUBLE].form == "fma" else GPU_TRAITS
        self._gpu = gpu
        self.vectors = CudaShortVectors(device, gpu, form, multiprocessors)
        self.terms = CudaShortTerms(device, gpu, form, most_shared)

    def preload(self) -> None:
        for file, name in SHORT_KERNELS.items():
            load_kernel(self._gpu, self.form, file, name, None)

    def release(self) -> None:
        self.terms.release()
