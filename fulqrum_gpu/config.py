"""The few settings that a user may need."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fulqrum_gpu.model.checks import require_choice, require_count, require_number
from fulqrum_gpu.model.orbsym import SYMMETRY_THRESHOLD

BACKENDS = ("auto", "nccl", "host_mpi", "cuda_mpi", "inproc")
EXCHANGES = ("auto", "panel", "ring", "two_level")
KERNELS = ("auto", "sm90", "sm80", "fma")
PRECISIONS = ("auto", "mixed", "double")
ENGINES = ("auto", "listed", "masked")
SEARCHES = ("auto", "thorough")
DEVICES = ("auto", "gpu", "cpu")
_LONGEST_TIMEOUT = 1e9  # seconds


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected 0 or 1")
    return text.lower() in ("1", "true", "yes", "on")


_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "FQ_DIST_BACKEND": ("backend", str.lower),
    "FQ_EXCHANGE": ("exchange", str.lower),
    "FQ_EXCHANGE_DOUBLE_BUFFER": ("double_buffer", _switch),
    "FQ_BUILD_THREADS": ("build_threads", int),
    "FQ_HBM_FREE_FRACTION": ("memory_fraction", float),
    "FQ_KERNELS": ("kernels", str.lower),
    "FQ_SYMMETRY_THRESHOLD": ("symmetry_threshold", float),
    "FQ_PRECISION": ("precision", str.lower),
    "FQ_SEARCH": ("search", str.lower),
    "FQ_ENGINE": ("engine", str.lower),
    "FQ_TIMEOUT": ("timeout", float),
}


@dataclass(frozen=True)
class GpuConfig:
    """Settings of an operator; an explicit argument of the operator wins over them.

    Attributes:
        backend: the transport: auto, nccl, host_mpi, cuda_mpi or inproc.
        exchange: auto, panel, ring or two_level.
        double_buffer: whether `ring` receives the next block while it applies the last.
        build_threads: host threads of a rank; 0 divides the node's cores among its ranks.
        memory_fraction: the share of the free memory that the job may take.
        kernels: the CUDA kernels' form: auto, sm90, sm80 or fma.
        symmetry_threshold: integrals up to this size do not count against a spatial symmetry, and
            are dropped if one forbids them. The default is a tenth of the accuracy that products
            are held to; with 0, only exact zeros are skipped.
        precision: of a solve: auto, mixed or double. An operator's own products are always FP64.
        search: for a state below the roots: auto, which trusts the low determinants to show where
            one may be, or thorough, which takes several times as long and trusts nothing.
        engine: for a list of determinants: listed, its own kernels; masked, those of the product of
            its strings; or auto, for the one of less counted work.
        timeout: the seconds after which a rank that waits in vain for others ends the job. With
            None it is 30 minutes, but without limit while they may be at work of their own.
    """

    backend: str = "auto"
    exchange: str = "auto"
    double_buffer: bool = True
    build_threads: int = 0
    memory_fraction: float = 0.95
    kernels: str = "auto"
    symmetry_threshold: float = SYMMETRY_THRESHOLD
    precision: str = "auto"
    search: str = "auto"
    engine: str = "auto"
    timeout: float | None = None

    def __post_init__(self) -> None:
        require_choice("backend", self.backend, BACKENDS)
        require_choice("exchange", self.exchange, EXCHANGES)
        require_choice("kernels", self.kernels, KERNELS)
        require_choice("precision", self.precision, PRECISIONS)
        require_choice("search", self.search, SEARCHES)
        require_choice("engine", self.engine, ENGINES)
        require_count("build_threads", self.build_threads, 0)
        require_number("memory_fraction", self.memory_fraction, 0, 1, open_low=True)
        require_number("symmetry_threshold", self.symmetry_threshold, 0, 1e-6, open_low=False)
        if self.timeout is not None:
            require_number("timeout", self.timeout, 0, _LONGEST_TIMEOUT, open_low=True)
        if self.double_buffer not in (True, False):
            raise ValueError(f"double_buffer must be True or False; got {self.double_buffer!r}")

    @classmethod
    def from_environ(cls, environ: Mapping[str, str] | None = None) -> GpuConfig:
        """Read the FQ_ variables; an unknown one gives a warning."""
        settings = {}
        for name, text in (os.environ if environ is None else environ).items():
            if name in _VARIABLES and text.strip():
                field, parse = _VARIABLES[name]
                try:
                    settings[field] = parse(text.strip())
                    cls(**settings)
                except ValueError as error:
                    raise ValueError(f"{name}={text}: {error}") from None
            elif name.startswith("FQ_") and name not in _VARIABLES:
                known = ", ".join(_VARIABLES)
                warnings.warn(f"{name} is ignored; the settings are {known}", stacklevel=2)
        return cls(**settings)


def timeout_in(config: object) -> float | None:
    """That of a GpuConfig, else the environment's. Faults are left to `check_options`."""
    if isinstance(config, GpuConfig):
        return config.timeout
    with suppress(ValueError):
        return GpuConfig.from_environ({"FQ_TIMEOUT": os.environ.get("FQ_TIMEOUT", "")}).timeout
    return None
