#!/usr/bin/env python
"""Time transition RDMs beside a product, and orbital optimisation beside plain alternation.

FULQRUM_GPU_DATA names the folder of public molecules.

python scripts/measure_properties.py transitions h2o/1em6-alpha.txt
python scripts/measure_properties.py orbitals fe2s2/352-alpha.txt h2o/1em3-alpha.txt [--plain]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from fulqrum_gpu import (
    LocalComm,
    MolecularHamiltonian,
    optimize_orbitals,
    read_fcidump,
    read_strings,
    solve,
)
from fulqrum_gpu.methods.orbital_steps import plain_step
from fulqrum_gpu.model.orbital_energy import Densities, OrbitalEnergy, OrbitalPairs

ROOTS, REPEATS, PLAIN_CYCLES = 4, 5, 100


def milliseconds(call: Callable[[], object]) -> str:
    """The first call, which builds tables, and the median of later ones."""
    times = []
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - began))
    return f"{statistics.median(times[1:]):.1f} ms (first {times[0]:.0f})"


def transitions(hamiltonian: MolecularHamiltonian, strings: list[str]) -> None:
    """From the lowest root to each of the others."""
    with solve(hamiltonian, strings, nroots=ROOTS, comm=LocalComm()) as result:
        print(result.run_record["hardware"])
        for ket in range(1, ROOTS):
            print(
                f"  0 to {ket}, irreps {result.irreps[[0, ket]]}, S^2 {result.spin_square[ket]:.1f}"
            )
            for rank in (1, 2):
                call = partial(result.transition_rdms, 0, ket, rank=rank)
                print(f"    order {rank}: {milliseconds(call)}")


def orbitals(hamiltonian: MolecularHamiltonian, strings: list[str]) -> None:
    """With the default settings."""
    began = time.perf_counter()
    with optimize_orbitals(hamiltonian, strings, comm=LocalComm()) as run:
        print(
            f"  {run.energies[0]:.8f} to {run.energies[-1]:.8f} in {len(run.energies) - 1} cycles, "
            f"{time.perf_counter() - began:.1f} s; gradient {run.gradient_norms[-1]:.1e}"
        )


def plain_alternation(hamiltonian: MolecularHamiltonian, strings: list[str]) -> None:
    """To the same gradient."""
    result = solve(hamiltonian, strings, comm=LocalComm())
    pairs = OrbitalPairs.within(result.orbsym)
    for cycle in range(PLAIN_CYCLES + 1):
        one, two = cast(tuple[np.ndarray, np.ndarray], result.rdms(rank=2, spin_summed=True))
        energy = OrbitalEnergy(hamiltonian, Densities((one,), (two,)), pairs)
        if (norm := np.linalg.norm(energy.gradient)) < 1e-4 or cycle == PLAIN_CYCLES:
            break
        hamiltonian = hamiltonian.rotated(plain_step(energy, energy.hessian()).rotation)
        result = solve(hamiltonian, strings, guess=result, comm=LocalComm())
    print(f"  plain: {result.energies[0]:.8f} in {cycle} cycles; gradient {norm:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("transitions", "orbitals"))
    parser.add_argument("cases", nargs="+", metavar="MOLECULE/STRINGS")
    parser.add_argument("--plain", action="store_true", help="also run plain alternation")
    parser.add_argument("--strings", type=int, metavar="N", help="only the first N of a file")
    args, data = parser.parse_args(), Path(os.environ["FULQRUM_GPU_DATA"])
    for case in args.cases:
        print(case, flush=True)
        folder = (data / case).parent
        hamiltonian = read_fcidump(next(folder.glob("fcidump.*"), folder / "integrals.npz"))
        strings = read_strings(data / case)[: args.strings]
        (transitions if args.what == "transitions" else orbitals)(hamiltonian, strings)
        if args.plain:
            plain_alternation(hamiltonian, strings)


if __name__ == "__main__":
    main()
