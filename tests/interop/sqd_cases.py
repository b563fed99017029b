"""A small SQD loop. As a program, it prints what each rank gets from it."""

import functools
import json
import os

import numpy as np
from qiskit_addon_sqd.fermion import diagonalize_fermionic_hamiltonian
from reference import random_integrals

from fulqrum_gpu.interop.sqd import solve_sci_batch
from fulqrum_gpu.model.strings import all_strings

NORB = 8
STRINGS = all_strings(NORB, 3).to_ints()
SIZES = (40, 40), (56, 30), (12, 12), (50, 50), (35, 45)
SUBSPACES = [(STRINGS[:n_alpha], STRINGS[:n_beta]) for n_alpha, n_beta in SIZES]


def integrals(seed=0):
    (h1, _), (eri, _, _) = random_integrals(np.random.default_rng(seed), NORB)
    return 0.1 * h1 + np.diag(np.arange(NORB)) * 0.6, 0.15 * eri


def loop(solver, nelec=(3, 3), tensors=None, **options):
    """The final result, and those of every iteration."""
    history = []
    result = diagonalize_fermionic_hamiltonian(
        *(tensors or integrals()),
        np.random.default_rng(1).random((600, 2 * NORB)) < 0.4,
        samples_per_batch=25,
        norb=NORB,
        nelec=nelec,
        num_batches=2,
        max_iterations=3,
        sci_solver=solver,
        callback=history.extend,
        seed=2,
        **options,
    )
    return result, history


if __name__ == "__main__":
    found = [
        loop(functools.partial(solve_sci_batch, device="cpu", gather_limit=limit))[0]
        for limit in (10**6, 0)
    ]
    os.write(1, (json.dumps([result.energy for result in found]) + "\n").encode())
