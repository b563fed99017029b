"""Files of determinants, and spin completion."""

import gzip
import itertools

import numpy as np
import pytest
from reference import random_strings

from fulqrum_gpu import read_determinants, spin_complete
from fulqrum_gpu.formats import strings_rows
from fulqrum_gpu.formats.limits import Limit

ALPHA, BETA = [0b0011, 0b0101, 0b0011, 0b1010], [0b0001, 0b1000, 0b0001, 0b0100]
LINES = [f"{b:04b}{a:04b}" for a, b in zip(ALPHA, BETA, strict=True)]


def lists(found):
    return [spin.tolist() for spin in found]


@pytest.mark.parametrize("norb", [None, 4])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n\r\n",
        "# beta on the left\n" + "\n# alpha on the right\n".join(LINES),
        "n;bitstring;count\n" + "".join(f'{i};"{s}";{i + 12}\n' for i, s in enumerate(LINES)),
        "".join(f"0b{line} -0.25\n" for line in LINES),
        str(LINES),
    ],
)
def test_text_as_users_save_it(tmp_path, text, norb):
    (tmp_path / "d.txt").write_bytes(text.encode())
    (tmp_path / "d.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    for name in ("d.txt", "d.gz"):
        found = read_determinants(tmp_path / name, norb=norb)
        assert lists(found) == [ALPHA, BETA] and found[0].dtype == np.int64


@pytest.mark.parametrize("norb", [32, 63, 64, 65, 128])
def test_wide_determinants_in_text_and_as_keys(tmp_path, norb):
    alpha, beta = [1 << norb - 1 | 1, 6], [1 << norb - 2, 1 << norb - 1]
    pairs = list(zip(alpha, beta, strict=True))
    (tmp_path / "d.txt").write_text("".join(f"{b << norb | a:0{2 * norb}b}\n" for a, b in pairs))
    keys = [[s >> k & 2**64 - 1 for s in pair for k in range(0, norb, 64)] for pair in pairs]
    np.save(tmp_path / "d.npy", np.array(keys, np.uint64))
    for name, given in itertools.product(("d.txt", "d.npy"), (None, norb)):
        assert lists(read_determinants(tmp_path / name, norb=given)) == [alpha, beta]


@pytest.mark.parametrize(
    ("lines", "norb", "cause"),
    [
        ([*LINES, "00010111"], None, r"line 5, alpha \(right\) half: mixed electron counts"),
        (["01100011", *LINES], 4, r"line 1, beta \(left\) half: mixed electron counts"),
        ([*LINES, "10011"], 4, "line 5: wrong width.*leading zeros"),
        ([*LINES, "0001O011"], None, "line 5: .*other than 0 and 1"),
        ([line[1:] for line in LINES], None, "7 digits are not two halves"),
        ([f"{line[:4]} {line[4:]}" for line in LINES], None, "line 1: two strings stand apart"),
        ([f"{line[4:]},{line[:4]}" for line in LINES], 4, "line 1: two strings stand apart"),
        ([line[4:] for line in LINES], 4, "line 1: 4 digits are one spin's string"),
        (['{"00010011": 7, "00100101": 5}'], 4, "second string.*--counts"),
        (LINES, 5, "line 1: wrong width"),
        (["01" * 129], None, "the limit is 128 orbitals"),
        ([], None, "empty|no strings"),
    ],
)
def test_bad_lines_are_named(tmp_path, lines, norb, cause):
    (tmp_path / "d.txt").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=cause) as error:
        read_determinants(tmp_path / "d.txt", norb=norb)
    assert "d.txt" in str(error.value)


def test_bad_arrays_and_too_many_lines_are_refused(tmp_path, monkeypatch):
    for array, cause in (
        (np.array(ALPHA), r"must be \(n, 2\) uint64"),
        (np.array([[3, 1], [3, 1], [3, 3]]), "beta string of the key at index 2: mixed"),
        (np.array([[3, 1]], object), "pickled"),
    ):
        np.save(tmp_path / "d.npy", array)
        with pytest.raises(ValueError, match=cause):
            read_determinants(tmp_path / "d.npy")
    monkeypatch.setattr(strings_rows, "DETERMINANTS", Limit("determinants", 3))
    (tmp_path / "d.txt").write_text("\n".join(LINES))
    with pytest.raises(ValueError, match="too many determinants"):
        read_determinants(tmp_path / "d.txt")


@pytest.mark.parametrize("seed", range(8))
def test_spin_completion_gives_all_determinants_of_the_configurations(seed):
    rng = np.random.default_rng(seed)
    orbitals = [0, 1, 2, 3, 4, 5] if seed % 2 else [0, 31, 62, 63, 64, 127]
    alpha, beta = (
        [sum((s >> i & 1) << p for i, p in enumerate(orbitals)) for s in random_strings(rng, 6, n)]
        for n in rng.integers(0, 6, 2)
    )
    every = [(a, b) for b in beta for a in alpha]
    given = [every[i] for i in rng.integers(len(every), size=5)]
    configurations = {(a & b, a ^ b) for a, b in given}
    expected = [(a, b) for a, b in every if (a & b, a ^ b) in configurations]
    completed = spin_complete(*zip(*given, strict=True))
    assert list(zip(*completed, strict=True)) == expected
    assert lists(spin_complete(*completed)) == lists(completed)


def test_spin_completion_takes_text_and_refuses_what_it_cannot_do():
    assert lists(spin_complete(iter(["0011"]), np.array(["0101"]))) == [[5, 3], [3, 5]]
    with pytest.raises(ValueError, match="unequal lengths"):
        spin_complete([3, 5], [3])
    with pytest.raises(ValueError, match="mixed electron counts"):
        spin_complete([3, 7], [3, 3])
    with pytest.raises(ValueError, match=r"would form 1.38e\+11 determinants"):
        spin_complete([2**20 - 1], [2**20 - 1 << 20])
