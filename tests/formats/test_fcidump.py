"""Spellings of a restricted file, and faults in it."""

import bz2
import gzip
import lzma
import pickle
import re

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, h1_lines, line, random_eri, random_h1

from fulqrum_gpu.formats import fcidump_body
from fulqrum_gpu.formats.fcidump import read_fcidump
from fulqrum_gpu.formats.fcidump_scan import scan
from fulqrum_gpu.model import memory
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.subspace import resolve_strings

RNG = np.random.default_rng(0)
H1, ERI = random_h1(RNG, 4), random_eri(RNG, 4)
DIGEST = MolecularHamiltonian(H1, ERI, -1.5).digest()
KEYS = "NORB=4,NELEC=3,MS2=1"
LINES = [*eri_lines(ERI), *h1_lines(H1), line(-1.5)]
TEXT = fcidump(KEYS, LINES)


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        path = tmp_path / "sample"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_fcidump(path, **options)

    return write_and_read


@pytest.fixture(params=[100, 1 << 19], ids=["many-chunks", "one-chunk"])
def chunks(request, monkeypatch):
    monkeypatch.setattr(fcidump_body, "CHUNK_CHARACTERS", request.param)


def respelled(pattern, replacement):
    return fcidump(KEYS, [re.sub(pattern, replacement, text) for text in LINES])


@pytest.mark.parametrize(
    "header",
    [
        "&fci norb = 4 nelec = 3 ms2 = 1 /",
        " $FCI NORB=4,NELEC=3,MS2=1,ORBSYM=4*1,ISYM=0,\n $END",
        "&FCI\nMS2=1,\nNELEC=3,\nNORB=\n4,\nUHF=.FALSE.,\nORBSYM=9,\n-1,0,1,1,1,\n&end",
        "&FCI NORB=4, NELEC=3, MS2=+1, ORBSYM(1:2)=1,1, FILE='a/NORB=2', IUHF=0, ST=0 $",
        "A title\n\n&FCI NORB=4, ! not NORB=5 / 6\n NELEC=3;MS2=1\n&END\n/",
        "&FCI NORB=4, &\n NELEC=3, MS2=1\n&",
    ],
)
def test_headers(read, header):
    hamiltonian = read("\n".join([header, *LINES]))
    assert (hamiltonian.digest(), hamiltonian.nelec) == (DIGEST, (2, 1))


SPELLINGS = {
    "D exponents": respelled("E", "D"),
    "Q exponents": respelled("E", "q"),
    "exponents without a letter": respelled(r"E([-+])", r"\g<1>0"),
    "tabs": respelled(" ", "\t"),
    "commas": respelled(" ", ","),
    "semicolons": respelled(" ", "; "),
    "no-break spaces": respelled(" ", "\xa0"),
    "comments": respelled("$", " ! note\n# note"),
    "blank lines": respelled("$", " \n"),
    "real indices": respelled(r" (\d)", r" \1.0"),
    "imaginary column": respelled(r"^(\S+)", r"\1 0.0E+00"),
    "bracketed pairs": respelled(r"^(\S+)", r"(\1, -0.0)"),
    "repeats": fcidump(KEYS, LINES + LINES),
    "reversed": fcidump(KEYS, LINES[::-1]),
    "orbital energies": fcidump(KEYS, [*LINES, line(9.0, 1), line(8.0, 4)]),
    "separators": fcidump(KEYS, [line(0.0), *LINES, line(0.0)]),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "gzip": gzip.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
}


@pytest.mark.usefixtures("chunks")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(read, name):
    assert read(SPELLINGS[name]).digest() == DIGEST


def test_the_scanner_takes_ordinary_lines_and_rounds_as_python_does():
    rng = np.random.default_rng(1)
    numbers = rng.normal(size=300) * 10.0 ** rng.integers(-300, 300, 300)
    texts = [f"{number:.{n % 25}e}" for n, number in enumerate(numbers)]
    text = "".join(f" {text.replace('e', 'D')}\t1,20  128 0\n\n" for text in texts)
    values, indices, lines, next_line = scan(text, 5, imaginary_column=False)
    assert values.tolist() == list(map(float, texts))
    assert indices.T.tolist() == [[1, 20, 128, 0]] * 300
    assert [*lines, next_line] == list(range(5, 606, 2))


@pytest.mark.usefixtures("chunks")
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("1.0 1 1 1", "cut short"),
        ("1.0 1 1 1 1 1", "too many fields"),
        ("1.0.0 1 1 1 1", "not a number"),
        ("1_0 1 1 1 1", "not a number"),
        ("1.0E 1 1 1 1", "not a number"),
        ("1,0E-05 1 1 1 1", "decimal comma"),
        ("1.0 1 1.5 1 1", "not an integer"),
        ("NaN 1 1 1 1", "non-finite"),
        ("1e999 1 1 1 1", "non-finite"),
        ("******** 1 1 1 1", "non-finite"),
        ("1.0 5 1 1 1", "out of range"),
        ("1.0 8 8 1 1", "out of range"),
        ("1.0 65537 1 1 1", "out of range"),
        ("1.0 -1 1 1 1", "out of range"),
        ("1.0 0 1 1 1", "count from 1"),
        ("1.0 1 1 1 0", "count from 1"),
        ("99.0 1 1 1 1", "on line 3: repeats disagree"),
        ("99.0 1 1 2 2", "repeats disagree"),
        ("99.0 1 1 0 0", "repeats disagree"),
        ("99.0 0 0 0 0", "constant disagree"),
        ("99.0 1 2 0 0", "not Hermitian"),
        ("99.0 1 2 1 1", "not Hermitian"),
        ("99.0 1 2 2 1", "--symmetry 4"),
    ],
)
def test_a_bad_line_is_named(read, bad, cause):
    with pytest.raises(ValueError, match=f"sample, line {len(LINES) + 4}: .*{cause}"):
        read(fcidump(KEYS, [*LINES, "", bad]))


REFUSALS = {
    "line 1: not an FCIDUMP": "",
    "line 1: integrals come before": "\n".join(LINES),
    "line 2: .*not closed": TEXT.replace(" &END\n", ""),
    "line 1: .*no NORB": fcidump("NELEC=2", LINES),
    "line 1: NORB must": fcidump("NORB=four", LINES),
    "line 2: NORB was given another": fcidump("NORB=4,\nNORB=5", LINES),
    "line 1: .*128 orbitals": fcidump("NORB=129", ["unread"]),
    "line 1: UHF must": fcidump("NORB=4,UHF=maybe", LINES),
    "line 1: .*not Hermitian": fcidump("NORB=4,ST=1", LINES),
    "line 1: .*complex": fcidump("NORB=4,TREL=.TRUE.", LINES),
    "line 3: complex": respelled(r"^(\S+)", r"(\1, 0.1)"),
    "line 3: complex integrals": respelled(r"^(\S+)", r"\1 0.1"),
    "line 2: no integrals": fcidump(KEYS, []),
    "seems cut short": fcidump(KEYS, eri_lines(ERI)),
    "line 4: .*cut short": fcidump("NORB=12", ["1.0 12 12 0 0", "1.0 12 12 12 11"])[:-2],
    "damaged or cut short": gzip.compress(TEXT.encode())[:-20],
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_bad_files(read, cause):
    with pytest.raises(ValueError, match=f"sample.*{cause}"):
        read(REFUSALS[cause])


def test_unreadable_paths(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(ValueError, match=f"{path.name}: cannot read"):
            read_fcidump(path)


def test_a_header_too_large_for_memory_is_refused_before_the_body(read, monkeypatch):
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 2**30)
    with pytest.raises(ValueError, match=r"line 1: .*cannot fit"):
        read(fcidump("NORB=128", ["unread"]))


@pytest.mark.parametrize(
    ("keys", "nelec"),
    [
        ("NELEC=4", (2, 2)),
        ("NELEC=4,MS2=-2", (1, 3)),
        ("NELEC=0", None),
        ("NELEC=3,MS2=0", None),
        ("NELEC=10", None),
        ("NELEC=2,MS2=4", None),
        ("NELEC=many", None),
        ("ISYM=1", None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not fit")
def test_electron_counts(read, keys, nelec):
    text = fcidump(f"NORB=4,{keys}", LINES)
    assert read(text).nelec == nelec
    assert read(text, nelec=(4, 0)).nelec == (4, 0)


@pytest.mark.parametrize("keys", ["NELEC=3", "NELEC=3,MS2=0"])
def test_strings_must_add_up_to_nelec(read, keys):
    text = fcidump(f"NORB=4,{keys}", LINES)
    hamiltonian = pickle.loads(pickle.dumps(read(text)))
    for strings in ([[3, 5]], [[3], [5]]):
        with pytest.raises(ValueError, match=r"NELEC=3.*--nelec 2,2"):
            resolve_strings(hamiltonian, *strings)
    assert [s.nelec for s in resolve_strings(hamiltonian, [3], [1])] == [2, 1]
    assert [s.nelec for s in resolve_strings(read(text, nelec=(2, 2)), [3])] == [2, 2]


def test_doubtful_files_warn(read):
    for key in ("MS=2", "MULT=3"):
        with pytest.warns(UserWarning, match="not read, only MS2"):
            assert read(fcidump(f"NORB=4,NELEC=4,{key}", LINES)).nelec is None
    assert read(fcidump("NORB=4,NELEC=4,MS=0,MULT=1", LINES)).nelec == (2, 2)
    with pytest.warns(UserWarning, match="NELEC=10 does not fit"):
        read(fcidump("NORB=4,NELEC=10", LINES))
    assert read(fcidump(KEYS, LINES[:-1])).constant == 0
    with pytest.warns(UserWarning, match="may be cut short"):
        read(fcidump(KEYS, LINES[:-3]))
    with pytest.warns(UserWarning, match="beyond orbital 4 of 5"):
        read(fcidump("NORB=5", LINES))


def test_archives(tmp_path):
    path = tmp_path / "integrals.npz"
    np.savez(path, h1=H1, eri=ERI, constant=-1.5, nelec=(2, 1), note="unused")
    assert (read_fcidump(path).digest(), read_fcidump(path).nelec) == (DIGEST, (2, 1))
    assert read_fcidump(path, nelec=(1, 1), symmetry=4).nelec == (1, 1)
    whole = {"h1": H1, "eri": ERI, "constant": 0.0}
    for nelec in (4, (3, 1)):
        np.savez(path, **whole, nelec=nelec, ms2=2)
        assert read_fcidump(path).nelec == (3, 1)
    for arrays, cause in [
        ({"h1": H1, "eri": ERI}, "no array 'constant'"),
        (whole | {"nelec": 4, "spin": 2}, "not from .'spin'"),
    ]:
        np.savez(path, **arrays)
        with pytest.warns(UserWarning, match=cause):
            read_fcidump(path)
    for arrays, cause in [
        (whole | {"nelec": (2, 2), "ms2": 2}, "does not fit nelec"),
        (whole | {"nelec": 3, "ms2": 0}, "does not fit nelec"),
        (whole | {"ms2": 2}, "does not fit nelec"),
        ({"h1": H1}, "lacks eri"),
        ({"h1": H1, "eri": ERI, "ecore": 1.0}, "lacks constant"),
        ({"h1": H1.astype(object), "eri": ERI}, "pickled"),
        (whole | {"eri": ERI.transpose(0, 2, 1, 3)}, "physicists"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ValueError, match=f"integrals.npz: .*{cause}"):
            read_fcidump(path)
