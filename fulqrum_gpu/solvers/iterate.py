"""Running the chosen solver to an honest end, with checkpoints on the way."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.log import log
from fulqrum_gpu.solvers import search
from fulqrum_gpu.solvers.choice import Choice, largest_basis
from fulqrum_gpu.solvers.core import Core
from fulqrum_gpu.solvers.davidson import run_davidson
from fulqrum_gpu.solvers.primme import run_primme
from fulqrum_gpu.solvers.progress import Progress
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
        #: The start before `run`, and the states after it.
        self.vectors: Array = self.target.device.empty(self.nroots, self.target.engine.n_local)

    def _left(self) -> int | None:
        """The products that the cap leaves, less those that check the result."""
        return self.max_matvecs and self.max_matvecs - self.target.matvecs - self.nroots

    def run(self, *, searching: bool) -> tuple[dict[str, Any], str | None]:
        """The facts of the result, and why it has not converged, or None."""
        progress, retries, written = self.progress, 0, 0.0
        while True:
            progress.begin_leg(written)
            left = self._left()
            iterate = self.choice.solver != "direct" and (left is None or left > self.nroots)
            passed = iterate and self._leg(left)
            facts, values = self._checked()
            if facts["converged"]:
                missed: bool | None = False
                if searching and search.crowded(self.core, values):
                    missed = self._search(facts, values)
                if missed:
                    progress.forget()
                    continue
                facts |= {"matvecs": self.target.matvecs, "searched": missed is not None}
                self._save(facts)
                return facts, None
            written, retries = self._save(facts), retries + passed
            stopped = progress.pause in ("SIGTERM", "stall") or retries > _RETRIES
            if stopped or not (passed or progress.pause == "checkpoint"):
                break
        if progress.pause == "SIGTERM":
            return facts, "SIGTERM arrived"
        if (left := self._left()) is not None and left <= self.nroots:
            return facts, f"the limit of {self.max_matvecs} products (max_matvecs) was reached"
        return facts, "the solver stalled, perhaps at the limit of double precision"

    def _leg(self, max_matvecs: int | None) -> bool:
        """Run the solver until it stops; say whether its own residuals have passed."""
        target, engine, device = self.target, self.target.engine, self.target.device
        common: dict[str, Any] = {"nroots": self.nroots, "tol": self.tol}
        common |= {"max_matvecs": max_matvecs, "on_iteration": self.progress}
        device.release()
        if self.choice.solver == "davidson":
            room = device.empty(self.choice.basis, engine.n_local)
            room[: self.nroots], self.vectors = self.vectors, None
            device.release()
            ritz = run_davidson(target, self.core.precondition, room, **common)
            device.release()
            self.vectors = ritz.vectors.copy()
            return ritz.converged
        common |= {"n_global": engine.dimension, "basis": self.choice.basis}
        if not self.choice.host_basis:
            calls = target.apply, self.core.precondition
            return run_primme(engine.team, *calls, self.vectors, **common).converged

        def from_host(function: Any) -> Any:
            def call(x: np.ndarray, out: np.ndarray, *rest: float) -> None:
                y = device.empty(engine.n_local)
                function(device.xp.asarray(x), y, *rest)
                out[:] = device.to_host(y)

            return call

        calls = from_host(target.apply), from_host(self.core.precondition)
        ritz = run_primme(engine.team, *calls, device.to_host(self.vectors), **common)
        for x, found in zip(self.vectors, ritz.vectors, strict=True):
            x[...] = device.xp.asarray(found)
        return ritz.converged

    def _checked(self) -> tuple[dict[str, Any], np.ndarray]:
        """The facts of the present vectors, and their values with the penalty."""
        self.target.device.release()
        measures = self.target.measure(self.vectors)
        facts = {
            "energies": json_numbers(measures.energies),
            "residual_norms": json_numbers(measures.residual_norms),
            "spin_square": json_numbers(measures.spin_square),
            "converged": bool(measures.residual_norms.max() < self.tol),
            "searched": False,
            "matvecs": self.target.matvecs,
            "solver": self.choice.solver,
        }
        return self.problem | facts, measures.values

    def _search(self, facts: dict[str, Any], values: np.ndarray) -> bool | None:
        """Whether a missed state has replaced the highest root; None if that stays open."""
        engine, left = self.target.engine, self._left()
        self.target.device.release()
        fitting = int(engine.spare_bytes() // max(1, 16 * engine.n_local))
        basis = min(largest_basis(1), engine.dimension - self.nroots, *engine.team.gather(fitting))
        if basis < search.LEAST_BASIS or (left is not None and left < 1):
            return None
        self._save(facts)
        if engine.team.rank == 0:
            log.info("the spectrum is crowded: looking for a state that was missed")
        missed = search.search_below(
            self.target, self.core, self.vectors, values, tol=self.tol, basis=basis,
            max_matvecs=left, interrupted=self.progress.terminated,
        )  # fmt: skip
        if missed is not None and engine.team.rank == 0:
            log.info("found a lower state" if missed else "found none")
        return missed

    def _save(self, facts: dict[str, Any]) -> float:
        """Write the checkpoint, if there is one, and give the seconds taken."""
        if self.checkpoint is None:
            return 0.0
        engine, began = self.target.engine, time.monotonic()
        try:
            save_states(engine, self.checkpoint, self.vectors, facts)
        except OSError as error:  # a full disk should not cost the solve too
            if engine.team.rank == 0:
                text = "checkpoint %s was not written, and the last good one stands: %s"
                log.warning(text, self.checkpoint, error)
        else:
            if engine.team.rank == 0:
                log.info("checkpoint written to %s", self.checkpoint)
        return time.monotonic() - began
