"""Find and load PRIMME, and reach its parameters by name through its C interface."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_void_p
from typing import Any

from fulqrum_gpu.eigen.primme import release

_REMEDY = f"run `{release.BUILD_COMMAND}`"
_INTEGER, _DOUBLE = 0, 1  # primme_type
_SIGNATURES = {
    "primme_params_create": (c_void_p, []),
    "primme_params_destroy": (c_int, [c_void_p]),
    "primme_set_method": (c_int, [c_int, c_void_p]),
    "primme_set_member": (c_int, [c_void_p, c_int, c_void_p]),
    "primme_get_member": (c_int, [c_void_p, c_int, c_void_p]),
    "primme_member_info": (c_int, [c_void_p] * 4),
    "primme_constant_info": (c_int, [c_char_p, POINTER(c_int)]),
    "dprimme": (c_int, [c_void_p] * 4),
}
_BRIDGE_SIGNATURES = {
    "cublas_dprimme": (c_int, [c_void_p] * 4),
    "fulqrum_gpu_set_device": (None, [c_void_p, c_int]),
}


def primme_status(gpu: bool) -> str | None:
    """None if PRIMME can keep its basis on the GPU (or on the host); else why not."""
    try:
        load_library(gpu)
    except RuntimeError as error:
        return str(error)
    return None


def load_library(gpu: bool) -> ctypes.CDLL:
    """The library named by the environment, else the built one, else the `primme` extra's."""
    path = _locate()
    try:
        library = _open(path)
    except (OSError, AttributeError) as error:
        raise RuntimeError(f"cannot load PRIMME from {path} ({error}); {_REMEDY}") from None
    if gpu and not _has_bridge(library):
        raise RuntimeError(f"the PRIMME in {path} is for the host only; {_REMEDY}")
    return library


def _locate() -> str:
    if named := os.environ.get(release.LIBRARY_VARIABLE):
        if not os.path.isfile(named):
            raise RuntimeError(
                f"{release.LIBRARY_VARIABLE} names {named}, which is not a file; {_REMEDY}"
            )
        return os.path.abspath(named)
    for folder in release.library_folders():
        if os.path.isfile(folder / release.LIBRARY_NAME):
            return str(folder / release.LIBRARY_NAME)
    extra = importlib.util.find_spec("primme")
    if extra is not None and extra.origin is not None and extra.origin.endswith(".so"):
        return extra.origin
    raise RuntimeError(f"PRIMME is not installed; {_REMEDY}")


def _has_bridge(library: ctypes.CDLL) -> bool:
    return hasattr(library, "fulqrum_gpu_bridge_version")


@functools.cache
def _open(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    signatures: dict[str, Any] = dict(_SIGNATURES)
    if _has_bridge(library):
        if c_int.in_dll(library, "fulqrum_gpu_bridge_version").value != release.BRIDGE_VERSION:
            raise OSError("it was built by another version of this package")
        for name in (c_char_p.in_dll(library, "fulqrum_gpu_routines").value or b"").split():
            slot = c_void_p.in_dll(library, f"fulqrum_gpu_{name.decode()}")
            slot.value = _scipy_routine(name.decode())
        signatures |= _BRIDGE_SIGNATURES
    for symbol, (result, arguments) in signatures.items():
        function = getattr(library, symbol)
        function.restype, function.argtypes = result, arguments
    return library


def _scipy_routine(name: str) -> int:
    """The address of a BLAS or LAPACK routine, from the capsules that SciPy exports to Cython."""
    from scipy.linalg import cython_blas, cython_lapack  # slow to import

    capsule = (vars(cython_blas)["__pyx_capi__"] | vars(cython_lapack)["__pyx_capi__"])[name]
    get_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if b"int64" in signature or b"long" in signature:
        raise OSError("it needs a SciPy whose BLAS takes 32-bit integers")
    return get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)


class Parameters:
    """A `primme_params`, whose members are read and written under PRIMME's names."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.address: int = library.primme_params_create()
        if not self.address:
            raise MemoryError("no memory for PRIMME's parameters")
        self._kept: dict[str, Any] = {}  # callbacks and arrays that PRIMME points to
        self._members: dict[str, tuple[int, Any]] = {}

    def close(self) -> None:
        self.library.primme_params_destroy(self.address)
        self._kept.clear()

    def constant(self, name: str) -> int:
        value = c_int()
        if self.library.primme_constant_info(name.encode(), byref(value)):
            raise ValueError(f"PRIMME has no constant {name!r}")
        return value.value

    def set_method(self, name: str) -> None:
        """Apply a preset, which also gives defaults to the sizes that are still unset."""
        if self.library.primme_set_method(self.constant(name), self.address):
            raise ValueError(f"PRIMME refuses the method {name}")

    def update(self, **members: Any) -> None:
        """Set members to numbers, names of constants, or ctypes callbacks and arrays."""
        for name, value in members.items():
            label, kind = self._member(name)
            if kind is c_void_p:
                # Not by ctypes.cast, which makes a cycle of it and so keeps all that it refers to.
                self._kept[name] = pointer = value
            else:
                pointer = byref(kind(self.constant(value) if isinstance(value, str) else value))
            if self.library.primme_set_member(self.address, label, pointer):
                raise ValueError(f"PRIMME refuses {name} = {value}")

    def __getitem__(self, name: str) -> Any:
        label, kind = self._member(name)
        value = kind()
        if self.library.primme_get_member(self.address, label, byref(value)):
            raise KeyError(name)
        return value.value

    def _member(self, name: str) -> tuple[int, Any]:
        if name not in self._members:
            label, text, kind, arity = c_int(), c_char_p(name.encode()), c_int(), c_int()
            if self.library.primme_member_info(*map(byref, (label, text, kind, arity))):
                raise KeyError(name)
            scalars = {_INTEGER: c_int64, _DOUBLE: c_double} if arity.value == 1 else {}
            self._members[name] = label.value, scalars.get(kind.value, c_void_p)
        return self._members[name]
