"""Files over spin orbitals, marked and unmarked, and spatial files that resemble them."""

import numpy as np
import pytest
from formats.fcidump_samples import canonical, eri_lines, fcidump, h1_lines, line, random_eri

from fulqrum_gpu import MolecularHamiltonian, read_fcidump, solve

pyscf = pytest.importorskip("pyscf")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MARK = "IGENERAL=1"
NUMBERINGS = pytest.mark.parametrize("interleaved", [True, False])


def everything(*indices):
    return True


@pytest.fixture
def read(tmp_path):
    def write_and_read(h1, eri, keys="", keep=canonical, nelec="NELEC=3,MS2=1", **options):
        lines = [*eri_lines(eri, keep), *h1_lines(h1), line(0.0)]
        (tmp_path / "sample").write_text(fcidump(f"NORB={len(h1)},{nelec},{keys}", lines))
        return read_fcidump(tmp_path / "sample", **options)

    return write_and_read


def rotated(h1, eri, u):
    return u.T @ h1 @ u, np.einsum("pqrs,pi,qj,rk,sl->ijkl", eri, u, u, u, u, optimize=True)


def chain(*positions):
    """Hydrogen atoms in Löwdin's orbitals."""
    mol = pyscf.gto.M(atom=[("H", (0, 0, z)) for z in positions], spin=len(positions) % 2)
    values, vectors = np.linalg.eigh(mol.intor("int1e_ovlp"))
    h1 = mol.intor("int1e_kin") + mol.intor("int1e_nuc")
    return rotated(h1, mol.intor("int2e"), vectors / np.sqrt(values) @ vectors.T)


def lattice(hopping, repulsion):
    eri = np.zeros((len(hopping),) * 4)
    p, q = np.indices(hopping.shape)
    eri[p, p, q, q] = repulsion
    return hopping, eri


def with_spin(h1, eri, interleaved, beta=None):
    """`beta` has the beta orbitals in its columns."""
    one, norb = np.eye(2), len(h1)
    u = np.eye(2 * norb)
    u[norb:, norb:] = np.eye(norb) if beta is None else beta
    order = np.arange(2 * norb).reshape(2, -1).T.ravel() if interleaved else slice(None)
    return rotated(np.kron(one, h1), np.kron(np.multiply.outer(one, one), eri), u[:, order])


def orthogonal(size):
    return np.linalg.qr(np.random.default_rng(size).normal(size=(size, size)))[0]


H3 = chain(0, 0.9, 2.0)
HOPPING = -np.eye(4, k=1) - np.eye(4, k=-1)
HUBBARD = lattice(HOPPING, 4 * np.eye(4))


def assert_restricted(hamiltonian, h1, eri):
    assert hamiltonian.restricted
    np.testing.assert_allclose(hamiltonian.h1_spin[0], h1, atol=1e-12)
    np.testing.assert_allclose(hamiltonian.eri_full(), eri, atol=1e-12)


@NUMBERINGS
@pytest.mark.parametrize("keep", [everything, canonical])
def test_equal_spins_come_out_restricted(read, interleaved, keep):
    h1, eri = with_spin(*H3, interleaved)
    noise = 1 + 1e-14 * np.random.default_rng(0).normal(size=eri.shape)
    hamiltonian = read(h1, eri * noise, MARK, keep)
    assert hamiltonian.nelec == (2, 1)
    assert_restricted(hamiltonian, *H3)
    assert not read(h1, eri * noise, "UHF=T", keep).restricted


@NUMBERINGS
def test_unrestricted_orbitals_give_the_full_ci_energy(read, interleaved):
    from pyscf import fci

    hamiltonian = read(*with_spin(*H3, interleaved, beta=orthogonal(3)), MARK)
    assert not hamiltonian.restricted
    with solve(hamiltonian) as result:
        assert result.energies[0] == pytest.approx(fci.direct_spin1.kernel(*H3, 3, (2, 1))[0])


@NUMBERINGS
def test_a_weak_field_is_kept(read, interleaved):
    h1, eri = with_spin(*H3, interleaved)
    h1[0, 0] += 1e-6
    assert not read(h1, eri, MARK).restricted


@NUMBERINGS
def test_terms_that_never_act_may_be_missing_and_orbsym_is_halved(read, interleaved):
    h1, eri = with_spin(*HUBBARD, interleaved)
    eri[(range(8),) * 4] = 0
    assert_restricted(read(h1, eri, MARK), *HUBBARD)
    dimer = rotated(*chain(0, 0.74), np.array([[1, 1], [1, -1]]) / np.sqrt(2))
    labels = "1,1,2,2" if interleaved else "1,2,1,2"
    hamiltonian = read(*with_spin(*dimer, interleaved), f"{MARK},ORBSYM={labels}")
    assert hamiltonian.orbsym.tolist() == [0, 1]


@NUMBERINGS
def test_fourfold_integrals(read, interleaved):
    eri = random_eri(np.random.default_rng(0), 3, symmetry=4)
    arguments = (*with_spin(H3[0], eri, interleaved), MARK, everything)
    with pytest.raises(ValueError, match="--symmetry 4"):
        read(*arguments)
    assert_restricted(read(*arguments, symmetry=4), H3[0], eri)


def test_a_file_that_fits_both_numberings(read):
    atoms = lattice(np.diag([1.0, 2, 3, 4]), 4 * np.eye(4) + 1)
    for interleaved in (True, False):
        assert_restricted(read(*with_spin(*atoms, interleaved), MARK), *atoms)
    with pytest.warns(UserWarning, match="all alpha orbitals come first"):
        read(*with_spin(*atoms, False), "UHF=T")


@NUMBERINGS
@pytest.mark.parametrize("kind", ["field", "one integral", "rotation"])
def test_mixed_spins_are_refused(read, interleaved, kind):
    h1, eri = with_spin(*H3, interleaved)
    if kind == "field":
        h1[5, 0] = 1e-3
    elif kind == "one integral":
        eri[5, 0, 5, 0] = 0.05
    else:
        h1, eri = rotated(h1, eri, orthogonal(6))
    for keys in (MARK, "UHF=T"):
        with pytest.raises(ValueError, match="mix the spins"):
            read(h1, eri, keys)
    with pytest.warns(UserWarning, match="over spin orbitals.*mix the spins"):
        read(h1, eri)


@NUMBERINGS
@pytest.mark.parametrize("system", [H3, HUBBARD, chain(0)], ids=["H3", "Hubbard", "H"])
def test_an_unmarked_file_warns(read, tmp_path, interleaved, system):
    h1, eri = with_spin(*system, interleaved, beta=orthogonal(len(system[0])))
    with pytest.warns(UserWarning, match="over spin orbitals.*add IGENERAL=1"):
        assert read(h1, eri, nelec="NELEC=2").norb == len(h1)
    np.savez(tmp_path / "sample.npz", h1=h1, eri=eri, constant=0.0)
    with pytest.warns(UserWarning, match="over spin orbitals.*save h1 and eri over spatial"):
        read_fcidump(tmp_path / "sample.npz")


def ohno(sites):
    squares = ((sites[:, None] - sites) ** 2).sum(axis=2)
    return 11.1 / np.sqrt(1 + 0.6 * squares)


TWO_CHAINS = np.kron(np.eye(2), HOPPING)
STACK = np.array([(1.4 * x, y) for y in (0, 3.4) for x in range(4)])
H4 = chain(0, 1, 2, 3)
SPATIAL = {
    "symmetric molecule": rotated(*H4, np.linalg.eigh(H4[0])[1]),
    "distant molecules": chain(0, 0.74, 20, 20.74),
    "distant molecules, alternating": chain(0, 20, 0.74, 20.74),
    "Hubbard": HUBBARD,
    "PPP": lattice(HOPPING, ohno(STACK[:4])),
    "two Hubbard chains": lattice(TWO_CHAINS, 4 * np.eye(8)),
    "stacked PPP chains": lattice(TWO_CHAINS, ohno(STACK)),
    "constant interaction": lattice(HOPPING, 1.0),
}


@pytest.mark.parametrize("name", SPATIAL)
def test_spatial_files_stay_spatial(read, name):
    assert_restricted(read(*SPATIAL[name]), *SPATIAL[name])
    with pytest.warns(UserWarning, match="IGENERAL is set.*read as spatial"):
        assert_restricted(read(*SPATIAL[name], MARK, everything), *SPATIAL[name])


def test_the_mark_is_idle_where_spin_orbitals_are_impossible(read):
    assert read(*H3, MARK).digest() == read(*H3).digest()
    assert read(*HUBBARD, MARK, nelec="NELEC=6").digest() == MolecularHamiltonian(*HUBBARD).digest()


def test_norb_may_count_more_than_128_spin_orbitals(tmp_path):
    lines = [line(4.0, 130, 130, 129, 129), line(-1.0, 130, 2), line(-1.0, 129, 1), line(0.0)]
    (path := tmp_path / "sample").write_text(fcidump(f"NORB=130,NELEC=2,{MARK}", lines))
    assert read_fcidump(path).norb == 65
    path.write_text(fcidump(f"NORB=130,NELEC=2,{MARK}", [line(0.1, 2, 1), *lines]))
    with pytest.raises(ValueError, match=r"line 3: .*mix the spins"):
        read_fcidump(path)
