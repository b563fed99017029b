"""What the user has asked of PySCF. It tells a solver nothing of that, so the call stack must."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

import numpy as np
from pyscf.fci import FCIvector
from pyscf.mcscf.casci import CASBase

NATORB = "natorb (natural orbitals in the active space)"
NEWTON = "newton (second-order CASSCF)"
#: By the start of a function's full name within PySCF.
_NAMES = {
    "mrpt.nevpt2": "NEVPT2",
    "mrpt.caspt2": "CASPT2",
    "mcscf.newton_casscf": NEWTON,
    "mcscf.casci.cas_natorb": NATORB,
    "mcscf.addons.spin_square": "mcscf.spin_square",
    "grad.sacasscf": "the nuclear gradient of one state of an average",
    "df.grad.sacasscf": "the nuclear gradient of one state of an average",
    "grad.mcpdft": "the nuclear gradient of MC-PDFT",
}


def pyscf_frames() -> Iterator[tuple[str, FrameType]]:
    """From the innermost outwards, each with a name such as "mcscf.casci.kernel"."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        package, _, module = str(frame.f_globals.get("__name__")).partition(".")
        if package == "pyscf" and not module.startswith("lib."):
            yield f"{module}.{frame.f_code.co_name}", frame


def called_by_user(method: str) -> str:
    """The name of the calculation that has called this method of the solver, or else its own."""
    outermost_first = [name for name, _ in pyscf_frames()][::-1]
    for name in outermost_first:
        for start, known in _NAMES.items():
            if name.startswith(start):
                return known
    return f"pyscf.{outermost_first[0]}" if outermost_first else method


def needs_full_space(method: str) -> ValueError:
    """The refusal of whatever has called this method on given strings."""
    name = called_by_user(method)
    advice = ". Use mc.fcisolver.spin_square" if "spin_square" in name else ""
    return refusal(name, advice)


def refusal(name: str, advice: str = "") -> ValueError:
    """That of a calculation on given strings."""
    return ValueError(f"{name} needs the full CI space, but the solver was given strings{advice}")


def running_method() -> CASBase | None:
    """The CASCI or CASSCF whose kernel is running."""
    for name, frame in pyscf_frames():
        if name.endswith(".kernel") and isinstance(mc := frame.f_locals.get("self"), CASBase):
            return mc
    return None


class GivenStringsVector(FCIvector):
    """Says why PySCF's functions, which bypass the solver, fail to give it the full shape."""

    def reshape(self, *args: object, **kwargs: object) -> np.ndarray:
        try:
            return super().reshape(*args, **kwargs)
        except ValueError:
            if next(pyscf_frames(), None) is None:
                raise
            raise needs_full_space("reshape") from None
