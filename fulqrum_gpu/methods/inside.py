"""What a state has within its own subspace: its energy, and what each string gives to it."""

import math
from typing import NamedTuple

import numpy as np

from fulqrum_gpu.formats.states import Summary
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.orbsym import Labels
from fulqrum_gpu.operators.kinds import AnyState, AnyTerms, operator_on, string_sizes, terms_on
from fulqrum_gpu.operators.lines import Lines, add_line_sums
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.spaces.list_storage import ListState
from fulqrum_gpu.tables.line_sums import LOSS, SQUARES, Gaps


class Moments(NamedTuple):
    """<H>, and the norm of (H - <H>) psi within the subspace."""

    energy: float
    residual_norm: float

    @classmethod
    def known(
        cls, summary: Summary, root: int, hamiltonian: MolecularHamiltonian
    ) -> "Moments | None":
        """Those that the solve measured, if it solved this H without a penalty."""
        identity = summary.identity
        if identity.spin_penalty is None and identity.integrals == hamiltonian.digest():
            return cls(summary.energies[root], summary.residual_norms[root])
        return None


class Inside(NamedTuple):
    """Of a normalised state, with the same bits on all ranks. Pairs are alpha and beta."""

    moments: Moments
    weights: tuple[np.ndarray, np.ndarray]  # by position: the sum of C^2 over a string's line
    # The sum of C^2 |D - <H>|: the energy that it brings. Only a product's strings are selected.
    losses: tuple[np.ndarray, ...] = ()


def look_inside(
    state: AnyState, hamiltonian: MolecularHamiltonian, found: Labels, moments: Moments | None
) -> Inside:
    """Collective. Unless the moments are known, that takes a product."""
    team = state.storage.runtime.team
    if isinstance(state, ListState):
        with team.together():
            moments = moments or _measured(
                state, terms_on(state.storage.tiling, hamiltonian, found)
            )
        alpha_sizes, beta_sizes = string_sizes(state)
        return team.broadcast(Inside(moments, (alpha_sizes.weights, beta_sizes.weights)))
    storage = state.storage
    with team.together():
        terms = HamiltonianTerms(storage.tiling, hamiltonian, found)
        moments = moments or _measured(state, terms)
        alpha, beta = (Lines(np.ones(len(strings))) for strings in storage.subspace.strings)
        no_intruders = Gaps(moments.energy, least=1e-100, near=0.0, scale=1.0, faint=math.inf)
        add_line_sums(terms, storage, state.vector, no_intruders, beta, alpha)
    of_alpha, of_beta = team.sum(alpha.sums), team.sum(beta.sums)
    if storage.sign:
        of_alpha = of_beta = (of_alpha + of_beta) / 2
    weights, losses = ((of_alpha[sum_], of_beta[sum_]) for sum_ in (SQUARES, LOSS))
    return team.broadcast(Inside(moments, weights, losses))


def _measured(state: AnyState, terms: AnyTerms) -> Moments:
    algebra, operator = state.storage.runtime.algebra, operator_on(terms, state.storage)
    operator.build_tables()
    product = state.storage.empty()
    operator.apply(state.vector, product)
    energy = algebra.dot(state.vector, product)
    algebra.add(-energy, state.vector, product)
    return Moments(energy, algebra.norm(product))
