"""Where a selected CI begins: at strings of its own, at given ones, or at its checkpoint."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fulqrum_gpu.formats.history import History
from fulqrum_gpu.log import log
from fulqrum_gpu.methods.guess import Guess, require_no_differences
from fulqrum_gpu.methods.leading import Wanted, starting_strings
from fulqrum_gpu.methods.penalty import Penalty
from fulqrum_gpu.methods.problem import pose
from fulqrum_gpu.methods.saving import holds_states, reading
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.methods.symmetry import choose_symmetry
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.strings import as_string_set, both_spins, union
from fulqrum_gpu.model.subspace import resolve_strings
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.subspace import Strings, Subspace
from fulqrum_gpu.tables.workers import limiting_blas

START_STRINGS = 48
#: Further roots that are followed at first. A small subspace can put states in the wrong order.
RIVALS = 3
_RESIDUAL = 0.01  # times the root of the accuracy: the largest residual norm that cannot harm it


@dataclass(frozen=True)
class Opening:
    """The first step to be made, and what holds for all.

    Attributes:
        settings: with a tolerance that suits the accuracy, and fixed labels if they name an irrep.
        paired: whether one list of strings serves both spins.
        own: its own start, where that is still to join given strings.
        roots: with the rivals.
        history: after a resume it has this step already.
    """

    settings: Settings
    penalty: Penalty | None
    paired: bool
    strings: Strings
    own: Strings | None
    guess: Guess | None
    roots: int
    history: History


def open_selection(
    runtime: Runtime,
    hamiltonian: MolecularHamiltonian,
    given: Strings | None,
    settings: Settings,
    guess: Guess | None,
    accuracy: float,
    most: int,
) -> Opening:
    """Collective. `most` limits the strings of a spin."""
    history = History(given and _digest(given), [])
    if given is None and guess is not None:
        given = resolve_strings(hamiltonian, *guess.strings)
    nelec = (given[0].nelec, given[1].nelec) if given else hamiltonian.nelec
    if nelec is None:
        raise ValueError(
            "selected CI needs the electron counts, and the integrals came without valid ones: "
            "pass nelec=(n_alpha, n_beta) with the integrals (--nelec NA,NB), or give strings"
        )
    norb, team = hamiltonian.norb, runtime.team
    settings.check(math.comb(norb, nelec[0]) * math.comb(norb, nelec[1]))
    settings = replace(settings, tol=min(settings.tol, _RESIDUAL * math.sqrt(accuracy)))
    penalty = None
    if settings.spin_sq is not None:
        penalty = Penalty.checked(settings.spin_sq, settings.spin_shift, hamiltonian, nelec)
    alpha, beta = (as_string_set([(1 << n) - 1], norb) for n in nelec)
    threshold = runtime.options.config.symmetry_threshold
    symmetry = choose_symmetry(hamiltonian, given or (alpha, beta), settings, threshold)
    if symmetry.irrep is not None:  # labels that are found could otherwise change with the strings
        orbsym = symmetry.orbsym.tolist()
        settings = replace(settings, irrep=symmetry.irrep, orbsym=orbsym, orbsym_checked=True)

    paired, roots = hamiltonian.restricted and nelec[0] == nelec[1], settings.nroots + RIVALS
    wanted = Wanted(nelec, symmetry.orbsym, symmetry.irrep, settings.spin_sq, roots)
    size = min(START_STRINGS, most // 8)
    with limiting_blas(1):
        start = hamiltonian, wanted, size, most, paired, runtime.workers
        lists = team.broadcast(None if team.rank else starting_strings(*start))
    if not lists[0]:
        raise ValueError(_none_found(symmetry.named(symmetry.irrep or 0), symmetry.orbsym, most))
    own = both_spins(as_string_set(lists[0], norb), as_string_set(lists[1], norb))
    opening = Opening(settings, penalty, paired, own, None, guess, roots, history)
    if given is None:
        return opening
    subspace = Subspace(given, symmetry.orbsym, runtime.workers)
    if subspace.pattern(symmetry.irrep, None).dimension >= settings.nroots:
        return replace(opening, strings=given, own=own)
    return replace(opening, strings=both_spins(*map(union, given, own)))


def _none_found(irrep: str, orbsym: np.ndarray, most: int) -> str:
    if most == 1:
        return "the states asked for have no determinant on one string: raise max_strings"
    return (
        f"no determinant of {irrep} and the spin asked for was found, with orbsym={orbsym.tolist()}"
    )


def _digest(strings: Strings) -> str:
    return hashlib.sha256(b"/".join(spin.words.tobytes() for spin in strings)).hexdigest()


def resumed(
    runtime: Runtime, hamiltonian: MolecularHamiltonian, opening: Opening, folder: Path
) -> Opening:
    """Collective, within `writing`. At the checkpoint's last step, if it has one yet."""
    team = runtime.team
    if not holds_states(team, folder):
        return opening
    with reading(team, folder) as saved:  # they outlast this, since the folder is claimed
        guess = Guess.of_saved(saved)
    if saved.selection is None:
        raise ValueError(
            f"{folder} holds saved states, and no checkpoint of a selected CI. Choose another "
            "path, or start from it as a guess"
        )
    history = History.of_json(saved.selection)
    differences = ["orbitals or electrons"]
    if [(s.norb, s.nelec) for s in guess.strings] == [(s.norb, s.nelec) for s in opening.strings]:
        threshold, settings = runtime.options.config.symmetry_threshold, opening.settings
        # On strings that are sure to have the irrep; theirs may differ, and do not count.
        problem = pose(
            hamiltonian, opening.strings, replace(settings, nroots=1), threshold, runtime.workers
        )
        differences = [name for name in guess.differences(problem) if name != "strings"]
    if len(history.steps[-1].pt2) != opening.settings.nroots:
        differences.append("number of roots")
    if history.start != opening.history.start:
        differences.append("starting strings")
    require_no_differences(folder, differences)
    if team.rank == 0:
        log.info("resuming from %s, at step %d", folder, len(history.steps))
    own = opening.own if len(history.steps) == 1 else None
    return replace(
        opening, strings=guess.strings, own=own, guess=guess, roots=guess.nroots, history=history
    )
