"""What a solve is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

import numpy as np

from fulqrum_gpu.config import PRECISIONS, GpuConfig
from fulqrum_gpu.model.checks import require_choice, require_count, require_number

SOLVERS = ("auto", "primme", "davidson")
#: An integer in the numbering of orbsym, or a determinant as (alpha string, beta string).
Irrep = int | Sequence[int | str]
Guard = Literal["full", "search", "none"]


class SolverKeywords(TypedDict, total=False):
    """The settings that users give by name."""

    nroots: int
    tol: float
    spin_sq: float | None
    spin_shift: float
    irrep: Irrep | None
    orbsym: Sequence[int] | np.ndarray | None
    max_matvecs: int | None
    solver: str
    precision: str
    checkpoint_interval: float | None


@dataclass(frozen=True)
class Settings:
    """The solver's own arguments; `solve` describes those that it takes.

    Attributes:
        gpu_basis: where PRIMME's basis must live; None for wherever it can.
        guard: against missing a lower state. "full" is an admixture to the start, and a search
            where the spectrum asks for one. The others are for runs that are short on purpose, and
            take a guess as it is: after "search" the search is made beyond `max_matvecs`, and after
            "none" only an exact result counts as converged.
        or_fewer: whether a space with fewer states than `nroots` gives those, and is not refused.
        orbsym_checked: whether the caller has held `orbsym` against the integrals, with a
            tolerance of its own.
        merge_irreps: whether all irreps share one sector for each sign. That takes fewer and larger
            products, and leaves the roots without labels.
        thorough: whether every sector is searched whole, from white noise and in FP64.
    """

    nroots: int = 1
    tol: float = 1e-5
    spin_sq: float | None = None
    spin_shift: float = 0.1
    irrep: Irrep | None = None
    orbsym: Sequence[int] | np.ndarray | None = None
    max_matvecs: int | None = None
    solver: str = "auto"
    checkpoint_interval: float | None = None
    gpu_basis: bool | None = None
    guard: Guard = "full"
    precision: str = "auto"
    or_fewer: bool = False
    orbsym_checked: bool = False
    merge_irreps: bool = False
    thorough: bool = False

    def under(self, config: GpuConfig) -> "Settings":
        """With the config's search, and its precision unless one was given."""
        given = not isinstance(self.precision, str) or self.precision != "auto"
        precision = self.precision if given else config.precision
        return replace(self, precision=precision, thorough=config.search == "thorough")

    def check(self, dimension: int) -> None:
        """Refuse what cannot be right for any Hamiltonian on so many determinants."""
        require_count("nroots", self.nroots, 1)
        if self.nroots > dimension and not self.or_fewer:
            raise ValueError(f"nroots={self.nroots} exceeds the dimension, {dimension}")
        require_number("tol (the residual norm)", self.tol, 0, 1e3, open_low=True)
        require_choice("solver", self.solver, SOLVERS)
        require_choice("precision", self.precision, PRECISIONS)
        if self.max_matvecs is not None:
            require_count("max_matvecs", self.max_matvecs, 1)
        if self.checkpoint_interval is not None:
            interval = self.checkpoint_interval
            require_number("checkpoint_interval", interval, 0, np.inf, open_low=False)
