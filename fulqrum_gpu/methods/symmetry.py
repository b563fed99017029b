"""The spatial symmetry that a solve uses: the orbitals' labels, and the irrep asked for."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.checks import is_integer, require_count, require_counts
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.model.strings import as_string_set
from fulqrum_gpu.spaces.subspace import Strings
from fulqrum_gpu.tables.symmetry import find_irreps, generators, most_even_labels

_MOST_GENERATORS = 6  # each irrep is a sector or two to be searched
_LABEL_BITS = 62
_NOISE = 1e-6  # a forbidden integral up to this size may be rounding


class Symmetry(NamedTuple):
    """`orbsym` makes the blocks. `found` is all that the integrals have, which may be more."""

    orbsym: Labels
    found: Labels
    irrep: int | None
    reason: str
    first: int = 0  # the number from which the user's file counts these labels
    merged: int = 1  # the irreps that each label stands for

    def without_blocks(self) -> "Symmetry":
        """With one label for all."""
        merged = 2 ** len(generators(self.orbsym))
        return Symmetry(0 * self.orbsym, self.found, None, "the irreps are merged", merged=merged)

    def named(self, irrep: int) -> str:
        """An irrep for a message, with the file's number if that is another."""
        in_file = f" (the file's {irrep + self.first})" if self.first else ""
        return f"irrep {irrep}{in_file}"


def choose_symmetry(
    hamiltonian: MolecularHamiltonian, strings: Strings, settings: Settings, threshold: float
) -> Symmetry:
    """The labels given, else the file's, else those found from the integrals."""
    found = find_irreps(hamiltonian, threshold)
    of_file, first = hamiltonian._usable_orbsym(threshold), 0
    numbered = is_integer(settings.irrep)
    if settings.orbsym is not None:
        orbsym, reason = _checked_orbsym(settings.orbsym, hamiltonian.norb), "orbsym was given"
        if not settings.orbsym_checked:
            _require_obeyed(hamiltonian, orbsym, threshold)
            if numbered and orbsym[0] == 1:
                _warn_if_ambiguous(hamiltonian, orbsym, 0, threshold)
    elif of_file is not None and (numbered or len(generators(of_file)) <= _MOST_GENERATORS):
        orbsym = _checked_orbsym(of_file, hamiltonian.norb)
        first = hamiltonian._file_numbering(threshold) or 0
        reason = "the file's ORBSYM" + (" minus 1" if first else "")
        if numbered and orbsym[0] != 0:
            _warn_if_ambiguous(hamiltonian, orbsym + first, first, threshold)
    elif hamiltonian.orbsym is not None and numbered:
        # The irrep is in the file's numbering, so no other labels may stand in.
        raise ValueError(_misfit(hamiltonian, hamiltonian.orbsym, threshold))
    else:
        orbsym = most_even_labels(found, [spin.occupations() for spin in strings])
        reason = "found from the integrals"
        if of_file is None and hamiltonian._file_orbsym is not None:
            reason += f"; of the file's ORBSYM, {fault_of_file_orbsym(hamiltonian)}"
            if numbered and orbsym.any():
                _warn(f"irrep is taken in the numbering of orbsym={orbsym.tolist()} ({reason})")
    return Symmetry(orbsym, found, _checked_irrep(settings.irrep, orbsym, strings), reason, first)


def fault_of_file_orbsym(hamiltonian: MolecularHamiltonian) -> str:
    """Why a file's ORBSYM is not used."""
    labels = hamiltonian._file_orbsym
    if labels is None:
        return "there is none with a label for each orbital"
    if len(set(labels)) == 1:
        return "the labels are all alike"
    largest = hamiltonian._forbidden(np.array(labels) - min(1, *labels))
    noise = " (if that is noise, set FQ_SYMMETRY_THRESHOLD above it)" if largest <= _NOISE else ""
    return f"the labels forbid an integral of {largest:.2g} hartree{noise}"


def _warn_if_ambiguous(
    hamiltonian: MolecularHamiltonian, labels: Labels, first: int, threshold: float
) -> None:
    """Labels without a 0 can fit the integrals whether they count from 0 or from 1.

    Callers ask only if their reading is in doubt: the first orbital is mostly totally symmetric.
    """
    other = labels - (1 - first)
    if labels.min() > 0 and hamiltonian._forbidden(other) <= hamiltonian._negligible(threshold):
        _warn(
            f"the labels {labels.tolist()} are taken to count from {first}, but fit the integrals "
            f"from {1 - first} too, and then irrep names another symmetry"
        )


def _warn(doubt: str) -> None:
    warnings.warn(f"{doubt}. A determinant as irrep needs no numbering", stacklevel=2)


def _checked_orbsym(given: object, norb: int) -> Labels:
    labels = require_counts("orbsym", given, 0)
    if len(labels) != norb:
        raise ValueError(f"orbsym has {len(labels)} labels, but there are {norb} orbitals")
    if max(labels).bit_length() > _LABEL_BITS:
        raise ValueError(f"the labels of orbsym must be below 2^{_LABEL_BITS}; got {max(labels)}")
    orbsym = np.array(labels, np.int64)
    if (count := len(generators(orbsym))) > _MOST_GENERATORS:
        raise ValueError(
            f"orbsym makes a group of {2**count} irreps, and the limit is {2**_MOST_GENERATORS}; "
            "keep fewer of its bits"
        )
    return orbsym


def _require_obeyed(hamiltonian: MolecularHamiltonian, orbsym: Labels, threshold: float) -> None:
    if hamiltonian._forbidden(orbsym) > hamiltonian._negligible(threshold):
        raise ValueError(_misfit(hamiltonian, orbsym, threshold))


def _misfit(hamiltonian: MolecularHamiltonian, orbsym: Labels, threshold: float) -> str:
    largest, negligible = hamiltonian._forbidden(orbsym), hamiltonian._negligible(threshold)
    advice = "Labels count from 0, and multiply by XOR"
    if orbsym.min() > 0 and hamiltonian._forbidden(orbsym - 1) <= negligible:
        advice = "These labels count from 1, as a file's ORBSYM does; subtract 1"
    elif orbsym.max() >= 10 and hamiltonian._forbidden(orbsym % 10) <= negligible:
        advice = "These are PySCF's labels for a linear molecule; pass orbsym % 10"
    elif largest <= _NOISE:
        advice = "If that is noise, raise symmetry_threshold (FQ_SYMMETRY_THRESHOLD) above it"
    return (
        f"orbsym={orbsym.tolist()} does not fit the integrals: it forbids one of "
        f"{largest:.2g} hartree. {advice}"
    )


def _checked_irrep(irrep: object, orbsym: Labels, strings: Strings) -> int | None:
    if irrep is None:
        return None
    if is_integer(irrep):
        return require_count("irrep", irrep, 0)
    halves = irrep.tolist() if isinstance(irrep, np.ndarray) else irrep
    if isinstance(halves, str | bytes) or not isinstance(halves, Sequence) or len(halves) != 2:
        raise ValueError(
            "irrep must be a whole number in the numbering of orbsym, or a determinant as "
            f"(alpha string, beta string); got {irrep!r}"
        )
    product = 0
    for spin, half, own in zip(("alpha", "beta"), halves, strings, strict=True):
        string = as_string_set([half], own.norb, name=f"irrep's {spin}")
        if string.nelec != own.nelec:
            raise ValueError(
                f"the determinant given as irrep has {string.nelec} {spin} electrons, but the "
                f"strings have {own.nelec}"
            )
        product ^= int(string_irreps(string.occupations(), orbsym)[0])
    return product
