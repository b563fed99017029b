"""The lowest states of a Hamiltonian in some space: the one solve that every front end calls."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.eigen.primme.device import DeviceSpace
from fulqrum_gpu.formats.states import Summary
from fulqrum_gpu.log import log, size_text
from fulqrum_gpu.methods.choice import Choice, choose_solver
from fulqrum_gpu.methods.guess import Guess, open_checkpoint
from fulqrum_gpu.methods.iteration import Iteration
from fulqrum_gpu.methods.penalty import Tally
from fulqrum_gpu.methods.problem import Problem, pose
from fulqrum_gpu.methods.progress import Progress, catching_signals
from fulqrum_gpu.methods.pspace import dense_bytes, solve_pspaces
from fulqrum_gpu.methods.screen import Screen
from fulqrum_gpu.methods.sector import Sector
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.methods.start import complete_starts
from fulqrum_gpu.methods.warm_start import guard_guess, take_guess
from fulqrum_gpu.model.determinants import Space
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operators.cheap import CheapOperator
from fulqrum_gpu.operators.kinds import (
    AnyOperator,
    AnyState,
    AnyTiling,
    log_layout,
    operator_on,
    storage_on,
    terms_on,
)
from fulqrum_gpu.operators.list_plan import plan_listing
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.plan import plan_tiling
from fulqrum_gpu.operators.spin import begin_spin_tables
from fulqrum_gpu.operators.terms import require_same_problem
from fulqrum_gpu.parallel.runtime import Runtime, Stopwatch
from fulqrum_gpu.tables.workers import limiting_blas

_PRELOAD_DIMENSION = 1 << 22  # smaller problems have their tables too soon to hide anything


@dataclass(frozen=True)
class Solution:
    """The roots in ascending order, left on the devices."""

    states: list[AnyState]
    summary: Summary
    record: dict[str, object]  # the settings, the choices and the timings; safe for JSON
    why_not: str | None = None  # why it has not converged
    terminated: bool = False  # whether SIGTERM arrived meanwhile
    values: Sequence[float] = ()  # of a solve: the energies with the spin penalty


def lowest_states(
    runtime: Runtime,
    hamiltonian: MolecularHamiltonian,
    space: Space,
    settings: Settings,
    *,
    guess: Guess | None = None,
    checkpoint: Path | None = None,
    earlier: AnyTiling | None = None,
) -> Solution:
    """Collective, within `runtime.active()`.

    `earlier` is a tiling of the same strings on this runtime. Its links and layout are kept if the
    orbitals' labels are still the same.
    """
    seconds, tally = Stopwatch(), Tally()
    with catching_signals(checkpoint is not None) as signals:
        with seconds.timing("setup"), limiting_blas(1):
            problem = _posed(runtime, hamiltonian, space, settings, earlier)
            settings = problem.settings
            guess = _chosen_guess(runtime, problem, guess, checkpoint)
            problem, tiling = _planned(runtime, problem, earlier)
            operator = _begin_operator(problem, tiling)
            # This thread would only wait for the tables, so it prepares the sectors meanwhile.
            with runtime.team.together():
                sectors = _sectors(problem, operator, tally)
                screen = Screen(sectors, problem.precision, settings.nroots)
                if guess is None and settings.guard != "none" and not settings.thorough:
                    screen.begin_tables()
            _finish_tables(problem, operator)
        seconds["setup"] += sum(runtime.seconds.values())
        runtime.seconds.clear()  # only a runtime's first solve has waited for it
        log_layout(tiling, seconds["setup"])
        watched = signals if checkpoint else None
        progress = Progress(
            runtime.team, tally, settings.tol, watched, settings.checkpoint_interval
        )
        with seconds.timing("solver"), runtime.limiting_blas(operator.source.size):
            choice = choose_solver(sectors, problem)
            for sector in sectors:
                sector.cheap = choice.precision == "mixed"
            _log_choices(operator, problem, choice)
            with runtime.device.lanes.phase("start"):
                searching = _start(problem, sectors, guess)
            iteration = Iteration(problem, sectors, screen, choice, progress, checkpoint)
            why_not = iteration.run(searching=searching)
            roots = iteration.roots()
            states, values = [root.state for root in roots], [root.measure.value for root in roots]
        terminated = progress.terminated()
    packing, why_packing = problem.packing()
    reasons = {
        "precision": iteration.choice.why_precision or problem.precision.reason,
        "solver": choice.reason,
        "alpha_beta_symmetry": why_packing,
        "orbsym": problem.symmetry.reason,
    }
    record = tiling.record() | operator.terms.record()
    record |= {
        "reasons": tiling.reasons() | reasons,
        "solver": choice.solver,
        "precision": iteration.choice.precision,
        "exact_products": tally.exact,
        "cheap_products": tally.matvecs - tally.exact,
        "basis": choice.basis,
        "alpha_beta_symmetry": packing,
        "amplitudes_held": iteration.longest,
        "amplitudes_by_rank": runtime.team.gather(max(state.storage.size for state in states)),
        **_predictions(problem, operator, sectors, choice),
        "seconds": {**seconds, "products": tally.seconds},
        "iterations": progress.history,
        "searches": iteration.searches,
    }
    summary = iteration.summary(converged=why_not is None)
    operator.terms.clear()
    runtime.device.release()
    return Solution(states, summary, record, why_not, terminated, values)


def _posed(
    runtime: Runtime,
    hamiltonian: MolecularHamiltonian,
    space: Space,
    settings: Settings,
    earlier: AnyTiling | None,
) -> Problem:
    team, threshold = runtime.team, runtime.options.config.symmetry_threshold
    require_same_problem(team, hamiltonian, space)
    subspace = earlier.subspace if earlier else None
    settings = settings.under(runtime.options.config)
    problem = pose(hamiltonian, space, settings, threshold, runtime.workers, subspace)
    symmetry = {"irrep": problem.symmetry.irrep, "orbsym": problem.symmetry.orbsym.tolist()}
    team.require_same_values(asdict(settings) | symmetry)
    shorts = team.gather(runtime.short.traits if runtime.device.short else None)
    return problem.on_device(shorts[0] if all(shorts) else None, team.size)


def _chosen_guess(
    runtime: Runtime, problem: Problem, guess: Guess | None, checkpoint: Path | None
) -> Guess | None:
    """A checkpoint's states take the place of the guess."""
    runtime.team.require_same({"numbers of starting states": guess.nroots if guess else 0})
    if checkpoint is None and problem.settings.checkpoint_interval is not None:
        raise ValueError("checkpoint_interval was given without a checkpoint")
    if checkpoint is not None and (resumed := open_checkpoint(runtime.team, checkpoint, problem)):
        if runtime.team.rank == 0:
            log.info("resuming from %s", checkpoint)
        return resumed
    if guess is not None:
        guess.require_fit(problem.subspace)
    return guess


def _planned(
    runtime: Runtime, problem: Problem, earlier: AnyTiling | None
) -> tuple[Problem, AnyTiling]:
    with runtime.team.together(), runtime.device.lanes.phase("plan"):
        if earlier is not None and earlier.subspace is problem.subspace:
            return problem, earlier
        if problem.listed:
            return problem, plan_listing(runtime, problem.list_demand())
        return problem.planned(partial(plan_tiling, runtime))


def _begin_operator(problem: Problem, tiling: AnyTiling) -> AnyOperator:
    """H in the largest sector, whose tables serve the others too; they are begun, not built."""
    runtime, settings = tiling.runtime, problem.settings
    with runtime.team.together(), runtime.device.lanes.phase("tables"):
        terms = terms_on(tiling, problem.hamiltonian, problem.symmetry.found)
        operator = operator_on(terms, storage_on(terms, *problem.largest))
        operator.begin_tables()
        cheap, penalty = problem.precision.short is not None, problem.penalty
        if isinstance(operator, Operator) and problem.hamiltonian.restricted:
            begin_spin_tables(operator.source)
            if cheap and penalty is not None and not penalty.squared:
                begin_spin_tables(operator.source, diagonal=False)
        if not cheap and settings.solver != "davidson":
            primme_status(gpu=False)  # loads its BLAS, in time for the solver's limit on threads
        if isinstance(operator, Operator) and problem.subspace.dimension >= _PRELOAD_DIMENSION:
            operator.terms.preload()
            primme_on_gpu = settings.solver != "davidson" and settings.gpu_basis is not False
            if cheap:
                runtime.short.preload()
            elif runtime.device.name == "gpu" and primme_on_gpu and primme_status(gpu=True) is None:
                DeviceSpace().preload()
    return operator


def _finish_tables(problem: Problem, operator: AnyOperator) -> None:
    runtime, penalty = operator.source.runtime, problem.penalty
    with runtime.team.together(), runtime.device.lanes.phase("tables"):
        if isinstance(operator, Operator) and problem.precision.short is not None:
            spin = penalty.terms if penalty else None
            CheapOperator(operator.terms, operator.source, spin).build_tables()
        operator.build_tables()


def _sectors(problem: Problem, operator: AnyOperator, tally: Tally) -> list[Sector]:
    terms, tiling = operator.terms, operator.terms.tiling
    long = problem.subspace.dimension >= _PRELOAD_DIMENSION
    with tiling.runtime.device.lanes.phase("P-space"):
        spectra, scale = solve_pspaces(problem, terms, here=long)
    sectors = []
    for key, dimension in problem.sectors.items():
        storage = operator.source if key == problem.largest else storage_on(terms, *key)
        of_sign = sum(size for other, size in problem.sectors.items() if other.sign == key.sign)
        share, irreps = dimension / of_sign, problem.symmetry.merged
        sector = Sector(storage, terms, spectra[key], scale, problem.penalty, tally, share, irreps)
        sectors.append(sector)
    return sectors


def _start(problem: Problem, sectors: list[Sector], guess: Guess | None) -> bool:
    """Give the sectors their starts, and say whether a search for missed states must follow."""
    settings = problem.settings
    if guess is None or all(sector.complete for sector in sectors):
        complete_starts(sectors, settings.nroots)
        return True
    take_guess(sectors, guess, settings.nroots)
    # States of this very problem have been through the guard already.
    foreign = bool(guess.differences(problem))
    if foreign and settings.guard == "full":
        guard_guess(sectors, settings)
    elif foreign:
        for sector in sectors:
            sector.admixed = sector.count == 0
    all_taken = sum(sector.count for sector in sectors) == settings.nroots
    complete_starts(sectors, settings.nroots)
    return foreign or settings.thorough or not (all_taken and guess.converged_to(settings.tol))


def _predictions(
    problem: Problem, operator: AnyOperator, sectors: list[Sector], choice: Choice
) -> dict[str, object]:
    """This rank's peaks. The dense solves on the host are over before the vectors are made."""
    vectors = choice.vectors + problem.spare_vectors
    on_device, on_host = operator.memory(vectors), operator.host_bytes(vectors)
    runtime = operator.source.runtime
    sizes = {s.key.irrep: len(s.spectrum.values) * (2 if s.key.sign else 1) for s in sectors}
    dense = dense_bytes(problem, sizes.values())
    if runtime.team.rank:  # it only receives the eigenvectors
        dense = sum(sector.spectrum.vectors.nbytes for sector in sectors)
    if runtime.device.name == "cpu":
        dense = max(0, dense - on_device["vectors"])
        on_device["scratch"] += dense
    return {"predicted_bytes": on_device, "predicted_host_bytes": on_host + dense}


def _log_choices(operator: AnyOperator, problem: Problem, choice: Choice) -> None:
    storage, symmetry = operator.source, problem.symmetry
    rank = storage.runtime.team.rank
    memory = operator.memory(choice.vectors + problem.spare_vectors)
    listed = ", ".join(f"{name} {size_text(n)}" for name, n in memory.items())
    log.debug("rank %d: %d amplitudes; %s", rank, storage.size, listed)
    if rank:
        return
    if symmetry.orbsym.any():
        log.info("orbsym: %s (%s)", ",".join(map(str, symmetry.orbsym)), symmetry.reason)
    if storage.sign is not None:
        log.info("alpha-beta symmetry: %s (%s)", *problem.packing())
    log.info("%d sector(s), of up to %s amplitudes", len(problem.sectors), f"{storage.dimension:,}")
    basis = f", basis {choice.basis}" if choice.basis else ""
    log.info("solver: %s%s (%s)", choice.solver, basis, choice.reason)
    if choice.run is not None:
        why = choice.why_precision or problem.precision.reason
        log.info("precision: %s (%s)", choice.precision, why)
