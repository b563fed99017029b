"""The operator whose lowest roots are wanted: H, and perhaps a penalty on the spin."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fulqrum_gpu.config import require_number
from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.spin import add_spin_square


@dataclass(frozen=True)
class Penalty:
    """shift (S^2 - value) for the lowest spin that the electrons allow, else its square."""

    value: float
    shift: float
    squared: bool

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


@dataclass
class Measures:
    """Of normalised vectors, one entry for each."""

    values: np.ndarray  # with the penalty
    energies: np.ndarray  # without it
    residual_norms: np.ndarray  # with it
    spin_square: np.ndarray  # NaN for unrestricted integrals


class Target:
    """All methods are collective."""

    def __init__(self, engine: Engine, penalty: Penalty | None) -> None:
        self.engine, self.device, self.penalty = engine, engine.device, penalty
        self.matvecs, self.product_seconds = 0, 0.0
        self._spare = engine.device.empty(engine.n_local) if penalty and penalty.squared else None

    def apply(self, x: Array, y: Array) -> None:
        engine, penalty, began = self.engine, self.penalty, self.device.mark()
        if penalty is None:
            engine.apply(x, y)
        else:
            if penalty.squared:
                self.device.zero(self._spare)
                add_spin_square(engine, x, self._spare, 1.0, penalty.value)
                engine.apply(x, y)
                add_spin_square(engine, self._spare, y, penalty.shift, penalty.value)
            else:
                add_spin_square(engine, x, y, penalty.shift, penalty.value, with_energy=True)
        ended = self.device.mark()
        self.device.finish()
        self.matvecs += 1
        self.product_seconds += self.device.seconds(began, ended)

    def dots(self, vectors: Array, other: Array) -> np.ndarray:
        """vectors @ other over all ranks."""
        values = self.engine.team.sum(self.device.dots(vectors, other))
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

    def measure(self, vectors: Array) -> Measures:
        """Normalise the vectors, judge each by a fresh product, and sort them by value."""
        y = self.device.empty(self.engine.n_local)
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
                add_spin_square(self.engine, x, y, 1.0, offset)
                excess = self.dots(x[None], y)[0]
                spins[root] = max(0.0, excess + offset)
                if self.penalty:
                    paid = self.norm(y) ** 2 if self.penalty.squared else excess
                    energies[root] -= self.penalty.shift * paid
        order = np.argsort(values, kind="stable")
        if (np.diff(order) < 0).any():
            self.device.combine(np.eye(len(order))[order], vectors, vectors)
        return Measures(*table[:, order])
