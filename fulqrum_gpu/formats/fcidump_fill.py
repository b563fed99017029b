"""Filling integral arrays from FCIDUMP entries, and judging their permutational symmetry.

Entries are assigned, never summed. Those that symmetry makes equal must agree.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.fcidump_body import Entries
from fulqrum_gpu.formats.files import LineError
from fulqrum_gpu.model.integrals import (
    FROM_PHYSICISTS,
    Floats,
    coulomb_dominates,
    pair_count,
    pair_indices,
)

# Programs that compute an integral twice print values that agree only this well.
REPEAT_TOLERANCE = 1e-6

_Keys = NDArray[np.int32]
_Clash = tuple[int, int]


def fill_constant(core: Entries) -> float:
    """Return the constant. Lines of zeros beside it are separators."""
    core = core.where(core.values != 0)
    table, clash = _assign(np.zeros(len(core), np.int32), core.values, 1)
    if clash:
        raise _clash_error(core, clash, "repeats of the constant disagree")
    return float(table[0])


def fill_h1(entries: Entries, norb: int) -> Floats:
    """Return the symmetric (norb, norb) matrix, from entries in either triangle."""
    index = pair_indices(norb, 8)
    p, q = entries.indices[:2] - 1
    table, clash = _assign(index[p, q], entries.values, pair_count(norb, 8))
    if clash:
        repeat = p[clash[0]] == p[clash[1]]
        cause = "repeats disagree" if repeat else "not Hermitian: h[p,q] and h[q,p] disagree"
        raise _clash_error(entries, clash, cause)
    return table[index]


def fill_eri(entries: Entries, norb: int, symmetry: int | None, *, same_spin: bool) -> Floats:
    """Return a block of (pq|rs), packed unless `symmetry` is 4.

    With `symmetry` None it is 8-fold, unless the entries show signs of being only 4-fold.
    """
    orbitals = entries.indices.astype(np.int32) - 1
    if symmetry == 4:
        return _fill_fourfold(entries, orbitals, norb, same_spin)
    table, clash = _assign_eightfold(entries, orbitals, norb, same_spin)
    signs = np.zeros(len(entries), bool)
    if symmetry is None and not clash:
        signs = _fourfold_signs(entries, orbitals, norb, same_spin)
    if (clash or signs.any()) and _is_physicists(entries, orbitals, norb, same_spin):
        cause = (
            "the integrals are in physicists' order <pq|rs>: only so do they have 8-fold "
            f"symmetry. {FROM_PHYSICISTS}"
        )
        raise LineError(entries.lines[max(clash) if clash else signs.argmax()], cause)
    if clash:
        _assign_fourfold(entries, orbitals, norb, same_spin)
        raise _clash_error(
            entries,
            clash,
            "(pq|rs) and (qp|rs) disagree, so the integrals lack 8-fold symmetry; if they are in "
            "chemists' order, not physicists', and 4-fold, pass --symmetry 4 (symmetry=4)",
        )
    entries.refuse(
        signs,
        "ambiguous symmetry: the file looks 4-fold. Pass --symmetry 4 (symmetry=4) if an "
        "absent (qp|rs) is zero, or --symmetry 8 if it equals a (pq|rs) such as",
    )
    return table


def _assign_eightfold(
    entries: Entries, orbitals: _Keys, norb: int, same_spin: bool
) -> tuple[Floats, _Clash | None]:
    side = pair_count(norb, 8)
    pq, rs = _unordered(*orbitals[:2]), _unordered(*orbitals[2:])
    size = side * (side + 1) // 2 if same_spin else side * side
    return _assign(_pair_keys(pq, rs, norb, same_spin), entries.values, size)


def _pair_keys(pq: _Keys, rs: _Keys, norb: int, same_spin: bool) -> _Keys:
    return _unordered(pq, rs) if same_spin else np.asarray(pq * pair_count(norb, 8) + rs)


def _is_physicists(entries: Entries, orbitals: _Keys, norb: int, same_spin: bool) -> bool:
    """Tell whether the entries would be 8-fold beyond doubt with their middle indices swapped."""
    swapped = orbitals[[0, 2, 1, 3]]
    table, clash = _assign_eightfold(entries, swapped, norb, same_spin)
    if clash or _fourfold_signs(entries, swapped, norb, same_spin).any():
        return False
    pq = pair_indices(norb, 8)
    pp, qq = np.meshgrid(pq.diagonal(), pq.diagonal())
    coulomb, exchange = (table[_pair_keys(*k, norb, same_spin)] for k in ((pp, qq), (pq, pq)))
    return coulomb_dominates(coulomb, exchange)


def looks_eightfold(entries: Entries) -> bool:
    """Tell whether pairs keep to one triangle and (pq|pq) is there, so that (pq|qp) never is."""
    p, q, r, s = entries.indices
    return _keeps_to_a_triangle(entries.indices) and bool(((p != q) & (p == r) & (q == s)).any())


def _keeps_to_a_triangle(orbitals: NDArray[Any]) -> bool:
    p, q, r, s = orbitals
    return bool(((p >= q) & (r >= s)).all() or ((p <= q) & (r <= s)).all())


def _fill_fourfold(entries: Entries, orbitals: _Keys, norb: int, same_spin: bool) -> Floats:
    values = _assign_fourfold(entries, orbitals, norb, same_spin)
    eri = np.zeros(norb**4)
    for keys in _images(orbitals, norb, same_spin):
        eri[keys] = values
    return eri


def _assign_fourfold(entries: Entries, orbitals: _Keys, norb: int, same_spin: bool) -> Floats:
    """Return the entries' values, made equal where (pq|rs) = (rs|pq) = (qp|sr) demands it."""
    images = _images(orbitals, norb, same_spin)
    keys = np.minimum.reduce(images)
    table, clash = _assign(keys, entries.values, norb**4)
    if clash:
        repeat = any(image[clash[0]] == images[0][clash[1]] for image in images[::2])
        cause = "repeats disagree" if repeat else "not Hermitian: (pq|rs) and (qp|sr) disagree"
        raise _clash_error(entries, clash, cause)
    return table[keys]


def _fourfold_signs(
    entries: Entries, orbitals: _Keys, norb: int, same_spin: bool
) -> NDArray[np.bool_]:
    """Select the entries whose absent partner (qp|rs) may be zero, not implied.

    Only a lone entry is in doubt: one with p != q and r != s and no partner in the file. An 8-fold
    writer leaves partners out because it keeps to a triangle, so its entries have p - q and r - s
    of one sign, and its exchange integrals read (pq|pq). Complex orbitals have (pq|qp) instead.
    """
    p, q, r, s = orbitals
    no_signs = np.zeros(len(entries), bool)
    if _keeps_to_a_triangle(orbitals):
        return no_signs
    listed = np.zeros(norb**4, bool)
    images = _images(orbitals, norb, same_spin)
    listed[images[0]] = True

    def any_listed(keys: list[_Keys]) -> NDArray[Any]:
        return np.asarray(np.any([listed[image] for image in keys], axis=0))

    sizeable = np.abs(entries.values) > REPEAT_TOLERANCE
    in_doubt = (p != q) & (r != s) & sizeable
    lone = in_doubt & ~any_listed(_images(orbitals[[1, 0, 2, 3]], norb, same_spin))
    if any_listed(images[1::2])[lone].all():
        return lone  # The writer spells out (qp|sr) every time, yet never (qp|rs).
    aligned = (p > q) == (r > s)
    if aligned[lone].all() or (lone & (p == r) & (q == s)).any():
        return no_signs
    # One pair reversed throughout is a convention, unless the integrals also lack every (pp|rs),
    # as they do when each orbital has a momentum of its own.
    if (lone & ~aligned)[in_doubt].all() and (sizeable & ((p == q) != (r == s))).any():
        return no_signs
    return lone & ~aligned


def _images(orbitals: _Keys, norb: int, same_spin: bool) -> list[_Keys]:
    """Return the flat positions of (pq|rs), (qp|sr) and, within one spin, (rs|pq), (sr|qp)."""
    p, q, r, s = orbitals
    orders = [(p, q, r, s), (q, p, s, r), (r, s, p, q), (s, r, q, p)][: 4 if same_spin else 2]
    return [((a * norb + b) * norb + c) * norb + d for a, b, c, d in orders]


def _unordered(first: _Keys, second: _Keys) -> _Keys:
    high = np.maximum(first, second)
    return np.asarray((high * (high + 1) >> 1) + np.minimum(first, second))


def _assign(keys: _Keys, values: Floats, size: int) -> tuple[Floats, _Clash | None]:
    """Return table[keys] = values, and two rows that share a key but disagree, if any do."""
    table = np.zeros(size)
    table[keys] = values
    with np.errstate(over="ignore"):
        overwritten = np.abs(table[keys] - values) > REPEAT_TOLERANCE
    if not overwritten.any():
        return table, None
    row = int(np.argmax(overwritten))
    return table, (row, int(np.argmax((keys == keys[row]) & (values == table[keys[row]]))))


def _clash_error(entries: Entries, clash: _Clash, cause: str) -> LineError:
    first, second = sorted(clash)
    values = (
        f"{entries.values[second]} here, {entries.values[first]} on line {entries.lines[first]}"
    )
    return LineError(entries.lines[second], f"{values}: {cause}")
