"""One set of strings under changing integrals, with vectors as PySCF's (alpha, beta) matrices."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.formats.chunks import AnyChunk, Chunk
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.lowest import Solution, lowest_states
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import real_array
from fulqrum_gpu.operators.density import Matrices, spin_resolved
from fulqrum_gpu.operators.plan import Demand, plan_tiling
from fulqrum_gpu.operators.spin import spin_square
from fulqrum_gpu.operators.transition import transition_matrices
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.state import State, everyones_chunks
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.subspace import Strings, Subspace
from fulqrum_gpu.spaces.tiling import Tiling

ASSIGN_FIRST = (
    "Assign mc.fcisolver right after creating mc: a new solver loses the nroots, spin, wfnsym, "
    "fix_spin_ and state_average_ of the one before it"
)


class ActiveSpace:
    """The runtime lasts, and so do the links while the orbitals' labels do. All is collective."""

    def __init__(self, strings: Strings, keywords: Keywords) -> None:
        self.runtime = Runtime(keywords)
        self.strings = strings
        self.shape = len(strings[0]), len(strings[1])
        self.truncated = not all(spin.complete for spin in strings)
        #: Roots of other symmetries that the last solve passed over, as starts for the next.
        self.passed: dict[Hashable, list[State]] = {}
        self._solved: Tiling | None = None  # that of the last solve
        self._whole: Storage | None = None  # for PySCF's vectors, which may have no symmetry

    def matrix(self, ci: ArrayLike) -> np.ndarray:
        """A CI vector in any of PySCF's shapes, as (n_alpha, n_beta)."""
        array, size = real_array(ci, "the CI vector"), math.prod(self.shape)
        flat = size == max(array.shape, default=0)
        if not (flat or array.shape[-2:] == self.shape) or array.size != size:
            raise ValueError(
                f"the CI vector has shape {array.shape}, but the alpha and beta strings give "
                f"{self.shape}. {ASSIGN_FIRST}. Set mc.ci = None to drop an earlier run's vector"
            )
        return array.reshape(self.shape)

    def _chunks(self, ci: ArrayLike | State) -> Iterable[AnyChunk]:
        if isinstance(ci, State):
            return everyones_chunks(self.runtime.team, ci.chunks())
        n_alpha, n_beta = self.shape
        return [Chunk.of_matrix(range(n_beta), range(n_alpha), self.matrix(ci).T)]

    def _state(self, ci: ArrayLike) -> State:
        if self._whole is None:
            tiling = self._solved
            if tiling is None:
                subspace = Subspace(self.strings, None, self.runtime.workers)
                demand = Demand(subspace, subspace.pattern(None, None), 2, subspace.orbsym)
                tiling = plan_tiling(self.runtime, demand)
            self._whole = Storage(tiling)
        state = State(self._whole, self._whole.empty())
        self._whole.fill(self.strings, self._chunks(ci), state.vector)
        return state

    def rdms(self, ci: ArrayLike, rank: int) -> tuple[Matrices, Matrices]:
        """(ga, gb), and for rank 2 (Gaa, Gab, Gbb)."""
        with self.runtime.active():
            return spin_resolved(self._state(ci), rank)

    def transition_rdms(
        self, bra: ArrayLike, ket: ArrayLike, rank: int
    ) -> tuple[Matrices, Matrices]:
        """(ga, gb), and for rank 2 (Gaa, Gab, Gba, Gbb)."""
        with self.runtime.active():
            return transition_matrices(self._state(bra), self._state(ket), rank)

    def spin_square(self, ci: ArrayLike) -> float:
        """<S^2>; the vector is not normalised first."""
        with self.runtime.active():
            return spin_square(self._state(ci))

    def lowest(
        self,
        hamiltonian: MolecularHamiltonian,
        settings: Settings,
        starts: Sequence[ArrayLike | State],
    ) -> Solution:
        """The roots, left on the device."""
        with self.runtime.active():
            checked = [x if isinstance(x, State) else self.matrix(x) for x in starts]
            guess = Guess(self.strings, len(starts), lambda root: self._chunks(checked[root]))
            solution = lowest_states(
                self.runtime, hamiltonian, self.strings, settings,
                guess=guess if starts else None, earlier=self._solved,
            )  # fmt: skip
            self._solved = cast(Tiling, solution.states[0].storage.tiling)
            return solution

    def solve(
        self, hamiltonian: MolecularHamiltonian, settings: Settings, starts: Sequence[ArrayLike]
    ) -> tuple[Solution, list[np.ndarray]]:
        """The solution, and its states as (n_alpha, n_beta) matrices."""
        solution = self.lowest(hamiltonian, settings, starts)
        with self.runtime.active():
            return solution, [state.amplitudes() for state in solution.states]

    def close(self) -> None:
        """Free the tables and the runtime."""
        self._solved = self._whole = None
        self.passed.clear()
        self.runtime.close()
