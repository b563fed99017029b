"""qiskit-addon-sqd's loop on rank 0, while all ranks solve its subspaces.

The addon's own broadcasts know nothing of errors, so one on rank 0 would leave the others waiting
for ever. It must therefore have been imported by `sqd_import.import_without_mpi`.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from qiskit.primitives import BitArray
from qiskit_addon_sqd.fermion import SCIResult, diagonalize_fermionic_hamiltonian

from fulqrum_gpu.api.result import Result
from fulqrum_gpu.api.solve import warn_of_misses
from fulqrum_gpu.interop.batch import Batch
from fulqrum_gpu.interop.sqd import GATHER_LIMIT, sci_result
from fulqrum_gpu.log import hushed
from fulqrum_gpu.methods.lowest import Solution, lowest_states
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.subspace import resolve_strings
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.waiting import note_parting
from fulqrum_gpu.spaces.subspace import Strings

_Subspaces = Sequence[tuple[object, object]]  # as the addon gives them


@dataclass(frozen=True)
class Sampling:
    """The arguments of the addon's loop, under its names."""

    samples_per_batch: int
    num_batches: int
    max_iterations: int
    energy_tol: float
    occupancies_tol: float
    symmetrize_spin: bool
    max_dim: tuple[int, int] | None
    carryover_threshold: float
    seed: int


@dataclass(frozen=True, eq=False)
class Round:
    """One iteration. From `strings` on, it describes the subspace whose root lies lowest."""

    energies: list[float]  # of the followed root in each subspace, with the constant
    sizes: list[tuple[int, int]]  # the alpha and beta strings of each
    seconds: float  # with the recovery and the sampling
    solver_seconds: float
    strings: Strings
    solution: Solution  # without its states
    occupancies: np.ndarray  # (2, norb)

    @property
    def energy(self) -> float:
        """The lowest."""
        return min(self.energies)

    def changes(self, earlier: "Round") -> tuple[float, float]:
        """That of the energy, and the largest of an occupancy."""
        largest = np.abs(self.occupancies - earlier.occupancies).max()
        return self.energy - earlier.energy, float(largest)


class Loop:
    """Methods are collective, within `runtime.active()`. Every rank has all `rounds`."""

    def __init__(
        self,
        runtime: Runtime,
        hamiltonian: MolecularHamiltonian,
        settings: Settings,
        sampling: Sampling,
        report: Callable[[Sequence[Round]], None],
    ) -> None:
        """Rank 0 calls `report` after each iteration."""
        as_result = partial(sci_result, 0, GATHER_LIMIT, sampling.carryover_threshold)
        self._batch = Batch(runtime, hamiltonian, settings, as_result, hamiltonian.digest())
        self.runtime = runtime
        self._sampling = sampling
        self._report = report
        self._began = time.perf_counter()
        self.rounds: list[Round] = []

    def run(self, shots: BitArray | None) -> None:
        """Only rank 0 needs the shots."""
        team, hamiltonian = self.runtime.team, self._batch.hamiltonian
        note_parting()
        if team.rank:
            asked: _Subspaces | None
            while (asked := team.broadcast(None)) is not None:
                self._solve(asked)
            return

        def solver(subspaces: _Subspaces, *_: object) -> list[SCIResult]:
            return self._solve(team.broadcast(subspaces))

        diagonalize_fermionic_hamiltonian(
            hamiltonian.h1_spin[0],  # it only hands the integrals on to the solver
            hamiltonian.eri_pairs[0],
            shots,
            norb=hamiltonian.norb,
            nelec=hamiltonian.nelec,
            sci_solver=solver,
            **vars(self._sampling),
        )
        team.broadcast(None)
        warn_of_misses(self.best.solution, self._batch.settings)

    def _solve(self, given: _Subspaces) -> list[SCIResult]:
        batch, began = self._batch, time.perf_counter()
        subspaces = [resolve_strings(batch.hamiltonian, *strings) for strings in given]
        with hushed(True):
            outcomes = batch.solve(subspaces)
        energies = [outcome.report.energy for outcome in outcomes]
        lowest, now = energies.index(min(energies)), time.perf_counter()
        self.rounds.append(
            Round(
                energies=energies,
                sizes=[(len(alpha), len(beta)) for alpha, beta in subspaces],
                seconds=now - self._began,
                solver_seconds=now - began,
                strings=subspaces[lowest],
                solution=outcomes[lowest].solution,
                occupancies=np.array(outcomes[lowest].report.orbital_occupancies),
            )
        )
        self._began = now
        for outcome in outcomes:  # the spin counts only at the end
            warn_of_misses(outcome.solution, replace(batch.settings, spin_sq=None))
        if self.runtime.team.rank == 0:
            self._report(self.rounds)
        note_parting()  # rank 0 now repairs the shots
        return [outcome.report for outcome in outcomes]

    @property
    def best(self) -> Round:
        """The one whose result the addon returns: the lowest, which need not be the last."""
        return min(self.rounds, key=lambda each: each.energy)

    @property
    def settled(self) -> bool:
        """The addon's test of convergence, whose outcome it does not tell."""
        if len(self.rounds) < 2:
            return False
        energy, occupancy = self.rounds[-1].changes(self.rounds[-2])
        sampling = self._sampling
        return abs(energy) < sampling.energy_tol and occupancy < sampling.occupancies_tol

    @property
    def converged(self) -> bool:
        """Whether both the loop and the solve of its result have."""
        return self.settled and self.best.solution.summary.converged

    def result(self) -> Result:
        """The states of the best subspace, solved once more: no vector outlasts its iteration."""
        batch = self._batch
        guess = batch.start.as_guess(self.runtime.team) if batch.start else None
        problem = batch.hamiltonian, self.best.strings, batch.settings
        with hushed(True):
            solution = lowest_states(self.runtime, *problem, guess=guess)
        warn_of_misses(solution, replace(batch.settings, spin_sq=None))
        return Result(solution)
