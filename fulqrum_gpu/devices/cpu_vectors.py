"""The CPU forms of kernels/vectors.cu and diagonal.cu; each call takes a range of the work."""

import numpy as np

from fulqrum_gpu.devices.cpu_terms import Matrix
from fulqrum_gpu.devices.simd import fma, lane, lanes, load, zero
from fulqrum_gpu.tables.bits import compiled, leaf
from fulqrum_gpu.tables.diagonal import Diagonal, diagonal_row
from fulqrum_gpu.tables.moves import Rows

_BATCH = 1024  # elements of each vector that stay in cache together


@compiled
def dots(vectors: Matrix, count: int, other: np.ndarray, start: int, stop: int) -> np.ndarray:
    """A batch is summed in the vectors' type, and the batches in FP64."""
    totals, (flat, stride) = np.zeros(count), vectors
    for first in range(start, stop, _BATCH):
        last = min(stop, first + _BATCH)
        whole = last - (last - first) % lanes(other)
        for i in range(count):
            sums, total = zero(other), 0.0
            for e in range(first, whole, lanes(other)):
                sums = fma(load(flat, i * stride + e), load(other, e), sums)
            for c in range(lanes(other)):
                total += lane(sums, c)
            for e in range(whole, last):
                total += flat[i * stride + e] * other[e]
            totals[i] += total
    return totals


@compiled
def combine(
    weights: np.ndarray, vectors: Matrix, out: Matrix, keep: float, start: int, stop: int
) -> None:
    """`weights` has the vectors' type. What has the weight 0 is not read."""
    sums = np.empty((len(weights), _BATCH), weights.dtype)
    for first in range(start, stop, _BATCH):
        n = min(_BATCH, stop - first)
        for j in range(len(weights)):
            total, old = sums[j], out[0][j * out[1] + first :]
            for e in range(n):
                total[e] = keep * old[e] if keep != 0.0 else 0.0
            for i in range(weights.shape[1]):
                weight, vector = weights[j, i], vectors[0][i * vectors[1] + first :]
                for e in range(n if weight != 0.0 else 0):
                    total[e] += weight * vector[e]
        for j in range(len(weights)):
            total, new = sums[j], out[0][j * out[1] + first :]
            for e in range(n):
                new[e] = total[e]


@compiled
def residual(
    weights: np.ndarray,
    value: float,
    vectors: np.ndarray,
    products: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> float:
    square = 0.0
    for first in range(start, stop, _BATCH):
        total = out[first : min(stop, first + _BATCH)]
        total[:] = 0.0
        for i in range(len(weights)):
            weight, vector, product = weights[i], vectors[i, first:], products[i, first:]
            for e in range(len(total)):
                total[e] += weight * (product[e] - value * vector[e])
        for e in range(len(total)):
            square += total[e] * total[e]
    return square


@compiled
def precondition(
    diagonal: Diagonal,
    rows: Rows,
    shift: float,
    least: float,
    x: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    entries = np.empty(len(diagonal.columns))
    for row in range(start, stop):
        at, length = rows.starts[row], rows.lengths[row]
        diagonal_row(diagonal, row, entries[:length])
        source, target = x[at:], out[at:]
        for a in range(length):
            target[a] = source[a] / max(abs(entries[a] - shift), least)


@compiled
def row_minima(diagonal: Diagonal, rows: Rows, out: np.ndarray, start: int, stop: int) -> None:
    entries = np.empty(len(diagonal.columns))
    for row in range(start, stop):
        stored = entries[: rows.lengths[row]]
        diagonal_row(diagonal, row, stored)
        for entry in stored:
            out[row] = min(out[row], entry)


@compiled
def noise(
    row_keys: np.ndarray,
    column_keys: np.ndarray,
    rows: Rows,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for row in range(start, stop):
        for a in range(rows.lengths[row]):
            bits = row_keys[row] + column_keys[a]
            bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            out[rows.starts[row] + a] = np.int64(bits >> np.uint64(11)) / 2.0**52 - 1.0


@leaf
def convert(
    factor: float,
    x: np.ndarray,
    rows: Rows,
    out: np.ndarray,
    out_rows: Rows,
    add: bool,
    start: int,
    stop: int,
) -> None:
    """out = factor x, or +=, between vectors of two types."""
    for row in range(start, stop):
        source, target = x[rows.starts[row] :], out[out_rows.starts[row] :]
        for a in range(rows.lengths[row]):
            target[a] = target[a] + factor * source[a] if add else factor * source[a]


@compiled
def write_diagonal(
    diagonal: Diagonal,
    rows: Rows,
    shift: float,
    factor: float,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    entries = np.empty(len(diagonal.columns))
    for row in range(start, stop):
        target, length = out[rows.starts[row] :], rows.lengths[row]
        diagonal_row(diagonal, row, entries[:length])
        for a in range(length):
            target[a] = factor * (entries[a] - shift)


@leaf
def add_diagonal(
    d: np.ndarray, slack: np.float32, x: np.ndarray, y: np.ndarray, start: int, stop: int
) -> None:
    d, x, y = d[start:stop], x[start:stop], y[start:stop]
    for e in range(len(d)):
        entry = d[e]
        value = y[e] + (entry - slack * abs(entry)) * x[e]
        y[e] = value if abs(entry) < np.inf else np.float32(0.0)


@leaf
def divide(
    d: np.ndarray,
    shift: np.float32,
    least: np.float32,
    factor: np.float32,
    x: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    d, x, out = d[start:stop], x[start:stop], out[start:stop]
    for e in range(len(d)):
        out[e] = factor * x[e] / max(abs(d[e] - shift), least)
