"""Reading the arguments that PySCF gives a CI solver."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pyscf import gto, symm

from fulqrum_gpu.model.checks import checked_nelec, is_integer
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.model.strings import as_string_set, both_spins
from fulqrum_gpu.model.subspace import full_ci_strings
from fulqrum_gpu.spaces.subspace import Strings

#: The electrons in all, or (n_alpha, n_beta).
Nelec = int | Sequence[int]
States = np.ndarray | Sequence[ArrayLike]
#: None, one state, several, or a function that gives them.
Ci0 = States | Callable[[], States] | None

_LINEAR = ("Dooh", "Coov")
_NAMES = {
    "Dooh": "A1g, A2u, E1ux, E2gy, ...",
    "Coov": "A1, A2, E1x, E2y, ...",
    "SO3": "s+0, p-1, d+2, ...",
}


class Symmetry(NamedTuple):
    """PySCF's irrep numbers of the orbitals, and of the state if it is given.

    Their units are irreps of D2h. Beside that a state has a fixed L_z^2 if the kind is "linear",
    and a fixed L^2 as well if it is "atom".
    """

    orbsym: Labels
    wfnsym: int | None
    kind: Literal["abelian", "linear", "atom"]


def electron_counts(nelec: Nelec, spin: int | None) -> tuple[int, int]:
    """A solver's `spin`, n_alpha - n_beta, overrides the split in `nelec`."""
    if spin is None and not is_integer(nelec):
        n_alpha, n_beta = np.ravel(nelec)[:2]
        return int(n_alpha), int(n_beta)
    total = int(np.sum(nelec))
    spin = total % 2 if spin is None else spin
    if (total + spin) % 2:
        raise ValueError(f"{total} electrons cannot have spin={spin}, which is n_alpha - n_beta")
    return (total + spin) // 2, (total - spin) // 2


def checked_strings(given: tuple[object, object], norb: int, counts: tuple[int, int]) -> Strings:
    """Refuse strings that do not fit the active space, in the words of a PySCF script."""
    if given[0] is None:
        if given[1] is not None:
            raise ValueError("beta_strs was given without alpha_strs")
        return full_ci_strings(norb, checked_nelec(counts, norb))
    alpha = as_string_set(given[0], norb, name="alpha")
    beta = alpha if given[1] is None else as_string_set(given[1], norb, name="beta")
    if (alpha.nelec, beta.nelec) != counts:
        raise ValueError(
            f"the strings have {alpha.nelec} alpha and {beta.nelec} beta electrons, but the active "
            f"space has {counts}: check nelecas and the solver's spin. An open shell needs "
            "beta_strs as well as alpha_strs"
        )
    return both_spins(alpha, beta)


def starting_states(ci0: Ci0, dimension: int) -> list[ArrayLike]:
    """The states of `ci0`, one by one."""
    ci0 = ci0() if callable(ci0) else ci0
    if ci0 is None:
        return []
    if isinstance(ci0, np.ndarray) and ci0.size > dimension and ci0[0].size == dimension:
        return list(ci0)
    return [ci0] if isinstance(ci0, np.ndarray) else list(ci0)


def checked_symmetry(
    orbsym: Sequence[int] | None, wfnsym: int | str | None, norb: int, mol: gto.Mole | None
) -> Symmetry | None:
    """None without symmetry."""
    if orbsym is None or len(orbsym) == 0:
        if wfnsym is not None:
            raise ValueError(
                f"wfnsym={wfnsym!r} needs the orbitals' irreps: build the molecule with symmetry, "
                "or set fcisolver.orbsym"
            )
        return None
    irreps, group = np.asarray(orbsym), getattr(mol, "groupname", None)
    if irreps.shape != (norb,) or irreps.dtype.kind not in "iu" or not _are_irreps(irreps):
        raise ValueError(f"orbsym must hold PySCF's irrep number for each of {norb} orbitals")
    number = None if wfnsym is None else _irrep_number(wfnsym, group)
    irreps, largest = irreps.astype(np.int64), max(irreps.max(), number or 0)
    if group == "SO3" or (group is None and largest >= 100):
        # CASCI gives an atom the irrep of its determinant in D2h, as a number below 8.
        named = isinstance(wfnsym, str) or (number or 0) >= 100
        if not named and (number or 0) > 7:
            raise ValueError(f"wfnsym={wfnsym!r} is not an irrep of SO3 or of D2h")
        return Symmetry(irreps, number, "atom" if named else "abelian")
    paired = getattr(orbsym, "degen_mapping", None) is not None
    linear = group in _LINEAR or (group is None and (paired or largest >= 10))
    if (number or 0) > (99 if linear else 7):
        raise ValueError(f"wfnsym={wfnsym!r} is not an irrep of {group or 'a linear molecule'}")
    return Symmetry(irreps, number, "linear" if linear else "abelian")


def _are_irreps(numbers: np.ndarray) -> bool:
    return bool(np.all((numbers >= 0) & (numbers % 10 < 8)))


def _irrep_number(wfnsym: int | str, group: str | None) -> int:
    if not isinstance(wfnsym, str):
        if not (is_integer(wfnsym) and _are_irreps(np.array(wfnsym))):
            raise ValueError(f"wfnsym={wfnsym!r} is not one of PySCF's irrep numbers")
        return int(wfnsym)
    if group is None:
        raise ValueError(f"the name wfnsym={wfnsym!r} needs the point group: use FCISolver(mol)")
    try:
        return int(symm.irrep_name2id(group, wfnsym))
    except (LookupError, RuntimeError, ValueError):
        names = _NAMES.get(group) or ", ".join(symm.param.IRREP_ID_TABLE.get(group, ()))
        raise ValueError(f"wfnsym={wfnsym!r} is not an irrep of {group} ({names})") from None
