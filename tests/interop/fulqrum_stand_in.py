"""What the package reads of a fulqrum SubspaceHamiltonian, for tests that run without fulqrum."""

import itertools
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

LETTERS = {
    "I": np.eye(2),
    "Z": np.diag([1.0, -1.0]),
    "0": np.diag([1.0, 0.0]),
    "1": np.diag([0.0, 1.0]),
    "+": np.eye(2, k=-1),
    "-": np.eye(2, k=1),
}
PRODUCTS = {
    (a, b): next(
        (
            (c, sign)
            for c in LETTERS
            for sign in (1, -1)
            if np.array_equal(LETTERS[a] @ LETTERS[b], sign * LETTERS[c])
        ),
        ("I", 0),
    )
    for a in LETTERS
    for b in LETTERS
}


def fermion_terms(problem):
    """(letters, spin orbitals, coefficient) of a reference Problem."""
    m = problem.norb
    terms = [("", [], problem.constant)]
    for spin, h in enumerate(problem.h1):
        terms += [("+-", [p + spin * m, q + spin * m], v) for (p, q), v in np.ndenumerate(h)]
    for (x, y, factor), eri in zip([(0, 0, 0.5), (0, m, 1), (m, m, 0.5)], problem.eri, strict=True):
        for (p, q, r, s), value in np.ndenumerate(eri):
            terms.append(("++--", [p + x, r + y, s + y, q + x], factor * value))
    return [term for term in terms if term[2]]


def jordan_wigner(width, terms):
    total = defaultdict(complex)
    for letters, orbitals, value in terms:
        word = ["I"] * width
        for letter, orbital in zip(letters, orbitals, strict=True):
            for qubit, factor in enumerate("Z" * orbital + letter):
                word[qubit], sign = PRODUCTS[word[qubit], factor]
                value *= sign
        total["".join(word)] += value
    return [
        (word.replace("I", ""), [i for i, c in enumerate(word) if c != "I"], value)
        for word, value in total.items()
        if value
    ]


class QubitOperator:
    def __init__(self, width, qubit_terms):
        terms = [[a, b, (complex(c).real, complex(c).imag)] for a, b, c in qubit_terms]
        self.width, self.to_dict = width, lambda: {"terms": terms}


class StandIn:
    def __init__(self, width, qubit_terms, strings=None):
        terms = [[a, b, (complex(c).real, complex(c).imag)] for a, b, c in qubit_terms]
        self.const_energy = sum(c[0] for a, _, c in terms if not a)
        off = [term for term in terms if set(term[0]) & set("+-XY")]
        diagonal = [term for term in terms if term[0] and not set(term[0]) & set("+-XY")]
        self.diag_H = SimpleNamespace(width=width, to_dict=lambda: {"terms": diagonal})
        self.off_H = SimpleNamespace(width=width, to_dict=lambda: {"terms": off})
        held = sorted(map("".join, itertools.product(*strings[::-1]))) if strings else []
        self.shape, self.get_n_th_bitstring = (len(held),) * 2, held.__getitem__
