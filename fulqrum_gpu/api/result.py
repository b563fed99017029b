"""The states that a solve found, left distributed on the devices."""

import os
import warnings
from functools import cached_property
from typing import NamedTuple, Self, Unpack, cast

import numpy as np

from fulqrum_gpu.formats.states import as_folder
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.lowest import Solution
from fulqrum_gpu.methods.overlap import overlaps
from fulqrum_gpu.methods.saving import load_states, reading, save_states, writing
from fulqrum_gpu.model.checks import require_count, require_number
from fulqrum_gpu.model.natural import NaturalOrbitals, natural_orbitals
from fulqrum_gpu.operators.carryover import carried_over
from fulqrum_gpu.operators.density import Rdms, density_matrices
from fulqrum_gpu.operators.kinds import AnyState, leading_determinants, string_sizes
from fulqrum_gpu.operators.transition import transition_rdms
from fulqrum_gpu.operators.weights import occupation_products
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.list_subspace import ListSubspace

_UNLIKE_SPINS = (
    "the integrals are unrestricted: if the two spins have different orbitals, as from UHF, these "
    "are not the natural orbitals. Add the two matrices of rdms() in a common basis"
)


class Determinants(NamedTuple):
    """One entry for each determinant."""

    alpha_strings: np.ndarray
    beta_strings: np.ndarray
    amplitudes: np.ndarray


class Result:
    """What `solve` and `load_result` return. All methods are collective.

    Attributes:
        alpha_strings, beta_strings: the order of the amplitudes; of a list, the strings in it.
        energies: <H> of each root, with the constant and never with a spin penalty.
        residual_norms: of the operator that was solved, from a fresh product.
        spin_square: <S^2> of each root; NaN for unrestricted integrals.
        orbsym: the orbitals' labels in use, from 0 and multiplying by XOR.
        irreps: that of each root, in this numbering.
        converged: whether every residual norm is below the tolerance, and the search ended.
        matvecs: the products made, the checking ones included.
        solver: primme, davidson or direct.
        run_record: the settings, each choice with its reason, timings and the iterations.
    """

    def __init__(self, solution: Solution) -> None:
        """Closing the result closes the runtime of its states."""
        summary, storage = solution.summary, solution.states[0].storage
        self._states = solution.states
        self._summary = summary
        self._runtime = storage.runtime
        self._subspace = storage.subspace
        self.alpha_strings, self.beta_strings = (s.to_ints() for s in storage.subspace.strings)
        self.energies = np.array(summary.energies)
        self.residual_norms = np.array(summary.residual_norms)
        self.spin_square = np.array(summary.spin_square)
        self.orbsym = np.array(summary.orbsym, np.int64)
        self.irreps = np.array(summary.irreps, np.int64)
        self.converged = summary.converged
        self.matvecs = summary.matvecs
        self.solver = summary.solver
        self.run_record = solution.record
        self._unrotated: str | None = None  # the digest of the integrals before an optimisation

    def _warn_if_rotated_from(self, integrals: str, advice: str) -> None:
        """`integrals` is a digest."""
        if integrals == self._unrotated:
            text = "a result in optimised orbitals is being used with the orbitals before them"
            warnings.warn(f"{text}; {advice}", RuntimeWarning, stacklevel=3)

    @cached_property
    def determinants(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Of a list, each amplitude's alpha and beta string, ascending by beta and then alpha."""
        listed = isinstance(self._subspace, ListSubspace) and self._subspace.listed
        return listed.to_ints() if listed else None

    def _state(self, method: str, root: int, **arguments: object) -> AnyState:
        require_count("root", root, 0)
        self._runtime.team.require_same({method: None, "roots": root, **arguments})
        if root >= len(self.energies):
            raise ValueError(f"there is no root {root}: the result holds {len(self.energies)}")
        return self._states[root]

    def _as_guess(self, name: str = "the guess") -> Guess:
        if self._runtime.closed:
            raise ValueError(f"{name} has been closed, so its vectors are gone")
        self._runtime.require_own()
        return Guess.of_states(self._states, self._summary)

    def amplitudes(self, root: int = 0) -> np.ndarray:
        """On the host of every rank: the (n_alpha, n_beta) matrix, as PySCF lays it out.

        Of a list there is one for each of `determinants`.
        """
        with self._runtime.active():
            return self._state("amplitudes", root).amplitudes()

    def occupancies(self, root: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The mean occupation of each orbital, alpha and beta."""
        with self._runtime.active():
            of_alpha, of_beta = string_sizes(self._state("occupancies", root))
            team, (alpha, beta) = self._runtime.team, self._subspace.graphs
            return (
                occupation_products(team, alpha, of_alpha.weights, 1),
                occupation_products(team, beta, of_beta.weights, 1),
            )

    def rdms(self, root: int = 0, *, rank: int = 1, spin_summed: bool = False) -> Rdms:
        """As TileGPUResidentHamiltonian.compute_rdms."""
        with self._runtime.active():
            return density_matrices(self._state("rdms", root), rank, spin_summed)

    def transition_rdms(
        self, bra: int, ket: int, *, rank: int = 1, spin_summed: bool = False
    ) -> Rdms:
        """Between two roots of any irreps and spins, as PySCF's trans_rdm1s and trans_rdm12s.

        g[p, q] = <bra| q+ p |ket>, and G[p, q, r, s] = <bra| p+ r+ s q |ket>.

        Returns:
            For rank 1, (ga, gb); for rank 2, ((ga, gb), (Gaa, Gab, Gba, Gbb)). With `spin_summed`,
            g or (g, G). Their sign is that of the two `amplitudes`.
        """
        with self._runtime.active():
            left = self._state("transition_rdms", bra, spin_sums=bool(spin_summed))
            right = self._state("transition_rdms", ket)
            return transition_rdms(left, right, rank, spin_summed)

    def overlap(self, other: "Result") -> np.ndarray:
        """[i, j] = <root i | the other's root j>, on any strings or lists of the same orbitals."""
        with self._runtime.active():
            if not isinstance(other, Result):
                raise ValueError(
                    "overlap takes a result of solve or load_result, not "
                    f"{type(other).__name__}; a run has one as run.result"
                )
            others = other._as_guess("the other result")
            self._state("overlap", 0, others=others.nroots)
            for one, another in ((self, other), (other, self)):
                advice = "their overlap means nothing"
                one._warn_if_rotated_from(another._summary.identity.integrals, advice)
            return overlaps(self._states, others)

    def natural_orbitals(self, root: int = 0) -> NaturalOrbitals:
        """The eigenvalues of ga + gb, descending, and its eigenvectors in columns.

        Each orbital lies in one irrep of `orbsym`, and its largest coefficient is positive. The sum
        takes both spins to have the same orbitals, so unrestricted integrals give a RuntimeWarning.
        """
        with self._runtime.active():
            state = self._state("natural_orbitals", root)
            if np.isnan(self.spin_square[root]):
                warnings.warn(_UNLIKE_SPINS, RuntimeWarning, stacklevel=2)
            density = cast(np.ndarray, density_matrices(state, 1, spin_summed=True))
            return self._runtime.team.decided(lambda: natural_orbitals(density, self.orbsym))

    def leading_determinants(self, count: int = 10, root: int = 0) -> Determinants:
        """The determinants of largest magnitude, largest first."""
        with self._runtime.active():
            require_count("count", count, 1)
            state = self._state("leading_determinants", root, counts=count)
            alpha, beta, amplitudes = leading_determinants(state, count)
        return Determinants(
            self.alpha_strings[self._subspace.alpha.order[alpha]],
            self.beta_strings[self._subspace.beta.order[beta]],
            amplitudes,
        )

    def carryover_strings(self, threshold: float, root: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The alpha and beta strings of the determinants with |amplitude| >= threshold.

        Each list is ordered by the strings' weight in the state, heaviest first.
        """
        with self._runtime.active():
            require_number("threshold", threshold, 0, np.inf, open_low=False)
            state = self._state("carryover_strings", root, thresholds=threshold)
            alpha, beta = carried_over([state], threshold)
        return self.alpha_strings[alpha], self.beta_strings[beta]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `load_result` opens on any rank count and device."""
        with self._runtime.active(), writing(self._runtime.team, as_folder(path)):
            save_states(as_folder(path), self._states, self._summary)

    def close(self) -> None:
        """Free the vectors, the tables and the communicators; the attributes stay."""
        self._states = []
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Result(energies={self.energies.tolist()}, converged={self.converged})"


class EndsInResult:
    """A run of several solves, of which the last is kept."""

    result: Result

    def close(self) -> None:
        """Close the result; the attributes stay."""
        self.result.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load_result(path: str | os.PathLike[str], **operator_options: Unpack[Keywords]) -> Result:
    """Open what `Result.save` or a checkpoint wrote. Collective."""
    runtime = Runtime(operator_options)
    team = runtime.team
    with runtime.closing_on_error(), runtime.active(), reading(team, as_folder(path)) as saved:
        states = load_states(runtime, saved)
    longest = max(state.storage.dimension for state in states)
    record = states[0].storage.tiling.record() | {"amplitudes_held": longest}
    return Result(Solution(states, saved.summary, record))
