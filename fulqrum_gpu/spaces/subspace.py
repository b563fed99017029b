"""The product of alpha and beta strings, ordered so that symmetry makes blocks of it."""

from functools import cached_property

import numpy as np

from fulqrum_gpu.model.determinants import Space
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.parallel.distribution import Pattern, Sign
from fulqrum_gpu.spaces.groups import Groups, pattern_of
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.workers import Workers, runs

Strings = tuple[StringSet, StringSet]


class OrderedStrings:
    """One spin's strings by irrep, then the inner ones first, then ascending.

    A string's *position* is its number in this order, and its *index* that in ascending order.

    Attributes:
        order: position -> index.
        positions: index -> position.
        irreps: that of each group, ascending.
        groups: the positions of each irrep's strings.
        inner_groups: those of its inner strings.
    """

    def __init__(
        self, strings: StringSet, orbsym: Labels, workers: Workers, inner: np.ndarray | None
    ) -> None:
        self.strings = strings
        self._workers = workers
        irreps = string_irreps(strings.occupations(), orbsym)
        inner = np.ones(len(strings), bool) if inner is None else inner
        self.order = np.lexsort((~inner, irreps))
        self.positions = np.argsort(self.order)
        bounds = runs(irreps[self.order]).tolist()
        self.irreps: list[int] = irreps[self.order][bounds[:-1]].tolist()
        self.groups = tuple(map(range, bounds, bounds[1:]))
        counts = np.add.reduceat(inner[self.order], bounds[:-1], dtype=np.int64)
        self.inner_groups = tuple(g[:n] for g, n in zip(self.groups, counts, strict=True))

    def __len__(self) -> int:
        return len(self.strings)

    @cached_property
    def graph(self) -> StringGraph:
        """The links between them, by position."""
        return StringGraph(self.strings, self.order, self._workers)

    def grouped(self, *, inner: bool = False) -> Groups:
        """Its groups with their irreps."""
        return Groups(tuple(self.irreps), self.inner_groups if inner else self.groups)

    def find(self, others: StringSet) -> np.ndarray:
        """The position of each of the other strings, or -1."""
        index = self.strings.find(others.words)
        return np.where(index >= 0, self.positions[index], -1)


class Subspace:
    """All determinants of the given strings. It needs no integrals and no device.

    A vector is the matrix C[beta position, alpha position]. `inner` marks for each spin some of the
    strings, whose product is a smaller space that an operator can start from or end in.
    """

    def __init__(
        self,
        strings: Strings,
        orbsym: Labels | None,
        workers: Workers,
        inner: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.strings = strings
        self.norb = strings[0].norb
        self.nelec = strings[0].nelec, strings[1].nelec
        self.dimension = len(strings[0]) * len(strings[1])
        self.orbsym = np.zeros(self.norb, np.int64) if orbsym is None else orbsym
        inner_alpha, inner_beta = inner or (None, None)
        self.alpha = OrderedStrings(strings[0], self.orbsym, workers, inner_alpha)
        #: Whether the matrix has a transpose in the subspace.
        self.square = strings[0] is strings[1] and inner_alpha is inner_beta
        self.beta = self.alpha
        if not self.square:
            self.beta = OrderedStrings(strings[1], self.orbsym, workers, inner_beta)

    @property
    def graphs(self) -> tuple[StringGraph, StringGraph]:
        """Of alpha and of beta."""
        return self.alpha.graph, self.beta.graph

    @property
    def space(self) -> Space:
        """What it was made of."""
        return self.strings

    @property
    def packable(self) -> bool:
        """Whether a vector with C = sign C^T can be stored by half."""
        return self.square

    @property
    def irreps(self) -> list[int]:
        """Those that its determinants have, ascending."""
        return sorted({a ^ b for a in self.alpha.irreps for b in self.beta.irreps})

    def count(self, irrep: int | None, sign: Sign | None = None) -> int:
        """The numbers that a vector of this irrep and sign stores."""
        return self.pattern(irrep, sign).dimension

    def pattern(self, irrep: int | None, sign: Sign | None, *, inner: bool = False) -> Pattern:
        """The blocks of the states of one irrep; for None, the whole matrix as one block."""
        assert self.square or sign is None
        if irrep is None:
            assert not inner
            return Pattern((range(len(self.beta)),), (range(len(self.alpha)),), ((0, 0),), sign)
        rows, columns = (spin.grouped(inner=inner) for spin in (self.beta, self.alpha))
        return pattern_of(rows, columns, irrep, sign)
