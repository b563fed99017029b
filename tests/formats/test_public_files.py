"""Files that quantum chemistry programs really wrote."""

import json
import math

import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator, eigsh

from fulqrum_gpu.formats.fcidump import read_fcidump
from fulqrum_gpu.formats.strings import read_strings
from fulqrum_gpu.model.subspace import resolve_strings

LARGEST_SOLVED = 5000


def lowest_energy(hamiltonian):
    """Diagonalise PySCF's full CI product."""
    fci = pytest.importorskip("pyscf.fci")
    norb, nelec = hamiltonian.norb, hamiltonian.nelec
    if hamiltonian.symmetry == 4:
        solver, h1, eri = fci.direct_nosym, hamiltonian.h1_spin[0], hamiltonian.eri_full()
    else:
        solver, h1 = fci.direct_uhf, hamiltonian.h1_spin
        eri = [hamiltonian.eri_full(block) for block in ("aa", "ab", "bb")]
    absorbed = solver.absorb_h1e(h1, eri, norb, nelec, 0.5)
    size = math.prod(math.comb(norb, n) for n in nelec)
    operator = LinearOperator(
        (size, size), lambda v: solver.contract_2e(absorbed, v.ravel(), norb, nelec), dtype=float
    )
    if size < 100:
        return np.linalg.eigvalsh(operator @ np.eye(size))[0] + hamiltonian.constant
    start = np.random.default_rng(0).normal(size=size)
    return eigsh(operator, 1, which="SA", v0=start, tol=1e-10)[0][0] + hamiltonian.constant


@pytest.mark.filterwarnings("error:.*fcidump")
def test_each_dialect_does_what_is_expected(data_dir):
    for name, case in json.loads((data_dir / "fcidump/expected.json").read_text()).items():
        path, expect, options = data_dir / "fcidump" / name, case["expect"], {}
        if expect.startswith("refuse: "):
            with pytest.raises(ValueError, match=expect.removeprefix("refuse: ")):
                read_fcidump(path)
            continue
        if "--symmetry" in expect:
            options = {"symmetry": 4}
            with pytest.raises(ValueError, match=r"ambiguous.*--symmetry"):
                read_fcidump(path)
        if "--nelec" in expect:
            options = {"nelec": case["nelec"]}
            with pytest.raises(ValueError, match="--nelec"):
                resolve_strings(read_fcidump(path))
        hamiltonian = read_fcidump(path, **options)
        assert (hamiltonian.norb, list(hamiltonian.nelec)) == (case["norb"], case["nelec"]), name
        if math.prod(map(len, resolve_strings(hamiltonian))) <= LARGEST_SOLVED:
            assert lowest_energy(hamiltonian) == pytest.approx(case["energy"], abs=1e-8), name


def test_spin_orbital_neon_gives_its_orbital_energies(data_dir):
    path = data_dir / "fcidump/psi4_uhf_spinorb_ne.fcidump"
    rows = np.loadtxt(path, skiprows=8)
    listed = rows[(rows[:, 1] > 0) & (rows[:, 2] == 0)]
    energies = listed[np.argsort(listed[:, 1]), 0].reshape(-1, 2).T
    hamiltonian = read_fcidump(path)
    occupied = (energies[0] < 0).astype(float)
    coulomb = np.einsum("pqii,i->pq", hamiltonian.eri_full("ab"), occupied)
    for h1, block, expected in zip(hamiltonian.h1_spin, ("aa", "bb"), energies, strict=True):
        eri = hamiltonian.eri_full(block)
        fock = h1 + coulomb + np.einsum("pqii,i->pq", eri - eri.transpose(0, 3, 2, 1), occupied)
        np.testing.assert_allclose(fock, np.diag(expected), atol=1e-5)


@pytest.mark.parametrize(("molecule", "count"), [("h2o", 275), ("n2", 239)])
def test_molecules_agree_with_pyscf(data_dir, molecule, count):
    path = data_dir / molecule / "fcidump.txt"
    theirs = pytest.importorskip("pyscf.tools.fcidump").read(path, verbose=False)
    ours = read_fcidump(path)
    pairs = ours.eri_pairs[0]
    np.testing.assert_array_equal(pairs[np.tril_indices(len(pairs))], theirs["H2"])
    np.testing.assert_array_equal(ours.h1_spin[0], theirs["H1"])
    assert ours.constant == theirs["ECORE"]
    alpha, _ = resolve_strings(ours, read_strings(path.with_name("1em3-alpha.txt")))
    assert len(alpha) == count
