"""Entries of an FCIDUMP file that stand for the same integral: assigned, never summed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.fcidump_body import Entries
from fulqrum_gpu.formats.files import LineError
from fulqrum_gpu.model.integrals import Floats, largest_rounding

# Programs that compute an integral twice print values that agree only this well.
REPEAT_TOLERANCE = 1e-6

Keys = NDArray[np.int32]


@dataclass(frozen=True)
class Assigned:
    """A table of values by key.

    Attributes:
        table: each key's mean if that was asked for; else its last value, if there is no gap.
        gap: the widest spread of one key's values; 0 if all agree with the last to the tolerance.
        rows: two entries that are so far apart, the earlier first.
        clash: whether that is too far for rounding.
    """

    table: Floats
    gap: float = 0.0
    rows: tuple[int, int] = (0, 0)
    clash: bool = False

    def error(self, entries: Entries, cause: str) -> LineError:
        first, second = self.rows
        values = (
            f"{entries.values[second]} here, {entries.values[first]} on line {entries.lines[first]}"
        )
        return LineError(entries.lines[second], f"{values}: {cause}")


def assign(keys: Keys, values: Floats, size: int, *, average: bool = False) -> Assigned:
    """Make table[keys] = values."""
    table = np.zeros(size)
    table[keys] = values
    with np.errstate(over="ignore"):
        agree = not (np.abs(table[keys] - values) > REPEAT_TOLERANCE).any()
    if agree and not average:
        return Assigned(table)
    gap, rows = widest_spread(keys, values, table)
    if average:
        table = _means(keys, values, table)
    if gap <= REPEAT_TOLERANCE:
        return Assigned(table)
    return Assigned(table, gap, rows, gap > largest_rounding(values))


def widest_spread(keys: Keys, values: Floats, table: Floats) -> tuple[float, tuple[int, int]]:
    """Return the widest spread of one key's values, and their rows. `table` becomes their least."""
    if not len(keys):
        return 0.0, (0, 0)
    np.minimum.at(table, keys, values)
    with np.errstate(over="ignore"):
        excess = values - table[keys]
    high = int(np.argmax(excess))
    low = int(np.argmax((keys == keys[high]) & (excess == 0)))
    return float(excess[high]), (min(low, high), max(low, high))


def _means(keys: Keys, values: Floats, least: Floats) -> Floats:
    """Sum in ascending order, so that not even the last bit depends on the order of the lines."""
    order = np.argsort(values)
    keys, values = keys[order], values[order]
    sums = np.bincount(keys, values - least[keys], len(least))
    return np.asarray(least + sums / np.bincount(keys, minlength=len(least)).clip(1))
