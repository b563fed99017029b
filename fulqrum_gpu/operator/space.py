"""The vectors that a solver works on: in the plain case, each rank's block of the matrix."""

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.spin import add_spin_square
from fulqrum_gpu.operator.vectors import fill_noise


class Space:
    """All methods that touch vectors are collective."""

    sign = 0  # C = sign C^T, or 0 for any matrix
    packed = False
    scratch_bytes = 0  # held in place of the device's own

    def __init__(self, engine: Engine) -> None:
        self.engine, self.device = engine, engine.device
        self.size, self.dimension = engine.n_local, engine.dimension  # here, and on all ranks

    def empty(self, *count: int) -> Array:
        return self.device.empty(*count, self.size)

    def apply(self, x: Array, y: Array) -> None:
        """y = H x."""
        self.engine.apply(x, y)

    def add_spin_square(
        self, x: Array, y: Array, scale: float, offset: float, *, with_energy: bool = False
    ) -> None:
        """y += scale (S^2 - offset) x. With `with_energy`, y = that + H x."""
        add_spin_square(self.engine, x, y, scale, offset, with_energy=with_energy)

    def project(self, x: Array) -> None:
        """Remove what lies outside the space."""

    def noise(self, rng: np.random.Generator, x: Array) -> None:
        fill_noise(self.engine, rng, x)

    def places(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where this rank holds these determinants, or -1, and the factor on their amplitudes."""
        engine = self.engine
        rows, columns = rows - engine.rows.start, columns - engine.columns.start
        mine = (rows >= 0) & (rows < len(engine.rows))
        mine &= (columns >= 0) & (columns < len(engine.columns))
        return np.where(mine, rows * len(engine.columns) + columns, -1), np.ones(len(rows))

    def take(self, block: Array, x: Array) -> None:
        """x = the part of an ordinary block that lies in the space."""
        x[...] = block
        self.project(x)

    def expand(self, x: Array, block: Array) -> None:
        """Write x as an ordinary block."""
        block[...] = x

    def release(self) -> None:
        """Give back scratch, and freed memory that is still cached."""
        self.device.release()
