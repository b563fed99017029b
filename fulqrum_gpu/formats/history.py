"""The steps of a selected CI, and their entry in a checkpoint's manifest."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple, TypedDict, cast

from fulqrum_gpu.model.second_order import SecondOrder

VERSION = 1


@dataclass(frozen=True)
class Step:
    """One subspace of a selected CI.

    Attributes:
        n_alpha, n_beta: its strings.
        seconds: of its solve and its corrections.
        pt2: for each root.
        rivals: the same for the further roots that were followed, as they might yet turn out lower.
        penalties: what each of all those pays for missing the spin target.
        impurities: how far the <S^2> of each is from that of a pure spin.
    """

    n_alpha: int
    n_beta: int
    seconds: float
    pt2: list[SecondOrder]
    rivals: list[SecondOrder]
    penalties: list[float]
    impurities: list[float]


class _StepEntry(TypedDict):
    n_alpha: int
    n_beta: int
    seconds: float
    pt2: list[dict[str, float]]
    rivals: list[dict[str, float]]
    penalties: list[float]
    impurities: list[float]


class History(NamedTuple):
    """`start` is the digest of the strings that were given, or None."""

    start: str | None
    steps: list[Step]

    def as_json(self) -> dict[str, object]:
        """For the manifest."""
        return {"version": VERSION, "start": self.start, "steps": list(map(asdict, self.steps))}

    @classmethod
    def of_json(cls, entry: Mapping[str, object]) -> "History":
        """From a manifest whose checksum has matched."""
        if entry.get("version") != VERSION:
            raise ValueError(
                f"the checkpoint's steps have format version {entry.get('version')}, and this "
                f"release reads version {VERSION}; upgrade fulqrum_gpu"
            )
        steps = [
            Step(
                n_alpha=step["n_alpha"],
                n_beta=step["n_beta"],
                seconds=step["seconds"],
                pt2=[SecondOrder(**sums) for sums in step["pt2"]],
                rivals=[SecondOrder(**sums) for sums in step["rivals"]],
                penalties=step["penalties"],
                impurities=step["impurities"],
            )
            for step in cast(list[_StepEntry], entry["steps"])
        ]
        return cls(cast(str | None, entry["start"]), steps)
