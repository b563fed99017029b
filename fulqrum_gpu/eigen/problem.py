"""What every eigensolver is given, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.parallel.algebra import Algebra

#: apply(x, y) writes A x to y.
Apply = Callable[[Array, Array], object]
#: precondition(r, out, shift) writes about |A - shift|^-1 r to out, which may be r. Taken in
#: magnitude it is positive definite, and with a small basis excited states converge far better.
Precondition = Callable[[Array, Array, float], object]
#: on_iteration(products, values, residual norms) follows each step on every rank, and returns True
#: to end the solve. Roots are taken in turn; one not yet reached has an infinite residual.
OnIteration = Callable[[int, np.ndarray, np.ndarray], bool]


@dataclass(frozen=True)
class Eigenproblem:
    """A real symmetric operator A on vectors of which each rank has a flat part."""

    algebra: Algebra
    dimension: int  # over all ranks
    apply: Apply
    precondition: Precondition | None = None


@dataclass(frozen=True)
class Goal:
    """The `nroots` lowest pairs, to a residual norm below `tol`, with a basis of so many vectors.

    A solve also ends at `max_matvecs` products, though every starting vector is multiplied.
    """

    nroots: int
    tol: float
    basis: int
    max_matvecs: int | None = None
    on_iteration: OnIteration = lambda products, values, residual_norms: False


@dataclass(frozen=True)
class Ritz:
    """The solver's best pairs; `vectors` has a row for each, and lives on the device."""

    values: np.ndarray
    vectors: Array
    residual_norms: np.ndarray
    matvecs: int
    converged: bool


#: Gives the starting vectors as rows, and keeps no hold on them: the solver may overwrite or free
#: them, which can be the memory that decides whether a solve fits.
Start = Callable[[], Array]
#: Collective.
Eigensolver = Callable[[Eigenproblem, Start, Goal], Ritz]
