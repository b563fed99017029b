"""`solve --carryover-out`: the strings with which a loop in the shell goes on."""

import argparse
import os

import numpy as np

from fulqrum_gpu.api.result import Result
from fulqrum_gpu.model.checks import require_number
from fulqrum_gpu.operators.carryover import carried_over

THRESHOLD = 1e-4


def paths(args: argparse.Namespace) -> list[str]:
    """Of the alpha and of the beta strings; none without the flag."""
    prefix = args.carryover_out
    return [] if prefix is None else [f"{prefix}-alpha.txt", f"{prefix}-beta.txt"]


def check(args: argparse.Namespace) -> None:
    """Refuse flags that no solve could make right."""
    if args.carryover_threshold is not None:
        if args.carryover_out is None:
            raise ValueError("--carryover-threshold applies only to --carryover-out")
        require_number("--carryover-threshold", args.carryover_threshold, 0, 1, open_low=False)
    check_prefix(args)


def check_prefix(args: argparse.Namespace) -> None:
    """Refuse a folder."""
    if args.carryover_out is not None and not os.path.basename(args.carryover_out):
        raise ValueError(
            f"--carryover-out takes the start of two files' names, such as "
            f"{os.path.join(args.carryover_out, 'kept')}, and not a folder"
        )


def strings(args: argparse.Namespace, result: Result) -> tuple[np.ndarray, np.ndarray]:
    """Collective. Those of all roots, alpha and beta, heaviest first; never none."""
    threshold = THRESHOLD if args.carryover_threshold is None else args.carryover_threshold
    with result._runtime.active():
        alpha, beta = carried_over(result._states, threshold)
    if not (len(alpha) and len(beta)):
        raise ValueError(f"no amplitude reaches {threshold:g}; lower --carryover-threshold")
    return result.alpha_strings[alpha], result.beta_strings[beta]
