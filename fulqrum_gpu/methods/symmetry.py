"""The spatial symmetry that a solve uses: the orbitals' labels, and the irrep asked for."""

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


class Symmetry(NamedTuple):
    """`orbsym` makes the blocks. `found` is all that the integrals have, which may be more."""

    orbsym: Labels
    found: Labels
    irrep: int | None
    reason: str


def choose_symmetry(
    hamiltonian: MolecularHamiltonian, strings: Strings, settings: Settings, threshold: float
) -> Symmetry:
    """The labels given, else the file's, else those found from the integrals."""
    found = find_irreps(hamiltonian, threshold)
    of_file = hamiltonian._usable_orbsym(threshold)
    if settings.orbsym is not None:
        orbsym, reason = _checked_orbsym(settings.orbsym, hamiltonian.norb), "orbsym was given"
        if not settings.orbsym_checked:
            _require_obeyed(hamiltonian, orbsym, threshold)
    elif of_file is not None and len(generators(of_file)) <= _MOST_GENERATORS:
        orbsym, reason = of_file, "the file's ORBSYM"
    elif hamiltonian.orbsym is not None and is_integer(settings.irrep):
        # The irrep is in the file's numbering, so no other labels may stand in.
        orbsym, reason = _checked_orbsym(hamiltonian.orbsym, hamiltonian.norb), "the file's ORBSYM"
        _require_obeyed(hamiltonian, orbsym, threshold)
    else:
        orbsym = most_even_labels(found, [spin.occupations() for spin in strings])
        reason = "found from the integrals"
    return Symmetry(orbsym, found, _checked_irrep(settings.irrep, orbsym, strings), reason)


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
    largest, negligible = hamiltonian._forbidden(orbsym), hamiltonian._negligible(threshold)
    if largest <= negligible:
        return
    advice = "Labels count from 0, and multiply by XOR"
    if orbsym.min() > 0 and hamiltonian._forbidden(orbsym - 1) <= negligible:
        advice = "These labels count from 1, as a file's ORBSYM does; subtract 1"
    elif largest <= 1e-6:
        advice = "If that is noise, raise symmetry_threshold (FQ_SYMMETRY_THRESHOLD) above it"
    raise ValueError(
        f"orbsym={orbsym.tolist()} does not fit the integrals: one that it forbids is "
        f"{largest:.2g}. {advice}"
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
