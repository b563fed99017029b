"""Unrestricted layouts, and 8-fold against 4-fold symmetry."""

import numpy as np
import pytest
from formats.fcidump_samples import (
    canonical,
    eri_lines,
    fcidump,
    h1_lines,
    line,
    random_eri,
    random_h1,
    triangle,
)

from fulqrum_gpu.formats.fcidump import read_fcidump
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian

NORB = 5
RNG = np.random.default_rng(0)
H_A, H_B = random_h1(RNG, NORB), random_h1(RNG, NORB)
AA, AB, BB = (random_eri(RNG, NORB, same_spin=same) for same in (True, False, True))
KEYS = "NORB=5,NELEC=3,MS2=1"


@pytest.fixture
def read(tmp_path):
    def write_and_read(keys, lines, **options):
        (tmp_path / "sample").write_text(fcidump(keys, lines))
        return read_fcidump(tmp_path / "sample", **options)

    return write_and_read


def everything(*indices):
    return True


def unique_under_fourfold(p, q, r, s):
    return (p, q, r, s) >= max((q, p, s, r), (r, s, p, q), (s, r, q, p))


def blocks():
    parts = [eri_lines(AA), eri_lines(BB), eri_lines(AB, triangle), h1_lines(H_A), h1_lines(H_B)]
    return [text for part in parts for text in (*part, line(0.0))] + [line(2.0)]


def spin_orbitals(a, b, beta_first=False):
    """`a` and `b` number the alpha and the beta orbitals."""

    def mixed(p, q, r, s):
        return (b(r), b(s), a(p), a(q)) if beta_first else (a(p), a(q), b(r), b(s))

    lines = eri_lines(AB, triangle, mixed)
    for h1, eri, number in ((H_A, AA, a), (H_B, BB, b)):
        lines += eri_lines(eri, order=lambda *indices, number=number: map(number, indices))
        lines += h1_lines(h1, lambda *indices, number=number: map(number, indices))
    return [*lines, line(7.0, 2 * NORB), line(2.0)]


INTERLEAVED = (lambda p: 2 * p - 1, lambda p: 2 * p)
HALVES = (lambda p: p, lambda p: p + NORB)
UHF_KEYS = "NORB=10,NELEC=3,MS2=1,UHF=.TRUE."


@pytest.mark.parametrize(
    ("keys", "lines"),
    [
        (KEYS + ",IUHF=1", blocks()),
        (KEYS + ",UHF=T", blocks()),
        (KEYS, blocks()),
        (UHF_KEYS, spin_orbitals(*INTERLEAVED)),
        (UHF_KEYS, spin_orbitals(*INTERLEAVED, beta_first=True)),
        (UHF_KEYS, [line(0.0, 2, 1, 1, 1), *spin_orbitals(*INTERLEAVED)]),
        (UHF_KEYS, spin_orbitals(*HALVES)),
        (KEYS + ",UHF=T", spin_orbitals(*INTERLEAVED)),
        (KEYS, spin_orbitals(*HALVES)),
        (KEYS, spin_orbitals(*HALVES, beta_first=True)),
    ],
)
def test_unrestricted_layouts(read, keys, lines):
    hamiltonian = read(keys, lines)
    assert hamiltonian.digest() == MolecularHamiltonian((H_A, H_B), (AA, AB, BB), 2.0).digest()
    assert hamiltonian.nelec == (2, 1)


@pytest.mark.parametrize(
    ("keys", "lines", "cause"),
    [
        (KEYS + ",IUHF=1", blocks()[:-5], "cut short, or lacks IUHF's layout: the blocks"),
        (KEYS + ",IUHF=1", [line(1.0, 1, 1), *blocks()], "line 3: .*out of place"),
        (UHF_KEYS, [line(1.0, 2, 1), *spin_orbitals(*INTERLEAVED)], "line 3: .*flip a spin"),
        (KEYS + ",UHF=T", eri_lines(AA), "counts spin orbitals"),
        ("NORB=2", eri_lines(AA[:4, :4, :4, :4]), "out of range for NORB=2"),
    ],
)
def test_broken_unrestricted_files(read, keys, lines, cause):
    with pytest.raises(ValueError, match=cause):
        read(keys, lines)


def shuffled(p, q, r, s, rng=RNG):
    pairs = [rng.permutation([p, q]), rng.permutation([r, s])]
    return np.ravel(rng.permutation(pairs))


@pytest.mark.parametrize(
    "lines",
    [
        eri_lines(AA, everything),
        eri_lines(AA, triangle),
        eri_lines(AA, order=lambda p, q, r, s: (q, p, s, r)),
        eri_lines(AA, order=lambda p, q, r, s: (q, p, r, s)),
        eri_lines(AA, order=shuffled),
        eri_lines(AA) + eri_lines(AA, order=shuffled),
    ],
)
def test_eightfold_files_in_any_index_order(read, lines):
    np.testing.assert_array_equal(read(KEYS, [*lines, line(0.0)]).eri_full(), AA)


@pytest.mark.parametrize("keep", [everything, unique_under_fourfold])
@pytest.mark.parametrize("kind", ["dense", "crystal momentum", "angular momentum", "exchange"])
def test_fourfold_files_need_the_option(read, kind, keep):
    p, q, r, s = np.indices((NORB,) * 4)
    allowed = {
        "dense": True,
        "crystal momentum": (p - q + r - s) % NORB == 0,
        "angular momentum": p - q + r - s == 0,
        "exchange": ((p == s) & (q == r)) | ((p == q) & (r == s)),
    }[kind]
    eri = random_eri(np.random.default_rng(1), NORB, symmetry=4) * allowed
    lines = eri_lines(eri, keep) + h1_lines(H_A)
    with pytest.raises(ValueError, match=r"line \d+: .*--symmetry 4"):
        read(KEYS, lines)
    hamiltonian = read(KEYS, lines, symmetry=4)
    assert hamiltonian.symmetry == 4
    np.testing.assert_array_equal(hamiltonian.eri_full(), eri)


def test_an_ambiguous_file_can_be_declared_eightfold(read):
    lines = [line(0.2, 1, 2, 2, 1), line(0.0)]
    with pytest.raises(ValueError, match="ambiguous"):
        read("NORB=2", lines)
    assert read("NORB=2", lines, symmetry=8).eri_full()[0, 1, 0, 1] == 0.2


def test_an_eightfold_file_declared_fourfold_warns(read):
    with pytest.warns(UserWarning, match="looks 8-fold"):
        read(KEYS, eri_lines(AA, canonical) + h1_lines(H_A), symmetry=4)


def as_physicists(p, q, r, s):
    return p, r, q, s


@pytest.mark.parametrize("keep", [everything, canonical, unique_under_fourfold])
def test_physicists_order_is_named(read, keep):
    with pytest.raises(ValueError, match=r"physicists' order.*swap the second and third") as error:
        read(KEYS, eri_lines(AA, keep, as_physicists) + h1_lines(H_A))
    assert "symmetry 4" not in str(error.value)


def test_physicists_order_declared_fourfold_warns(read):
    with pytest.warns(UserWarning, match="physicists' order.*middle indices"):
        read(KEYS, eri_lines(AA, everything, as_physicists) + h1_lines(H_A), symmetry=4)


@pytest.mark.filterwarnings("ignore:.*looks 8-fold")
@pytest.mark.parametrize("symmetry", [None, 4])
def test_physicists_order_that_breaks_no_symmetry_warns(read, symmetry):
    hydrogen = [line(0.67, 1, 1, 1, 1), line(0.70, 2, 2, 2, 2), line(0.7)]
    with pytest.warns(UserWarning, match="physicists' order.*exchange integrals"):
        read(
            "NORB=2", [line(0.66, 2, 1, 2, 1), line(0.18, 2, 2, 1, 1), *hydrogen], symmetry=symmetry
        )


@pytest.mark.filterwarnings("error")
def test_a_contact_interaction_is_not_taken_for_physicists_order(read):
    p, q, r, s = np.indices((NORB,) * 4)
    hubbard = 0.8 * ((p - q + r - s) % NORB == 0)  # 8-fold with q and r swapped
    lines = [*eri_lines(hubbard, everything), line(0.0)]
    with pytest.raises(ValueError, match="--symmetry 4"):
        read(KEYS, lines)
    np.testing.assert_array_equal(read(KEYS, lines, symmetry=4).eri_full(), hubbard)
