"""Solving within one irreducible representation of D2h or a subgroup.

With P the projector on its determinants, the operator is P H P + level (1 - P). The level lies
above the whole core, so the other determinants are neither starts nor solutions.
"""

import numpy as np
import scipy.linalg

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.space import Space
from fulqrum_gpu.solvers.core import Core, CoreMatrix
from fulqrum_gpu.solvers.target import Penalty, Tally, Target

_FORBIDDEN = 1e-4  # hartree; smaller integrals come from a geometry that is only nearly symmetric


def string_irreps(engine: Engine, orbsym: np.ndarray) -> list[np.ndarray]:
    """Of the alpha and of the beta strings. Irreps are numbered so that they multiply by XOR."""
    return [np.bitwise_xor.reduce(s.occupations() * orbsym, axis=1) for s in engine.strings]


def require_symmetric(hamiltonian: MolecularHamiltonian, orbsym: np.ndarray) -> None:
    products = orbsym[:, None] ^ orbsym
    pairs = np.zeros(len(hamiltonian.eri_pairs[1]), np.int64)
    pairs[hamiltonian.pair_index] = products
    forbidden = [h[products != 0] for h in hamiltonian.h1_spin]
    forbidden += [eri[pairs[:, None] != pairs] for eri in hamiltonian.eri_pairs]
    if (largest := max(np.abs(values).max(initial=0) for values in forbidden)) > _FORBIDDEN:
        raise ValueError(
            f"orbsym={orbsym.tolist()} does not fit the integrals: one that it forbids is "
            f"{largest:.2g}. If the orbitals have changed, set fcisolver.orbsym = None"
        )


class SectorTarget(Target):
    def __init__(
        self, engine: Engine, penalty: Penalty | None, orbsym: np.ndarray, wfnsym: int
    ) -> None:
        super().__init__(Space(engine), penalty, Tally())
        alpha, beta = string_irreps(engine, orbsym)
        #: A determinant belongs where its alpha and its beta label are equal.
        self.labels = alpha, beta ^ wfnsym
        rows, columns = engine.rows, engine.columns
        mine = self.labels[1][rows.start : rows.stop, None] == alpha[columns.start : columns.stop]
        self.mask = self.device.xp.asarray(mine.ravel())
        self.dimension = int(np.bincount(alpha, minlength=8)[self.labels[1]].sum())
        self.level = 0.0  # set by the core

    def apply(self, x: Array, y: Array) -> None:
        inside = x * self.mask
        super().apply(inside, y)
        y *= self.mask
        inside -= x
        self.device.combine([[-self.level]], inside[None], y[None], 1.0)


class SectorCore(Core):
    def __init__(
        self, target: SectorTarget, matrix: CoreMatrix, spectrum: tuple[np.ndarray, np.ndarray]
    ) -> None:
        values, vectors = spectrum
        inside = target.labels[0][matrix.columns] == target.labels[1][matrix.rows]
        count, part = inside.sum(), vectors[inside]
        kept, turned = np.full(len(values), values[-1] + 1), np.zeros_like(vectors)
        kept[:count], turned[inside, :count] = scipy.linalg.eigh(part * values @ part.T)
        turned[~inside, count:] = np.eye(len(values) - count)
        # Ranks need not round alike.
        super().__init__(
            target.space, matrix, *target.engine.team.broadcast(((kept, turned), kept))
        )
        self._mask, target.level = target.mask, self.values[-1]

    def divide(self, x: Array, out: Array, shift: float, least: float) -> None:
        super().divide(x, out, shift, least)
        out *= self._mask
