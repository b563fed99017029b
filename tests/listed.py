"""Lists of determinants with their dense reference, and the checks that MPI programs share."""

import functools
from dataclasses import dataclass, replace

import numpy as np
from checks import flatten
from reference import Problem, determinant_irreps, random_strings, symmetric

from fulqrum_gpu import FullStrsGPUHamiltonian, GpuConfig, LocalComm, solve


@dataclass(eq=False)
class Listed:
    """Some determinants of a problem, by their ascending places in its vectors."""

    problem: Problem
    places: np.ndarray

    def __post_init__(self):
        rows, columns = np.divmod(self.places, len(self.problem.alpha))
        self.alpha = [self.problem.alpha[i] for i in columns]
        self.beta = [self.problem.beta[i] for i in rows]
        self.size = len(self.places)

    def hamiltonian(self):
        return self.problem.hamiltonian()

    @functools.cached_property
    def whole(self):
        return self.problem.dense()

    @functools.cached_property
    def dense(self):
        return self.whole[np.ix_(self.places, self.places)]

    def spin_square(self):
        return self.problem.spin_square()[np.ix_(self.places, self.places)]

    def padded(self, vector):
        whole = np.zeros(self.problem.size)
        whole[self.places] = vector
        return whole

    def keys(self):
        return np.array([self.alpha, self.beta], np.uint64).T

    def solve(self, comm=None, engine="auto", **options):
        config = replace(options.pop("config", GpuConfig()), engine=engine)
        given = self.alpha[::-1] + self.alpha[:2], self.beta[::-1] + self.beta[:2]
        return solve(
            self.hamiltonian(),
            determinants=given,
            comm=comm or LocalComm(),
            config=config,
            **options,
        )


def sample(problem, count, seed=0):
    """So many of a problem's determinants; low strings are in more of them, as in real lists."""
    rows, columns = np.indices(problem.shape).reshape(2, -1)
    chances = 1 / ((rows + 2) * (columns + 2))
    rng = np.random.default_rng(seed)
    return Listed(problem, np.sort(rng.choice(problem.size, count, False, chances / chances.sum())))


def of_pairs(problem, pairs):
    places = [problem.beta.index(b) * len(problem.alpha) + problem.alpha.index(a) for a, b in pairs]
    return Listed(problem, np.unique(places))


@functools.cache
def in_two_parts(gap):
    """Three electrons on a fragment of low levels, or on one where they hop and lie `gap` lower."""
    h1 = np.zeros((9, 9))
    h1[:5, :5] = np.diag(np.arange(5) * 0.01) + 0.001
    h1[5:, 5:] = -(1 - np.eye(4)) * 3
    h1[0, 5] = h1[5, 0] = 0.01  # so that no symmetry tells the parts apart
    strings = random_strings(None, 9, 2), random_strings(None, 9, 1)
    low, high = ([(a, b) for a in strings[0] for b in strings[1] if not (a | b) & empty]
                 for empty in (0b111100000, 0b000011111))  # fmt: skip
    problem = Problem((h1, h1), (np.zeros((9,) * 4),) * 3, 0.0, *strings)
    first, second = (np.linalg.eigvalsh(of_pairs(problem, part).dense)[0] for part in (low, high))
    h1[5:, 5:] += np.eye(4) * (first - gap - second) / 3
    return of_pairs(problem, low + high)


@functools.cache
def cases():
    """By name."""
    closed = symmetric(1, 6, (3, 3), alike=True)[0]
    unlinked = [(0b000111, 0b000111), (0b111000, 0b001011), (0b010101, 0b111000)]
    return {
        "restricted": sample(closed, 230),
        "unrestricted": sample(symmetric(2, 6, (3, 2), kind="unrestricted", irreps=1)[0], 150),
        "fourfold": sample(symmetric(3, 6, (4, 2), kind="fourfold", irreps=2)[0], 120),
        "one determinant": of_pairs(closed, [(0b001011, 0b001011)]),
        "unlinked": of_pairs(closed, unlinked),
        "one row": Listed(closed, np.arange(40, 57)),
        "whole product": sample(symmetric(4, 6, (3, 2), (9, 7))[0], 63),
        "no beta electron": sample(symmetric(5, 6, (3, 0))[0], 13),
    }


def close(found, expected, tolerance=1e-11):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def check_operator(case, comm=None, **options):
    """The product, the diagonal and the density matrices, from overlapping, shuffled shares."""
    comm, rng = comm or LocalComm(), np.random.default_rng(0)
    given = rng.permutation(np.vstack([case.keys(), case.keys()[::3]]))
    given = given[comm.Get_rank() :: max(1, comm.Get_size() - 1)]
    given = given[:0] if 0 < comm.Get_rank() == comm.Get_size() - 1 else given
    vector = rng.normal(size=case.size)
    with FullStrsGPUHamiltonian(case.hamiltonian(), given, comm=comm, **options) as op:
        mine = slice(op.row_start, op.row_start + op.n_local)
        assert op.shape == (case.size, case.size) and op.keys.dtype == np.uint64
        np.testing.assert_array_equal(op.keys, case.keys()[mine])
        close(op.matvec_local(vector[mine]), (case.dense @ vector)[mine])
        close(op @ vector, case.dense @ vector)
        close(op.diag_local, case.dense.diagonal()[mine])
        vector /= 0.7 * np.linalg.norm(vector)
        expected = case.problem.rdms(case.padded(vector))
        close(flatten(op.compute_rdms(vector[mine], rank=2)), flatten(expected), 1e-12)
        close(op.compute_rdms(vector[mine], spin_summed=True), sum(expected[0]), 1e-12)
        return op.run_record


def check_roots(case, comm=None, nroots=3, **options):
    """All that a result tells of its roots."""
    nroots = min(nroots, case.size)
    with case.solve(comm, nroots=nroots, tol=1e-9, **options) as result:
        assert result.converged
        assert [spin.tolist() for spin in result.determinants] == [case.alpha, case.beta]
        irreps = determinant_irreps(case.problem, result.orbsym)[case.places]
        inside = irreps == options.get("irrep", irreps)
        lowest = np.linalg.eigvalsh(case.dense[np.ix_(inside, inside)])[:nroots]
        close(result.energies, lowest, 1e-10)
        states = np.array([result.amplitudes(root) for root in range(nroots)])
        close(states @ states.T, np.eye(nroots), 1e-8)
        close(states @ case.dense, lowest[:, None] * states, 1e-8)
        assert not states[irreps != result.irreps[:, None]].any()
        if case.hamiltonian().restricted:
            close(result.spin_square, np.diag(states @ case.spin_square() @ states.T))
        root, state = nroots - 1, states[-1]
        expected = case.problem.rdms(case.padded(state))
        close(flatten(result.rdms(root, rank=2)), flatten(expected), 1e-12)
        close(result.occupancies(root), [g.diagonal() for g in expected[0]])
        leading, pairs = (
            result.leading_determinants(4, root),
            [*zip(case.alpha, case.beta, strict=True)],
        )
        close(abs(leading.amplitudes), np.sort(abs(state))[::-1][:4], 0)
        for alpha, beta, amplitude in zip(*leading, strict=True):
            assert amplitude == state[pairs.index((alpha, beta))]
        held = abs(state) >= abs(leading.amplitudes[-1])
        carried = result.carryover_strings(abs(leading.amplitudes[-1]), root)
        for found, strings in zip(carried, (case.alpha, case.beta), strict=True):
            assert sorted(found) == np.unique(np.array(strings)[held]).tolist()
        return result.run_record


def second_order(case, amplitudes):
    """<H>, the Epstein-Nesbet correction and the variance."""
    psi, outside = case.padded(amplitudes), case.padded(np.ones(case.size)) == 0
    product = case.whole @ psi
    outside &= product != 0
    energy = psi @ product
    correction = np.sum(product[outside] ** 2 / (energy - case.whole.diagonal()[outside]))
    return energy, correction, np.sum((product - energy * psi) ** 2)
