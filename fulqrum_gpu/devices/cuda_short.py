"""A GPU's short arithmetic: FP16 in memory and on the tensor cores."""

import numpy as np

from fulqrum_gpu.devices.base import Device
from fulqrum_gpu.devices.cuda_kernels import SHORT_KERNELS, load_kernel
from fulqrum_gpu.devices.cuda_short_terms import INTERLEAVED, CudaShortTerms
from fulqrum_gpu.devices.cuda_short_vectors import CudaShortVectors
from fulqrum_gpu.devices.short import Short


class CudaShort(Short):
    dtype = np.dtype(np.float16)
    alignment = 16
    error = 2e-3
    least_size = 1 << 21
    mixed_tables = 1.0
    scratch_bytes = 2 * INTERLEAVED
    vectors: CudaShortVectors
    terms: CudaShortTerms

    def __init__(
        self, device: Device, gpu: int, form: str, multiprocessors: int, most_shared: int
    ) -> None:
        self.form = form
        self._gpu = gpu
        self.vectors = CudaShortVectors(device, gpu, form, multiprocessors)
        self.terms = CudaShortTerms(device, gpu, form, most_shared)

    def preload(self) -> None:
        for file, name in SHORT_KERNELS.items():
            load_kernel(self._gpu, self.form, file, name, None)

    def release(self) -> None:
        self.terms.release()
