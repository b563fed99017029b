"""What every eigensolver is given, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.parallel.algebra import Algebra
from fulqrum_gpu.parallel.short_algebra import ShortAlgebra

#: apply(x, y) writes A x to y.
Apply = Callable[[Array, Array], object]
#: precondition(r, out, shift) writes about |A - shift|^-1 r to out, which may be r. Taken in
#: magnitude it is positive definite, and with a small basis excited states converge far better.
Precondition = Callable[[Array, Array, float], object]
#: on_iteration(products, values, residual norms) follows each step on every rank, and returns True
#: to end the solve. Roots are taken in turn; one not yet reached has an infinite residual.
OnIteration = Callable[[int, np.ndarray, np.ndarray], bool]


class CheapProblem(Protocol):
    """The same operator on short vectors, as B = factor (A - shift), to a few digits."""

    algebra: ShortAlgebra
    factor: float
    shift: float

    def apply(self, x: Array, y: Array) -> None:
        """y = B x, for x of about norm 1."""

    def precondition(self, x: Array, out: Array, value: float, gain: float) -> None:
        """out = a multiple of about |A - value|^-1 x, whose norm is at most gain |x|."""


@dataclass(frozen=True)
class Eigenproblem:
    """A real symmetric operator A on vectors of which each rank has a flat part."""

    algebra: Algebra
    dimension: int  # over all ranks
    apply: Apply
    precondition: Precondition | None = None
    cheap: Callable[[], CheapProblem] | None = None  # what it gives holds one short vector


@dataclass(frozen=True)
class Goal:
    """The `nroots` lowest pairs, to a residual norm below `tol`, with a basis of so many vectors.

    A solve also ends at `max_matvecs` products, though every starting vector is multiplied.
    `rough` says that the start is far from converged, so that a cheap product of it loses nothing.
    """

    nroots: int
    tol: float
    basis: int
    max_matvecs: int | None = None
    on_iteration: OnIteration = lambda products, values, residual_norms: False
    rough: bool = False


@dataclass(frozen=True)
class Ritz:
    """The solver's best pairs; `vectors` has a row for each, and lives on the device.

    Attributes:
        exact: whether the values and residual norms are from a fresh FP64 product of each vector.
        gave_up: why cheap products have stopped helping, if that ended the solve.
    """

    values: np.ndarray
    vectors: Array
    residual_norms: np.ndarray
    matvecs: int
    converged: bool
    exact: bool = False
    gave_up: str | None = None


#: Gives the starting vectors as rows, and keeps no hold on them: the solver may overwrite or free
#: them, which can be the memory that decides whether a solve fits.
Start = Callable[[], Array]
#: Collective.
Eigensolver = Callable[[Eigenproblem, Start, Goal], Ritz]
