"""The molecular Hamiltonian as a checked, immutable value."""

import copy
import hashlib
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fulqrum_gpu.model.checks import checked_nelec, checked_norb, checked_symmetry
from fulqrum_gpu.model.integrals import (
    FROM_PHYSICISTS,
    Floats,
    Rounding,
    averaged,
    eri_shapes,
    largest_gap,
    nearly_equal,
    pair_indices,
    pair_matrix,
    real_array,
    require_integrals_fit,
    symmetric_h1,
)
from fulqrum_gpu.model.orbsym import SYMMETRY_THRESHOLD, Labels, largest_forbidden, scaled_threshold
from fulqrum_gpu.model.order import sign_of_physicists_order
from fulqrum_gpu.model.rotation import (
    checked_rotation,
    drop_forbidden,
    rotated_labels,
    rotated_matrix,
    rotated_pairs,
)

_BLOCKS = ("aa", "ab", "bb")


@dataclass(frozen=True, eq=False, init=False, repr=False)
class MolecularHamiltonian:
    """Real one- and two-electron integrals in chemists' order, and a constant.

    With spins x and y,
    ``H = constant + sum h^x[p,q] p_x^+ q_x + 1/2 sum (pq|rs)^xy p_x^+ r_y^+ s_y q_x``.

    Args:
        h1: (m, m), or the tuple (h_a, h_b).
        eri: (m, m, m, m), packed as PySCF's s4 or s8, or the tuple (aa, ab, bb) of such arrays.
            In ab, pq is alpha and rs is beta.
        constant: added to every energy.
        nelec: (n_alpha, n_beta), or their sum for the lowest spin projection. Full CI needs it,
            and strings that contradict it are refused.
        symmetry: 8 for real orbitals, or 4 if only (pq|rs) = (rs|pq) = (qp|sr) holds.

    Attributes:
        restricted: whether both spins have the same integrals.
        pair_index: (m, m) int32; p(p+1)/2 + q for p >= q and its mirror image with symmetry 8,
            p*m + q with symmetry 4.
        h1_spin: (h_a, h_b).
        eri_pairs: (aa, ab, bb), with ``(pq|rs) = M[pair_index[p, q], pair_index[r, s]]``.
        orbsym: a file's ORBSYM counted from 0, if it is not all alike and the integrals obey it;
            else None.

    The arrays are read-only, C-contiguous, exactly symmetrised copies; equal ones are one object.
    """

    norb: int
    nelec: tuple[int, int] | None
    constant: float
    symmetry: int
    restricted: bool
    pair_index: NDArray[np.int32]
    h1_spin: tuple[Floats, Floats]
    eri_pairs: tuple[Floats, Floats, Floats]
    _electrons: int | None = None  # their sum, where a file gives no valid split
    _file_orbsym: tuple[int, ...] | None = None  # ORBSYM as a file spells it, right or wrong

    def __init__(
        self, h1: Any, eri: Any, constant: Any = 0.0, *, nelec: Any = None, symmetry: int = 8
    ) -> None:
        symmetry = checked_symmetry(symmetry)
        of_h1, of_eri = Rounding(), Rounding()
        h_a, h_b = _one_electron(h1, of_h1)
        norb = len(h_a)
        nelec = None if nelec is None else checked_nelec(nelec, norb)
        scalar = real_array(constant, "the constant")
        if scalar.size != 1:
            raise ValueError(f"the constant must be one number, not of shape {scalar.shape}")
        aa, ab, bb = _two_electron(eri, norb, symmetry, of_eri)
        of_h1.report("", stacklevel=2)
        of_eri.report("", stacklevel=2)
        self.__setstate__(
            {
                "norb": norb,
                "nelec": nelec,
                "constant": scalar.item() + 0.0,
                "symmetry": symmetry,
                "restricted": h_a is h_b and aa is ab and aa is bb,
                "pair_index": pair_indices(norb, symmetry),
                "h1_spin": (h_a, h_b),
                "eri_pairs": (aa, ab, bb),
            }
        )
        if sign := sign_of_physicists_order(ab, self.pair_index):
            warnings.warn(
                f"the integrals look as if in physicists' order <pq|rs>, which would make every "
                f"energy wrong: {sign}. {FROM_PHYSICISTS}",
                stacklevel=2,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for array in (self.pair_index, *self.h1_spin, *self.eri_pairs):
            array.flags.writeable = False

    def __repr__(self) -> str:
        return (
            f"MolecularHamiltonian(norb={self.norb}, nelec={self.nelec}, constant={self.constant}, "
            f"symmetry={self.symmetry}, restricted={self.restricted})"
        )

    def eri_full(self, block: str = "ab") -> Floats:
        """Return (pq|rs) of the spin block "aa", "ab" or "bb" as a new (m, m, m, m) array."""
        if block not in _BLOCKS:
            raise ValueError(f"block must be one of {_BLOCKS}, not {block!r}")
        pairs = self.pair_index.ravel()
        matrix = self.eri_pairs[_BLOCKS.index(block)]
        return matrix[np.ix_(pairs, pairs)].reshape((self.norb,) * 4)

    @property
    def h1(self) -> Floats | tuple[Floats, Floats]:
        """h[p, q] as a new array; if unrestricted, (h_a, h_b)."""
        h_a, h_b = self.h1_spin
        return h_a.copy() if self.restricted else (h_a.copy(), h_b.copy())

    @property
    def eri(self) -> Floats | tuple[Floats, ...]:
        """(pq|rs) as a new (m, m, m, m) array; if unrestricted, (aa, ab, bb)."""
        return self.eri_full() if self.restricted else tuple(map(self.eri_full, _BLOCKS))

    def rotated(self, u: ArrayLike) -> Self:
        """Return it in new orbitals, which are the columns of the orthogonal (m, m) matrix `u`.

        Both spins are rotated alike: h1 becomes u.T @ h1 @ u. `orbsym` follows the orbitals, unless
        `u` mixes irreps.
        """
        matrix = checked_rotation(u, self.norb)
        require_integrals_fit(self.norb, self.symmetry)
        labels = self._file_orbsym and rotated_labels(self._file_orbsym, matrix)
        h1 = {id(h): rotated_matrix(h, matrix) for h in self.h1_spin}
        eri = {id(g): rotated_pairs(g, self.pair_index, matrix) for g in self._distinct_eri()}
        for key in {id(self.eri_pairs[0]), id(self.eri_pairs[2])}:
            eri[key] = averaged(eri[key], eri[key].T)
        if self.symmetry == 4:  # (pq|rs) = (qp|sr)
            mirror = np.ix_(*[self.pair_index.T.ravel()] * 2)
            eri = {key: averaged(g, g[mirror]) for key, g in eri.items()}
        if labels and (first := self._file_numbering(SYMMETRY_THRESHOLD)) is not None:
            # What the labels forbid is noise, and must not add up to more than the threshold.
            drop_forbidden(np.array(labels) - first, h1.values(), eri.values(), self.pair_index)
        other = object.__new__(type(self))
        kept = ("norb", "nelec", "constant", "symmetry", "restricted", "pair_index", "_electrons")
        other.__setstate__(
            {name: getattr(self, name) for name in kept}
            | {"h1_spin": tuple(h1[id(h)] for h in self.h1_spin), "_file_orbsym": labels}
            | {"eri_pairs": tuple(eri[id(g)] for g in self.eri_pairs)}
        )
        return other

    def digest(self) -> str:
        """Return the SHA-256, in hex, of the stored integrals, the constant and the symmetry."""
        if "_digest" not in vars(self):
            sha = hashlib.sha256(f"{self.norb} {self.symmetry} {self.constant.hex()}".encode())
            arrays = (*self.h1_spin, *self.eri_pairs)
            for array in (arrays[0], arrays[2]) if self.restricted else arrays:
                sha.update(array.astype("<f8", copy=False).data)
            vars(self)["_digest"] = sha.hexdigest()
        return str(vars(self)["_digest"])

    @cached_property
    def orbsym(self) -> Labels | None:
        return self._usable_orbsym(SYMMETRY_THRESHOLD)

    def _usable_orbsym(self, threshold: float) -> Labels | None:
        """`orbsym`, for any threshold."""
        first = self._file_numbering(threshold)
        if first is None:
            return None
        labels = np.array(self._file_orbsym, np.int64) - first
        labels.flags.writeable = False
        return labels

    def _file_numbering(self, threshold: float) -> int | None:
        """Where the file's ORBSYM counts from, if it is usable: 1 as Molpro's, or 0 as PySCF's."""
        if self._file_orbsym is None or len(set(self._file_orbsym)) == 1:
            return None
        labels, negligible = np.array(self._file_orbsym, np.int64), self._negligible(threshold)
        for first in (1, 0):
            if first <= labels.min() and self._forbidden(labels - first) <= negligible:
                return first
        return None

    def _distinct_eri(self) -> list[Floats]:
        return list({id(block): block for block in self.eri_pairs}.values())

    def _forbidden(self, orbsym: Labels) -> float:
        """The largest integral that these labels forbid."""
        return largest_forbidden(orbsym, self.h1_spin, self._distinct_eri(), self.pair_index)

    def _negligible(self, threshold: float) -> float:
        """The size up to which an integral does not count against a symmetry."""
        return scaled_threshold(threshold, (*self.h1_spin, *self._distinct_eri()))

    def _with_file_orbsym(self, labels: tuple[int, ...] | None) -> Self:
        """Return a copy that knows a file's ORBSYM."""
        other = copy.copy(self)
        vars(other).pop("orbsym", None)
        vars(other)["_file_orbsym"] = labels
        return other

    def _with_electrons(self, total: int) -> Self:
        """Return a copy that refuses strings with another sum of electrons."""
        other = copy.copy(self)
        vars(other)["_electrons"] = total
        return other

    def check_electrons(self, n_alpha: int, n_beta: int) -> None:
        """Raise ValueError if strings with these electron counts contradict `nelec`."""
        if self._electrons not in (None, n_alpha + n_beta):
            raise ValueError(
                f"the strings have {n_alpha} alpha and {n_beta} beta electrons, but the integrals' "
                f"file has NELEC={self._electrons}. An open shell needs beta strings of its own "
                f"(beta_strs, --beta-dets); if the strings are right, pass nelec=({n_alpha}, "
                f"{n_beta}) with the integrals (--nelec {n_alpha},{n_beta})"
            )
        if self.nelec is not None and self.nelec != (n_alpha, n_beta):
            raise ValueError(
                f"the strings have {n_alpha} alpha and {n_beta} beta electrons, but the integrals "
                f"are for nelec={self.nelec}; if the strings are right, pass "
                f"nelec=({n_alpha}, {n_beta}) with the integrals (--nelec {n_alpha},{n_beta})"
            )


def _one_electron(h1: Any, rounding: Rounding) -> tuple[Floats, Floats]:
    array = real_array(h1, "h1")
    if array.ndim < 2 or array.shape[:-2] not in ((), (2,)) or array.shape[-2] != array.shape[-1]:
        raise ValueError(f"h1 must be (m, m) or a pair of such, not of shape {array.shape}")
    checked_norb(array.shape[-1])
    if array.ndim == 2:
        both = symmetric_h1(array, "h1", rounding)
        return both, both
    h_a = symmetric_h1(array[0], "the alpha h1", rounding)
    h_b = symmetric_h1(array[1], "the beta h1", rounding)
    return h_a, h_a if np.array_equal(h_a, h_b) else h_b


def _two_electron(
    eri: Any, norb: int, symmetry: int, rounding: Rounding
) -> tuple[Floats, Floats, Floats]:
    if not _has_spin_blocks(eri, norb):
        every = pair_matrix(eri, norb, symmetry, "eri", rounding, same_spin=True)
        return every, every, every
    aa, ab, bb = (
        pair_matrix(block, norb, symmetry, f"eri block {name}", rounding, same_spin=name != "ab")
        for block, name in zip(eri, _BLOCKS, strict=True)
    )
    if not np.array_equal(aa, bb):
        return aa, ab, bb
    # An asymmetry of ab is physical, unless it is tiny or aa had as much from rounding.
    is_rounding = nearly_equal(ab, ab.T) or largest_gap(ab, ab.T) <= rounding.gap
    if is_rounding and np.array_equal(averaged(ab, ab.T), aa):
        return aa, aa, aa
    return aa, ab, aa


def _has_spin_blocks(eri: Any, norb: int) -> bool:
    is_sequence = isinstance(eri, tuple | list) or (isinstance(eri, np.ndarray) and eri.ndim > 1)
    return is_sequence and len(eri) == 3 and real_array(eri[0], "eri").shape in eri_shapes(norb)
