"""Users' vectors: checked at the door, and moved between host, device and ranks."""

from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.parallel.team import Team


def on_gpu(array: Any) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


def checked_vector(vector: Any, shape: tuple[int, int]) -> Array:
    """A real NumPy or CuPy array that is the matrix `shape`, flat, or one column."""
    vector = vector if on_gpu(vector) else np.asarray(vector)
    size = shape[0] * shape[1]
    if vector.dtype.kind not in "fiub":
        raise ValueError(f"a vector must hold real numbers, not {vector.dtype}")
    if vector.shape not in ((size,), (size, 1), shape):
        raise ValueError(
            f"expected a vector of {size} elements, or its (beta, alpha) matrix {shape}; "
            f"got shape {vector.shape}"
        )
    return vector


def to_device(engine: Engine, vector: Array) -> Array:
    """A flat float64 array on the engine's device; the vector itself if it is one."""
    device = engine.device
    if not on_gpu(vector):
        return device.xp.asarray(np.require(vector, np.float64, ("C", "W", "A")).reshape(-1))
    if device.name != "gpu":
        raise ValueError("a CuPy array was given to an operator that runs on the CPU")
    if vector.size and vector.device.id != device.xp.cuda.Device().id:
        raise ValueError(
            f"the array is on GPU {vector.device.id}, but this rank works on GPU "
            f"{device.xp.cuda.Device().id}"
        )
    return device.xp.ascontiguousarray(vector, np.float64).reshape(-1)


def checked_output(engine: Engine, out: Any, vector: Array) -> bool:
    """Check that `out` can take the product of `vector`; say whether kernels may write to it."""
    same_kind = (
        on_gpu(out) if on_gpu(vector) else isinstance(out, np.ndarray) and out.flags.writeable
    )
    if not same_kind or out.dtype != np.float64:
        raise ValueError("out must be a writable float64 array of the same kind as the vector")
    checked_vector(out, (len(engine.rows), len(engine.columns)))
    if on_gpu(out) != (engine.device.name == "gpu") or not out.flags.c_contiguous:
        return False
    to_device(engine, out)
    return not engine.device.xp.may_share_memory(out, vector)


def differs_between_ranks(team: Team, vector: np.ndarray) -> bool:
    """Collective. Whether the ranks' copies of a whole vector differ by more than rounding."""
    if team.size == 1:
        return False
    weights = np.random.default_rng(0).normal(size=len(vector))
    marks = np.array(team.gather((vector @ weights, np.linalg.norm(vector))))
    return bool(np.ptp(marks, axis=0).max() > 1e-10 * marks[:, 1].max())


def gather(engine: Engine, block: Array) -> np.ndarray:
    """Collective. The whole (n_beta, n_alpha) matrix on the host."""
    rows, columns = engine.rows, engine.columns
    block = block.get() if on_gpu(block) else block
    whole = np.zeros(tuple(map(len, engine.layout.grid.whole)))
    whole[rows.start : rows.stop, columns.start : columns.stop] = block.reshape(
        len(rows), len(columns)
    )
    return engine.team.sum(whole) if engine.team.size > 1 else whole


def fill_noise(engine: Engine, rng: np.random.Generator, x: Array) -> None:
    """Fill a block with its part of a random vector that is the same on any grid and device."""
    keys = (
        rng.integers(2**64, size=len(whole), dtype=np.uint64)[mine.start : mine.stop]
        for whole, mine in zip(engine.layout.grid.whole, (engine.rows, engine.columns), strict=True)
    )
    engine.device.noise(next(keys), next(keys), x)
