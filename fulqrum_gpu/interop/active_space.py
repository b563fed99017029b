"""One set of strings under changing integrals, with vectors as PySCF's (alpha, beta) matrices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.interop.sector import SectorCore, SectorTarget, require_symmetric, string_irreps
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import real_array
from fulqrum_gpu.operator.density import density_matrices
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.options import require_same
from fulqrum_gpu.operator.space import Space
from fulqrum_gpu.operator.spin import add_spin_square
from fulqrum_gpu.operator.vectors import to_device
from fulqrum_gpu.solvers.branch import Branch
from fulqrum_gpu.solvers.choice import choose_solver, least_vectors
from fulqrum_gpu.solvers.core import Core, CoreMatrix, core_size
from fulqrum_gpu.solvers.iterate import Iteration
from fulqrum_gpu.solvers.progress import Progress
from fulqrum_gpu.solvers.result import Result
from fulqrum_gpu.solvers.solve import Settings
from fulqrum_gpu.solvers.start import starting_vectors
from fulqrum_gpu.solvers.target import Penalty, Tally, Target

#: The orbitals' irreps, and the state's if it is given.
Symmetry = tuple[np.ndarray, int | None]

ASSIGN_FIRST = (
    "Assign mc.fcisolver right after creating mc: a new solver loses the nroots, spin, wfnsym, "
    "fix_spin_ and state_average_ of the one before it"
)


class ActiveSpace:
    """The links, grid and exchange are built once. All methods are collective."""

    def __init__(
        self, hamiltonian: MolecularHamiltonian, strings: tuple[Any, Any], options: dict[str, Any]
    ) -> None:
        self.engine = Engine(hamiltonian, *strings, vectors=least_vectors(1), **options)
        self.shape = len(self.engine.strings[0]), len(self.engine.strings[1])
        self.truncated = any(len(s) < math.comb(s.norb, s.nelec) for s in self.engine.strings)

    def matrix(self, ci: Any) -> np.ndarray:
        ci = real_array(ci, "the CI vector")
        flat = ci.size == self.engine.dimension == max(ci.shape, default=0)
        if not (flat or ci.shape[-2:] == self.shape) or ci.size != self.engine.dimension:
            raise ValueError(
                f"the CI vector has shape {ci.shape}, but the alpha and beta strings give "
                f"{self.shape}. {ASSIGN_FIRST}. Set mc.ci = None to drop an earlier run's vector"
            )
        return ci.reshape(self.shape)

    def _block(self, ci: Any) -> Array:
        rows, columns = self.engine.rows, self.engine.columns
        block = self.matrix(ci).T[rows.start : rows.stop, columns.start : columns.stop]
        return to_device(self.engine, block)

    def rdms(self, ci: Any, rank: int, spin_summed: bool) -> Any:
        with self.engine.active():
            return density_matrices(self.engine, self._block(ci), rank, spin_summed)

    def spin_square(self, ci: Any) -> float:
        engine = self.engine
        with engine.active():
            x, y = self._block(ci), engine.device.zeros(engine.n_local)
            add_spin_square(engine, x, y, 1.0, 0.0)
            return max(0.0, float(engine.team.sum(engine.device.dots(x[None], y))[0]))

    def solve(
        self,
        hamiltonian: MolecularHamiltonian,
        settings: Settings,
        starts: Sequence[Any],
        symmetry: Symmetry | None,
        *,
        guard: bool,
    ) -> tuple[Result, str | None]:
        """The states, and why they have not converged, or None. The result shares the engine."""
        engine, nroots, tol = self.engine, settings.nroots, settings.tol
        with engine.active(), engine.limiting_blas():
            settings.check(engine.dimension)
            require_same(engine.team, {"solver settings": (settings, len(starts))})
            if hamiltonian is not engine.terms.hamiltonian:
                engine.update_integrals(hamiltonian)
            target = self._target(settings, starts, symmetry)
            choice = choose_solver(target.space, settings.solver, None, nroots)
            matrix = CoreMatrix(engine, target.penalty, core_size(nroots, engine.dimension))
            spectrum = matrix.solve(0)
            sector = target if isinstance(target, SectorTarget) else None
            if sector:
                core: Core = SectorCore(sector, matrix, spectrum)
            else:
                core = Core(target.space, matrix, spectrum, spectrum[0])
            blocks = (self._block(start) for start in starts[:nroots])
            guesses = (block * sector.mask for block in blocks) if sector else blocks
            branches = [Branch(target, core)]
            starting_vectors(branches, guesses, nroots, tol, guard=guard)
            progress = Progress(engine.team, target.tally, tol, None, None)
            iteration = Iteration(branches, choice, progress, tol, settings.max_matvecs, None, {})
            facts, why = iteration.run(searching=guard)
            states = iteration.states()
            if sector and min(target.norm(x * sector.mask) for x in states) < 0.99:
                raise ValueError("states of this wfnsym lie too high to be found without a ci0")
            return Result(engine, states, facts), why

    def _target(
        self, settings: Settings, starts: Sequence[Any], symmetry: Symmetry | None
    ) -> Target:
        engine, hamiltonian, penalty = self.engine, self.engine.terms.hamiltonian, None
        nelec = engine.strings[0].nelec, engine.strings[1].nelec
        if settings.spin_sq is not None:
            penalty = Penalty.checked(settings.spin_sq, settings.spin_shift, hamiltonian, nelec)
        if symmetry is None:
            return Target(Space(engine), penalty, Tally())
        orbsym, wfnsym = symmetry
        require_symmetric(hamiltonian, orbsym)
        # As in PySCF: the symmetry of the start, or else of filling the orbitals in order.
        if wfnsym is None and starts:
            alpha, beta = string_irreps(engine, orbsym)
            a, b = np.unravel_index(np.abs(self.matrix(starts[0])).argmax(), self.shape)
            wfnsym = int(alpha[a] ^ beta[b])
        elif wfnsym is None:
            wfnsym = int(np.bitwise_xor.reduce(orbsym[min(nelec) : max(nelec)]))
        target = SectorTarget(engine, penalty, orbsym, wfnsym)
        if target.dimension < settings.nroots:
            raise ValueError(
                f"only {target.dimension} determinants have wfnsym={wfnsym}, which is too few for "
                f"nroots={settings.nroots}"
            )
        return (
            target
            if target.dimension < engine.dimension
            else Target(Space(engine), penalty, Tally())
        )
