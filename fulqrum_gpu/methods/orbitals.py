"""Orbital optimisation: rotating the orbitals of a fixed subspace to the least energy."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.log import hushed
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.lowest import Solution, lowest_states
from fulqrum_gpu.methods.orbital_steps import Step, Stepper
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.checks import require_count, require_number
from fulqrum_gpu.model.determinants import Space, size_of
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import Floats, real_array
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.model.orbital_energy import Densities, OrbitalEnergy, OrbitalPairs
from fulqrum_gpu.operators.density import Matrices, spin_resolved, summed_between
from fulqrum_gpu.operators.kinds import AnyState
from fulqrum_gpu.operators.leaks import excited_weights
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.tables.symmetry import find_irreps
from fulqrum_gpu.tables.workers import limiting_blas

# The residual norm, as a share of the gradient's: the error of an energy must be below its gain.
_RESIDUAL_SHARE, _LEAST_RESIDUAL = 0.01, 1e-9
_ROUNDING = 1e-14  # of an energy, as a share of its electronic part and its constant
_TRIALS = 8  # in one cycle
_ARRAYS = 9  # of norb^4 numbers, on rank 0 at the peak; twice as many for unrestricted integrals

_Item = TypeVar("_Item")


class Cycle(NamedTuple):
    """The weighted energy, and the norm of its gradient by the angles."""

    energy: float
    gradient_norm: float
    seconds: float


#: Is told the cycles so far.
Report = Callable[[list[Cycle]], None]


@dataclass(frozen=True)
class OrbitalAim:
    """The arguments that `optimize_orbitals` has beyond those of a solve.

    `least_gain` ends the run at the first cycle that lowers the energy by less.
    """

    max_cycles: int = 30
    gradient_tol: float = 1e-4
    weights: ArrayLike | None = None
    least_gain: float = -np.inf

    def check(self, nroots: int) -> None:
        """Refuse what cannot be right."""
        require_count("max_cycles", self.max_cycles, 1)
        require_number("gradient_tol", self.gradient_tol, 0, 1e3, open_low=True)
        if self.weights is None:
            return
        weights = real_array(self.weights, "weights")
        if weights.shape != (nroots,):
            raise ValueError(
                f"weights must be a list with one number for each of the {nroots} root(s) "
                f"(nroots); got {weights.tolist()}"
            )
        if weights.min() < 0 or not weights.any():
            raise ValueError(f"weights must be at least 0, and not all 0; got {weights.tolist()}")

    def shares(self, nroots: int) -> Floats:
        """A weight for each root; they add up to 1."""
        weights = np.ones(nroots) if self.weights is None else real_array(self.weights, "weights")
        return weights / weights.sum()


class Optimised(NamedTuple):
    """The end of a run."""

    rotation: Floats
    hamiltonian: MolecularHamiltonian
    solution: Solution
    cycles: list[Cycle]
    why_not: str | None  # why it has not converged


class _Point(NamedTuple):
    """Orbitals with their solve. Only rank 0 has the `surface`."""

    rotation: Floats
    hamiltonian: MolecularHamiltonian
    solution: Solution
    surface: OrbitalEnergy | None
    energy: float
    value: float  # with the spin penalty: what the amplitudes and the orbitals both minimise
    gradient_norm: float


class OrbitalOptimisation:
    """One run. All methods are collective, within `runtime.active()`."""

    def __init__(
        self,
        runtime: Runtime,
        hamiltonian: MolecularHamiltonian,
        space: Space,
        settings: Settings,
        aim: OrbitalAim,
    ) -> None:
        self._runtime, self._team = runtime, runtime.team
        self._hamiltonian, self._space = hamiltonian, space
        self._settings, self._aim = settings, aim
        settings.check(size_of(space))
        aim.check(settings.nroots)
        self._weights = aim.shares(settings.nroots)
        self._stepper = Stepper()
        self._team.require_same_values(vars(aim) | {"weights": self._weights.tolist()})
        norb, arrays = hamiltonian.norb, _ARRAYS * (1 if hamiltonian.restricted else 2)
        if self._team.rank == 0:
            what = f"the optimisation of {norb} orbitals"
            require_host_bytes(arrays * DOUBLE.itemsize * norb**4, what)

    def run(self, guess: Guess | None, report: Report) -> Optimised:
        """To the tolerance, or as near as the limits allow. Rank 0 reports."""
        began, aim = time.perf_counter(), self._aim
        point = self._first(guess)
        cycles: list[Cycle] = []
        while True:
            cycles.append(Cycle(point.energy, point.gradient_norm, time.perf_counter() - began))
            if self._team.rank == 0:
                report(cycles)
            began, why_not = time.perf_counter(), self._why_stopped(point, cycles)
            if why_not is None and point.gradient_norm >= aim.gradient_tol:
                following = self._following(point)
                if isinstance(following, _Point):
                    point = following
                    continue
                why_not = following
            return Optimised(point.rotation, point.hamiltonian, point.solution, cycles, why_not)

    def _why_stopped(self, point: _Point, cycles: list[Cycle]) -> str | None:
        if point.solution.why_not is not None:
            return "the first solve has not converged"
        if point.gradient_norm < self._aim.gradient_tol:
            return None
        if len(cycles) > self._aim.max_cycles:
            return f"the limit of {self._aim.max_cycles} cycle(s) (max_cycles) was reached"
        if len(cycles) > 1 and cycles[-2].energy - cycles[-1].energy < self._aim.least_gain:
            return "further cycles would gain little"
        return None

    def _within(self, gradient_norm: float) -> Settings:
        """Those of a solve that is to follow this gradient."""
        wanted = max(_RESIDUAL_SHARE * max(gradient_norm, self._aim.gradient_tol), _LEAST_RESIDUAL)
        return replace(self._settings, tol=min(self._settings.tol, wanted))

    def _first(self, guess: Guess | None) -> _Point:
        """Its labels hold from then on."""
        hamiltonian, runtime = self._hamiltonian, self._runtime
        solution = lowest_states(runtime, hamiltonian, self._space, self._within(0), guess=guess)
        labellings = [np.array(solution.summary.orbsym)]
        if self._settings.orbsym is None:  # the integrals may have more than their file says
            labellings.append(find_irreps(hamiltonian, runtime.options.config.symmetry_threshold))
        self._pairs = OrbitalPairs.within(*labellings)
        self._settings = replace(self._settings, orbsym=labellings[0], orbsym_checked=True)
        return self._point(np.eye(hamiltonian.norb), hamiltonian, solution)

    def _point(
        self, rotation: Floats, hamiltonian: MolecularHamiltonian, solution: Solution
    ) -> _Point:
        densities, summary = self._densities(solution), solution.summary
        surface = None if self._team.rank else OrbitalEnergy(hamiltonian, densities, self._pairs)

        def measured() -> tuple[float, float, float]:
            assert surface is not None
            energy, value = (self._weights @ each for each in (summary.energies, solution.values))
            return float(energy), float(value), float(np.linalg.norm(surface.gradient))

        return _Point(rotation, hamiltonian, solution, surface, *self._decided(measured))

    def _weighted_states(self, solution: Solution) -> list[tuple[float, AnyState]]:
        return [pair for pair in zip(self._weights, solution.states, strict=True) if pair[0]]

    def _densities(self, solution: Solution) -> Densities:
        totals: list[Floats] = []
        for weight, state in self._weighted_states(solution):
            if self._hamiltonian.restricted:
                matrices = cast(Matrices, summed_between(state, state, 2))
            else:
                matrices = sum(spin_resolved(state, 2), ())
            totals = totals or [np.zeros(matrix.shape) for matrix in matrices]
            for matrix, total in zip(matrices, totals, strict=True):
                total += weight * matrix
        ones = len(totals) // 2
        return Densities(tuple(totals[:ones]), tuple(totals[ones:]))

    def _decided(self, work: Callable[[], _Item]) -> _Item:
        """Rank 0 does it, with its threads."""
        with limiting_blas(self._runtime.workers.count):
            return self._team.decided(work)

    def _following(self, point: _Point) -> _Point | str:
        """The next cycle's orbitals, or why there are none."""
        states = self._weighted_states(point.solution)
        moved, inside = np.sum([w * excited_weights(state) for w, state in states], axis=0)
        leaks = 1 - np.divide(inside, moved, out=np.ones_like(moved), where=moved > 0)
        surface = cast(OrbitalEnergy, point.surface)
        self._decided(lambda: self._stepper.arrive(surface, leaks[self._pairs.p, self._pairs.q]))
        constant = point.hamiltonian.constant
        rounding = _ROUNDING * (abs(constant) + abs(point.value - constant))
        for _ in range(_TRIALS):
            step = self._decided(self._stepper.step)
            trial = self._solved(point, step)
            if trial.solution.why_not is not None:
                return f"a solve in new orbitals has not converged ({trial.solution.why_not})"
            gain = point.value - trial.value
            # Where the energies are too close to tell, the gradient decides.
            flatter = gain >= -rounding and trial.gradient_norm < point.gradient_norm
            if trial.surface is not None:
                unseen = flatter and step.gain <= rounding
                self._stepper.learn(step, step.gain if unseen else gain, trial.surface.gradient)
            if gain > 0 or flatter:
                return trial
            del trial  # with its vectors
        return "no rotation lowers the energy, as where roots of unequal weight cross"

    def _solved(self, point: _Point, step: Step) -> _Point:
        """Always from the first integrals, so that no rounding builds up."""
        rotation = self._decided(lambda: point.rotation @ step.rotation)
        with limiting_blas(self._runtime.workers.count):
            rotated = None if self._team.rank else self._hamiltonian.rotated(rotation)
        hamiltonian, last = self._team.broadcast(rotated), point.solution
        with hushed(True):
            solution = lowest_states(
                self._runtime, hamiltonian, self._space, self._within(point.gradient_norm),
                guess=Guess.of_states(last.states, last.summary.as_foreign()),
                earlier=last.states[0].storage.tiling,
            )  # fmt: skip
        return self._point(rotation, hamiltonian, solution)
