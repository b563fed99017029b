"""Earlier states as a start: a result, a saved one, or this solve's own checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from fulqrum_gpu.formats.chunks import AnyChunk
from fulqrum_gpu.formats.states import Identity, SavedStates, Summary
from fulqrum_gpu.methods.problem import Problem
from fulqrum_gpu.methods.saving import holds_states, reading
from fulqrum_gpu.model.determinants import Space, same_space, strings_of
from fulqrum_gpu.model.orbsym import string_irreps
from fulqrum_gpu.operators.kinds import AnyState
from fulqrum_gpu.parallel.distribution import Sign
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.addresses import group_weights
from fulqrum_gpu.spaces.state import everyones_chunks
from fulqrum_gpu.spaces.subspace import Strings, Subspace


@dataclass(frozen=True)
class Guess:
    """States on any strings or list. `chunks(root)` gives all of one, and may be collective."""

    space: Space
    nroots: int
    chunks: Callable[[int], Iterable[AnyChunk]]
    summary: Summary | None = None  # None where nothing is known of them

    @property
    def strings(self) -> Strings:
        """Those by which the chunks are named."""
        return strings_of(self.space)

    @classmethod
    def of_saved(cls, saved: SavedStates) -> "Guess":
        """From an opened folder."""
        return cls(saved.space(), saved.nroots, saved.chunks, saved.summary)

    @classmethod
    def of_states(cls, states: Sequence[AnyState], summary: Summary) -> "Guess":
        """From states on their devices, which the ranks pass to each other when they are read."""
        storage = states[0].storage

        def chunks(root: int) -> Iterator[AnyChunk]:
            return everyones_chunks(storage.runtime.team, states[root].chunks())

        return cls(storage.subspace.space, len(states), chunks, summary)

    def require_fit(self, subspace: Subspace) -> None:
        """Refuse a guess with other orbitals or electrons."""
        theirs, ours = (
            f"({a.nelec}, {b.nelec}) electrons in {a.norb} orbitals"
            for a, b in (self.strings, subspace.strings)
        )
        if theirs != ours:
            raise ValueError(f"the guess has {theirs}, but the problem has {ours}")

    def differences(self, problem: Problem) -> list[str]:
        """What sets this guess's problem apart from the given one."""
        ours = problem.identity()
        theirs = self.summary.identity if self.summary else Identity("unknown", None, None)
        names = [f.name for f in fields(ours) if getattr(ours, f.name) != getattr(theirs, f.name)]
        if not same_space(self.space, problem.subspace.space):
            products = isinstance(self.space, tuple) and not problem.listed
            names.append("strings" if products else "determinants")
        return [name.replace("_", " ") for name in names]

    def converged_to(self, tol: float) -> bool:
        """Whether the states have converged, search and all, with residual norms below `tol`."""
        summary = self.summary
        return summary is not None and summary.converged and max(summary.residual_norms) < tol

    def sign(self, root: int) -> Sign | None:
        """That of C = sign C^T, if it is known."""
        return self.summary.signs[root] if self.summary else None

    def irrep_weights(self, root: int, subspace: Subspace) -> dict[int, float]:
        """A bound on the state's squared norm in each irrep of the subspace's labels."""
        if self.summary is not None and self.summary.orbsym == subspace.orbsym.tolist():
            return {self.summary.irreps[root]: 1.0}
        (of_alpha, alpha_groups), (of_beta, beta_groups) = (
            np.unique(string_irreps(spin.occupations(), subspace.orbsym), return_inverse=True)
            for spin in self.strings
        )
        blocks = group_weights(self.chunks(root), alpha_groups, beta_groups)
        products = of_beta[:, None] ^ of_alpha
        return {int(irrep): float(blocks[products == irrep].sum()) for irrep in np.unique(products)}


def open_checkpoint(team: Team, folder: Path, problem: Problem) -> Guess | None:
    """Collective, within `writing`. The states to resume from, if there are any yet."""
    if not holds_states(team, folder):
        return None
    with reading(team, folder) as saved:  # they outlast this, since the folder is claimed
        guess = Guess.of_saved(saved)
    differences = guess.differences(problem)
    if guess.nroots != problem.settings.nroots:
        differences.append("number of roots")
    require_no_differences(folder, differences)
    return guess


def require_no_differences(folder: Path, differences: list[str]) -> None:
    """Refuse a checkpoint of another problem."""
    if differences:
        raise ValueError(
            f"the checkpoint {folder} belongs to another problem: it differs in its "
            f"{' and '.join(differences)}. Choose another path, or start from it as a guess"
        )
