"""The arguments of `distributed_primme_eigsh`, checked and put in PRIMME's terms."""

from __future__ import annotations

import math

from fulqrum_gpu.eigen.primme.driver import Method
from fulqrum_gpu.eigen.primme.stopping import MODES, Rule
from fulqrum_gpu.eigen.stall import ROUNDING
from fulqrum_gpu.model.checks import is_integer, require_choice, require_count, require_number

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


def _positive(name: str, value: object) -> float:
    return require_number(name, value, 0, math.inf, open_low=True)


def make_rule(
    conv: object, tol: object, energy_tol: object, energy_window: object, resnorm_cap: object
) -> Rule:
    mode = require_choice("conv", conv, MODES)
    if mode == "norm" and tol == 0:
        tol = 1e4 * ROUNDING / 16  # PRIMME's default: 10^4 machine epsilons
    return Rule(
        _positive("tol", tol),
        mode,
        _positive("energy_tol", energy_tol),
        require_count("energy_window", energy_window, 2),
        _positive("resnorm_cap", resnorm_cap),
    )


def make_method(
    n: int,
    k: int,
    *,
    name: str,
    which: str,
    basis: int | None,
    block: int | None,
    restart: int | None,
    retain: int | None,
    start_mode: object,
) -> Method:
    """Fill in the sizes that are None so that they fit those that are given."""
    name = require_choice("method", name, METHODS, "PRIMME_")
    which = require_choice("which", which, tuple(_TARGETS))
    block = 1 if block is None else min(require_count("maxBlockSize", block, 1), n)
    if restart is not None:
        restart = require_count("minRestartSize", restart, 1)
    if retain is not None:
        retain = require_count("maxPrevRetain", retain, 0)
    if basis is None:
        basis = max(2 * k - 1, restart or 0) + (retain or 0) + max(_SPARE[which], 4 * block)
    basis = require_count("ncv", basis, 2)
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


def _start_mode(mode: object) -> str:
    if is_integer(mode) and 0 <= mode < len(_START_MODES):
        mode = _START_MODES[mode]
    names = tuple(f"primme_init_{name}" for name in _START_MODES)
    chosen = require_choice(
        "initBasisMode", "user" if mode is None else mode, names, "primme_init_"
    )
    return "primme_init_krylov" if chosen == "primme_init_default" else chosen
