"""What the steps of a selected CI so far say of the exact roots.

Roots change places as the strings grow, and their sums E + PT2 far less. So a root is followed back
through the steps by its rank in those sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.formats.history import Step
from fulqrum_gpu.methods.extrapolation import Point, to_zero, used_points
from fulqrum_gpu.methods.spin_partners import MIXED

#: A lead in E + PT2 of this share of both corrections is not lost again.
_SAFE_SHARE = 0.3
_LEAST_STEPS = 2  # before a rival is given up: a small subspace can hide what a state lacks
_SURE_POINTS = 3
_GAP = 0.1  # hartree: a residual norm r leaves an energy uncertain by about r^2 over this
# A mixture of spins is no eigenstate, however small its PT2. It can lie as far from one as the root
# of its variance; this share of that counts for each unit of impurity, up to one.
_MIXTURE_SHARE = 0.25


def _ranking(step: Step) -> np.ndarray:
    sums = [each.energy + each.correction for each in (*step.pt2, *step.rivals)]
    return np.argsort(np.add(sums, step.penalties), kind="stable")


def points_of(steps: Sequence[Step], root: int) -> list[Point]:
    """Those from which a root of the last step is extrapolated, beginning with that step's.

    An earlier one with a smaller correction had not yet found the state.
    """
    rank = int(np.argsort(_ranking(steps[-1]))[root])
    having = (step for step in steps if rank < len(step.penalties))
    *earlier, last = ([*step.pt2, *step.rivals][_ranking(step)[rank]] for step in having)
    further = [sums for sums in earlier if abs(sums.correction) > abs(last.correction)]
    return used_points([last, *further], "pt2")


class Outlook(NamedTuple):
    """Arrays have an entry for each root that was asked for."""

    energies: np.ndarray
    uncertainties: np.ndarray
    sure: bool  # whether each rests on enough steps, or on a correction of zero
    followed: int  # the roots that the next step needs, with the rivals that are left

    @classmethod
    def of(cls, steps: Sequence[Step], accuracy: float, tol: float) -> "Outlook":
        """A rival matters if it can end below the highest root by more than `accuracy`.

        `tol` is the residual norm of the last solve.
        """
        last, nroots = steps[-1], len(steps[-1].pt2)
        used = [points_of(steps, root) for root in range(len(last.penalties))]
        energies, uncertainties = np.transpose([to_zero(points) for points in used])
        sure = all(len(points) == _SURE_POINTS or not points[0].x for points in used[:nroots])

        sums = [(each.correction, each.variance) for each in (*last.pt2, *last.rivals)]
        corrections, variances = np.abs(np.transpose(sums))
        mixing = _MIXTURE_SHARE * np.minimum(last.impurities, 1) * np.sqrt(variances)
        uncertainties = np.maximum(uncertainties, mixing * (corrections > 0)).clip(tol**2 / _GAP)

        levels = energies + last.penalties
        margins = np.maximum(uncertainties, _SAFE_SHARE * corrections)
        margins += np.abs(last.penalties) * (np.array(last.impurities) > MIXED)  # it may shed that
        close = levels - margins < (levels + margins)[:nroots].max() - accuracy
        close |= len(steps) < _LEAST_STEPS
        followed = max(nroots, 1 + int(np.flatnonzero(close).max(initial=0)))

        # The k-th exact root lies between the k-th of all lower bounds and of all upper bounds.
        lows, highs = np.sort(levels - uncertainties), np.sort(levels + uncertainties)
        widest = np.maximum(uncertainties, np.maximum(levels - lows, highs - levels))
        return cls(energies[:nroots], widest[:nroots], sure, followed)

    def reaches(self, accuracy: float) -> bool:
        """Whether the run may end."""
        return self.sure and bool(self.uncertainties.max() < accuracy)
