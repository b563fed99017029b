"""Cases beyond the dense reference: against PySCF, and the GPU against the CPU."""

import itertools

import numpy as np
import pytest
from reference import random_integrals, random_problem, random_strings

from fulqrum_gpu import GpuConfig, LocalComm, MolecularHamiltonian, TileGPUResidentHamiltonian
from fulqrum_gpu.devices import cpu, cuda_kernels
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.model.strings import all_strings
from fulqrum_gpu.operators.spin import add_spin_square
from fulqrum_gpu.parallel import windows


def operator(hamiltonian, alpha, beta, **options):
    return TileGPUResidentHamiltonian(hamiltonian, alpha, beta, comm=LocalComm(), **options)


@pytest.mark.parametrize(("nelec", "irreps"), [((4, 4), 1), ((7, 3), 4)])
def test_against_pyscf(nelec, irreps):
    fci = pytest.importorskip("pyscf.fci")
    rng, norb = np.random.default_rng(1), 10
    (h1, _), (eri, _, _) = random_integrals(rng, norb, irreps=irreps)
    strings = [random_strings(rng, norb, n, 100) for n in nelec]
    places = np.ix_(
        *(fci.cistring.strs2addr(norb, n, s) for n, s in zip(nelec, strings, strict=True))
    )
    vector = rng.normal(size=100 * 100) / 100
    full = np.zeros([fci.cistring.num_strings(norb, n) for n in nelec])
    full[places] = vector.reshape(100, 100).T
    absorbed = fci.direct_spin1.absorb_h1e(h1, eri, norb, nelec, 0.5)
    expected = fci.direct_spin1.contract_2e(absorbed, full, norb, nelec)[places].T.ravel()
    ones, twos = fci.direct_spin1.make_rdm12s(full, norb, nelec, reorder=True)
    with operator(MolecularHamiltonian(h1, eri), *strings, device="cpu") as op:
        np.testing.assert_allclose(op @ vector, expected, rtol=0, atol=1e-12)
        for ours, theirs in zip(op.compute_rdms(vector, rank=2), (ones, twos), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)
        summed = op.compute_rdms(vector, rank=2, spin_summed=True)
    for ours, theirs in zip(summed, fci.direct_spin1.make_rdm12(full, norb, nelec), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)


def test_labels_cut_into_several_passes(monkeypatch):
    monkeypatch.setattr(cpu, "_COEFFICIENT_BYTES", 3000)
    problem = random_problem(0, 8, (3, 4), (40, 30), "fourfold")
    vector = np.random.default_rng(0).normal(size=problem.size)
    with operator(problem.hamiltonian(), problem.alpha, problem.beta, device="cpu") as op:
        assert op.run_record["mixed_passes"] > 4
        np.testing.assert_allclose(op @ vector, problem.dense() @ vector, rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("device", "variant"),
    [
        ("cpu", "NARROW"),
        *(pytest.param("gpu", v, marks=pytest.mark.gpu) for v in ("NARROW", "WIDE")),
    ],
)
def test_more_strings_than_a_window(device, variant, monkeypatch):
    """43,758 alpha strings; swapping the spins must transpose the product."""
    monkeypatch.setattr(cuda_kernels, "NARROW", getattr(cuda_kernels, variant))
    rng = np.random.default_rng(0)
    pairs = rng.normal(size=(171, 171)) * (rng.random((171, 171)) < 0.01)
    hamiltonian = MolecularHamiltonian(np.eye(18), pairs + pairs.T)
    many, few = all_strings(18, 8), [1, 2, 1 << 17]
    vector = rng.normal(size=(3, len(many)))
    with operator(hamiltonian, many, few, device=device) as op:
        product = op.matvec_local(vector)
    with operator(hamiltonian, few, many, device="cpu") as op:
        np.testing.assert_allclose(product, op.matvec_local(vector.T).T, rtol=0, atol=1e-10)


def test_symmetry_threshold():
    problem = random_problem(4, 6, (3, 3), irreps=4)
    noise = random_integrals(np.random.default_rng(0), 6)[1][0]
    problem.eri = (problem.eri[0] + 1e-12 * noise,) * 3
    vector = np.random.default_rng(0).normal(size=problem.size)
    passes, errors = [], []
    for threshold in (1e-11, 0):
        config = GpuConfig(symmetry_threshold=threshold)
        with operator(problem.hamiltonian(), problem.alpha, problem.beta, config=config) as op:
            passes.append(op.run_record["mixed_passes"])
            errors.append(np.abs(op @ vector - problem.dense() @ vector).max())
    assert passes[0] > passes[1] == 1
    assert errors[1] < 1e-13 < errors[0] < 1e-10


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "kernels"),
    list(itertools.product([(14, 7, 700), (44, 6, 600), (70, 3, 333)], ["auto", "sm80", "fma"])),
)
def test_gpu_equals_cpu(case, kernels, monkeypatch):
    monkeypatch.setattr(windows, "SLAB", 1 << 17)
    hamiltonian, strings = generated_problem(*case)
    beta = strings.words[:301]
    vector = np.random.default_rng(0).normal(size=len(strings) * len(beta))
    found = []
    for device in ("cpu", "gpu"):
        config = GpuConfig(kernels=kernels)
        with operator(hamiltonian, strings, beta, device=device, config=config) as op:
            unit = vector / np.linalg.norm(vector)
            ones, twos = (
                op.compute_rdms(unit, rank=2) if case[0] < 50 else (op.compute_rdms(unit), ())
            )
            found.append([op @ vector, *ones, *twos])
    for on_cpu, on_gpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, rtol=0, atol=1e-11)


@pytest.mark.gpu
def test_a_block_of_more_than_two_to_the_31_elements():
    """For a vector on the last 40 rows, those rows of the product need only a small operator."""
    import cupy

    if cupy.cuda.runtime.memGetInfo()[0] < 45e9:
        pytest.skip("it needs 45 GB on the GPU")
    hamiltonian, strings = generated_problem(26, 6, 46_500)
    n, rng = len(strings), np.random.default_rng(0)
    tail = rng.normal(size=(40, n))
    with operator(hamiltonian, strings, strings.words[-40:], device="cpu") as op:
        expected, rdms = op.matvec_local(tail), op.compute_rdms(tail)
    with operator(hamiltonian, strings, strings, device="gpu") as op:
        assert op.n_local - tail.size > 2**31
        x = cupy.zeros((n, n))
        x[-40:] = cupy.asarray(tail)
        y = op.matvec_local(x)
        np.testing.assert_allclose(y[-40:].get(), expected, rtol=0, atol=1e-10)
        np.testing.assert_allclose(op.compute_rdms(x), rdms, rtol=1e-10, atol=1e-7)
        dot = op._runtime.device.vectors.dots(x.reshape(1, -1), y.reshape(-1))[0]
        assert dot == pytest.approx(np.vdot(tail, expected), rel=1e-11)
        del x, y


def test_spin_square_across_stretches_of_columns(device):
    """With (6, 1) electrons S is 5/2 or 7/2, so the two factors together annihilate anything."""
    hamiltonian = MolecularHamiltonian(np.eye(12), np.zeros((78, 78)))
    with operator(hamiltonian, all_strings(12, 6), all_strings(12, 1), device=device) as op:
        storage, on = op._storage, op._runtime.device
        x, found = on.xp.asarray(np.random.default_rng(0).normal(size=op.n_local)), []
        for spin in (2.5, 3.5):
            x, source = on.zeros(op.n_local), x
            add_spin_square(storage, source, x, 1.0, spin * (spin + 1))
            found.append(np.abs(on.to_host(x)).max())
    assert found[0] > 1 and found[1] < 1e-11
