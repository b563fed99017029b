"""A same-spin term of a list on its device, in parts of bounded size.

Many strings have far more links than the list has determinants. Their elements are then formed anew
in each product, a part at a time, which costs little beside following them.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fulqrum_gpu.devices.base import table_bytes
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.tables.list_elements import Elements, Source, count_elements
from fulqrum_gpu.tables.list_links import Pairing
from fulqrum_gpu.tables.workers import batches, offsets

#: The elements of one part, and the most of a spin that are kept between products.
PART = 1 << 26
ELEMENT_BYTES = 12


class Former:
    """One spin's source, on the host and on the device."""

    def __init__(self, runtime: Runtime, source: Source) -> None:
        self.runtime = runtime
        self.source = source

    @cached_property
    def on_device(self) -> Source:
        """The same, with its arrays there."""
        load, source = self.runtime.device.load, self.source
        return load(source)._replace(
            singles=load(source.singles), doubles=load(source.doubles), spin=load(source.spin)
        )

    @property
    def nbytes(self) -> int:
        """What it holds on a device that is apart from the host."""
        if self.runtime.device.name == "cpu" or "on_device" not in vars(self):
            return 0
        source = self.source
        return sum(map(table_bytes, (source, source.singles, source.doubles, source.spin)))


class ElementParts:
    """The elements of one pairing. Making it only counts them, on the host."""

    def __init__(self, former: Former, pairing: Pairing) -> None:
        self._former = former
        self.pairing = pairing
        self.counts = count_elements(former.source, pairing, former.runtime.workers)
        self.size = int(self.counts.sum())
        self._kept: list[Elements] = []

    @cached_property
    def _pairing_on_device(self) -> Pairing:
        return self._former.runtime.device.load(self.pairing)

    def formed(self, *, keep: bool, wanted: np.ndarray | None = None) -> Iterator[Elements]:
        """Its parts, each with a start for every row. One must be dropped before the next is taken.

        With `keep`, a single part is formed only once. Otherwise `wanted` may mark the rows needed.
        """
        keep = keep and self.size <= PART
        if self._kept or not self.size:
            yield from self._kept
            return
        counts = self.counts if keep or wanted is None else self.counts * wanted
        for rows in [slice(None)] if keep else batches(counts, PART):
            own = np.zeros_like(counts)
            own[rows] = counts[rows]
            if keep:
                self._kept = [self._form(offsets(own))]
                yield from self._kept
            elif own.any():
                yield self._form(offsets(own))

    def _form(self, starts: np.ndarray) -> Elements:
        device, count = self._former.runtime.device, int(starts[-1])
        # Parts of one size can take each other's place in the device's pool.
        room = count if self.size <= PART else max(count, PART + int(self.counts.max()))
        others, values = device.empty(room, dtype=np.int32)[:count], device.empty(room)[:count]
        table = Elements(device.upload(starts), others, values)
        device.lists.elements(self._former.on_device, self._pairing_on_device, table)
        return table

    @property
    def nbytes(self) -> int:
        """What it keeps on the device."""
        return sum(map(table_bytes, self._kept)) + table_bytes(self.pairing)
