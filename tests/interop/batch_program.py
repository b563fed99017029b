"""Batches under MPI. Each rank prints what it got, as one line of JSON."""

import json
import os
import signal
import sys
import warnings

from interop.sqd_cases import NORB, SUBSPACES, integrals
from mpi4py import MPI

from fulqrum_gpu.interop import batch, sqd

WORLD = MPI.COMM_WORLD
real, runtimes, ranks, faults = batch.lowest_states, [], [], []


def watched(runtime, *args, **options):
    if faults and WORLD.rank == 1:
        faults.pop()()
    runtimes.append(runtime)
    ranks.append(runtime.team.size)
    return real(runtime, *args, **options)


def energies(subspaces=SUBSPACES, **options):
    results = sqd.solve_sci_batch(subspaces, *integrals(), NORB, (3, 3), device="cpu", **options)
    for result in results:
        result.sci_state.amplitudes[...] = 0  # they must be writable on every rank
    return [result.energy for result in results]


def failure(fault):
    faults[:] = [fault]
    try:
        energies()
    except BaseException as error:
        return f"{type(error).__name__}: {error}"


batch.lowest_states = watched
seen = {"cold": energies(), "warm": energies(), "ranks": sorted(set(ranks))}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    energies(max_cycle=3, warm_start=False)
seen["warnings"] = sum("not converged" in str(warning.message) for warning in caught)
seen["error"] = failure(lambda: int("no number"))
seen["interrupt"] = failure(lambda: signal.raise_signal(signal.SIGINT))
seen["after"] = energies()

runtimes.clear()
copy = WORLD.Dup()
for comm in (copy, WORLD, copy, WORLD):
    energies(SUBSPACES[:1], comm=comm)
seen["kept"] = runtimes[0] is runtimes[2] and runtimes[1] is runtimes[3]
copy.Free()
seen["closed"] = [runtime.closed for runtime in runtimes[:2]]
os.write(1, (json.dumps(seen) + "\n").encode())
if "finalize" in sys.argv:
    MPI.Finalize()
