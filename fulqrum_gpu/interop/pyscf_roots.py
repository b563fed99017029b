"""The lowest states of a given angular momentum, among the roots of one irrep of D2h.

Roots are added until enough of them have that momentum. Unlike a penalty, this leaves H as it is.
That matters where H keeps the momentum only nearly: on given strings, and in the CASSCF of one
component of a Pi state, whose x and y orbitals come to differ.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.formats.states import Summary
from fulqrum_gpu.interop.active_space import ActiveSpace
from fulqrum_gpu.methods.lowest import Solution
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operators.momentum import momentum_squares
from fulqrum_gpu.spaces.state import State

_TOLERANCE = 0.01  # on a squared momentum, as on S^2
_DOUBTFUL = 0.9  # of the way to another eigenvalue, within which a root has some of the wanted one
_MOST_PASSED = 128  # roots of other momenta below those wanted, beside `_PASSED_A_ROOT`
_PASSED_A_ROOT = 8
_INCOMMENSURATE = np.pi  # L_z^2 + this L^2 has another eigenvalue for each M and L


class Momentum(NamedTuple):
    """L_z^2 or L^2, with the eigenvalue wanted and those next to it."""

    name: str
    components: np.ndarray
    wanted: int
    below: float
    above: float

    def is_near(self, found: np.ndarray, share: float) -> np.ndarray:
        """Whether mean values lie within this share of the way to the next eigenvalue."""
        excess = found - self.wanted
        return (share * (self.below - self.wanted) < excess) & (
            excess < share * (self.above - self.wanted)
        )


class _Mixture(NamedTuple):
    """A state of one momentum, made from degenerate roots."""

    roots: list[int]
    weights: np.ndarray
    squares: np.ndarray  # its mean value of each squared momentum
    wanted: bool

    def mean(self, values: Sequence[float]) -> float:
        """From a value for each root of the solve."""
        return float(np.sum(self.weights**2 * np.take(values, self.roots)))

    def miss(self, momenta: Sequence[Momentum]) -> float:
        """How far it is from the wanted eigenvalues."""
        return float(np.abs(self.squares - [momentum.wanted for momentum in momenta]).max())


def solve_for_momenta(
    space: ActiveSpace,
    hamiltonian: MolecularHamiltonian,
    settings: Settings,
    starts: Sequence[ArrayLike],
    momenta: Sequence[Momentum],
    available: int,
) -> tuple[Solution, list[np.ndarray]]:
    """Collective. As `ActiveSpace.solve`, for states of these momenta among so many at most."""
    key = settings.irrep, *(momentum.wanted for momentum in momenta)
    passed = space.passed.pop(key, []) if starts else []
    space.passed.clear()
    guess: list[ArrayLike | State] = [*starts[: settings.nroots], *passed]
    count, cap = settings.nroots + len(passed), settings.max_matvecs
    del passed
    # Given strings are seldom closed under rotations, and then more roots purify no state.
    purity = _TOLERANCE if space.truncated else settings.tol
    while True:
        count = min(count, available)
        products = None if cap is None else cap * count // settings.nroots
        wider = replace(settings, nroots=count, max_matvecs=products)
        solution = space.lowest(hamiltonian, wider, guess)
        states = cast(list[State], solution.states)
        with space.runtime.active():
            squares = [momentum_squares(momentum.components, states) for momentum in momenta]
            unmix = partial(_unmixed, solution.summary, settings, momenta, np.array(squares))
            mixtures = space.runtime.team.decided(unmix)
        chosen = [mixture for mixture in mixtures if mixture.wanted][: settings.nroots]
        impure = [mixture for mixture in chosen if mixture.miss(momenta) > purity]
        # The highest root can be mixed with a degenerate one that has not been found.
        cut = solution.why_not is None and any(count - 1 in mixture.roots for mixture in impure)
        exhausted = len(states) < count or count == available
        if exhausted or (len(chosen) == settings.nroots and not cut):
            break
        if count >= (most := _MOST_PASSED + _PASSED_A_ROOT * settings.nroots):
            raise ValueError(
                f"only {len(chosen)} of the lowest {count} states of wfnsym's irrep in D2h or C2v "
                f"have {_named(momenta)}, and no more are tried"
            )
        guess, count = [*states], min(2 * count + 1, most)
    others = [mixture for mixture in mixtures if not mixture.wanted]
    if space.truncated:  # the nearest stand in, with a warning
        others.sort(key=lambda mixture: mixture.miss(momenta))
        chosen = sorted((chosen + others)[: settings.nroots], key=lambda mixture: mixture.roots)
    if not chosen:
        raise ValueError(f"no state of the active space has wfnsym, with {_named(momenta)}")
    if settings.guard == "full":
        _warn_if_missed(chosen, mixtures, momenta)
    taken = {mixture.roots[np.abs(mixture.weights).argmax()] for mixture in chosen}
    needed = max(max(mixture.roots) + 1 + (mixture.miss(momenta) > purity) for mixture in chosen)
    spare = [state for root, state in enumerate(states[:needed]) if root not in taken]
    space.passed[key] = spare[: needed - len(chosen)]
    with space.runtime.active():
        matrices = [_amplitudes(mixture, states) for mixture in chosen]
    return replace(solution, summary=_summary(solution.summary, chosen)), matrices


def _levels(summary: Summary, settings: Settings) -> Iterator[list[int]]:
    """The sets of roots of one sector whose energies the solve cannot tell apart."""
    for sign in set(summary.signs):
        first, *rest = (root for root, own in enumerate(summary.signs) if own == sign)
        level = [first]
        for root in rest:
            pair = [level[-1], root]
            blur = max(settings.tol, *np.take(summary.residual_norms, pair))
            other_spin = settings.spin_sq is not None and (
                settings.spin_shift * np.ptp(np.take(summary.spin_square, pair)) > blur
            )
            if other_spin or np.ptp(np.take(summary.energies, pair)) > blur:
                yield level
                level = []
            level.append(root)
        yield level


def _unmixed(
    summary: Summary, settings: Settings, momenta: Sequence[Momentum], squares: np.ndarray
) -> list[_Mixture]:
    """In the order of the roots; `squares` is [momentum, root, root]."""
    mixtures = []
    for level in sorted(_levels(summary, settings)):
        blocks = squares[:, level][:, :, level]
        _, vectors = np.linalg.eigh(sum(_INCOMMENSURATE**k * b for k, b in enumerate(blocks)))
        means = np.einsum("ia,kij,ja->ka", vectors, blocks, vectors)
        wanted = np.all(
            [m.is_near(row, 0.5) for m, row in zip(momenta, means, strict=True)], axis=0
        )
        # States of the same momenta have been mixed at will, so H must part them again.
        alike = vectors[:, wanted]
        energies = alike.T * np.take(summary.energies, level) @ alike
        vectors[:, wanted] = alike @ np.linalg.eigh(energies)[1]
        for weights, is_wanted in zip(vectors.T, wanted, strict=True):
            mixtures.append(_Mixture(level, weights, blocks @ weights @ weights, is_wanted))
    return mixtures


def _amplitudes(mixture: _Mixture, states: Sequence[State]) -> np.ndarray:
    storage = states[mixture.roots[0]].storage
    vector = storage.empty()
    storage.runtime.device.zero(vector)
    for weight, root in zip(mixture.weights.tolist(), mixture.roots, strict=True):
        storage.runtime.algebra.add(weight, states[root].vector, vector)
    return State(storage, vector).amplitudes()


def _summary(summary: Summary, chosen: Sequence[_Mixture]) -> Summary:
    """With the energies and spins of the chosen states; the rest is that of all the roots."""
    return replace(
        summary,
        energies=[mixture.mean(summary.energies) for mixture in chosen],
        spin_square=[mixture.mean(summary.spin_square) for mixture in chosen],
    )


def _named(momenta: Sequence[Momentum]) -> str:
    return " and ".join(f"{momentum.name} = {momentum.wanted}" for momentum in momenta)


def _warn_if_missed(
    chosen: Sequence[_Mixture], mixtures: Sequence[_Mixture], momenta: Sequence[Momentum]
) -> None:
    """Warn of impure states, among those chosen and those that were passed over for them."""
    missed = [(f"root {n}", x) for n, x in enumerate(chosen) if x.miss(momenta) > _TOLERANCE]
    for x in mixtures:
        near = all(m.is_near(found, _DOUBTFUL) for m, found in zip(momenta, x.squares, strict=True))
        if near and not x.wanted and x.roots < chosen[-1].roots:
            missed.append(("a lower state that was passed over", x))
    if missed:
        found = (f"{' and '.join(f'{n:.4f}' for n in x.squares)} for {who}" for who, x in missed)
        warnings.warn(
            f"the target of wfnsym, {_named(momenta)}, was missed: found {', '.join(found)}. The "
            "orbitals of a shell may differ, or given strings may not be closed under rotations. A "
            "molecule with symmetry='D2h' or 'C2v' has no such target",
            RuntimeWarning,
            stacklevel=5,
        )
