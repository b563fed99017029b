#!/usr/bin/env python
"""Solve seeded random Hamiltonians iteratively, and compare the lowest roots with dense ones.

Each has hidden spatial symmetry, strong exchange, and 1,000 to 5,000 determinants. The dense
matrix comes from the tests' reference, and is diagonalised in blocks that it does not couple.
"""

import argparse
import sys
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import scipy.linalg
from scipy.sparse.csgraph import connected_components

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from reference import Problem, random_integrals, random_strings, solved  # noqa: E402

from fulqrum_gpu.api import solve as api  # noqa: E402
from fulqrum_gpu.methods import pspace, screen  # noqa: E402
from fulqrum_gpu.methods.settings import Settings  # noqa: E402

TOLERANCES = (1e-3, 1e-5, 1e-8, 1e-10)
SCALES = (1e-6, 1e-3, 1.0, 1e3, 1e6)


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


def check(args: argparse.Namespace, seed: int) -> list[tuple[float, bool, int, int, bool]]:
    """For each solve: its error, whether it is wrong, all and cheap products, and if FP64 ended it.

    Errors and tolerances are relative to the scale of the integrals.
    """
    if args.as_large:
        pspace.SIZE = 40
        screen.LEAST_DIMENSION = 0
    if args.merged:
        api.Settings = partial(Settings, merge_irreps=True)
    problem, rows = hard_problem(seed), []
    expected = dense_roots(problem, args.nroots)
    runs = [(1.0, 1e-5, {"solver": name, "precision": "double"}) for name in ("davidson", "primme")]
    if args.mixed:
        scales = [SCALES[(seed + k) % len(SCALES)] for k in range(len(TOLERANCES))]
        runs = [(s, tol, {"precision": "mixed"}) for s, tol in zip(scales, TOLERANCES, strict=True)]
    for scale, tol, options in runs:
        h1, eri = scale * problem.h1[0], scale * problem.eri[0]
        scaled = Problem((h1, h1), (eri,) * 3, 0.0, problem.alpha, problem.beta)
        options = options | {"nroots": args.nroots, "tol": scale * tol, "device": args.device}
        with solved(scaled, **options) as result:
            found, record = result.energies / scale, result.run_record
        error = np.abs(found - expected).max()
        # A residual r leaves an error of r^2 / gap, and the roots' gaps go down to about 0.01.
        wrong = error > max(1e-7, 100 * tol**2) or not result.converged
        if wrong:
            print(f"seed {seed}, scale {scale:g}, {options}: {found}, not {expected}", flush=True)
        turned = "stopped helping" in record["reasons"]["precision"]
        rows.append((error, wrong, result.matvecs, record["cheap_products"], turned))
    return rows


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
    parser.add_argument(
        "--mixed",
        action="store_true",
        help="solve in mixed precision, at tolerances of 1e-3 to 1e-10 and scales of 1e-6 to 1e6",
    )
    parser.add_argument(
        "--merged", action="store_true", help="without symmetry blocks, as a small SQD solve is"
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes that share the cases")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.cases)
    with get_context("spawn").Pool(args.jobs) as pool:
        by_case = pool.map(partial(check, args), seeds, chunksize=1)
    errors, wrong, products, cheap, turned = np.array([row for rows in by_case for row in rows]).T
    print(
        f"{wrong.sum():.0f} of {len(errors)} solves wrong; largest error {errors.max():.1e}; ",
        end="",
    )
    print(f"products: median {np.median(products):.0f}, most {products.max():.0f}")
    if args.mixed:
        share = cheap.sum() / products.sum()
        print(f"{share:.0%} of the products were cheap; {turned.sum():.0f} solves went on in FP64")
    return int(wrong.any())


if __name__ == "__main__":
    sys.exit(main())
