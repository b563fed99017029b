"""An exchange as plain data: the steps that one rank takes in one product.

Buffer "x" is the rank's input block and "y" its output block; the others are the exchange's own.
Steps are listed in the order in which the host starts them. Apply and Clear run on the compute
lane, Swap and Copy on the exchange lane, and the executor orders those that touch the same buffer.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from fulqrum_gpu.parallel.grid import Block

Term = Literal["alpha", "beta", "mixed"]
TERMS: tuple[Term, ...] = ("alpha", "beta", "mixed")
#: For each term to apply, the matrix [rank, source rank] of blocks that the term links.
Reach = dict[Term, np.ndarray]


class View(NamedTuple):
    """Rows and columns of the whole matrix, inside a buffer that holds the rectangle `frame`."""

    buffer: str
    frame: Block
    rows: range
    columns: range

    @classmethod
    def of(cls, buffer: str, frame: Block) -> View:
        return cls(buffer, frame, *frame)

    def part(self, rows: range | None = None, columns: range | None = None) -> View:
        return self._replace(
            rows=self.rows if rows is None else rows,
            columns=self.columns if columns is None else columns,
        )

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)


class Apply(NamedTuple):
    """target += the term applied to source."""

    term: Term
    source: View
    target: View


class Clear(NamedTuple):
    target: View


class Copy(NamedTuple):
    source: View
    target: View
    add: bool = False


class Swap(NamedTuple):
    """Send `source` to rank `to` while `target` arrives from rank `origin`; either may be None."""

    to: int
    source: View | None
    origin: int
    target: View | None
    add: bool = False


Step = Apply | Clear | Copy | Swap
Schedule = list[Step]


def views(step: Step) -> list[View]:
    return [field for field in step if isinstance(field, View)]


def buffer_sizes(schedule: Schedule) -> dict[str, int]:
    """The elements that each of the exchange's own buffers must hold."""
    sizes: dict[str, int] = {}
    for step in schedule:
        for view in views(step):
            if view.buffer not in ("x", "y"):
                size = len(view.frame[0]) * len(view.frame[1])
                sizes[view.buffer] = max(sizes.get(view.buffer, 0), size)
    return sizes


def traffic(schedule: Schedule) -> tuple[int, int]:
    """The elements sent and received."""
    swaps = [step for step in schedule if isinstance(step, Swap)]
    return (
        sum(swap.source.size for swap in swaps if swap.source),
        sum(swap.target.size for swap in swaps if swap.target),
    )


def needed(reach: Reach) -> np.ndarray:
    """[rank, source rank]: whether any term links the two."""
    return np.logical_or.reduce(list(reach.values()))
