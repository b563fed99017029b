"""`pt2` with error=0 against the dense matrix of the whole space."""

import numpy as np
import pytest
from reference import determinant_irreps, on_ranks, solved
from second_order import assert_exact, dense_sums, matrix_state, part, some_strings, whole_space

from fulqrum_gpu import GpuConfig, LocalComm, MolecularHamiltonian, load_result, pt2, solve
from fulqrum_gpu.methods import draws
from fulqrum_gpu.operators import outside

pytestmark = pytest.mark.filterwarnings("ignore:PT2 of root")

CLOSED = 1, 7, (3, 3)
CASES = {
    "packed": (CLOSED, (12, 12)),
    "packed, no labels": ((2, 7, (3, 3), "restricted", 1), (9, 9)),
    "unlike lists": (CLOSED, (12, 7)),
    "open shell": ((3, 7, (5, 2)), (8, 6)),
    "unrestricted": ((4, 7, (3, 3), "unrestricted"), (10, 10)),
    "fourfold": ((5, 7, (3, 3), "fourfold", 2), (10, 10)),
    "one spin whole": ((3, 7, (5, 2)), (21, 3)),
    "no beta electron": ((6, 7, (3, 0)), (9, 1)),
}


def check_roots(space, counts, comm, nroots=3, **options):
    problem, _, dense = whole_space(*space)
    alpha, beta = some_strings(problem, counts)
    with solved(part(problem, alpha, beta), comm, nroots=nroots, **options) as result:
        for root in range(nroots):
            expected = dense_sums(problem, dense, result.amplitudes(root), alpha, beta)
            assert_exact(pt2(problem.hamiltonian(), result, root=root, error=0), expected)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_roots_of_a_solve(case, ranks, device):
    on_ranks(ranks, lambda comm: check_roots(*CASES[case], comm, device=device))


@pytest.mark.parametrize(
    ("exchange", "grid"),
    [("panel", (2, 2)), ("panel", (3, 1)), ("ring", (2, 2)), ("two_level", (1, 4))],
)
@pytest.mark.parametrize("case", ["packed", "open shell"])
def test_every_exchange(case, exchange, grid, device):
    options = {"config": GpuConfig(exchange=exchange), "process_grid": grid, "intra_node_size": 2}
    on_ranks(
        np.prod(grid), lambda comm: check_roots(*CASES[case], comm, 2, device=device, **options)
    )


@pytest.mark.parametrize("spin_sq", [0, 2])
def test_a_penalty_stays_out_of_the_energy_and_the_variance(spin_sq, device):
    check_roots(CLOSED, (20, 20), LocalComm(), 1, spin_sq=spin_sq, spin_shift=5.0, device=device)


@pytest.mark.parametrize(("case", "ranks"), [("packed", 1), ("packed", 2), ("unlike lists", 1)])
def test_little_memory_and_several_borders(case, ranks, device, monkeypatch):
    monkeypatch.setattr(draws, "BORDER_STRINGS", 1)
    monkeypatch.setitem(outside.AMPLE_BYTES, device, 20_000)
    cuts, halves = [], outside.Region.halves
    monkeypatch.setattr(outside.Region, "halves", lambda self: cuts.append(1) or halves(self))
    on_ranks(ranks, lambda comm: check_roots(*CASES[case], comm, 1, device=device))
    assert cuts


def test_too_little_memory_is_refused(monkeypatch):
    monkeypatch.setitem(outside.AMPLE_BYTES, "cpu", 100)
    with pytest.raises(ValueError, match="PT2 does not fit beside the state"):
        check_roots(*CASES["packed"], LocalComm(), 1, device="cpu")


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("irrep", "sign"), [(None, None), (None, 1), (None, -1), (1, None), (0, 1), (2, -1)]
)
def test_any_matrix_in_any_order(irrep, sign, ranks, device):
    problem, labels, dense = whole_space(*CLOSED)
    rng = np.random.default_rng(0)
    strings = some_strings(problem, (13, 13))[0]
    amplitudes = 3e5 * rng.normal(size=(len(strings),) * 2)
    amplitudes[2] = amplitudes[:, 2] = 0
    if irrep is not None:
        irreps = determinant_irreps(part(problem, strings, strings), labels)
        amplitudes *= irreps.reshape(amplitudes.shape) == irrep
    amplitudes += (sign or 0) * amplitudes.T
    expected = dense_sums(problem, dense, amplitudes, strings, strings)
    rows, columns = rng.permutation(len(strings)), rng.permutation(len(strings))
    shuffled = amplitudes[np.ix_(rows, columns)], np.take(strings, rows), np.take(strings, columns)

    def sums(comm):
        return pt2(
            problem.hamiltonian(), matrix_state(*shuffled), error=0, comm=comm, device=device
        )

    for found in on_ranks(ranks, sums):
        assert_exact(found, expected)


def test_one_determinant_and_the_whole_space(device):
    problem, _, dense = whole_space(*CLOSED)
    for strings in (problem.alpha[:1], problem.alpha):
        with solved(part(problem, strings, strings), device=device, tol=1e-9) as result:
            expected = dense_sums(problem, dense, result.amplitudes(), strings, strings)
            assert_exact(pt2(problem.hamiltonian(), result), expected)


@pytest.mark.parametrize("other", [(7, 7, (3, 3), "restricted", 1), (4, 7, (3, 3), "unrestricted")])
def test_a_result_under_integrals_without_its_symmetry(other, device):
    problem, _, _ = whole_space(*CLOSED)
    other, _, dense = whole_space(*other)
    alpha, beta = some_strings(problem, (12, 12))
    with solved(part(problem, alpha, beta), device=device) as result:
        expected = dense_sums(other, dense, result.amplitudes(), alpha, beta)
        assert_exact(pt2(other.hamiltonian(), result, error=0), expected)


def test_a_loaded_result_and_one_moved_to_other_ranks(device, tmp_path):
    problem, _, dense = whole_space(*CLOSED)
    alpha, beta = some_strings(problem, (12, 12))
    with solved(part(problem, alpha, beta), nroots=2, device=device) as result:
        expected = dense_sums(problem, dense, result.amplitudes(1), alpha, beta)
        result.save(tmp_path / "states")

    def sums(comm):
        with load_result(tmp_path / "states", comm=comm, device=device) as loaded:
            moves = {}, {"comm": comm, "device": device}, {"comm": LocalComm(), "device": "cpu"}
            return [pt2(problem.hamiltonian(), loaded, root=1, error=0, **move) for move in moves]

    for found in sum(on_ranks(2, sums), []):  # noqa: RUF017
        assert_exact(found, expected)


def test_orbitals_in_both_words(device):
    problem, _, dense = whole_space(*CLOSED)
    orbitals, norb = [0, 31, 32, 53, 63, 64, 65], 66
    h1, pairs = 50 * np.eye(norb), np.zeros((norb * (norb + 1) // 2,) * 2)
    h1[np.ix_(orbitals, orbitals)] = problem.h1[0]
    index = [max(p, q) * (max(p, q) + 1) // 2 + min(p, q) for p in orbitals for q in orbitals]
    pairs[np.ix_(index, index)] = problem.eri[0].reshape(49, 49)
    hamiltonian = MolecularHamiltonian(h1, pairs, problem.constant)
    strings = some_strings(problem, (10, 10))[0]
    spread = [sum(1 << p for k, p in enumerate(orbitals) if s >> k & 1) for s in strings]
    with solve(hamiltonian, spread, comm=LocalComm(), device=device) as result:
        expected = dense_sums(problem, dense, result.amplitudes(), strings, strings)
        assert_exact(pt2(hamiltonian, result, error=0), expected)
