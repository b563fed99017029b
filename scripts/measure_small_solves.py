#!/usr/bin/env python
"""What a small solve costs: a further call of `solve_sci_batch`, and a whole command.

Both are on water, from the folder that FULQRUM_GPU_DATA names. The command is compared with a
process that only makes one array on the device.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections import namedtuple
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from fulqrum_gpu import read_fcidump, read_strings  # noqa: E402

ONE_ARRAY = {"gpu": "import cupy; cupy.zeros(1)", "cpu": "import numpy; numpy.zeros(1)"}


def stand_in_for_the_addon() -> None:
    """The adapter takes only two plain records from qiskit-addon-sqd."""
    result = namedtuple("SCIResult", "energy sci_state orbital_occupancies rdm1 rdm2 carryover")
    state = namedtuple("SCIState", "amplitudes ci_strs_a ci_strs_b norb nelec")
    sys.modules["qiskit_addon_sqd.fermion"] = SimpleNamespace(SCIResult=result, SCIState=state)


def batch_call(water: Path, count: int, **options: object) -> Callable[[], object]:
    """A call on one subspace, of so many strings a spin."""
    if importlib.util.find_spec("qiskit_addon_sqd") is None:
        stand_in_for_the_addon()
    from fulqrum_gpu.interop.sqd import solve_sci_batch

    hamiltonian = read_fcidump(water / "fcidump.txt")
    strings = np.array(read_strings(water / "1em4-alpha.txt", norb=hamiltonian.norb)[:count])
    integrals = hamiltonian.h1_spin[0], hamiltonian.eri_full()
    sizes = hamiltonian.norb, hamiltonian.nelec
    return partial(solve_sci_batch, [(strings, strings)], *integrals, *sizes, **options)


def process(*words: object) -> Callable[[], object]:
    """A run of Python with these arguments."""
    command = [sys.executable, *map(str, words)]
    return partial(subprocess.run, command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


def report(name: str, call: Callable[[], object], repeats: int) -> float:
    """Print the times of further calls, after one that fills the caches. Give their median."""
    call()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    median = statistics.median(times)
    print(f"{name}: {median:.3f} s (median of {repeats}; {min(times):.3f} to {max(times):.3f})")
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--strings", type=int, default=1000, help="of each spin, in the batch")
    parser.add_argument("--calls", type=int, default=20)
    parser.add_argument("--selection", default="1em5", help="the strings of the command")
    parser.add_argument("--commands", type=int, default=5)
    args = parser.parse_args()
    if not os.environ.get("FULQRUM_GPU_DATA"):
        parser.error("FULQRUM_GPU_DATA must name the folder of public molecules")
    water = Path(os.environ["FULQRUM_GPU_DATA"]).resolve() / "h2o"
    if args.commands:
        files = "--fcidump", water / "fcidump.txt"
        files += "--alpha-dets", water / f"{args.selection}-alpha.txt"
        solve = process(
            "-m", "fulqrum_gpu", "solve", *files, "--device", args.device, "--log=quiet"
        )
        whole = report(f"fulqrum-gpu solve on {args.selection}", solve, args.commands)
        least = report("one array", process("-c", ONE_ARRAY[args.device]), args.commands)
        print(f"the command takes {whole - least:.2f} s more")
    if args.calls:
        call = batch_call(water, args.strings, device=args.device)
        report(f"solve_sci_batch on {args.strings} strings a spin", call, args.calls)


if __name__ == "__main__":
    main()
