import json
import logging
from collections import Counter, defaultdict

import numpy as np
import pytest

from fulqrum_gpu.formats.counts import read_counts, strings_from_counts

pytestmark = pytest.mark.filterwarnings("ignore:dropped")

# Alpha, on the right: 5 has 7, 3 has 6, 6 has 1. Beta: 6 has 9, 3 has 5.
COUNTS = {"110011": 6, "011101": 4, "110101": 3, "011110": 1, "111011": 50, "011001": 20}


def halves(counts=COUNTS, norb=3, nelec=(2, 2), **options):
    return [half.tolist() for half in strings_from_counts(counts, norb, nelec, **options)]


def test_the_most_frequent_valid_halves_come_first(caplog):
    with caplog.at_level(logging.INFO, "fulqrum_gpu"):
        assert halves() == [[5, 3, 6], [6, 3]]
    assert "kept 14 (4 distinct); dropped 70 (2 distinct)" in caplog.text
    assert halves(max_strings=1) == [[5], [6]]
    assert halves(merge_spins=True, max_strings=2) == [[3, 6], [3, 6]]
    assert halves(nelec=(1, 2)) == [[1], [3]]
    assert halves({"110110": 1, "011011": 1, "101101": 0}) == [[3, 6], [3, 6]]


@pytest.mark.parametrize(
    "spell", [lambda k: int(k, 2), lambda k: hex(int(k, 2)), lambda k: f"{k[:3]} {k[3:]}"]
)
def test_other_keys_and_probabilities(spell):
    assert halves({spell(key): count / 84 for key, count in COUNTS.items()}) == halves()


def test_wide_samples_stay_exact():
    alpha, beta = 1 << 127 | 1, 1 << 64
    assert halves({f"{beta:0128b}{alpha:0128b}": 1}, 128, (2, 1)) == [[alpha], [beta]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nelec": None}, "--nelec"),
        ({"nelec": (3, 3)}, "none of the 6.*--nelec"),
        ({"nelec": (1, 2), "merge_spins": True}, "equal electron counts"),
        ({"max_strings": 0}, "positive"),
        ({"norb": 4}, "wrong width"),
        ({"counts": "011011"}, "must map"),
        ({"counts": {64: 1}}, "6 bits"),
        ({"counts": {"011011": -1}}, "0 or more"),
        ({"counts": {"011011": float("nan")}}, "finite"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ValueError, match=cause):
        halves(**options)


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(COUNTS).encode(),
        json.dumps(COUNTS, indent=2).encode("utf-16"),
        repr(Counter(COUNTS)).encode(),
        repr(defaultdict(int, COUNTS)).encode(),
        repr({np.str_(key): np.int64(count) for key, count in COUNTS.items()}).encode(),
        json.dumps([COUNTS]).encode("utf-8-sig"),
        json.dumps({"shots": 84, "counts": COUNTS}).encode(),
        json.dumps({key: str(count) for key, count in COUNTS.items()}).encode(),
        ("// note\n" + repr(COUNTS).replace("}", ",}")).encode(),
    ],
)
def test_files(tmp_path, content):
    (tmp_path / "counts.json").write_bytes(content)
    assert read_counts(tmp_path / "counts.json") == COUNTS


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ('"11011": 1}', "leading zeros"),
        ('"011021": 1}', "other than 0 and 1"),
        ('"011011": 2}', "twice"),
        ('"011101": null}', "finite number"),
        ("110011: 1}", "not in quotes"),
        ('"011101"', "not JSON"),
    ],
)
def test_bad_files_name_the_line(tmp_path, second, cause):
    (tmp_path / "counts.json").write_text('{"011011": 1,\n' + second)
    with pytest.raises(ValueError, match=f"counts.json, line 2: .*{cause}"):
        read_counts(tmp_path / "counts.json", norb=3)


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_files_with_integer_keys(tmp_path, write):
    path = tmp_path / "counts.json"
    path.write_text(write({int(key, 2): count for key, count in COUNTS.items()}))
    assert read_counts(path, norb=3) == COUNTS
    path.write_text(write({11: 1, 10: 2}))  # or bits without their leading zeros
    with pytest.raises(ValueError, match="line 1"):
        read_counts(path, norb=3)


@pytest.mark.filterwarnings("error")
def test_dropping_most_samples_warns():
    with pytest.warns(UserWarning, match="dropped 83.3% of the samples.*fulqrum-gpu sqd"):
        halves()
    halves({"011011": 5, "111011": 4})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0101 100\n0110 7\n", "has a number beside its bits; expected JSON"),
        ('{"01010101": 3}', "has 8 digits, but 2 orbitals need 4$"),
    ],
)
def test_a_sample_of_another_width_names_the_cause(tmp_path, text, cause):
    (tmp_path / "counts").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_counts(tmp_path / "counts", norb=2)
