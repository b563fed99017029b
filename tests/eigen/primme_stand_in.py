"""The part of CuPy that the GPU build of PRIMME uses, acting on host memory."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import solve_triangular


def _matrix(address, m, n, stride):
    assert m > 0 and n > 0 and stride >= m, "cuBLAS would refuse this shape"
    flat = np.frombuffer((ctypes.c_double * ((n - 1) * stride + m)).from_address(address))
    return as_strided(flat, (m, n), (8, 8 * stride))


def _vector(address, n, step):
    return _matrix(address, 1, n, step)[0]


def _scalar(address):
    return ctypes.c_double.from_address(address).value


def _blend(out, beta, new):
    out[...] = new + _scalar(beta) * out if _scalar(beta) else new


class Array:
    """Not an ndarray, so that it selects the GPU solver; `host` is its memory."""

    def __init__(self, host):
        self.host, self.data = host, SimpleNamespace(ptr=host.ctypes.data)
        self.shape, self.size, self.dtype, self.flags = (
            host.shape,
            host.size,
            host.dtype,
            host.flags,
        )

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        return Array(self.host[index])

    def copy(self):
        return Array(self.host.copy())


class Blas:
    def __init__(self):
        self.widest = 0  # the most elements between the ends of a matrix of long columns
        self.calls = set()

    def daxpy(self, handle, n, alpha, x, incx, y, incy):
        _vector(y, n, incy)[:] += _scalar(alpha) * _vector(x, n, incx)

    def dscal(self, handle, n, alpha, x, incx):
        _vector(x, n, incx)[:] *= _scalar(alpha)

    def ddot(self, handle, n, x, incx, y, incy, result):
        _vector(result, 1, 1)[0] = _vector(x, n, incx) @ _vector(y, n, incy)

    def dgemv(self, handle, trans, m, n, alpha, a, lda, x, incx, beta, y, incy):
        self.widest = max(self.widest, n * lda)
        a = _matrix(a, m, n, lda).T if trans else _matrix(a, m, n, lda)
        product = _scalar(alpha) * a @ _vector(x, a.shape[1], incx)
        _blend(_vector(y, a.shape[0], incy), beta, product)

    def dgemm(self, handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        assert not transa, "inner products of long vectors belong in GEMV"
        self.widest = max(self.widest, k * lda, n * ldc)
        b = _matrix(b, n, k, ldb).T if transb else _matrix(b, k, n, ldb)
        _blend(_matrix(c, m, n, ldc), beta, _scalar(alpha) * _matrix(a, m, k, lda) @ b)

    def dtrsm(self, handle, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb):
        assert (side, uplo, trans, diag) == (1, 1, 0, 0)
        self.calls.add("dtrsm")
        b = _matrix(b, m, n, ldb)
        b[...] = _scalar(alpha) * solve_triangular(np.triu(_matrix(a, n, n, lda)), b.T, "T").T


class Cupy:
    """Counts the bytes held, and hands out memory that is full of NaN."""

    def __init__(self):
        self.held = self.peak = 0
        self.limit = np.inf
        self.cuda = SimpleNamespace(
            cublas=Blas(),
            runtime=SimpleNamespace(
                getDevice=lambda: 0,
                memcpyAsync=lambda to, source, size, kind, stream: ctypes.memmove(to, source, size),
                memsetAsync=lambda to, byte, size, stream: ctypes.memset(to, byte, size),
            ),
            get_cublas_handle=lambda: 1,
            get_current_stream=lambda: SimpleNamespace(ptr=0, synchronize=lambda: None),
            alloc=self._allocate,
            UnownedMemory=lambda address, size, owner, device: address,
            MemoryPointer=lambda memory, offset: memory + offset,
        )

    def empty(self, n):
        return Array(np.empty(n))

    def ndarray(self, shape, dtype, address):
        return Array(_vector(address, shape[0], 1))

    def _allocate(self, size):
        if self.held + size > self.limit:
            raise MemoryError("out of device memory")
        memory = np.full(size // 8, np.nan)
        self._count(size)
        weakref.finalize(memory, self._count, -size)
        return SimpleNamespace(ptr=memory.ctypes.data, memory=memory)

    def _count(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)
