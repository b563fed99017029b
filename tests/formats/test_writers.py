import gzip
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, h1_lines, random_eri, random_h1

from fulqrum_gpu import MolecularHamiltonian, read_fcidump, read_strings
from fulqrum_gpu.formats import writers
from fulqrum_gpu.formats.writers import write_fcidump, write_strings
from fulqrum_gpu.model.strings import as_string_set

# Random integrals can look like anything, but no file that we write is in doubt.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*look(s like| as if)")


def made(norb=4, symmetry=8, restricted=True, seed=0, cut=0, **options):
    """Integrals of many magnitudes; those below `cut` are zero."""
    rng = np.random.default_rng(seed)

    def spread(values):
        return np.where(abs(values) < cut, 0, values * 10.0 ** -(abs(values) * 997 % 20 // 1))

    h1 = [spread(random_h1(rng, norb)) + np.eye(norb) for _ in range(2)]
    eri = [spread(random_eri(rng, norb, symmetry, same)) for same in (True, False, True)]
    integrals = (h1[0], eri[0]) if restricted else (h1, eri)
    return MolecularHamiltonian(*integrals, rng.normal(), symmetry=symmetry, **options)


@pytest.mark.parametrize("symmetry", [8, 4])
@pytest.mark.parametrize("restricted", [True, False])
@pytest.mark.parametrize("name", ["FCIDUMP", "h.npz"])
def test_integrals_come_back_to_the_last_bit(tmp_path, symmetry, restricted, name):
    for seed, (norb, cut) in enumerate(itertools.product([1, 2, 3, 5], [0, 3, 100])):
        nelec = [(1, 0), (0, 1), (norb, norb), None][(seed + seed // 4) % 4]
        given = made(norb, symmetry, restricted, seed, cut, nelec=nelec)
        write_fcidump(tmp_path / name, given)
        found = read_fcidump(tmp_path / name)
        assert (found.digest(), found.nelec) == (given.digest(), nelec)


@pytest.mark.parametrize(("symmetry", "lines"), [(8, 55), (4, 76)])
def test_each_nonzero_integral_is_written_once(tmp_path, symmetry, lines):
    write_fcidump(tmp_path / "h", made(4, symmetry))
    assert (tmp_path / "h").read_text().split("&END\n")[1].count("\n") == lines + 10 + 1
    write_fcidump(tmp_path / "h", MolecularHamiltonian(np.eye(2), np.zeros(6), symmetry=symmetry))
    assert (tmp_path / "h").read_text().endswith("&END\n1.0 1 1 0 0\n1.0 2 2 0 0\n0.0 0 0 0 0\n")


def test_pyscf_reads_the_same_numbers(tmp_path):
    pyscf = pytest.importorskip("pyscf.tools.fcidump")
    given = made(5, cut=1, nelec=(3, 1))
    write_fcidump(tmp_path / "h", given)
    found = pyscf.read(tmp_path / "h", verbose=False)
    assert [found[key] for key in ("NELEC", "MS2", "ECORE")] == [4, 2, given.constant]
    assert np.array_equal(found["H1"], given.h1_spin[0])
    assert np.array_equal(pyscf.ao2mo.restore(1, found["H2"], 5), given.eri_full())
    assert pyscf.to_scf(tmp_path / "h").mol.nelec == (3, 1)

    write_fcidump(tmp_path / "h", made())
    assert "NELEC" not in pyscf.read(tmp_path / "h", verbose=False)


@pytest.mark.parametrize(("symmetry", "restricted"), [(4, True), (8, False), (4, False)])
def test_pyscf_stops_at_what_it_would_misread(tmp_path, symmetry, restricted):
    pyscf = pytest.importorskip("pyscf.tools.fcidump")
    write_fcidump(tmp_path / "h", made(3, symmetry, restricted, nelec=2))
    with pytest.raises(ValueError, match="NOTFORPYSCF"):
        pyscf.read(tmp_path / "h", verbose=False)


def test_a_fourfold_file_is_not_read_as_eightfold(tmp_path):
    write_fcidump(tmp_path / "h", made(3, 4))
    with pytest.raises(ValueError, match="PERMSYM=4"):
        read_fcidump(tmp_path / "h", symmetry=8)


@pytest.mark.parametrize(
    ("keys", "written"),
    [
        ("NELEC=2,ORBSYM=1,3,1", "NELEC=2,MS2=0, ORBSYM=1,3,1,"),
        ("NELEC=2,MS2=-2,ORBSYM=0,2,0", "NELEC=2,MS2=-2, ORBSYM=0,2,0,"),
        ("NELEC=3,ORBSYM=1,1,2", "NELEC=3, ORBSYM=1,1,1,"),  # The integrals break these labels.
        ("NELEC=2,MS2=1", " ORBSYM=1,1,1,"),
    ],
)
def test_the_header_says_only_what_is_known(tmp_path, keys, written):
    rng, odd = np.random.default_rng(0), np.array([False, True, False])
    pairs = odd[:, None] ^ odd
    h1, eri = random_h1(rng, 3) * ~pairs, random_eri(rng, 3) * np.equal.outer(pairs, pairs)
    (tmp_path / "h").write_text(fcidump(f"NORB=3,{keys}", eri_lines(eri) + h1_lines(h1)))
    given = read_fcidump(tmp_path / "h")
    write_fcidump(tmp_path / "h", given)
    assert " ".join((tmp_path / "h").read_text().split()).startswith(f"&FCI NORB=3,{written}")
    found = read_fcidump(tmp_path / "h")
    assert found.nelec == given.nelec and np.array_equal(found.orbsym, given.orbsym)
    write_fcidump(tmp_path / "h", given, nelec=(2, 1))
    assert read_fcidump(tmp_path / "h").nelec == (2, 1)


@pytest.mark.parametrize(
    ("ending", "magic"),
    [("gz", b"\x1f\x8b"), ("xz", b"\xfd7z"), ("bz2", b"BZh"), ("ZST", b"\x28\xb5")],
)
def test_the_name_chooses_the_compression(tmp_path, monkeypatch, ending, magic):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_fcidump(f"~/h.{ending}", made())
    assert (tmp_path / f"h.{ending}").read_bytes().startswith(magic)
    assert read_fcidump(f"~/h.{ending}").digest() == made().digest()


@pytest.mark.parametrize("name", ["s.txt", "s.txt.gz", "s.npy", "s.npy.gz", "s.bin", "s.bin.xz"])
@pytest.mark.parametrize("norb", [1, 2, 8, 9, 63, 64, 65, 128])
def test_strings_keep_their_order(tmp_path, name, norb):
    rng = np.random.default_rng(norb)
    values = [sum(1 << int(p) for p in rng.permutation(norb)[: -(-norb // 2)]) for _ in range(9)]
    texts = [f"{value:0{norb}b}" for value in values]
    write_strings(tmp_path / name, texts[:4] + values[4:], norb)
    write_strings(tmp_path / "again.gz", read_strings(tmp_path / name, norb=norb), norb)
    assert gzip.decompress((tmp_path / "again.gz").read_bytes()).decode().split("\n") == [
        *texts,
        "",
    ]


def test_a_checked_set_of_strings(tmp_path):
    write_strings(tmp_path / "s", as_string_set([6, 3], 4), np.uint8(4))
    assert read_strings(tmp_path / "s") == ["0011", "0110"]


@pytest.mark.parametrize(
    ("name", "strings", "cause"),
    [
        ("s", [3, 7, 5], "index 1: mixed electron counts"),
        ("s", [17], "orbital 4"),
        ("s", [], "empty"),
        ("s.npz", [3], "not in .npz"),
        ("absent/s", [3], "cannot write .*No such file"),
        (".", [3], "not an ordinary file"),
    ],
)
def test_refusals_leave_nothing(tmp_path, name, strings, cause):
    with pytest.raises(ValueError, match=cause):
        write_strings(tmp_path / name, strings, 4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["h", "h.gz"])
def test_an_interrupted_write_keeps_the_old_file(tmp_path, monkeypatch, name):
    def interrupt(_):
        raise KeyboardInterrupt

    write_fcidump(tmp_path / name, made())
    monkeypatch.setattr(writers, "_h1_lines", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_fcidump(tmp_path / name, made(seed=1))
    assert [read_fcidump(path).digest() for path in tmp_path.iterdir()] == [made().digest()]


def test_many_writers_leave_one_whole_file(tmp_path):
    given = [made(12, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_fcidump, [tmp_path / "h"] * 4, given))
    (path,) = tmp_path.iterdir()
    assert read_fcidump(path).digest() in [each.digest() for each in given]
