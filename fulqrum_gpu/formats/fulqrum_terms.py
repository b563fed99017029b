"""Undoing the Jordan-Wigner transformation on the terms of a fulqrum qubit operator.

A term is (letters, qubits, (real, imaginary)). Qubit p is spin orbital p, alpha first, and the
annihilator is a_p = Z_0 ... Z_(p-1) times the letter "-". Sets of qubits are bit masks.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from fulqrum_gpu.model.integrals import RELATIVE_TOLERANCE, Rounding, largest_rounding

#: (created, annihilated, counted) qubits. With the first two ascending, p < r and q < s, it means
#: p+ q or p+ r+ s q, times the counted occupation numbers; the signs of the qubit form are all +.
Monomial = tuple[int, int, int]

#: Coefficients this small count as zero. Fulqrum itself drops those below 1e-12.
NEGLIGIBLE = 1e-11
_CHANGES = "changes the number of alpha or of beta electrons"
_MANY_BODY = "is more than two-body"
# Flipping letters as (weight of "+", weight of "-").
_FLIPS = {"+": (1, 0), "-": (0, 1), "X": (1, 1), "Y": (1j, -1j)}
# Diagonal letters as a + b n: alone, and times the Z of a Jordan-Wigner string.
_DIAGONAL = {
    "I": ((1, 0), (1, -2)),
    "Z": ((1, -2), (1, 0)),
    "0": ((1, -1), (1, -1)),
    "1": ((0, 1), (0, -1)),
}


def qubits_of(mask: int) -> list[int]:
    """Ascending."""
    found = []
    while mask:
        found.append((mask & -mask).bit_length() - 1)
        mask &= mask - 1
    return found


@dataclass
class Polynomial:
    """The sum of the terms, with the largest term behind each monomial for messages."""

    norb: int
    weights: dict[Monomial, complex] = field(default_factory=dict)
    sources: dict[Monomial, Any] = field(default_factory=dict)

    def add(self, terms: Iterable[Any]) -> None:
        for term in terms:
            for monomial, weight in _expand(term):
                total = self.weights.get(monomial, 0)
                if abs(weight) >= abs(total):
                    self.sources[monomial] = term
                self.weights[monomial] = total + weight

    def checked(self) -> Iterator[tuple[Monomial, float]]:
        """The monomials of a real, Hermitian, two-body operator that keeps both electron counts."""
        alpha, rounding = (1 << self.norb) - 1, Rounding()
        sizes = [abs(weight) for monomial, weight in self.weights.items() if any(monomial)]
        limit = largest_rounding(np.array(sizes))
        for monomial, weight in self.weights.items():
            up, down, counted = monomial
            fault = None
            if any((up & s).bit_count() != (down & s).bit_count() for s in (alpha, ~alpha)):
                fault = _CHANGES
            elif (up | counted).bit_count() > 2:
                fault = _MANY_BODY
            if fault:
                if abs(weight) > NEGLIGIBLE:
                    _refuse(self.sources[monomial], fault)
                continue
            if abs(weight.imag) > NEGLIGIBLE:
                _refuse(self.sources[monomial], "makes it complex")
            mirror = self.weights.get((down, up, counted), 0).real
            gap = abs(weight.real - mirror)
            if gap > RELATIVE_TOLERANCE * abs(weight) + NEGLIGIBLE:
                if gap > limit or not mirror:
                    _refuse(self.sources[monomial], "lacks its adjoint, so it is not Hermitian")
                rounding.add(gap, "terms and their adjoints")
            yield monomial, (weight.real + mirror) / 2 if mirror else weight.real
        rounding.report("the fulqrum operator: ", stacklevel=2)


def _refuse(term: Any, fault: str) -> NoReturn:
    letters, qubits, (real, imaginary) = term
    value = complex(real, imaginary) if imaginary else real
    raise ValueError(
        f"the fulqrum operator is not a molecular Hamiltonian: its term {letters!r} on qubits "
        f"{list(qubits)}, with coefficient {value:.6g}, {fault}"
    )


def _expand(term: Any) -> Iterator[tuple[Monomial, complex]]:
    letters, qubits, (real, imaginary) = term
    if not (real or imaginary):
        return
    flips, diagonal = [], {}
    string = signs = named = 0
    for letter, qubit in zip(letters, qubits, strict=True):
        bit = 1 << qubit
        if named & bit:
            _refuse(term, "names a qubit twice")
        named |= bit
        if letter == "Z":
            signs |= bit
        elif letter in _FLIPS:
            flips.append((bit, _FLIPS[letter]))
            string ^= bit - 1
        elif letter in _DIAGONAL:
            diagonal[bit] = letter
        else:
            _refuse(term, f"holds the unknown letter {letter!r}")
    string &= ~sum(bit for bit, _ in flips)
    # Where a Z meets the string's own, nothing is left.
    for qubit in qubits_of(signs ^ string):
        diagonal.setdefault(1 << qubit, "Z" if signs >> qubit & 1 else "I")
    factors = [(bit, _DIAGONAL[letter][bool(string & bit)]) for bit, letter in diagonal.items()]
    # Within this size, unwanted parts may cancel between terms; beyond it, expanding is too costly.
    if len(flips) % 2 or len(flips) > 4 or len(factors) > 4:
        if abs(complex(real, imaginary)) <= NEGLIGIBLE:
            return
        _refuse(term, _CHANGES if len(flips) % 2 else _MANY_BODY)
    choices: list[list[tuple[int, int, int, complex]]] = [
        [part for part in ((bit, 0, 0, up), (0, bit, 0, down)) if part[3]]
        for bit, (up, down) in flips
    ]
    choices += [
        [part for part in ((0, 0, 0, a), (0, 0, bit, b)) if part[3]] for bit, (a, b) in factors
    ]
    for parts in itertools.product(*choices):
        created = annihilated = counted = 0
        weight = complex(real, imaginary)
        for c, a, n, factor in parts:
            created, annihilated, counted = created | c, annihilated | a, counted | n
            weight *= factor
        yield (created, annihilated, counted), weight
