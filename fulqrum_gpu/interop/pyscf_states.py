"""What PySCF asks of a CI solver about a state that it has found."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pyscf import lib
from pyscf.fci import direct_spin1

from fulqrum_gpu.interop.active_space import ActiveSpace
from fulqrum_gpu.interop.pyscf_arguments import checked_strings, electron_counts
from fulqrum_gpu.interop.pyscf_gradients import warn_if_for_gradient
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.parallel.local import LocalComm


def _from_pyscf(name: str) -> Callable[..., Any]:
    def method(self: "StateMethods", *args: Any, **kwargs: Any) -> Any:
        if self._strings[0] is not None:
            raise ValueError(
                f"{name} needs the full CI space, but this solver was given strings. Natural "
                "orbitals (natorb), transition densities and second-order CASSCF are ruled out"
            )
        theirs = direct_spin1.FCISolver()
        theirs.spin = self.spin
        return getattr(theirs, name)(*args, **kwargs)

    method.__name__, method.__doc__ = name, f"PySCF's own {name}, on the CPU and the full space."
    return method


class StateMethods(lib.StreamObject):
    """Signatures and conventions are those of pyscf.fci.direct_spin1; `link_index` is not used."""

    spin: int | None = None

    def __init__(self, strings: tuple[Any, Any], options: dict[str, Any]) -> None:
        self._strings, self._options = strings, options
        self._kept: ActiveSpace | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "stdout"} | {"_kept": None}

    def close(self) -> None:
        """Free the operator; a later call builds it again."""
        if self._kept is not None:
            self._kept.engine.close()
        self._kept = None

    def _space(
        self, norb: int, nelec: Any, hamiltonian: MolecularHamiltonian | None = None
    ) -> ActiveSpace:
        counts, space = electron_counts(nelec, self.spin), self._kept
        if space is not None and not space.engine.closed:
            alpha, beta = space.engine.strings
            if (alpha.norb, alpha.nelec, beta.nelec) == (norb, *counts):
                return space
        if hamiltonian is None:  # no property of a state needs the integrals
            zeros = np.zeros((norb, norb)), np.zeros((norb * (norb + 1) // 2,) * 2)
            hamiltonian = MolecularHamiltonian(*zeros, nelec=counts)
        self.close()
        options = self._options
        if options.get("comm") is None:
            options = options | {"comm": LocalComm()}
        self._kept = ActiveSpace(hamiltonian, checked_strings(self._strings, norb, counts), options)
        return self._kept

    def make_rdm1(self, fcivec: Any, norb: int, nelec: Any, link_index: Any = None) -> np.ndarray:
        return self._space(norb, nelec).rdms(fcivec, 1, True)

    def make_rdm1s(self, fcivec: Any, norb: int, nelec: Any, link_index: Any = None) -> Any:
        return self._space(norb, nelec).rdms(fcivec, 1, False)

    def make_rdm12(
        self, fcivec: Any, norb: int, nelec: Any, link_index: Any = None, reorder: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        space = self._space(norb, nelec)
        if space.truncated:
            warn_if_for_gradient()
        one, two = space.rdms(fcivec, 2, True)
        return one, two if reorder else _unordered(one, two)

    def make_rdm12s(
        self, fcivec: Any, norb: int, nelec: Any, link_index: Any = None, reorder: bool = True
    ) -> Any:
        (a, b), (aa, ab, bb) = self._space(norb, nelec).rdms(fcivec, 2, False)
        return (a, b), (aa, ab, bb) if reorder else (_unordered(a, aa), ab, _unordered(b, bb))

    def make_rdm2(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return self.make_rdm12(*args, **kwargs)[1]

    def energy(
        self, h1e: Any, eri: Any, fcivec: Any, norb: int, nelec: Any, link_index: Any = None
    ) -> float:
        """<H> with no constant and no spin penalty; the vector is not normalised first."""
        hamiltonian = MolecularHamiltonian(h1e, eri)
        ones, twos = self._space(norb, nelec).rdms(fcivec, 2, False)
        total = sum(np.vdot(h1, one) for h1, one in zip(hamiltonian.h1_spin, ones, strict=True))
        for block, weight, two in zip(("aa", "ab", "bb"), (0.5, 1, 0.5), twos, strict=True):
            total += weight * np.vdot(hamiltonian.eri_full(block), two)
        return float(total)

    def spin_square(self, fcivec: Any, norb: int, nelec: Any) -> tuple[float, float]:
        """<S^2> and 2S + 1."""
        square = self._space(norb, nelec).spin_square(fcivec)
        return square, math.sqrt(4 * square + 1)

    def large_ci(
        self, fcivec: Any, norb: int, nelec: Any, tol: float = 0.1, return_strs: bool = True
    ) -> list[tuple[float, Any, Any]]:
        """(amplitude, alpha, beta) above `tol`, or the largest; strings or occupied orbitals."""
        space = self._space(norb, nelec)
        ci = space.matrix(fcivec)
        places = np.flatnonzero(abs(ci) > tol).tolist() or [int(abs(ci).argmax())]
        alpha, beta = (strings.to_ints() for strings in space.engine.strings)

        def shown(string: int) -> Any:
            held = [string >> p & 1 for p in range(norb)]
            return bin(string) if return_strs else np.flatnonzero(held)

        return [
            (ci[a, b], shown(int(alpha[a])), shown(int(beta[b])))
            for a, b in zip(*np.unravel_index(places, ci.shape), strict=True)
        ]

    transform_ci_for_orbital_rotation = _from_pyscf("transform_ci_for_orbital_rotation")
    trans_rdm1 = _from_pyscf("trans_rdm1")
    trans_rdm1s = _from_pyscf("trans_rdm1s")
    trans_rdm12 = _from_pyscf("trans_rdm12")
    trans_rdm12s = _from_pyscf("trans_rdm12s")
    make_rdm123 = _from_pyscf("make_rdm123")
    make_rdm123s = _from_pyscf("make_rdm123s")
    make_rdm1234 = _from_pyscf("make_rdm1234")
    make_rdm1234s = _from_pyscf("make_rdm1234s")
    contract_1e = _from_pyscf("contract_1e")
    absorb_h1e = _from_pyscf("absorb_h1e")
    contract_2e = _from_pyscf("contract_2e")
    contract_ss = _from_pyscf("contract_ss")
    gen_linkstr = _from_pyscf("gen_linkstr")
    make_hdiag = _from_pyscf("make_hdiag")


def _unordered(one: np.ndarray, two: np.ndarray) -> np.ndarray:
    """<p+ q r+ s> from <p+ r+ s q>."""
    return two + np.einsum("qr,sp->pqrs", np.eye(len(one)), one)
