"""Which strings and determinants carry a state. Strings go by position; all is collective."""

from typing import NamedTuple

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.parallel.schedule import Mixed, SameSpin, Term
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.windows import AMPLITUDES
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.moves import Rows

SPINS: tuple[Term, Term] = ("alpha", "beta")
_AT_ONCE = 1 << 20  # amplitudes that are looked up together


class StringSizes(NamedTuple):
    """For each string of one spin, over all determinants that have it."""

    weights: np.ndarray  # the sum of the squared amplitudes
    maxima: np.ndarray  # the largest magnitude


def occupation_products(
    team: Team, graph: StringGraph, weights: np.ndarray, order: int
) -> np.ndarray:
    """<n_p>, or for order 2 <n_p n_q> with q < p: the diagonal of one spin's density matrix."""
    held = graph.occupations.astype(float)
    if order == 1:
        return team.agreed(weights @ held)
    return team.agreed((held.T * weights @ held)[np.tri(graph.norb, k=-1, dtype=bool)])


class _SizeTerms:
    """Measures the rows of each same-spin window. A packed matrix has those of beta alone."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._device = storage.runtime.device
        counts = map(len, storage.subspace.strings)
        self._found = {
            spin: self._device.zeros(2, n) for spin, n in zip(SPINS, counts, strict=True)
        }

    def mixed(self, step: Mixed, x: Array, y: Array, rows: Rows) -> None:
        """There is no such step."""

    def same_spin(self, step: SameSpin, x: Array, y: Array) -> None:
        """The rows of x are a whole group of strings."""
        rows = step.source.frame.rows
        squares, maxima = self._found[step.term][:, rows.start : rows.stop]
        self._device.vectors.row_sizes(x, squares, maxima)

    def sizes(self) -> tuple[StringSizes, StringSizes]:
        """Of alpha and of beta, over all ranks."""
        team = self._storage.runtime.team

        def total(spin: Term) -> StringSizes:
            squares, maxima = self._device.to_host(self._found[spin])
            return StringSizes(team.sum(squares), team.maximum(maxima))

        beta = total("beta")
        return beta if self._storage.sign else total("alpha"), beta


def string_sizes(state: State) -> tuple[StringSizes, StringSizes]:
    """Of the alpha and of the beta strings."""
    storage, terms = state.storage, _SizeTerms(state.storage)
    program = storage.program(SPINS, storage, AMPLITUDES)
    storage.runtime.executor.run(program, state.vector, state.vector, terms)
    return terms.sizes()


def leading_determinants(state: State, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The alpha strings, beta strings and amplitudes of largest magnitude, largest first."""
    subspace = state.storage.subspace
    of_alpha, of_beta = string_sizes(state)
    # They lie in the rows and the columns that have the largest maxima. Of tied columns all are
    # taken, since any of them may be the one in which a chosen row has its maximum.
    beta = np.lexsort((subspace.beta.order, -of_beta.maxima))[:count]
    alpha = np.flatnonzero(of_alpha.maxima >= np.sort(of_alpha.maxima)[-count:][0])
    best: tuple[np.ndarray, np.ndarray, np.ndarray]
    best = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)
    step = max(1, _AT_ONCE // len(alpha))
    for start in range(0, len(beta), step):
        rows, columns = (g.ravel() for g in np.meshgrid(beta[start : start + step], alpha))
        found = columns, rows, state.amplitudes_at(rows, columns)
        a, b, values = (np.append(old, new) for old, new in zip(best, found, strict=True))
        kept = np.lexsort((subspace.alpha.order[a], subspace.beta.order[b], -abs(values)))[:count]
        best = a[kept], b[kept], values[kept]
    return best
