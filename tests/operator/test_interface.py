"""The operator's members, its refusals and its memory plan."""

import io
import json
import logging
import re

import numpy as np
import pytest
import scipy.sparse.linalg
from reference import on_ranks, random_problem

from fulqrum_gpu import (
    GpuConfig,
    GPUHamiltonian,
    LocalComm,
    TileGPUResidentHamiltonian,
    configure_gpu_logging,
    solve,
)
from fulqrum_gpu.devices.cpu import CpuDevice
from fulqrum_gpu.log import log
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.operators import terms

PROBLEM = random_problem(0, 6, (3, 2), (17, 11), irreps=2)
VECTOR = np.random.default_rng(0).normal(size=PROBLEM.size)
PRODUCT = PROBLEM.dense() @ VECTOR


def operator(comm=None, **options):
    strings = PROBLEM.alpha, PROBLEM.beta
    return TileGPUResidentHamiltonian(
        PROBLEM.hamiltonian(), *strings, comm=comm or LocalComm(), **options
    )


def test_the_forms_of_a_vector(device):
    with operator(device=device) as op:
        for form in (
            VECTOR.tolist(),
            VECTOR[:, None],
            VECTOR.reshape(11, 17),
            np.repeat(VECTOR, 2)[::2],
        ):
            found = op.matvec_local(form)
            assert found.shape == np.shape(form)
            np.testing.assert_allclose(found.ravel(), PRODUCT)
        for out in (
            np.full(op.n_local, np.nan),
            np.empty((op.n_local, 2))[:, 0],
            alias := VECTOR.copy(),
        ):
            assert op.matvec_local(alias if out is alias else VECTOR, out=out) is out
            np.testing.assert_allclose(out, PRODUCT)
        np.testing.assert_allclose(op @ (VECTOR * 1j), PRODUCT * 1j)
        np.testing.assert_allclose(
            op.T @ np.eye(op.n_local, 3, dtype=int), PROBLEM.dense()[:, :3], atol=1e-12
        )
        for bad in (VECTOR[1:], VECTOR.reshape(17, 11), VECTOR * 1j):
            with pytest.raises(ValueError, match="vector"):
                op.matvec_local(bad)
        with pytest.raises(ValueError, match="out must be"):
            op.matvec_local(VECTOR, out=np.empty(op.n_local, np.float32))
        with pytest.raises(ValueError, match="1 or 2"):
            op.compute_rdms(VECTOR, rank=3)
    op.close()
    with pytest.raises(ValueError, match="closed"):
        op.matvec_local(VECTOR)


@pytest.mark.gpu
def test_cupy_in_and_out():
    import cupy

    with operator(device="gpu") as op:
        x, out = cupy.asarray(VECTOR), cupy.empty(op.n_local)
        assert op.supports_device_matvec and op.matvec_local(x, out=out) is out
        np.testing.assert_allclose(out.get(), PRODUCT)
        with cupy.cuda.Stream(non_blocking=True):
            np.testing.assert_allclose(op.matvec_local(x).get(), PRODUCT)
        np.testing.assert_allclose(op.matvec_local(x, out=x).get(), PRODUCT)
    with operator(device="cpu") as op, pytest.raises(ValueError, match="runs on the CPU"):
        op.matvec_local(x)


def test_members_on_a_grid(device):
    def check(comm):
        config = GpuConfig(exchange="ring")
        with operator(comm, process_grid=(3, 2), config=config, device=device) as op:
            assert comm.rank == op.coord_alpha * 2 + op.coord_beta and op.comm is comm
            block = VECTOR.reshape(11, 17)[slice(*op.beta_range), slice(*op.alpha_range)]
            assert block.shape == (op.n_b_local, op.n_a_local) and block.size == op.n_local
            np.testing.assert_array_equal(op.scatter(VECTOR), block.ravel())
            before = op.predicted_hbm_split()
            op.matvec_local(block)
            assert (
                sum(op.predicted_hbm_split()) == sum(before) == sum(op.predicted_hbm_bytes.values())
            )
            assert op.predicted_hbm_split()[0] > before[0]
            sizes = comm.allgather(op.n_local)
            assert op.last_timing["received_bytes"] == 8 * (
                sum(sizes[r] for r in op.source_ranks) - op.n_local
            )
            assert 0 < op.last_timing["compute"] < op.last_timing["wall"]
            op.reset_cache()
            assert op.predicted_hbm_split() == before
            op.verify_hbm_fits()
            assert op.min_free_hbm_bytes > 0 and op.construction_timing["total"] > 0
            record = json.loads(json.dumps(op.run_record))
            assert record["process_grid"] == [3, 2] and record["reasons"]["exchange"] == "asked for"
            np.testing.assert_allclose(op @ VECTOR, PRODUCT)
            return json.loads(json.dumps(op.partition_diagnostic()))

    singles = sum((a ^ b).bit_count() == 2 for a in PROBLEM.alpha for b in PROBLEM.alpha)
    assert sum(found["alpha_singles"] for found in on_ranks(6, check)) == 2 * singles


def test_unlinked_blocks_are_not_sent():
    problem = random_problem(0, 8, (3, 1))
    alpha = [0b00000111, 0b00001011, 0b11010000, 0b11100000]

    def check(comm):
        options = {"comm": comm, "process_grid": (2, 1), "config": GpuConfig(exchange="ring")}
        with TileGPUResidentHamiltonian(problem.hamiltonian(), alpha, [1], **options) as op:
            op.matvec_local(np.ones(2))
            return op.source_ranks, op.last_timing["sent_bytes"]

    assert on_ranks(2, check) == [([0], 0), ([1], 0)]


def test_new_integrals_keep_the_links_and_lose_the_symmetry(device, monkeypatch):
    other = random_problem(9, 6, (3, 2), kind="fourfold")
    other = type(other)(other.h1, other.eri, 2.0, PROBLEM.alpha, PROBLEM.beta, 4)

    def check(comm):
        with operator(comm, device=device) as op:
            assert any(op.run_record["orbital_symmetries"]) and op.diag_local.size
            graph = op._storage.subspace.alpha.graph
            op.update_integrals(other.hamiltonian())
            assert op._storage.subspace.alpha.graph is graph and not any(
                op.run_record["orbital_symmetries"]
            )
            np.testing.assert_allclose(op @ VECTOR, other.dense() @ VECTOR)
            np.testing.assert_allclose(op.gather(op.diag_local), other.dense().diagonal())
            with pytest.raises(ValueError, match="5 orbitals, not 6"):
                op.update_integrals(random_problem(0, 5, (1, 1)).hamiltonian())

    on_ranks(2, check)


def test_workers_in_one_process_serve_scipy(device):
    strings = {"alpha_strs": PROBLEM.alpha, "beta_strs": PROBLEM.beta}
    with GPUHamiltonian(
        PROBLEM.hamiltonian(), None if device == "cpu" else [0], device=device, **strings
    ) as op:
        np.testing.assert_allclose(op @ VECTOR, PRODUCT)
    with GPUHamiltonian(PROBLEM.hamiltonian(), [0, 0, 0], device=device, **strings) as op:
        values, vectors = scipy.sparse.linalg.eigsh(op, 2, which="SA", v0=VECTOR, tol=1e-9)
        np.testing.assert_allclose(values, np.linalg.eigvalsh(PROBLEM.dense())[:2])
        np.testing.assert_allclose(
            op.compute_rdms(vectors[:, 0]), PROBLEM.rdms(vectors[:, 0])[0], atol=1e-12
        )
        assert op.run_record["ranks"] == 3 and op.run_record["backend"] == "inproc"
    with pytest.raises(ValueError, match="closed"):
        op @ VECTOR


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"process_grid": (2, 2)}, "product is the rank count 1"),
        ({"process_grid": "1x1"}, "process_grid"),
        ({"device": "tpu"}, "device must be one of"),
        ({"comm_backend": "ucx"}, "backend must be one of"),
        ({"comm_backend": "nccl", "device": "cpu"}, "nccl backend cannot work here"),
        ({"comm_backend": "cuda_mpi"}, "cuda_mpi backend cannot work here"),
        ({"gpu_ids": [99]}, "GPU"),
        ({"build_threads": -1}, "build_threads"),
        ({"intra_node_size": 0}, "intra_node_size"),
        ({"config": {}}, "GpuConfig"),
        ({"comm": "world"}, "communicator"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        operator(**options)


def test_settings_from_the_environment(monkeypatch):
    monkeypatch.setenv("FQ_EXCHANGE", "Ring")
    monkeypatch.setenv("FQ_EXCHANGE_DOUBLE_BUFFER", "0")
    monkeypatch.setenv("FQ_BUILD_THREADS", "3")
    assert GpuConfig.from_environ() == GpuConfig(
        exchange="ring", double_buffer=False, build_threads=3
    )
    assert operator().run_record["threads"] == 3
    assert operator(build_threads=2).run_record["threads"] == 2
    with pytest.warns(UserWarning, match="FQ_EXCHANG is ignored"):
        GpuConfig.from_environ({"FQ_EXCHANG": "ring"})
    with pytest.raises(ValueError, match="FQ_HBM_FREE_FRACTION=2"):
        GpuConfig.from_environ({"FQ_HBM_FREE_FRACTION": "2"})


def test_log_modes(monkeypatch):
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    lines = []
    for mode in ("quiet", "summary", "detailed", "trace"):
        configure_gpu_logging(mode, stream=(stream := io.StringIO()))
        operator().matvec_local(VECTOR)
        lines.append(stream.getvalue().count("\n"))
    log.setLevel(logging.NOTSET)
    assert 0 == lines[0] < lines[1] < lines[2] < lines[3] and len(log.handlers) == 1


def test_a_job_that_cannot_fit_is_refused_with_a_rank_count_that_can(monkeypatch):
    hamiltonian, strings = generated_problem(14, 7, 3000)
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda self: 300_000_000)
    monkeypatch.setattr(terms.HamiltonianTerms, "recipes", lambda *_: 1 / 0)

    def refusal(comm):
        with pytest.raises((RuntimeError, ZeroDivisionError)) as caught:
            solve(hamiltonian, strings, comm=comm, device="cpu")
        return str(caught.value)

    need, enough = map(
        int, re.search(r"\((\d+) bytes.* fit on (\d+) ranks", refusal(LocalComm())).groups()
    )
    assert need > 3 * 8 * 3000**2
    assert all("do not fit" in message for message in on_ranks(enough - 1, refusal))
    assert all("division by zero" in message for message in on_ranks(enough, refusal))


def test_a_huge_full_ci_is_refused_before_any_table():
    hamiltonian, _ = generated_problem(22, 11, 1)
    with pytest.raises(ValueError, match=r"do not fit .* more than \d+ ranks"):
        solve(hamiltonian, comm=LocalComm())


def test_auto_gives_up_speed_for_memory(monkeypatch):
    hamiltonian, strings = generated_problem(10, 5, 252)

    def record(comm):
        with TileGPUResidentHamiltonian(
            hamiltonian, strings, strings, comm=comm, device="cpu"
        ) as op:
            return op.run_record

    assert on_ranks(6, record)[0]["exchange"] == "panel"
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda self: 1_250_000)
    found = on_ranks(6, record)[0]
    assert found["exchange"] == "ring" and "panel needs" in found["reasons"]["exchange"]


def test_verify_names_the_rank_without_room(monkeypatch):
    def check(comm):
        with operator(comm, device="cpu") as op:
            if comm.rank == 1:
                op._runtime.device.free_bytes = lambda: 10
            with pytest.raises(RuntimeError, match="more on rank 1"):
                op.verify_hbm_fits()

    on_ranks(2, check)


def test_whole_vectors_must_agree_between_ranks():
    def check(comm):
        with operator(comm, device="cpu") as op:
            with pytest.raises(ValueError, match=r"(?i)dimension mismatch"):
                op @ np.ones(PROBLEM.size + comm.rank)
            np.testing.assert_allclose(op @ (VECTOR * (1 + 1e-15 * comm.rank)), PRODUCT)
            with pytest.raises(ValueError, match="same v on every rank"):
                op @ np.random.default_rng(comm.rank).normal(size=(PROBLEM.size, 2))

    with pytest.warns(RuntimeWarning, match="same v on every rank"):
        on_ranks(2, check)
