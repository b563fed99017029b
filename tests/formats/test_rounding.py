"""Integrals whose symmetry is broken by rounding, as arrays and in files."""

import itertools
import logging
import re

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, line, random_eri, random_h1, triangle

from fulqrum_gpu import MolecularHamiltonian, read_fcidump

RNG = np.random.default_rng(0)
H1, ERI = random_h1(RNG, 4), random_eri(RNG, 4)
NOISE = RNG.uniform(-0.5, 0.5, ERI.shape)
FOURFOLD = random_eri(RNG, 4, symmetry=4) / 10


def all_lines(h1, eri):
    one = [line(h1[p, q], p + 1, q + 1) for p, q in np.ndindex(h1.shape)]
    return [*eri_lines(eri, lambda *indices: True), *one, line(0.0)]


def mean(eri, symmetry=8):
    eri = (eri + eri.transpose(1, 0, 3, 2)) / 2
    eri = (eri + eri.transpose(1, 0, 2, 3)) / 2 if symmetry == 8 else eri
    return (eri + eri.transpose(2, 3, 0, 1)) / 2


@pytest.fixture
def read(tmp_path):
    def write_and_read(lines, keys="NORB=4", **options):
        (tmp_path / "sample").write_text(fcidump(keys, lines))
        return read_fcidump(tmp_path / "sample", **options)

    return write_and_read


@pytest.fixture(params=["arrays", "archive", "text"])
def build(request, tmp_path, read):
    def from_integrals(h1, eri, **options):
        if request.param == "arrays":
            return MolecularHamiltonian(h1, eri, **options)
        if request.param == "text":
            return read(all_lines(h1, eri), **options)
        np.savez(tmp_path / "sample.npz", h1=h1, eri=eri, constant=0.0)
        return read_fcidump(tmp_path / "sample.npz", **options)

    return from_integrals


@pytest.mark.parametrize("symmetry", [8, 4])
@pytest.mark.filterwarnings("error")
def test_rounding_is_averaged_with_a_note_of_its_size(build, caplog, symmetry):
    h1, eri = H1 + 8e-6 * NOISE[0, 0], ERI + 8e-6 * NOISE
    with caplog.at_level(logging.INFO, "fulqrum_gpu"):
        hamiltonian = build(h1, eri, symmetry=symmetry)
    assert 4e-6 < max(map(float, re.findall(r"differ by up to (\S+),", caplog.text))) <= 8e-6
    np.testing.assert_allclose(hamiltonian.eri_full(), mean(eri, symmetry), rtol=0, atol=1e-14)
    np.testing.assert_allclose(hamiltonian.h1_spin[0], (h1 + h1.T) / 2, rtol=0, atol=1e-14)


@pytest.mark.parametrize("part", [0, 1], ids=["h1", "eri"])
def test_more_warns_and_still_more_is_refused(build, part):
    def noisy(size):
        return H1 + (1 - part) * size * NOISE[0, 0], ERI + part * size * NOISE

    with pytest.warns(UserWarning, match=r"differ by up to 0\.000[1-4].*averaged"):
        build(*noisy(4e-4))
    with pytest.raises(ValueError, match=r"differ|disagree"):
        build(*noisy(2e-3))


@pytest.mark.parametrize("scale", [1e-4, 1, 50])
@pytest.mark.filterwarnings("ignore:.*averaged")
def test_single_precision(build, scale):
    eri = (scale * ERI * (1 + 1e-7 * NOISE)).astype(np.float32)
    np.testing.assert_allclose(build(H1, eri).eri_full(), scale * ERI, rtol=3e-7)


@pytest.mark.parametrize("size", [1e-5, 1e-4])
def test_weakly_fourfold_integrals_are_no_rounding(build, size):
    with pytest.raises(ValueError, match="--symmetry 4"):
        build(H1, ERI + size * (FOURFOLD + 0.01 * NOISE))


def test_a_file_without_fourfold_repeats_cannot_show_rounding(read):
    def unique(p, q, r, s):
        return (p, q, r, s) >= max((q, p, s, r), (r, s, p, q), (s, r, q, p))

    lines = [*eri_lines(ERI + 5e-6 * FOURFOLD, unique), line(0.0)]
    with pytest.raises(ValueError, match="--symmetry 4"):
        read(lines)
    with pytest.warns(UserWarning, match="averaged; if that is no rounding"):
        read(lines, symmetry=8)


def test_rounding_does_not_hide_physicists_order(build):
    with pytest.raises(ValueError, match="in physicists' order <pq"):
        build(H1, (ERI + 1e-5 * NOISE).transpose(0, 2, 1, 3))


def test_the_order_of_lines_counts_only_below_1e_6(read):
    lines = all_lines(H1 + 1e-7 * NOISE[0, 0], ERI + 5e-6 * NOISE)
    orders = [lines, lines[::-1], np.random.default_rng(1).permutation(lines)]
    assert len({read(order).digest() for order in orders}) == 1
    for first, last in itertools.permutations([0.5, 0.5000009]):
        lines = [line(first, 1, 1, 1, 1), line(last, 1, 1, 1, 1), line(0.0)]
        assert read(lines, "NORB=1").eri_full().item() == last


def test_spin_blocks(read):
    eri = ERI + 5e-6 * NOISE
    assert MolecularHamiltonian(H1, (eri,) * 3).restricted
    ab = mean(ERI) + 2.0**-17 * np.multiply.outer(np.eye(4), np.ones((4, 4)))
    # Exact same-spin blocks show that this asymmetry of ab is no rounding.
    assert not MolecularHamiltonian(H1, (mean(ab), ab, mean(ab))).restricted
    two, one = eri_lines(eri, triangle), all_lines(H1, 0 * ERI)[:-1]
    lines = [text for block in (two, two, two, one, one, []) for text in (*block, line(0.0))]
    assert read(lines, "NORB=4,IUHF=1").restricted


@pytest.mark.filterwarnings("ignore:.*averaged")
def test_pyscf_in_a_nearly_dependent_basis():
    pyscf = pytest.importorskip("pyscf")
    basis = [[0, [exponent, 1.0]] for exponent in (1.2, 0.3, 0.1, 0.04, 0.02)]
    mol = pyscf.gto.M(atom="H 0 0 0; H 0 0 0.015", basis={"H": basis})
    values, vectors = np.linalg.eigh(mol.intor("int1e_ovlp"))
    orbitals = vectors / np.sqrt(values)
    h1 = orbitals.T @ (mol.intor("int1e_kin") + mol.intor("int1e_nuc")) @ orbitals
    eri = pyscf.ao2mo.full(mol.intor("int2e", aosym="s8"), orbitals)
    assert np.abs(eri - eri.T).max() > 1e-7 * np.abs(eri).max()
    np.testing.assert_array_equal(MolecularHamiltonian(h1, eri).eri_pairs[0], (eri + eri.T) / 2)
