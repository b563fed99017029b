#!/usr/bin/env python
"""Selected CI against full CI on small hard cases, at several accuracies. It needs PySCF.

The orbitals are shuffled. A line gives each run's true error over its uncertainty, for the worst
root, and its last number of strings. The status is 1 if a ratio exceeds 2.
"""

import argparse
import sys
import warnings

import numpy as np
from pyscf import ao2mo, gto, lo, mcscf, scf

import fulqrum_gpu as fq

ACCURACIES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4)


def molecule(
    atoms: str, basis: str, norb: int, nelec: tuple[int, int], spin: int = 0, *, local: bool = False
) -> fq.MolecularHamiltonian:
    """An active space of (RO)HF orbitals; with `local`, rotated to localised ones."""
    mean_field = scf.RHF(gto.M(atom=atoms, basis=basis, spin=spin, verbose=0)).run()
    active = mcscf.CASCI(mean_field, norb, nelec)
    orbitals = mean_field.mo_coeff.copy()
    columns = active.ncore + np.random.default_rng(0).permutation(norb)
    chosen = orbitals[:, columns]
    if local:
        chosen = lo.PM(mean_field.mol, lo.cholesky_mos(chosen)).kernel()
    orbitals[:, np.sort(columns)] = chosen
    h1, constant = active.get_h1eff(orbitals)
    eri = ao2mo.restore(8, active.get_h2eff(orbitals), norb)
    return fq.MolecularHamiltonian(h1, eri, constant, nelec=nelec)


def atomic(atoms: str, charge: int = 0) -> fq.MolecularHamiltonian:
    """All of a minimal basis, in orthogonalised atomic orbitals."""
    mol = gto.M(atom=atoms, basis="sto-3g", charge=charge, spin=charge % 2, verbose=0)
    orbitals = lo.orth_ao(mol, "lowdin")
    h1, eri = orbitals.T @ scf.hf.get_hcore(mol) @ orbitals, ao2mo.kernel(mol, orbitals)
    return fq.MolecularHamiltonian(h1, eri, mol.energy_nuc(), nelec=mol.nelec)


def chain(count: int, spacing: float) -> str:
    return "; ".join(f"H 0 0 {spacing * k}" for k in range(count))


def hubbard(sites: int, repulsion: float, nelec: tuple[int, int]) -> fq.MolecularHamiltonian:
    """An open chain with a hopping of 0.1 hartree, on its sites."""
    eri = np.zeros((sites,) * 4)
    np.einsum("pppp->p", eri)[:] = repulsion
    return fq.MolecularHamiltonian(
        -0.1 * (np.eye(sites, k=1) + np.eye(sites, k=-1)), eri, nelec=nelec
    )


def diatomic(first: str, second: str, distance: float) -> str:
    return f"{first} 0 0 0; {second} 0 0 {distance}"


WATER = "O 0 0 0; H 0 1.51 1.17; H 0 -1.51 1.17"
OZONE = "O 0 0 0; O 0 1.09 0.67; O 0 -1.09 0.67"
METHYLENE = "C 0 0 0; H 0 0.95 0.5; H 0 -0.95 0.5"
ACETYLENE = "H 0 0 -1.66; C 0 0 -0.6; C 0 0 0.6; H 0 0 1.66"
FORMALDEHYDE = "C 0 0 0; O 0 0 1.2; H 0 0.94 -0.58; H 0 -0.94 -0.58"
DIMERS = "; ".join(f"H {10 * k} 0 0; H {10 * k} 0 {0.7 + 0.1 * k}" for k in range(6))
#: How to make each Hamiltonian, and the arguments of its solves.
CASES = {
    "C2": (lambda: molecule(diatomic("C", "C", 1.25), "6-31g", 16, (4, 4)), {}),
    "C2, stretched": (lambda: molecule(diatomic("C", "C", 1.8), "6-31g", 15, (4, 4)), {}),
    "C2, 3 singlets": (
        lambda: molecule(diatomic("C", "C", 1.25), "6-31g", 14, (4, 4)),
        {"nroots": 3, "spin_sq": 0},
    ),
    "O2, Ms = 0": (lambda: molecule(diatomic("O", "O", 1.21), "6-31g", 13, (6, 6)), {}),
    "O2, singlet": (
        lambda: molecule(diatomic("O", "O", 1.21), "6-31g", 13, (6, 6)),
        {"spin_sq": 0},
    ),
    "N2, stretched": (lambda: molecule(diatomic("N", "N", 2.2), "6-31g", 13, (5, 5)), {}),
    "N2, stretched, localised": (
        lambda: molecule(diatomic("N", "N", 2.2), "6-31g", 13, (5, 5), local=True),
        {},
    ),
    "N2, dissociated, localised": (
        lambda: molecule(diatomic("N", "N", 3.2), "6-31g", 13, (5, 5), local=True),
        {},
    ),
    "NO": (lambda: molecule(diatomic("N", "O", 1.15), "6-31g", 12, (6, 5), 1), {}),
    "CH2, 3 roots": (lambda: molecule(METHYLENE, "cc-pvdz", 18, (3, 3)), {"nroots": 3}),
    "water, stretched": (lambda: molecule(WATER, "6-31g", 13, (5, 5)), {}),
    "ozone, triplet": (lambda: molecule(OZONE, "6-31g", 12, (6, 6)), {"spin_sq": 2}),
    "H12": (lambda: molecule(chain(12, 1.5), "sto-3g", 12, (6, 6)), {}),
    "H12, localised": (lambda: molecule(chain(12, 2.0), "sto-3g", 12, (6, 6), local=True), {}),
    "C2H2, atomic, 2 roots": (lambda: atomic(ACETYLENE), {"nroots": 2}),
    "CH2O, atomic, 3 roots": (lambda: atomic(FORMALDEHYDE), {"nroots": 3}),
    "six H2 apart, 5+, doublet": (lambda: atomic(DIMERS, 5), {"spin_sq": 0.75}),
    "Hubbard, doped": (lambda: hubbard(12, 0.8, (5, 4)), {}),
}


def check(name: str, device: str, verbose: bool) -> float:
    make, options = CASES[name]
    hamiltonian, cells, worst = make(), [], 0.0
    with fq.solve(hamiltonian, device=device, **options) as full:
        exact, strings = full.energies, len(full.alpha_strings)
    for accuracy in ACCURACIES:
        with fq.selected_ci(hamiltonian, accuracy=accuracy, device=device, **options) as run:
            ratio = np.max(abs(run.energies - exact) / (run.uncertainties + 1e-7))
        cells.append(f"{ratio:5.2f} ({run.steps[-1].n_alpha:4d})")
        worst = max(worst, ratio)
        if verbose:
            print(exact, run, [(step.n_alpha, step.pt2[0].correction) for step in run.steps])
    print(f"{name:27} {strings:5d}  ", "  ".join(cells), flush=True)
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--device", choices=("auto", "gpu", "cpu"), default="auto")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{'case':25} strings  ", "  ".join(f"{accuracy:12g}" for accuracy in ACCURACIES))
    return int(max(check(name, args.device, args.verbose) for name in args.cases) > 2)


if __name__ == "__main__":
    sys.exit(main())
