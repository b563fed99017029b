"""Sets of string numbers that are cheap to count, cut and intersect."""

import math
from typing import NamedTuple

import numpy as np


class Stripe(NamedTuple):
    """The numbers x in [start, stop) with (x - origin) // run % period == phase, ascending.

    That is every `period`-th run of `run` strings; with a period of 1, a plain range.
    """

    start: int
    stop: int
    origin: int = 0
    run: int = 1  # a power of two
    period: int = 1
    phase: int = 0

    @classmethod
    def of(cls, span: range) -> "Stripe":
        """All of a range."""
        return cls(span.start, span.stop)

    def _below(self, x: int) -> int:
        """How many numbers of the pattern lie between its origin and x."""
        if self.period == 1:
            return x - self.origin
        periods, rest = divmod(x - self.origin, self.run * self.period)
        return periods * self.run + min(max(rest - self.phase * self.run, 0), self.run)

    @property
    def size(self) -> int:
        """How many members there are."""
        if self.period == 1:
            return max(0, self.stop - self.start)
        return max(0, self._below(self.stop) - self._below(self.start))

    def member(self, k: int) -> int:
        """The k-th member."""
        if self.period == 1:
            return self.start + k
        runs, rest = divmod(self._below(self.start) + k, self.run)
        return self.origin + (runs * self.period + self.phase) * self.run + rest

    def place(self, member: int) -> int:
        """The k of a member."""
        return self._below(member) - self._below(self.start)

    def members(self) -> np.ndarray:
        """All of them, as int64."""
        if self.period == 1:
            return np.arange(self.start, self.stop)
        runs, rest = np.divmod(self._below(self.start) + np.arange(self.size), self.run)
        return self.origin + (runs * self.period + self.phase) * self.run + rest

    def within(self, start: int, stop: int) -> "Stripe":
        """The members in [start, stop)."""
        return Stripe(max(start, self.start), min(stop, self.stop), *self[2:])

    def cut(self, first: int, last: int) -> "Stripe":
        """The members numbered first <= k < last."""
        return self.within(self.member(first), self.member(last - 1) + 1)

    def part(self, part: int, parts: int) -> "Stripe":
        """One of `parts` consecutive parts of equal size."""
        return self.cut(part * self.size // parts, (part + 1) * self.size // parts)

    def meet(self, other: "Stripe") -> "Stripe":
        """The members of both. Unless one is a plain range, origin and run must be the same."""
        if other.period == 1:
            return self.within(other.start, other.stop)
        if self.period == 1:
            return other.within(self.start, self.stop)
        period = math.lcm(self.period, other.period)
        for phase in range(self.phase, period, self.period):
            if phase % other.period == other.phase:
                return self._replace(period=period, phase=phase).within(other.start, other.stop)
        return Stripe(0, 0)
