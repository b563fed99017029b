"""Trial exchanges, which show whether a transport works, and how fast."""

import time

import numpy as np

from fulqrum_gpu.devices.base import Array, Device
from fulqrum_gpu.parallel.messages import Nodes
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.transports import Message, Transport

_BYTES = 1 << 25  # of a timed message
_REPEATS = 3


def greet(team: Team, device: Device, transport: Transport, nodes: Nodes) -> None:
    """Collective. Trade a number with every rank of the node, and with two of other nodes."""
    near = _near(nodes, team.rank)
    pairs = [_neighbours(near, team.rank, shift) for shift in range(1, len(near))]
    pairs.append(_neighbours(_across(nodes, team.rank), team.rank))
    pairs = [pair for pair in pairs if pair[0] != team.rank]
    if not pairs:
        return
    own = device.upload(np.array([team.rank], np.int64))
    theirs = device.upload(np.full((len(pairs), 1), -1, np.int64))
    messages = [
        _message(to, own, origin, got) for (to, origin), got in zip(pairs, theirs, strict=True)
    ]
    _trade(device, transport, messages)
    if device.to_host(theirs).ravel().tolist() != [origin for _, origin in pairs]:
        raise RuntimeError(f"a trial message arrived changed over {transport.name}")


def bandwidth(
    team: Team, device: Device, transport: Transport, nodes: Nodes, *, between: bool
) -> float | None:
    """Collective. The slowest rank's bytes a second in each direction, while all ranks trade.

    That is inside the nodes, or `between` them; None if there is no such pair of ranks.
    """
    if len(nodes) == (1 if between else team.size):
        return None
    ring = _across(nodes, team.rank) if between else _near(nodes, team.rank)
    to, origin = _neighbours(ring, team.rank)
    with team.together():
        sent, got = device.zeros(2, _BYTES, dtype=np.uint8)
        transport.reserve(_BYTES)
    seconds = []
    for _ in range(_REPEATS + 1):
        team.check()
        began = time.perf_counter()
        try:
            _trade(device, transport, [Message(to, sent, origin, got)] if len(ring) > 1 else [])
        except BaseException as error:
            team.abort(error)
        seconds.append(time.perf_counter() - began)
    return _BYTES / float(team.maximum(np.array(seconds)).min())


def _near(nodes: Nodes, rank: int) -> list[int]:
    """The ranks of its node."""
    return next(list(ranks) for ranks in nodes if rank in ranks)


def _across(nodes: Nodes, rank: int) -> list[int]:
    """The ranks that have the same place in their nodes."""
    place = _near(nodes, rank).index(rank)
    return [ranks[place] for ranks in nodes if place < len(ranks)]


def _neighbours(ring: list[int], rank: int, shift: int = 1) -> tuple[int, int]:
    place = ring.index(rank)
    return ring[(place + shift) % len(ring)], ring[place - shift]


def _message(to: int, source: Array, origin: int, target: Array) -> Message:
    return Message(to, source.view(np.uint8), origin, target.view(np.uint8))


def _trade(device: Device, transport: Transport, messages: list[Message]) -> None:
    peers = {peer for message in messages for peer in (message.to, message.origin)}
    with transport.watching(peers):
        transport.trade(messages)
    transport.complete(device.lanes.mark(), peers)
    device.lanes.finish()
