#!/usr/bin/env python
"""Measure the host's peak memory against its predictions, and how the set-up time grows.

Each solve runs in a fresh process. Public molecules join in if FULQRUM_GPU_DATA names their folder.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from fulqrum_gpu import (
    LocalComm,
    MolecularHamiltonian,
    TileGPUResidentHamiltonian,
    read_fcidump,
    read_strings,
    solve,
)
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.model.memory import return_freed_memory
from fulqrum_gpu.model.strings import StringSet, all_strings, as_string_set

# A source of strings, and how many of them alpha and beta take; n is all.
GENERATED = [
    "selected:30,6,20000 n 3",
    "selected:30,6,20000 3 n",
    "selected:30,6,1500 n n",
    "full:17,8 1 n",
    "random:60,15,200000 n 3",
    "random:60,15,200000 3 n",
]
PUBLIC = ["h2o:1em8 n 3", "h2o:1em8 3 n", "h2o:1em8 1 n", "n2:1em7 n 3", "h2o:1em5 n n"]
MOST_PRODUCTS = 40  # enough for a solver to touch all of its basis


def random_strings(norb: int, nelec: int, count: int) -> StringSet:
    """With many electrons in many orbitals, hardly any two are linked."""
    occupations = np.zeros((count, 128), np.uint8)
    occupations[:, :nelec] = 1
    occupations[:, :norb] = np.random.default_rng(0).permuted(occupations[:, :norb], axis=1)
    return as_string_set(np.packbits(occupations, axis=1, bitorder="little").view("u8"), norb)


def problem(source: str) -> tuple[MolecularHamiltonian, StringSet]:
    kind, detail = source.split(":")
    if kind not in ("selected", "full", "random"):
        folder = Path(os.environ["FULQRUM_GPU_DATA"]) / kind
        hamiltonian = read_fcidump(folder / "fcidump.txt")
        strings = read_strings(folder / f"{detail}-alpha.txt")
        return hamiltonian, as_string_set(strings, hamiltonian.norb)
    numbers = list(map(int, detail.split(",")))
    if kind == "selected":
        return generated_problem(*numbers)
    strings = all_strings(*numbers) if kind == "full" else random_strings(*numbers)
    return generated_problem(*numbers[:2], 1)[0], strings


def first(strings: StringSet, count: str) -> StringSet:
    return strings if count == "n" else as_string_set(strings.words[: int(count)], strings.norb)


def resident(entry: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(entry))


def measure_solve(case: str, threads: int, device: str) -> dict[str, float]:
    """The growth of the peak resident memory, after a small solve has loaded the code."""
    source, n_alpha, n_beta = case.split()
    hamiltonian, strings = problem(source)
    options = {"device": device, "build_threads": threads, "max_matvecs": MOST_PRODUCTS}
    warnings.simplefilter("ignore", RuntimeWarning)
    solve(hamiltonian, first(strings, "100"), first(strings, "60"), **options).close()
    alpha, beta = first(strings, n_alpha), first(strings, n_beta)
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS:")
    with solve(hamiltonian, alpha, beta, **options) as result:
        grown = resident("VmHWM:") - before
        record = result.run_record
        products = result.matvecs
        forecast = result._states[0].storage.tiling.forecast
    # The plan counts the leanest solver, so the vectors are taken as the solver then chose them.
    recorded = record["predicted_host_bytes"]
    built = record["predicted_bytes"]["tables"] - (forecast.links if device == "cpu" else 0)
    planned = recorded - built + forecast.tables
    return {
        "alpha": len(alpha),
        "beta": len(beta),
        "products": products,
        "grown": grown,
        "plan": planned,
        "record": recorded,
    }


def set_up_seconds(norb: int, nelec: int, device: str) -> np.ndarray:
    """The CPU time of a set-up on 20,000 and on 200,000 random alpha strings, with 3 beta strings.

    Ten small set-ups take turns with one large one, so that other load slows both alike.
    """
    options = {"comm": LocalComm(), "device": device, "build_threads": 1}

    def mean_time(hamiltonian: MolecularHamiltonian, strings: StringSet, repeats: int) -> float:
        began = time.process_time()
        for _ in range(repeats):
            TileGPUResidentHamiltonian(hamiltonian, strings, first(strings, "3"), **options).close()
        return (time.process_time() - began) / repeats

    few, many = (problem(f"random:{norb},{nelec},{count}") for count in (20_000, 200_000))
    return np.min([(mean_time(*few, 10), mean_time(*many, 1)) for _ in range(3)], axis=0)


def report_memory(cases: list[str], thread_counts: list[int], device: str) -> None:
    print("| Strings | Shape | Threads | Products | Peak, MB | Over the plan | Over the record |")
    for case in cases:
        for threads in thread_counts:
            command = [sys.executable, __file__, "--child", "--cases", case, "--device", device]
            done = subprocess.run(
                [*command, "--threads", str(threads)], check=True, stdout=subprocess.PIPE
            )
            found = json.loads(done.stdout)
            cells = [case.split()[0], f"{found['alpha']:,} x {found['beta']:,}", str(threads)]
            cells += [str(found["products"]), f"{found['grown'] / 1e6:,.0f}"]
            cells += [f"{found['grown'] / found[key]:.2f}" for key in ("plan", "record")]
            print("|", " | ".join(cells), "|", flush=True)


def report_growth(device: str) -> None:
    print("| Orbitals, electrons | 20,000 strings, s | 200,000 strings, s | Factor |")
    for norb, nelec in ((40, 20), (60, 15), (100, 30)):
        few, many = set_up_seconds(norb, nelec, device)
        print(f"| {norb}, {nelec} | {few:.2f} | {many:.2f} | {many / few:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("memory", "growth"))
    parser.add_argument("--cases", nargs="+", help=f"such as {GENERATED[0]!r}")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    cases = args.cases or GENERATED + (PUBLIC if os.environ.get("FULQRUM_GPU_DATA") else [])
    if args.child:
        print(json.dumps(measure_solve(cases[0], args.threads[0], args.device)))
        return
    if args.only != "growth":
        report_memory(cases, args.threads, args.device)
    if args.only != "memory":
        report_growth(args.device)


if __name__ == "__main__":
    main()
