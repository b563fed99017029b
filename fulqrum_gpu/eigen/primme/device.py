"""Where PRIMME's vectors live: on the host, or on a GPU whose work CuPy does for it.

Matrices are column-major and given by address, as in BLAS.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, addressof, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any

import numpy as np

from fulqrum_gpu.eigen.primme.guard import Guard

ITEM = 8  # bytes in a double
INDEX_LIMIT = 2**31 - 1  # PRIMME and BLAS index in 32 bits
_SLABS = 8
_SLAB_ROWS = (1 << 20, 1 << 24)  # fewer are slowed by launches; more only take memory
_PLAIN, _TRANSPOSED = 0, 1  # CUBLAS_OP_N, CUBLAS_OP_T
_Hook = ctypes.CFUNCTYPE(
    None, c_char_p, c_double, c_double, POINTER(c_int64), c_int, POINTER(c_int)
)


def slab_rows(n_local: int, basis: int) -> int:
    """The height of the scratch through which PRIMME updates a basis on the GPU."""
    least, most = _SLAB_ROWS
    return min(max(-(-n_local // _SLABS), least), most, INDEX_LIMIT // basis)


class HostSpace:
    """Vectors in host memory."""

    def address(self, array: np.ndarray) -> int:
        return array.ctypes.data

    def view(self, address: int, n: int) -> np.ndarray:
        return np.asarray((c_double * n).from_address(address)) if n else np.empty(0)

    def square(self, vector: np.ndarray) -> float:
        return float(np.einsum("i,i->", vector, vector))

    def solve(self, library: ctypes.CDLL, guard: Guard, rows: int, *arguments: int) -> int:
        return library.dprimme(*arguments)


class DeviceSpace:
    """Vectors on the current GPU: in CuPy's memory pool, and in order on its current stream."""

    def __init__(self) -> None:
        import cupy

        self._cupy, self._runtime, self._blas = cupy, cupy.cuda.runtime, cupy.cuda.cublas
        self._device = cupy.cuda.runtime.getDevice()
        self._handle = cupy.cuda.get_cublas_handle()
        self._stream = cupy.cuda.get_current_stream()
        self._blocks: dict[int, Any] = {}
        self._alpha, self._beta = c_double(1.0), c_double()

    def preload(self) -> None:
        """Have cuBLAS load the kernels of a solve, which it does on their first use."""
        n = _SLAB_ROWS[0]
        room = self._cupy.zeros((5, n))
        a, weights, out = (self.address(room[i]) for i in (0, 2, 3))
        self._gemv(_PLAIN, n, 2, a, n, weights, 1, out, 1)
        self._gemv(_TRANSPOSED, n, 2, a, n, weights, 1, out, 1)
        self._gemm(_PLAIN, _PLAIN, n, 2, 2, a, n, weights, 2, out, n)
        self._axpy(n, a, 1, out, 1)
        self._scal(n, out, 1)
        self.square(room[0])

    def address(self, array: Any) -> int:
        return array.data.ptr

    def view(self, address: int, n: int) -> Any:
        if n == 0:
            return self._cupy.empty(0)
        cuda = self._cupy.cuda
        memory = cuda.UnownedMemory(address, n * ITEM, self, self._device)
        return self._cupy.ndarray((n,), np.float64, cuda.MemoryPointer(memory, 0))

    def square(self, vector: Any) -> float:
        total = c_double()
        if vector.size:
            self._dot(vector.size, vector.data.ptr, 1, vector.data.ptr, 1, addressof(total))
        return total.value

    def solve(self, library: ctypes.CDLL, guard: Guard, rows: int, *arguments: int) -> int:
        """Call `cublas_dprimme`, serving the requests that the headers in bridge/ make of it."""

        def serve(name: bytes, alpha: float, beta: float, words: Any, n: int, failed: Any) -> None:
            self._alpha.value, self._beta.value = alpha, beta
            failed[0] = guard.attempt(getattr(self, f"_{name.decode()}"), *words[:n])

        hook = _Hook(serve)
        library.fulqrum_gpu_set_device(hook, rows)
        try:
            status = library.cublas_dprimme(*arguments)
            guard.attempt(self._synchronize)
        finally:
            library.fulqrum_gpu_set_device(None, 0)
            self._blocks.clear()
        return status

    def _allocate(self, out: int, size: int) -> None:
        block = self._cupy.cuda.alloc(size)
        self._blocks[block.ptr] = block
        c_void_p.from_address(out).value = block.ptr

    def _free(self, address: int) -> None:
        del self._blocks[address]

    def _synchronize(self) -> None:
        self._stream.synchronize()

    # CUDA's two-dimensional calls refuse a pitch of 2 GiB, and PRIMME also uses them to copy a
    # vector as one row. So a matrix goes in one piece if it is dense, else column by column.
    def _copy(
        self, to: int, to_pitch: int, source: int, pitch: int, width: int, count: int, kind: int
    ) -> None:
        if to_pitch == pitch == width:
            width, count = width * count, 1
        if to == source and count == 1:
            return
        for j in range(count):
            self._runtime.memcpyAsync(
                to + j * to_pitch, source + j * pitch, width, kind, self._stream.ptr
            )

    def _fill(self, to: int, pitch: int, byte: int, width: int, count: int) -> None:
        if pitch == width:
            width, count = width * count, 1
        for j in range(count):
            self._runtime.memsetAsync(to + j * pitch, byte, width, self._stream.ptr)

    def _axpy(self, n: int, x: int, incx: int, y: int, incy: int) -> None:
        self._blas.daxpy(self._handle, n, addressof(self._alpha), x, incx, y, incy)

    def _scal(self, n: int, x: int, incx: int) -> None:
        self._blas.dscal(self._handle, n, addressof(self._alpha), x, incx)

    def _dot(self, n: int, x: int, incx: int, y: int, incy: int, out: int) -> None:
        self._blas.ddot(self._handle, n, x, incx, y, incy, out)

    def _trsm(self, side: int, fill: int, op: int, unit: int, m: int, n: int, *ab: int) -> None:
        self._blas.dtrsm(self._handle, side, fill, op, unit, m, n, addressof(self._alpha), *ab)

    def _gemv(
        self, op: int, m: int, n: int, a: int, lda: int, x: int, incx: int, y: int, incy: int
    ) -> None:
        beta = c_double(self._beta.value)
        for first, count in _column_groups(n, lda):
            if op == _PLAIN:
                vectors = (x + first * incx * ITEM, incx, addressof(beta), y, incy)
            else:
                vectors = (x, incx, addressof(beta), y + first * incy * ITEM, incy)
            columns = (a + first * lda * ITEM, lda)
            self._blas.dgemv(self._handle, op, m, count, addressof(self._alpha), *columns, *vectors)
            if op == _PLAIN:
                beta.value = 1.0

    def _gemm(self, op_a: int, op_b: int, m: int, n: int, k: int, *matrices: int) -> None:
        a, lda, b, ldb, c, ldc = matrices
        b_row, b_column = (1, ldb) if op_b == _PLAIN else (ldb, 1)
        if op_a != _PLAIN or n * ldc > INDEX_LIMIT:
            # Inner products of long vectors: GEMM would give the one small tile to one core.
            shape = (m, k) if op_a == _PLAIN else (k, m)
            for j in range(n):
                x, y = b + j * b_column * ITEM, c + j * ldc * ITEM
                self._gemv(op_a, *shape, a, lda, x, b_row, y, 1)
            return
        beta = c_double(self._beta.value)
        for first, count in _column_groups(k, lda):
            factors = (a + first * lda * ITEM, lda, b + first * b_row * ITEM, ldb)
            shape_and_alpha = (op_a, op_b, m, n, count, addressof(self._alpha))
            self._blas.dgemm(self._handle, *shape_and_alpha, *factors, addressof(beta), c, ldc)
            beta.value = 1.0


def _column_groups(columns: int, stride: int) -> list[tuple[int, int]]:
    """(first, count) of runs of columns that each span fewer than 2^31 elements."""
    step = max(INDEX_LIMIT // stride, 1)
    return [(first, min(step, columns - first)) for first in range(0, columns, step)]
