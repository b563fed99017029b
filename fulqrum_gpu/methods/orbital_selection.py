"""Orbitals for a selected CI, from small subspaces that are selected and optimised in turn."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.log import hushed
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.opening import open_selection
from fulqrum_gpu.methods.orbitals import Cycle, OrbitalAim, OrbitalOptimisation, Report
from fulqrum_gpu.methods.selection import Aim, Selection
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import Floats
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.subspace import Strings

PILOT_STRINGS = 1000  # of a spin, at the most, unless more were given
_ROUNDS = 3
_GAIN_SHARE = 0.02  # of the accuracy: a cycle that gains less is the last of its round


class Piloted(NamedTuple):
    """`settings` keep the numbering of the irreps. `cycles` are those of all rounds."""

    rotation: Floats
    hamiltonian: MolecularHamiltonian
    settings: Settings
    cycles: list[Cycle]


def pilot_orbitals(
    runtime: Runtime,
    hamiltonian: MolecularHamiltonian,
    start: tuple[Strings | None, Guess | None],
    settings: Settings,
    aims: tuple[Aim, OrbitalAim],
    report: Report,
) -> Piloted:
    """Collective. The rounds end with the first whose rotation gains less than the accuracy."""
    (strings, guess), (aim, orbital_aim) = start, aims
    orbital_aim = replace(orbital_aim, least_gain=_GAIN_SHARE * aim.accuracy)
    given = strings or (guess.strings if guess else ())
    aim = replace(aim, max_strings=min(aim.most, max([PILOT_STRINGS, *map(len, given)])))
    rotation, rotated = np.eye(hamiltonian.norb), hamiltonian
    cycles: list[Cycle] = []
    for _ in range(_ROUNDS):
        with hushed(True):
            opening = open_selection(
                runtime, rotated, strings, settings, guess, aim.accuracy, aim.most
            )
            solution = Selection(runtime, rotated, opening, aim, None, _unheard).run().solution
        strings = solution.states[0].storage.subspace.strings
        guess = Guess.of_states(solution.states, solution.summary)
        found = OrbitalOptimisation(runtime, rotated, strings, settings, orbital_aim).run(
            guess, report
        )
        solution, rotated = found.solution, found.hamiltonian
        guess = Guess.of_states(solution.states, solution.summary.as_foreign())
        settings = replace(settings, orbsym=solution.summary.orbsym, orbsym_checked=True)
        rotation = runtime.team.agreed(rotation @ found.rotation)
        cycles += found.cycles
        if found.cycles[0].energy - found.cycles[-1].energy < aim.accuracy:
            break
    return Piloted(rotation, rotated, settings, cycles)


def _unheard(*_: object) -> None:
    """A pilot's steps are not the user's."""
