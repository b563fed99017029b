"""The dense reference for PT2, and states to try it on."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from reference import random_strings, symmetric


@functools.cache
def whole_space(seed, norb, nelec, kind="restricted", irreps=4):
    """A problem on all strings, its labels, and its dense matrix."""
    problem, labels = symmetric(seed, norb, nelec, kind=kind, irreps=irreps)
    return problem, labels, problem.dense()


def some_strings(problem, counts, seed=0):
    """Random lists with each spin's lowest string; equal counts and electrons give one list."""
    lists = []
    for strings, count in zip((problem.alpha, problem.beta), counts, strict=True):
        rng = np.random.default_rng(seed)
        chosen = random_strings(rng, problem.norb, strings[0].bit_count(), count)
        lists.append(sorted({strings[0], *chosen[1:]}))
    return lists


def part(problem, alpha, beta):
    return replace(problem, alpha=list(alpha), beta=list(beta))


def matrix_state(amplitudes, alpha, beta):
    return SimpleNamespace(amplitudes=amplitudes, ci_strs_a=alpha, ci_strs_b=beta)


def dense_sums(problem, dense, amplitudes, alpha, beta):
    """<H>, the Epstein-Nesbet correction and the variance."""
    place = np.ix_([problem.beta.index(b) for b in beta], [problem.alpha.index(a) for a in alpha])
    psi, outside = np.zeros(problem.shape), np.ones(problem.shape, bool)
    psi[place], outside[place] = amplitudes.T / np.linalg.norm(amplitudes), False
    psi, outside = psi.ravel(), outside.ravel()
    product = dense @ psi
    energy = psi @ product
    correction = np.sum(product[outside] ** 2 / (energy - dense.diagonal()[outside]))
    return energy, correction, np.sum((product - energy * psi) ** 2)


def assert_exact(found, expected):
    assert found.correction_error == found.variance_error == 0
    sums = found.energy, found.correction, found.variance
    np.testing.assert_allclose(sums, expected, rtol=1e-11, atol=1e-11)
