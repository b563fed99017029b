"""Ordering the rounds of an exchange so that messages travel while kernels run.

All work of the device, packing too, is on the compute lane, which leaves the exchange lane to the
messages. Every rank orders its rounds alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fulqrum_gpu.parallel.schedule import Schedule, Stage, Step, Term


class Round(NamedTuple):
    """Filling a window, working on it, and returning the results, in the order of the fields."""

    term: Term
    pack: list[Step]
    fetch: list[list[Step]]  # batches, one after another
    unpack: list[Step]
    work: list[Step]
    fold: list[Step]
    give: list[Step]
    add: list[Step]

    @classmethod
    def in_place(cls, term: Term, work: list[Step]) -> "Round":
        """One that needs no window."""
        return cls(term, [], [], [], work, [], [], [])


def in_turn(rounds: Sequence[Round]) -> Schedule:
    """For one rank, whose moves count towards their term."""
    return [Stage("compute", r.term, [*r.unpack, *r.work, *r.fold]) for r in rounds]


def interleaved(mixed: list[Round], same_spin: list[Round], *, sums: bool) -> list[Round]:
    """Spread evenly, since a same-spin round has far more traffic for its work.

    The last is a same-spin round if `sums` are to travel behind it, and else one without results.
    """
    held_back = same_spin[-1:] if sums else []
    spread = same_spin[: len(same_spin) - len(held_back)]
    places = [(k + 1) / len(mixed) for k in range(len(mixed))]
    places += [(k + 0.5) / len(spread) for k in range(len(spread))]
    rounds = [*mixed, *spread]
    return [rounds[k] for k in sorted(range(len(rounds)), key=places.__getitem__)] + held_back


def overlapped(rounds: Sequence[Round], opening: Schedule, sums: Schedule) -> Schedule:
    """`opening` runs while the first messages travel, and `sums` follow the mixed rounds.

    Mixed and same-spin rounds have buffers of their own, which take the next round of the kind as
    soon as the last is unpacked. Messages are listed after the kernels that they overlap, since
    some transports hold the host.
    """
    following: list[Round | None] = []
    first: dict[bool, Round] = {}
    for each in reversed(rounds):
        following.insert(0, first.pop(each.term == "mixed", None))
        first[each.term == "mixed"] = each
    firsts = list(reversed(first.values()))
    stages = [*(_packing(each.pack) for each in firsts), *opening]
    stages += [stage for each in firsts for stage in _batches(each.fetch)]
    give: list[list[Step]] = []
    add: list[Step] = []
    for number, (each, coming) in enumerate(zip(rounds, following, strict=True)):
        stages += [_packing(each.unpack), _packing(coming.pack if coming else [])]
        stages.append(Stage("compute", each.term, each.work))
        stages += _batches(give + (coming.fetch if coming else []))
        if number == len(rounds) - 1:
            stages, sums = stages + sums[:1], sums[1:]
        stages += [_packing(add), _packing(each.fold)]
        give, add = [each.give], each.add
    return [*stages, *_batches(give), *sums, _packing(add)]


def _packing(steps: list[Step]) -> Stage:
    return Stage("compute", None, steps)


def _batches(batches: list[list[Step]]) -> Schedule:
    return [Stage("exchange", None, swaps) for swaps in batches]
