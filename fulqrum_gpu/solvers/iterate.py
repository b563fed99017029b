"""Running the chosen solver to an honest end, with checkpoints on the way."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.eigen.primme import run_primme
from fulqrum_gpu.log import log
from fulqrum_gpu.solvers import search
from fulqrum_gpu.solvers.branch import Branch
from fulqrum_gpu.solvers.choice import Choice, largest_basis
from fulqrum_gpu.solvers.davidson import run_davidson
from fulqrum_gpu.solvers.progress import Progress
from fulqrum_gpu.solvers.storage import json_numbers, save_states
from fulqrum_gpu.solvers.target import Measures

_RETRIES = 2  # of a solve whose own residuals passed and whose true ones did not
_UNSEARCHED = "a lower state may exist, as the search for one ran out of products or was stopped"


@dataclass
class Iteration:
    """All methods are collective.

    Freed memory is released between phases: a small array cut from a cached basis would pin it.
    """

    branches: list[Branch]  # with their starts before `run`, and the states after it
    choice: Choice
    progress: Progress
    tol: float
    max_matvecs: int | None
    checkpoint: Path | None
    problem: dict[str, Any]  # what identifies it in a manifest

    def __post_init__(self) -> None:
        target = self.branches[0].target
        self._engine, self._tally = target.engine, target.tally
        self._nroots = sum(len(branch.vectors) for branch in self.branches)

    def _left(self) -> int | None:
        """The products that the cap leaves, less those that check the result."""
        return self.max_matvecs and self.max_matvecs - self._tally.matvecs - self._nroots

    def run(self, *, searching: bool) -> tuple[dict[str, Any], str | None]:
        """The facts of the result, and why it has not converged, or None."""
        while True:
            for branch in self.branches:
                if not branch.converged(self.tol) and (why := self._converge(branch)):
                    return self._facts(), why
            missed = searching and self._search()
            if not missed:
                finished = missed is not None
                facts = self._facts() | {"converged": finished, "searched": finished}
                self._save(facts)
                return facts, None if finished else _UNSEARCHED

    def _converge(self, branch: Branch) -> str | None:
        """Why its roots have not converged, or None."""
        progress, nroots, retries, written = self.progress, len(branch.vectors), 0, 0.0
        progress.forget(sum(len(b.vectors) for b in self.branches[: self.branches.index(branch)]))
        while True:
            progress.begin_leg(written)
            left = self._left()
            iterate = self.choice.solver != "direct" and (left is None or left > nroots)
            with self._engine.device.phase(self.choice.solver):
                passed = iterate and self._leg(branch, left)
            self._engine.device.release()
            with self._engine.device.phase("check"):
                branch.measured()
            if branch.converged(self.tol):
                return None
            written, retries = self._save(self._facts()), retries + passed
            stopped = progress.pause in ("SIGTERM", "stall") or retries > _RETRIES
            if stopped or not (passed or progress.pause == "checkpoint"):
                break
        if progress.pause == "SIGTERM":
            return "SIGTERM arrived"
        if (left := self._left()) is not None and left <= nroots:
            return f"the limit of {self.max_matvecs} products (max_matvecs) was reached"
        return "the solver stalled, perhaps at the limit of double precision"

    def _release_others(self, branch: Branch | None) -> None:
        for other in self.branches:
            if other is not branch:
                other.target.space.release()
        self._engine.device.release()

    def _leg(self, branch: Branch, max_matvecs: int | None) -> bool:
        """Run the solver until it stops; say whether its own residuals have passed."""
        target, core, engine, device = branch.target, branch.core, self._engine, self._engine.device
        space, nroots, branch.measures = target.space, len(branch.vectors), None
        # The other branches' roots take some of the room.
        basis = min(self.choice.basis - self._nroots + nroots, largest_basis(nroots))
        basis = max(nroots + 2, min(basis, space.dimension - 1))
        common: dict[str, Any] = {"nroots": nroots, "tol": self.tol}
        common |= {"max_matvecs": max_matvecs, "on_iteration": self.progress}
        self._release_others(branch)
        if self.choice.solver == "davidson":
            room = space.empty(basis)
            room[:nroots], branch.vectors = branch.vectors, None
            device.release()
            ritz = run_davidson(target, core.precondition, room, **common)
            device.release()
            branch.vectors = ritz.vectors.copy()
            return ritz.converged
        common |= {"n_global": space.size if space.packed else engine.dimension, "basis": basis}
        if not self.choice.host_basis:
            calls = target.apply, core.precondition
            return run_primme(engine.team, *calls, branch.vectors, **common).converged

        def from_host(function: Any) -> Any:
            def call(x: np.ndarray, out: np.ndarray, *rest: float) -> None:
                y = space.empty()
                function(device.xp.asarray(x), y, *rest)
                out[:] = device.to_host(y)

            return call

        calls = from_host(target.apply), from_host(core.precondition)
        ritz = run_primme(engine.team, *calls, device.to_host(branch.vectors), **common)
        for x, found in zip(branch.vectors, ritz.vectors, strict=True):
            x[...] = device.xp.asarray(found)
        return ritz.converged

    def _roots(self) -> list[tuple[Branch, int]]:
        """In ascending order of their values with the penalty."""
        roots = [(branch, i) for branch in self.branches for i in range(len(branch.vectors))]
        return sorted(roots, key=lambda root: root[0].measured().values[root[1]])

    def _facts(self) -> dict[str, Any]:
        found = Measures(*np.transpose([np.array(b.measured())[:, i] for b, i in self._roots()]))
        return self.problem | {
            "energies": json_numbers(found.energies),
            "residual_norms": json_numbers(found.residual_norms),
            "spin_square": json_numbers(found.spin_square),
            "converged": bool(found.residual_norms.max() < self.tol),
            "searched": False,
            "matvecs": self._tally.matvecs,
            "solver": self.choice.solver,
        }

    def _search(self) -> bool | None:
        """Whether a missed state has replaced the highest root; None if that stays open."""
        highest, speaks = self._roots()[-1][0], self._engine.team.rank == 0
        top = highest.measured().values[-1]
        for branch in self.branches:
            trace = None if branch.searched else search.trace_to_seek(self.branches, branch, top)
            if trace is None:
                continue
            self._release_others(branch)
            self._save(self._facts())
            if speaks:
                where = "in a crowded spectrum" if len(branch.vectors) else "of the other sign"
                log.info("looking for a lower state %s", where)
            with self._engine.device.phase("search"):
                missed, sure = search.search_below(
                    branch, top, trace, tol=self.tol, max_matvecs=self._left(),
                    interrupted=self.progress.terminated,
                )  # fmt: skip
            if not sure:
                return None
            if speaks:
                log.info("found none" if missed is None else "found one")
            if missed is not None:
                highest.drop_highest()
                branch.add(missed)
                return True
            branch.searched = True  # and stays so, since the highest root only ever falls
        return False

    def states(self) -> Array:
        """The roots as the rows of ordinary blocks; this ends the iteration."""
        roots = self._roots()
        self._release_others(None)
        if not self.branches[0].target.space.packed:
            return self.branches[0].vectors
        blocks = self._engine.device.empty(len(roots), self._engine.n_local)
        for (branch, i), block in zip(roots, blocks, strict=True):
            branch.target.space.expand(branch.vectors[i], block)
        return blocks

    def _blocks(self) -> Iterator[Array]:
        """The same one after another, in one array."""
        block = self._engine.device.empty(self._engine.n_local)
        for branch, i in self._roots():
            branch.target.space.expand(branch.vectors[i], block)
            yield block

    def _save(self, facts: dict[str, Any]) -> float:
        """Write the checkpoint, if there is one, and give the seconds taken."""
        if self.checkpoint is None:
            return 0.0
        engine, began = self._engine, time.monotonic()
        try:
            with engine.device.phase("checkpoint"):
                save_states(engine, self.checkpoint, self._blocks(), facts)
        except OSError as error:  # a full disk should not cost the solve too
            if engine.team.rank == 0:
                text = "checkpoint %s was not written, and the last good one stands: %s"
                log.warning(text, self.checkpoint, error)
        else:
            if engine.team.rank == 0:
                log.info("checkpoint written to %s", self.checkpoint)
        return time.monotonic() - began
