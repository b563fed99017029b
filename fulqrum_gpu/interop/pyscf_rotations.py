"""CASSCF with the rotations among the active orbitals, which change the energy on given strings.

PySCF steps by the Hessian at fixed amplitudes. Relaxed amplitudes undo most of a rotation among
active orbitals, the more so the better the strings, so its steps are far too short and it creeps.
Here that Hessian is only the start of a BFGS iteration on the energy with relaxed amplitudes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from pyscf import lib
from pyscf.lib import logger
from pyscf.mcscf import newton_casscf
from pyscf.mcscf.casci import CASBase
from pyscf.mcscf.mc1step import CASSCF

from fulqrum_gpu.interop.pyscf_callers import NATORB, NEWTON, refusal

# These rotations are so soft that PySCF's 3e-4 leaves millihartrees, and stops on plateaus.
_GRADIENT_TOL = 1e-6
_STEPS = 10  # in one macro iteration
_MEMORY = 200  # steps
_FIRST_RADIUS, _LARGEST_RADIUS = 0.2, 0.5  # of a step, in radians
_LEVEL_SHIFT = 1e-3  # of the Hessian, which has no curvature along rotations that keep the space
_LEAST_DIAGONAL = 0.02  # in the preconditioner; PySCF's is rough for two active orbitals
_LEAST_CURVATURE = 0.2  # Powell's damping: the share of the slope that a step counts as removing
_HESSIAN_PRODUCTS, _HESSIAN_TOL = 12, 0.05
_RESIDUAL_SHARE, _LEAST_RESIDUAL = 0.01, 1e-10  # of conv_tol_grad; residuals are noise in gradients

Ci = np.ndarray | list[np.ndarray]


def prepare_for_given_strings(mc: CASBase) -> None:
    """As it starts: refuse what would fail later, and give `internal_rotation` the steps below.

    That changes the class of `mc` in place, as `state_average_` does.
    """
    if isinstance(mc, newton_casscf.CASSCF):
        raise refusal(NEWTON, ". Use mc.internal_rotation = True")
    if mc.natorb and mc.canonicalization:
        raise refusal(NATORB)
    if not isinstance(mc, CASSCF):
        return
    if not mc.internal_rotation:
        logger.warn(
            mc,
            "On given strings the energy depends on rotations among the active orbitals. They are "
            "left out; mc.internal_rotation = True optimises them.",
        )
        return
    if mc.conv_tol_grad is None:
        mc.conv_tol_grad = min(mc.conv_tol**0.5, _GRADIENT_TOL)
    if not isinstance(mc, _Relaxed):
        logger.info(mc, "With internal_rotation on given strings, orbital steps are BFGS steps.")
        lib.set_class(mc, (_Relaxed, type(mc)))


class _Point(NamedTuple):
    """Orbitals, as a rotation of the macro iteration's first, with their relaxed amplitudes."""

    rotation: np.ndarray
    ci: Ci
    gradient: np.ndarray
    hessian: Callable[[np.ndarray], np.ndarray]  # at fixed amplitudes
    diagonal: np.ndarray

    def newton_step(self, right: np.ndarray) -> np.ndarray:
        """About hessian^-1 right, by conjugate gradients for as long as it curves upwards."""
        scale = np.maximum(np.abs(self.diagonal), _LEAST_DIAGONAL)
        x, residual, direction = np.zeros_like(right), right, right / scale
        for _ in range(_HESSIAN_PRODUCTS):
            product = self.hessian(direction) + _LEVEL_SHIFT * direction
            curvature, before = direction @ product, residual @ (residual / scale)
            if curvature <= 0:
                return x + direction
            x = x + before / curvature * direction
            residual = residual - before / curvature * product
            if np.linalg.norm(residual) < _HESSIAN_TOL * np.linalg.norm(right):
                break
            direction = residual / scale + residual @ (residual / scale) / before * direction
        return x


class _History:
    """The steps so far, with the change of the gradient in each, and the radius of trust."""

    def __init__(self) -> None:
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []
        self._radius = _FIRST_RADIUS

    def step(self, point: _Point) -> np.ndarray:
        """By the two-loop recursion of limited-memory BFGS."""
        x, weights = -point.gradient, []
        for step, change in reversed(self._pairs):
            weights.append(step @ x / (step @ change))
            x = x - weights[-1] * change
        x = point.newton_step(x)
        for step, change in self._pairs:
            x = x + (weights.pop() - change @ x / (step @ change)) * step
        return x * min(1.0, self._radius / np.linalg.norm(x))

    def accepts(self, step: np.ndarray, before: np.ndarray, after: np.ndarray) -> bool:
        """Learn from the gradients at both ends of a step, and tell whether it went downhill.

        Their mean tells that. The solver's energies cannot, as they leave out a spin penalty.
        """
        slope, length = step @ before, float(np.linalg.norm(step))
        change = after - before
        # Where the energy curves downwards or hardly at all, the next step is made longer.
        if (lack := -_LEAST_CURVATURE * slope - step @ change) > 0:
            change = change + lack / slope * before
        self._pairs = [*self._pairs[1 - _MEMORY :], (step, change)]
        downhill = bool(slope + step @ after < 0)
        self._radius = (
            min(max(self._radius, 2 * length), _LARGEST_RADIUS) if downhill else length / 2
        )
        return downhill


class _Relaxed(CASSCF):
    """Only the orbital step is new: PySCF's own drivers call it, and judge the convergence."""

    __name_mixin__ = "InternalRotation"

    def micro_cycle_scheduler(self, envs: object) -> int:
        return 1

    def casci(self, *args: object, **kwargs: object) -> tuple[float, float, Ci]:
        wanted = _RESIDUAL_SHARE * (self.conv_tol_grad or self.conv_tol**0.5)
        with ExitStack() as stack:
            for solver in getattr(self.fcisolver, "fcisolvers", [self.fcisolver]):
                own = solver.conv_tol_residual or solver.conv_tol**0.5
                residual = min(own, max(wanted, _LEAST_RESIDUAL))
                stack.enter_context(lib.temporary_env(solver, conv_tol_residual=residual))
            return super().casci(*args, **kwargs)

    def rotate_orb_cc(
        self,
        mo: np.ndarray,
        fcivec: Callable[[], Ci],
        fcasdm1: Callable[[], np.ndarray],
        fcasdm2: Callable[[], np.ndarray],
        eris: object,
        x0_guess: _History | None = None,
        conv_tol_grad: float = 1e-4,
        max_stepsize: float | None = None,
        verbose: object = None,
    ) -> Iterator[tuple[np.ndarray, np.ndarray, int, _History]]:
        """Yield the rotation, the first gradient, the count of steps, and the next `x0_guess`."""
        history, log = x0_guess or _History(), logger.new_logger(self, verbose)
        gradient, _, hessian, diagonal = self.gen_g_hop(mo, 1, fcasdm1(), fcasdm2(), eris)
        point, steps = _Point(np.eye(mo.shape[1]), fcivec(), gradient, hessian, diagonal), 0
        while steps < _STEPS and np.linalg.norm(point.gradient) >= conv_tol_grad:
            steps += 1
            step = history.step(point)
            rotation = self.update_rotate_matrix(step, point.rotation)
            orbitals = self.rotate_mo(mo, rotation)
            eris = self.ao2mo(orbitals)
            energy, _, ci = self.casci(orbitals, point.ci, eris, log)
            densities = self.fcisolver.make_rdm12(ci, self.ncas, self.nelecas)
            after, _, hessian, diagonal = self.gen_g_hop(orbitals, 1, *densities, eris)
            log.debug(
                "    BFGS step %d  E = %.15g  |g| = %.3g", steps, energy, np.linalg.norm(after)
            )
            if history.accepts(step, point.gradient, after):
                point = _Point(rotation, ci, after, hessian, diagonal)
        yield point.rotation, gradient, steps, history
