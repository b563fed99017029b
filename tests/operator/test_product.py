"""Products, diagonals and density matrices against the reference."""

import numpy as np
import pytest
from checks import check
from reference import Problem, on_ranks, random_problem

from fulqrum_gpu import GpuConfig, LocalComm, MolecularHamiltonian, TileGPUResidentHamiltonian


@pytest.mark.parametrize("kind", ["restricted", "unrestricted", "fourfold"])
@pytest.mark.parametrize(
    ("norb", "nelec", "counts", "irreps"),
    [
        (1, (1, 1), (None, None), 1),
        (1, (0, 1), (None, None), 1),
        (3, (0, 0), (None, None), 1),
        (4, (2, 0), (None, None), 1),
        (4, (4, 1), (None, None), 1),
        (5, (1, 1), (None, None), 2),
        (6, (3, 3), (None, None), 4),
        (7, (5, 2), (17, 13), 1),
        (8, (4, 3), (50, 21), 8),
        (8, (3, 3), (1, 1), 1),
    ],
)
def test_one_rank(device, kind, norb, nelec, counts, irreps):
    check(random_problem(norb, norb, nelec, counts, kind, irreps), device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["sm90", "sm80", "fma"])
@pytest.mark.parametrize("nelec", [(2, 5), (5, 2), (4, 4)])
def test_each_form_of_the_kernels(kernels, nelec):
    import cupy

    if kernels != "fma" and int(cupy.cuda.Device().compute_capability) < int(kernels[2:]):
        pytest.skip("the card is too old")
    problem = random_problem(1, 10, nelec, (45, 60), "unrestricted")
    assert check(problem, device="gpu", config=GpuConfig(kernels=kernels))["kernels"] == kernels


@pytest.mark.parametrize("exchange", ["panel", "ring", "two_level"])
@pytest.mark.parametrize("grid", [(1, 2), (3, 1), (2, 2), (2, 3), (4, 2)])
@pytest.mark.parametrize("counts", [(23, 19), (3, 2)])
def test_grids(device, exchange, grid, counts):
    problem = random_problem(5, 7, (3, 4), counts, "unrestricted")
    options = {"device": device, "process_grid": grid, "intra_node_size": 3}
    on_ranks(
        grid[0] * grid[1],
        lambda comm: check(problem, comm, config=GpuConfig(exchange=exchange), **options),
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_layouts(device, seed):
    rng = np.random.default_rng(seed)
    norb = int(rng.integers(2, 8))
    kind = rng.choice(["restricted", "unrestricted", "fourfold"])
    problem = random_problem(
        seed, norb, rng.integers(norb + 1, size=2), rng.integers(1, 30, 2), kind, rng.choice([1, 4])
    )
    config = GpuConfig(
        exchange=str(rng.choice(["auto", "panel", "ring", "two_level"])),
        double_buffer=bool(rng.integers(2)),
        build_threads=int(rng.integers(1, 4)),
    )
    on_ranks(
        int(rng.integers(1, 7)), lambda comm: check(problem, comm, config=config, device=device)
    )


def test_equal_strings_for_both_spins(device):
    problem = random_problem(2, 7, (3, 3), (25, 25))
    check(Problem(problem.h1, problem.eri, 1.0, problem.alpha, problem.alpha), device=device)


@pytest.mark.parametrize(
    ("norb", "orbitals"), [(65, [0, 31, 32, 53, 63, 64]), (128, [1, 62, 63, 64, 65, 127])]
)
@pytest.mark.parametrize("filled", [False, True])
def test_orbitals_across_word_boundaries(device, norb, orbitals, filled):
    """The other orbitals have no integrals, and are all empty or all filled."""
    problem = random_problem(3, 6, (3, 2), (12, 9))
    rest = [p for p in range(norb) if p not in orbitals and filled]
    h1 = np.zeros((norb, norb))
    h1[np.ix_(orbitals, orbitals)] = problem.h1[0]
    high, low = np.tril_indices(6)
    pairs = [p * (p + 1) // 2 + q for p, q in zip(*np.array(orbitals)[[high, low]], strict=True)]
    eri = np.zeros((norb * (norb + 1) // 2,) * 2)
    eri[np.ix_(pairs, pairs)] = problem.eri[0][high, low][:, high, low]

    def spread(strings):
        held = [[p for i, p in enumerate(orbitals) if s >> i & 1] for s in strings]
        signs = [(-1) ** sum(r < p for p in own for r in rest) for own in held]
        return [sum(1 << p for p in own + rest) for own in held], np.array(signs)

    (alpha, sign_a), (beta, sign_b) = spread(problem.alpha), spread(problem.beta)
    signs = np.outer(sign_b, sign_a).ravel()
    vector = np.random.default_rng(0).normal(size=problem.size)
    hamiltonian = MolecularHamiltonian(h1, eri, problem.constant)
    with TileGPUResidentHamiltonian(
        hamiltonian, alpha, beta, comm=LocalComm(), device=device
    ) as op:
        assert list(op.alpha_strings) == alpha
        np.testing.assert_allclose(
            op @ (signs * vector), signs * (problem.dense() @ vector), atol=1e-11
        )
        ga = op.compute_rdms(signs * vector)[0]
    np.testing.assert_allclose(
        ga[np.ix_(orbitals, orbitals)], problem.rdms(vector)[0][0], atol=1e-10
    )
