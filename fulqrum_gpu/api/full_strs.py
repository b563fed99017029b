"""The public operator on a list of determinants."""

from dataclasses import replace
from typing import Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.api.distributed import DistributedOperator
from fulqrum_gpu.api.vectors import checked_vector, on_host
from fulqrum_gpu.config import ENGINES
from fulqrum_gpu.formats.fulqrum import as_hamiltonian
from fulqrum_gpu.model.checks import require_choice
from fulqrum_gpu.model.determinants import DeterminantList, as_determinants, united
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.keys import keys_of, words_of_keys
from fulqrum_gpu.operators.list_operator import ListOperator, ListTerms
from fulqrum_gpu.operators.list_plan import ListDemand, log_listing, plan_listing
from fulqrum_gpu.operators.terms import require_same_problem
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.list_subspace import ListSubspace
from fulqrum_gpu.tables.symmetry import find_irreps


class FullStrsGPUHamiltonian(DistributedOperator):
    """A molecular Hamiltonian on a list of determinants, divided among the ranks by work.

    The determinants are ascending by beta string and then by alpha string. This rank has `n_local`
    of them from `row_start` on, whichever it was given. `op @ v` takes and gives the whole vector
    on every rank. Construction and all methods that touch a vector are collective, and an error on
    one rank is raised on all.

    Args:
        operator: a MolecularHamiltonian (ours or ffsim's), or a fulqrum QubitOperator or
            SubspaceHamiltonian.
        keys: this rank's share of the determinants, in any order and with repeats; it may be empty.
            (n, 2 W) uint64: W alpha words, then W beta words, low first. W is 1, or 2 past 64
            orbitals.
        engine: listed, masked, or auto for the config's.
        operator_options: keywords of TileGPUResidentHamiltonian, such as `comm`.
    """

    _operator: ListOperator

    def __init__(
        self,
        operator: object,
        keys: ArrayLike,
        *,
        engine: str = "auto",
        **operator_options: Unpack[Keywords],
    ) -> None:
        runtime = Runtime(operator_options)
        with runtime.closing_on_error(), runtime.active():
            with runtime.seconds.timing("checks"):
                runtime.team.require_same({"engines": require_choice("engine", engine, ENGINES)})
                if engine != "auto":
                    config = replace(runtime.options.config, engine=engine)
                    runtime.options = replace(runtime.options, config=config)
                hamiltonian = as_hamiltonian(operator)
                listed = _everyones(runtime.team, keys, hamiltonian.norb)
                hamiltonian.check_electrons(*(spin.nelec for spin in listed.strings))
                require_same_problem(runtime.team, hamiltonian, listed)
            built = _built(runtime, hamiltonian, listed)
        self._storage = storage = built.source
        super().__init__(built, (storage.size,))
        #: The number, in the whole list, of this rank's first determinant.
        self.row_start = storage.first
        self._keys: np.ndarray | None = None

    @property
    def keys(self) -> np.ndarray:
        """This rank's determinants, in the order of its vectors: (n_local, 2 W) uint64."""
        if self._keys is None:
            storage = self._storage
            alpha, beta = storage.subspace.strings
            halves = alpha.words[storage.columns], storage.by_determinant(beta.words)
            self._keys = keys_of(*halves, alpha.norb)
        return self._keys

    @property
    def diag_local(self) -> np.ndarray:
        """This rank's part of the diagonal, with the constant, on the host."""
        with self._runtime.device.activate():
            return self._operator.terms.diagonal(self._storage).values().copy()

    def scatter(self, v: ArrayLike) -> np.ndarray:
        """This rank's part of a whole vector, as a flat copy."""
        whole = checked_vector(v, self.shape[:1]).reshape(-1)
        return whole[self.row_start : self.row_start + self.n_local].copy()

    def gather(self, v_local: ArrayLike) -> np.ndarray:
        """The whole vector, on the host of every rank."""
        with self._runtime.active():
            part, whole = on_host(checked_vector(v_local, (self.n_local,))), np.zeros(self.shape[0])
            whole[self.row_start : self.row_start + self.n_local] = part.reshape(-1)
            return self._runtime.team.sum(whole) if self._runtime.team.size > 1 else whole

    def close(self) -> None:
        """Free the memory and the communicators."""
        self._operator.close()
        self._runtime.close()


def _everyones(team: Team, keys: ArrayLike, norb: int) -> DeterminantList:
    """Collective. The determinants of all ranks; each sorts its own first."""
    with team.together():
        words = words_of_keys(on_host(cast(np.ndarray, keys)), norb)
        own = as_determinants(words, norb) if len(words[0]) else None
    shares = [team.broadcast(own, root=rank) for rank in range(team.size)]
    if not any(shares):
        raise ValueError("keys is empty on every rank, so there is no determinant")
    return united([share for share in shares if share])


def _built(
    runtime: Runtime, hamiltonian: MolecularHamiltonian, listed: DeterminantList
) -> ListOperator:
    """Collective. Plan it and build its tables, and add those phases to the runtime's seconds."""
    team, lanes, timing = runtime.team, runtime.device.lanes, runtime.seconds.timing
    with timing("plan"), team.together(), lanes.phase("plan"):
        found = find_irreps(hamiltonian, runtime.options.config.symmetry_threshold)
        subspace = ListSubspace(listed, None, runtime.workers)
        demand = ListDemand(subspace, (None,), 2, found, hamiltonian, consecutive=True)
        listing = plan_listing(runtime, demand)
    with timing("tables"), team.together(), lanes.phase("tables"):
        terms = ListTerms(listing, hamiltonian, found)
        operator = terms.operator(terms.storage(None))
        operator.build_tables()
    log_listing(listing, sum(runtime.seconds.values()))
    return operator
