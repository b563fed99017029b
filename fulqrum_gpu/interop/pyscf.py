"""A CI solver for PySCF's CASCI and CASSCF: `mc.fcisolver = FCISolver()`."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Self, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike
from pyscf import gto
from pyscf.fci import FCIvector
from pyscf.lib import logger

from fulqrum_gpu.api.solve import warn_of_misses
from fulqrum_gpu.interop.active_space import ASSIGN_FIRST
from fulqrum_gpu.interop.pyscf_arguments import (
    Ci0,
    Nelec,
    checked_strings,
    checked_symmetry,
    electron_counts,
    starting_states,
)
from fulqrum_gpu.interop.pyscf_callers import GivenStringsVector, needs_full_space, running_method
from fulqrum_gpu.interop.pyscf_roots import solve_for_momenta
from fulqrum_gpu.interop.pyscf_rotations import prepare_for_given_strings
from fulqrum_gpu.interop.pyscf_states import StateMethods
from fulqrum_gpu.interop.pyscf_symmetry import even_spins, wanted_momenta, within_irrep
from fulqrum_gpu.interop.ranks import of_first_rank
from fulqrum_gpu.methods.settings import Guard, Settings
from fulqrum_gpu.model import checks
from fulqrum_gpu.model.checks import require_count, require_number
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.options import Keywords, check_options
from fulqrum_gpu.parallel.team import Team

_RESPONSE_CYCLES = 4  # between orbital steps, as CASSCF's ci_response_space
_SETTINGS = ("conv_tol", "conv_tol_residual", "max_cycle", "nroots", "spin", "orbsym", "wfnsym")
#: An energy with its (alpha, beta) matrix, or for several roots an array and a list.
Roots = tuple[float | np.ndarray, np.ndarray | list[np.ndarray]]


class _Call(TypedDict, total=False):
    """The keywords of PySCF's kernel that count here."""

    ecore: float
    tol: float
    max_cycle: int
    nroots: int
    orbsym: Sequence[int] | None
    wfnsym: int | str | None


class FCISolver(StateMethods):
    """The lowest states of an active space, on all its determinants or on given strings.

    Args:
        mol: gives the log's settings, and the point group where `wfnsym` is a name.
        singlet: as in `pyscf.fci.solver`, keeps to states with C = C^T, which have even S.
        alpha_strs, beta_strs: as in `solve`. CI matrices follow each list's ascending order.
        solver, precision: as in `solve`.
        symmetry: 8, or 4 for integrals of complex orbitals, as in `MolecularHamiltonian`.
        operator_options: keywords of TileGPUResidentHamiltonian, and the attributes from `conv_tol`
            to `wfnsym`. Without `comm` each process solves alone; with it, all ranks must make the
            same calls, and rank 0's integrals are used.

    Attributes:
        conv_tol: the tolerance on the energy; the residual norm must reach its square root, or
            `conv_tol_residual` if that is set.
        max_cycle: a cap on the products for each root, or None.
        nroots, spin, orbsym, wfnsym: as in PySCF.
        converged: whether the last run reached its tolerance, for every root.
        eci, ci: what the last run returned. Energies are <H>, without the penalty of `fix_spin_`.
    """

    precision: str = "auto"
    singlet: bool = False
    conv_tol: float = 1e-10
    conv_tol_residual: float | None = None
    max_cycle: int | None = None
    nroots: int = 1
    orbsym: Sequence[int] | None = None
    wfnsym: int | str | None = None

    def __init__(
        self,
        mol: gto.Mole | None = None,
        singlet: bool = False,
        *,
        alpha_strs: object = None,
        beta_strs: object = None,
        solver: str = "auto",
        precision: str = "auto",
        symmetry: int = 8,
        **operator_options: object,
    ) -> None:
        if mol is not None and not hasattr(mol, "groupname"):
            raise ValueError(
                f"mol must be a PySCF molecule, not {type(mol).__name__}; strings go in alpha_strs"
            )
        if not isinstance(singlet, bool | np.bool_):
            raise ValueError(f"singlet must be True or False, not {type(singlet).__name__}")
        for name in operator_options.keys() & _SETTINGS:
            setattr(self, name, operator_options.pop(name))
        keywords = cast(Keywords, operator_options)
        comm = keywords.setdefault("comm", None)
        check_options(getattr(comm, "size", 1), keywords)
        super().__init__((alpha_strs, beta_strs), keywords)
        self.mol = mol
        self.singlet = singlet
        self.symmetry = checks.checked_symmetry(symmetry)
        self.solver = solver
        self.precision = precision
        self.converged = False
        self.eci: float | np.ndarray | None = None
        self.ci: np.ndarray | list[np.ndarray] | None = None
        if mol is not None:
            self.stdout, self.verbose = mol.stdout, mol.verbose

    def __getattr__(self, name: str) -> object:
        if name == "nevpt_intermediate" and self._truncated:  # else NEVPT2 bypasses the solver
            raise needs_full_space(name)
        # A state-averaged mc asks for these of a solver that took the place of the wrapped one.
        advice = f". {ASSIGN_FIRST}" if name in ("weights", "e_states") else ""
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{advice}")

    def dump_flags(self, verbose: object = None) -> Self:
        log = logger.new_logger(self, verbose)
        log.info("******** %s ********", type(self))
        for name in ("solver", "precision", "conv_tol", "max_cycle", "nroots", "spin", "wfnsym"):
            log.info("%s = %s", name, getattr(self, name))
        # CASCI and CASSCF call this as they start, and give no other sign of their settings.
        if self._strings[0] is not None and (mc := running_method()) is not None:
            counts = electron_counts(mc.nelecas, self.spin)
            if not all(spin.complete for spin in checked_strings(self._strings, mc.ncas, counts)):
                prepare_for_given_strings(mc)
        return self

    def kernel(
        self,
        h1e: ArrayLike,
        eri: ArrayLike,
        norb: int,
        nelec: Nelec,
        ci0: Ci0 = None,
        **kwargs: Unpack[_Call],
    ) -> Roots:
        """The energy and the (alpha, beta) matrix; for several roots, an array and a list.

        These are shorter than `nroots` if the space has fewer states.

        Takes `ecore`, and `tol`, `max_cycle`, `nroots`, `orbsym` and `wfnsym` in place of the
        attributes; PySCF's other keywords tune its own solver. Failing to converge warns, unless
        `max_cycle` was passed here, which asks for a short run.
        """
        short = kwargs.get("max_cycle") is not None
        return self._run(h1e, eri, norb, nelec, ci0, kwargs, "search" if short else "full")

    def approx_kernel(
        self,
        h1e: ArrayLike,
        eri: ArrayLike,
        norb: int,
        nelec: Nelec,
        ci0: Ci0 = None,
        **kwargs: Unpack[_Call],
    ) -> Roots:
        """A few steps from `ci0`, which is all that CASSCF wants between orbital updates.

        No lower state is looked for, so only a space that is solved densely counts as converged.
        """
        call = _Call(max_cycle=_RESPONSE_CYCLES) | kwargs
        return self._run(h1e, eri, norb, nelec, ci0, call, "none")

    def _run(
        self,
        h1e: ArrayLike,
        eri: ArrayLike,
        norb: int,
        nelec: Nelec,
        ci0: Ci0,
        call: _Call,
        guard: Guard,
    ) -> Roots:
        self.converged = False
        given = cast(_Call, {name: value for name, value in call.items() if value is not None})
        comm, config = self._options["comm"], self._options.get("config")
        with closing(Team(LocalComm() if comm is None else comm, config)) as team, team.together():
            counts = electron_counts(nelec, self.spin)
            hamiltonian = MolecularHamiltonian(
                h1e, eri, given.get("ecore", 0.0), nelec=counts, symmetry=self.symmetry
            )
            if hamiltonian.norb != norb:
                raise ValueError(
                    f"norb is {norb}, but the integrals have {hamiltonian.norb} orbitals"
                )
            orbsym, wfnsym = given.get("orbsym", self.orbsym), given.get("wfnsym", self.wfnsym)
            symmetry = checked_symmetry(orbsym, wfnsym, norb, self.mol)
            settings = self._settings(given, counts, guard)
            hamiltonian = of_first_rank(team, hamiltonian)
            # CASSCF derives tolerances from its orbital gradient, so they round differently too.
            settings = replace(settings, tol=min(team.gather(settings.tol)))
        space = self._space(norb, counts)
        available, single, momenta = math.prod(space.shape), settings.nroots == 1, []
        with space.runtime.active():
            starts = starting_states(ci0, available)
            if symmetry is not None:
                settings = within_irrep(settings, symmetry, hamiltonian, space, starts)
                irrep = cast(int, settings.irrep)
                momenta = wanted_momenta(symmetry, irrep, hamiltonian, space, starts)
            asked = settings
            if self.singlet:
                settings, available = even_spins(settings, hamiltonian, space)
        if momenta:
            solution, matrices = solve_for_momenta(
                space, hamiltonian, settings, starts, momenta, available
            )
        else:
            solution, matrices = space.solve(hamiltonian, settings, starts)
        if guard == "full":
            warn_of_misses(solution, asked)
        energies = np.array(solution.summary.energies)
        states = [m.view(GivenStringsVector if space.truncated else FCIvector) for m in matrices]
        self.converged = solution.summary.converged
        self.norb = norb
        self.nelec = counts
        roots: Roots = (energies[0], states[0]) if single else (energies, states)
        self.eci, self.ci = roots
        return roots

    def _settings(self, given: _Call, counts: tuple[int, int], guard: Guard) -> Settings:
        nroots, tol = given.get("nroots", self.nroots), given.get("tol", self.conv_tol)
        cycles = given.get("max_cycle", self.max_cycle)
        require_number("conv_tol", tol, 0, 1e6, open_low=True)
        if cycles is not None:
            require_count("max_cycle", cycles, 1)
        shift, spin_sq = self._spin_penalty(counts)
        return Settings(
            nroots=nroots,
            tol=self.conv_tol_residual or math.sqrt(tol),
            spin_sq=spin_sq if shift else None,
            spin_shift=shift,
            # The start and the final check take one product each.
            max_matvecs=None if cycles is None else nroots * (cycles + 2),
            solver=self.solver,
            precision=self.precision,
            guard=guard,
            or_fewer=True,
        )
