"""How far a state is from an eigenstate of the whole space."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SecondOrder:
    """What `pt2` returns, in hartree. Errors are standard errors, and 0 where the sum is exact.

    Attributes:
        energy: <H> of the normalised state.
        correction: the sum over the determinants D outside the subspace of
            <D|H|psi>^2 / (<H> - <D|H|D>).
        variance: <H^2> - <H>^2, with H on the whole space.
    """

    energy: float
    correction: float
    correction_error: float
    variance: float
    variance_error: float
