#!/usr/bin/env python
"""Times and memory on lists of determinants, with the molecules in $FULQRUM_GPU_DATA.

products: one product and the set-up, by both engines, on the N largest amplitudes of a state.
large: solves on 1e7 and 1e8 determinants of C4H4, with their peak memory.
pyci: whole solves on the CPU against PyCI's, on the same lists.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fulqrum_gpu as fq

MOLECULES = {
    "h2o": ("h2o/fcidump.txt", "h2o/1em6-alpha.txt"),
    "c4h4": ("c4h4/integrals.npz", "c4h4/alpha-100k.txt"),
    "h2o-1em5": ("h2o/fcidump.txt", "h2o/1em5-alpha.txt"),
    "n2-1em5": ("n2/fcidump.txt", "n2/1em5-alpha.txt"),
}
DETERMINANTS_A_STRING = 200  # in the large lists
OURS = """
import sys, numpy as np, fulqrum_gpu as fq
a = np.load(sys.argv[1])
h = fq.MolecularHamiltonian(a["h1"], a["eri"], a["constant"])
result = fq.solve(h, determinants=a["keys"].T, device="cpu", build_threads=int(sys.argv[2]))
print(result.energies[0], result.run_record["engine"], result.matvecs, "products")
"""
PYCI = """
import sys, numpy as np, pyci
pyci.set_num_threads(int(sys.argv[2]))
a = np.load(sys.argv[1])
h = pyci.secondquant_op(float(a["constant"]), a["h1"], a["eri"].transpose(0, 2, 1, 3).copy())
keys = a["keys"]
wfn = pyci.fullci_wfn(h.nbasis, *(int(k).bit_count() for k in keys[0]), keys[:, :, None].copy())
print(pyci.sparse_op(h, wfn).solve(n=1, tol=1e-7)[0][0])
"""


def largest_amplitudes(data: Path, name: str, count: int, device: str):
    """The integrals, and the keys of a ground state's largest amplitudes, largest first."""
    integrals, strings = MOLECULES[name]
    hamiltonian = fq.read_fcidump(data / integrals)
    with fq.solve(hamiltonian, fq.read_strings(data / strings), device=device) as result:
        sizes = -np.abs(result.amplitudes()).ravel()
        strings = result.alpha_strings.astype(np.uint64)
    places = np.argpartition(sizes, count)[:count]
    places = places[np.argsort(sizes[places])]
    return hamiltonian, strings[np.stack(np.divmod(places, len(strings)), axis=1)]


def product_seconds(op, repeats: int = 5) -> float:
    """The median wall time, for a random vector on the operator's device."""
    x = np.random.default_rng(0).normal(size=op.n_local)
    finish = lambda: None  # noqa: E731
    if op.supports_device_matvec:
        import cupy

        x, finish = cupy.asarray(x), cupy.cuda.runtime.deviceSynchronize
    y, seconds = op.matvec_local(x), []
    for _ in range(repeats):
        finish()
        began = time.perf_counter()
        op.matvec_local(x, out=y)
        finish()
        seconds.append(time.perf_counter() - began)
    return float(np.median(seconds))


def products(data: Path, args: argparse.Namespace) -> None:
    for name in args.molecules or ("h2o", "c4h4"):
        sizes = args.sizes or (10**5, 10**6, 10**7)
        hamiltonian, keys = largest_amplitudes(data, name, max(sizes), args.device)
        for engine in ("listed", "masked"):  # which loads the kernels
            with fq.FullStrsGPUHamiltonian(hamiltonian, keys[:5000], engine=engine) as op:
                product_seconds(op, 1)
        for count in sizes:
            for engine in ("auto", "other"):
                if engine == "other":
                    engine = {"listed": "masked", "masked": "listed"}[op.run_record["engine"]]
                began = time.perf_counter()
                options = {"engine": engine, "device": args.device}
                with fq.FullStrsGPUHamiltonian(hamiltonian, keys[:count], **options) as op:
                    set_up, seconds = time.perf_counter() - began, product_seconds(op)
                    terms = (1e3 * op.last_timing[term] for term in ("mixed", "alpha", "beta"))
                    record = op.run_record
                    print(
                        f"{name} {count:.0e} on {record['strings']} strings, {record['engine']}: "
                        f"{1e3 * seconds:.2f} ms ({' / '.join(f'{t:.1f}' for t in terms)}), set-up "
                        f"{set_up:.2f} s, {sum(op.predicted_hbm_bytes.values()) / 1e9:.2f} GB; "
                        f"{record['reasons']['engine']}",
                        flush=True,
                    )


def hyperbolic_list(data: Path, count: int):
    """C4H4's strings and their singles by orbital energy; the i-th pairs with the first M / i."""
    integrals, strings = MOLECULES["c4h4"]
    hamiltonian = fq.read_fcidump(data / integrals)
    norb, eri = hamiltonian.norb, hamiltonian.eri_full()
    strings = fq.extend_strings(fq.read_strings(data / strings), norb)
    held = slice(int(strings[0]).bit_count())
    field = 2 * np.einsum("ppii->pi", eri) - np.einsum("piip->pi", eri)
    levels = hamiltonian.h1_spin[0].diagonal() + field[:, held].sum(axis=1)
    energies = sum(level * (strings >> p & 1) for p, level in enumerate(levels))
    strings = strings[np.argsort(energies, kind="stable")[: count // DETERMINANTS_A_STRING]]
    bound, numbers = float(len(strings)), np.arange(1, len(strings) + 1)
    while (lengths := np.minimum(bound // numbers, len(strings)).astype(int)).sum() < count:
        bound *= 1.002
    alpha = np.concatenate([strings[:length] for length in lengths.tolist()])
    return hamiltonian, (alpha, np.repeat(strings, lengths))


def large(data: Path, args: argparse.Namespace) -> None:
    import cupy

    class Peak(cupy.cuda.MemoryHook):
        most = 0

        def malloc_postprocess(self, **_) -> None:
            self.most = max(self.most, cupy.get_default_memory_pool().used_bytes())

    for count in args.sizes or (10**7, 10**8):
        hamiltonian, determinants = hyperbolic_list(data, count)
        began, peak = time.perf_counter(), Peak()
        with peak, fq.solve(hamiltonian, determinants=determinants, device="gpu") as result:
            seconds, record = time.perf_counter() - began, result.run_record
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            count = record["dimension"]
            print(
                f"{count:,} on {record['strings']} strings, {record['engine']}: "
                f"{result.energies[0]:.8f}, residual {result.residual_norms[0]:.1e}, converged "
                f"{result.converged}, {result.matvecs} products by {result.solver} with a basis of "
                f"{record['basis']}; {seconds:.1f} s, {record['seconds']}; for each determinant "
                f"{peak.most / count:.0f} bytes on the GPU (predicted "
                f"{sum(record['predicted_bytes'].values()) / count:.0f}), and {host / count:.0f} "
                "on the host with the input",
                flush=True,
            )


def timed(python: str, program: str, path: Path, threads: int) -> str:
    limits = {name: str(threads) for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")}
    began = time.perf_counter()
    command = [python, "-c", program, str(path), str(threads)]
    output = subprocess.check_output(command, text=True, env=os.environ | limits)
    return f"{time.perf_counter() - began:.1f} s ({output.strip()})"


def pyci(data: Path, args: argparse.Namespace) -> None:
    for name in args.molecules or ("h2o-1em5", "n2-1em5"):
        hamiltonian, keys = largest_amplitudes(data, name, (args.sizes or [300_000])[0], "cpu")
        integrals = {"h1": hamiltonian.h1_spin[0], "eri": hamiltonian.eri_full()}
        with tempfile.TemporaryDirectory() as folder:
            for path, count in ((Path(folder, "few.npz"), 3000), (Path(folder, "all.npz"), None)):
                np.savez(path, keys=keys[:count], constant=hamiltonian.constant, **integrals)
            timed(sys.executable, OURS, Path(folder, "few.npz"), 1)  # fills the caches
            for threads in args.threads:
                ours = timed(sys.executable, OURS, path, threads)
                theirs = timed(args.pyci_python, PYCI, path, threads)
                print(f"{name}, {threads} thread(s): {ours}, PyCI {theirs}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("products", "large", "pyci"))
    parser.add_argument("--molecules", nargs="+", choices=MOLECULES)
    parser.add_argument("--sizes", nargs="+", type=lambda text: int(float(text)))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--pyci-python", default=sys.executable, help="one that has qc-pyci")
    arguments = parser.parse_args()
    globals()[arguments.what](Path(os.environ["FULQRUM_GPU_DATA"]), arguments)
