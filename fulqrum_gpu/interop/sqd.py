"""A `sci_solver` for qiskit-addon-sqd's `diagonalize_fermionic_hamiltonian`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np

from fulqrum_gpu.api.result import Result
from fulqrum_gpu.api.solve import warn_of_misses
from fulqrum_gpu.interop.batch import Batch
from fulqrum_gpu.interop.integrals import checked_integrals, forget_integrals
from fulqrum_gpu.interop.jax_memory import stop_jax_preallocation
from fulqrum_gpu.interop.ranks import of_first_rank
from fulqrum_gpu.interop.sqd_import import explaining_missing_mpi
from fulqrum_gpu.interop.warm import keep, recall
from fulqrum_gpu.methods.settings import Irrep, Settings
from fulqrum_gpu.model.checks import require_count, require_number
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.subspace import resolve_strings
from fulqrum_gpu.parallel.lasting import free_runtime, lasting_runtime
from fulqrum_gpu.parallel.options import Keywords
from fulqrum_gpu.parallel.team import Communicator
from fulqrum_gpu.spaces.subspace import Strings

with explaining_missing_mpi():
    from qiskit_addon_sqd.fermion import SCIResult, SCIState

stop_jax_preallocation()

# They tune PySCF's Davidson, and do not change what is solved.
_TUNING = ("davidson_only", "lindep", "max_memory", "max_space", "pspace_size", "verbose")
_REFUSED = ("checkpoint", "ci0", "ecore", "guess", "nroots", "wfnsym")
_INSTEAD = {"nroots": "; root names the state to follow", "wfnsym": "; give irrep"}
_SOLVER = ("solver", "precision", "max_matvecs")
GATHER_LIMIT = 2**25
_RDM2_ORBITALS = 63  # the most that the default solver takes
# A penalised state need not be an eigenvector of H, so the error of <H> is linear in the residual.
_PENALISED_RESIDUAL = 0.1


def solve_sci_batch(
    ci_strings: Sequence[tuple[object, object]],
    one_body_tensor: np.ndarray,
    two_body_tensor: np.ndarray,
    norb: int,
    nelec: tuple[int, int],
    *,
    root: int = 0,
    irrep: Irrep | None = None,
    orbsym: Sequence[int] | np.ndarray | None = None,
    symmetry: int = 8,
    spin_sq: float | None = None,
    spin_shift: float = 0.1,
    tol: float = 1e-10,
    max_cycle: int | None = None,
    warm_start: bool = True,
    rdm_rank: int | None = None,
    gather_limit: int = GATHER_LIMIT,
    carryover_threshold: float = 1e-4,
    **options: object,
) -> list[SCIResult]:
    """Find one state of each subspace. Collective; every rank gets all results.

    Several ranks deal the subspaces among themselves where that is quicker, unless `process_grid`
    is given. The device, threads and transport are kept for the next call, until `release`.

    Args:
        ci_strings: the (alpha, beta) strings of each subspace.
        one_body_tensor, two_body_tensor: the integrals. Energies are <H>, with no constant.
        root: the state that a result describes, counted from 0 among those of the irrep and the
            spin target. All below it are solved for too.
        irrep, orbsym: as in `solve`. A subspace without determinants of the irrep is refused.
        symmetry: of the two-electron integrals, 8 or 4, as in MolecularHamiltonian.
        spin_sq, spin_shift: as in `solve`; the default solver has the same penalty.
        tol: PySCF's tolerance on the energy; the residual norm must reach its square root, or a
            tenth of that with `spin_sq`. A result that has not comes with a RuntimeWarning.
        max_cycle: a cap on the products of each solve.
        warm_start: start from the best solve of the last call, or of this one, if that had the
            same integrals, electrons, root, irrep and spin target. False also frees what is kept.
        rdm_rank: 0, 1 or 2, the highest of `rdm1` and `rdm2` to fill in. By default 2, and 1 from
            64 orbitals.
        gather_limit: beyond this many determinants a result has `carryover` and no `sci_state`.
        carryover_threshold: the least amplitude whose strings are in that `carryover`.
        options: `solver`, `precision`, and the keywords of TileGPUResidentHamiltonian. Those that
            only tune PySCF's Davidson, such as `max_space`, are accepted and have no effect.
    """
    options = {name: value for name, value in options.items() if name not in _TUNING}
    of_solver = {name: options.pop(name) for name in (*_REFUSED, *_SOLVER) if name in options}
    if rdm_rank is None:
        rdm_rank = 2 if norb <= _RDM2_ORBITALS else 1
    with lasting_runtime(cast(Keywords, options)) as runtime, runtime.active():
        team = runtime.team
        if refused := [name for name in _REFUSED if name in of_solver]:
            advice = _INSTEAD.get(refused[0], "")
            raise ValueError(f"solve_sci_batch does not take {refused[0]}{advice}")
        require_count("root", root, 0)
        require_number("tol", tol, 0, 1, open_low=True)
        require_number("carryover_threshold", carryover_threshold, 0, 1, open_low=False)
        require_count("gather_limit", gather_limit, 0)
        if spin_sq is not None:
            require_number("spin_sq", spin_sq, 0, math.inf, open_low=False)
        if max_cycle is not None:
            require_count("max_cycle", max_cycle, 1)
        if rdm_rank not in (0, 1, 2):
            raise ValueError(f"rdm_rank must be 0, 1 or 2, not {rdm_rank!r}")
        hamiltonian = checked_integrals(one_body_tensor, two_body_tensor, nelec, symmetry)
        if hamiltonian.norb != norb:
            raise ValueError(f"norb is {norb}, but the integrals have {hamiltonian.norb} orbitals")
        # Ranks compare them, and arrays do not compare as a whole.
        irrep = irrep.tolist() if isinstance(irrep, np.ndarray) else irrep
        orbsym = orbsym.tolist() if isinstance(orbsym, np.ndarray) else orbsym
        shared = {
            "norb": norb,
            "nelec": hamiltonian.nelec,
            "symmetry": symmetry,
            "root": root,
            "irrep": irrep,
            "orbsym": orbsym,
            "spin_sq": spin_sq,
            "tol": tol,
            "warm_start": warm_start,
            "rdm_rank": rdm_rank,
            "gather_limit": gather_limit,
            "carryover_threshold": carryover_threshold,
        }
        team.require_same({"numbers of subspaces": len(ci_strings)})
        team.require_same_values(shared)
        hamiltonian = of_first_rank(team, hamiltonian)
        settings = Settings(
            nroots=int(root) + 1,
            tol=math.sqrt(tol) * (1 if spin_sq is None else _PENALISED_RESIDUAL),
            spin_sq=spin_sq,
            spin_shift=spin_shift,
            irrep=irrep,
            orbsym=orbsym,
            max_matvecs=max_cycle or cast(int | None, of_solver.get("max_matvecs")),
            solver=cast(str, of_solver.get("solver", "auto")),
            precision=cast(str, of_solver.get("precision", "auto")),
        )
        subspaces = [_checked_subspace(hamiltonian, *each) for each in enumerate(ci_strings)]
        states = root, repr(irrep), repr(orbsym), spin_sq, spin_shift
        problem = hamiltonian.digest(), hamiltonian.nelec, states
        report = partial(sci_result, rdm_rank, gather_limit, carryover_threshold)
        batch = Batch(runtime, hamiltonian, settings, report, problem if warm_start else None)
        batch.start = recall(team, problem) if warm_start else None
        keep(None)
        outcomes = batch.solve(subspaces)
        for outcome in outcomes:
            warn_of_misses(outcome.solution, settings)
    keep(batch.start)
    return [outcome.report for outcome in outcomes]


def release(comm: Communicator | None = None) -> None:
    """Free all that `solve_sci_batch` has kept from its calls with this `comm`. Collective."""
    keep(None)
    forget_integrals()
    free_runtime(comm)


def _checked_subspace(
    hamiltonian: MolecularHamiltonian, number: int, strings: tuple[object, object]
) -> Strings:
    try:
        alpha, beta = strings
        return resolve_strings(hamiltonian, alpha, beta)
    except ValueError as error:
        error.args = (f"ci_strings[{number}]: {error}",)
        raise


def sci_result(rdm_rank: int, gather_limit: int, threshold: float, result: Result) -> SCIResult:
    """Collective. The result's highest root, as the addon takes it."""
    root = len(result.energies) - 1
    alpha, beta = result.alpha_strings, result.beta_strings
    occupancies = result.occupancies(root)
    state = carryover = rdm1 = rdm2 = None
    if len(alpha) * len(beta) <= gather_limit:
        nelec = int(alpha[0]).bit_count(), int(beta[0]).bit_count()
        state = SCIState(result.amplitudes(root), alpha, beta, len(occupancies[0]), nelec)
    else:
        carryover = result.carryover_strings(threshold, root)
    if rdm_rank == 2:
        rdm1, rdm2 = result.rdms(root, rank=2, spin_summed=True)
    elif rdm_rank == 1:
        rdm1 = result.rdms(root, spin_summed=True)
    return SCIResult(float(result.energies[root]), state, occupancies, rdm1, rdm2, carryover)
