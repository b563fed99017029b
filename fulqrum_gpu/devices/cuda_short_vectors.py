"""Launch shapes of kernels/short_vectors.cu and short_move.cu."""

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.devices.base import Array, Device
from fulqrum_gpu.devices.cuda_arguments import blocks_of, diagonal_arguments, row_stride
from fulqrum_gpu.devices.cuda_kernels import Kernel, load_kernel
from fulqrum_gpu.devices.short import ShortVectors
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.moves import Moves, Rows

_THREADS = 256
_EIGHT = 8  # numbers that a thread takes at once
_GROUP = 8  # vectors that `dots` and `combine` take at once
_EACH, _HEIGHT = 4, 4  # as in short_vectors.cu
_SLAB_ELEMENTS = 1 << 24  # in which the results of a larger `combine` wait


class CudaShortVectors(ShortVectors):
    square = 64

    def __init__(self, device: Device, gpu: int, form: str, multiprocessors: int) -> None:
        self._device = device
        self._gpu = gpu
        self._form = form
        self._multiprocessors = multiprocessors

    def _kernel(self, file: str, name: str) -> Kernel:
        return load_kernel(self._gpu, self._form, file, name)

    def narrow(self, factor: float, x: Array, rows: Rows, out: Array, out_rows: Rows) -> None:
        self._kernel("short_vectors", "narrow").launch(
            (blocks_of(rows.longest, _EACH * _THREADS), len(rows.starts)), (_THREADS,),
            factor=float(factor), x=x, starts=rows.starts, lengths=rows.lengths, out=out,
            out_starts=out_rows.starts,
        )  # fmt: skip

    def widen(self, factor: float, x: Array, rows: Rows, out: Array, out_rows: Rows) -> None:
        self._kernel("short_vectors", "widen").launch(
            (blocks_of(rows.longest, _EACH * _THREADS), len(rows.starts)), (_THREADS,),
            factor=float(factor), x=x, starts=rows.starts, lengths=rows.lengths, out=out,
            out_starts=out_rows.starts,
        )  # fmt: skip

    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        count, n = len(vectors), len(other) // _EIGHT
        if not vectors.size:
            return np.zeros(count)
        blocks = min(blocks_of(n, _THREADS), 4 * self._multiprocessors)
        partial = self._device.empty(blocks, count)
        for i in range(0, count, _GROUP):
            self._kernel("short_vectors", "short_dots").launch(
                (blocks, 1), (_THREADS,), vectors=vectors[i:], stride=row_stride(vectors) // _EIGHT,
                count=min(_GROUP, count - i), other=other, n=n, partial=partial[:, i:],
                partial_stride=count,
            )  # fmt: skip
        return self._device.to_host(partial).sum(axis=0)

    def combine(self, weights: ArrayLike, vectors: Array, out: Array) -> None:
        if not out.size:
            return
        on_host = np.asarray(weights, np.float32)
        used = np.flatnonzero(on_host.any(axis=0)).astype(np.int32)
        # In one copy: the vectors that are read, and then each output's weights for them.
        table = self._device.upload(np.vstack([used, on_host[:, used].view(np.int32)]))
        if len(out) == 1:
            return self._sum(table[0], table[1], vectors, out[0])
        if len(out) <= _GROUP:
            return self._combine(table[0], table[1:], vectors, out)
        # Later groups still need the inputs, so results wait in a slab.
        width = min(out.shape[1], _SLAB_ELEMENTS // len(out) // _EIGHT * _EIGHT)
        slab = self._device.empty(len(out), width, dtype=out.dtype)
        for start in range(0, out.shape[1], width):
            part = out[:, start : start + width]
            sums = slab[:, : part.shape[1]]
            for j in range(0, len(out), _GROUP):
                self._combine(table[0], table[1 + j :], vectors[:, start:], sums[j : j + _GROUP])
            part[...] = sums

    def _sum(self, used: Array, weights: Array, vectors: Array, out: Array) -> None:
        n = len(out) // _EIGHT
        self._kernel("short_vectors", "short_sum").launch(
            (blocks_of(n, _THREADS), 1), (_THREADS,), weights=weights, used=used, count=len(used),
            vectors=vectors, stride=row_stride(vectors) // _EIGHT, out=out, n=n,
        )  # fmt: skip

    def _combine(self, used: Array, weights: Array, vectors: Array, out: Array) -> None:
        n = out.shape[1] // _EIGHT
        self._kernel("short_vectors", "short_combine").launch(
            (blocks_of(n, _THREADS), 1), (_THREADS,), weights=weights, used=used, count=len(used),
            vectors=vectors, stride=row_stride(vectors) // _EIGHT, out=out,
            out_stride=row_stride(out) // _EIGHT, outputs=len(out), n=n,
        )  # fmt: skip

    def add_rows(self, vectors: Array, out: Array) -> None:
        n = len(out) // _EIGHT
        self._kernel("short_vectors", "short_add_rows").launch(
            (blocks_of(n, _THREADS), 1), (_THREADS,), n=n,
            vectors=vectors, count=len(vectors), out=out,
        )  # fmt: skip

    def move(self, moves: Moves, starts: Array, source: Array, target: Array, *, add: bool) -> None:
        self._kernel("short_move", "short_move").launch(
            (moves.squares, 1), (32, 8), rectangles=moves.rectangles, factors=moves.factors,
            count=len(moves.factors), starts=starts, source=source, target=target, adding=int(add),
        )  # fmt: skip

    def write_diagonal(
        self, diagonal: Diagonal, rows: Rows, shift: float, factor: float, out: Array
    ) -> None:
        grid = blocks_of(rows.longest, _THREADS), blocks_of(len(diagonal.rows), _HEIGHT)
        self._kernel("short_vectors", "write_diagonal").launch(
            grid, (_THREADS,), **diagonal_arguments(diagonal), starts=rows.starts,
            lengths=rows.lengths, shift=float(shift), factor=float(factor), out=out,
        )  # fmt: skip

    def add_diagonal(self, d: Array, slack: float, x: Array, y: Array) -> None:
        n = len(d) // _EIGHT
        self._kernel("short_vectors", "add_diagonal").launch(
            (blocks_of(n, _THREADS), 1), (_THREADS,), d=d, slack=np.float32(slack), x=x, y=y, n=n,
        )  # fmt: skip

    def divide(
        self, d: Array, shift: float, least: float, factor: float, x: Array, out: Array
    ) -> None:
        n = len(d) // _EIGHT
        self._kernel("short_vectors", "divide").launch(
            (blocks_of(n, _THREADS), 1), (_THREADS,), d=d, shift=np.float32(shift),
            least=np.float32(least), factor=np.float32(factor), x=x, out=out, n=n,
        )  # fmt: skip
