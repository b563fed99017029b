"""A refusal's last line, pasted into Python, must give a file with the same strings."""

import gzip
import json

import numpy as np
import pytest

from fulqrum_gpu import read_determinants, read_strings
from fulqrum_gpu.formats.counts import read_counts

VALUES = [7, 11, 44, 13, 56]
LINES = "\n".join(map(str, VALUES))


def converted(read, path, cause, norb, given):
    with pytest.raises(ValueError, match=cause) as refusal:
        read(path, norb=norb if given else None)
    exec(str(refusal.value).splitlines()[-1].strip(), {} if given else {"NORB": norb})
    (new,) = set(path.parent.iterdir()) - {path}
    return read(new, norb=norb)


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        gzip.compress(LINES.encode()),
        f"# 5 strings of N2\nalpha\n\n{LINES}\n".replace("\n", "\r\n").encode("utf-16"),
        "".join(f'"{value}", 0.{value}\n' for value in VALUES).encode("utf-8-sig"),
        "".join(f"{value} 1\n" for value in VALUES).encode(),
        json.dumps(VALUES).encode(),
        f"# 5 strings\n{np.array(VALUES)}".encode(),
        json.dumps(VALUES, indent=1).encode(),
        " ".join(map(str, VALUES)).encode(),
        "\n".join(map(hex, VALUES)).encode(),
        "".join(f"{value:.18e}\n" for value in VALUES).encode(),
    ],
)
def test_strings_as_numbers(tmp_path, content, given):
    (path := tmp_path / "Ada's strings").write_bytes(content)
    found = converted(read_strings, path, "line .*number, but a text file", 6, given)
    assert found == [f"{value:06b}" for value in VALUES]


def test_determinants_as_numbers(tmp_path):
    (path := tmp_path / "dets").write_text(f"{3 << 70 | 4}\n{5 << 70 | 1 << 69}\n")
    alpha, beta = converted(read_determinants, path, "decimal", 70, False)
    assert (alpha.tolist(), beta.tolist()) == ([4, 1 << 69], [3, 5])


def test_row_numbers_are_no_strings(tmp_path):
    (tmp_path / "s").write_text("2 0011\n4 0101\n8 1001\n")
    assert read_strings(tmp_path / "s") == ["0011", "0101", "1001"]


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("held", [[1 << 69, 2], [f"{1 << 69:b}", 2], {1 << 69, 2}])
def test_pickled_strings(tmp_path, held, given):
    np.save(path := tmp_path / "s.npy", np.array(held, object))
    found = converted(read_strings, path, "pickled.*trust", 70, given)
    assert sorted(int(text, 2) for text in found) == [2, 1 << 69]


@pytest.mark.parametrize("arrange", [np.asarray, np.transpose])
def test_pickled_determinants(tmp_path, arrange):
    pair = [[1 << 69, 2, 1], [3, 5, 6]]
    np.save(path := tmp_path / "d.npy", arrange(np.array(pair, object)))
    found = converted(read_determinants, path, "pickled", 70, True)
    assert [spin.tolist() for spin in found] == pair


@pytest.mark.parametrize("held", [{"0101": np.int64(2), "0110": 1}, ["0101", "0110", "0101"]])
def test_counts_saved_by_numpy(tmp_path, held):
    np.save(path := tmp_path / "c.npy", held)
    assert converted(read_counts, path, "NumPy file", 2, True) == {"0101": 2, "0110": 1}
