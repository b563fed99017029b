"""The states that a solve found, left distributed on the devices."""

import os
from typing import Any, NamedTuple, Self

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats.states import as_folder
from fulqrum_gpu.model.checks import require_count, require_number
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.memory import require_host_bytes
from fulqrum_gpu.operator.density import density_matrices, string_weights
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.options import require_same
from fulqrum_gpu.operator.vectors import gather
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.world import world
from fulqrum_gpu.solvers.storage import (
    open_states,
    place_pieces,
    require_savable,
    row_slabs,
    save_states,
    slab,
)


class Determinants(NamedTuple):
    """One entry for each determinant."""

    alpha_strings: np.ndarray
    beta_strings: np.ndarray
    amplitudes: np.ndarray


class Result:
    """What `solve` and `load_result` return. All methods are collective.

    Attributes:
        alpha_strings, beta_strings: the order of the amplitudes.
        energies: <H> of each root, with the constant and never with a spin penalty.
        residual_norms: of the operator that was solved, from a fresh product.
        spin_square: <S^2> of each root; NaN for unrestricted integrals.
        converged: whether every residual norm is below the tolerance, and the search ended.
        matvecs: the products made, the checking ones included.
        solver: primme, davidson or direct.
        run_record: the settings, each choice with its reason, timings and the iterations.
    """

    def __init__(self, engine: Engine, vectors: Array, facts: dict[str, Any]) -> None:
        self._engine, self._vectors, self._facts = engine, vectors, facts
        self.alpha_strings, self.beta_strings = (strings.to_ints() for strings in engine.strings)
        self.energies, self.residual_norms, self.spin_square = (
            np.array(facts[name], np.float64)
            for name in ("energies", "residual_norms", "spin_square")
        )
        self.converged: bool = facts["converged"]
        self.matvecs: int = facts["matvecs"]
        self.solver: str = facts["solver"]
        self.run_record = engine.record()

    def _vector(self, root: int, **arguments: Any) -> Array:
        require_count("root", root, 0)
        require_same(self._engine.team, {"roots": root, **arguments})
        if root >= len(self.energies):
            raise ValueError(f"there is no root {root}: the result holds {len(self.energies)}")
        return self._vectors[root]

    def amplitudes(self, root: int = 0) -> np.ndarray:
        """The (n_alpha, n_beta) matrix on the host of every rank, as PySCF lays it out."""
        with self._engine.active():
            require_host_bytes(16 * self._engine.dimension, "the whole vector")
            return np.ascontiguousarray(gather(self._engine, self._vector(root)).T)

    def occupancies(self, root: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The mean occupation of each orbital, alpha and beta."""
        with self._engine.active():
            alpha, beta = string_weights(self._engine, self._vector(root))
        return alpha @ self._engine.graphs[0].occupations, beta @ self._engine.graphs[1].occupations

    def rdms(self, root: int = 0, *, rank: int = 1, spin_summed: bool = False) -> Any:
        """As TileGPUResidentHamiltonian.compute_rdms."""
        with self._engine.active():
            return density_matrices(self._engine, self._vector(root), rank, spin_summed)

    def _maxima(self, x: Array) -> tuple[np.ndarray, np.ndarray]:
        """The largest magnitude in each column and each row of this block."""
        engine = self._engine
        of_columns, of_rows = np.zeros(len(engine.columns)), np.zeros(len(engine.rows))
        for rows in row_slabs(engine.rows, engine.columns):
            sizes = abs(slab(engine, x, rows))
            of_rows[rows.start : rows.stop] = engine.device.to_host(sizes.max(axis=1))
            np.maximum(of_columns, engine.device.to_host(sizes.max(axis=0)), out=of_columns)
        return of_columns, of_rows

    def leading_determinants(self, count: int = 10, root: int = 0) -> Determinants:
        """The determinants of largest magnitude, largest first."""
        engine = self._engine
        with engine.active():
            require_count("count", count, 1)
            x = self._vector(root, counts=count)
            # They lie in the rows and the columns that have the largest maxima.
            a, b = (np.sort(np.argsort(-sizes, kind="stable")[:count]) for sizes in self._maxima(x))
            places = engine.device.xp.asarray((b[:, None] * len(engine.columns) + a).ravel())
            values = engine.device.to_host(x[places])
            best = np.argsort(-abs(values), kind="stable")[:count]
            down, across = np.divmod(best, max(1, len(a)))
            mine = a[across] + engine.columns.start, b[down] + engine.rows.start, values[best]
            a, b, values = map(np.concatenate, zip(*engine.team.gather(mine), strict=True))
        best = np.lexsort((a, b, -abs(values)))[:count]
        return Determinants(self.alpha_strings[a[best]], self.beta_strings[b[best]], values[best])

    def carryover_strings(self, threshold: float, root: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The alpha and beta strings of the determinants with |amplitude| >= threshold.

        Each list is ordered by the strings' weight in the state, heaviest first.
        """
        engine, lists = self._engine, []
        with engine.active():
            require_number("threshold", threshold, 0, np.inf, open_low=False)
            x = self._vector(root, thresholds=threshold)
            maxima, weights = self._maxima(x), string_weights(engine, x)
            for spin, span in enumerate((engine.columns, engine.rows)):
                hits = np.zeros(len(weights[spin]))
                hits[span.start : span.stop] = maxima[spin] >= threshold
                kept = np.flatnonzero(engine.team.sum(hits))
                lists.append(kept[np.argsort(-weights[spin][kept], kind="stable")])
        return self.alpha_strings[lists[0]], self.beta_strings[lists[1]]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `load_result` opens on any rank count and device."""
        with self._engine.active():
            require_savable(self._engine.team, as_folder(path))
            save_states(self._engine, as_folder(path), self._vectors, self._facts)

    def close(self) -> None:
        """Free the vectors and the operator; the attributes stay."""
        self._vectors = None
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Result(energies={self.energies.tolist()}, converged={self.converged})"


def load_result(path: str | os.PathLike[str], **operator_options: Any) -> Result:
    """Open what `Result.save` or a checkpoint wrote. Collective."""
    comm = operator_options.pop("comm", None)
    team = Team(world() if comm is None else comm)
    try:
        with team.together():
            saved = open_states(team, as_folder(path))
            strings = saved.strings()
    finally:
        team.close()
    # Nothing that a result computes needs the integrals.
    norb, pairs = strings[0].norb, strings[0].norb * (strings[0].norb + 1) // 2
    nothing = MolecularHamiltonian(np.zeros((norb, norb)), np.zeros((pairs, pairs)))
    engine = Engine(nothing, *strings, vectors=saved.nroots, comm=comm, **operator_options)
    with engine.closing_on_error(), engine.active():
        vectors = engine.device.empty(saved.nroots, engine.n_local)
        for root, x in enumerate(vectors):
            place_pieces(engine, strings, saved.pieces(root), x)
    result = Result(engine, vectors, {name: saved.facts[name] for name in FACTS})
    for of_the_integrals in ("orbital_symmetries", "mixed_passes", "mixed_links"):
        del result.run_record[of_the_integrals]
    return result


#: What a manifest says about the states, beside their layout.
FACTS = (
    *("integrals", "spin_penalty", "energies", "residual_norms", "spin_square"),
    *("converged", "searched", "matvecs", "solver"),
)
