"""Noticing that PySCF wants a state for a nuclear gradient."""

import traceback
import warnings


def warn_if_for_gradient() -> None:
    """For states of a truncated space. PySCF offers no hook, so the callers' modules must tell."""
    for frame, _ in traceback.walk_stack(None):
        package, *modules = str(frame.f_globals.get("__name__")).split(".")
        if package == "pyscf" and "grad" in modules:
            warnings.warn(
                "nuclear gradients on given strings are not the derivative of the energy: PySCF's "
                "leave out rotations among the active orbitals, which change it here. They hold "
                "only for a CASSCF that has converged with internal_rotation=True and without "
                "fix_spin_; else use the full space, or finite differences",
                RuntimeWarning,
                stacklevel=3,
            )
            return
