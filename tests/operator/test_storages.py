"""Every stored form, on every exchange, against the dense reference."""

from contextlib import closing

import numpy as np
import pytest
from checks import flatten
from reference import determinant_irreps, on_ranks, symmetric
from storages import EXCHANGES, product, stored, terms_on, use_small_parts

from fulqrum_gpu import LocalComm, MolecularHamiltonian, TileGPUResidentHamiltonian
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.model.orbsym import string_irreps
from fulqrum_gpu.model.strings import all_strings
from fulqrum_gpu.operators.density import density_matrices
from fulqrum_gpu.operators.diagonal import StoredDiagonal
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.operators.spin import add_spin_square
from fulqrum_gpu.operators.weights import string_sizes
from fulqrum_gpu.operators.whole import whole_operator
from fulqrum_gpu.parallel import windows
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.spaces.state import everyones_chunks
from fulqrum_gpu.spaces.storage import Storage


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    use_small_parts(monkeypatch)


def close(found, expected):
    np.testing.assert_allclose(np.ravel(found), np.ravel(expected), rtol=0, atol=1e-11)


def check_every_storage(problem, orbsym, signs, ranks, **options):
    matrix = np.random.default_rng(0).normal(size=problem.shape) / np.sqrt(problem.size)
    dense, spin = problem.dense(), problem.spin_square()
    irreps = determinant_irreps(problem, orbsym)
    cases = []
    for irrep in [None, *np.unique(irreps)[:3].tolist()]:
        for sign in signs:
            part = matrix if sign is None else (matrix + sign * matrix.T) / 2
            part = part.ravel() * (irrep is None or irreps == irrep)
            cases.append((irrep, sign, part, flatten(problem.rdms(part))))

    def check(comm):
        strings = problem.alpha, problem.beta
        with terms_on(comm, problem.hamiltonian(), strings, orbsym, **options) as terms:
            runtime, subspace = terms.tiling.runtime, terms.tiling.subspace
            for irrep, sign, part, rdms in cases:
                storage = Storage(terms.tiling, irrep, sign)
                assert runtime.team.gather(storage.size) == storage.distribution.sizes.tolist()
                assert runtime.team.sum(storage.size) == storage.dimension
                x = stored(storage, matrix)
                close(x.matrix(), part)
                close(runtime.algebra.dot(x.vector, x.vector), part @ part)
                y = product(Operator(terms, storage), x)
                close(y.matrix(), dense @ part)
                add_spin_square(storage, x.vector, y.vector, 0.5, 2.0)
                expected = dense @ part + 0.5 * spin @ part - part
                close(y.matrix(), expected)
                Operator(terms, storage).apply_with_spin(x.vector, y.vector, 0.5, 2.0)
                close(y.matrix(), expected)
                close(flatten(density_matrices(x, 2, False)), rdms)
                maxima = string_sizes(x)[0].maxima[subspace.alpha.positions]
                close(maxima, abs(part).reshape(problem.shape).max(axis=0))
                StoredDiagonal(terms, storage).divide(x.vector, y.vector, -50.0, 1.0)
                close(y.matrix(), part / (dense.diagonal() + 50))

    on_ranks(ranks, check)


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 3), (3, 2)])
def test_packed_blocks(device, exchange, shape):
    problem, orbsym = symmetric(1, 7, (3, 3), (31, 31), alike=True)
    options = {"device": device, "process_grid": shape, "exchange": exchange}
    check_every_storage(problem, orbsym, (1, -1), shape[0] * shape[1], **options)


@pytest.mark.parametrize("seed", range(24))
def test_random_problems_and_layouts(device, seed):
    rng = np.random.default_rng(seed)
    norb, alike = int(rng.integers(2, 8)), seed % 2 == 0
    kind = rng.choice(["restricted", "fourfold"] + ["unrestricted"] * (not alike))
    nelec, counts = rng.integers(norb + 1, size=2), rng.integers(1, 30, 2)
    problem, orbsym = symmetric(seed, norb, nelec, counts, kind, 2 ** (seed // 2 % 4), alike)
    shape = tuple(rng.integers(1, [4, 4]).tolist())
    options = {"device": device, "process_grid": shape, "exchange": EXCHANGES[seed % 3]}
    signs = (1, -1, None) if alike else (None,)
    check_every_storage(problem, orbsym & seed % 7 + 1, signs, shape[0] * shape[1], **options)


@pytest.mark.parametrize("sign", [1, -1, None])
@pytest.mark.parametrize(
    ("exchange", "shape"),
    [("panel", (1, 1)), ("panel", (2, 1)), ("panel", (2, 3)), ("ring", (2, 2))],
)
def test_from_one_space_to_another(device, exchange, shape, sign):
    problem, orbsym = symmetric(2, 7, (3, 3), (30, 30), alike=True)
    inner = np.random.default_rng(0).random(30) < 0.4
    matrix = np.random.default_rng(1).normal(size=problem.shape)
    matrix = matrix + (sign or 0) * matrix.T
    irreps, inside = determinant_irreps(problem, orbsym), np.outer(inner, inner).ravel()

    def check(comm):
        options = {"inner": (inner, inner), "device": device, "process_grid": shape}
        strings = problem.alpha, problem.alpha
        with terms_on(comm, problem.hamiltonian(), strings, orbsym, exchange, **options) as terms:
            for irrep in (0, irreps.max()):
                few, every = (Storage(terms.tiling, irrep, sign, inner=i) for i in (True, False))
                part = matrix.ravel() * (irreps == irrep)
                out = product(Operator(terms, few, every), stored(few, matrix))
                close(out.matrix(), problem.dense() @ (part * inside))
                back = product(Operator(terms, every, few), stored(every, matrix))
                close(back.matrix(), (problem.dense() @ part) * inside)

    on_ranks(shape[0] * shape[1], check)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_vector_passes_between_any_two_forms(ranks):
    """The second subspace has other strings and other labels, and so another order."""
    problem, orbsym = symmetric(1, 7, (3, 3), alike=True)
    strings, matrix = problem.alpha, np.random.default_rng(0).normal(size=problem.shape)
    forms = [(irrep, sign) for irrep in (None, 0, 1) for sign in (None, 1, -1)]

    def check(comm):
        hamiltonian = problem.hamiltonian()
        with (
            terms_on(comm, hamiltonian, (strings[:-5], None), orbsym) as first,
            terms_on(comm, hamiltonian, (strings[4:], None), orbsym >> 1) as second,
        ):
            for before in forms:
                x = stored(Storage(first.tiling, *before), matrix[:-5, :-5])
                common = np.pad(x.matrix(), (0, 5))[4:, 4:]
                for after in forms:
                    y = stored(Storage(second.tiling, *after), common)
                    expected = y.matrix()
                    chunks = everyones_chunks(first.tiling.runtime.team, x.chunks())
                    y.storage.fill(first.tiling.subspace.strings, chunks, y.vector)
                    close(y.matrix(), expected)

    on_ranks(ranks, check)


@pytest.mark.parametrize(("irrep", "sign"), [(0, 1), (0, -1), (1, -1), (1, None)])
@pytest.mark.parametrize(("case", "shape"), [((16, 8, 1131), (1, 1)), ((30, 2, 401), (2, 2))])
def test_many_tiles_and_slabs_equal_the_whole_matrix(device, irrep, sign, case, shape, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(windows, "SLAB", 1 << 14)
    monkeypatch.setattr(windows, "_LEAST_BANDED", 40)
    plain, strings = generated_problem(*case)
    orbsym = np.arange(case[0]) % 2
    pairs = orbsym[:, None] ^ orbsym
    eri = plain.eri_full() * (pairs[:, :, None, None] == pairs)
    hamiltonian = MolecularHamiltonian(plain.h1_spin[0] * (pairs == 0), eri)
    labels = string_irreps(strings.occupations(), orbsym)
    matrix = np.random.default_rng(0).normal(size=(case[2],) * 2) / case[2]
    matrix = (matrix + (sign or 0) * matrix.T) * (labels[:, None] ^ labels == irrep)

    def found(comm):
        options = {"device": device, "process_grid": shape}
        with terms_on(comm, hamiltonian, (strings, None), orbsym, **options) as terms:
            x = stored(Storage(terms.tiling, irrep, sign), matrix)
            return product(Operator(terms, x.storage), x).matrix(), density_matrices(x, 2, False)

    ours, rdms = on_ranks(shape[0] * shape[1], found)[0]
    options = {"comm": LocalComm(), "device": "cpu"}
    with TileGPUResidentHamiltonian(hamiltonian, strings, strings, **options) as op:
        close(ours, op.matvec_local(matrix))
        close(flatten(rdms), flatten(op.compute_rdms(matrix, rank=2)))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("count", [1, 7, 40, 5000])
def test_the_lowest_diagonal_entries_with_ties_by_position(device, ranks, count):
    levels, eri = np.array([0.0, 1, 1, 2, 2, 2, 3]), np.zeros((7,) * 4)
    eri[(range(7),) * 4] = 4.0
    alpha, beta = all_strings(7, 3), all_strings(7, 2)
    a, b = alpha.occupations().astype(float), beta.occupations().astype(float)
    diagonal = (b @ levels)[:, None] + a @ levels + 4 * b @ a.T

    def run(comm):
        with closing(Runtime({"comm": comm, "device": device})) as runtime, runtime.active():
            hamiltonian = MolecularHamiltonian(np.diag(levels), eri)
            operator = whole_operator(runtime, hamiltonian, (alpha, beta))
            return StoredDiagonal(operator.terms, operator.source).lowest(count)

    expected = np.divmod(np.argsort(diagonal, axis=None, kind="stable")[:count], len(alpha))
    np.testing.assert_array_equal(on_ranks(ranks, run), [expected] * ranks)
