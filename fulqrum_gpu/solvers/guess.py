"""Earlier states as a start: a result, a saved one, or this solve's own checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats.states import Piece, as_folder, holds_nothing
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.solvers.result import Result
from fulqrum_gpu.solvers.storage import open_states, place_pieces, require_savable, shared_pieces

Strings = tuple[StringSet, StringSet]


@dataclass(frozen=True)
class Guess:
    strings: Strings
    nroots: int
    pieces: Callable[[int], Iterable[Piece]]
    facts: dict[str, Any]

    def differences(self, strings: Strings, problem: dict[str, Any]) -> list[str]:
        """What sets this guess's problem apart from the given one."""
        names = [
            name.replace("_", " ") for name in problem if self.facts.get(name) != problem[name]
        ]
        return names + ["strings"] * (not all(map(StringSet.same_as, self.strings, strings)))

    def blocks(self, engine: Engine, nroots: int) -> Iterator[Array]:
        """Collective. The first states on the engine's strings, one after another in one array."""
        block = engine.device.empty(engine.n_local)
        for root in range(min(self.nroots, nroots)):
            place_pieces(engine, self.strings, self.pieces(root), block)
            yield block


def open_guess(team: Team, guess: Any, strings: Strings) -> Guess:
    """Collective. `guess` is a Result, or the path of a saved one."""
    if isinstance(guess, Result):
        if guess._engine.closed:
            raise ValueError("the guess has been closed, so its vectors are gone")
        engine, vectors = guess._engine, guess._vectors
        guess = Guess(
            engine.strings, len(vectors), lambda i: shared_pieces(engine, vectors[i]), guess._facts
        )
    elif not isinstance(guess, Guess):
        saved = open_states(team, as_folder(guess))
        guess = Guess(saved.strings(), saved.nroots, saved.pieces, saved.facts)
    theirs, ours = (
        f"({a.nelec}, {b.nelec}) electrons in {a.norb} orbitals"
        for a, b in (guess.strings, strings)
    )
    if theirs != ours:
        raise ValueError(f"the guess has {theirs}, but the problem has {ours}")
    return guess


def open_checkpoint(
    team: Team, folder: Path, strings: Strings, problem: dict[str, Any], nroots: int
) -> Guess | None:
    """Collective. The states to resume from, if there are any yet."""
    if team.broadcast(holds_nothing(folder)):
        require_savable(team, folder)
        return None
    saved = open_states(team, folder)
    guess = Guess(saved.strings(), saved.nroots, saved.pieces, saved.facts)
    differences = guess.differences(strings, problem) + ["number of roots"] * (
        guess.nroots != nroots
    )
    if differences:
        raise ValueError(
            f"the checkpoint {folder} belongs to another problem: it differs in its "
            f"{' and '.join(differences)}. Choose another path, or start from it as a guess"
        )
    require_savable(team, folder)
    return guess
