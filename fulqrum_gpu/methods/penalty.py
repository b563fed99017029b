"""The operator whose lowest roots are wanted: H, and perhaps a penalty on the spin."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from fulqrum_gpu.devices.base import Array, Lanes
from fulqrum_gpu.model.checks import require_number
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operators.cheap import SpinPenalty
from fulqrum_gpu.operators.kinds import AnyOperator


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

    @property
    def terms(self) -> SpinPenalty:
        """As the operators take it."""
        return SpinPenalty(self.value, self.shift, self.squared)

    def paid(self, spin_square: float) -> float:
        """What a state of this <S^2> pays, at the least."""
        return self.shift * (spin_square - self.value) ** (1 + self.squared)

    @classmethod
    def checked(
        cls, spin_sq: float, shift: float, hamiltonian: MolecularHamiltonian, nelec: tuple[int, int]
    ) -> "Penalty":
        """Refuse a spin that these electrons and integrals cannot have."""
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


class Measure(NamedTuple):
    """Of a normalised vector, from a fresh product."""

    value: float  # with the penalty
    energy: float  # without it
    residual_norm: float  # with it
    spin_square: float  # NaN for unrestricted integrals


@dataclass
class Tally:
    """The products of one solve.

    One on a root counts 1. One in the search for missed states counts by its share of all the
    sectors of its sign, so that a pass through every irrep counts 1, as it would without symmetry.
    """

    counted: float = 0.0
    counted_exact: float = 0.0
    products: int = 0
    seconds: float = 0.0

    @property
    def matvecs(self) -> int:
        """The count, rounded up."""
        return math.ceil(round(self.counted, 9))

    @property
    def exact(self) -> int:
        """That of the FP64 products; the rest of `matvecs` are cheap."""
        return math.ceil(round(self.counted_exact, 9))

    @contextmanager
    def product(self, lanes: Lanes, share: float, *, cheap: bool = False) -> Iterator[None]:
        """Count and time the product that is made inside."""
        began = lanes.mark()
        with lanes.phase("cheap product" if cheap else "product"):
            yield
            ended = lanes.mark()
            lanes.finish()
        self.counted += share
        self.counted_exact += 0.0 if cheap else share
        self.products += 1
        self.seconds += lanes.seconds(began, ended)


class PenalisedHamiltonian:
    """H with the penalty, within one storage. All methods are collective."""

    def __init__(self, operator: AnyOperator, penalty: Penalty | None, tally: Tally) -> None:
        self.operator = operator
        self.storage = operator.source
        self.penalty = penalty
        self.tally = tally

    def apply(self, x: Array, y: Array, share: float = 1.0) -> None:
        """y = (H + penalty) x, which counts as `share` of a product."""
        with self.tally.product(self.storage.runtime.device.lanes, share):
            self._multiply(x, y)

    def _multiply(self, x: Array, y: Array) -> None:
        storage, penalty = self.storage, self.penalty
        if penalty is None:
            self.operator.apply(x, y)
        elif penalty.squared:
            excess = storage.empty()
            self._excess(x, excess)
            self.operator.apply(x, y)
            self.operator.add_spin_square(excess, y, penalty.shift, penalty.value)
        else:
            self.operator.apply_with_spin(x, y, penalty.shift, penalty.value)

    def _excess(self, x: Array, y: Array) -> None:
        """y = (S^2 - the value aimed for) x."""
        self.storage.runtime.device.zero(y)
        self.operator.add_spin_square(x, y, 1.0, self.penalty.value if self.penalty else 0.0)

    def measure(self, x: Array, work: Array) -> Measure:
        """Normalise x and judge it; `work` is overwritten."""
        algebra = self.storage.runtime.algebra
        algebra.scale(x, 1 / algebra.norm(x))
        self.apply(x, work)
        value = algebra.dot(x, work)
        algebra.add(-value, x, work)
        return self.completed(x, value, algebra.norm(work), work)

    def completed(self, x: Array, value: float, residual_norm: float, work: Array) -> Measure:
        """The measure of a normalised x, whose value and residual norm a fresh product gave."""
        algebra, penalty = self.storage.runtime.algebra, self.penalty
        if not self.operator.terms.hamiltonian.restricted:
            return Measure(value, value, residual_norm, math.nan)
        self._excess(x, work)
        excess = algebra.dot(x, work)
        if penalty is None:
            return Measure(value, value, residual_norm, max(0.0, excess))
        paid = penalty.shift * (algebra.dot(work, work) if penalty.squared else excess)
        return Measure(value, value - paid, residual_norm, max(0.0, excess + penalty.value))
