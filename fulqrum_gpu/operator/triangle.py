"""The matrices C = sign C^T on one rank, packed as in tables/triangle.py.

H C = Y + sign Y^T + M(C) with Y = H_beta C, so one same-spin term serves for both, and the mixed
term M is formed on the triangle only. Both read slabs of C that are unpacked as they are needed.
"""

import math
from functools import cached_property
from itertools import pairwise

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.devices.cuda import slab_width
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.space import Space
from fulqrum_gpu.operator.spin import spin_constant, spin_tables
from fulqrum_gpu.operator.terms import applies
from fulqrum_gpu.tables.triangle import packed_size

_ROOT_HALF = math.sqrt(0.5)


class Triangle(Space):
    """Needs one rank, equal strings and restricted integrals."""

    packed = True

    def __init__(self, engine: Engine, sign: int) -> None:
        super().__init__(engine)
        self.sign, self._n = sign, len(engine.rows)
        self.size = self.dimension = packed_size(self._n, sign)
        self._steps = {step.term: step for step in applies(engine.schedule())}
        self._width = slab_width(self._n, self._n)
        self.scratch_bytes = 16 * self._n * self._width
        strings = np.arange(self._n if sign > 0 else 0)
        self._diagonal = self.device.xp.asarray(self.places(strings, strings)[0])
        self._scratch: Array = None

    @cached_property
    def _heads(self) -> list[Array]:
        """The mixed term's items for each slab of rows, with rows counted from its first."""
        items, height = self.engine.terms.tables(self._steps["mixed"])[2], 2 * self._width
        heads = self.device.to_host(items.heads).copy()
        cuts = np.searchsorted(heads[:, 0], np.arange(0, self._n + height, height)).tolist()
        heads[:, 0] %= height
        heads = self.device.xp.asarray(heads)
        return [heads[start:stop] for start, stop in pairwise(cuts)]

    def apply(self, x: Array, y: Array) -> None:
        device, terms, n, sign = self.device, self.engine.terms, self._n, self.sign
        if self._scratch is None:
            self._scratch = device.empty(self.scratch_bytes // 8)
        device.zero(y)
        couplings, tiles, items = terms.tables(self._steps["mixed"])
        with device.phase("mixed"):
            for top, heads in zip(range(0, n, 2 * self._width), self._heads, strict=True):
                if len(heads):
                    source = self._scratch.reshape(-1, n)[: n - top]
                    device.unpack(x, sign, 1.0, source, top, 0)
                    device.mixed(couplings, tiles, items._replace(heads=heads), source, y, sign)
            y[self._diagonal] *= _ROOT_HALF
        source, sums = self._scratch.reshape(2, n, self._width)
        with device.phase("same spin"):
            for left in range(0, n, self._width):
                device.unpack(x, sign, 1.0, source[:, : n - left], 0, left)
                device.zero(sums)
                terms.apply(self._steps["beta"], source[:, : n - left], sums[:, : n - left])
                device.fold(y, sign, 1.0, sums[:, : n - left], 0, left)

    def add_spin_square(
        self, x: Array, y: Array, scale: float, offset: float, *, with_energy: bool = False
    ) -> None:
        if with_energy:
            self.apply(x, y)
        lists, links = spin_tables(self.engine, self._steps["mixed"])
        with self.device.phase("spin"):
            if len(links.heads):
                self.device.spin_flips(lists, links, -scale, x, y, self.sign)
            weight = scale * (spin_constant(self.engine) - offset)
            self.device.combine([[weight]], x[None], y[None], 1.0)

    def noise(self, rng: np.random.Generator, x: Array) -> None:
        rows = self._n if self._n % 2 else self._n // 2  # any rectangle of the same size will do
        keys = (rng.integers(2**64, size=n, dtype=np.uint64) for n in (rows, self.size // rows))
        self.device.noise(next(keys), next(keys), x)

    def places(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        held = columns < rows + (self.sign > 0)
        places = np.where(held, rows * (rows + self.sign) // 2 + columns, -1)
        return places, np.where(rows == columns, 1.0, math.sqrt(2))

    def take(self, block: Array, x: Array) -> None:
        self.device.zero(x)
        self.device.fold(x, self.sign, _ROOT_HALF, block.reshape(self._n, self._n), 0, 0)

    def expand(self, x: Array, block: Array) -> None:
        self.device.unpack(x, self.sign, _ROOT_HALF, block.reshape(self._n, self._n), 0, 0)

    def release(self) -> None:
        self._scratch = None
        super().release()
