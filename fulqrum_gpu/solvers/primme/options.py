"""The arguments of `distributed_primme_eigsh`, checked and put in PRIMME's terms."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from fulqrum_gpu.solvers.primme.driver import Method
from fulqrum_gpu.solvers.primme.stopping import MODES, ROUNDING, Rule

_TARGETS = {
    "SA": "primme_smallest",
    "LA": "primme_largest",
    "SM": "primme_closest_abs",
    "LM": "primme_largest_abs",
}
METHODS = tuple(
    f"PRIMME_{name}"
    for name in (
        *("DEFAULT_METHOD", "DYNAMIC", "DEFAULT_MIN_TIME", "DEFAULT_MIN_MATVECS", "Arnoldi"),
        *("GD", "GD_plusK", "GD_Olsen_plusK", "JD_Olsen_plusK", "RQI", "JDQR", "JDQMR"),
        *("JDQMR_ETol", "STEEPEST_DESCENT", "LOBPCG_OrthoBasis", "LOBPCG_OrthoBasis_Window"),
    )
)
_START_MODES = ("default", "krylov", "random", "user")  # in the order of PRIMME's numbers
_SPARE = {"SA": 11, "LA": 11, "SM": 32, "LM": 32}  # basis vectors beyond the roots', by default


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, Real) or math.isnan(value) or value <= 0:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def _one_of(name: str, value: Any, choices: tuple[str, ...], prefix: str = "") -> str:
    for choice in choices:
        if isinstance(value, str) and choice in (value, prefix + value):
            return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def make_rule(conv: Any, tol: Any, energy_tol: Any, energy_window: Any, resnorm_cap: Any) -> Rule:
    mode = _one_of("conv", conv, MODES)
    if mode == "norm" and tol == 0:
        tol = 1e4 * ROUNDING / 16  # PRIMME's default: 10^4 machine epsilons
    return Rule(
        _positive("tol", tol),
        mode,
        _positive("energy_tol", energy_tol),
        whole("energy_window", energy_window, 2),
        _positive("resnorm_cap", resnorm_cap),
    )


def make_method(
    n: int,
    k: int,
    *,
    name: Any,
    which: Any,
    basis: Any,
    block: Any,
    restart: Any,
    retain: Any,
    start_mode: Any,
) -> Method:
    """Fill in the sizes that are None so that they fit those that are given."""
    name = _one_of("method", name, METHODS, "PRIMME_")
    which = _one_of("which", which, tuple(_TARGETS))
    block = 1 if block is None else min(whole("maxBlockSize", block, 1), n)
    if restart is not None:
        restart = whole("minRestartSize", restart, 1)
    if retain is not None:
        retain = whole("maxPrevRetain", retain, 0)
    if basis is None:
        basis = max(2 * k - 1, restart or 0) + (retain or 0) + max(_SPARE[which], 4 * block)
    basis = whole("ncv", basis, 2)
    if restart is None:
        room = basis - (1 if retain is None else retain) - block
        restart = max(1, min(room, k + (basis - k) // 3 if basis > k + 1 else basis // 2))
    if basis < n and restart + (retain or 0) >= basis:
        raise ValueError(
            f"minRestartSize + maxPrevRetain ({restart} + {retain or 0}) "
            f"must be less than ncv ({basis})"
        )
    if name == "PRIMME_STEEPEST_DESCENT":  # these presets bring sizes of their own
        basis = 2 * k
    elif name.startswith("PRIMME_LOBPCG"):
        basis = 3 * (block if name.endswith("Window") else k)
    sizes = (min(basis, n), min(restart, n), retain, block)
    return Method(name, *sizes, _TARGETS[which], _start_mode(start_mode))


def _start_mode(mode: Any) -> str:
    if isinstance(mode, Integral) and 0 <= int(mode) < len(_START_MODES):
        mode = _START_MODES[int(mode)]
    names = tuple(f"primme_init_{name}" for name in _START_MODES)
    chosen = _one_of("initBasisMode", "user" if mode is None else mode, names, "primme_init_")
    return "primme_init_krylov" if chosen == "primme_init_default" else chosen
