"""Noticing that PySCF wants a state on given strings for a nuclear gradient that will be wrong.

Its formulas hold where the energy is stationary in the amplitudes and in all orbital rotations.
"""

import warnings
from collections.abc import Callable

from pyscf.mcscf.casci import CASBase
from pyscf.mcscf.mc1step import CASSCF

from fulqrum_gpu.interop.pyscf_callers import pyscf_frames

_HARMLESS_PENALTY = 1e-7  # hartree; its derivative is what the gradient of <H> lacks


def warn_if_for_wrong_gradient(penalty: Callable[[], float]) -> None:
    """`penalty` gives what the state pays for its spin."""
    mc = _differentiated()
    if mc is None:
        return
    if not isinstance(mc, CASSCF) or not mc.internal_rotation or mc.extrasym is not None:
        cause = (
            "rotations among the active orbitals change it here, and have not all been optimised. "
            "Run a CASSCF with mc.internal_rotation = True"
        )
    elif not mc.converged:
        cause = "the CASSCF has not converged"
    elif penalty() > _HARMLESS_PENALTY:
        cause = "the penalty of fix_spin_ acts on this state, whose spin is not the one asked for"
    else:
        return
    warnings.warn(
        f"nuclear gradients on given strings are not the derivative of the energy: {cause}",
        RuntimeWarning,
        stacklevel=3,
    )


def _differentiated() -> CASBase | None:
    """The calculation whose gradient is being formed, if any."""
    for name, frame in pyscf_frames():
        *modules, function = name.split(".")
        if modules[0] == "mcscf" and function == "kernel":  # run by a gradient's scanner
            return None
        mc = getattr(frame.f_locals.get("self"), "base", None) if "grad" in modules else None
        if isinstance(mc, CASBase):
            return mc
    return None
