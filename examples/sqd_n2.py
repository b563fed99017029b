"""An SQD loop on N2 in 6-31G, 10 electrons in 16 orbitals. Needs qiskit-addon-sqd.

    python examples/sqd_n2.py
    mpirun -n 2 python examples/sqd_n2.py
    python examples/sqd_n2.py --strings 1000 --iterations 2 --compare

The samples are made up: they favour the low orbitals, and some of their bits are flipped.
"""

import argparse
import time

import numpy as np
from pyscf import ao2mo, gto, mcscf, scf
from qiskit_addon_sqd import fermion, processes

from fulqrum_gpu.interop.sqd import solve_sci_batch

NORB, NELEC = 16, (5, 5)


def integrals():
    molecule = gto.M(atom="N 0 0 0; N 0 0 1.1", basis="6-31g", symmetry="D2h", verbose=0)
    active = mcscf.CASCI(scf.RHF(molecule).run(conv_tol=1e-12), NORB, NELEC)
    h1, constant = active.get_h1eff()
    return h1, ao2mo.restore(1, active.get_h2eff(), NORB), constant


def samples(shots, rng):
    """Rows of bits: beta on the left, alpha on the right, orbital 0 rightmost in each."""
    scores = rng.gumbel(size=(shots, 2, NORB)) + 2.5 * (np.arange(NORB)[::-1] < NELEC[0])
    bits = scores >= np.sort(scores)[..., -NELEC[0], None]
    return bits.reshape(shots, -1) ^ (rng.random((shots, 2 * NORB)) < 0.01)


def run(name, solver, problem, args):
    """The loop's result, and the seconds spent in its solver."""
    (h1, eri, constant), seconds = problem, []

    def timed(*arguments):
        began = time.perf_counter()
        results = solver(*arguments)
        seconds.append(time.perf_counter() - began)
        return results

    def report(results):
        best = min(results, key=lambda result: result.energy)
        shape = " x ".join(map(str, best.sci_state.amplitudes.shape))
        energy = best.energy + constant
        print(f"{name}: {shape} strings, energy {energy:.10f}, {seconds[-1]:.2f} s", flush=True)

    result = fermion.diagonalize_fermionic_hamiltonian(
        h1,
        eri,
        samples(40 * args.strings, np.random.default_rng(1)),
        samples_per_batch=10 * args.strings,
        norb=NORB,
        nelec=NELEC,
        num_batches=args.batches,
        max_iterations=args.iterations,
        max_dim=args.strings,
        symmetrize_spin=True,
        sci_solver=timed,
        callback=report,
        seed=2,
    )
    return result, sum(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strings", type=int, default=200, help="the most of each spin")
    parser.add_argument("--iterations", type=int, default=4)
    parser.add_argument("--batches", type=int, default=1)
    parser.add_argument("--compare", action="store_true", help="also run the default solver")
    args = parser.parse_args()
    if args.compare and processes.process_count() > 1:
        parser.error("the default solver runs in one process: use --compare without mpirun")
    problem = processes.broadcast(integrals() if processes.is_control_process() else None)
    ours, seconds = run("fulqrum_gpu", solve_sci_batch, problem, args)
    if processes.is_control_process():
        print(f"final energy: {ours.energy + problem[2]:.10f}")
    if args.compare:
        theirs, slower = run("default", fermion.solve_sci_batch, problem, args)
        gaps = np.subtract(ours.orbital_occupancies, theirs.orbital_occupancies)
        print(f"energy difference: {abs(ours.energy - theirs.energy):.1e}")
        print(f"occupancy difference: {np.abs(gaps).max():.1e}")
        print(f"in the solver: {seconds:.2f} s against {slower:.2f} s, {slower / seconds:.1f}x")


if __name__ == "__main__":
    main()
