#!/usr/bin/env python
"""Time the set-up and the solver of further `solve` calls on public molecules.

The molecules are in the folder that FULQRUM_GPU_DATA names. With --check, the state is gathered and
multiplied by the SciPy operator, which is FP64 on the whole rectangle and shares no vector with the
solver; that gives its energy and residual under H, without any spin penalty.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fulqrum_gpu import MolecularHamiltonian
    from fulqrum_gpu.api.result import Result

#: The folder, the alpha strings and the arguments of each.
WORKLOADS = {
    "h2o-1em4": ("h2o", "1em4-alpha.txt", {}),
    "h2o-1em5": ("h2o", "1em5-alpha.txt", {}),
    "h2o-1em6": ("h2o", "1em6-alpha.txt", {}),
    "n2-1em4": ("n2", "1em4-alpha.txt", {}),
    "n2-1em6": ("n2", "1em6-alpha.txt", {}),
    "c4h4": ("c4h4", "alpha-100k.txt", {}),
    "fe2s2-1e-3": ("fe2s2", "full-alpha.txt", {"spin_sq": 0, "tol": 1e-3}),
    "fe2s2": ("fe2s2", "full-alpha.txt", {"spin_sq": 0}),
}


def read_problem(folder: Path, strings: str) -> tuple["MolecularHamiltonian", object]:
    from fulqrum_gpu import MolecularHamiltonian, read_fcidump, read_strings

    if (folder / "fcidump.txt").exists():
        hamiltonian = read_fcidump(folder / "fcidump.txt")
    else:
        with np.load(folder / "integrals.npz") as arrays:
            integrals, constant = (arrays["h1"], arrays["eri"]), float(arrays["constant"])
        hamiltonian = MolecularHamiltonian(*integrals, constant=constant)
    return hamiltonian, read_strings(folder / strings, norb=hamiltonian.norb)


def checked(hamiltonian: "MolecularHamiltonian", result: "Result", device: str) -> str:
    from fulqrum_gpu import TileGPUResidentHamiltonian

    strings, x = (result.alpha_strings, result.beta_strings), result.amplitudes().T.ravel()
    with TileGPUResidentHamiltonian(hamiltonian, *strings, device=device) as operator:
        y = operator.matvec_local(x)
    energy = x @ y / (x @ x)
    y -= energy * x
    return f"  by the whole operator: energy {energy:.10f}, residual {np.linalg.norm(y):.2e}"


def measure(name: str, data: Path, args: argparse.Namespace) -> None:
    from fulqrum_gpu import solve

    folder, strings, options = WORKLOADS[name]
    hamiltonian, alpha = read_problem(data / folder, strings)
    given = {"precision": args.precision, "max_matvecs": args.max_matvecs}
    options = options | {name: value for name, value in given.items() if value is not None}
    times = []
    for repeat in range(args.repeats + 1):  # the first fills the caches
        began = time.perf_counter()
        with solve(hamiltonian, alpha, device=args.device, **options) as result:
            record = result.run_record
            seconds = [record["seconds"][phase] for phase in ("setup", "solver", "products")]
            times.append([time.perf_counter() - began, *seconds])
            if repeat < args.repeats:
                continue
            whole, setup, solver, products = map(statistics.median, zip(*times[1:], strict=True))
            print(
                f"{name}: solve {whole:.3f} s, set-up {setup:.3f}, solver {solver:.3f}, "
                f"in products {products:.3f}; "
                f"{result.matvecs} products, {record.get('cheap_products', 0)} cheap; "
                f"energy {result.energies[0]:.10f}, residual {result.residual_norms[0]:.2e}"
            )
            if args.check:
                print(checked(hamiltonian, result, args.device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--precision", choices=("mixed", "double"))
    parser.add_argument("--repeats", type=int, default=3, help="of which the median is given")
    parser.add_argument("--max-matvecs", type=int, help="a few, to time the set-up alone")
    parser.add_argument("--check", action="store_true")
    parser.add_argument(
        "--checkout",
        type=Path,
        default=Path(__file__).resolve().parent.parent,
        help="the version of the package to time; by default this one",
    )
    args = parser.parse_args()
    if not os.environ.get("FULQRUM_GPU_DATA"):
        parser.error("FULQRUM_GPU_DATA must name the folder of public molecules")
    sys.path.insert(0, str(args.checkout.resolve()))
    for name in args.workloads:
        measure(name, Path(os.environ["FULQRUM_GPU_DATA"]), args)


if __name__ == "__main__":
    main()
