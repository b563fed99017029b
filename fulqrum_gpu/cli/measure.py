"""Timing products, and the yardsticks beside them."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array, Device
from fulqrum_gpu.operator.density import density_matrices
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.spin import add_spin_square
from fulqrum_gpu.operator.terms import applies
from fulqrum_gpu.operator.vectors import fill_noise, gather
from fulqrum_gpu.tables.workers import limiting_blas


def timed(device: Device, work: Callable[[], Any]) -> float:
    """Seconds between device events."""
    start = device.mark()
    work()
    stop = device.mark()
    device.finish()
    return device.seconds(start, stop)


def time_products(engine: Engine, repeats: int) -> tuple[dict[str, float], Array, Array]:
    """Collective. Median seconds of the slowest rank, the random vector and its product.

    `exposed` is the part of a product in which the busiest rank runs no kernel.
    """
    x, y = engine.device.empty(engine.n_local), engine.device.empty(engine.n_local)
    fill_noise(engine, np.random.default_rng(0), x)
    engine.apply(x, y)
    samples = []
    for _ in range(repeats):
        engine.team.check()
        seconds = timed(engine.device, lambda: engine.apply(x, y))
        every = engine.team.gather({"product": seconds, **engine.executor.timing})
        slowest = {name: max(rank[name] for rank in every) for name in every[0]}
        samples.append(slowest | {"exposed": slowest["product"] - slowest["compute"]})
    return {name: statistics.median(s[name] for s in samples) for name in samples[0]}, x, y


def time_observables(engine: Engine, x: Array, y: Array, repeats: int) -> dict[str, list[float]]:
    """Collective. Seconds of the first call, which builds tables, and the median of later ones."""
    calls = {
        "rdm1": lambda: density_matrices(engine, x, 1, False),
        "rdm2": lambda: density_matrices(engine, x, 2, False),
        "spin_square": lambda: add_spin_square(engine, x, y, 1.0, 0.0),
    }
    found = {}
    for name, call in calls.items():
        first, *later = (timed(engine.device, call) for _ in range(repeats + 1))
        found[name] = [first, statistics.median(later)]
    return found


def useful_operations(engine: Engine) -> float:
    """Collective. Twice the multiply-adds that an unpadded product would need.

    A determinant takes (alpha singles + 1) (beta singles + 1) in the mixed term, whether or not
    symmetry lets the kernel skip some, and one for each stored same-spin element of its strings.
    """
    same_spin = 0
    for step in applies(engine.schedule()):
        if step.term != "mixed":
            across = step.target.rows if step.term == "alpha" else step.target.columns
            same_spin += engine.terms.tables(step)[0].elements * len(across)
    alpha, beta = (float(graph.single_counts.sum() + len(graph)) for graph in engine.graphs)
    return 2 * (alpha * beta + float(engine.team.sum(same_spin)))


def dgemm_rate(engine: Engine) -> float:
    """This rank's operations a second in a large matrix product."""
    device = engine.device
    n = min(8192 if device.name == "gpu" else 2048, int((device.free_bytes() / 32) ** 0.5))
    a, c = device.empty(n, n), device.empty(n, n)
    keys = np.random.default_rng(0).integers(2**64, size=(2, n), dtype=np.uint64)
    device.noise(keys[0], keys[1], a.reshape(-1))
    with limiting_blas(engine.workers.count):
        seconds = [timed(device, lambda: device.xp.matmul(a, a, out=c)) for _ in range(4)]
    return 2 * n**3 / statistics.median(seconds[1:])


def time_pyscf(engine: Engine, x: Array, y: Array) -> dict[str, Any]:
    """PySCF's product on the same vector and threads, with its link tables built beforehand."""
    hamiltonian, (alpha, beta) = engine.terms.hamiltonian, engine.strings
    norb, nelec = hamiltonian.norb, (alpha.nelec, beta.nelec)
    if engine.team.size > 1 or not hamiltonian.restricted or hamiltonian.symmetry != 8 or norb > 63:
        return {
            "skipped": "it needs one rank, and restricted 8-fold integrals of under 64 orbitals"
        }
    if min(nelec) < 2:
        return {"skipped": "it needs two electrons of each spin"}
    try:
        from pyscf import fci, lib
    except ImportError:
        return {"skipped": "it is not installed"}
    strings = alpha.to_ints(), beta.to_ints()
    vector, ours = (np.ascontiguousarray(gather(engine, v).T) for v in (x, y))
    eri = fci.direct_spin1.absorb_h1e(
        hamiltonian.h1_spin[0], hamiltonian.eri_full(), norb, nelec, 0.5
    )
    selected = fci.selected_ci._as_SCIvector(vector, strings)
    links = fci.selected_ci._all_linkstr_index(strings, norb, nelec)
    calls = {"selected_ci": lambda: fci.selected_ci.contract_2e(eri, selected, norb, nelec, links)}
    if vector.shape == tuple(fci.cistring.num_strings(norb, n) for n in nelec):
        full = [fci.cistring.gen_linkstr_index_trilidx(range(norb), n) for n in nelec]
        calls["direct_spin1"] = lambda: fci.direct_spin1.contract_2e(eri, vector, norb, nelec, full)
    found = {}
    for name, call in calls.items():
        seconds: list[float] = []
        with lib.with_omp_threads(engine.workers.count):
            while len(seconds) < 5 and sum(seconds) < 5:
                began = time.perf_counter()
                theirs = call()
                seconds.append(time.perf_counter() - began)
        error = np.abs(np.asarray(theirs) + hamiltonian.constant * vector - ours).max()
        found[name] = {"seconds": statistics.median(seconds), "difference": float(error)}
    return found
