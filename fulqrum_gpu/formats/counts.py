"""Measured samples: reading Qiskit counts, and choosing half strings from them."""

import contextlib
import logging
import math
import numbers
import re
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.conversions import counts_in_array
from fulqrum_gpu.formats.counts_text import EXPECTED, line_of, parse, read_limited
from fulqrum_gpu.formats.files import (
    NPY_MAGIC,
    FilePath,
    LineError,
    as_text,
    open_input,
    quoted,
    starts_with,
)
from fulqrum_gpu.formats.samples import BitArray, batches, count_shots
from fulqrum_gpu.model.checks import checked_nelec, checked_norb, is_integer
from fulqrum_gpu.model.words import WORD_BITS, text_fault

_log = logging.getLogger("fulqrum_gpu")

_HEXADECIMAL = re.compile(r"0x[0-9a-f]+", re.I)
_DECIMAL = re.compile(r"0|[1-9][0-9]{0,80}")


def strings_from_counts(
    counts: object,
    norb: int,
    nelec: Any,
    *,
    max_strings: int | None = None,
    merge_spins: bool = False,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the (alpha, beta) halves of the samples that have the right electron counts.

    Args:
        counts: a dict with a count or a probability for each sample, a list of shots, or Qiskit's
            BitArray; one of these under a register's name, as in a sampler's result; or a list of
            them, which are summed. A sample is text of 2 * norb bits, beta on the left and alpha
            on the right, or the same as an integer or as '0x...'.
        norb: the number of spatial orbitals.
        nelec: (n_alpha, n_beta). A sample is kept only if both of its halves match.
        max_strings: keep this many of each spin, by their summed counts.
        merge_spins: pool the halves into one list that serves both spins.

    Returns:
        Integer arrays (int64, or Python ints from 64 orbitals), the most frequent string first
        and ties ascending.
    """
    norb, nelec = _checked(norb, nelec)
    if max_strings is not None and not (is_integer(max_strings) and max_strings > 0):
        raise ValueError(f"max_strings must be a positive integer, not {max_strings!r}")
    if merge_spins and nelec[0] != nelec[1]:
        raise ValueError(f"merge_spins (--merge-spins) needs equal electron counts, not {nelec}")

    alpha: defaultdict[int, float] = defaultdict(float)
    beta = alpha if merge_spins else defaultdict(float)
    for alpha_half, beta_half, weight in _kept_samples(counts, norb, nelec):
        alpha[alpha_half] += weight
        beta[beta_half] += weight
    return _most_frequent(alpha, max_strings, norb), _most_frequent(beta, max_strings, norb)


def determinants_from_counts(
    counts: object, norb: int, nelec: tuple[int, int]
) -> tuple[list[int], list[int]]:
    """Return the alpha and the beta half of each sample that has the right electron counts."""
    alpha, beta, _ = zip(*_kept_samples(counts, *_checked(norb, nelec)), strict=True)
    return list(alpha), list(beta)


def _checked(norb: int, nelec: object) -> tuple[int, tuple[int, int]]:
    norb = checked_norb(norb)
    if nelec is None:
        raise ValueError("choosing among samples needs the electron counts: nelec (--nelec NA,NB)")
    return norb, checked_nelec(nelec, norb)


def _kept_samples(
    counts: object, norb: int, nelec: tuple[int, int]
) -> list[tuple[int, int, float]]:
    """The alpha half, the beta half and the weight of those with the right electron counts."""
    totals = _totals(counts, 2 * norb)
    samples, kept, dropped = [], [], []
    for sample, weight in totals.items():
        beta_half, alpha_half = divmod(sample, 1 << norb)
        if (alpha_half.bit_count(), beta_half.bit_count()) != nelec:
            dropped.append(weight)
        elif weight:
            kept.append(weight)
            samples.append((alpha_half, beta_half, weight))
    if not kept:
        raise ValueError(
            f"none of the {len(totals)} distinct samples has {nelec[0]} alpha electrons in its "
            f"right half and {nelec[1]} beta electrons in its left; check nelec (--nelec)"
        )
    _log.info(
        "samples: kept %.12g (%d distinct); dropped %.12g (%d distinct) with wrong electron counts",
        *(sum(kept), len(kept), sum(dropped), len(dropped)),
    )
    if sum(dropped) > sum(kept):
        warnings.warn(
            f"dropped {_percentage(sum(dropped), sum(kept))} of the samples and kept "
            f"{sum(kept):,.12g}: the others do not have {nelec[0]} alpha electrons in the right "
            f"half and {nelec[1]} beta electrons in the left. If noise explains that, "
            "configuration recovery can use them: fulqrum-gpu sqd --fcidump FILE --counts FILE. If "
            "not, check the bit order and nelec (--nelec)",
            stacklevel=3,
        )
    return samples


def _totals(counts: object, width: int) -> dict[int, float]:
    """The summed weight of each sample."""
    totals: defaultdict[int, float] = defaultdict(float)
    for batch in batches(counts):
        if isinstance(batch, BitArray):
            for sample, shots in count_shots(batch, width):
                totals[sample] += shots
        else:
            for key, count in batch:
                totals[sample_bits(key, width)] += _weight(key, count)
    return totals


def _percentage(most: float, rest: float) -> str:
    """The share of `most`, with enough digits to show that there is a rest."""
    for digits in range(1, 7):
        if (shown := round(100 * most / (most + rest), digits)) < 100:
            return f"{shown:.{digits}f}%"
    return "over 99.999999%"


def read_counts(path: FilePath, *, norb: int | None = None) -> dict[str, float]:
    """Read counts as JSON or printed Python, in the forms that `strings_from_counts` takes.

    The file may also have one shot a line. With `norb`, a sample that is not 2 * norb bits wide is
    refused with its line, and samples may be decimal integers, which are returned as bits.
    """
    width = None if norb is None else 2 * checked_norb(norb)
    with open_input(path) as stream:
        if starts_with(stream, NPY_MAGIC):
            raise counts_in_array(path)
        with as_text(stream) as reader:
            return _counts_in_text(read_limited(reader), width)


def _counts_in_text(text: str, width: int | None) -> dict[str, float]:
    data = parse(text)
    found = [*batches(data)] if isinstance(data, list) else []
    lists = [batch for batch in found if not isinstance(batch, BitArray)]
    decimal = width is not None and _are_decimal([str(k) for b in lists for k, _ in b], width)
    counts: dict[str, float] = {}
    for pairs in lists:
        seen = set()
        for written, count in pairs:
            key = f"{int(str(written)):0{width}b}" if decimal else written
            try:
                if not isinstance(key, str):
                    raise ValueError(f"the sample {key!r} is not in quotes")
                if key in seen:
                    raise ValueError(f"the sample {quoted(key)} is listed twice")
                seen.add(key)
                if width is None and not _HEXADECIMAL.fullmatch(key.strip()):
                    width = len(_digits(key))
                if width is not None:
                    sample_bits(key, width)
                counts[key] = counts.get(key, 0) + _weight(key, count)
            except ValueError as error:
                raise LineError(line_of(written, text), str(error)) from None
    if not counts:
        raise LineError(1, f"no samples found; {EXPECTED}")
    return counts


def _are_decimal(keys: list[str], width: int) -> bool:
    """Keys of only 0 and 1 could be bits that lost their quotes or their leading zeros."""
    fit = all(_DECIMAL.fullmatch(key) and not int(key) >> width for key in keys)
    return fit and any(key.strip("01") for key in keys)


def _digits(key: str) -> str:
    """Drop the blanks that Qiskit puts between registers."""
    return "".join(key.split()).removeprefix("0b")


def _fault(key: str, width: int) -> str:
    words, digits = key.split(), _digits(key)
    if len(words) == 2 and width in map(len, words):
        return f"{quoted(key)} has a number beside its bits; {EXPECTED}"
    if len(digits) == 2 * width:
        return f"{quoted(key)} has {len(digits)} digits, but {width // 2} orbitals need {width}"
    return text_fault(digits, width)


def sample_bits(key: Any, width: int) -> int:
    if isinstance(key, str) and not _HEXADECIMAL.fullmatch(key.strip()):
        digits = _digits(key)
        if not digits or len(digits) != width or digits.strip("01"):
            raise ValueError(f"bad sample (both spins, beta first): {_fault(key, width)}")
        return int(digits, 2)
    value = int(key, 16) if isinstance(key, str) else key
    if not is_integer(value) or value < 0 or int(value) >> width:
        raise ValueError(f"the sample {quoted(str(key))} is not a string of {width} bits")
    return int(value)


def _weight(key: Any, count: Any) -> float:
    weight = math.nan
    if isinstance(count, numbers.Real | str) and not isinstance(count, bool):
        with contextlib.suppress(ValueError, OverflowError):
            weight = float(count)
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"the count of {quoted(str(key))} must be a finite number, 0 or more, "
            f"not {quoted(str(count))}"
        )
    return weight


def _most_frequent(weights: dict[int, float], limit: int | None, norb: int) -> NDArray[Any]:
    ranked = sorted(weights, key=lambda string: (-weights[string], string))[:limit]
    return np.array(ranked, np.int64 if norb < WORD_BITS else object)
