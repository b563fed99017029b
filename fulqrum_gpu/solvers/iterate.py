"""Running the chosen solver to an honest end, with checkpoints on the way."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.log import log
from fulqrum_gpu.solvers.choice import Choice
from fulqrum_gpu.solvers.core import Core
from fulqrum_gpu.solvers.davidson import run_davidson
from fulqrum_gpu.solvers.primme import run_primme
from fulqrum_gpu.solvers.progress import Progress
from fulqrum_gpu.solvers.ritz import Ritz
from fulqrum_gpu.solvers.storage import json_numbers, save_states
from fulqrum_gpu.solvers.target import Target

_RETRIES = 2  # of a solve whose own residuals passed and whose true ones did not


@dataclass
class Iteration:
    """All methods are collective.

    Freed memory is released between phases: a small array cut from a cached basis would pin it.
    """

    target: Target
    core: Core
    choice: Choice
    progress: Progress
    nroots: int
    tol: float
    max_matvecs: int | None
    checkpoint: Path | None
    problem: dict[str, Any]  # what identifies it in a manifest

    def __post_init__(self) -> None:
        rows = self.choice.basis if self.choice.solver == "davidson" else self.nroots
        self._room = self.target.device.empty(rows, self.target.engine.n_local)

    @property
    def vectors(self) -> Array:
        """The start before `run`, and the states after it."""
        return self._room[: self.nroots]

    def run(self) -> tuple[dict[str, Any], str | None]:
        """The facts of the result, and why it has not converged, or None."""
        target, progress, retries = self.target, self.progress, 0
        while True:
            # The cap leaves room for the products that check the result.
            left = self.max_matvecs and self.max_matvecs - target.matvecs - self.nroots
            iterate = self.choice.solver != "direct" and (left is None or left > self.nroots)
            ritz = self._leg(left) if iterate else None
            if ritz is not None and progress.pause == "checkpoint" and not ritz.converged:
                progress.begin_leg(self._save(self._checked()))
                continue
            facts = self._checked()
            again = ritz is not None and ritz.converged and progress.pause in (None, "checkpoint")
            if facts["converged"] or not again or retries == _RETRIES:
                break
            retries += 1
            progress.begin_leg(0.0)
        self._save(facts)
        if len(self._room) > self.nroots:
            target.device.release()
            self._room = self.vectors.copy()
        if facts["converged"]:
            return facts, None
        if progress.pause == "SIGTERM":
            return facts, "SIGTERM arrived"
        if self.max_matvecs and target.matvecs + 2 * self.nroots >= self.max_matvecs:
            return facts, f"the limit of {self.max_matvecs} products (max_matvecs) was reached"
        return facts, "the solver stalled, perhaps at the limit of double precision"

    def _leg(self, max_matvecs: int | None) -> Ritz:
        target, engine = self.target, self.target.engine
        engine.device.release()
        common: dict[str, Any] = {
            "nroots": self.nroots,
            "tol": self.tol,
            "max_matvecs": max_matvecs,
        }
        common["on_iteration"] = self.progress
        if self.choice.solver == "davidson":
            return run_davidson(target, self.core.precondition, self._room, **common)
        common |= {"n_global": engine.dimension, "basis": self.choice.basis}
        if not self.choice.host_basis:
            return run_primme(
                engine.team, target.apply, self.core.precondition, self._room, **common
            )

        def from_host(function: Any) -> Any:
            def call(x: np.ndarray, out: np.ndarray, *rest: float) -> None:
                y = engine.device.empty(engine.n_local)
                function(engine.device.xp.asarray(x), y, *rest)
                out[:] = engine.device.to_host(y)

            return call

        calls = from_host(target.apply), from_host(self.core.precondition)
        ritz = run_primme(engine.team, *calls, engine.device.to_host(self._room), **common)
        for x, found in zip(self._room, ritz.vectors, strict=True):
            x[...] = engine.device.xp.asarray(found)
        return ritz

    def _checked(self) -> dict[str, Any]:
        self.target.device.release()
        measures = self.target.measure(self.vectors)
        return self.problem | {
            "energies": json_numbers(measures.energies),
            "residual_norms": json_numbers(measures.residual_norms),
            "spin_square": json_numbers(measures.spin_square),
            "converged": bool(measures.residual_norms.max() < self.tol),
            "matvecs": self.target.matvecs,
            "solver": self.choice.solver,
        }

    def _save(self, facts: dict[str, Any]) -> float:
        """Write the checkpoint, if there is one, and give the seconds taken."""
        if self.checkpoint is None:
            return 0.0
        engine, began = self.target.engine, time.monotonic()
        try:
            save_states(engine, self.checkpoint, self.vectors, facts)
        except OSError as error:  # a full disk should not cost the solve too
            if engine.team.rank == 0:
                log.warning(
                    "checkpoint %s was not written, and the last good one stands: %s",
                    self.checkpoint,
                    error,
                )
        else:
            if engine.team.rank == 0:
                log.info("checkpoint written to %s", self.checkpoint)
        return time.monotonic() - began
