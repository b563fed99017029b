"""Each test runs on a stand-in, and on the real fulqrum where that is installed."""

import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from interop.fulqrum_stand_in import QubitOperator, StandIn, fermion_terms, jordan_wigner
from listed import cases
from reference import molecule_like, on_ranks, random_problem

from fulqrum_gpu import (
    DistributedMPIGPUHamiltonian,
    FullStrsGPUHamiltonian,
    GpuConfig,
    GPUHamiltonian,
    LocalComm,
    TileGPUResidentHamiltonian,
    read_fcidump,
    solve,
)
from fulqrum_gpu.formats.fulqrum import as_hamiltonian


@pytest.fixture(params=["stand-in", "real"])
def make(request):
    """Builders of an hsub from (width, terms, strings), for fermionic and for qubit terms."""
    if request.param == "stand-in":
        return SimpleNamespace(
            fermionic=lambda width, terms, *rest: StandIn(
                width, jordan_wigner(width, terms), *rest
            ),
            qubit=StandIn,
            operator=QubitOperator,
        )
    fq = pytest.importorskip("fulqrum")

    def hsub(operator, strings=None):
        return fq.SubspaceHamiltonian(operator, strings and fq.Subspace(strings))

    def fermionic(width, terms, *rest):
        return hsub(fq.FermionicOperator(width, terms).extended_jw_transformation(), *rest)

    return SimpleNamespace(
        operator=fq.QubitOperator,
        fermionic=fermionic,
        qubit=lambda w, terms, *rest: hsub(fq.QubitOperator(w, terms), *rest),
    )


def texts(problem):
    return [[f"{s:0{problem.norb}b}" for s in spin[::-1]] for spin in (problem.alpha, problem.beta)]


def hsub_of(make, problem, held=True):
    return make.fermionic(
        2 * problem.norb, fermion_terms(problem), texts(problem) if held else None
    )


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("kind", "restricted", "symmetry"),
    [("restricted", True, 8), ("unrestricted", False, 8), ("fourfold", True, 4), ("any", False, 4)],
)
def test_products_and_recovered_symmetry(make, device, kind, restricted, symmetry):
    problem = random_problem(1, 5, (3, 2), (7, 9), "fourfold" if kind == "any" else kind)
    if kind == "any":
        problem = replace(problem, eri=(problem.eri[0], 0.7 * problem.eri[1], -problem.eri[2]))
    hsub, v = hsub_of(make, problem), np.random.default_rng(0).normal(size=problem.size)
    found = as_hamiltonian(hsub)
    assert (found.restricted, found.symmetry) == (restricted, symmetry)
    with DistributedMPIGPUHamiltonian(hsub, comm=LocalComm(), device=device) as op:
        close(op @ v, problem.dense() @ v)
        if not isinstance(hsub, StandIn):
            close(op @ v, hsub @ v)


def test_every_entry_point_takes_the_held_strings(make):
    problem = molecule_like(2, 4, (2, 2), (5, 4))
    hsub, dense, v = hsub_of(make, problem), problem.dense(), np.arange(20.0)
    with GPUHamiltonian(hsub, [0, 0], device="cpu") as op:
        close(op @ v, dense @ v)
    with solve(hsub, comm=LocalComm(), device="cpu") as result:
        close(result.energies[0], np.linalg.eigvalsh(dense)[0])
        assert np.isfinite(result.spin_square[0])

    def product(comm):
        with DistributedMPIGPUHamiltonian(hsub, comm=comm, device="cpu") as op:
            return op @ v

    close(on_ranks(3, product), [dense @ v] * 3)


def test_strings_given_apart(make):
    problem = molecule_like(3, 4, (2, 1), (5, 3))
    hsub, v = hsub_of(make, problem, held=False), np.arange(15.0)
    with TileGPUResidentHamiltonian(hsub, *texts(problem), comm=LocalComm(), device="cpu") as op:
        close(op @ v, problem.dense() @ v)
        other = molecule_like(4, 4)
        other = replace(problem, h1=other.h1, eri=other.eri)
        op.update_integrals(hsub_of(make, other, held=False))
        close(op @ v, other.dense() @ v)
    for entry in (solve, GPUHamiltonian, DistributedMPIGPUHamiltonian):
        with pytest.raises(ValueError, match="holds no subspace"):
            entry(hsub, device="cpu")


def test_pauli_and_projector_letters(make):
    terms = [("XZX", [0, 1, 2], 0.5), ("YZY", [0, 1, 2], 0.5), ("ZZ", [0, 3], 1), ("0", [4], 2)]
    terms += [("+-", [3, 5], 3), ("-+", [3, 5], 3)]  # without its Z: hopping times (1 - 2 n)
    halves = ["001", "010", "100"]
    hsub = make.qubit(6, terms, [halves, halves])
    hop, one = np.fliplr(np.diag([1.0, 0, 1])), np.eye(3)
    expected = np.kron(one, hop) + np.kron(3 * hop + np.diag([2, 0, 2]), one)
    expected += np.kron(np.diag([-1, 1, 1]), np.diag([-1, 1, 1]))
    with GPUHamiltonian(hsub, device="cpu") as op:
        close(op @ np.eye(9), expected)


@pytest.mark.parametrize(
    ("terms", "fault"),
    [
        ([("+-", [0, 1], 1j), ("-+", [0, 1], -1j)], "complex"),
        ([("+-", [2, 3], 1), ("-+", [2, 3], 1)], "changes the number"),
        ([("++", [0, 1], 1), ("--", [0, 1], 1)], "changes the number"),
        ([("X", [0], 1)], "changes the number"),
        ([("111", [0, 1, 4], 1)], "more than two-body"),
        ([("+-11", [0, 1, 3, 4], 1), ("-+11", [0, 1, 3, 4], 1)], "more than two-body"),
        ([("ZZZZZ", [0, 1, 2, 3, 4], 1)], "more than two-body"),
        ([("+-", [0, 1], 1)], "not Hermitian"),
        ([("+-", [0, 1], 1), ("-+", [0, 1], 1.01)], "not Hermitian"),
    ],
)
def test_refusals_name_a_term(make, terms, fault):
    with pytest.raises(ValueError, match=fault) as error:
        as_hamiltonian(make.qubit(6, [("1", [0], 1), *terms]))
    named = re.search(r"term '(.*)' on qubits (\[.*\])", str(error.value)).groups()
    assert named in [(letters, str(qubits)) for letters, qubits, _ in terms]


def test_adjoints_that_differ_by_rounding_are_averaged(make, caplog):
    caplog.set_level("INFO", "fulqrum_gpu")
    found = as_hamiltonian(make.qubit(6, [("+-", [0, 1], 0.5), ("-+", [0, 1], 0.500004)]))
    assert found.h1_spin[0][0, 1] == pytest.approx(0.500002, abs=1e-12)
    assert "adjoints differ by up to 4e-06" in caplog.text


@pytest.mark.parametrize(
    "held", [["0101", "1010"], ["0101", "0110", "1001"], ["0101", "1001", "1010"]]
)
def test_the_tiled_operator_refuses_a_subspace_that_is_no_product(make, held):
    with pytest.raises(ValueError, match="not a product"):
        DistributedMPIGPUHamiltonian(make.qubit(4, [("1", [0], 1)], [held]), comm=LocalComm())


@pytest.mark.parametrize("engine", ["listed", "masked"])
def test_a_subspace_that_is_no_product_is_solved_as_a_list(make, engine, device):
    case = cases()["unrestricted"]
    held = [f"{b:06b}{a:06b}" for a, b in zip(case.alpha, case.beta, strict=True)]
    hsub = make.fermionic(12, fermion_terms(case.problem), [held[::-1]])
    options = {"comm": LocalComm(), "device": device, "config": GpuConfig(engine=engine)}
    with solve(hsub, tol=1e-8, **options) as result:
        assert [spin.tolist() for spin in result.determinants] == [case.alpha, case.beta]
        close(result.energies, np.linalg.eigvalsh(case.dense)[:1])


def test_a_qubit_operator_on_keys(make, device):
    case = cases()["fourfold"]
    operator = make.operator(12, jordan_wigner(12, fermion_terms(case.problem)))
    vector = np.cos(np.arange(case.size))
    with FullStrsGPUHamiltonian(operator, case.keys(), comm=LocalComm(), device=device) as op:
        close(op @ vector, case.dense @ vector)


def test_other_refusals(make):
    with pytest.raises(ValueError, match="3 qubits"):
        as_hamiltonian(make.qubit(3, [("1", [0], 1)]))
    with pytest.raises(ValueError, match="layout"):
        DistributedMPIGPUHamiltonian(make.qubit(4, [("1", [0], 1)]), layout="rows")
    with pytest.raises(ValueError, match="expected a fulqrum"):
        DistributedMPIGPUHamiltonian(molecule_like(0, 3).hamiltonian())


@pytest.mark.parametrize("route", ["fcidump", "integrals"])
def test_water_through_fulqrums_own_converters(request, route, device):
    fq, convert = pytest.importorskip("fulqrum"), pytest.importorskip("fulqrum.convert")
    water = request.config.rootpath / "examples/water"
    ours = read_fcidump(water / "fcidump.txt")
    if route == "fcidump":
        operator = convert.fcidump_to_fq_fermionic_op(str(water / "fcidump.txt"))
    else:
        h1 = ours.h1_spin[0].copy()
        operator = convert.integrals_to_fq_fermionic_op(h1, ours.eri_full(), ours.constant)
    strings = (water / "alpha.txt").read_text().split()
    subspace = fq.Subspace([strings[:90], strings[:70]])
    hsub = fq.SubspaceHamiltonian(operator.extended_jw_transformation(), subspace)
    found, v = as_hamiltonian(hsub), np.random.default_rng(0).normal(size=6300)
    assert (found.restricted, found.symmetry) == (True, 8)
    close(found.eri_full(), ours.eri_full())
    with DistributedMPIGPUHamiltonian(hsub, comm=LocalComm(), device=device) as op:
        close(op @ v, hsub @ v)
    pairs = np.random.default_rng(1).integers(90, size=(3000, 2))
    held = sorted({strings[b] + strings[a] for a, b in pairs})
    qubits, v = operator.extended_jw_transformation(), v[: len(held)]
    keys = np.array([(int(s[ours.norb :], 2), int(s[: ours.norb], 2)) for s in held], np.uint64)
    expected = (
        fq.SubspaceHamiltonian(operator.extended_jw_transformation(), fq.Subspace([held])) @ v
    )
    for engine in ("listed", "masked"):
        options = {"comm": LocalComm(), "device": device, "engine": engine}
        with FullStrsGPUHamiltonian(qubits, keys, **options) as op:
            close(op @ v, expected)


def test_the_package_imports_none_of_those_it_plugs_into():
    program = "import sys, fulqrum_gpu; print({'fulqrum', 'pyscf', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
