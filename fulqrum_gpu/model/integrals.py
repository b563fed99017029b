"""Checking integrals and bringing them to one layout: a matrix over orbital pairs."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fulqrum_gpu.model.memory import require_host_bytes

Floats = NDArray[np.float64]

_log = logging.getLogger("fulqrum_gpu")

# Elements count as equal within this share of the largest one, plus the floor.
RELATIVE_TOLERANCE = 1e-7
TOLERANCE_FLOOR = 1e-12
# A transformation leaves an asymmetry that grows as 1 / s^2 with the least eigenvalue s of the
# overlap: up to 1e-5 at s = 1e-6, where PySCF starts to drop orbitals, and 4e-4 at s = 1e-7.
HARMLESS_ROUNDING = 1e-5
LARGEST_ROUNDING = 5e-4
# A few roundings to float32, as a share of the largest element.
SINGLE_PRECISION = 1e-6
# Rounding breaks all symmetries alike. One that holds this many times better is no accident.
CONTRAST = 10
# Squares and sums of such values stay finite.
LARGEST_VALUE = 1e100
# A pair matrix and the temporaries that checking it takes.
WORKING_COPIES = 4

FROM_PHYSICISTS = (
    "Chemists' order (pq|rs) is needed: swap the second and third index on each two-electron line "
    "of a file, or pass eri.transpose(0, 2, 1, 3)"
)
_NOT_HERMITIAN = "so it is not Hermitian"
_NOT_8_FOLD = (
    "so the integrals lack 8-fold symmetry. If they are in chemists' order and have only the "
    "4-fold symmetry (pq|rs) = (rs|pq) = (qp|sr), pass symmetry=4 (--symmetry 4)"
)


@dataclass
class Rounding:
    """The largest asymmetry that was put down to rounding, and the elements that had it."""

    gap: float = 0.0
    what: str = ""
    doubt: str = ""  # why it may be no rounding, however small

    def add(self, gap: float, what: str) -> None:
        if gap > self.gap:
            self.gap, self.what = gap, what

    def report(self, prefix: str, stacklevel: int) -> None:
        """Log the asymmetry, or warn if it can matter; `stacklevel` counts from the caller."""
        note = f"{prefix}{self.what} differ by up to {self.gap:.2g}, and were averaged"
        if self.doubt:
            warnings.warn(f"{note}; {self.doubt}", stacklevel=stacklevel + 1)
        elif self.gap > HARMLESS_ROUNDING:
            warnings.warn(
                f"{note}. Energies may be off by as much if these orbitals are occupied; such "
                "rounding comes from a nearly dependent basis, or from single precision",
                stacklevel=stacklevel + 1,
            )
        elif self.gap:
            _log.info("%s as rounding", note)


def largest_rounding(values: Floats) -> float:
    """Return how far rounding can set apart those of `values` that symmetry makes equal."""
    scale = _scale(values)
    return max(LARGEST_ROUNDING * min(scale, 1.0), SINGLE_PRECISION * scale) + TOLERANCE_FLOOR


def pair_count(norb: int, symmetry: int) -> int:
    """Return the side of a pair matrix."""
    return norb * (norb + 1) // 2 if symmetry == 8 else norb * norb


def pair_indices(norb: int, symmetry: int) -> NDArray[np.int32]:
    """Return [p, q] -> p(p+1)/2 + q for p >= q and its mirror (symmetry 8), or p*norb + q (4)."""
    p, q = np.indices((norb, norb), np.int32)
    if symmetry == 4:
        return np.asarray(p * norb + q, np.int32)
    high, low = np.maximum(p, q), np.minimum(p, q)
    return np.asarray(high * (high + 1) // 2 + low, np.int32)


def eri_shapes(norb: int) -> list[tuple[int, ...]]:
    """Return the accepted shapes: three unpacked ones, two of PySCF's s4, and its s8."""
    n4, n8 = pair_count(norb, 4), pair_count(norb, 8)
    return [(norb,) * 4, (n4, n4), (n4 * n4,), (n8, n8), (n8 * n8,), (n8 * (n8 + 1) // 2,)]


def require_integrals_fit(norb: int, symmetry: int) -> None:
    """Raise ValueError if there is no room to build one pair matrix."""
    needed = WORKING_COPIES * 8 * pair_count(norb, symmetry) ** 2
    require_host_bytes(needed, f"the integrals of {norb} orbitals")


def real_array(values: Any, name: str) -> Floats:
    """Return finite, real float64 values; the result may share memory with the argument."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "iufc":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has non-finite values (NaN or infinity)")
    if array.size and max(float(array.real.max()), -float(array.real.min())) > LARGEST_VALUE:
        raise ValueError(f"{name} has values too large to compute with (over {LARGEST_VALUE:g})")
    if array.dtype.kind == "c" and np.abs(array.imag).max(initial=0) > TOLERANCE_FLOOR:
        raise ValueError(f"{name} is complex; complex integrals are not supported")
    return np.asarray(array.real, np.float64)


def nearly_equal(first: Floats, second: Floats) -> bool:
    """Tell whether two arrays agree so well that their difference is not worth a note."""
    return largest_gap(first, second) <= _tolerance(first)


def is_physicists(eri: Floats) -> bool:
    """Tell whether a 4-index array has real orbitals' symmetry only if it is read as <pq|rs>."""
    swapped = eri.transpose(0, 2, 1, 3)
    if not coulomb_dominates(np.einsum("ppqq->pq", swapped), np.einsum("pqpq->pq", swapped)):
        return False
    noise = _gap_within_pairs(swapped)
    if noise > largest_rounding(eri):
        return False
    return _gap_within_pairs(eri) > max(_tolerance(eri), CONTRAST * noise)


def symmetry_of(eri: Floats) -> int:
    """Return 8 if (pq|rs) and (qp|rs) of a 4-index array differ by rounding at most, else 4."""
    noise = min(CONTRAST * _fourfold_gap(eri, same_spin=False), largest_rounding(eri))
    return 8 if _gap_within_pairs(eri) <= max(noise, TOLERANCE_FLOOR) else 4


def coulomb_dominates(coulomb: Floats, exchange: Floats) -> bool:
    """Tell whether some (pp|qq) exceeds its (pq|pq), after a swap of the middle indices.

    A contact interaction of complex orbitals, as in Hubbard's model in momentum space, is also
    8-fold after the swap, but never passes this test.
    """
    margin = largest_rounding(exchange)
    return bool((np.abs(coulomb) > np.abs(exchange) + margin).any())


def _gap_within_pairs(eri: Floats) -> float:
    """Compare (pq|rs) with (qp|rs) and (pq|sr), slice by slice to need no second array."""
    return max(
        largest_gap(eri[p], image)
        for p in range(len(eri))
        for image in (eri[:, p], eri[p].transpose(0, 2, 1))
    )


def _fourfold_gap(eri: Floats, same_spin: bool) -> float:
    """Compare (pq|rs) with (qp|sr) and, within one spin, with (rs|pq)."""
    images = [eri.transpose(1, 0, 3, 2), eri.transpose(2, 3, 0, 1)][: 2 if same_spin else 1]
    return max(largest_gap(eri[p], image[p]) for p in range(len(eri)) for image in images)


def averaged(first: Floats, second: Floats) -> Floats:
    """Return the mean as a new C-contiguous array with no -0.0, which would change a digest."""
    mean: Floats = np.add(first, second, order="C")
    mean *= 0.5
    mean += 0.0
    return mean


def symmetric_h1(h1: Floats, name: str, rounding: Rounding) -> Floats:
    """Return an exactly symmetric copy of a square one-electron matrix."""
    return _symmetrised(h1, h1.T, f"{name}: h[p,q] and h[q,p]", _NOT_HERMITIAN, rounding)


def pair_matrix(
    eri: Any, norb: int, symmetry: int, name: str, rounding: Rounding, *, same_spin: bool
) -> Floats:
    """Return a new, exactly symmetrised M with (pq|rs) = M[index[p, q], index[r, s]].

    `index` is ``pair_indices(norb, symmetry)``. Only a `same_spin` block has (pq|rs) = (rs|pq).
    """
    require_integrals_fit(norb, symmetry)
    array = real_array(eri, name)
    shapes = eri_shapes(norb)
    if array.shape not in shapes:
        raise ValueError(
            f"{name} has shape {array.shape}, but the {norb} orbitals of h1 need {shapes[0]}, "
            f"{shapes[3]} (s4) or {shapes[5]} (s8)"
        )
    if array.size == norb**4:
        matrix = _from_unpacked(array.reshape(shapes[0]), symmetry, name, rounding, same_spin)
    else:
        matrix = _from_packed(array, norb, symmetry)
    if not same_spin:
        return matrix + 0.0
    what = f"{name}: (pq|rs) and (rs|pq)"
    return _symmetrised(matrix, matrix.T, what, "but must be equal", rounding)


def _from_unpacked(
    eri: Floats, symmetry: int, name: str, rounding: Rounding, same_spin: bool
) -> Floats:
    norb = len(eri)
    square = eri.reshape(norb * norb, norb * norb)
    if symmetry == 4:
        what = f"{name}: (pq|rs) and (qp|sr)"
        mean = _symmetrised(eri, eri.transpose(1, 0, 3, 2), what, _NOT_HERMITIAN, rounding)
        return mean.reshape(square.shape)
    if is_physicists(eri):
        raise ValueError(f"{name} is in physicists' order <pq|rs>. {FROM_PHYSICISTS}")
    p, q = np.tril_indices(norb)
    pq, qp = p * norb + q, q * norb + p
    what, found = f"{name}: (pq|rs), (qp|rs) and (pq|sr)", Rounding()
    left = _symmetrised(square[np.ix_(pq, pq)], square[np.ix_(qp, pq)], what, _NOT_8_FOLD, found)
    right = _symmetrised(square[np.ix_(pq, qp)], square[np.ix_(qp, qp)], what, _NOT_8_FOLD, found)
    mean = _symmetrised(left, right, what, _NOT_8_FOLD, found)
    if found.gap and found.gap > CONTRAST * _fourfold_gap(eri, same_spin):
        raise ValueError(
            f"{what} differ by up to {found.gap:.3g}. That is no rounding, which would break "
            f"(pq|rs) = (qp|sr) as much, {_NOT_8_FOLD}"
        )
    rounding.add(found.gap, what)
    return mean


def _from_packed(eri: Floats, norb: int, symmetry: int) -> Floats:
    side = pair_count(norb, 8)
    if eri.size == side * side:
        matrix = eri.reshape(side, side)
    else:
        matrix = np.empty((side, side))
        lower = np.tri(side, dtype=bool)
        matrix[lower] = matrix.T[lower] = eri
    if symmetry == 8:
        return matrix
    unordered = pair_indices(norb, 8).ravel()
    return matrix[np.ix_(unordered, unordered)]


def _symmetrised(
    first: Floats, second: Floats, what: str, verdict: str, rounding: Rounding
) -> Floats:
    gap = largest_gap(first, second)
    if gap > _tolerance(first):
        if gap > (limit := largest_rounding(first)):
            raise ValueError(
                f"{what} differ by up to {gap:.3g}, past the limit of {limit:.2g} for rounding, "
                f"{verdict}"
            )
        rounding.add(gap, what)
    return averaged(first, second)


def largest_gap(first: Floats, second: Floats) -> float:
    """Return the largest difference between two arrays' elements."""
    return _scale(first - second)


def _scale(values: Floats) -> float:
    return float(max(values.max(initial=0), -values.min(initial=0)))


def _tolerance(values: Floats) -> float:
    return RELATIVE_TOLERANCE * _scale(values) + TOLERANCE_FLOOR
