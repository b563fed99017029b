"""A file's ORBSYM, which counts only where the integrals obey it."""

import pickle

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, h1_lines, line, random_eri, random_h1

from fulqrum_gpu import read_fcidump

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
