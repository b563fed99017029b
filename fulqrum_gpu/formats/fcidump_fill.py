"""Filling integral arrays from FCIDUMP entries, and judging their permutational symmetry.

Of entries that symmetry makes equal, the last counts. If any in the file differ by more than a
printed value's rounding, but no more than a transformation's, all are averaged.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.formats.fcidump_body import Entries
from fulqrum_gpu.formats.fcidump_repeats import (
    REPEAT_TOLERANCE,
    Assigned,
    Keys,
    assign,
    widest_spread,
)
from fulqrum_gpu.formats.fcidump_spins import Terms
from fulqrum_gpu.formats.files import LineError
from fulqrum_gpu.model.integrals import (
    CONTRAST,
    FROM_PHYSICISTS,
    Floats,
    Rounding,
    coulomb_dominates,
    pair_count,
    pair_indices,
)

_NOT_8_FOLD = (
    "(pq|rs) and (qp|rs) disagree, so the integrals lack 8-fold symmetry; if they are in "
    "chemists' order, not physicists', and 4-fold, pass --symmetry 4 (symmetry=4)"
)
_IF_ROUNDING = ". If this is rounding in a file with no 4-fold repeats, --symmetry 8 averages it"


@dataclass(frozen=True)
class _Filling:
    """How one pass over the entries fills the arrays, and the rounding that it met."""

    norb: int
    symmetry: int | None
    average: bool
    rounding: Rounding = field(default_factory=Rounding)

    def note(self, assigned: Assigned, entries: Entries) -> None:
        if assigned.gap:
            first, second = entries.lines[list(assigned.rows)]
            what = f"entries that symmetry makes equal, as on lines {first} and {second},"
            self.rounding.add(assigned.gap, what)


def fill_integrals(
    terms: Terms, symmetry: int | None
) -> tuple[list[Floats], list[Floats], Rounding]:
    """Return the blocks of h1 and of (pq|rs), which are packed unless `symmetry` is 4.

    With `symmetry` None they are 8-fold, unless the entries show signs of being only 4-fold.
    """
    for average in (False, True):
        filling = _Filling(terms.norb, symmetry, average)
        h1 = [_fill_h1(entries, filling) for entries in terms.one]
        eri = [_fill_eri(entries, filling, block != 1) for block, entries in enumerate(terms.two)]
        if not filling.rounding.gap:
            break
    return h1, eri, filling.rounding


def fill_constant(core: Entries) -> float:
    """Return the constant. Lines of zeros beside it are separators."""
    core = core.where(core.values != 0)
    assigned = assign(np.zeros(len(core), np.int32), core.values, 1)
    if assigned.gap:
        raise assigned.error(core, "repeats of the constant disagree")
    return float(assigned.table[0])


def _fill_h1(entries: Entries, filling: _Filling) -> Floats:
    """Return the symmetric (norb, norb) matrix, from entries in either triangle."""
    index, size = pair_indices(filling.norb, 8), pair_count(filling.norb, 8)
    p, q = entries.indices[:2] - 1
    assigned = assign(index[p, q], entries.values, size, average=filling.average)
    if assigned.clash:
        repeat = p[assigned.rows[0]] == p[assigned.rows[1]]
        cause = "repeats disagree" if repeat else "not Hermitian: h[p,q] and h[q,p] disagree"
        raise assigned.error(entries, cause)
    filling.note(assigned, entries)
    return assigned.table[index]


def _fill_eri(entries: Entries, filling: _Filling, same_spin: bool) -> Floats:
    norb, orbitals = filling.norb, entries.indices.astype(np.int32) - 1
    if filling.symmetry == 4:
        return _fill_fourfold(entries, orbitals, filling, same_spin)
    assigned = _assign_eightfold(entries, orbitals, norb, same_spin, filling.average)
    clash = assigned.clash or not _is_rounding(assigned.gap, entries, orbitals, filling, same_spin)
    signs = np.zeros(len(entries), bool)
    if filling.symmetry is None and not clash:
        signs = _fourfold_signs(entries, orbitals, norb, same_spin)
    if (clash or signs.any()) and _is_physicists(entries, orbitals, norb, same_spin):
        cause = (
            "the integrals are in physicists' order <pq|rs>: only so do they have 8-fold "
            f"symmetry. {FROM_PHYSICISTS}"
        )
        raise LineError(entries.lines[assigned.rows[1] if clash else signs.argmax()], cause)
    if clash:
        _assign_fourfold(entries, orbitals, filling, same_spin)
        may_be_rounding = filling.symmetry is None and not assigned.clash
        raise assigned.error(entries, _NOT_8_FOLD + (_IF_ROUNDING if may_be_rounding else ""))
    entries.refuse(
        signs,
        "ambiguous symmetry: the file looks 4-fold. Pass --symmetry 4 (symmetry=4) if an "
        "absent (qp|rs) is zero, or --symmetry 8 if it equals a (pq|rs) such as",
    )
    filling.note(assigned, entries)
    return assigned.table


def _is_rounding(
    gap: float, entries: Entries, orbitals: Keys, filling: _Filling, same_spin: bool
) -> bool:
    """Tell rounding from weakly 4-fold integrals, which keep their own symmetry much better."""
    if not gap:
        return True
    images = np.minimum.reduce(_images(orbitals, filling.norb, same_spin))
    distinct, keys = np.unique(images, return_inverse=True)
    if len(distinct) == len(keys) and filling.symmetry == 8:
        filling.rounding.doubt = "if that is no rounding, pass --symmetry 4 (symmetry=4)"
        return True
    least = np.full(len(distinct), np.inf)
    return gap <= CONTRAST * widest_spread(keys.astype(np.int32), entries.values, least)[0]


def _assign_eightfold(
    entries: Entries, orbitals: Keys, norb: int, same_spin: bool, average: bool = False
) -> Assigned:
    side = pair_count(norb, 8)
    pq, rs = _unordered(*orbitals[:2]), _unordered(*orbitals[2:])
    size = side * (side + 1) // 2 if same_spin else side * side
    return assign(_pair_keys(pq, rs, norb, same_spin), entries.values, size, average=average)


def _pair_keys(pq: Keys, rs: Keys, norb: int, same_spin: bool) -> Keys:
    return _unordered(pq, rs) if same_spin else np.asarray(pq * pair_count(norb, 8) + rs)


def _is_physicists(entries: Entries, orbitals: Keys, norb: int, same_spin: bool) -> bool:
    """Tell whether the entries would be 8-fold beyond doubt with their middle indices swapped."""
    swapped = orbitals[[0, 2, 1, 3]]
    assigned = _assign_eightfold(entries, swapped, norb, same_spin)
    table = assigned.table
    if assigned.clash or _fourfold_signs(entries, swapped, norb, same_spin).any():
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


def _fill_fourfold(entries: Entries, orbitals: Keys, filling: _Filling, same_spin: bool) -> Floats:
    values = _assign_fourfold(entries, orbitals, filling, same_spin)
    eri = np.zeros(filling.norb**4)
    for keys in _images(orbitals, filling.norb, same_spin):
        eri[keys] = values
    return eri


def _assign_fourfold(
    entries: Entries, orbitals: Keys, filling: _Filling, same_spin: bool
) -> Floats:
    """Return the entries' values, made equal where (pq|rs) = (rs|pq) = (qp|sr) demands it."""
    images = _images(orbitals, filling.norb, same_spin)
    keys = np.minimum.reduce(images)
    assigned = assign(keys, entries.values, filling.norb**4, average=filling.average)
    if assigned.clash:
        first, second = assigned.rows
        repeat = any(image[first] == images[0][second] for image in images[::2])
        cause = "repeats disagree" if repeat else "not Hermitian: (pq|rs) and (qp|sr) disagree"
        raise assigned.error(entries, cause)
    filling.note(assigned, entries)
    return assigned.table[keys]


def _fourfold_signs(
    entries: Entries, orbitals: Keys, norb: int, same_spin: bool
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

    def any_listed(keys: list[Keys]) -> NDArray[Any]:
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


def _images(orbitals: Keys, norb: int, same_spin: bool) -> list[Keys]:
    """Return the flat positions of (pq|rs), (qp|sr) and, within one spin, (rs|pq), (sr|qp)."""
    p, q, r, s = orbitals
    orders = [(p, q, r, s), (q, p, s, r), (r, s, p, q), (s, r, q, p)][: 4 if same_spin else 2]
    return [((a * norb + b) * norb + c) * norb + d for a, b, c, d in orders]


def _unordered(first: Keys, second: Keys) -> Keys:
    high = np.maximum(first, second)
    return np.asarray((high * (high + 1) >> 1) + np.minimum(first, second))
