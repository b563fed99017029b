"""Reading a NumPy array in two steps, so that its size can be judged before its data are read."""

import io
import math
import tokenize
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.limits import Limit
from fulqrum_gpu.model.memory import require_host_bytes

Array = NDArray[np.generic]

HEADER_BYTES = Limit("bytes in an array's header", 10_000)
ELEMENT_BYTES = Limit("bytes in one element of an array", 4096)
TRAILING_BYTES = Limit("bytes after the array", 1 << 28)
BLOCK_BYTES = 1 << 22

_NUMPY_ERRORS = (
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError),  # a damaged array header
    *(OverflowError, MemoryError),  # an absurd one
    RuntimeError,  # an encrypted archive
)


@dataclass(frozen=True)
class ArrayHeader:
    """What an .npy file says of the array that follows."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[np.generic]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@contextmanager
def numpy_errors() -> Iterator[None]:
    """Turn the many ways in which opening a NumPy file fails into a ValueError."""
    try:
        yield
    except _NUMPY_ERRORS as error:
        raise ValueError(f"not a readable NumPy file: {error}") from None


def read_array_header(
    stream: IO[bytes], if_pickled: Callable[[ArrayHeader], ValueError] | None = None
) -> ArrayHeader:
    """Consume the header. Arrays of Python objects are refused, by `if_pickled` if it is given."""
    with numpy_errors():
        major, _ = np.lib.format.read_magic(stream)
    parse = np.lib.format.read_array_header_1_0
    if major > 1:
        parse = np.lib.format.read_array_header_2_0
    # NumPy would read a header of any stated length before it judges that length.
    prefix = stream.read(4 if major > 1 else 2)
    length = int.from_bytes(prefix, "little")
    HEADER_BYTES.require(length)
    with numpy_errors():
        header = ArrayHeader(*parse(io.BytesIO(prefix + stream.read(length))))
    if header.dtype.hasobject:
        if if_pickled:
            raise if_pickled(header)
        raise ValueError(
            "it holds pickled Python objects, which are never loaded; "
            "save an array of numbers or text, as array.astype(float) or array.astype(str) gives"
        )
    if min(header.shape, default=0) < 0 or header.dtype.shape or not header.dtype.itemsize:
        raise ValueError(f"not a readable NumPy file: {header.dtype} of shape {header.shape}")
    ELEMENT_BYTES.require(header.dtype.itemsize)
    return header


def read_array_data(
    stream: IO[bytes], header: ArrayHeader, inspect: Callable[[Array, int], None] | None = None
) -> Array:
    """Consume the data. `inspect` gets each flat block and its offset, and may refuse it."""
    itemsize = header.dtype.itemsize
    require_host_bytes(header.size * itemsize, "the array")
    flat = np.empty(header.size, header.dtype)
    step = BLOCK_BYTES // itemsize
    for start in range(0, header.size, step):
        block = flat[start : start + step]
        data = stream.read(block.nbytes)
        if len(data) < block.nbytes:
            raise ValueError(f"the array of shape {header.shape} is cut short")
        block[:] = np.frombuffer(data, header.dtype)
        if inspect:
            inspect(block, start)
    # A checksum is verified only at the end of the stream.
    trailing = 0
    while data := stream.read(BLOCK_BYTES):
        trailing += len(data)
        TRAILING_BYTES.require(trailing)
    with numpy_errors():
        return flat.reshape(header.shape, order="F" if header.fortran_order else "C")
