"""A schedule made ready to run, with its tables on the device."""

import numpy as np

from fulqrum_gpu.devices.base import Device, table_bytes
from fulqrum_gpu.parallel.distribution import Frame, Share
from fulqrum_gpu.parallel.schedule import (
    Mixed,
    Move,
    Rectangle,
    Schedule,
    Swap,
    awaited,
    buffer_sizes,
    peers_of,
    steps_of,
    traffic,
)
from fulqrum_gpu.parallel.stripe import Stripe
from fulqrum_gpu.tables.moves import FIELDS, SQUARE, Moves, Rows


def _axis(stripe: Stripe) -> tuple[int, int, int]:
    skip = (stripe.member(0) - stripe.origin) % stripe.run
    return stripe.size, skip, stripe.run.bit_length() - 1


def _numbering(stripe: Stripe, within: Stripe) -> tuple[int, int]:
    gap = stripe.run * (stripe.period // within.period - 1)
    return within.place(stripe.member(0)), gap


def _side(rectangle: Rectangle, frame: Frame) -> tuple[int, ...]:
    rows = _numbering(rectangle.rows, frame.rows)
    columns = _numbering(rectangle.columns, frame.columns)
    return *rows, *columns, frame.offset, frame.row_stride, frame.column_stride


def moves_table(rectangles: list[Rectangle], square: int = SQUARE) -> Moves:
    """The rectangles as a kernel reads them whose blocks take squares of this side."""
    every = Stripe(0, np.iinfo(np.int32).max)
    table = np.empty((len(rectangles), FIELDS), np.int64)
    squares = 0
    for row, rectangle in zip(table, rectangles, strict=True):
        rows, columns = rectangle.rows, rectangle.columns
        row[:] = (
            squares,
            *_axis(rows),
            *_axis(columns),
            *_numbering(rows, every),
            *_numbering(columns, every),
            rectangle.reach,
            *_side(rectangle, rectangle.source),
            *_side(rectangle, rectangle.target),
        )
        squares += -(-rows.size // square) * -(-columns.size // square)
    factors = np.array([(each.factor, each.diagonal_factor) for each in rectangles])
    return Moves(table, factors, squares)


class Program:
    """All that the executor needs to run a schedule again and again."""

    def __init__(self, schedule: Schedule, device: Device, square: int = SQUARE) -> None:
        self.schedule = schedule
        self.buffer_sizes = buffer_sizes(schedule)
        self.traffic = traffic(schedule)
        self.awaited = awaited(schedule)
        self.peers = [*map(peers_of, schedule)]
        self.longest_message = 0
        self.rows: dict[Share, Rows] = {}
        self.moves: dict[int, Moves] = {}  # by the id of their step
        for step in steps_of(schedule):
            if isinstance(step, Swap):
                self.longest_message = max(self.longest_message, step.source.size, step.target.size)
            if isinstance(step, Move):
                self.moves[id(step)] = device.load(moves_table(step.rectangles, square))
            if isinstance(step, Move | Mixed):
                share = step.share if isinstance(step, Move) else step.target.share
                if share not in self.rows:
                    self.rows[share] = device.load(share.table)

    @property
    def table_bytes(self) -> int:
        """What it holds on the device."""
        return sum(map(table_bytes, [*self.rows.values(), *self.moves.values()]))
