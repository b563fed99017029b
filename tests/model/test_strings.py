import itertools
import pickle

import numpy as np
import pytest

from fulqrum_gpu.model.spin_completion import spin_complete
from fulqrum_gpu.model.strings import all_strings, as_string_set

NORBS = [1, 7, 53, 63, 64, 65, 127, 128]


def some_strings(norb):
    """Distinct strings in random order; one of them occupies the highest orbital."""
    rng = np.random.default_rng(norb)
    nelec = (norb + 1) // 2
    orbitals = [rng.permutation(norb)[:nelec] for _ in range(20)] + [range(norb - nelec, norb)]
    return list(dict.fromkeys(sum(1 << int(p) for p in chosen) for chosen in orbitals))


def words_of(values):
    return np.array([[value % 2**64, value >> 64] for value in values], np.uint64)


@pytest.mark.parametrize("norb", NORBS)
def test_every_form_gives_the_same_sorted_set(norb):
    values = some_strings(norb)
    text = [f"{value:0{norb}b}" for value in values]
    forms = [values, set(values), iter(values), np.array(values, object), words_of(values)]
    forms += [text, np.array(text), np.array(text, "S"), np.asfortranarray(words_of(values))]
    forms += [np.array(values, np.uint64)] if norb <= 64 else []
    for form in forms:
        strings = as_string_set(form, norb)
        assert strings.to_ints().tolist() == sorted(values)
        assert strings.to_ints().dtype == (np.int64 if norb < 64 else object)
        assert (strings.norb, strings.nelec, len(strings)) == (norb, (norb + 1) // 2, len(values))
        assert strings.words.flags.c_contiguous
    assert as_string_set(strings, norb) is strings
    assert strings.occupations().tolist() == [
        [value >> p & 1 for p in range(norb)] for value in sorted(values)
    ]


@pytest.mark.parametrize("norb", NORBS)
def test_find(norb):
    values = sorted(some_strings(norb))
    held = values[::2]
    wanted = [*values, 0, 2**128 - 1, values[0] ^ 1 << 100]
    found = as_string_set(held, norb).find(words_of(wanted))
    assert found.tolist() == [held.index(value) if value in held else -1 for value in wanted]


def test_repeats_are_dropped_with_a_warning():
    with pytest.warns(UserWarning, match="1 repeated beta"):
        strings = as_string_set([21, 7, 38, 7], 6, name="beta")
    assert strings.same_as(as_string_set([7, 21, 38], 6))
    assert not strings.same_as(as_string_set([7, 21, 38], 7))


def test_words_are_a_read_only_copy_also_after_pickling():
    given = words_of([3, 5])
    strings = as_string_set(given, 3)
    given[0, 0] = 6
    for held in (strings, pickle.loads(pickle.dumps(strings))):
        assert held.to_ints().tolist() == [3, 5]
        assert not held.words.flags.writeable


@pytest.mark.parametrize(
    ("strs", "cause"),
    [
        ([3.0, 5.0], "float"),
        (np.array([3.0]), "float"),
        ([True], "bool"),
        (np.array([True]), "bool"),
        ([3, -5], "index 1.*negative"),
        (np.array([-3]), "negative"),
        ([3, 17], "index 1.*orbital 4"),
        (np.array([17]), "orbital 4"),
        ([1 << 200], "orbital 200"),
        (words_of([1 << 64]), "orbital 64"),
        (["0011", "101"], "index 1.*leading zeros"),
        (["00110011"], "both spins"),
        (["0021"], "other than 0 and 1"),
        (["0011", 5, None], "index 2: a string must be an integer or text"),
        ([5, 3, "011"], "index 2: wrong width"),
        (["0011", "0101", 17], "index 2: orbital 4"),
        ([7, 3, 5], "index 0.*mixed electron counts"),
        ([], "empty"),
        (np.array([]), "empty"),
        ("0011", "sequence"),
        (3, "sequence"),
        (np.ones((3, 2), np.int64), "shape"),
        (all_strings(5, 2), "for 5 orbitals"),
    ],
)
def test_bad_strings_are_refused(strs, cause):
    with pytest.raises(ValueError, match=cause):
        as_string_set(strs, 4)


@pytest.mark.parametrize(
    ("norb", "nelec"), [(1, 0), (1, 1), (6, 0), (6, 3), (6, 6), (66, 2), (128, 1), (128, 126)]
)
def test_all_strings(norb, nelec):
    subsets = itertools.combinations([1 << p for p in range(norb)], nelec)
    assert all_strings(norb, nelec).to_ints().tolist() == sorted(map(sum, subsets))


@pytest.mark.parametrize(
    ("norb", "nelec", "cause"), [(128, 64, "cannot fit"), (129, 1, "128"), (4, 5, "0 to 4")]
)
def test_all_strings_refuses_the_impossible(norb, nelec, cause):
    with pytest.raises(ValueError, match=cause):
        all_strings(norb, nelec)


def test_text_and_integers_in_one_list():
    mixed = [5, "0011", np.int64(6), b"1001"]
    for given in (mixed, np.array(mixed, object), iter(mixed)):
        assert as_string_set(given, 4).to_ints().tolist() == [3, 5, 6, 9]
    alpha, beta = spin_complete([1, "010"], [4, 2])
    assert [*zip(alpha, beta, strict=True)] == [(4, 1), (2, 2), (1, 4)]
