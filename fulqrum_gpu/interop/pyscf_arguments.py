"""Reading the arguments that PySCF gives a CI solver."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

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

_SIGMA = {0, 5}  # A1g and A1u, of which no state with angular momentum can be made


class Symmetry(NamedTuple):
    """PySCF's irrep numbers of the orbitals, and of the state if it is given."""

    orbsym: Labels
    wfnsym: int | None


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
    if irreps.shape != (norb,) or irreps.dtype.kind not in "iu" or irreps.min() < 0:
        raise ValueError(f"orbsym must hold PySCF's irrep number for each of {norb} orbitals")
    linear = group in ("Dooh", "Coov") or getattr(orbsym, "degen_mapping", None) is not None
    if irreps.max() > 7 or (linear and not set(irreps.tolist()) <= _SIGMA):
        raise ValueError(
            "the groups Dooh, Coov and SO3 are not supported, only D2h and its subgroups: build "
            "the molecule with symmetry='D2h' or 'C2v'"
        )
    if isinstance(wfnsym, str):
        if group is None:
            raise ValueError(
                f"the name wfnsym={wfnsym!r} needs the point group: use FCISolver(mol)"
            )
        try:
            wfnsym = symm.irrep_name2id(group, wfnsym)
        except (KeyError, RuntimeError):
            raise ValueError(f"wfnsym={wfnsym!r} is not an irrep of {group}") from None
    if wfnsym is not None and not (is_integer(wfnsym) and 0 <= wfnsym <= 7):
        raise ValueError(f"wfnsym={wfnsym!r} is not an irrep of D2h or of a subgroup")
    return Symmetry(irreps.astype(np.int64), None if wfnsym is None else int(wfnsym))
