"""The operator whose lowest roots are wanted: H, and perhaps a penalty on the spin."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.model.checks import require_number
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operator.space import Space


@dataclass(frozen=True)
class Penalty:
    """shift (S^2 - value) for the lowest spin that the electrons allow, else its square."""

    value: float
    shift: float
    squared: bool

    @property
    def sign(self) -> int:
        """(-1)^S, for as many alpha as beta electrons."""
        return -1 if math.isqrt(round(self.value)) % 2 else 1

    @classmethod
    def checked(
        cls, spin_sq: Any, shift: Any, hamiltonian: MolecularHamiltonian, nelec: tuple[int, int]
    ) -> "Penalty":
        require_number("spin_sq", spin_sq, 0, 1e4, open_low=False)
        require_number("spin_shift", shift, 0, 1e6, open_low=True)
        if not hamiltonian.restricted:
            raise ValueError(
                "spin_sq needs restricted integrals: where the two spins have different orbitals, "
                "the integrals do not determine S^2"
            )
        unpaired = min(sum(nelec), 2 * hamiltonian.norb - sum(nelec))
        allowed = [n / 2 * (n / 2 + 1) for n in range(abs(nelec[0] - nelec[1]), unpaired + 1, 2)]
        for value in allowed:
            if abs(value - spin_sq) < 1e-6:
                return cls(value, float(shift), value != allowed[0])
        raise ValueError(
            f"spin_sq={spin_sq:g} is out of reach: it is S(S+1), and {nelec} electrons in "
            f"{hamiltonian.norb} orbitals allow {', '.join(f'{value:g}' for value in allowed)}"
        )


class Measures(NamedTuple):
    """Of normalised vectors, one entry for each."""

    values: np.ndarray  # with the penalty
    energies: np.ndarray  # without it
    residual_norms: np.ndarray  # with it
    spin_square: np.ndarray  # NaN for unrestricted integrals


@dataclass
class Tally:
    """The products of one solve."""

    matvecs: int = 0
    seconds: float = 0.0


class Target:
    """The operator on one space. All methods are collective."""

    def __init__(self, space: Space, penalty: Penalty | None, tally: Tally) -> None:
        self.space, self.penalty, self.tally = space, penalty, tally
        self.engine, self.device = space.engine, space.device
        self._spare = space.empty() if penalty and penalty.squared else None

    @property
    def matvecs(self) -> int:
        return self.tally.matvecs

    def apply(self, x: Array, y: Array) -> None:
        space, penalty, began = self.space, self.penalty, self.device.mark()
        with self.device.phase("product"):
            if penalty is None:
                space.apply(x, y)
            elif penalty.squared:
                self.device.zero(self._spare)
                space.add_spin_square(x, self._spare, 1.0, penalty.value)
                space.apply(x, y)
                space.add_spin_square(self._spare, y, penalty.shift, penalty.value)
            else:
                space.add_spin_square(x, y, penalty.shift, penalty.value, with_energy=True)
            ended = self.device.mark()
            self.device.finish()
        self.tally.matvecs += 1
        self.tally.seconds += self.device.seconds(began, ended)

    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        """vectors @ other over all ranks."""
        return self.total(self.device.dots(vectors, other))

    def total(self, parts: Any) -> np.ndarray:
        """The sum over all ranks."""
        values = self.engine.team.sum(parts)
        if not np.isfinite(values).all():
            raise FloatingPointError(
                f"non-finite numbers (NaN or overflow) appeared after {self.matvecs} products; "
                "check the scale of the integrals"
            )
        return values

    def norm(self, x: Array) -> float:
        return math.sqrt(self.dots(x[None], x)[0])

    def scale(self, x: Array, factor: float) -> None:
        self.device.combine([[factor]], x[None], x[None])

    def remove(self, vectors: Array, x: Array) -> None:
        """Make x orthogonal to the orthonormal `vectors`."""
        if len(vectors):
            self.device.combine(-self.dots(vectors, x)[None], vectors, x[None], 1.0)

    def measure(self, vectors: Array) -> Measures:
        """Normalise the vectors, judge each by a fresh product, and sort them by value."""
        y = self.device.empty(self.space.size if len(vectors) else 0)
        values, energies, residuals, spins = table = np.full((4, len(vectors)), np.nan)
        for root, x in enumerate(vectors):
            self.scale(x, 1 / self.norm(x))
            self.apply(x, y)
            values[root] = energies[root] = self.dots(x[None], y)[0]
            self.device.combine([[-energies[root]]], x[None], y[None], 1.0)
            residuals[root] = self.norm(y)
            if self.engine.terms.hamiltonian.restricted:
                offset = self.penalty.value if self.penalty else 0.0
                self.device.zero(y)
                self.space.add_spin_square(x, y, 1.0, offset)
                excess = self.dots(x[None], y)[0]
                spins[root] = max(0.0, excess + offset)
                if self.penalty:
                    paid = self.norm(y) ** 2 if self.penalty.squared else excess
                    energies[root] -= self.penalty.shift * paid
        order = np.argsort(values, kind="stable")
        if (np.diff(order) < 0).any():
            self.device.combine(np.eye(len(order))[order], vectors, vectors)
        return Measures(*table[:, order])
