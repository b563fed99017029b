"""The clock of a projection, on schedules whose times can be added by hand."""

import pytest

from fulqrum_gpu.parallel.schedule import NOTHING, Copy, Span, Stage, Swap
from fulqrum_gpu.parallel.timeline import Network, play

TOGETHER, APART = Network([[0, 1, 2]], 1.0, 4.0), Network([[0, 1], [2]], 1.0, 4.0)


def kernel(source, target):
    return Stage("compute", "mixed", [Copy(Span(source, 0, 1), Span(target, 0, 1))])


def sending(*messages, buffer="x"):
    return Stage("exchange", None, [Swap(to, Span(buffer, 0, n), 0, NOTHING) for to, n in messages])


def receiving(*messages):
    return Stage("exchange", None, [Swap(0, NOTHING, at, Span("in", 0, n)) for at, n in messages])


@pytest.mark.parametrize(("first", "overlapped", "in_turn"), [(3, 7, 10), (8, 10, 15)])
def test_a_message_hides_behind_a_kernel_that_does_not_need_it(first, overlapped, in_turn):
    schedules = [[sending((1, 5))], [kernel("x", "y"), receiving((0, 5)), kernel("in", "y")]]
    seconds = [[99], [first, 99, 2]]
    assert play(schedules, seconds, TOGETHER, overlap=True) == overlapped
    assert play(schedules, seconds, TOGETHER, overlap=False) == in_turn


def test_a_message_waits_for_its_packing_and_for_room_at_its_receiver():
    sender = [kernel("x", "out"), sending((1, 5), buffer="out")]
    receiver = [kernel("in", "y"), receiving((0, 5))]
    for packing, reading in ((2, 7), (7, 2)):
        assert play([sender, receiver], [[packing, 0], [reading, 0]], TOGETHER, overlap=True) == 12


def test_messages_share_a_link_but_the_two_links_work_side_by_side():
    fanning = [[sending((1, 5), (2, 2))], [receiving((0, 5))], [receiving((0, 2))]]
    merging = [[receiving((1, 5), (2, 2))], [sending((0, 5))], [sending((0, 2))]]
    for schedules in (fanning, merging):
        assert play(schedules, [[0]] * 3, TOGETHER, overlap=True) == 5 + 2
        assert play(schedules, [[0]] * 3, APART, overlap=True) == 2 * 4


def test_a_link_carries_both_directions_at_once():
    both = [
        [Stage("exchange", None, [Swap(r, Span("x", 0, 6), r, Span("in", 0, 6))])] for r in (1, 0)
    ]
    assert play(both, [[0], [0]], TOGETHER, overlap=True) == 6
