"""`distributed_primme_eigsh` against dense diagonalisation."""

import json
import logging

import numpy as np
import pytest
from eigen import primme_cases
from eigen.primme_cases import Rows, assert_pairs, matrix, on_threads
from scipy.linalg import block_diag
from scipy.sparse import csr_array
from scipy.sparse.linalg import aslinearoperator

from fulqrum_gpu.eigen.primme import distributed_primme_eigsh as eigsh
from fulqrum_gpu.eigen.primme.options import METHODS
from fulqrum_gpu.parallel.local import LocalComm

DENSE = matrix(90)
VALUES = np.linalg.eigvalsh(DENSE)
ORDERS = {"SA": lambda e: e, "LA": lambda e: -e, "SM": abs, "LM": lambda e: -abs(e)}


@pytest.mark.parametrize("which", ORDERS)
@pytest.mark.parametrize(("n", "k"), [(90, 3), (1, 1), (2, 1), (2, 2), (3, 2), (7, 7), (20, 15)])
@pytest.mark.parametrize("preconditioned", [False, True])
def test_targets(which, n, k, preconditioned):
    dense = matrix(n)
    diagonal = np.diag(dense) if preconditioned else None
    values, vectors = eigsh(dense, k, 1e-8, which=which, precond_diag_local=diagonal)
    expected = sorted(np.linalg.eigvalsh(dense), key=ORDERS[which])[:k]
    assert_pairs(dense, values, vectors, expected, 1e-8)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n", [4, 90])
def test_methods(method, n, capfd):
    dense, options = matrix(n), {"method": method, "precond_diag_local": np.diag(matrix(n))}
    values, vectors = eigsh(dense, 2, 1e-7, **options)
    assert_pairs(dense, values, vectors, np.linalg.eigvalsh(dense)[:2], 1e-7)
    values, vectors, stats = eigsh(
        dense, 2, 1e-7, maxiter=3, return_unconverged=True, return_stats=True, **options
    )
    residuals = np.linalg.norm(dense @ vectors - vectors * values, axis=0)
    np.testing.assert_allclose(stats["rnorms"], residuals, atol=1e-10)
    assert stats["numMatvecs"] <= 8 and capfd.readouterr().out == ""


@pytest.mark.parametrize(
    "options",
    [
        {"ncv": 4, "minRestartSize": 2, "maxPrevRetain": 1},
        {"ncv": 3},
        {"ncv": 500, "maxPrevRetain": 0},
        {"maxBlockSize": 3},
        {"initBasisMode": "krylov", "method": "GD_plusK"},
        {"initBasisMode": "primme_init_random"},
        {"v0_local": np.arange(90)},
        {"v0_local": np.eye(90)[:, :30]},
    ],
)
def test_sizes_and_starts(options):
    values, vectors = eigsh(DENSE, 3, 1e-8, precond_diag_local=np.diag(DENSE), **options)
    assert_pairs(DENSE, values, vectors, VALUES[:3], 1e-8)


def test_results_come_as_asked(capsys):
    seen = []
    options = {"return_eigenvectors": False, "tol": 1e-6}
    assert eigsh(csr_array(DENSE), 2, **options) == pytest.approx(VALUES[:2])
    operator = Rows(DENSE, LocalComm(), [90])
    values, stats = eigsh(
        operator, 1, return_stats=True, monitor=lambda *p: seen.append(p), printLevel=2, **options
    )
    assert stats["numMatvecs"] == operator.products == len(seen) + 1
    assert stats["converged"] and stats["rnorms"] < 1e-6 <= seen[-1][1]
    assert 0 < stats["timeMatvec"] < stats["elapsedTime"]
    assert seen[-1][0] == pytest.approx(values[0])
    assert len(capsys.readouterr().out.splitlines()) == len(seen)


def test_an_exact_start_takes_one_product():
    start = np.linalg.eigh(DENSE)[1][:, 0]
    assert eigsh(DENSE, 1, v0_local=start, return_stats=True)[2]["numMatvecs"] == 1


@pytest.mark.parametrize("seed", range(4))
def test_convergence_tests(seed):
    dense = matrix(90, seed)
    dense -= (np.linalg.eigvalsh(dense)[2] - 1e-3) * np.eye(90)  # the third root is near zero

    def solve(conv, tol, **options):
        values, _, stats = eigsh(dense, 3, tol, conv=conv, ncv=7, return_stats=True, **options)
        return values, stats["rnorms"]

    values, residuals = solve("rel", 1e-4)
    assert (residuals <= 1e-4 * abs(values)).all() and residuals.max() > 1e-12
    assert 1e-6 < solve("norm", 1e-6)[1].max() < 1e-6 * np.linalg.norm(dense, 2)
    assert solve("norm", 0)[1].max() < 1e-10
    values, residuals = solve("energy", 1e-14, energy_tol=1e-7)
    assert values == pytest.approx(np.linalg.eigvalsh(dense)[:3], abs=1e-5)
    assert residuals.max() > 1e-6
    assert solve("energy", 1e-14, energy_tol=1.0, resnorm_cap=1e-7)[1].max() < 1e-7


def test_the_cap_raises_or_warns(caplog):
    with pytest.raises(RuntimeError, match="limit of 5 products"):
        eigsh(aslinearoperator(DENSE), 2, maxiter=5)
    _, vectors, stats = eigsh(DENSE, 2, maxiter=5, return_unconverged=True, return_stats=True)
    assert vectors.shape == (90, 2) and stats["numMatvecs"] == 5 and not stats["converged"]
    assert "did not converge" in caplog.text


def test_the_start_reaches_a_lower_state_of_another_symmetry():
    hidden = np.diag(np.linspace(-6.0, -5.0, 10)) - 0.4 * (1 - np.eye(10))
    dense = block_diag(DENSE, hidden)
    assert np.diag(dense).argmin() < 90 and np.linalg.eigvalsh(hidden)[0] < VALUES[0]
    values, _ = eigsh(dense, 1, precond_diag_local=np.diag(dense))
    assert values == pytest.approx(np.linalg.eigvalsh(hidden)[:1], abs=1e-5)


@pytest.mark.parametrize("preconditioned", [False, True])
def test_the_start_is_the_same_on_any_number_of_ranks(preconditioned):
    dense = DENSE - np.diag(np.diag(DENSE) % 3)  # many equal diagonal elements

    def first_values(sizes):
        def work(comm):
            operator = Rows(dense, comm, sizes)
            diagonal = operator.diagonal.round() if preconditioned else None
            return eigsh(
                operator, 2, maxiter=2, precond_diag_local=diagonal, return_unconverged=True
            )[0]

        return on_threads(len(sizes), work)[-1]

    np.testing.assert_allclose(first_values([90]), first_values([40, 0, 50]), atol=1e-12)


def test_the_start_is_the_same_on_a_grid_of_blocks():
    options = {"maxiter": 2, "return_unconverged": True, "return_eigenvectors": False}
    grid = np.arange(90).reshape(9, 10)
    order = np.concatenate([grid[:, :3].ravel(), grid[:, 3:].ravel()])

    def work(comm):
        operator = Rows(DENSE[np.ix_(order, order)], comm, [27, 63])
        operator.alpha_strings, operator.beta_range = range(10), (0, 9)
        operator.alpha_range = [(0, 3), (3, 10)][comm.rank]
        return eigsh(operator, 2, **options)

    np.testing.assert_allclose(on_threads(2, work)[0], eigsh(DENSE, 2, **options), atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"k": 91}, "exceeds the dimension"),
        ({"tol": float("nan")}, "tol must be"),
        ({"which": "BE"}, "which must be"),
        ({"method": "primme_smallest"}, "method must be"),
        ({"conv": "fast"}, "conv must be"),
        ({"maxiter": 2.5}, "maxiter must be"),
        ({"ncv": 4, "minRestartSize": 3, "maxPrevRetain": 1}, "less than ncv"),
        ({"initBasisMode": 7}, "initBasisMode must be"),
        ({"gpu": "yes"}, "gpu must be"),
        ({"gpu": True}, "different arguments"),
        ({"v0_local": np.ones(44)}, "holds 45 elements"),
        ({"v0_local": np.ones(45, complex)}, "real numbers"),
        ({"precond_diag_local": np.full(45, np.inf)}, "non-finite"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(options, message):
    def work(comm):
        return eigsh(Rows(DENSE, comm, [45, 45]), **{"k": 1} | (options if comm.rank else {}))

    for error in on_threads(2, work):
        assert isinstance(error, ValueError) and message in str(error)


def test_unusable_operators_and_starts_are_refused():
    huge = Rows(DENSE, LocalComm(), [90])
    huge.shape, huge.n_local = (2**31, 2**31), 2**31
    for operator, options, message in [
        (huge, {}, r"fewer than 2\^31"),
        (Rows(DENSE, LocalComm(), [80]), {}, "hold 80 elements"),
        (DENSE[:5], {}, "square"),
        (DENSE * 1j, {}, "real"),
        ("H", {}, "matvec_local"),
        (DENSE, {"v0_local": np.zeros(90)}, "zero on every rank"),
        (DENSE, {"gpu": True}, "does not multiply vectors on a GPU"),
    ]:
        with pytest.raises(ValueError, match=message):
            eigsh(operator, 1, **options)


def test_the_place_of_the_basis_is_logged(caplog):
    with caplog.at_level(logging.INFO, "fulqrum_gpu"):
        eigsh(DENSE, 1)
    assert "on the host: the operator does not" in caplog.text


def test_mpi_ranks_share_an_exception_and_then_solve(mpirun):
    done = mpirun(3, primme_cases.__file__, timeout=120)
    assert done.returncode == 0, done.stderr
    reports = json.loads(done.stdout)
    assert ["bad monitor" in report["error"] for report in reports] == [True] * 3
    vectors = np.array([row for report in reports for row in report["vectors"]])
    assert_pairs(DENSE, np.array(reports[1]["values"]), vectors, VALUES[:2], 1e-8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"gpu": "auto"},
        {"gpu": True, "maxBlockSize": 2},
        {"gpu": True, "method": "PRIMME_JDQMR", "which": "LM"},
        {"gpu": True, "ncv": 4, "minRestartSize": 2, "initBasisMode": "krylov"},
    ],
)
def test_the_basis_on_the_gpu(options, caplog):
    import cupy

    operator = Rows(DENSE, LocalComm(), [90], cupy)
    with caplog.at_level(logging.INFO, "fulqrum_gpu"):
        values, vectors = eigsh(
            operator, 3, 1e-8, precond_diag_local=cupy.asarray(operator.diagonal), **options
        )
    assert "basis on the GPU" in caplog.text
    expected = sorted(VALUES, key=ORDERS[options.get("which", "SA")])[:3]
    assert_pairs(DENSE, values, vectors, expected, 1e-8)
