"""The passes over short vectors, against NumPy."""

from contextlib import closing

import numpy as np
import pytest

from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.tables.diagonal import Diagonal
from fulqrum_gpu.tables.moves import Rows

# Multiples of every device's alignment; the CPU also gets them less 3.
LENGTHS = [0, 16, 1040, 140_000]
ROW_LENGTHS = {
    "ragged": [0, 1, 1, 7, 15, 16, 17, 33, 300, 1100],
    "triangle": list(range(1, 400)),
    "empty rows": [0, 0],
    "no rows": [],
}
UNTOUCHED = 7.0


class Bench:
    """One device's short kernels, with seeded numbers for them."""

    def __init__(self, device):
        self.device = device
        self.short = device.short
        self.kernels = device.short.vectors
        self.rng = np.random.default_rng(5)

    def length(self, n):
        return self.aligned(max(0, n - 3))

    def aligned(self, n):
        return -(-n // self.short.alignment) * self.short.alignment

    def random(self, *shape):
        """FP64 numbers that the short type holds exactly."""
        return self.rng.uniform(-1, 1, shape).astype(self.short.dtype).astype(np.float64)

    def up(self, array, dtype=None):
        return self.device.upload(np.array(array, dtype or self.short.dtype))

    def down(self, array):
        return self.device.to_host(array).astype(np.float64)

    def rows(self, lengths, *, short):
        """Rows with gaps on any device, the places of their elements, and their vector's size."""
        lengths = np.array(lengths, np.int32)
        taken = self.aligned(lengths + 2) if short else lengths
        starts = np.cumsum(taken, dtype=np.int64) - taken
        places = [start + a for start, n in zip(starts, lengths, strict=True) for a in range(n)]
        rows = Rows(starts, lengths, int(lengths.max(initial=0)))
        return self.device.load(rows), np.array(places, np.int64), int(taken.sum())

    def check(self, found, expected, scale=1.0):
        """`scale` is the size of the terms that were summed."""
        error = self.short.error
        np.testing.assert_allclose(self.down(found), expected, rtol=error, atol=error * scale)


@pytest.fixture
def bench(device):
    with closing(Runtime({"device": device, "comm": LocalComm()})) as runtime, runtime.active():
        yield Bench(runtime.device)


@pytest.mark.parametrize("lengths", ROW_LENGTHS.values(), ids=ROW_LENGTHS)
def test_narrow_scales_before_it_rounds_and_leaves_the_gaps(bench, lengths):
    rows, _, size = bench.rows(lengths, short=False)
    short_rows, places, short_size = bench.rows(lengths, short=True)
    x = bench.rng.uniform(-1e-60, 1e-60, size)
    expected = np.full(short_size, UNTOUCHED)
    out = bench.up(expected)
    bench.kernels.narrow(-3e60, bench.up(x, np.float64), rows, out, short_rows)
    expected[places] = -3e60 * x
    bench.check(out, expected)


@pytest.mark.parametrize("lengths", ROW_LENGTHS.values(), ids=ROW_LENGTHS)
def test_widen_adds_in_double_precision_and_skips_the_gaps(bench, lengths):
    rows, _, size = bench.rows(lengths, short=False)
    short_rows, places, short_size = bench.rows(lengths, short=True)
    x = np.full(short_size, np.nan)
    x[places] = bench.random(size)
    before = bench.rng.uniform(-1, 1, size)
    out = bench.up(before, np.float64)
    bench.kernels.widen(1e-3 / 3, bench.up(x), short_rows, out, rows)
    np.testing.assert_allclose(bench.down(out), before + 1e-3 / 3 * x[places], rtol=0, atol=1e-15)


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("rows", [np.s_[:0], np.s_[3:4], np.s_[:], np.s_[1::2]], ids=str)
def test_dots(bench, n, rows):
    room, other = bench.random(19, bench.length(n)), bench.random(bench.length(n))
    found = bench.kernels.dots(bench.up(room)[rows], bench.up(other))
    assert isinstance(found, np.ndarray)
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, room[rows] @ other, rtol=0, atol=1e-5 * np.sqrt(n))


def test_dots_of_long_vectors_stay_accurate(bench):
    x = 1 + bench.random(1 << 21) / 8
    on_device = bench.up(x)
    exact = bench.down(on_device)
    found = bench.kernels.dots(on_device[None], on_device)
    np.testing.assert_allclose(found, [exact @ exact], rtol=2e-6)


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (1, 19), (3, 2), (11, 13)])
def test_combine(bench, n, outputs, inputs):
    weights, vectors = bench.random(outputs, inputs), bench.random(inputs, bench.length(n))
    out = bench.up(np.full((outputs, bench.length(n)), np.nan))
    bench.kernels.combine(weights.tolist(), bench.up(vectors), out)
    bench.check(out, weights @ vectors, np.sqrt(inputs))


@pytest.mark.parametrize(
    ("sources", "targets"),
    [
        (np.s_[:1], np.s_[:1]),
        (np.s_[:5], np.s_[4:5]),
        (np.s_[:13], np.s_[:11]),
        (np.s_[0::2], np.s_[0:20:2]),
        (np.s_[0::2], np.s_[1:7:2]),
        (np.s_[:], np.s_[2::3]),
    ],
    ids=str,
)
def test_combine_within_one_array(bench, sources, targets):
    expected = bench.random(24, bench.length(5008))
    room = bench.up(expected)
    weights = bench.random(len(expected[sources]), len(expected[targets])).T
    bench.kernels.combine(weights, room[sources], room[targets])
    expected[targets] = weights @ expected[sources]
    bench.check(room, expected, np.sqrt(weights.shape[1]))


@pytest.mark.parametrize("unread", [[0], [1, 2, 8, 11], list(range(12))], ids=str)
def test_combine_does_not_read_vectors_without_weight(bench, unread):
    weights, vectors = bench.random(10, 12), bench.random(12, bench.length(1040))
    weights[:, unread] = 0.0
    expected = weights @ vectors
    vectors[unread] = np.nan
    room = bench.up(vectors)
    bench.kernels.combine(weights, room, room[:10])
    bench.check(room[:10], expected, np.sqrt(12))


@pytest.mark.parametrize("lengths", ROW_LENGTHS.values(), ids=ROW_LENGTHS)
def test_write_diagonal_shifts_before_it_rounds_and_leaves_the_gaps(bench, lengths):
    rows, places, size = bench.rows(lengths, short=True)
    rng, height, width = bench.rng, len(lengths), rows.longest + 5
    fields = np.pad(rng.uniform(-1, 1, (height, 6)), ((0, 0), (0, 1)))
    terms = rng.integers(0, 7, (3, width), np.int16)
    diagonal = Diagonal(rng.uniform(-1, 1, height) - 1e6, fields, rng.uniform(-1, 1, width), terms)
    whole = diagonal.rows[:, None] + diagonal.columns + fields[:, terms].sum(axis=1)
    expected = np.full(size, UNTOUCHED)
    out = bench.up(expected)
    bench.kernels.write_diagonal(bench.device.load(diagonal), rows, -1e6, 0.25, out)
    expected[places] = 0.25 * (whole[np.arange(width) < np.array(lengths)[:, None]] + 1e6)
    bench.check(out, expected)


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("slack", [0.0, 0.125])
def test_add_diagonal_clears_the_gaps(bench, n, slack):
    d, x, y = bench.random(3, bench.length(n))
    expected = y + (d - slack * abs(d)) * x
    gaps = bench.rng.random(len(d)) < 0.2
    d[gaps], x[gaps], y[gaps], expected[gaps] = np.inf, 0.0, np.nan, 0.0
    out = bench.up(y)
    bench.kernels.add_diagonal(bench.up(d), slack, bench.up(x), out)
    bench.check(out, expected)
    assert not bench.down(out)[gaps].any()


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize("in_place", [False, True])
def test_divide_keeps_the_gaps_zero(bench, n, in_place):
    d, x = bench.random(2, bench.length(n))
    gaps = bench.rng.random(len(d)) < 0.2
    d[gaps], x[gaps] = np.inf, 0.0
    source = bench.up(x)
    out = source if in_place else bench.up(np.full(len(x), np.nan))
    bench.kernels.divide(bench.up(d), 0.25, 0.1, -0.5, source, out)
    bench.check(out, -0.5 * x / np.maximum(abs(d - 0.25), 0.1))
    assert not bench.down(out)[gaps].any()
