"""From the energies of growing subspaces to that of the whole space.

The sum E + PT2 is nearly linear in PT2, and E in the variance. Both reach the exact energy at zero.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import fields
from numbers import Real
from typing import NamedTuple

from fulqrum_gpu.model.checks import require_choice
from fulqrum_gpu.model.second_order import SecondOrder

_FIELDS = [field.name for field in fields(SecondOrder)]
#: Points closer than this factor say more of their noise and their strings than of the slope.
_SEPARATION = 1.4
# What the sum can lack although its line looks flat, as a share of the last correction: with three
# points, and with two, which show no curvature.
_LEAST_SHARE, _LEAST_SHARE_OF_TWO = 0.07, 0.25
_VARIANCE_SHARE = 0.25  # of the distance that a line in the variance spans


class Extrapolation(NamedTuple):
    """In hartree."""

    energy: float
    uncertainty: float


class Point(NamedTuple):
    """One subspace in the plane of an extrapolation."""

    x: float
    y: float
    x_error: float
    y_rate: float  # dy/dx of a sampling error: it moves the sum as it moves the correction
    sums: SecondOrder

    @classmethod
    def of(cls, sums: SecondOrder, against: str) -> "Point":
        """(PT2, E + PT2), or (variance, E)."""
        if against == "pt2":
            return cls(
                sums.correction, sums.energy + sums.correction, sums.correction_error, 1, sums
            )
        return cls(sums.variance, sums.energy, sums.variance_error, 0, sums)


def extrapolate(points: Iterable[SecondOrder], against: str = "pt2") -> Extrapolation:
    """(energy, uncertainty) at zero correction or variance, from results of `pt2` for one state.

    The energy is on the line through the two points nearest zero that lie well apart. The
    uncertainty is the largest of three distances, with the sampling errors added in quadrature:
    from the nearest E + PT2, from the parabola through a third point, and a share of the nearest
    correction. Against the variance it is at least a quarter of the way from the nearest energy.
    """
    require_choice("against", against, ("pt2", "variance"))
    given = list(points) if isinstance(points, Iterable) else [points]
    for number, sums in enumerate(given):
        values = [getattr(sums, name, None) for name in _FIELDS]
        if not all(isinstance(value, Real) and math.isfinite(value) for value in values):
            hint = "; pass each step's pt2[root]" if hasattr(sums, "pt2") else ""
            raise ValueError(
                f"extrapolate takes results of pt2, with finite {', '.join(_FIELDS)}; "
                f"point {number} is {sums!r:.100}{hint}"
            )
    if len(given) < 2:
        raise ValueError(
            f"extrapolate needs results of pt2 on two subspaces or more; got {len(given)}"
        )
    chosen = used_points(given, against)
    if len(chosen) == 1 and chosen[0].x:
        others = (Point.of(sums, against) for sums in given)
        chosen.append(max(others, key=lambda point: abs(point.x - chosen[0].x)))
        if math.isclose(chosen[0].x, chosen[1].x, rel_tol=1e-6):
            raise ValueError(
                f"all points have the same {against}, {chosen[0].x:.6g}, so no line leads to zero; "
                "use subspaces of different sizes"
            )
    return to_zero(chosen)


def used_points(sums: Sequence[SecondOrder], against: str) -> list[Point]:
    """The nearest to zero, and up to two more, each well beyond the one before."""
    nearest, *others = sorted(
        (Point.of(each, against) for each in sums), key=lambda p: (abs(p.x), p.y)
    )
    chosen = [nearest]
    for point in others if nearest.x else ():
        if abs(point.x) >= _SEPARATION * abs(chosen[-1].x):
            chosen.append(point)
    return chosen[:3]


def to_zero(points: Sequence[Point]) -> Extrapolation:
    """From `used_points`. One alone gives its E + PT2, uncertain by all of the correction."""
    nearest = points[0].sums
    last_sum = nearest.energy + nearest.correction
    if len(points) == 1:
        return Extrapolation(last_sum, math.hypot(nearest.correction, nearest.correction_error))
    first, second = points[:2]
    slope = _slope(first, second)
    energy = first.y - slope * first.x
    distances = [abs(energy - last_sum), _LEAST_SHARE * abs(nearest.correction)]
    if len(points) == 2:
        distances += [_LEAST_SHARE_OF_TWO * abs(nearest.correction)]
    else:
        curvature = (_slope(second, points[2]) - slope) / (points[2].x - first.x)
        distances += [abs(curvature * first.x * second.x)]
    if not first.y_rate:
        distances += [_VARIANCE_SHARE * abs(energy - first.y)]
    lever = (first.y_rate - slope) / (second.x - first.x)
    noise = lever * second.x * first.x_error, lever * first.x * second.x_error
    return Extrapolation(energy, math.hypot(max(distances), *noise))


def _slope(first: Point, second: Point) -> float:
    return (second.y - first.y) / (second.x - first.x)
