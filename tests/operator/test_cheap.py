"""Cheap products in every stored form and on every exchange, against the dense reference."""

import numpy as np
import pytest
from reference import determinant_irreps, on_ranks, symmetric
from storages import EXCHANGES, product, stored, terms_on, use_small_parts

from fulqrum_gpu import LocalComm, MolecularHamiltonian
from fulqrum_gpu.devices import cuda_short_terms
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.operators.cheap import CheapOperator, SpinPenalty
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.parallel import windows
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.storage import Storage

PENALTIES = [None, SpinPenalty(2.0, 0.5, squared=False), SpinPenalty(2.0, 0.2, squared=True)]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    use_small_parts(monkeypatch)


def cheap_product(terms, state, penalty=None, shift=0.0):
    """(H + penalty - shift) x, by way of short numbers."""
    storage, runtime = state.storage, state.storage.runtime
    operator, kernels = CheapOperator(terms, storage, penalty), runtime.short.vectors
    x, y = operator.storage.empty(2)
    x.fill(0), y.fill(np.nan)
    gain = 512 / (runtime.algebra.norm(state.vector) or 1)
    kernels.narrow(gain, state.vector, storage.rows, x, operator.storage.rows)
    operator.apply(operator.diagonal(shift), x, y)
    out = State(storage, runtime.device.zeros(storage.size))
    kernels.widen(1 / (gain * operator.factor), y, operator.storage.rows, out.vector, storage.rows)
    square = runtime.team.sum(kernels.dots(y[None], y))[0]  # with the gaps, which must be empty
    assert np.sqrt(square) == pytest.approx(
        gain * operator.factor * runtime.algebra.norm(out.vector), rel=1e-4
    )
    return out


def check_cheap_products(problem, orbsym, signs, ranks, **options):
    matrix = np.random.default_rng(0).normal(size=problem.shape) / np.sqrt(problem.size)
    dense, irreps = problem.dense(), determinant_irreps(problem, orbsym)
    excess, shift = problem.spin_square() - 2 * np.eye(problem.size), dense.diagonal().min()
    dense = dense - shift * np.eye(problem.size)
    matrices = dense, dense + 0.5 * excess, dense + 0.2 * excess @ excess

    def check(comm):
        strings = problem.alpha, problem.beta
        with terms_on(comm, problem.hamiltonian(), strings, orbsym, **options) as terms:
            error = terms.tiling.runtime.short.error
            for irrep in [None, *np.unique(irreps)[:2].tolist()]:
                for sign in signs:
                    x = stored(Storage(terms.tiling, irrep, sign), matrix)
                    part = x.matrix().ravel()
                    for penalty, exact in zip(PENALTIES, matrices, strict=True):
                        found = cheap_product(terms, x, penalty, shift).matrix().ravel()
                        size = np.linalg.norm(exact @ part) + 2 * np.linalg.norm(part)
                        assert np.linalg.norm(found - exact @ part) <= error * size

    on_ranks(ranks, check)


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 2)])
def test_packed_blocks(device, exchange, shape):
    problem, orbsym = symmetric(1, 7, (3, 3), (31, 31), alike=True)
    options = {"device": device, "process_grid": shape, "exchange": exchange}
    check_cheap_products(problem, orbsym, (1, -1), shape[0] * shape[1], **options)


@pytest.mark.parametrize("seed", range(18))
def test_random_problems_and_layouts(device, seed):
    rng = np.random.default_rng(seed)
    norb, alike = int(rng.integers(2, 9)), seed % 2 == 0
    kind = rng.choice(["restricted", "fourfold"] + ["unrestricted"] * (not alike))
    nelec, counts = rng.integers(norb + 1, size=2), rng.integers(1, 36, 2)
    problem, orbsym = symmetric(seed, norb, nelec, counts, kind, 2 ** (seed // 2 % 4), alike)
    shape = tuple(rng.integers(1, [3, 4]).tolist())
    options = {"device": device, "process_grid": shape, "exchange": EXCHANGES[seed % 3]}
    signs = (1, -1, None) if alike else (None,)
    check_cheap_products(problem, orbsym & seed % 7 + 1, signs, shape[0] * shape[1], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["sm80", "fma"])
def test_the_forms_of_older_cards(kernels):
    problem, orbsym = symmetric(1, 7, (3, 3), (31, 31), alike=True)
    check_cheap_products(problem, orbsym, (1, -1, None), 1, device="gpu", kernels=kernels)
    hamiltonian, strings = generated_problem(44, 3, 300)
    with terms_on(LocalComm(), hamiltonian, (strings, None), None, kernels=kernels) as terms:
        assert relative_error(terms, Storage(terms.tiling, 0)) < terms.tiling.runtime.short.error


def relative_error(terms, storage):
    x = State(storage, storage.empty())
    storage.noise(np.random.default_rng(0), x.vector)
    algebra, exact = storage.runtime.algebra, product(Operator(terms, storage), x).vector
    shift = algebra.dot(x.vector, exact) / algebra.dot(x.vector, x.vector)
    algebra.add(-shift, x.vector, exact)
    found = cheap_product(terms, x, shift=shift).vector
    algebra.add(-1.0, exact, found)
    return algebra.norm(found) / algebra.norm(exact)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e12])
@pytest.mark.parametrize(
    ("case", "sign", "shape"),
    [((16, 8, 531), 1, (1, 1)), ((30, 2, 401), -1, (2, 2)), ((44, 3, 300), None, (1, 1))],
)
def test_many_tiles_and_slabs_at_any_scale(device, case, sign, shape, scale, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(windows, "SLAB", 1 << 15)
    monkeypatch.setattr(cuda_short_terms, "INTERLEAVED", 1 << 14)
    plain, strings = generated_problem(*case)
    hamiltonian = MolecularHamiltonian(scale * plain.h1_spin[0], scale * plain.eri_full())

    def check(comm):
        options = {"device": device, "process_grid": shape}
        with terms_on(comm, hamiltonian, (strings, None), None, **options) as terms:
            storage = Storage(terms.tiling, 0, sign)
            assert 0 < relative_error(terms, storage) < storage.runtime.short.error

    on_ranks(shape[0] * shape[1], check)


@pytest.mark.gpu
def test_source_rows_longer_than_a_window(monkeypatch):
    monkeypatch.undo()
    hamiltonian, strings = generated_problem(18, 9, 40_000)
    few = strings.to_ints()[:9]
    with terms_on(LocalComm(), hamiltonian, (strings, few), None, device="gpu") as terms:
        assert relative_error(terms, Storage(terms.tiling, 0)) < terms.tiling.runtime.short.error


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_they_travel_short(device, exchange, monkeypatch):
    monkeypatch.undo()
    hamiltonian, strings = generated_problem(12, 4, 400)

    def received(comm):
        options = {"device": device, "process_grid": (2, 2), "exchange": exchange}
        with terms_on(comm, hamiltonian, (strings, None), None, **options) as terms:
            storage, executor = Storage(terms.tiling, 0, 1), terms.tiling.runtime.executor
            x = stored(storage, np.ones((400, 400)))
            product(Operator(terms, storage), x)
            exact = executor.timing["received_bytes"]
            cheap_product(terms, x)
            return executor.timing["received_bytes"] / exact

    assert all(0.25 <= share <= {"cpu": 0.5, "gpu": 0.3}[device] for share in on_ranks(4, received))
