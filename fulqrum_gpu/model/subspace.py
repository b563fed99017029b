"""Choosing the alpha and beta strings whose product spans the subspace, or its list."""

import math
import warnings
from collections.abc import Sized

from fulqrum_gpu.model.determinants import DeterminantList, as_determinants
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.memory import NoHostRoom
from fulqrum_gpu.model.strings import StringSet, all_strings, as_string_set, both_spins

# One vector of this length takes 80 TB, and a solver needs several.
MAX_FULL_CI_DETERMINANTS = 10**13
_MANY_REPEATS = 0.1  # of each of two lists that may be meant as pairs
INSTEAD_OF_FULL_CI = (
    "in place of full CI, grow the strings and extrapolate (selected_ci, --select), or give "
    "selected strings (alpha_strs, --alpha-dets or --counts)"
)


def resolve_strings(
    hamiltonian: MolecularHamiltonian, alpha_strs: object = None, beta_strs: object = None
) -> tuple[StringSet, StringSet]:
    """Return the checked (alpha, beta) strings; one object twice when they are equal.

    No strings means full CI, and no beta strings means the alpha ones.
    """
    if alpha_strs is None:
        if beta_strs is not None:
            raise ValueError(
                "beta strings were given without alpha strings (alpha_strs, --alpha-dets)"
            )
        return _full_ci(hamiltonian)
    alpha = as_string_set(alpha_strs, hamiltonian.norb, name="alpha")
    nelec = hamiltonian.nelec
    if beta_strs is None and nelec is not None and nelec[0] != nelec[1]:
        raise ValueError(
            f"the integrals are for the open shell nelec={nelec}, so the alpha strings cannot "
            "serve both spins: give beta strings (beta_strs, --beta-dets), or change nelec "
            "(--nelec)"
        )
    if beta_strs is None or beta_strs is alpha_strs:
        beta = alpha
    else:
        beta = as_string_set(beta_strs, hamiltonian.norb, name="beta")
        _hint_if_paired((alpha_strs, beta_strs), (alpha, beta))
    hamiltonian.check_electrons(alpha.nelec, beta.nelec)
    return both_spins(alpha, beta)


def resolve_determinants(hamiltonian: MolecularHamiltonian, given: object) -> DeterminantList:
    """Return the checked list of (alpha strings, beta strings)."""
    listed = as_determinants(given, hamiltonian.norb)
    hamiltonian.check_electrons(*(spin.nelec for spin in listed.strings))
    return listed


def _hint_if_paired(given: tuple[object, object], distinct: tuple[StringSet, StringSet]) -> None:
    lengths = {len(strings) if isinstance(strings, Sized) else -1 for strings in given}
    count = lengths.pop()
    if not lengths and max(map(len, distinct)) <= (1 - _MANY_REPEATS) * count:
        warnings.warn(
            f"the alpha and the beta list both have {count:,} strings, with many repeats, and all "
            f"{len(distinct[0]) * len(distinct[1]):,} determinants of their product are taken. If "
            "they are paired one by one, pass determinants=(alpha, beta) (--dets)",
            stacklevel=2,
        )


def _full_ci(hamiltonian: MolecularHamiltonian) -> tuple[StringSet, StringSet]:
    if hamiltonian.nelec is None:
        raise ValueError(
            "full CI needs the electron counts, and the integrals came without valid ones: pass "
            "nelec=(n_alpha, n_beta) with the integrals (--nelec NA,NB), or give strings"
        )
    return full_ci_strings(hamiltonian.norb, hamiltonian.nelec)


def full_ci_strings(norb: int, nelec: tuple[int, int]) -> tuple[StringSet, StringSet]:
    """Return every alpha and every beta string, unless there are too many determinants."""
    n_alpha, n_beta = nelec
    dimension = math.comb(norb, n_alpha) * math.comb(norb, n_beta)
    if dimension > MAX_FULL_CI_DETERMINANTS:
        raise ValueError(
            f"full CI of ({n_alpha}, {n_beta}) electrons in {norb} orbitals has {dimension:.3g} "
            f"determinants and cannot fit in memory (the limit is {MAX_FULL_CI_DETERMINANTS:.0e}); "
            f"{INSTEAD_OF_FULL_CI}"
        )
    try:
        alpha = all_strings(norb, n_alpha)
        return alpha, alpha if n_alpha == n_beta else all_strings(norb, n_beta)
    except NoHostRoom as error:
        raise NoHostRoom(f"{error}; {INSTEAD_OF_FULL_CI}") from None
