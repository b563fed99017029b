"""Integrals and strings from a `fulqrum.SubspaceHamiltonian`, without importing fulqrum."""

from typing import Any, Protocol, cast

import numpy as np

from fulqrum_gpu.formats.ffsim import from_ffsim
from fulqrum_gpu.formats.fulqrum_terms import NEGLIGIBLE, Polynomial, qubits_of
from fulqrum_gpu.model.checks import checked_norb
from fulqrum_gpu.model.determinants import DeterminantList, Space, require_few
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import Floats
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.model.subspace import resolve_determinants, resolve_strings
from fulqrum_gpu.model.words import bits_from_text, words_from_bits

_ARRAYS = 10  # of four indices, at the peak of a conversion
_AT_ONCE = 1 << 16  # determinants that are held as text


class _Holder(Protocol):
    """What a fulqrum SubspaceHamiltonian tells of its subspace."""

    shape: tuple[int, int]

    def get_n_th_bitstring(self, n: int, /) -> str: ...


class _NoProduct(ValueError):
    """A fulqrum subspace is a plain list."""


def is_fulqrum(hsub: Any) -> bool:
    return all(hasattr(hsub, name) for name in ("diag_H", "off_H", "const_energy"))


def as_problem(
    hsub: object, alpha_strs: object, beta_strs: object
) -> tuple[MolecularHamiltonian, tuple[StringSet, StringSet]]:
    """The integrals and the checked strings. Given no strings, a fulqrum `hsub` gives its own."""
    hamiltonian = as_hamiltonian(hsub)
    if alpha_strs is None and beta_strs is None and is_fulqrum(hsub):
        try:
            alpha_strs, beta_strs = _held_strings(hsub, hamiltonian.norb)
        except _NoProduct as refusal:
            raise ValueError(*refusal.args) from None
    return hamiltonian, resolve_strings(hamiltonian, alpha_strs, beta_strs)


def as_solvable(
    hsub: object, alpha_strs: object, beta_strs: object, determinants: object
) -> tuple[MolecularHamiltonian, Space]:
    """The same for a solve, which also takes a list of determinants, or that of `hsub`."""
    strings_given = alpha_strs is not None or beta_strs is not None
    if determinants is not None and strings_given:
        raise ValueError(
            "both strings (alpha_strs, beta_strs) and determinants were given; strings span their "
            "whole product, and determinants are a list, so give one or the other"
        )
    hamiltonian = as_hamiltonian(hsub)
    if determinants is not None:
        return hamiltonian, resolve_determinants(hamiltonian, determinants)
    if not strings_given and is_fulqrum(hsub):
        try:
            alpha_strs, beta_strs = _held_strings(hsub, hamiltonian.norb)
        except _NoProduct:
            return hamiltonian, _held_determinants(cast(_Holder, hsub), hamiltonian)
    return hamiltonian, resolve_strings(hamiltonian, alpha_strs, beta_strs)


def _is_qubit_operator(operator: object) -> bool:
    return type(operator).__name__ == "QubitOperator" and hasattr(operator, "to_dict")


def as_hamiltonian(hsub: Any) -> MolecularHamiltonian:
    """The integrals of `hsub`, with as much symmetry as its operator has."""
    if isinstance(hsub, MolecularHamiltonian):
        return hsub
    if (converted := from_ffsim(hsub)) is not None:
        return converted
    if not (is_fulqrum(hsub) or _is_qubit_operator(hsub)):
        method = "to_molecular_hamiltonian"
        hint = f"; pass what its {method}() returns" if hasattr(hsub, method) else ""
        raise ValueError(
            "expected a MolecularHamiltonian, ours or ffsim's, or a fulqrum SubspaceHamiltonian or "
            f"QubitOperator, not {type(hsub).__name__}{hint}"
        )
    parts = (hsub.diag_H, hsub.off_H) if is_fulqrum(hsub) else (hsub,)
    width = max(part.width for part in parts)
    if width % 2:
        raise ValueError(f"the fulqrum operator has {width} qubits, so not two for each orbital")
    polynomial = Polynomial(checked_norb(width // 2))
    require_host_bytes(_ARRAYS * 8 * polynomial.norb**4, f"the integrals of {width} qubits")
    constant = complex(hsub.const_energy if is_fulqrum(hsub) else 0.0)
    polynomial.add([("", [], (constant.real, constant.imag))])
    for part in parts:
        polynomial.add(part.to_dict()["terms"])
    return _most_symmetric(*_coefficients(polynomial))


def _coefficients(polynomial: Polynomial) -> tuple[float, Floats, Floats, Floats]:
    """The constant, h of each spin, (pq|rs) - (ps|rq) of each spin, and the mixed (pq|rs)."""
    m, constant = polynomial.norb, 0.0
    h1, same, mixed = np.zeros((2, m, m)), np.zeros((2, m, m, m, m)), np.zeros((m, m, m, m))
    for (up, down, counted), weight in polynomial.checked():
        moves = [*zip(qubits_of(up), qubits_of(down), strict=True)]
        moves += [(qubit, qubit) for qubit in qubits_of(counted)]
        places = sorted((p // m, p % m, q % m) for p, q in moves)
        if not places:
            constant += weight
        elif len(places) == 1:
            h1[places[0]] = weight
        else:
            (spin, p, q), (other, r, s) = places
            if spin != other:
                mixed[p, q, r, s] = weight
            else:
                same[spin, p, q, r, s] = same[spin, r, s, p, q] = weight
                same[spin, p, s, r, q] = same[spin, r, q, p, s] = -weight
    return constant, h1, same, mixed


def _equal(first: Floats, second: Floats) -> bool:
    return bool(np.abs(first - second).max() <= NEGLIGIBLE)


def _antisymmetrised(eri: Floats) -> Floats:
    return eri - eri.transpose(0, 3, 2, 1)


def _eightfold(eri: Floats) -> bool:
    return _equal(eri, eri.transpose(1, 0, 2, 3)) and _equal(eri, eri.transpose(0, 1, 3, 2))


def _most_symmetric(
    constant: float, h1: Floats, same: Floats, mixed: Floats
) -> MolecularHamiltonian:
    """The operator fixes only the antisymmetrised same-spin integrals, which leaves a choice."""
    one = (h1[0] + h1[1]) / 2 if _equal(h1[0], h1[1]) else h1
    eri: Any
    if _equal(mixed, mixed.transpose(2, 3, 0, 1)) and _equal(same, _antisymmetrised(mixed)):
        eri = (mixed + mixed.transpose(2, 3, 0, 1)) / 2
        eightfold = _eightfold(eri)
    else:
        # If 8-fold integrals exist, these are they, less a part that the operator does not see.
        aa, bb = ((w + w.transpose(1, 0, 2, 3)) / 3 for w in same)
        eightfold = _eightfold(mixed) and all(
            _eightfold(g) and _equal(_antisymmetrised(g), w)
            for g, w in zip((aa, bb), same, strict=True)
        )
        eri = (aa, mixed, bb) if eightfold else (same[0] / 2, mixed, same[1] / 2)
    return MolecularHamiltonian(one, eri, constant, symmetry=8 if eightfold else 4)


def _held_strings(hsub: Any, norb: int) -> tuple[list[str], list[str]]:
    """Every determinant is compared with the product, so that the vector order is fulqrum's."""
    size, bits = hsub.shape[0], hsub.get_n_th_bitstring
    if size == 0:
        raise ValueError(
            "the fulqrum SubspaceHamiltonian holds no subspace; give the alpha and beta strings"
        )
    first, alpha = bits(0)[:norb], list[str]()
    while len(alpha) < size and (text := bits(len(alpha)))[:norb] == first:
        alpha.append(text[norb:])
    beta = [bits(start)[:norb] for start in range(0, size, len(alpha))]
    for row, left in enumerate(beta):
        places = range(size)[row * len(alpha) : (row + 1) * len(alpha)]
        if list(map(bits, places)) != [left + right for right in alpha]:
            raise _NoProduct(
                "the fulqrum subspace is not a product of alpha and beta half strings: the beta "
                f"strings {first} and {left} go with different alpha strings. Build it as "
                "Subspace([alpha, beta]), or give the half strings apart; solve and "
                "FullStrsGPUHamiltonian take any list"
            )
    if alpha != sorted(alpha) or beta != sorted(beta):
        raise ValueError(
            "the fulqrum subspace is not in ascending order, so its vectors would not match; "
            "give the half strings apart"
        )
    return alpha, beta


def _held_determinants(hsub: _Holder, hamiltonian: MolecularHamiltonian) -> DeterminantList:
    size, norb, halves = hsub.shape[0], hamiltonian.norb, []
    require_few(size)
    for first in range(0, size, _AT_ONCE):
        texts = [*map(hsub.get_n_th_bitstring, range(first, min(first + _AT_ONCE, size)))]
        bits = bits_from_text(texts, 2 * norb, lambda _: "the fulqrum subspace")
        halves.append([words_from_bits(half) for half in np.hsplit(bits, 2)])
    return resolve_determinants(hamiltonian, [*map(np.concatenate, zip(*halves, strict=True))])
