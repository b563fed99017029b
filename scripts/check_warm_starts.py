#!/usr/bin/env python
"""Scan through level crossings, each solve warm from the last, against dense diagonalisation.

A scan leads from one random Hamiltonian to another with the same symmetry, which the solver is not
told of. A cold solve runs beside each warm one.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from reference import crossing_scan, solved  # noqa: E402

from fulqrum_gpu.methods import pspace  # noqa: E402

TOLERANCES = (1e-2, 1e-3, 1e-5, 1e-8)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=40)
    parser.add_argument("--points", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    pspace.SIZE = 60  # as small a share as in a large problem
    wrong, products = np.zeros((2, len(TOLERANCES), 2), int)
    crossings = 0
    for seed in range(args.scans):
        nroots = 1 + seed % 3 // 2
        options = {"nroots": nroots, "orbsym": [0] * 7, "device": args.device}
        options["solver"] = ("davidson", "primme")[seed % 2]
        earlier, lowest = [None] * len(TOLERANCES), None
        for problem in crossing_scan(seed, 7, args.points):
            values, vectors = np.linalg.eigh(problem.dense())
            if lowest is not None:
                crossings += np.linalg.svd(lowest.T @ vectors[:, :nroots])[1].min() < 0.5
            lowest = vectors[:, :nroots]
            for i, tol in enumerate(TOLERANCES):
                results = [solved(problem, tol=tol, guess=g, **options) for g in (earlier[i], None)]
                for j, result in enumerate(results if earlier[i] else ()):
                    wrong[i, j] += np.abs(result.energies - values[:nroots]).max() > tol
                    products[i, j] += result.matvecs
                earlier[i] = results[0]
    print(f"{args.scans * (args.points - 1)} steps, {crossings} of them through a crossing")
    for tol, (warm, cold), counts in zip(TOLERANCES, wrong, products, strict=True):
        print(f"tol {tol:g}: wrong {warm} warm, {cold} cold; ", end="")
        print(f"products {counts[0]} warm, {counts[1]} cold")
    return int((wrong[:, 0] > wrong[:, 1]).any())


if __name__ == "__main__":
    sys.exit(main())
