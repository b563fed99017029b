#!/usr/bin/env python
"""Measure PT2 and selected CI on the public molecules in the folder that FULQRUM_GPU_DATA names.

errors: the extrapolation against full CI.   commands: the whole command on all-electron N2.
lists: H2O strings against SBD's.   pt2: its time and memory on C4H4.
pyci: N2 6-31G on one CPU thread, beside PyCI (pip install qc-pyci).
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import fulqrum_gpu as fq

#: The integrals, and the full CI energy if it is known.
MOLECULES = {
    "n2": ("n2/fcidump.txt", -109.04874198),
    "h2o": ("h2o/fcidump.txt", -76.24377680),
    "n2-2.118": ("n2-ccpvdz/2.118-bohr.npz", -109.27833897),
    "n2-4.2": ("n2-ccpvdz/4.2-bohr.npz", -108.96695410),
    "n2-all-electron": ("n2-ccpvdz/all-electron.fcidump.gz", -109.282173),
    "nh3": ("nh3/fcidump.txt.gz", -56.40385561),
    "fe2s2": ("fe2s2/fcidump.txt", -116.60560912),
    "cr2": ("cr2/fcidump.txt.gz", None),
}
SBD_LISTS = {1543: -76.24295848, 5514: -76.24373504}
#: Heat-bath CI at a threshold of 3e-4 until it grows by less than 1%, and then its PT2.
PYCI = """
import sys, pyci
pyci.set_num_threads(1)
h = pyci.secondquant_op(sys.argv[1])
wfn = pyci.fullci_wfn(h.nbasis, 7, 7)
wfn.add_hartreefock_det()
op = pyci.sparse_op(h, wfn)
e, c = op.solve(n=1)
while pyci.add_hci(h, wfn, c[0], eps=3e-4) > 0.01 * len(c[0]) or len(wfn) == 1:
    op.update(h, wfn)
    e, c = op.solve(n=1, tol=1e-7)
op.update(h, wfn)
e, c = op.solve(n=1, tol=1e-7)
print(pyci.compute_enpt2(h, wfn, c[0], e[0], 1e-5))
"""


def errors(data: Path, args: argparse.Namespace) -> None:
    for name in args.molecules:
        path, exact = MOLECULES[name]
        hamiltonian = fq.read_fcidump(data / path)
        for accuracy in args.accuracies:
            began = time.perf_counter()
            options = {"max_strings": args.max_strings, "seed": args.seed, "device": args.device}
            with fq.selected_ci(hamiltonian, accuracy=accuracy, **options) as run:
                energy, uncertainty, last = run.energies[0], run.uncertainties[0], run.steps[-1]
            off = "" if exact is None else f", off by {energy - exact:.1e}"
            print(
                f"{name}, accuracy {accuracy:g}: {energy:.7f} +- {uncertainty:.1e}{off}; "
                f"{len(run.steps)} steps to {last.n_alpha} strings, PT2 "
                f"{last.pt2[0].correction:.2e}; {time.perf_counter() - began:.1f} s",
                flush=True,
            )


def timed(*words: object, threads: int | None = None) -> tuple[float, str]:
    """The seconds and the output of a whole process."""
    limits = dict.fromkeys(("FQ_BUILD_THREADS", "OMP_NUM_THREADS"), str(threads)) if threads else {}
    began = time.perf_counter()
    done = subprocess.run(
        list(map(str, words)),
        env=os.environ | limits,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    return time.perf_counter() - began, done.stdout


def command(
    data: Path, name: str, accuracy: float, device: str, threads: int | None = None
) -> float:
    path, exact = MOLECULES[name]
    words = sys.executable, "-m", "fulqrum_gpu", "solve", "--fcidump", data / path, "--select"
    flags = "--accuracy", accuracy, "--device", device, "--json", "--log", "quiet"
    seconds, output = timed(*words, *flags, threads=threads)
    found = json.loads(output)
    off = found["extrapolated"][0] - exact
    print(
        f"{name}, --accuracy {accuracy:g}: {seconds:.1f} s, {found['steps'][-1]['n_alpha']} "
        f"strings, off by {off:.1e} +- {found['uncertainties'][0]:.1e}",
        flush=True,
    )
    return seconds


def commands(data: Path, args: argparse.Namespace) -> None:
    for accuracy in (1e-3, 1e-4, 1e-5):  # the first fills the caches
        command(data, "n2-all-electron", accuracy, args.device)


def pyci(data: Path, args: argparse.Namespace) -> None:
    path, exact = MOLECULES["n2"]
    command(data, "n2", 1e-4, "cpu", threads=1)  # fills the caches
    for _ in range(3):
        theirs, output = timed(args.pyci_python, "-c", PYCI, data / path, threads=1)
        print(f"PyCI: {theirs:.1f} s, off by {float(output) - exact:.1e}")
        for accuracy in (1e-4, 2e-5):
            print(f"{theirs / command(data, 'n2', accuracy, 'cpu', threads=1):.1f} times as fast")


def lists(data: Path, args: argparse.Namespace) -> None:
    hamiltonian = fq.read_fcidump(data / MOLECULES["h2o"][0])
    warnings.filterwarnings("ignore", "selected CI has not converged: max_strings")
    for count, theirs in SBD_LISTS.items():
        with fq.selected_ci(
            hamiltonian, accuracy=1e-9, max_strings=count, device=args.device
        ) as run:
            energy = run.result.energies[0]
        print(f"{run.steps[-1].n_alpha} strings: {energy:.8f}, {energy - theirs:.1e} from SBD's")


@contextmanager
def watching_memory(device: str) -> Iterator[Callable[[], int]]:
    """Gives the peak since it began: of CuPy's pool, or of NumPy's arrays."""
    if device == "cpu":
        tracemalloc.start()
        yield lambda: tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return
    import cupy

    pool = cupy.get_default_memory_pool()
    sizes = [pool.total_bytes()]

    def allocate(size: int) -> object:
        memory = pool.malloc(size)
        sizes.append(pool.total_bytes())
        return memory

    with cupy.cuda.using_allocator(allocate):
        yield lambda: max(sizes) - sizes[0]


class LastLine(logging.Handler):
    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text = record.getMessage()


def pt2(data: Path, args: argparse.Namespace) -> None:
    hamiltonian = fq.read_fcidump(data / "c4h4/integrals.npz")
    with fq.solve(
        hamiltonian, fq.read_strings(data / "c4h4/alpha-100k.txt"), device=args.device
    ) as whole:
        heaviest = whole.carryover_strings(0)[0]
        fq.pt2(hamiltonian, whole, error=1e-2)  # fills the caches
    log, line = logging.getLogger("fulqrum_gpu"), LastLine()
    log.addHandler(line)
    log.setLevel(logging.INFO)
    for count in (1500, 3000, 6000, len(heaviest)):
        began = time.perf_counter()
        with fq.solve(hamiltonian, heaviest[:count], device=args.device) as result:
            solved = time.perf_counter()
            with watching_memory(args.device) as peak:
                sums, taken = fq.pt2(hamiltonian, result, error=1e-4, seed=args.seed), peak()
            seconds = time.perf_counter() - solved
        print(
            f"{count} strings: solve {solved - began:.2f} s, PT2 {seconds:.2f} s "
            f"and {taken / 1e9:.2f} GB; E {sums.energy:.6f}\n  {line.text}",
            flush=True,
        )


def main() -> None:
    measures = {f.__name__: f for f in (errors, commands, lists, pt2, pyci)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    parser.add_argument("--molecules", nargs="+", choices=MOLECULES, default=list(MOLECULES)[:6])
    parser.add_argument("--accuracies", nargs="+", type=float, default=[1e-3, 1e-4])
    parser.add_argument("--max-strings", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pyci-python", default=sys.executable, help="a Python that has PyCI")
    args = parser.parse_args()
    if not os.environ.get("FULQRUM_GPU_DATA"):
        parser.error("FULQRUM_GPU_DATA must name the folder of public molecules")
    for name in args.measures:
        measures[name](Path(os.environ["FULQRUM_GPU_DATA"]), args)


if __name__ == "__main__":
    main()
