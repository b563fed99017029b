"""The product on a list, through FullStrsGPUHamiltonian."""

import numpy as np
import pytest
from checks import flatten
from listed import cases, check_operator, close, in_two_parts, sample
from reference import on_ranks, random_problem

import fulqrum_gpu
from fulqrum_gpu import (
    FullStrsGPUHamiltonian,
    GpuConfig,
    LocalComm,
    MolecularHamiltonian,
    distributed_primme_eigsh,
    solve,
)
from fulqrum_gpu.devices import cpu_list, cuda_list
from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.model import determinants
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.operators import list_elements
from fulqrum_gpu.tables.list_items import ListShape

needs_primme = pytest.mark.skipif(primme_status(gpu=False) is not None, reason="no PRIMME")


@pytest.mark.parametrize("ranks", [1, 2, 3, 6])
def test_products_and_density_matrices(ranks, engine, device):
    for case in cases().values():
        records = on_ranks(
            ranks, lambda comm, case=case: check_operator(case, comm, engine=engine, device=device)
        )
        assert records[0]["engine"] == engine and records[0]["reasons"]["engine"] == "asked for"


@pytest.mark.parametrize("seed", range(6))
def test_random_lists(seed, device):
    rng = np.random.default_rng(seed)
    norb, kind = int(rng.integers(3, 8)), ("restricted", "unrestricted", "fourfold")[seed % 3]
    nelec = rng.integers(1, norb + 1, 2).tolist()
    problem = random_problem(seed, norb, nelec, (25, 25), kind, irreps=2 ** (seed % 5))
    case = sample(problem, int(rng.integers(1, problem.size + 1)), seed)
    on_ranks(1 + seed % 4, lambda comm: check_operator(case, comm, engine="listed", device=device))


def test_rows_in_several_pieces_items_and_threads(monkeypatch, device):
    """A GPU cuts a row that is wider than its bitmap, and sums only part of it in shared memory."""
    problem = random_problem(0, 9, (4, 1), (100, 6))
    monkeypatch.setattr(cpu_list, "LEAST_ELEMENTS", 16)
    monkeypatch.setattr(cuda_list, "MANY_LINKS", 0)
    for name in ("MIXED", "BETA", "ALPHA"):
        monkeypatch.setattr(cuda_list, name, getattr(cuda_list, name)._replace(cached=20))
    check_operator(sample(problem, 400), engine="listed", device=device, build_threads=3)
    monkeypatch.setattr(cuda_list, "ListShape", lambda *_: ListShape(40, 50, 70, 9))
    monkeypatch.setattr(cpu_list.CpuLists, "shape", ListShape(40, 50, 70, 9))
    options = {"engine": "listed", "device": device, "build_threads": 1}
    on_ranks(2, lambda comm: check_operator(sample(problem, 400), comm, **options))


def test_same_spin_elements_in_parts(monkeypatch, device):
    monkeypatch.setattr(list_elements, "PART", 11)
    for ranks, name in ((1, "restricted"), (2, "fourfold"), (3, "unrestricted")):
        options = {"case": cases()[name], "engine": "listed", "device": device}
        on_ranks(ranks, lambda comm, options=options: check_operator(comm=comm, **options))


def test_more_strings_than_the_first_table_holds(monkeypatch):
    monkeypatch.setattr(determinants, "_FIRST_ROOM", 2)
    check_operator(cases()["restricted"], engine="listed", device="cpu")


@pytest.mark.parametrize("norb", [64, 65, 128])
def test_orbitals_across_the_words(norb, engine, device):
    case, used = cases()["restricted"], [0, 31, 32, 53, min(63, norb - 2), norb - 1]
    h1, pairs = np.zeros((norb, norb)), np.zeros((norb * (norb + 1) // 2,) * 2)
    h1[np.ix_(used, used)] = case.problem.h1[0]
    high, low = np.maximum.outer(used, used).ravel(), np.minimum.outer(used, used).ravel()
    labels = high * (high + 1) // 2 + low
    pairs[np.ix_(labels, labels)] = case.problem.eri[0].reshape(36, 36)
    hamiltonian = MolecularHamiltonian(h1, pairs, case.problem.constant)
    alpha, beta = (
        [sum((string >> i & 1) << p for i, p in enumerate(used)) for string in spin]
        for spin in (case.alpha, case.beta)
    )
    shifts = range(0, norb, 64)
    keys = [
        [s >> k & 2**64 - 1 for s in pair for k in shifts] for pair in zip(alpha, beta, strict=True)
    ]
    keys, vector = np.array(keys, np.uint64), np.cos(np.arange(case.size))
    options = {"comm": LocalComm(), "device": device, "config": GpuConfig(engine=engine)}
    with FullStrsGPUHamiltonian(hamiltonian, keys[::-1], **options) as op:
        np.testing.assert_array_equal(op.keys, keys)
        close(op @ vector, case.dense @ vector)
        expected = case.problem.rdms(case.padded(vector))[0]
        close([g[np.ix_(used, used)] for g in op.compute_rdms(vector)], expected)
    with solve(hamiltonian, determinants=(alpha, beta), tol=1e-7, **options) as result:
        assert [spin.tolist() for spin in result.determinants] == [alpha, beta]
        close(result.energies, np.linalg.eigvalsh(case.dense)[:1], 1e-10)
        state = result.amplitudes()
        close(result.spin_square, state @ case.spin_square() @ state)


def test_the_engines_agree_on_a_longer_list_and_the_cheaper_is_chosen(device):
    hamiltonian, strings = generated_problem(14, 4, 300)
    strings, rng = strings.to_ints().astype(np.uint64), np.random.default_rng(0)
    options = {"comm": LocalComm(), "device": device}
    for count, cheaper in ((900, "listed"), (300_000, "masked")):
        keys = strings[(300 * rng.random((count, 2)) ** 1.5).astype(int)]
        found = []
        for engine in ("auto", "listed" if cheaper == "masked" else "masked"):
            with FullStrsGPUHamiltonian(hamiltonian, keys, engine=engine, **options) as op:
                vector = np.cos(np.arange(op.n_local)) / np.sqrt(op.n_local)
                found.append(np.append(op @ vector, flatten(op.compute_rdms(vector, rank=2))))
                if engine == "auto":
                    assert op.run_record["engine"] == cheaper
                    assert "counted work" in op.run_record["reasons"]["engine"]
        close(*found)


@needs_primme
def test_with_primme(engine, device):
    case = cases()["unrestricted"]

    def lowest(comm):
        options = {"comm": comm, "engine": engine, "device": device}
        with FullStrsGPUHamiltonian(case.hamiltonian(), case.keys(), **options) as op:
            values, vectors = distributed_primme_eigsh(
                op, 2, 1e-8, precond_diag_local=op.diag_local
            )
            return values, op.gather(vectors[:, 0])

    for values, state in on_ranks(2, lowest):
        close(values, np.linalg.eigvalsh(case.dense)[:2], 1e-10)
        close(case.dense @ state, values[0] * state, 1e-6)


@needs_primme
@pytest.mark.parametrize(("k", "gpu"), [(1, "auto"), (2, False)])
def test_primme_does_not_stay_in_the_part_where_it_starts(k, gpu, engine, device):
    case = in_two_parts(0.3)

    def lowest(comm):
        options = {"comm": comm, "engine": engine, "device": device}
        with FullStrsGPUHamiltonian(case.hamiltonian(), case.keys(), **options) as op:
            start = np.eye(case.size)[np.argsort(case.dense.diagonal())[:k]]
            given = {"v0_local": np.array([*map(op.scatter, start)]).T, "gpu": gpu}
            given |= {"precond_diag_local": op.diag_local, "return_eigenvectors": False}
            values, stats = distributed_primme_eigsh(op, k, 1e-7, return_stats=True, **given)
            close(values, np.linalg.eigvalsh(case.dense)[:k], 1e-10)
            with pytest.raises(RuntimeError, match="a limit in the search for a lower state"):
                distributed_primme_eigsh(op, k, 1e-7, stats["numMatvecs"] - 1, **given)

    on_ranks(2, lowest)


@pytest.mark.gpu
def test_vectors_may_stay_on_the_gpu(engine):
    import cupy

    case = cases()["restricted"]
    options = {"comm": LocalComm(), "engine": engine, "device": "gpu"}
    with FullStrsGPUHamiltonian(case.hamiltonian(), cupy.asarray(case.keys()), **options) as op:
        x, y = cupy.arange(case.size, dtype=float), cupy.full(case.size, np.nan)
        assert op.supports_device_matvec and op.matvec_local(x, out=y) is y
        close(y.get(), case.dense @ x.get(), 1e-10)


def test_it_is_in_the_module_that_fulqrum_names():
    from fulqrum_gpu.full_strs import FullStrsGPUHamiltonian as there

    assert (
        there is fulqrum_gpu.FullStrsGPUHamiltonian is fulqrum_gpu.full_strs.FullStrsGPUHamiltonian
    )


@pytest.mark.parametrize(
    ("keys", "options", "cause"),
    [
        ([[[7, 7]], [[7, 7, 0, 0]]], {}, r"must be \(n, 2\) uint64"),
        ([[[7, 7]], [[7.0, 7.0]]], {}, "got float64"),
        ([[[7, 7]], [[7, -7]]], {}, "negative"),
        ([[[7, 7]], [[7, 3]]], {}, r"mixed electron counts: the ranks' beta strings have \[2, 3\]"),
        ([[[7, 7]], [[7, 7], [7, 7], [15, 7]]], {}, "alpha .* index 2: mixed electron counts"),
        ([[[7, 7]], [[7, 67]]], {}, "orbital 6 is occupied"),
        ([[], []], {}, "empty on every rank"),
        ([[[7, 7]]] * 2, {"engine": "hash"}, "engine .*listed.*masked"),
        ([[[7, 7]]] * 2, {"process_grid": (2, 1)}, "process grid is 1 x 2"),
    ],
)
def test_refusals_reach_every_rank(keys, options, cause):
    def refused(comm):
        with pytest.raises(ValueError, match=cause):
            hamiltonian = cases()["restricted"].hamiltonian()
            FullStrsGPUHamiltonian(hamiltonian, keys[comm.Get_rank()], comm=comm, **options)

    on_ranks(2, refused)
