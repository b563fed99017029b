"""States that other programs hold as a matrix of amplitudes, such as the SQD addon's SCIState."""

import hashlib
from collections.abc import Iterator
from typing import Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from fulqrum_gpu.formats.chunks import Chunk
from fulqrum_gpu.methods.guess import Guess
from fulqrum_gpu.methods.placing import IMPURITY
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import real_array
from fulqrum_gpu.model.strings import StringSet, as_string_set, both_spins
from fulqrum_gpu.model.words import distinct_words, to_words
from fulqrum_gpu.parallel.distribution import Sign
from fulqrum_gpu.spaces.storage import CHUNK

_MEMBERS = ("amplitudes", "ci_strs_a", "ci_strs_b")


class HasAmplitudes(Protocol):
    """amplitudes[i, j] belongs to the strings ci_strs_a[i] and ci_strs_b[j]."""

    @property
    def amplitudes(self) -> ArrayLike: ...
    @property
    def ci_strs_a(self) -> ArrayLike: ...
    @property
    def ci_strs_b(self) -> ArrayLike: ...


def _strings(given: object, norb: int, name: str) -> tuple[StringSet, np.ndarray]:
    """The sorted set, and there the index of each given string."""
    words = to_words(given, norb, name, lambda position: f"{name} string at index {position}")
    if len(distinct_words(words, norb)) < len(words):
        raise ValueError(
            f"the state's {name} strings have repeats, so its amplitudes are ambiguous"
        )
    strings = as_string_set(words, norb, name=name)
    return strings, strings.find(words)


class MatrixState:
    """Such a state, checked against a Hamiltonian. Its strings may be in any order."""

    def __init__(self, state: object, hamiltonian: MolecularHamiltonian) -> None:
        if not all(hasattr(state, name) for name in _MEMBERS):
            held = (name for name in ("sci_state", "result") if hasattr(state, name))
            hint = "".join(f"; pass its {name}" for name in held)
            raise ValueError(
                "state must be a result of solve or load_result, or have amplitudes, ci_strs_a and "
                f"ci_strs_b; got a {type(state).__name__}{hint}"
            )
        given = cast(HasAmplitudes, state)
        alpha, self._alpha = _strings(given.ci_strs_a, hamiltonian.norb, "alpha")
        beta, self._beta = _strings(given.ci_strs_b, hamiltonian.norb, "beta")
        if getattr(state, "norb", hamiltonian.norb) != hamiltonian.norb:
            raise ValueError(
                f"the state has {getattr(state, 'norb', 0)} orbitals, but the integrals have "
                f"{hamiltonian.norb}"
            )
        hamiltonian.check_electrons(alpha.nelec, beta.nelec)
        self.strings = both_spins(alpha, beta)
        if np.iscomplexobj(given.amplitudes) and np.imag(given.amplitudes).any():
            raise ValueError("the state's amplitudes are complex; only real ones are supported")
        self._matrix = real_array(given.amplitudes, "the state's matrix of amplitudes")
        if self._matrix.shape != (len(alpha), len(beta)):
            raise ValueError(
                f"the state's amplitudes have the shape {self._matrix.shape}, but it has "
                f"{len(alpha)} alpha and {len(beta)} beta strings"
            )
        self._largest = max(self._matrix.max(), -self._matrix.min())
        if self._largest == 0:
            raise ValueError("the state's amplitudes are all zero")

    def _slabs(self) -> Iterator[slice]:
        """Of beta strings."""
        step = max(1, CHUNK // len(self._alpha))
        return (slice(first, first + step) for first in range(0, len(self._beta), step))

    def _chunks(self, _: int = 0) -> Iterator[Chunk]:
        for slab in self._slabs():
            rows, values = self._beta[slab], self._matrix[:, slab].T.ravel() / self._largest
            yield Chunk(rows, self._alpha, np.full(len(rows), len(self._alpha)), values, None)

    def as_guess(self) -> Guess:
        """Its one state, not normalised."""
        return Guess(self.strings, 1, self._chunks)

    def digest(self) -> str:
        """Of its amplitudes and their order."""
        sha = hashlib.sha256(self._alpha.tobytes() + self._beta.tobytes())
        for chunk in self._chunks():
            sha.update(chunk.values.data)
        return sha.hexdigest()

    def sign(self) -> Sign | None:
        """That of C = sign C^T, if it has one."""
        if self.strings[0] is not self.strings[1]:
            return None
        rows, columns = np.argsort(self._alpha)[self._beta], np.argsort(self._beta)[self._alpha]
        even = odd = 0.0
        for slab in self._slabs():
            plain = self._matrix[:, slab].T / self._largest
            mirrored = self._matrix[np.ix_(rows[slab], columns)] / self._largest
            even += np.square(plain + mirrored).sum()
            odd += np.square(plain - mirrored).sum()
        return 1 if odd <= IMPURITY * even else -1 if even <= IMPURITY * odd else None
