import pytest

from fulqrum_gpu.parallel.placement import Seat, pick_gpu, share_of_cores


def seats(*rows):
    return [Seat(host, frozenset(cores), tuple(cards), None) for host, cores, cards in rows]


@pytest.mark.parametrize(
    ("ranks", "gpu_ids", "expected"),
    [
        ([("a", "wx"), ("b", "wx"), ("a", "wx"), ("b", "wx")], None, [0, 0, 1, 1]),
        ([("a", "w"), ("a", "x"), ("a", "y")], None, [0, 0, 0]),  # Slurm's --gpus-per-task=1
        ([("a", "wx"), ("a", "yz"), ("a", "wx"), ("a", "yz")], None, [0, 0, 1, 1]),
        ([("a", "wx")] * 3, None, [0, 1, 0]),
        ([("a", "wxyz")] * 3, (3, 1), [3, 1, 3]),
    ],
)
def test_a_gpu_follows_from_the_place_on_the_node(ranks, gpu_ids, expected):
    job = seats(*((host, [0], cards) for host, cards in ranks))
    assert [pick_gpu(job, rank, gpu_ids) for rank in range(len(job))] == expected


def test_a_gpu_that_is_not_there():
    with pytest.raises(ValueError, match="names GPU 2, but a shows 2"):
        pick_gpu(seats(("a", [0], "wx")), 0, (2,))


def test_ranks_of_a_node_share_its_cores():
    free = seats(*[("a", range(12), "")] * 3, ("b", range(12), ""))
    assert [share_of_cores(free, rank) for rank in range(4)] == [4, 4, 4, 12]
    bound = seats(("a", range(4), ""), ("a", range(4, 6), ""), *[("a", [6], "")] * 2)
    assert [share_of_cores(bound, rank) for rank in range(4)] == [4, 2, 1, 1]
