"""How far a state is from exact."""

import math
import warnings
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Unpack

from fulqrum_gpu import interrupts
from fulqrum_gpu.api.matrices import HasAmplitudes, MatrixState
from fulqrum_gpu.api.result import Result
from fulqrum_gpu.config import timeout_in
from fulqrum_gpu.formats.fulqrum import as_hamiltonian
from fulqrum_gpu.methods.inside import Moments
from fulqrum_gpu.methods.perturbation import intruder_warning, perturbation
from fulqrum_gpu.methods.placing import placed_state
from fulqrum_gpu.model.checks import require_count, require_number
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.second_order import SecondOrder
from fulqrum_gpu.operators.kinds import AnyState
from fulqrum_gpu.operators.terms import require_same_problem
from fulqrum_gpu.parallel.options import Keywords, check_options
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.parallel.waiting import inside_call
from fulqrum_gpu.parallel.world import world


def pt2(
    hamiltonian: object,
    state: Result | HasAmplitudes,
    *,
    root: int = 0,
    error: float = 1e-4,
    seed: int = 0,
    **operator_options: Unpack[Keywords],
) -> SecondOrder:
    """The Epstein-Nesbet correction and the variance of a state. Collective.

    A denominator near zero or of the wrong sign gives a RuntimeWarning that names its determinant.

    Args:
        hamiltonian: a MolecularHamiltonian (ours or ffsim's), or a fulqrum SubspaceHamiltonian.
        state: a result of `solve` or `load_result`, or anything with `amplitudes` of the shape
            (n_alpha, n_beta), `ci_strs_a` and `ci_strs_b`. It need not be normalised, nor an
            eigenstate.
        error: the standard error wanted of the correction, in hartree. With 0 the sum is exact, as
            it is wherever that is cheap.
        seed: of the sampling. It gives the same answer on any ranks and device, to rounding.
        operator_options: keywords of TileGPUResidentHamiltonian. A result stays on its own ranks
            and device, unless these name others.
    """
    with interrupts.deferred(), inside_call(), ExitStack() as stack:
        _require_alike(state, operator_options)
        if isinstance(state, Result):
            stack.enter_context(state._runtime.active())
            runtime = state._runtime
            if not _serves(runtime, operator_options):
                keywords: Keywords = {"comm": runtime.comm, **operator_options}
                runtime = stack.enter_context(closing(Runtime(keywords)))
        else:
            runtime = stack.enter_context(closing(Runtime(operator_options)))
        stack.callback(runtime.release)
        stack.enter_context(runtime.active())
        integrals = as_hamiltonian(hamiltonian)
        require_count("root", root, 0)
        require_number("error", error, 0, math.inf, open_low=False)
        require_count("seed", seed, 0)
        runtime.team.require_same_values({"root": root, "error": error, "seed": seed})
        if isinstance(state, Result):
            state._warn_if_rotated_from(integrals.digest(), "give pt2 run.hamiltonian")
            placed = _of_result(runtime, integrals, state, root)
            moments = Moments.known(state._summary, root, integrals)
        else:
            placed, moments = _of_matrix(runtime, integrals, state, root), None
        found = perturbation(placed, integrals, moments, float(error), [seed, root])
        del placed
    if found.intruder is not None:
        text = intruder_warning(found.intruder, integrals.norb, root)
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    return found.sums


def _require_alike(state: object, keywords: Keywords) -> None:
    """Collective. A result brings its own team, in which ranks without one would never arrive."""
    runtime = state._runtime if isinstance(state, Result) else None
    comm = keywords.get("comm")
    if comm is None:
        comm = runtime.comm if runtime else world(timeout_in(keywords.get("config")))
    with closing(Team(comm, keywords.get("config"))) as team, team.together():
        if runtime and runtime.closed:
            raise ValueError("the result has been closed, so its vectors are gone")
        team.require_same({"kinds of state": "a result" if runtime else "no result"})


def _serves(runtime: Runtime, keywords: Keywords) -> bool:
    """Collective. Whether the keywords ask for nothing that the runtime is not."""
    same = keywords.get("comm") is None or keywords["comm"] is runtime.comm
    if same:
        asked = check_options(runtime.team.size, runtime.keywords | keywords)
        on_device = asked.device in ("auto", runtime.device.name)
        same = on_device and replace(asked, device=runtime.options.device) == runtime.options
    return all(runtime.team.gather(same))


def _of_result(
    runtime: Runtime, hamiltonian: MolecularHamiltonian, result: Result, root: int
) -> AnyState:
    """Where it is, if that is the runtime and H has the symmetry in which it is stored."""
    state = result._state("pt2", root)
    storage, subspace = state.storage, state.storage.subspace
    if subspace.norb != hamiltonian.norb:
        raise ValueError(
            f"the state has {subspace.norb} orbitals, but the integrals have {hamiltonian.norb}"
        )
    hamiltonian.check_electrons(*subspace.nelec)
    require_same_problem(runtime.team, hamiltonian, subspace.space)
    negligible = hamiltonian._negligible(runtime.options.config.symmetry_threshold)
    obeyed = result._summary.identity.integrals == hamiltonian.digest() or (
        (hamiltonian.restricted or not storage.sign)
        and hamiltonian._forbidden(subspace.orbsym) <= negligible
    )
    if runtime is storage.runtime and obeyed:
        return state
    return placed_state(runtime, hamiltonian, result._as_guess(), root, storage.sign)


def _of_matrix(
    runtime: Runtime, hamiltonian: MolecularHamiltonian, state: object, root: int
) -> AnyState:
    matrix, team = MatrixState(state, hamiltonian), runtime.team
    if root:
        raise ValueError(f"there is no root {root}: a matrix of amplitudes is one state")
    require_same_problem(team, hamiltonian, matrix.strings)
    if team.size > 1:
        team.require_same({"amplitudes": matrix.digest()})
    sign = team.broadcast(matrix.sign() if team.rank == 0 else None)
    return placed_state(runtime, hamiltonian, matrix.as_guess(), 0, sign)
