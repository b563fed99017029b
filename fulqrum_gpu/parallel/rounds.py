"""The moves and messages by which one round fills its window, and returns its results."""

import math
from collections.abc import Callable, Sequence

from fulqrum_gpu.parallel import windows
from fulqrum_gpu.parallel.distribution import Distribution, Frame
from fulqrum_gpu.parallel.grid import Grid
from fulqrum_gpu.parallel.messages import Batch, Staging, by_node
from fulqrum_gpu.parallel.pipeline import Round
from fulqrum_gpu.parallel.schedule import Move, Span, Step, Term
from fulqrum_gpu.parallel.windows import WINDOW, Factors, Patch, Region, held_frame, patches

ROWS_OUT, ROWS_IN = "rows out", "rows in"  # the messages of the mixed term
LINES_OUT, LINES_IN = "lines out", "lines in"  # those of the same-spin terms
RESULTS_OUT, RESULTS_IN = "results out", "results in"
#: For each rank, the regions that it works on in one round.
Regions = Callable[[int], list[Region]]


class Peers:
    """The ranks that one rank may trade with, in ascending order."""

    def __init__(self, grid: Grid, rank: int, node_of: Sequence[int], *, packed: bool) -> None:
        self.grid = grid
        self.rank = rank
        self.node_of = node_of
        (i, j), common = grid.coords(rank), math.gcd(*grid.shape)
        self.ranks = []
        for peer in range(grid.size):
            k, m = grid.coords(peer)
            mirrors = (i - m) % common == 0 or (j - k) % common == 0
            if peer != rank and (i == k or j == m or (mirrors and packed)):
                self.ranks.append(peer)

    def batch(self) -> Batch:
        """An empty one."""
        return Batch(self.rank, self.grid.size)

    def entry(self, origin: int, takers: list[int]) -> int:
        """Which of a node's takers gets a message from another node, and passes it on."""
        return takers[sum(self.grid.coords(origin)) % len(takers)]


class Gathering:
    """Fills this rank's windows from all ranks' shares, and sends what the others' need.

    In the mixed term, all ranks with the same rows take the same messages. Each is packed once, and
    crosses the network once for each node.
    """

    def __init__(self, peers: Peers, term: Term, factors: Factors) -> None:
        self._peers = peers
        self._term = term
        self._factors = factors
        self._outgoing = Staging(ROWS_OUT if term == "mixed" else LINES_OUT)
        self._incoming = Staging(ROWS_IN if term == "mixed" else LINES_IN)
        self._direct, self._relayed = peers.batch(), peers.batch()
        self._pack: list[Step] = []
        self._unpack: list[Step] = []

    def add(self, of: Distribution, stored: str, regions: Regions, frames: list[Frame]) -> None:
        """From the vector `stored`, into the windows `frames`."""
        peers, rank = self._peers, self._peers.rank
        mine, share = regions(rank), of.share(rank)
        for takers in dict.fromkeys(map(self._alike, peers.ranks)):
            self._send(takers, self._outgoing.add(patches(of, rank, regions(takers[0]))))
        near = by_node(self._alike(rank), peers.node_of)[peers.node_of[rank]]
        for origin in peers.ranks:
            self._receive(origin, near, self._incoming.add(patches(of, origin, mine)))
        packed = [
            windows.carried(of.pattern, patch, held_frame(of, rank, patch), frame)
            for patch, frame in self._outgoing.take()
        ]
        self._pack.append(Move(stored, self._outgoing.buffer, packed, share, add=False))
        own = [(patch, held_frame(of, rank, patch)) for patch in patches(of, rank, mine)]
        for source, placed in ((stored, own), (self._incoming.buffer, self._incoming.take())):
            parts = [windows.unpacked(of.pattern, *pair, frames, self._factors) for pair in placed]
            self._unpack.append(Move(source, WINDOW, parts, share, add=False))

    def _alike(self, rank: int) -> tuple[int, ...]:
        """The ranks that have the same windows."""
        return tuple(self._peers.grid.with_rows_of(rank)) if self._term == "mixed" else (rank,)

    def _send(self, takers: Sequence[int], message: Span) -> None:
        peers, rank = self._peers, self._peers.rank
        for node, there in by_node(takers, peers.node_of).items():
            for to in there if node == peers.node_of[rank] else [peers.entry(rank, there)]:
                if to != rank:
                    self._direct.send(to, message)

    def _receive(self, origin: int, near: list[int], message: Span) -> None:
        peers, rank = self._peers, self._peers.rank
        entry = peers.entry(origin, near)
        if peers.node_of[origin] == peers.node_of[rank]:
            self._direct.receive(origin, message)
        elif entry != rank:
            self._relayed.receive(entry, message)
        else:
            self._direct.receive(origin, message)
            for to in near:
                if to != rank:
                    self._relayed.send(to, message)

    def round(self, work: list[Step]) -> Round:
        """One that only reads its windows, or whose work adds to a stored vector."""
        fetch = [self._direct.swaps(), self._relayed.swaps()]
        return Round(self._term, self._pack, fetch, self._unpack, work, [], [], [])


def giving(
    filled: Round, peers: Peers, of: Distribution, regions: Regions, frames: list[Frame]
) -> Round:
    """The round, which then adds the windows `frames` to all ranks' shares of y."""
    rank, batch = peers.rank, peers.batch()
    mine, share = regions(rank), of.share(rank)
    outgoing, incoming = Staging(RESULTS_OUT), Staging(RESULTS_IN)
    for peer in peers.ranks:
        batch.send(peer, outgoing.add(patches(of, peer, mine)))
        batch.receive(peer, incoming.add(patches(of, rank, regions(peer))))
    own = [(patch, held_frame(of, rank, patch)) for patch in patches(of, rank, mine)]
    arrived = [
        windows.carried(of.pattern, patch, frame, held_frame(of, rank, patch))
        for patch, frame in incoming.take()
    ]

    def fold(target: str, placed: list[tuple[Patch, Frame]]) -> Move:
        rectangles = [windows.folded(of.pattern, patch, frames, to) for patch, to in placed]
        return Move(WINDOW, target, rectangles, share, add=target == "y")

    return filled._replace(
        fold=[fold(RESULTS_OUT, outgoing.take()), fold("y", own)],
        give=batch.swaps(),
        add=[Move(RESULTS_IN, "y", arrived, share, add=True)],
    )
