"""Splitting a solve by the sign of C = ±C^T, which H keeps where the two spins are alike."""

from dataclasses import dataclass, field

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.mirrored import Mirrored
from fulqrum_gpu.operator.space import Space
from fulqrum_gpu.operator.triangle import Triangle
from fulqrum_gpu.solvers.core import Core, CoreMatrix, core_size
from fulqrum_gpu.solvers.target import Measures, Penalty, Tally, Target
from fulqrum_gpu.tables.triangle import packed_size

_ROOM = 4  # directions beside the roots that a solver needs


@dataclass(frozen=True)
class Split:
    """The signs to solve for, where 0 stands for both at once."""

    signs: tuple[int, ...]
    packed: bool
    reason: str

    @property
    def name(self) -> str:
        if self.signs == (0,):
            return "unused"
        signs = " and ".join(f"{sign:+d}" for sign in self.signs)
        return f"{'packed' if self.packed else 'imposed'}, sign {signs}"

    def spaces(self, engine: Engine) -> list[Space]:
        kind = Triangle if self.packed else Mirrored
        return [kind(engine, sign) if sign else Space(engine) for sign in self.signs]


def choose_split(
    hamiltonian: MolecularHamiltonian,
    strings: tuple[StringSet, StringSet],
    ranks: int,
    nroots: int,
    penalty: Penalty | None,
) -> Split:
    if strings[0] is not strings[1] or not hamiltonian.restricted:
        return Split((0,), False, "the two spins differ in their strings or integrals")
    n = len(strings[0])
    small = core_size(nroots, n * n) == n * n or packed_size(n, -1) < nroots + _ROOM
    if ranks == 1 and not small:
        signs = (penalty.sign,) if penalty else (1, -1)
        return Split(signs, True, "the two spins are alike")
    why = "the space is small" if small else "a triangle would leave ranks of the grid idle"
    if penalty and packed_size(n, penalty.sign) >= nroots:
        return Split((penalty.sign,), False, f"spin_sq fixes it; not packed, because {why}")
    return Split((0,), False, why)


@dataclass(eq=False)
class Branch:
    """One space, with the roots that lie in it so far."""

    target: Target
    core: Core
    vectors: Array = field(init=False)
    measures: Measures | None = None  # None when the vectors have changed
    searched: bool = False

    def __post_init__(self) -> None:
        self.vectors = self.target.space.empty(0)

    def measured(self) -> Measures:
        """Collective."""
        if self.measures is None:
            self.measures = self.target.measure(self.vectors)
        return self.measures

    def converged(self, tol: float) -> bool:
        if self.measures is None:
            return len(self.vectors) == 0
        return bool((self.measures.residual_norms < tol).all())

    def add(self, x: Array) -> None:
        grown = self.target.space.empty(len(self.vectors) + 1)
        grown[:-1], grown[-1] = self.vectors, x
        self.vectors, self.measures = grown, None

    def drop_highest(self) -> None:
        self.measures = Measures(*(column[:-1] for column in self.measured()))
        self.vectors = self.vectors[:-1].copy()


def make_branches(
    engine: Engine, split: Split, penalty: Penalty | None, tally: Tally, nroots: int
) -> list[Branch]:
    """Collective."""
    with engine.device.phase("core"):
        matrix = CoreMatrix(engine, penalty, core_size(nroots, engine.dimension))
        spectra = [matrix.solve(sign) for sign in split.signs]
    levels = np.sort(np.concatenate([values for values, _ in spectra]))
    if not len(levels):  # only determinants that are their own image, and the sign is -1
        levels = matrix.solve(0)[0]
    return [
        Branch(Target(space, penalty, tally), Core(space, matrix, spectrum, levels))
        for space, spectrum in zip(split.spaces(engine), spectra, strict=True)
    ]
