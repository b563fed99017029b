"""`extrapolate` on curves whose end is known, and `extend_strings` against all pairs."""

from dataclasses import replace

import numpy as np
import pytest
from reference import random_strings

from fulqrum_gpu import extend_strings, extrapolate
from fulqrum_gpu.model.second_order import SecondOrder


def points(corrections, slope=0.1, curvature=0.0, error=0.0):
    """Their sums reach -100 at zero, and so do their energies at zero variance."""
    energies = [-100 - x - slope * x + curvature * x * x for x in corrections]
    return [
        SecondOrder(e, x, error, 7 * (e + 100), 0.0)
        for e, x in zip(energies, corrections, strict=True)
    ]


@pytest.mark.parametrize("against", ["pt2", "variance"])
def test_a_line_in_any_order(against):
    energy, uncertainty = extrapolate(iter(points([-0.004, -0.001, -0.02, -0.01])), against=against)
    assert energy == pytest.approx(-100, abs=1e-11)
    assert 1e-4 * 0.99 < uncertainty < 3e-4


def test_curves_and_noise_lie_within_two_uncertainties():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(300):
        corrections = -1e-3 * np.cumprod(rng.uniform(1.5, 5, 3))
        error = rng.choice([0, 1e-5, 3e-4])
        exact = points(corrections, rng.normal(0, 0.3), rng.normal(0, 10), error)
        noisy = [replace(p, correction=p.correction + error * rng.normal()) for p in exact]
        energy, uncertainty = extrapolate(noisy)
        ratios.append(abs(energy + 100) / uncertainty)
    assert np.mean(np.array(ratios) < 2) > 0.97 and np.median(ratios) > 0.05


def test_a_flat_line_is_not_certain_and_two_points_less_so():
    three = points([-0.001, -0.003, -0.01], slope=0)
    assert 0 < extrapolate(three).uncertainty < extrapolate(three[:2]).uncertainty


def test_a_twin_of_the_nearest_point_gives_no_slope():
    twin = replace(points([-0.00101])[0], energy=-99.9988)
    assert extrapolate([*points([-0.001, -0.004]), twin]).energy == pytest.approx(-100, abs=1e-11)


def test_the_whole_space_is_exact():
    assert extrapolate(points([-0.01, 0.0])) == (-100, 0)


@pytest.mark.parametrize(
    ("given", "against", "cause"),
    [
        ([], "pt2", "two subspaces or more; got 0"),
        (points([-0.1])[0], "pt2", "got 1"),
        (points([-0.1, -0.1]), "pt2", "the same pt2"),
        ([-1.0, -2.0], "pt2", "results of pt2.*point 0"),
        (points([-0.1, np.nan]), "pt2", "finite.*point 1"),
        (points([-0.1, -0.2]), "energy", "against must be one of pt2, variance"),
    ],
)
def test_bad_points(given, against, cause):
    with pytest.raises(ValueError, match=cause):
        extrapolate(given, against)


@pytest.mark.parametrize(("norb", "nelec"), [(8, 3), (8, 6), (5, 0), (4, 4), (66, 2), (65, 64)])
@pytest.mark.parametrize("rank", [0, 1, 2, 10**9])
def test_extended_strings(norb, nelec, rank):
    every = random_strings(None, norb, nelec)
    given = [every[-1], every[len(every) // 3]][: len(every)]
    expected = [s for s in every if min((s ^ t).bit_count() for t in given) <= 2 * rank]
    assert extend_strings(given, norb, rank=rank).tolist() == expected
    assert extend_strings([f"{s:0{norb}b}" for s in given], norb, rank=rank).tolist() == expected


def test_bad_extensions():
    with pytest.raises(ValueError, match="rank must be"):
        extend_strings([3], 4, rank=-1)
    with pytest.raises(ValueError, match="beyond the 4 orbitals"):
        extend_strings([17], 4)
    with pytest.raises(ValueError, match="extend fewer strings, or by a lower rank"):
        extend_strings([(1 << 64) - 1], 128, rank=5)
