"""A made-up problem of any size, for benchmarks and self-checks."""

import math

import numpy as np

from fulqrum_gpu.model.checks import checked_norb
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.model.strings import StringSet, all_strings, as_string_set


def generated_problem(norb: int, nelec: int, count: int) -> tuple[MolecularHamiltonian, StringSet]:
    """Dense integrals without symmetry, and `count` strings of `nelec` electrons. Seeded.

    Like a selected space, the strings grow from the lowest one by single excitations, and those
    low in orbital energy are the likeliest to be kept.
    """
    checked_norb(norb)
    if nelec > norb or not 1 <= count <= math.comb(norb, nelec):
        raise ValueError(f"there are no {count} strings of {nelec} electrons in {norb} orbitals")
    rng, pairs = np.random.default_rng(norb), norb * (norb + 1) // 2
    require_host_bytes(32 * pairs**2 + 400 * count, "the generated problem")
    factors = rng.normal(size=(pairs, 2 * norb)) / (2 * norb)
    noise = rng.normal(size=(norb, norb)) / (4 * norb)
    h1 = np.diag(np.linspace(-2.0, 2.0, norb)) + noise + noise.T
    hamiltonian = MolecularHamiltonian(h1, factors @ factors.T, nelec=(nelec, nelec))
    if 2 * count > math.comb(norb, nelec):
        every = all_strings(norb, nelec).words
        return hamiltonian, as_string_set(every[np.sort(rng.permutation(len(every))[:count])], norb)
    strings = [(1 << nelec) - 1]
    heights = {strings[0]: 0}  # the sum of the orbital indices, above the lowest string's
    ceiling = 1.0
    while len(strings) < count:
        before = len(strings)
        for pick, p, q in rng.integers([2**62, norb, norb], size=(count, 3)).tolist():
            parent = strings[pick % len(strings)]
            child, height = parent ^ 1 << p ^ 1 << q, heights[parent] + q - p
            level = (child >> nelec).bit_count()
            excites = parent >> p & 1 and not parent >> q & 1
            if excites and child not in heights and level + height / norb <= ceiling:
                heights[child] = height
                strings.append(child)
        ceiling += 0.1 * (len(strings) - before < count / 100 + 1)
    return hamiltonian, as_string_set(strings[:count], norb)
