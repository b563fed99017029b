"""What PySCF asks of a CI solver about a state that it has found."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from pyscf import lib
from pyscf.fci import direct_spin1

from fulqrum_gpu.interop.active_space import ActiveSpace
from fulqrum_gpu.interop.pyscf_arguments import Nelec, checked_strings, electron_counts
from fulqrum_gpu.interop.pyscf_callers import called_by_user, needs_full_space
from fulqrum_gpu.interop.pyscf_gradients import warn_if_for_wrong_gradient
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operators.density import Matrices, summed_over_spins
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.options import Keywords

#: A determinant's string as PySCF shows it: in binary, or as its occupied orbitals.
Shown = str | np.ndarray


def _from_pyscf(name: str, *, reads_eri: bool = False) -> Callable[..., object]:
    def method(self: "StateMethods", *args: object, **kwargs: object) -> object:
        if self._truncated:
            raise needs_full_space(name)
        if reads_eri and self.symmetry != 8:
            raise ValueError(
                f"{called_by_user(name)} needs integrals of 8-fold symmetry, but this solver has "
                f"symmetry={self.symmetry}"
            )
        theirs = direct_spin1.FCISolver()
        theirs.spin = self.spin
        return getattr(theirs, name)(*args, **kwargs)

    method.__name__, method.__doc__ = name, f"PySCF's own {name}, on the CPU and the full space."
    return method


class StateMethods(lib.StreamObject):
    """Signatures and conventions are those of pyscf.fci.direct_spin1; `link_index` is not used."""

    spin: int | None = None
    symmetry: int = 8

    def __init__(self, strings: tuple[object, object], options: Keywords) -> None:
        self._strings, self._options = strings, options
        self._kept: ActiveSpace | None = None

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k != "stdout"} | {"_kept": None}

    def close(self) -> None:
        """Free the operator; a later call builds it again."""
        if self._kept is not None:
            self._kept.close()
        self._kept = None

    @property
    def _truncated(self) -> bool:
        """Whether it has strings, unless a call has shown that they are all there are."""
        return self._strings[0] is not None and (self._kept is None or self._kept.truncated)

    def _spin_penalty(self, counts: tuple[int, int]) -> tuple[float, float]:
        """The shift, which is 0 without `fix_spin_`, and the S^2 aimed for."""
        # fix_spin_ wraps contract_2e, which a solve does not call, and leaves these attributes.
        shift, spin_sq = getattr(self, "ss_penalty", 0), getattr(self, "ss_value", None)
        z = abs(counts[0] - counts[1]) / 2
        return shift, z * (z + 1) if spin_sq is None else spin_sq

    def _space(self, norb: int, nelec: Nelec) -> ActiveSpace:
        counts, space = electron_counts(nelec, self.spin), self._kept
        if space is not None and not space.runtime.closed:
            alpha, beta = space.strings
            if (alpha.norb, alpha.nelec, beta.nelec) == (norb, *counts):
                return space
        self.close()
        keywords = self._options.copy()
        if keywords.get("comm") is None:
            keywords["comm"] = LocalComm()
        self._kept = ActiveSpace(checked_strings(self._strings, norb, counts), keywords)
        return self._kept

    def make_rdm1(
        self, fcivec: ArrayLike, norb: int, nelec: Nelec, link_index: object = None
    ) -> np.ndarray:
        alpha, beta = self._space(norb, nelec).rdms(fcivec, 1)[0]
        return alpha + beta

    def make_rdm1s(
        self, fcivec: ArrayLike, norb: int, nelec: Nelec, link_index: object = None
    ) -> Matrices:
        return self._space(norb, nelec).rdms(fcivec, 1)[0]

    def make_rdm12(
        self,
        fcivec: ArrayLike,
        norb: int,
        nelec: Nelec,
        link_index: object = None,
        reorder: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        space = self._space(norb, nelec)
        if space.truncated:
            shift, spin_sq = self._spin_penalty(electron_counts(nelec, self.spin))
            warn_if_for_wrong_gradient(lambda: shift * abs(space.spin_square(fcivec) - spin_sq))
        ones, twos = space.rdms(fcivec, 2)
        one, two = ones[0] + ones[1], summed_over_spins(twos)
        return one, two if reorder else _unordered(one, two)

    def make_rdm12s(
        self,
        fcivec: ArrayLike,
        norb: int,
        nelec: Nelec,
        link_index: object = None,
        reorder: bool = True,
    ) -> tuple[Matrices, Matrices]:
        (a, b), (aa, ab, bb) = self._space(norb, nelec).rdms(fcivec, 2)
        return (a, b), (aa, ab, bb) if reorder else (_unordered(a, aa), ab, _unordered(b, bb))

    def make_rdm2(self, *args: object, **kwargs: object) -> np.ndarray:
        both: Callable[..., tuple[np.ndarray, np.ndarray]] = self.make_rdm12
        return both(*args, **kwargs)[1]

    def _transition(
        self,
        rank: int,
        /,
        cibra: ArrayLike,
        ciket: ArrayLike,
        norb: int,
        nelec: Nelec,
        link_index: object = None,
        reorder: bool = True,
    ) -> tuple[Matrices, Matrices]:
        """After `rank` come the arguments of the four methods below."""
        (a, b), twos = self._space(norb, nelec).transition_rdms(cibra, ciket, rank)
        if twos and not reorder:
            aa, ab, ba, bb = twos
            twos = _unordered(a, aa), ab, ba, _unordered(b, bb)
        return (a, b), twos

    def trans_rdm1(self, *args: object, **kwargs: object) -> np.ndarray:
        alpha, beta = self.trans_rdm1s(*args, **kwargs)
        return alpha + beta

    def trans_rdm1s(self, *args: object, **kwargs: object) -> Matrices:
        of_rank: Callable[..., tuple[Matrices, Matrices]] = self._transition
        return of_rank(1, *args, **kwargs)[0]

    def trans_rdm12(self, *args: object, **kwargs: object) -> tuple[np.ndarray, np.ndarray]:
        (a, b), (aa, ab, ba, bb) = self.trans_rdm12s(*args, **kwargs)
        return a + b, aa + ab + ba + bb

    def trans_rdm12s(self, *args: object, **kwargs: object) -> tuple[Matrices, Matrices]:
        of_rank: Callable[..., tuple[Matrices, Matrices]] = self._transition
        return of_rank(2, *args, **kwargs)

    def energy(
        self,
        h1e: ArrayLike,
        eri: ArrayLike,
        fcivec: ArrayLike,
        norb: int,
        nelec: Nelec,
        link_index: object = None,
    ) -> float:
        """<H> with no constant and no spin penalty; the vector is not normalised first."""
        hamiltonian = MolecularHamiltonian(h1e, eri, symmetry=self.symmetry)
        ones, twos = self._space(norb, nelec).rdms(fcivec, 2)
        total = sum(np.vdot(h1, one) for h1, one in zip(hamiltonian.h1_spin, ones, strict=True))
        for block, weight, two in zip(("aa", "ab", "bb"), (0.5, 1, 0.5), twos, strict=True):
            total += weight * np.vdot(hamiltonian.eri_full(block), two)
        return float(total)

    def spin_square(self, fcivec: ArrayLike, norb: int, nelec: Nelec) -> tuple[float, float]:
        """<S^2> and 2S + 1."""
        square = self._space(norb, nelec).spin_square(fcivec)
        return square, math.sqrt(4 * square + 1)

    def large_ci(
        self, fcivec: ArrayLike, norb: int, nelec: Nelec, tol: float = 0.1, return_strs: bool = True
    ) -> list[tuple[float, Shown, Shown]]:
        """(amplitude, alpha, beta) above `tol`, or the largest; strings or occupied orbitals."""
        space = self._space(norb, nelec)
        ci = space.matrix(fcivec)
        places = np.flatnonzero(abs(ci) > tol).tolist() or [int(abs(ci).argmax())]
        alpha, beta = (strings.to_ints() for strings in space.strings)

        def shown(string: int) -> Shown:
            held = [string >> p & 1 for p in range(norb)]
            return bin(string) if return_strs else np.flatnonzero(held)

        return [
            (ci[a, b], shown(int(alpha[a])), shown(int(beta[b])))
            for a, b in zip(*np.unravel_index(places, ci.shape), strict=True)
        ]

    transform_ci_for_orbital_rotation = _from_pyscf("transform_ci_for_orbital_rotation")
    make_rdm123 = _from_pyscf("make_rdm123")
    make_rdm123s = _from_pyscf("make_rdm123s")
    make_rdm1234 = _from_pyscf("make_rdm1234")
    make_rdm1234s = _from_pyscf("make_rdm1234s")
    contract_1e = _from_pyscf("contract_1e")
    absorb_h1e = _from_pyscf("absorb_h1e", reads_eri=True)
    contract_2e = _from_pyscf("contract_2e", reads_eri=True)
    contract_ss = _from_pyscf("contract_ss")
    gen_linkstr = _from_pyscf("gen_linkstr")
    make_hdiag = _from_pyscf("make_hdiag", reads_eri=True)


def _unordered(one: np.ndarray, two: np.ndarray) -> np.ndarray:
    """<p+ q r+ s> from <p+ r+ s q>."""
    return two + np.einsum("qr,sp->pqrs", np.eye(len(one)), one)
