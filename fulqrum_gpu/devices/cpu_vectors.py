"""The CPU forms of kernels/vectors.cu and diagonal.cu; each call takes a range of the work."""

import numpy as np

from fulqrum_gpu.devices.simd import LANES, fma, lane, load, zero
from fulqrum_gpu.tables.bits import compiled
from fulqrum_gpu.tables.diagonal import Diagonal, diagonal_row
from fulqrum_gpu.tables.moves import Rows

_BATCH = 1024  # elements of each vector that stay in cache together


@compiled
def dots(vectors: np.ndarray, other: np.ndarray, start: int, stop: int) -> np.ndarray:
    totals, flat = np.zeros(len(vectors)), vectors.reshape(-1)
    for first in range(start, stop, _BATCH):
        last = min(stop, first + _BATCH)
        whole = last - (last - first) % LANES
        for i in range(len(vectors)):
            sums, total = zero(), 0.0
            for e in range(first, whole, LANES):
                sums = fma(load(flat, i * len(other) + e), load(other, e), sums)
            for c in range(LANES):
                total += lane(sums, c)
            for e in range(whole, last):
                total += vectors[i, e] * other[e]
            totals[i] += total
    return totals


@compiled
def combine(
    weights: np.ndarray, vectors: np.ndarray, out: np.ndarray, keep: float, start: int, stop: int
) -> None:
    sums = np.empty((len(out), _BATCH))
    for first in range(start, stop, _BATCH):
        n = min(_BATCH, stop - first)
        for j in range(len(out)):
            total, old = sums[j], out[j, first:]
            for e in range(n):
                total[e] = keep * old[e] if keep != 0.0 else 0.0
            for i in range(len(vectors)):
                weight, vector = weights[j, i], vectors[i, first:]
                for e in range(n):
                    total[e] += weight * vector[e]
        for j in range(len(out)):
            total, new = sums[j], out[j, first:]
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
