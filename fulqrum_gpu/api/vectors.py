"""Users' vectors, checked at the door and brought to the device."""

import math
import sys
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.devices.base import DOUBLE, Array, Device, is_cupy
from fulqrum_gpu.parallel.team import Team


def checked_vector(vector: ArrayLike, shape: tuple[int, ...]) -> Array:
    """A real NumPy or CuPy array that is the matrix `shape`, flat, or one column."""
    array = cast(Array, vector) if is_cupy(vector) else np.asarray(vector)
    size = math.prod(shape)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"a vector must hold real numbers, not {array.dtype}")
    if array.shape not in ((size,), (size, 1), shape):
        matrix = f", or its (beta, alpha) matrix {shape}" if len(shape) == 2 else ""
        raise ValueError(f"expected a vector of {size} elements{matrix}; got shape {array.shape}")
    return array


def on_host(vector: Array) -> np.ndarray:
    """A NumPy array as it is, or a CuPy array's copy."""
    return sys.modules["cupy"].asnumpy(vector) if is_cupy(vector) else vector


def to_device(device: Device, vector: Array) -> Array:
    """A flat float64 array on the device; the vector itself if it is one."""
    if is_cupy(vector) and device.holds(vector):
        return device.xp.ascontiguousarray(vector, DOUBLE).reshape(-1)
    return device.xp.asarray(np.require(vector, DOUBLE, ("C", "W", "A")).reshape(-1))


def checked_output(device: Device, out: Array, vector: Array, shape: tuple[int, ...]) -> bool:
    """Check that `out` can take the product of `vector`; say whether kernels may write to it."""
    same_kind = (
        is_cupy(out) if is_cupy(vector) else isinstance(out, np.ndarray) and out.flags.writeable
    )
    if not same_kind or out.dtype != DOUBLE:
        raise ValueError("out must be a writable float64 array of the same kind as the vector")
    checked_vector(out, shape)
    if not (device.holds(out) and out.flags.c_contiguous):
        return False
    return not device.xp.may_share_memory(out, vector)


def differs_between_ranks(team: Team, vector: np.ndarray) -> bool:
    """Collective. Whether the ranks' copies of a whole vector differ by more than rounding."""
    if team.size == 1:
        return False
    weights = np.random.default_rng(0).normal(size=len(vector))
    marks = np.array(team.gather((vector @ weights, np.linalg.norm(vector))))
    return bool(np.ptp(marks, axis=0).max() > 1e-10 * marks[:, 1].max())
