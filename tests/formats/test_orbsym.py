"""A file's ORBSYM, which counts only where the integrals obey it."""

import pickle
import re
import warnings

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, h1_lines, line, random_eri, random_h1

from fulqrum_gpu import read_fcidump, solve

LABELS = np.array([0, 0, 3, 1, 2])
PAIRS = LABELS[:, None] ^ LABELS
RNG = np.random.default_rng(0)
H1 = random_h1(RNG, 5) * (PAIRS == 0)
ERI = random_eri(RNG, 5) * (PAIRS[:, :, None, None] == PAIRS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ORBSYM=1,1,4,2,3", [0, 0, 3, 1, 2]),
        ("orbsym = 2*1 4\n 2 3", [0, 0, 3, 1, 2]),
        ("ORBSYM=0,0,3,1,2", [0, 0, 3, 1, 2]),
        ("ORBSYM=4,4,7,5,6", [4, 4, 7, 5, 6]),
        ("ORBSYM=1,1,2,2,1", [0, 0, 1, 1, 0]),
        ("ORBSYM=1,1,1,1,1", None),
        ("ORBSYM=1,2,4,2,3", None),
        ("ORBSYM=1,1,4,2", None),
        ("ORBSYM=1,1,4,2,3,1", None),
        ("ORBSYM=A1,A1,A2,B1,B2", None),
        ("ISYM=1", None),
    ],
)
def test_labels_count_from_zero_or_are_none(tmp_path, text, expected):
    lines = [*eri_lines(ERI), *h1_lines(H1), line(0.5)]
    (tmp_path / "f").write_text(fcidump(f"NORB=5,NELEC=4,{text}", lines))
    hamiltonian = read_fcidump(tmp_path / "f")
    for found in (hamiltonian.orbsym, pickle.loads(pickle.dumps(hamiltonian)).orbsym):
        assert (found if found is None else found.tolist()) == expected


def two_irreps(folder, spelled):
    """Integrals whose first and last orbitals have one irrep, and the middle one another."""
    pairs = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    h1 = random_h1(RNG, 3) * (pairs == 0)
    eri = random_eri(RNG, 3) * (pairs[:, :, None, None] == pairs)
    lines = [*eri_lines(eri), *h1_lines(h1), line(0.5)]
    (folder / "f").write_text(fcidump(f"NORB=3,NELEC=2,ORBSYM={spelled}", lines))
    return read_fcidump(folder / "f"), [1, 2, 4]


@pytest.mark.parametrize(
    ("spelled", "orbsym", "doubt"),
    [
        ("2,1,2", None, "taken to count from 1"),
        ("1,2,1", [1, 2, 1], "taken to count from 0"),
        ("1,1,2", None, "found from the integrals; .* forbid an integral"),
        ("1,1,1", None, "found from the integrals; .* all alike"),
        ("1,2,1", None, None),
        ("0,3,0", None, None),
        ("2,1,2", [2, 1, 2], None),
    ],
)
def test_a_numbered_irrep_warns_where_the_numbering_is_in_doubt(tmp_path, spelled, orbsym, doubt):
    given = two_irreps(tmp_path, spelled)
    for irrep, expected in ((0, doubt), ((1, 1), None), (None, None)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            solve(*given, orbsym=orbsym, irrep=irrep, device="cpu").close()
        said = [str(warning.message) for warning in caught]
        assert len(said) == bool(expected) and all(re.search(expected, text) for text in said)


def test_a_refusal_gives_the_files_number_too(tmp_path):
    with pytest.raises(ValueError, match=r"only 4 determinants have irrep 1 \(the file's 2\)"):
        solve(*two_irreps(tmp_path, "1,2,1"), irrep=1, nroots=5, device="cpu")
