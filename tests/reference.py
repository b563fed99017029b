"""A slow reference that shares nothing with the package: operators applied to integers."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import scipy.sparse


def ladder(string, *operators):
    """Apply (orbital, create) operators, rightmost first; give (string, sign)."""
    sign = 1
    for orbital, create in reversed(operators):
        if (string >> orbital & 1) == create:
            return None, 0
        sign *= (-1) ** (string >> orbital + 1).bit_count()
        string ^= 1 << orbital
    return string, sign


def one_body(strings, norb):
    """<I| p+ q |J> as a sparse (p q, I J) matrix."""
    pairs = itertools.product(range(norb), repeat=2)
    return _matrix(strings, [((p, 1), (q, 0)) for p, q in pairs])


def two_body(strings, norb):
    """<I| p+ r+ s q |J> as a sparse (p q r s, I J) matrix."""
    quads = itertools.product(range(norb), repeat=4)
    return _matrix(strings, [((p, 1), (r, 1), (s, 0), (q, 0)) for p, q, r, s in quads])


def _matrix(strings, products):
    index = {string: i for i, string in enumerate(strings)}
    entries = []
    for j, string in enumerate(strings):
        for row, operators in enumerate(products):
            if string >> operators[-1][0] & 1:
                result, sign = ladder(string, *operators)
                if result in index:
                    entries.append((sign, row, index[result] * len(strings) + j))
    signs, *places = np.array(entries, np.int64).reshape(-1, 3).T
    shape = len(products), len(strings) ** 2
    return scipy.sparse.csr_array((signs.astype(float), tuple(places)), shape)


@functools.lru_cache(maxsize=32)
def _operators(strings, norb):
    return one_body(strings, norb), two_body(strings, norb)


@dataclass
class Problem:
    """Integrals as (h_a, h_b) and (aa, ab, bb), with sorted integer strings."""

    h1: tuple
    eri: tuple
    constant: float
    alpha: list
    beta: list
    symmetry: int = 8

    def __post_init__(self):
        self.norb = len(self.h1[0])
        self.shape = (len(self.beta), len(self.alpha))
        self.size = self.shape[0] * self.shape[1]
        spins = [_operators(tuple(strings), self.norb) for strings in (self.alpha, self.beta)]
        self._one, self._two = zip(*spins, strict=True)

    def hamiltonian(self):
        from fulqrum_gpu import MolecularHamiltonian

        return MolecularHamiltonian(self.h1, self.eri, self.constant, symmetry=self.symmetry)

    def _mixed(self, weights):
        nb, na = self.shape
        matrix = self._one[1].T @ (self._one[0].T @ weights.reshape(self.norb**2, -1)).T
        return matrix.reshape(nb, nb, na, na).transpose(0, 2, 1, 3).reshape(self.size, -1)

    def dense(self):
        nb, na = self.shape
        same = [
            self._one[s].T @ self.h1[s].ravel() + self._two[s].T @ self.eri[2 * s].ravel() / 2
            for s in (0, 1)
        ]
        return (
            np.kron(np.eye(nb), same[0].reshape(na, na))
            + np.kron(same[1].reshape(nb, nb), np.eye(na))
            + self._mixed(self.eri[1])
            + self.constant * np.eye(self.size)
        )

    def spin_square(self):
        n_alpha, n_beta = self.alpha[0].bit_count(), self.beta[0].bit_count()
        z, one = (n_alpha - n_beta) / 2, np.eye(self.norb)
        flips = self._mixed(np.einsum("ps,qr->pqrs", one, one))
        return (z * (z + 1) + n_beta) * np.eye(self.size) - flips

    def rdms(self, vector):
        """((ga, gb), (Gaa, Gab, Gbb)) in the conventions of PySCF's make_rdm12s."""
        ones, (gaa, gab, _, gbb) = self.transition_rdms(vector, vector)
        return ones, (gaa, gab, gbb)

    def transition_rdms(self, bra, ket):
        """((ga, gb), (Gaa, Gab, Gba, Gbb)) in those of its trans_rdm12s."""
        left, right, m = bra.reshape(self.shape), ket.reshape(self.shape), self.norb
        overlaps = (left.T @ right).ravel(), (left @ right.T).ravel()
        ga, gb = ((self._one[s] @ overlaps[s]).reshape(m, m).T for s in (0, 1))
        gaa, gbb = ((self._two[s] @ overlaps[s]).reshape((m,) * 4) for s in (0, 1))
        pairs = np.einsum("ba,dc->acbd", left, right).reshape(len(self.alpha) ** 2, -1)
        gab = (self._one[1] @ (self._one[0] @ pairs).T).T.reshape((m,) * 4)
        return (ga, gb), (gaa, gab, gab.transpose(2, 3, 0, 1), gbb)


def random_strings(rng, norb, nelec, count=None):
    every = [sum(1 << p for p in c) for c in itertools.combinations(range(norb), nelec)]
    if count is not None and count < len(every):
        every = [every[i] for i in rng.choice(len(every), count, replace=False)]
    return sorted(every)


def random_integrals(rng, norb, kind="restricted", irreps=1):
    """(h1, eri) tuples; `kind` is restricted, unrestricted or fourfold."""
    labels = rng.integers(irreps, size=norb)
    pair = labels[:, None] ^ labels

    def one():
        h = rng.normal(size=(norb, norb))
        return (h + h.T) * (pair == 0) / 2

    def two(same_spin=True):
        g = rng.normal(size=(norb,) * 4) * (pair[:, :, None, None] == pair) / 8
        g = g + g.transpose(1, 0, 3, 2)
        if kind != "fourfold":
            g = g + g.transpose(1, 0, 2, 3)
        return g + g.transpose(2, 3, 0, 1) if same_spin else g

    if kind == "unrestricted":
        return (one(), one()), (two(), two(same_spin=False), two())
    return (one(),) * 2, (two(),) * 3


def random_problem(seed, norb, nelec, counts=(None, None), kind="restricted", irreps=1):
    rng = np.random.default_rng(seed)
    h1, eri = random_integrals(rng, norb, kind, irreps)
    alpha, beta = (random_strings(rng, norb, n, c) for n, c in zip(nelec, counts, strict=True))
    return Problem(h1, eri, rng.normal(), alpha, beta, 4 if kind == "fourfold" else 8)


def on_ranks(n, function):
    """Run function(comm) on n linked threads, and give the results in rank order."""
    from fulqrum_gpu import LocalComm

    with ThreadPoolExecutor(n) as pool:
        return list(pool.map(function, LocalComm.group(n)))


def molecule_like(seed, norb=6, nelec=(3, 3), counts=(None, None), exchange=0.0, irreps=1):
    rng = np.random.default_rng(seed)
    (h1, _), (eri, _, _) = random_integrals(rng, norb, irreps=irreps)
    one = np.eye(norb)
    hund = np.einsum("pr,qs->pqrs", one, one) + np.einsum("ps,qr->pqrs", one, one)
    h1, eri = 0.1 * h1 + np.diag(np.arange(norb)) * 0.4, 0.15 * eri + exchange * hund
    strings = [random_strings(rng, norb, n, c) for n, c in zip(nelec, counts, strict=True)]
    return Problem((h1, h1), (eri,) * 3, -3.0, *strings)


def solved(problem, comm=None, **options):
    from fulqrum_gpu import LocalComm, solve

    return solve(
        problem.hamiltonian(), problem.alpha, problem.beta, comm=comm or LocalComm(), **options
    )


def symmetric(seed, norb, nelec, counts=(None, None), kind="restricted", irreps=4, alike=False):
    """A random problem, and its orbitals' labels. With `alike`, the spins share their strings."""
    problem = random_problem(seed, norb, nelec, counts, kind, irreps)
    levels = np.diag(np.arange(norb)) * 0.4
    h1 = tuple(0.1 * h + levels for h in problem.h1)
    eri = tuple(0.15 * g for g in problem.eri)
    beta = problem.alpha if alike else problem.beta
    labels = np.random.default_rng(seed).integers(irreps, size=norb)
    return Problem(h1, eri, problem.constant, problem.alpha, beta, problem.symmetry), labels


def determinant_irreps(problem, orbsym):
    """The irrep of each element of a vector."""

    def of(string):
        return functools.reduce(
            int.__xor__, (int(h) for p, h in enumerate(orbsym) if string >> p & 1), 0
        )

    return np.array([of(b) ^ of(a) for b in problem.beta for a in problem.alpha])


def sector_roots(problem, orbsym, irrep):
    """The values, and the whole vectors in columns, of one irrep."""
    inside = determinant_irreps(problem, orbsym) == irrep
    values, part = np.linalg.eigh(problem.dense()[np.ix_(inside, inside)])
    vectors = np.zeros((problem.size, len(values)))
    vectors[inside] = part
    return values, vectors


def hubbard_ring(sites, nelec, repulsion):
    """Hubbard's ring in cosines and sines, which make degenerate states in different irreps."""
    angles = 2 * np.pi * np.arange(sites) / sites
    waves = [(np.cos, k) for k in range(sites // 2 + 1)]
    waves += [(np.sin, k) for k in range(1, (sites + 1) // 2)]
    orbitals = np.transpose([wave(k * angles) for wave, k in waves])
    orbitals /= np.linalg.norm(orbitals, axis=0)
    h1 = np.diag([-2 * np.cos(2 * np.pi * k / sites) for _, k in waves])
    eri = repulsion * np.einsum("ip,iq,ir,is->pqrs", *[orbitals] * 4)
    return Problem((h1, h1), (eri,) * 3, 0.0, *(random_strings(None, sites, n) for n in nelec))


def crossing_scan(seed, norb, points):
    """Problems in which two orbitals at the Fermi level pass each other, as in a geometry scan.

    The two differ in symmetry, so states cross. Odd seeds have one unpaired electron.
    """
    rng = np.random.default_rng(seed)
    labels = np.random.default_rng(seed).integers(4, size=norb)
    (h1, _), (eri, _, _) = random_integrals(rng, norb, irreps=4)
    first = 0
    second = next((p for p in range(norb) if labels[p] != labels[first]), 1)
    others = [p for p in range(norb) if p not in (first, second)]
    levels = np.zeros(norb)
    levels[others] = np.r_[-1.5, -1.0, 1.0 + 0.4 * np.arange(norb - 4)]
    coupling, reach = rng.choice([0.05, 0.12, 0.25]), rng.choice([0.05, 0.2, 0.6])
    eri, strings = coupling * eri, random_strings(rng, norb, 3)
    beta = random_strings(rng, norb, 2) if seed % 2 else strings
    centre = rng.uniform(-0.05, 0.05)
    for split in centre + reach * np.linspace(-1, 1, points):
        levels[[first, second]] = split, -split
        shifted = coupling * (h1 - np.diag(h1.diagonal())) + np.diag(levels)
        yield Problem((shifted,) * 2, (eri,) * 3, 0.0, strings, beta)
