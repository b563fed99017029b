"""The messages that a rank sends and receives at one time, and their way across nodes."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from fulqrum_gpu.parallel.distribution import Frame
from fulqrum_gpu.parallel.schedule import NOTHING, Span, Step, Swap
from fulqrum_gpu.parallel.windows import Patch

#: The ranks of each node.
Nodes = Sequence[Sequence[int]]


def node_numbers(nodes: Nodes) -> list[int]:
    """The node of each rank."""
    return [n for _, n in sorted((rank, n) for n, ranks in enumerate(nodes) for rank in ranks)]


def by_node(ranks: Sequence[int], node_of: Sequence[int]) -> dict[int, list[int]]:
    """Those of the ranks that each node has, in their order."""
    found = defaultdict(list)
    for rank in ranks:
        found[node_of[rank]].append(rank)
    return dict(found)


class Batch:
    """Messages that travel together. Two ranks must list those between them in the same order."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank = rank
        self._ranks = ranks
        self._sent: dict[int, list[Span]] = defaultdict(list)  # by the distance to the peer
        self._received: dict[int, list[Span]] = defaultdict(list)

    def send(self, to: int, source: Span) -> None:
        """Nothing happens if the span is empty."""
        if source.size:
            self._sent[(to - self._rank) % self._ranks].append(source)

    def receive(self, origin: int, target: Span) -> None:
        """Nothing happens if the span is empty."""
        if target.size:
            self._received[(self._rank - origin) % self._ranks].append(target)

    def swaps(self) -> list[Step]:
        """By rising distance, so that ranks that take them one by one cannot block each other."""
        rank, ranks = self._rank, self._ranks
        return [
            Swap((rank + d) % ranks, source, (rank - d) % ranks, target)
            for d in sorted({*self._sent, *self._received})
            for source, target in zip_longest(self._sent[d], self._received[d], fillvalue=NOTHING)
        ]


class Staging:
    """Lays the patches of messages out in a buffer, one after another."""

    def __init__(self, buffer: str) -> None:
        self.buffer = buffer
        self._placed: list[tuple[Patch, Frame]] = []
        self._end = 0

    def add(self, message: Sequence[Patch]) -> Span:
        """Where the message lies."""
        start = self._end
        for patch in message:
            _, rows, columns = patch.stored
            self._placed.append((patch, Frame(rows, columns, self._end, columns.size)))
            self._end += patch.stored.size
        return Span(self.buffer, start, self._end)

    def take(self) -> list[tuple[Patch, Frame]]:
        """The patches that have been added since the last call, and where each lies."""
        placed, self._placed = self._placed, []
        return placed
