import gzip
import io
import json

import numpy as np
import pytest

from fulqrum_gpu.formats.strings import read_strings
from fulqrum_gpu.model.strings import as_string_set

STRINGS = ["001011", "000111", "110001", "010101"]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, norb, name="sample"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_strings(tmp_path / name, norb=norb)

    return write_and_read


def each(pattern):
    return "".join(pattern.format(string) for string in STRINGS)


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize("norb", [6, None])
@pytest.mark.parametrize(
    "content",
    [
        each("{}\n"),
        each("  {} \r\n\r\n"),
        each("{}\r"),
        each("# note 010101\n{} ! note\n"),
        "Alpha strings of run 10\n-----\n" + each("{}\n"),
        "10 strings\n" + each("{}\n"),
        "string,weight\n" + each('"{}",0.25\n') + ",\n",
        each("'{}'\t-1.5e-3\n"),
        each("{};0,5\n"),
        each('="{}"\n'),
        each("0b{}\n"),
        each("- {}\n"),
        "weight,string\n" + each("0.5,{}\n"),
        each("1 {} 0.5\n"),
        each("|{}> (0.1+0.2j)\n"),
        each("{} 12\n").replace("12", "100000", 1),
        json.dumps(STRINGS),
        json.dumps(STRINGS, indent=1),
        each("{}\n").encode("utf-8-sig"),
        each("{}\n").encode("utf-16"),
        gzip.compress(each("{}\n").encode(), mtime=0),
    ],
)
def test_text(read, content, norb):
    assert read(content, norb) == STRINGS


@pytest.mark.parametrize("norb", [6, None])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# note\n000111\n\n0001110\n001011\n", "line 4: wrong width"),
        ("110001\n1011\n111\n", "line 2: .*leading zeros"),
        ("000111\n001111\n001011\n", "line 2: mixed electron counts"),
        ("0O0111\n001011\n", "line 1: .*other than 0 and 1"),
        ("1.1E+05\n001011\n", "line 1: .*other than 0 and 1"),
        ("000111\nwords\n001011\n", "line 2: .*other than 0 and 1"),
        ("000111 001011\n", "line 1: .*second string"),
        ("000111,110001\n001011,101001\n", "line 1: .*second string"),
        ("a 000111\n001011\n010011\n", "line 1"),
        ("# nothing\n", "no strings"),
        ("1" * 129, "line 1: .*(128|wrong width)"),
    ],
)
def test_bad_text(read, content, cause, norb):
    with pytest.raises(ValueError, match=f"sample.*{cause}"):
        read(content, norb)


@pytest.mark.parametrize("norb", [6, None])
def test_array_files(read, norb):
    values = [int(string, 2) for string in STRINGS]
    words = np.array([values, [0] * 4], np.uint64).T
    for array in (np.array(values), np.array(values)[:, None], np.array(STRINGS), words):
        assert as_string_set(read(npy(array), norb), 6).to_ints().tolist() == sorted(values)
    for array, cause in [([7.0], "float"), ([7, 3, 11], "index 1"), ([1 << 70], "pickled")]:
        with pytest.raises(ValueError, match=f"sample: .*{cause}"):
            read(npy(np.array(array)), norb)


def test_packed_files(read):
    data = bytes([0b10, 0b00000001, 0b00, 0b10000010])
    assert read(data, 10, "a.bin") == ["1000000001", "0010000010"]
    assert read(b"\x80" + bytes(14) + b"\x01", 128, "a.bin") == ["1" + "0" * 126 + "1"]
    for content, norb, cause in [
        (data, None, "norb"),
        (data[:3], 10, "whole number"),
        (data, 9, "orbital 9"),
        (b"", 10, "empty"),
    ]:
        with pytest.raises(ValueError, match=f"a.bin: .*{cause}"):
            read(content, norb, "a.bin")


@pytest.mark.parametrize("first", ["OOOO11", "OOOlll 0.5", "00 O1 11", "xxxx11"])
def test_a_title_that_may_be_a_string_warns(read, first):
    with pytest.warns(UserWarning, match="line 1: .*mistyped string"):
        read(f"{first}\n" + each("{}\n"), 6)


@pytest.mark.parametrize(
    "headings", [("# alpha", "# beta"), ("Beta:", "! ALPHA_strings"), ("", "[beta]")]
)
def test_sections_of_both_spins_are_refused(read, headings):
    with pytest.raises(ValueError, match=r"line 3: .*a file of its own"):
        read("{}\n000111\n{}\n001011\n".format(*headings), 6)


@pytest.mark.filterwarnings("error")
def test_other_mentions_of_spins_pass(read):
    text = "10 strings\n# alpha\n# beta\n000111 # alpha\n# beta singles\n001011\n# alpha: none\n"
    assert read(text, 6) == ["000111", "001011"]
