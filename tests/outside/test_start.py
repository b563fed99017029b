"""The start of a selected CI, against dense matrices."""

import numpy as np
import pytest
from reference import Problem, determinant_irreps, random_strings
from second_order import whole_space

from fulqrum_gpu import LocalComm, read_fcidump, solve
from fulqrum_gpu.methods.leading import Wanted, starting_strings
from fulqrum_gpu.methods.mean_field import heaviest_strings, lowest_mean_field
from fulqrum_gpu.tables.workers import Workers


def minors(orbitals, strings):
    rows = ([p for p in range(len(orbitals)) if string >> p & 1] for string in strings)
    return np.array([np.linalg.det(orbitals[occupied]) for occupied in rows])


@pytest.mark.parametrize("kind", ["restricted", "unrestricted", "fourfold"])
def test_a_mean_field_has_the_energy_and_the_weights_of_its_determinant(kind):
    problem, _, dense = whole_space(3, 7, (3, 3), kind, 2)
    field = lowest_mean_field(problem.hamiltonian(), problem.alpha[9], problem.beta[20], Workers(1))
    alpha, beta = (minors(orbitals, problem.alpha) for orbitals in field.orbitals)
    vector = np.outer(beta, alpha).ravel()
    assert field.energy + problem.constant == pytest.approx(vector @ dense @ vector, abs=1e-12)
    assert field.energy + problem.constant < dense.diagonal().min()
    weights, strings = zip(*heaviest_strings(field.orbitals[0], 35), strict=True)
    np.testing.assert_allclose(weights, minors(field.orbitals[0], strings) ** 2, atol=1e-14)
    assert sum(weights) >= 0.98 and weights[0] == pytest.approx((alpha**2).max())


@pytest.mark.parametrize("irrep", [None, 0, 1, 2, 3])
@pytest.mark.parametrize("seed", [1, 4])
def test_it_holds_the_lowest_determinant_whatever_the_order(seed, irrep):
    problem, labels, _ = whole_space(seed, 7, (4, 2))
    order = np.random.default_rng(seed).permutation(7)
    h1, eri = problem.h1[0][np.ix_(order, order)], problem.eri[0][np.ix_(*[order] * 4)]
    shuffled = Problem((h1, h1), (eri,) * 3, 0.0, problem.alpha, problem.beta)
    irreps = determinant_irreps(shuffled, labels[order])
    diagonal = np.where(
        irreps == (irreps if irrep is None else irrep), shuffled.dense().diagonal(), np.inf
    )
    b, a = np.unravel_index(diagonal.argmin(), shuffled.shape)
    wanted = Wanted((4, 2), labels[order], irrep, None, 1)
    alpha, beta = starting_strings(shuffled.hamiltonian(), wanted, 4, 99, False, Workers(1))
    assert (shuffled.alpha[a] in alpha and shuffled.beta[b] in beta) or np.isinf(diagonal).all()


def test_a_configuration_that_is_low_only_once_it_relaxes():
    """An electron pair gains more on a band of five sites than on the one deep site."""
    h1 = np.zeros((6, 6))
    h1[1:, 1:] = -0.1 * (1 - np.eye(5))
    h1[0, 0] = -0.3
    strings = random_strings(None, 6, 1)
    problem = Problem((h1, h1), (np.zeros((6,) * 4),) * 3, 0.0, strings, strings)
    problem.eri[0][0, 0, 0, 0] = 0.01
    wanted = Wanted((1, 1), np.zeros(6, np.int64), None, None, 1)
    alpha, _ = starting_strings(problem.hamiltonian(), wanted, 1, 99, True, Workers(1))
    assert set(strings[1:]) <= set(alpha)


def test_fe2s2_starts_from_d5_d5(data_dir):
    hamiltonian = read_fcidump(data_dir / "fe2s2/fcidump.txt")
    wanted = Wanted((15, 15), np.zeros(20, np.int64), None, None, 1)
    alpha, _ = starting_strings(hamiltonian, wanted, 48, 1000, True, Workers(1))
    with solve(hamiltonian, alpha, tol=1e-2, comm=LocalComm()) as result:
        assert result.energies[0] < -116.51  # the states with holes on sulphur end near -116.49
