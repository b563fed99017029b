#!/usr/bin/env python
"""Seeded estimates of PT2 against the exact sum, on the molecules in FULQRUM_GPU_DATA.

For each sum it prints the share of estimates within two of their errors, and the mean deviation in
units of its own standard error. The status is 1 if a share is below 90%, or a deviation above 3.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path

import numpy as np

import fulqrum_gpu as fq
from fulqrum_gpu.methods import perturbation

#: The integrals, the strings, and how many of those each spin takes.
CASES = {
    "H2O": ("h2o/fcidump.txt", "h2o/1em3-alpha.txt", 275, 275),
    "N2, unlike lists": ("n2/fcidump.txt", "n2/1em3-alpha.txt", 239, 150),
    "Fe2S2": ("fe2s2/fcidump.txt", "fe2s2/352-alpha.txt", 352, 352),
}


def check(name: str, data: Path, args: argparse.Namespace) -> bool:
    integrals, listed, n_alpha, n_beta = CASES[name]
    hamiltonian, strings = fq.read_fcidump(data / integrals), fq.read_strings(data / listed)
    with fq.solve(hamiltonian, strings[:n_alpha], strings[:n_beta], device=args.device) as result:
        exact = fq.pt2(hamiltonian, result, error=0)
        found = [fq.pt2(hamiltonian, result, error=args.error, seed=k) for k in range(args.seeds)]
    passed = True
    for field in ("correction", "variance"):
        misses = np.array([getattr(sums, field) - getattr(exact, field) for sums in found])
        errors = np.array([getattr(sums, f"{field}_error") for sums in found])
        share = np.mean(abs(misses) <= 2 * errors)
        bias = misses.mean() / misses.std() * np.sqrt(len(misses))
        print(f"{name}, {field}: {share:.1%} within 2 x {errors.mean():.1e}; mean {bias:+.1f}")
        passed &= bool(share >= 0.9 and abs(bias) <= 3)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--error", type=float, default=1e-4)
    parser.add_argument("--device", choices=("auto", "gpu", "cpu"), default="auto")
    args = parser.parse_args()
    if not os.environ.get("FULQRUM_GPU_DATA"):
        parser.error("FULQRUM_GPU_DATA must name the folder of public molecules")
    warnings.filterwarnings("ignore", "PT2 of root")
    perturbation.CHEAP_STRINGS = perturbation.CHEAP_SUBSPACES = 0  # or some sums would be exact
    passed = [check(name, Path(os.environ["FULQRUM_GPU_DATA"]), args) for name in CASES]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
