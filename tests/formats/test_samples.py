"""Counts in all that holds them. The same shots must give the same strings."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from fulqrum_gpu.formats.counts import determinants_from_counts, read_counts, strings_from_counts

# Alpha, on the right: 5 has 7, 3 has 6, 6 has 1. Beta: 6 has 9, 3 has 5.
COUNTS = {"110011": 6, "011101": 4, "110101": 3, "011110": 1, "111011": 2}
HALVES = [[5, 3, 6], [6, 3]]
SHOTS = np.random.default_rng(0).permutation([*Counter(COUNTS).elements()]).tolist()
JOBS = [dict(Counter(SHOTS[:7])), {}, dict(Counter(SHOTS[7:]))]
PLAIN = [
    JOBS,
    SHOTS,
    [int(shot, 2) for shot in SHOTS],
    [hex(int(shot, 2)) for shot in SHOTS],
    [SHOTS[:3], SHOTS[3:]],
    {"meas": COUNTS},
    {"meas": SHOTS, "shots": 16, "backend": "fez"},
    {"counts": JOBS, "layout": [0, 1]},
    [{"meas": job} for job in JOBS],
]


def halves(counts, norb=3, nelec=(2, 2)):
    return [half.tolist() for half in strings_from_counts(counts, norb, nelec)]


@pytest.mark.parametrize("held", [*PLAIN, np.array(SHOTS), np.array(SHOTS).reshape(2, 8)])
def test_holders(held):
    assert halves(held) == HALVES
    pairs = sorted(zip(*determinants_from_counts(held, 3, (2, 2)), strict=True))
    assert pairs == [(3, 6), (5, 3), (5, 6), (6, 3)]


@pytest.mark.parametrize("write", [repr, json.dumps, lambda held: json.dumps(held, indent=1)])
@pytest.mark.parametrize("held", PLAIN)
def test_holders_in_files(tmp_path, held, write):
    (tmp_path / "counts").write_text(write(held))
    found = read_counts(tmp_path / "counts", norb=3)
    assert {f"{int(k, 16 if 'x' in k else 2):06b}": n for k, n in found.items()} == COUNTS


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(SHOTS),
        "# job 7: fez, today\n" + "".join(f"{shot}\r\n\r\n" for shot in SHOTS),
        f"```json\n{json.dumps(JOBS)}\n```\n",
        repr([Counter({np.str_(k): np.int64(n) for k, n in job.items()}) for job in JOBS[::2]]),
        repr({"meas": Counter(COUNTS)}),
        json.dumps(SHOTS).replace("]", ",]"),
    ],
)
def test_other_files(tmp_path, text):
    (tmp_path / "counts").write_text(text)
    assert read_counts(tmp_path / "counts") == COUNTS


def test_a_long_printed_dict_under_a_name(tmp_path):
    counts = {f"{sample:012b}": sample + 1 for sample in range(4096)}
    (tmp_path / "counts").write_text(repr({"meas": counts}))
    assert read_counts(tmp_path / "counts") == counts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("110011\n11001\n110011", "line 2: .*wrong width"),
        ('{"meas": ["110011",\n"110021"]}', "line 2: .*other than 0 and 1"),
        ('[{"110011": 1},\n{"011101": 1, "011101": 2}]', "line 2: .*twice"),
        ('{"a": {"011": 1}, "b": {"011": 1}}', "2 names"),
        ('{"meas": {"110011": 1}, "meas": {"011101": 1}}', "2 names"),
        ("[110011, 110101]", "not in quotes"),
        ("[{}, {}]", "no samples"),
        ("\n", "is empty"),
    ],
)
def test_bad_files(tmp_path, text, cause):
    (tmp_path / "counts").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_counts(tmp_path / "counts", norb=3)


def endless():
    held = []
    held.append(held)
    return held


@pytest.mark.parametrize(
    ("held", "cause"),
    [
        ({"alpha": {"011": 1}, "beta": {"011": 1}}, "2 names \\('alpha', 'beta'\\).*join_data"),
        ({"110011": [51]}, "count of '110011'"),
        ({"110011": 1, "meas": COUNTS}, "bad sample"),
        (list(COUNTS.items()), "dict\\(pairs\\)"),
        ([(51, 29), (53, 30)], "dict\\(pairs\\)"),
        (np.ones((4, 6), bool), "rows of bits"),
        ([51, 51.0], "not a float"),
        ([1, True], "not a bool"),
        (["110011", COUNTS], "not a dict"),
        ([], "none of the 0"),
        (endless(), "nested"),
        (SimpleNamespace(array=np.zeros((2, 1), np.uint8), num_bits=7), "7 bits.*slice_bits"),
    ],
)
def test_what_is_ambiguous_is_refused(held, cause):
    with pytest.raises(ValueError, match=cause):
        halves(held)


def test_qiskit_results():
    containers = pytest.importorskip("qiskit.primitives.containers")
    shots = containers.BitArray.from_samples(SHOTS, 6)
    result = containers.SamplerPubResult(containers.DataBin(meas=shots))
    with_junk = ~containers.BitArray(shots.array ^ np.uint8(63), 6)
    parts = [shots.slice_shots(range(5)), shots.slice_shots(range(5, 16))]
    shaped = containers.BitArray(shots.array.reshape(2, 4, 2, 1), 6).transpose()
    whole = containers.PrimitiveResult([result])
    for held in (shots, result.data, result, whole, with_junk, parts, shaped):
        assert halves(held) == HALVES

    alpha, beta = shots.slice_bits(range(3)), shots.slice_bits(range(3, 6))
    apart = containers.SamplerPubResult(containers.DataBin(alpha=alpha, beta=beta))
    with pytest.raises(ValueError, match="join_data"):
        halves(apart)
    assert halves(apart.join_data()) == HALVES


@pytest.mark.parametrize("norb", [4, 5, 32, 33, 128])
def test_packed_shots_of_any_width(norb):
    rng = np.random.default_rng(norb)
    values = [(1 << norb + int(b)) + (1 << int(a)) for a, b in rng.integers(norb, size=(99, 2))]
    octets = np.array([[*value.to_bytes(-(-norb // 4), "big")] for value in values], np.uint8)
    shots = SimpleNamespace(array=np.asfortranarray(octets), num_bits=2 * norb)
    assert halves(shots, norb, (1, 1)) == halves(Counter(values), norb, (1, 1))


@pytest.mark.parametrize(
    ("dropped", "shown"), [(2, "66.7%"), (999, "99.9%"), (99_999, "99.999%"), (1e30, "over 99.9")]
)
def test_the_share_of_dropped_shots_is_never_100(dropped, shown):
    with pytest.warns(UserWarning, match=f"dropped {shown}.* kept 1: .*fulqrum-gpu sqd"):
        halves({"110011": 1, "111111": dropped})
