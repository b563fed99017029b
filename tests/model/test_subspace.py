import numpy as np
import pytest

from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.subspace import resolve_strings


def free_electrons(nelec, norb=3):
    pairs = norb * (norb + 1) // 2
    return MolecularHamiltonian(np.eye(norb), np.zeros((pairs, pairs)), nelec=nelec)


@pytest.mark.parametrize(
    ("nelec", "given", "alpha", "beta"),
    [
        ((2, 1), (), [3, 5, 6], [1, 2, 4]),
        ((0, 3), (), [0], [7]),
        ((1, 1), (), [1, 2, 4], [1, 2, 4]),
        (None, ([5, 3],), [3, 5], [3, 5]),
        ((2, 2), ([5, 3], ["011", "101"]), [3, 5], [3, 5]),
        ((2, 1), ([5, 3], [4]), [3, 5], [4]),
    ],
)
def test_resolution(nelec, given, alpha, beta):
    found = resolve_strings(free_electrons(nelec), *given)
    assert [strings.to_ints().tolist() for strings in found] == [alpha, beta]
    assert (found[0] is found[1]) == (alpha == beta)


@pytest.mark.parametrize(
    ("nelec", "given", "cause"),
    [
        (None, (), "nelec.*--nelec"),
        ((2, 1), ([3],), "open shell.*--nelec"),
        ((2, 1), ([1], [3]), "--nelec 1,2"),
        ((2, 2), ([1],), "--nelec 1,1"),
        ((2, 2), (None, [3]), "without alpha"),
        (None, ([3], [8]), "beta string"),
    ],
)
def test_refusals(nelec, given, cause):
    with pytest.raises(ValueError, match=cause):
        resolve_strings(free_electrons(nelec), *given)


@pytest.mark.parametrize("nelec", [(8, 8), (22, 0)])
def test_a_full_ci_that_cannot_fit_is_refused(nelec):
    with pytest.raises(ValueError, match="cannot fit"):
        resolve_strings(free_electrons(nelec, norb=44))
