"""Sorting the lines of an FCIDUMP file by kind and spin.

Unrestricted files come in three layouts:

- blocks aa, bb, ab, h_a, h_b, each closed by a line of zeros, then the constant (IUHF=1);
- spin orbitals, which NORB counts, alternating or in halves (UHF=.TRUE., or IGENERAL=1);
- indices 1 to NORB for alpha and NORB + 1 to 2 NORB for beta, with no flag.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.fcidump_body import NEGLIGIBLE, Entries
from fulqrum_gpu.formats.fcidump_header import Header
from fulqrum_gpu.formats.files import FilePath, LineError
from fulqrum_gpu.formats.spin_orbitals import MIXED_SPINS, alpha_orbitals, lie_apart
from fulqrum_gpu.model.checks import MAX_ORBITALS
from fulqrum_gpu.model.integrals import Floats

# The kind of a line is its number of nonzero indices. Kind 1, an orbital energy, is ignored.
_CORE, _ONE_ELECTRON, _TWO_ELECTRON = 0, 2, 4
_BLOCK_KINDS = (_TWO_ELECTRON,) * 3 + (_ONE_ELECTRON,) * 2

# In a marked file, two sets of orbitals count as spins unless they overlap less than this.
_APART = 0.8

_Kinds = NDArray[np.int8]


@dataclass(frozen=True)
class Terms:
    """Entries with indices 1 to `norb` over spatial orbitals.

    `one` is (h,) or (h_a, h_b), and `two` is (eri,) or (aa, ab, bb), with alpha first in ab.
    `interleaved` says how the file numbers its spin orbitals, and is None if it has none.
    """

    norb: int
    one: tuple[Entries, ...]
    two: tuple[Entries, ...]
    core: Entries
    interleaved: bool | None = None


def split_terms(body: Entries, header: Header, path: FilePath) -> Terms:
    """Check the indices and find the layout."""
    kinds = _kinds(body)
    beyond = (body.indices > header.norb).any(axis=0)
    out_of_range = f"index out of range for NORB={header.norb}"
    if header.iuhf or _has_separators(body, kinds):
        body.refuse(beyond, out_of_range)
        return _from_blocks(body, kinds, header.norb)
    if beyond.any():
        terms = _from_doubled_indices(body, kinds, header)
        if terms is not None:
            return terms
        body.refuse(beyond, out_of_range)
    if header.uhf:
        return _from_uhf(body, kinds, header, path)
    if (
        header.general
        and header.fits_spin_orbitals
        and (terms := _from_general(body, kinds, header))
    ):
        return terms
    one, two, core = (body.where(kinds == kind) for kind in (_ONE_ELECTRON, _TWO_ELECTRON, _CORE))
    return Terms(header.norb, (one,), (two,), core)


def _kinds(body: Entries) -> _Kinds:
    body.refuse((body.indices < 0).any(axis=0), "index out of range: it is negative")
    used = body.indices > 0
    kinds: _Kinds = used.sum(axis=0, dtype=np.int8)
    body.refuse(
        (used[1:] & ~used[:-1]).any(axis=0) | (kinds == 3),
        "index out of range: orbitals count from 1, in 'i j k l', 'i j 0 0' or 'i 0 0 0'",
    )
    return kinds


def _has_separators(body: Entries, kinds: _Kinds) -> bool:
    rows = np.flatnonzero(kinds == _CORE)[: len(_BLOCK_KINDS)]
    return (
        len(rows) == len(_BLOCK_KINDS)
        and not body.values[rows].any()
        and bool((kinds[rows[1] : rows[2]] == _TWO_ELECTRON).any())
    )


def _from_blocks(body: Entries, kinds: _Kinds, norb: int) -> Terms:
    layout = "the blocks aa, bb, ab, h_a and h_b, each closed by a line '0.0 0 0 0 0'"
    is_core = kinds == _CORE
    if np.count_nonzero(is_core) < len(_BLOCK_KINDS):
        raise LineError(body.lines[-1], f"the file is cut short, or lacks IUHF's layout: {layout}")
    block = np.cumsum(is_core) - is_core
    closed = block < len(_BLOCK_KINDS)
    expected = np.array([*_BLOCK_KINDS, _CORE])[block.clip(max=len(_BLOCK_KINDS))]
    body.refuse(
        ((kinds >= _ONE_ELECTRON) & (kinds != expected)) | (is_core & closed & (body.values != 0)),
        f"this line is out of place among {layout}",
    )
    aa, bb, ab, h_a, h_b = (
        body.where((block == number) & (kinds == kind)) for number, kind in enumerate(_BLOCK_KINDS)
    )
    return Terms(norb, (h_a, h_b), (aa, ab, bb), body.where(is_core & ~closed))


def _from_uhf(body: Entries, kinds: _Kinds, header: Header, path: FilePath) -> Terms:
    """The mark stands for alternating spins, so halves are taken only where those do not fit."""
    if header.norb % 2:
        raise ValueError(f"with UHF true, NORB counts spin orbitals and cannot be {header.norb}")
    readings = _readings(body, kinds, header.norb // 2)
    if not readings:
        raise _mixing_error(body, kinds, header, "UHF is true")
    if max(readings, key=_on_site_repulsion) is not readings[0]:
        warnings.warn(
            f"{path}: UHF is true, so odd indices were read as alpha and even ones as beta, but "
            "the integrals suggest that all alpha orbitals come first. If so, replace UHF by "
            "IGENERAL=1",
            stacklevel=5,
        )
    return readings[0]


def _from_general(body: Entries, kinds: _Kinds, header: Header) -> Terms | None:
    """Return None unless the integrals are those of spin orbitals, which the mark leaves open."""
    readings = _readings(body, kinds, header.norb // 2)
    if header.norb > MAX_ORBITALS:
        if not readings:
            raise _mixing_error(body, kinds, header, f"NORB={header.norb} must count spin orbitals")
    elif readings:
        coulomb = _coulomb(body.where(kinds == _TWO_ELECTRON), header.norb)
        readings = [
            terms
            for terms in readings
            if not lie_apart(coulomb, alpha_orbitals(header.norb, bool(terms.interleaved)), _APART)
        ]
    return max(readings, key=_on_site_repulsion, default=None)


def _readings(body: Entries, kinds: _Kinds, norb: int) -> list[Terms]:
    """Read the entries in each numbering with which no spin flips, the alternating one first."""
    both = (_from_spin_orbitals(body, kinds, norb, interleaved=flag) for flag in (True, False))
    return [terms for terms in both if terms is not None]


def _coulomb(two: Entries, norb: int) -> Floats:
    """Return the matrix (pp|qq)."""
    found = two.where((two.indices[0] == two.indices[1]) & (two.indices[2] == two.indices[3]))
    p, q = found.indices[::2] - 1
    coulomb = np.zeros((norb, norb))
    coulomb[p, q] = coulomb[q, p] = found.values
    return coulomb


def _on_site_repulsion(terms: Terms) -> float:
    """Opposite spins repel most within one orbital, so this is greatest in the right numbering."""
    return float(np.abs(_coulomb(terms.two[1], terms.norb).diagonal()).sum())


def _mixing_error(body: Entries, kinds: _Kinds, header: Header, reason: str) -> LineError:
    """Name the first flip in the numbering that has fewer."""
    numberings = (body.indices % 2 == 0, body.indices > header.norb // 2)
    flips = min((_flips_spin(body, kinds, beta) for beta in numberings), key=np.count_nonzero)
    return LineError(
        body.lines[np.argmax(flips)],
        f"{reason}, but neither alternating spins nor halves fit, and this would flip a spin. "
        f"{MIXED_SPINS}",
    )


def _from_doubled_indices(body: Entries, kinds: _Kinds, header: Header) -> Terms | None:
    """Read indices up to 2 NORB as spin orbitals, unless they look more like a mistake."""
    if body.indices.max() != 2 * header.norb:
        return None
    for interleaved in (header.uhf, not header.uhf):
        terms = _from_spin_orbitals(body, kinds, header.norb, interleaved=interleaved)
        if terms is not None:
            h_a, h_b, aa, ab, bb = (len(entries) > 0 for entries in (*terms.one, *terms.two))
            if ab and aa == bb and h_a == h_b:
                return terms
    return None


def _from_spin_orbitals(
    body: Entries, kinds: _Kinds, norb: int, *, interleaved: bool
) -> Terms | None:
    """Return None if some integral would flip a spin with this numbering."""
    beta = body.indices % 2 == 0 if interleaved else body.indices > norb
    if _flips_spin(body, kinds, beta).any():
        return None
    indices = (body.indices + 1) // 2 if interleaved else body.indices - beta * np.int16(norb)
    beta_first = (kinds == _TWO_ELECTRON) & beta[0] & ~beta[2]
    indices = np.where(beta_first, indices[[2, 3, 0, 1]], indices).astype(np.int16)
    spatial = Entries(body.values, indices, body.lines)
    one = (kinds == _ONE_ELECTRON) & (beta[0] == beta[1])
    two = (kinds == _TWO_ELECTRON) & (beta[0] == beta[1]) & (beta[2] == beta[3])
    beta_pairs = beta[0].astype(np.int8) + beta[2]
    return Terms(
        norb,
        (spatial.where(one & ~beta[0]), spatial.where(one & beta[0])),
        tuple(spatial.where(two & (beta_pairs == count)) for count in range(3)),
        body.where(kinds == _CORE),
        interleaved,
    )


def _flips_spin(body: Entries, kinds: _Kinds, beta: NDArray[np.bool_]) -> NDArray[np.bool_]:
    flips = (kinds >= _ONE_ELECTRON) & ((beta[0] != beta[1]) | (beta[2] != beta[3]))
    return np.asarray(flips & (np.abs(body.values) > NEGLIGIBLE))
