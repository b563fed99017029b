"""The Epstein-Nesbet correction and the variance of a state, summed or sampled.

A draw gives the sum over its determinants of t[b, a] / (p_b p_a), where p is the probability with
which a string was drawn, and 1 inside the subspace. That has no bias. With L the sum along a drawn
string's line, its variance is estimated by the sum of (1 - p) (L / p)^2, which errs on the high
side by counting each pair of two outside strings twice.

A first small draw only shows how large the next must be. To count it when its own error looks small
enough would favour draws that have missed large terms.
"""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.log import log, size_text
from fulqrum_gpu.methods.draws import Draw, Sampler, on_ladder
from fulqrum_gpu.methods.inside import Inside, Moments, look_inside
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.second_order import SecondOrder
from fulqrum_gpu.model.words import Words
from fulqrum_gpu.operators.kinds import AnyState
from fulqrum_gpu.operators.lines import Intruder
from fulqrum_gpu.operators.list_outside import ListOutside
from fulqrum_gpu.operators.outside import Drawn, Outside
from fulqrum_gpu.spaces.list_storage import ListState
from fulqrum_gpu.tables.line_sums import SECOND_ORDER, SQUARES, SUMS, Gaps
from fulqrum_gpu.tables.symmetry import find_irreps
from fulqrum_gpu.tables.workers import limiting_blas

PILOT_STRINGS = 2000
#: The sum is exact if it has at most so many strings and determinants, or so many subspaces' worth.
CHEAP_STRINGS, CHEAP_DETERMINANTS, CHEAP_SUBSPACES = 1 << 16, 1 << 25, 3
#: Of a spin in one draw, and in all draws of a call.
MOST_STRINGS, MOST_DETERMINANTS = 1 << 21, 1e14
_MARGIN = 0.7  # a draw aims at this share of the error, so that few need another
_REPORT_SECONDS = 2.0
# In hartree; they shrink with integrals that are all below 1.
_LEAST_GAP, _NEAR_GAP, _FAINT_COUPLING = 1e-12, 1e-4, 1e-10


class Neighbours(NamedTuple):
    """The outside strings of one list of a draw."""

    words: Words
    probabilities: np.ndarray
    sums: np.ndarray  # (SUMS, strings), along each one's line; of a packed state, along both


class _Summed(NamedTuple):
    """One draw, with the same bits on all ranks."""

    rate: float
    determinants: int
    totals: np.ndarray
    neighbours: list[Neighbours]

    def errors(self, rate: float | None = None) -> np.ndarray:
        """The standard errors of the totals, or about those of a draw at a higher rate."""
        variances = np.zeros(SUMS)
        for _, p, sums in self.neighbours:
            missed = 1 - p if rate is None else (1 - p) ** (rate / self.rate)
            variances += sums**2 @ (missed / (p * np.maximum(1 - missed, p)))
        return np.sqrt(variances)


class Perturbation(NamedTuple):
    """All that was learnt of a state."""

    sums: SecondOrder
    intruder: Intruder | None  # the worst that was met
    inside: Inside
    neighbours: list[Neighbours]  # of the last draw: alpha and beta, or one list if it is packed


def perturbation(
    state: AnyState,
    hamiltonian: MolecularHamiltonian,
    moments: Moments | None,
    error: float,
    seed: Sequence[int],
    strings: int | None = None,
    share: float = 0.0,
) -> Perturbation:
    """Collective, within `runtime.active()`, for a normalised state.

    With `strings`, the first draw has about so many, and counts. An error that is this `share` of
    the correction will do too.
    """
    runtime = state.storage.runtime
    with runtime.device.lanes.phase("PT2"), limiting_blas(1):
        found = find_irreps(hamiltonian, runtime.options.config.symmetry_threshold)
        inside = look_inside(state, hamiltonian, found, moments)
        energy, residual_norm = inside.moments
        least, near, faint = map(hamiltonian._negligible, (_LEAST_GAP, _NEAR_GAP, _FAINT_COUPLING))
        scale = math.sqrt(0.5) if state.storage.sign else 1.0
        gaps = Gaps(float(energy), least or _LEAST_GAP, near, scale, faint)
        rng = np.random.default_rng(seed)
        with runtime.team.together():
            sampler = Sampler(state.storage, hamiltonian, found, inside.weights, rng)
        given = hamiltonian, found, gaps
        outside = (
            ListOutside(state, *given) if isinstance(state, ListState) else Outside(state, *given)
        )
        estimate = _Estimate(state, sampler, outside, error)
        estimate.run(strings, share)
    totals, errors = estimate.totals().tolist(), estimate.errors().tolist()
    sums = SecondOrder(
        energy=float(energy),
        correction=totals[SECOND_ORDER],
        correction_error=errors[SECOND_ORDER],
        variance=totals[SQUARES] + float(residual_norm) ** 2,
        variance_error=errors[SQUARES],
    )
    sums = runtime.team.broadcast(sums)
    return Perturbation(sums, estimate.intruder, inside, estimate.last.neighbours)


class _Estimate:
    """The weighted mean of draws. A weight follows from the rate, and not from the outcome."""

    last: _Summed

    def __init__(
        self, state: AnyState, sampler: Sampler, outside: Outside | ListOutside, error: float
    ) -> None:
        self._sampler = sampler
        self._outside = outside
        self._error = error
        self._team = state.storage.runtime.team
        self._inside = [len(strings) for strings in state.storage.subspace.strings]
        self._counted: list[tuple[float, np.ndarray, np.ndarray]] = []  # rate, totals, errors
        self._highest_rate = math.inf
        self.intruder: Intruder | None = None

    def _weights(self) -> np.ndarray:
        rates = np.array([rate for rate, _, _ in self._counted])
        weights = np.isinf(rates) if np.isinf(rates).any() else (rates / rates.max()) ** 2
        return weights / weights.sum()

    def totals(self) -> np.ndarray:
        return self._weights() @ [totals for _, totals, _ in self._counted]

    def errors(self) -> np.ndarray:
        return np.sqrt(self._weights() ** 2 @ [errors**2 for _, _, errors in self._counted])

    def run(self, strings: int | None, share: float) -> None:
        """Draw until the error is reached."""
        if exact := self._all_if_due(strings):
            self._sum(exact, counts=True)
            return
        rate = self._sampler.rate_for(strings or PILOT_STRINGS)
        self._sum(self._draw(rate), counts=strings is not None)
        self._error = max(self._error, share * abs(self.last.totals[SECOND_ORDER]))
        while not self._counted or self._team.broadcast(self.errors()[SECOND_ORDER] > self._error):
            self._sum(self._draw(self._team.broadcast(self._next_rate())), counts=True)

    def _all_if_due(self, strings: int | None) -> Draw | None:
        """All outside strings, if they are asked for or cheap."""
        if self._error and strings is not None:
            return self._sampler.draw(math.inf, 2 * strings)
        if self._error:
            most = max(CHEAP_STRINGS, CHEAP_SUBSPACES * max(self._inside))
            draw = self._sampler.draw(math.inf, min(most, MOST_STRINGS))
            cheap = max(CHEAP_DETERMINANTS, CHEAP_SUBSPACES * math.prod(self._inside))
            few = draw and (draw.size <= 2 * PILOT_STRINGS or self._reached(draw) <= cheap)
            return draw if few else None
        if (draw := self._sampler.draw(math.inf, MOST_STRINGS)) is None:
            raise ValueError(
                f"error=0 asks for an exact sum, but H reaches more than {MOST_STRINGS:,} outside "
                "strings of a spin, which is the limit; ask for an error above 0"
            )
        return draw

    def _reached(self, draw: Draw) -> int:
        """The determinants of its regions, whatever their symmetry."""
        (n_alpha, n_beta), singles = self._inside, self._sampler.singles(draw)
        with_inside = len(draw.strings[0]) * n_beta + len(draw.strings[-1]) * n_alpha
        return with_inside + singles[0] * singles[-1]

    def _next_rate(self) -> float:
        """The lowest at which the last draw expects the error to be reached."""
        rate = self.last.rate
        while rate < self._highest_rate:
            if self.last.errors(rate)[SECOND_ORDER] <= _MARGIN * self._error:
                break
            rate = on_ladder(rate * math.sqrt(2))
        return min(rate, self._highest_rate)

    def _draw(self, rate: float) -> Draw:
        """At this rate or the highest that the limit allows; all strings if those are few more."""
        while (draw := self._sampler.draw(rate, MOST_STRINGS)) is None:
            rate = self._highest_rate = self._sampler.rate_for(MOST_STRINGS // 2)
            self._require_within_reach(rate)
        return self._sampler.draw(math.inf, min(2 * draw.size, MOST_STRINGS)) or draw

    def _require_within_reach(self, rate: float) -> None:
        """Refuse an error that would take too many draws of the largest size."""
        draws = (self.last.errors(rate)[SECOND_ORDER] / self._error) ** 2
        drawn = max(len(each.words) for each in self.last.neighbours)
        each = self.last.determinants * (MOST_STRINGS / 2 / max(1, drawn)) ** 2
        if self._team.broadcast(draws > 1 and draws * each > MOST_DETERMINANTS):
            reachable = self._error * math.sqrt(draws * each / MOST_DETERMINANTS)
            raise ValueError(
                f"error={self._error:g} is out of reach: it would take about {draws * each:.0e} "
                f"determinants, and the limit is {MOST_DETERMINANTS:.0e}; that allows an error of "
                f"about {reachable:.0e}"
            )

    def _sum(self, draw: Draw, *, counts: bool) -> None:
        team, outside = self._team, self._outside
        with team.together():
            borders = self._sampler.borders(draw)
        regions = outside.regions(borders[0], borders[-1])
        determinants = sum(map(outside.determinants, regions))
        totals, intruders = outside.add_up(regions, _Display(determinants, team.rank == 0))
        worst = max((each for found in team.gather(intruders) for each in found), default=None)
        neighbours = [self._neighbours(parts) for parts in borders]
        summed = _Summed(draw.rate, determinants, team.sum(totals), neighbours)
        self.last = team.broadcast(summed)
        self.intruder = max(filter(None, (self.intruder, worst)), default=None)
        if counts:
            self._counted.append((draw.rate, self.last.totals, self.last.errors()))
        if team.rank == 0:
            self._log(draw, counts)

    def _neighbours(self, parts: list[Drawn]) -> Neighbours:
        words, probabilities, sums = (
            [np.empty((0, 2), np.int64)],
            [np.empty(0)],
            [np.empty((SUMS, 0))],
        )
        for part in parts:
            outside = slice(-part.border.groups.size, None)
            words.append(part.border.graph.words[outside])
            probabilities.append(part.probabilities[outside])
            sums.append(part.lines.sums[:, outside])
        summed = self._team.sum(np.hstack(sums))
        return Neighbours(np.vstack(words).view(np.uint64), np.hstack(probabilities), summed)

    def _log(self, draw: Draw, counts: bool) -> None:
        totals, errors = (
            (self.totals(), self.errors()) if counts else (self.last.totals, self.last.errors())
        )
        kind = "all" if draw.rate == math.inf else "drawn" if counts else "a trial of"
        log.info(
            "PT2 %14.10f +- %.1e   %s %s outside strings, %.3g determinants, in %s of %s",
            totals[SECOND_ORDER],
            errors[SECOND_ORDER],
            kind,
            f"{draw.size:,}",
            self.last.determinants,
            size_text(self._outside.peak),
            size_text(self._outside.budget),
        )


class _Display:
    """Logs how far a long draw has come."""

    def __init__(self, determinants: int, speaks: bool) -> None:
        self._determinants = determinants
        self._speaks = speaks
        self._done = 0
        self._began = self._spoke = time.monotonic()

    def __call__(self, determinants: int) -> None:
        self._done += determinants
        share, now = self._done / self._determinants, time.monotonic()
        if self._speaks and share < 1 and now - self._spoke >= _REPORT_SECONDS:
            self._spoke, left = now, (now - self._began) * (1 / share - 1)
            log.info(
                "PT2 %3.0f%% of %.3g determinants, %.0f s to go",
                100 * share,
                self._determinants,
                left,
            )


def intruder_warning(intruder: Intruder, norb: int, root: int) -> str:
    """What to tell the user."""
    fault = "has the wrong sign" if intruder.gap < -_NEAR_GAP else "is near zero"
    return (
        f"PT2 of root {root} cannot be trusted: the denominator <H> - <D|H|D> = "
        f"{-intruder.gap:.3g} {fault} for the outside determinant with alpha "
        f"{intruder.alpha:0{norb}b} ({intruder.alpha}) and beta {intruder.beta:0{norb}b} "
        f"({intruder.beta}), whose first-order amplitude is {intruder.amplitude:.3g}. Add its "
        "strings to the subspace, or it to the list"
    )
