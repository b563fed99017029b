"""Timing products, and the yardsticks beside them."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np

from fulqrum_gpu.cli import inputs
from fulqrum_gpu.devices.base import DOUBLE, Array, Device
from fulqrum_gpu.methods.problem import pose
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.operators.density import density_matrices
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.plan import Demand, plan_tiling
from fulqrum_gpu.operators.spin import spin_square
from fulqrum_gpu.operators.terms import HamiltonianTerms
from fulqrum_gpu.operators.transition import transition_matrices
from fulqrum_gpu.operators.whole import whole_demand, whole_operator
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.schedule import SameSpin, steps_of
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.tables.workers import limiting_blas

_DGEMM_SIDES = {"gpu": 8192, "cpu": 2048}


class Timed(NamedTuple):
    """Median seconds of the slowest rank, by name; the random vector, and its product."""

    seconds: dict[str, float]
    x: State
    y: State


class Yardstick(TypedDict):
    """Another program's product."""

    seconds: float
    difference: float


def benchmarked(
    runtime: Runtime, given: inputs.Input, args: argparse.Namespace
) -> tuple[Operator, Demand]:
    """Collective. H on whole matrices, or with --solver-product in a solve's largest sector."""
    hamiltonian, strings = given
    if not args.solver_product:
        operator = whole_operator(runtime, hamiltonian, strings)
        return operator, whole_demand(operator.source.subspace, hamiltonian, operator.terms.found)
    with runtime.seconds.timing("tables"):
        settings = Settings(irrep=inputs.irrep_from(args, *given))
        threshold = runtime.options.config.symmetry_threshold
        problem = pose(hamiltonian, strings, settings, threshold, runtime.workers)
        demand = replace(problem.demand(), vectors=2)
        tiling = plan_tiling(runtime, demand)
        terms = HamiltonianTerms(tiling, hamiltonian, problem.symmetry.found)
        operator = Operator(terms, Storage(tiling, *problem.largest))
        operator.build_tables()
    return operator, demand


def timed(device: Device, work: Callable[[], object]) -> float:
    """Seconds between device events."""
    start = device.lanes.mark()
    work()
    stop = device.lanes.mark()
    device.lanes.finish()
    return device.lanes.seconds(start, stop)


def median_seconds(runtime: Runtime, product: Callable[[], None], repeats: int) -> dict[str, float]:
    """Collective. `exposed` is the part of a product in which the busiest rank runs no kernel."""
    product()
    samples = []
    for _ in range(repeats):
        runtime.team.check()
        seconds = timed(runtime.device, product)
        every = runtime.team.gather({"product": seconds, **runtime.executor.timing})
        slowest = {name: max(rank[name] for rank in every) for name in every[0]}
        samples.append(slowest | {"exposed": slowest["product"] - slowest["compute"]})
    return {name: statistics.median(s[name] for s in samples) for name in samples[0]}


def time_products(operator: Operator, repeats: int) -> Timed:
    """Collective. On a random vector."""
    storage = operator.source
    x, y = storage.empty(), storage.empty()
    storage.noise(np.random.default_rng(0), x)
    medians = median_seconds(storage.runtime, lambda: operator.apply(x, y), repeats)
    return Timed(medians, State(storage, x), State(storage, y))


def time_observables(state: State, other: State, repeats: int) -> dict[str, list[float]]:
    """Collective. Seconds of the first call, which builds tables, and the median of later ones."""
    calls: dict[str, Callable[[], object]] = {
        "rdm1": lambda: density_matrices(state, 1, False),
        "rdm2": lambda: density_matrices(state, 2, False),
        "transition1": lambda: transition_matrices(other, state, 1),
        "transition2": lambda: transition_matrices(other, state, 2),
        "spin_square": lambda: spin_square(state),
    }
    found = {}
    for name, call in calls.items():
        first, *later = (timed(state.storage.runtime.device, call) for _ in range(repeats + 1))
        found[name] = [first, statistics.median(later)]
    return found


def useful_operations(operator: Operator) -> float:
    """Collective. Twice the multiply-adds that an unpadded product would need.

    A stored amplitude takes (alpha singles + 1) (beta singles + 1) in the mixed term on average,
    whether or not symmetry lets the kernel skip some. A same-spin term takes one for each stored
    element and each string of the other spin.
    """
    terms, storage = operator.terms, operator.source
    same_spin = sum(
        terms.tables.get(terms.panels(step)).elements * step.source.frame.columns.size
        for step in steps_of(operator.program.schedule)
        if isinstance(step, SameSpin)
    )
    alpha, beta = (float(graph.single_counts.mean()) + 1 for graph in storage.subspace.graphs)
    return 2 * (alpha * beta * storage.dimension + float(storage.runtime.team.sum(same_spin)))


def dgemm_rate(runtime: Runtime) -> float:
    """This rank's operations a second in a large matrix product."""
    device = runtime.device
    n = min(_DGEMM_SIDES[device.name], int((device.free_bytes() / (4 * DOUBLE.itemsize)) ** 0.5))
    a: Array = device.xp.asarray(np.random.default_rng(0).uniform(-1, 1, (n, n)))
    c = device.empty(n, n)
    with limiting_blas(runtime.workers.count):
        seconds = [timed(device, lambda: device.xp.matmul(a, a, out=c)) for _ in range(4)]
    return 2 * n**3 / statistics.median(seconds[1:])


def time_pyscf(operator: Operator, x: State, y: State) -> dict[str, Yardstick | str]:
    """PySCF's product on the same vector and threads, with its link tables built beforehand."""
    hamiltonian, runtime = operator.terms.hamiltonian, x.storage.runtime
    norb, nelec = hamiltonian.norb, x.storage.subspace.nelec
    if (
        runtime.team.size > 1
        or not hamiltonian.restricted
        or hamiltonian.symmetry != 8
        or norb > 63
    ):
        return {
            "skipped": "it needs one rank, and restricted 8-fold integrals of under 64 orbitals"
        }
    if min(nelec) < 2:
        return {"skipped": "it needs two electrons of each spin"}
    try:
        from pyscf import fci, lib
    except ImportError:
        return {"skipped": "it is not installed"}
    strings = tuple(spin.to_ints() for spin in x.storage.subspace.strings)
    vector, ours = (np.ascontiguousarray(state.matrix().T) for state in (x, y))
    eri = fci.direct_spin1.absorb_h1e(
        hamiltonian.h1_spin[0], hamiltonian.eri_full(), norb, nelec, 0.5
    )
    selected = fci.selected_ci._as_SCIvector(vector, strings)
    links = fci.selected_ci._all_linkstr_index(strings, norb, nelec)
    calls = {"selected_ci": lambda: fci.selected_ci.contract_2e(eri, selected, norb, nelec, links)}
    if vector.shape == tuple(fci.cistring.num_strings(norb, n) for n in nelec):
        full = [fci.cistring.gen_linkstr_index_trilidx(range(norb), n) for n in nelec]
        calls["direct_spin1"] = lambda: fci.direct_spin1.contract_2e(eri, vector, norb, nelec, full)
    found: dict[str, Yardstick | str] = {}
    for name, call in calls.items():
        seconds: list[float] = []
        with lib.with_omp_threads(runtime.workers.count):
            while len(seconds) < 5 and sum(seconds) < 5:
                began = time.perf_counter()
                theirs = call()
                seconds.append(time.perf_counter() - began)
        error = np.abs(np.asarray(theirs) + hamiltonian.constant * vector - ours).max()
        found[name] = {"seconds": statistics.median(seconds), "difference": float(error)}
    return found
