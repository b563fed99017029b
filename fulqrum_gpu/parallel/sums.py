"""Bringing the partial sums of the mixed term home.

The ranks that have the same alpha strings each hold sums for all of their shares. Those on one node
add theirs up first, so that the sums for a share cross the network once from each node.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fulqrum_gpu.parallel.distribution import Distribution
from fulqrum_gpu.parallel.messages import Batch, by_node
from fulqrum_gpu.parallel.schedule import Add, Copy, Schedule, Span, Stage, Step, Stored


class _Delivery(NamedTuple):
    """This rank sends `sources`, and adds what each of the `origins` sends to `target`."""

    sources: dict[int, Span]
    origins: list[int]
    target: Span


class Sums:
    """One rank's buffer "sums". Each share in it has a *collector* on every node.

    That is its owner where it can be. The shares of one collector lie side by side.
    """

    def __init__(self, of: Distribution, rank: int, node_of: Sequence[int]) -> None:
        grid = of.grid
        self._rank, self._ranks, self._alignment = rank, grid.size, of.alignment
        line = grid.with_columns_of(rank)
        nodes = by_node(line, node_of)
        collectors = {node: _collectors(line, near) for node, near in nodes.items()}
        mine, near = collectors[node_of[rank]], nodes[node_of[rank]]
        order = [owner for peer in near for owner in line if mine[owner] == peer]
        share, spans = of.column_share(rank, order)
        self.stored = Stored("sums", share)
        parts = {o: Span("sums", s.start, s.stop) for o, s in zip(order, spans, strict=True)}
        collected: dict[int, Span] = {}
        for owner in order:
            start = collected.get(mine[owner], parts[owner]).start
            collected[mine[owner]] = parts[owner]._replace(start=start)
        self._own, self._y = parts[rank], Span("y", 0, parts[rank].size)
        self._one_node = len(nodes) == 1
        own = collected.pop(rank)
        self._inside = _Delivery(collected, list(collected), self._y if self._one_node else own)
        self._between = _Delivery(
            {owner: parts[owner] for owner in line if mine[owner] == rank != owner},
            [theirs[rank] for node, theirs in collectors.items() if node != node_of[rank]],
            self._y,
        )
        # Bounds on what any of the ranks receives, by which all cut their messages alike.
        largest = max(span.size for span in parts.values())
        self._most_inside = largest * max(
            (len(each) - 1) * -(-len(line) // len(each)) for each in nodes.values()
        )
        self._most_between = largest * (len(nodes) - 1)

    def going_home(self, staging: tuple[str, str], slab: int) -> Schedule:
        """y += all ranks' sums, through two buffers of about `slab` elements."""
        own = Stage("compute", None, [Add(self._own, self._y)])
        first = self._delivered(self._inside, staging, -(-self._most_inside // slab))
        second = self._delivered(self._between, staging, -(-self._most_between // slab))
        if self._one_node:
            return [*first[:1], own, *first[1:]]
        return [*first, *second[:1], own, *second[1:]]

    def _delivered(self, delivery: _Delivery, staging: tuple[str, str], pieces: int) -> Schedule:
        """One piece travels while the last is added, in one launch for all its senders."""
        stages: Schedule = []
        adding: Schedule = []
        for number in range(pieces):
            batch, buffer = Batch(self._rank, self._ranks), staging[number % 2]
            target = self._piece(delivery.target, number, pieces)
            for to, source in delivery.sources.items():
                batch.send(to, self._piece(source, number, pieces))
            for row, origin in enumerate(delivery.origins):
                batch.receive(origin, Span(buffer, row * target.size, (row + 1) * target.size))
            stages += [Stage("exchange", None, batch.swaps()), *adding]
            rows = Span(buffer, 0, len(delivery.origins) * target.size)
            adding = [Stage("compute", None, [Add(rows, target)])]
        return stages + adding

    def _piece(self, span: Span, number: int, pieces: int) -> Span:
        units = span.size // self._alignment
        start, stop = (k * units // pieces * self._alignment for k in (number, number + 1))
        return Span(span.buffer, span.start + start, span.start + stop)

    def filled_from_y(self) -> Schedule:
        """The way back, by which the buffer gets the shares of a bra."""
        own: list[Step] = [Copy(self._y, self._own)]
        stages = [Stage("compute", None, own)]
        for sources, origins, target in (self._between, self._inside):
            batch = Batch(self._rank, self._ranks)
            for to in origins:
                batch.send(to, target)
            for origin, span in sources.items():
                batch.receive(origin, span)
            stages.append(Stage("exchange", None, batch.swaps()))
        return stages


def _collectors(line: list[int], near: list[int]) -> dict[int, int]:
    """For each rank of the line, which of those `near` collects its sums."""
    far = sorted(set(line) - set(near))
    return {rank: rank for rank in near} | {rank: near[k % len(near)] for k, rank in enumerate(far)}
