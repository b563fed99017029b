"""Playing the schedules of all ranks on a clock, for a job that has not been run.

A stage starts when its lane is free and the stage that it awaits is done, as in the executor. A
message leaves when both of its ranks have started its stage. Each rank has a link inside its node
and one to other nodes; each link carries its bandwidth in both directions, and has no latency.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from fulqrum_gpu.parallel.messages import Nodes, node_numbers
from fulqrum_gpu.parallel.schedule import Schedule, Swap, awaited


class Network(NamedTuple):
    """The seconds that one element takes on each kind of link."""

    nodes: Nodes
    inside: float
    between: float


class _End(NamedTuple):
    """Of a message: a rank, and the number of its stage."""

    rank: int
    stage: int


class _Play:
    def __init__(
        self,
        schedules: Sequence[Schedule],
        seconds: Sequence[Sequence[float]],
        network: Network,
        overlap: bool,
    ) -> None:
        self._schedules, self._seconds, self._network = schedules, seconds, network
        self._node_of = node_numbers(network.nodes)
        self._missing: dict[_End, int] = {}  # stages that must be done before it can start
        self._next: dict[_End, list[_End]] = defaultdict(list)
        for rank, schedule in enumerate(schedules):
            last: dict[str, int] = {}
            for number, other in enumerate(awaited(schedule)):
                lane = schedule[number].lane if overlap else ""
                before = {n for n in (last.get(lane), other) if n is not None}
                self._missing[_End(rank, number)] = len(before)
                for earlier in before:
                    self._next[_End(rank, earlier)].append(_End(rank, number))
                last[lane] = number
        self._open: dict[_End, int] = defaultdict(int)  # of a started stage, what is yet to end
        self._events: list[tuple[float, _End]] = []
        # By sender and receiver, the sends and the receives that wait for each other.
        self._posted: dict[tuple[int, int, bool], deque[_End]] = defaultdict(deque)
        self._busy: dict[tuple[int, bool, bool], float] = defaultdict(float)  # a link, until then

    def run(self) -> float:
        now = 0.0
        for stage in [stage for stage, missing in self._missing.items() if not missing]:
            self._start(stage, now)
        while self._events:
            now, stage = heapq.heappop(self._events)
            self._open[stage] -= 1
            for later in () if self._open[stage] else self._next[stage]:
                self._missing[later] -= 1
                if not self._missing[later]:
                    self._start(later, now)
        assert not any(self._open.values()), "a rank waits for ever"
        return now

    def _start(self, stage: _End, now: float) -> None:
        lane, _, steps = self._schedules[stage.rank][stage.stage]
        if lane == "compute":
            self._open[stage] = 1
            heapq.heappush(self._events, (now + self._seconds[stage.rank][stage.stage], stage))
        for step in steps:
            if isinstance(step, Swap):
                self._post(stage, (stage.rank, step.to), step.source.size, now, sending=True)
                self._post(stage, (step.origin, stage.rank), step.target.size, now, sending=False)

    def _post(
        self, stage: _End, pair: tuple[int, int], size: int, now: float, *, sending: bool
    ) -> None:
        if not size:
            return
        self._open[stage] += 1
        waiting = self._posted[*pair, not sending]
        if not waiting:
            self._posted[*pair, sending].append(stage)
            return
        far = self._node_of[pair[0]] != self._node_of[pair[1]]
        seconds = size * (self._network.between if far else self._network.inside)
        links = (pair[0], far, True), (pair[1], far, False)
        for link in links:
            self._busy[link] = max(self._busy[link], now) + seconds
        for end in (stage, waiting.popleft()):
            heapq.heappush(self._events, (max(self._busy[link] for link in links), end))


def play(
    schedules: Sequence[Schedule],
    seconds: Sequence[Sequence[float]],
    network: Network,
    *,
    overlap: bool,
) -> float:
    """When the last rank is done. `seconds[rank][stage]` counts for stages of the compute lane.

    Without `overlap`, each rank has a single lane.
    """
    return _Play(schedules, seconds, network, overlap).run()
