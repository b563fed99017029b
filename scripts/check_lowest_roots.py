#!/usr/bin/env python
"""Solve seeded random Hamiltonians iteratively, and compare the lowest roots with dense ones.

Each has hidden spatial symmetry, strong exchange, and 1,000 to 5,000 determinants. The dense
matrix comes from the tests' reference, and is diagonalised in blocks that it does not couple.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import scipy.linalg
from scipy.sparse.csgraph import connected_components

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from reference import Problem, random_integrals, random_strings, solved  # noqa: E402

from fulqrum_gpu.methods import pspace, screen  # noqa: E402


def hard_problem(seed: int) -> Problem:
    rng = np.random.default_rng(seed)
    norb = int(rng.integers(8, 10))
    (h1, _), (eri, _, _) = random_integrals(rng, norb, irreps=rng.choice([2, 4, 8]))
    h1 = rng.uniform(0.02, 0.5) * h1 + np.diag(rng.uniform(0, rng.uniform(0.3, 4), norb))
    eri = rng.uniform(0.02, 0.4) * eri
    exchange = rng.uniform(0.05, 0.5) * rng.uniform(0.3, 1, (norb, norb))
    p, q = np.indices((norb, norb))
    eri[p, q, p, q] += (exchange + exchange.T) / 2
    eri[p, q, q, p] += (exchange + exchange.T) / 2
    n_alpha, n_beta = [(4, 4), (4, 3), (3, 3), (5, 5), (5, 3)][rng.integers(5)]
    alpha = random_strings(rng, norb, n_alpha, rng.choice([32, 45, 56, 70]))
    alike = n_alpha == n_beta and rng.random() < 0.7
    beta = alpha if alike else random_strings(rng, norb, n_beta, rng.choice([32, 56, 70]))
    return Problem((h1, h1), (eri,) * 3, 0.0, alpha, beta)


def dense_roots(problem: Problem, count: int) -> np.ndarray:
    matrix = problem.dense()
    blocks, labels = connected_components(scipy.sparse.csr_array(matrix != 0))
    parts = (matrix[np.ix_(labels == i, labels == i)] for i in range(blocks))
    return np.sort(np.concatenate([scipy.linalg.eigvalsh(part) for part in parts]))[:count]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--nroots", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--as-large",
        action="store_true",
        help="shrink the P-space and rule sectors out on fewer strings, as in a large problem",
    )
    args = parser.parse_args()
    if args.as_large:
        pspace.SIZE = 40
        screen.LEAST_DIMENSION = 0
    errors, products = [], []
    for seed in range(args.first_seed, args.first_seed + args.cases):
        problem = hard_problem(seed)
        expected = dense_roots(problem, args.nroots)
        for solver in ("davidson", "primme"):
            with solved(problem, nroots=args.nroots, solver=solver, device=args.device) as result:
                errors.append(np.abs(result.energies - expected).max())
                products.append(result.matvecs)
            if errors[-1] > 1e-7 or not result.converged:
                print(f"seed {seed}, {solver}: {result.energies}, not {expected}", flush=True)
    wrong = sum(error > 1e-7 for error in errors)
    print(f"{wrong} of {len(errors)} solves wrong; largest error {max(errors):.1e}; ", end="")
    print(f"products: median {np.median(products):.0f}, most {max(products)}")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
