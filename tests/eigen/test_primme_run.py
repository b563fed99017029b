"""`run_primme`, with its basis on the host, on a stand-in for CuPy, and on a GPU."""

import _thread
import ctypes
import gc
import sys

import numpy as np
import pytest
from eigen.primme_cases import Rows, assert_pairs, matrix, on_threads
from eigen.primme_stand_in import Array, Cupy

from fulqrum_gpu.eigen.primme import device, primme_vectors, run_primme
from fulqrum_gpu.eigen.primme.callbacks import Task
from fulqrum_gpu.eigen.primme.driver import Method, drive
from fulqrum_gpu.eigen.primme.stopping import Rule
from fulqrum_gpu.eigen.problem import Eigenproblem, Goal, Ritz
from fulqrum_gpu.eigen.stall import StallDetector
from fulqrum_gpu.parallel.algebra import Algebra
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.team import Team


class Place:
    """Moves arrays to and from where the basis lives."""

    def __init__(self, name):
        self.name = name

    def send(self, array):
        if self.name == "gpu":
            import cupy

            return cupy.asarray(array)
        return Array(array) if self.name == "stand-in" else array

    def fetch(self, array):
        if self.name == "gpu":
            return array.get()
        return array.host if self.name == "stand-in" else array

    def store(self, out, array):
        (out.host if self.name == "stand-in" else out)[...] = (
            self.send(array) if self.name == "gpu" else array
        )


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", Cupy())
    return sys.modules["cupy"]


@pytest.fixture(params=["host", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    monkeypatch.setattr(device, "_SLAB_ROWS", (37, 37))
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    return Place(request.param)


def run(dense, place, nroots=1, *, comm=None, sizes=None, rows=None, method=None, **options):
    team = Team(comm or LocalComm())
    operator = Rows(dense, team.comm.Dup(), sizes or [len(dense)])
    start = np.eye(len(dense))[np.argsort(np.diag(dense))[: rows or nroots], operator.mine]
    spoil = options.pop("spoil", lambda product: product)

    def apply(x, y):
        team.check()
        place.store(y, spoil(operator.matvec_local(place.fetch(x))))

    def precondition(r, out, shift):
        gap = operator.diagonal - shift
        place.store(out, place.fetch(r) / np.where(abs(gap) < 1e-8, 1e-8, gap))

    start = place.send(np.ascontiguousarray(start))
    if method:
        problem = Task(
            team, apply, precondition, len(dense), nroots, Rule(1e-8), None, lambda step: False
        )
        ritz = drive(problem, method, start).ritz
    else:
        problem = Eigenproblem(Algebra(team, None), len(dense), apply, precondition)
        ritz = run_primme(
            problem, lambda: start, Goal(nroots, **{"tol": 1e-8, "basis": 10} | options)
        )
    assert ritz.matvecs == operator.products and type(ritz.vectors) is type(start)
    return Ritz(**vars(ritz) | {"vectors": place.fetch(ritz.vectors)})


def assert_lowest(dense, *parts):
    for part in parts:
        assert isinstance(part, Ritz) and part.converged, part
    vectors = np.hstack([part.vectors for part in parts]).T
    expected = np.linalg.eigvalsh(dense)[: vectors.shape[1]]
    assert_pairs(dense, parts[-1].values, vectors, expected, 1e-8)


@pytest.mark.parametrize(
    ("n", "nroots", "basis", "rows"),
    [
        *[(101, 1, 3, 1), (101, 1, 10, 3), (101, 3, 5, 3), (101, 2, 4, 7), (40, 25, 30, 25)],
        *[(1, 1, 9, 1), (2, 1, 9, 1), (2, 2, 9, 2), (3, 2, 9, 2), (9, 9, 9, 9), (9, 7, 30, 7)],
    ],
)
def test_lowest_roots(place, n, nroots, basis, rows, capfd):
    assert_lowest(matrix(n), run(matrix(n), place, nroots, basis=basis, rows=rows))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dense", [np.kron(np.eye(3), matrix(20)), np.eye(12), np.zeros((12, 12))])
def test_degenerate_roots(place, dense):
    assert_lowest(dense, run(dense, place, 6, basis=16))


@pytest.mark.parametrize("method", [None, Method("PRIMME_GD_plusK", 12, 5, block=3)])
def test_uneven_and_empty_ranks(place, method):
    dense, sizes = matrix(80), [0, 79, 1]
    parts = on_threads(3, lambda comm: run(dense, place, 3, comm=comm, sizes=sizes, method=method))
    assert_lowest(dense, *parts)


def test_as_few_products_as_unrestarted_davidson():
    dense = matrix(200, coupling=0.1) - np.diag(np.eye(200)[np.diag(matrix(200)).argmin()])
    basis = np.eye(200)[:, [np.diag(dense).argmin()]]
    while True:
        values, coefficients = np.linalg.eigh(basis.T @ dense @ basis)
        residual = (dense - values[0] * np.eye(200)) @ basis @ coefficients[:, 0]
        if np.linalg.norm(residual) < 1e-8:
            break
        step = residual / (np.diag(dense) - values[0] + 1e-9)
        basis = np.linalg.qr(np.column_stack([basis, step]))[0]
    assert run(dense, Place("host")).matvecs <= basis.shape[1] + 1


@pytest.mark.parametrize("cap", [1, 3, 4, 10, 11, 17, 25])
def test_a_cap_returns_ritz_pairs_with_their_residuals(place, cap):
    dense = matrix(101)
    ritz = run(dense, place, 3, max_matvecs=cap)
    assert (ritz.matvecs, ritz.converged) == (max(cap, 3), False)
    vectors = ritz.vectors.T
    np.testing.assert_allclose(vectors.T @ dense @ vectors, np.diag(ritz.values), atol=1e-11)
    residuals = np.linalg.norm(dense @ vectors - vectors * ritz.values, axis=0)
    np.testing.assert_allclose(ritz.residual_norms, residuals, atol=1e-11)
    assert (np.diff(ritz.values) >= 0).all()


def test_progress_is_reported_once_a_product_and_can_stop_the_solve():
    seen = []

    def on_iteration(matvecs, values, residual_norms):
        seen.append((matvecs, values, residual_norms))
        return matvecs == 6

    ritz = run(matrix(101), Place("host"), 2, on_iteration=on_iteration)
    assert [step[0] for step in seen[:5]] == [2, 3, 4, 5, 6]
    assert (ritz.matvecs, ritz.converged) == (7, False)
    assert (ritz.values <= seen[4][1]).all() and seen[4][2][1] == np.inf > seen[4][2][0]


def test_an_unreachable_tolerance_ends_unconverged():
    ritz = run(matrix(60), Place("host"), 2, tol=1e-30)
    assert not ritz.converged and ritz.residual_norms.max() < 1e-12


def test_noisy_products_end_unconverged():
    rng = np.random.default_rng(0)
    ritz = run(
        matrix(30), Place("host"), spoil=lambda y: y + 1e-12 * rng.normal(size=30), tol=1e-14
    )
    assert not ritz.converged


def test_a_creeping_value_is_a_stall_and_a_falling_residual_is_not():
    creeping, falling = StallDetector(1000), StallDetector(1000)
    assert any(creeping.stalled(0, -1e-10 * i, 1e-2, 10.0) for i in range(1100))
    assert not any(falling.stalled(0, -1.0, 0.999**i, 10.0) for i in range(3000))


def test_a_non_finite_product_on_one_rank_stops_all(place):
    def work(comm):
        factor = np.nan if comm.rank else 1.0
        return run(matrix(40), place, comm=comm, sizes=[25, 15], spoil=lambda y: factor * y)

    for error in on_threads(2, work):
        assert isinstance(error, FloatingPointError) and "non-finite" in str(error)


def test_an_interrupt_on_entry_to_a_callback_is_not_swallowed(monkeypatch):
    # Called from C, this leaves the signal pending until Python code next runs.
    pending = ctypes.CFUNCTYPE(None)(_thread.interrupt_main)
    update = device.HostSpace.solve

    def solve(self, library, guard, rows, *arguments):
        callback = ctypes.CFUNCTYPE(None)(lambda: None)
        list(map(type(callback).__call__, [pending, callback]))
        return update(self, library, guard, rows, *arguments)

    monkeypatch.setattr(device.HostSpace, "solve", solve)
    with pytest.raises(KeyboardInterrupt):
        run(matrix(40), Place("host"))


def test_running_out_of_device_memory_raises_and_frees(stand_in):
    stand_in.limit = 8 * 101 * 20.5
    with pytest.raises(MemoryError, match="out of device memory"):
        run(matrix(101), Place("stand-in"))
    assert stand_in.held == 0


@pytest.mark.parametrize(("nroots", "basis", "slab"), [(1, 4, 600), (1, 10, 75), (3, 12, 150)])
def test_the_predicted_memory_is_the_peak(stand_in, monkeypatch, nroots, basis, slab):
    monkeypatch.setattr(device, "_SLAB_ROWS", (slab, slab))
    peaks = []
    for cap in range(basis - 1, basis + 2):
        run(matrix(600), Place("stand-in"), nroots, basis=basis, max_matvecs=cap)
        peaks.append(nroots + stand_in.peak / (8 * 600))
    assert max(peaks) == pytest.approx(primme_vectors(nroots, basis, 600, True), abs=0.3)
    assert stand_in.held == 0


def test_matrices_beyond_32_bit_indices_are_split(stand_in, monkeypatch):
    monkeypatch.setattr(device, "INDEX_LIMIT", 250)
    method = Method("PRIMME_GD_plusK", 12, 5, block=2)
    assert_lowest(matrix(101), run(matrix(101), Place("stand-in"), 3))
    assert_lowest(matrix(101), run(matrix(101), Place("stand-in"), 3, method=method))
    assert stand_in.cuda.cublas.widest <= 250 and "dtrsm" in stand_in.cuda.cublas.calls


@pytest.fixture
def cupy():
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    yield cupy
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.gpu
@pytest.mark.parametrize("n", [5_000_001, 2**28 + 1])
def test_long_vectors_on_the_gpu(cupy, n):
    """The longer ones pass a pitch of 2 GiB, and their basis 2^31 elements."""
    if cupy.cuda.runtime.memGetInfo()[0] < 8 * n * (primme_vectors(1, 9, n, True) + 4):
        pytest.skip("the GPU is too small")
    diagonal = cupy.linspace(1.0, 2.0, n)
    diagonal[-1] = -1.0
    problem = Eigenproblem(
        Algebra(Team(LocalComm()), None), n, lambda x, y: cupy.multiply(diagonal, x, out=y)
    )
    ritz = run_primme(problem, lambda: cupy.ones((1, n)), Goal(1, 1e-7, 9, 60))
    assert ritz.converged and ritz.matvecs > 9
    assert ritz.values[0] == pytest.approx(-1.0, abs=1e-9)
    assert abs(float(ritz.vectors[0, -1])) == pytest.approx(1.0, abs=1e-9)
