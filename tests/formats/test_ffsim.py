"""Stand-ins for ffsim's Hamiltonians, which are frozen dataclasses of these names."""

from dataclasses import make_dataclass

import numpy as np
import pytest
from formats.fcidump_samples import random_eri, random_h1
from reference import Problem

from fulqrum_gpu import pt2, read_fcidump, solve
from fulqrum_gpu.formats.fulqrum import as_hamiltonian
from fulqrum_gpu.formats.writers import write_fcidump

pytestmark = pytest.mark.filterwarnings("ignore:.*look(s like| as if)", "ignore:PT2 of")

FIELDS = ["one_body_tensor", "two_body_tensor", "constant"]
Theirs = make_dataclass("MolecularHamiltonian", FIELDS, frozen=True)
Unrestricted = make_dataclass(
    "MolecularHamiltonianUnrestricted", ["one_body_tensors", "two_body_tensors", "constant"]
)
RNG = np.random.default_rng(0)
H1, ERI, FOURFOLD = random_h1(RNG, 4), random_eri(RNG, 4), random_eri(RNG, 4, 4)
MIXED = random_eri(RNG, 4, 4, same_spin=False)


@pytest.mark.parametrize(
    ("eri", "symmetry"),
    [
        (ERI, 8),
        (ERI + 0j, 8),
        (ERI + 1e-9 * RNG.normal(size=ERI.shape), 8),
        (ERI + 1e-9 * FOURFOLD, 4),
        (FOURFOLD, 4),
    ],
)
def test_the_symmetry_is_found(eri, symmetry):
    found = as_hamiltonian(Theirs(H1 + 0j, eri, np.complex128(2)))
    assert (found.symmetry, found.constant, found.nelec) == (symmetry, 2, None)
    assert np.allclose(found.eri_full(), eri, rtol=0, atol=1e-8)


def test_the_unrestricted_class():
    found = as_hamiltonian(Unrestricted(np.array([H1, -H1]), np.array([ERI, MIXED, -ERI]), 0.0))
    assert found.symmetry == 4 and np.array_equal(found.h1_spin, [H1, -H1])
    assert np.array_equal([*map(found.eri_full, ("aa", "ab", "bb"))], [ERI, MIXED, -ERI])


def test_it_is_solved_corrected_and_written(tmp_path):
    # Only the mean of (pq|rs) and (rs|pq) acts.
    given, mean = Theirs(H1, MIXED, 0.5), (MIXED + MIXED.transpose(2, 3, 0, 1)) / 2
    problem = Problem((H1, H1), (MIXED, mean, MIXED), 0.5, [3, 5, 6, 9], [1, 2, 4], 4)
    with solve(given, ["0011", 5, 6, "1001"], problem.beta, device="cpu") as result:
        assert result.energies[0] == pytest.approx(np.linalg.eigvalsh(problem.dense())[0])
        assert pt2(given, result, error=0, device="cpu").energy == pytest.approx(result.energies[0])
    write_fcidump(tmp_path / "h", given, nelec=(2, 1))
    assert np.array_equal(read_fcidump(tmp_path / "h").eri_full(), mean)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (Theirs(H1, ERI * (1 + 0.1j), 0), "two_body_tensor is complex"),
        (Theirs(H1, RNG.normal(size=ERI.shape), 0), "not Hermitian"),
        (Theirs(H1[:3, :3], ERI, 0), "same orbitals"),
        (make_dataclass("MolecularHamiltonianSpinless", FIELDS)(H1, ERI, 0), "not .*Spinless"),
        (make_dataclass("InteractionOperator", FIELDS)(H1, ERI, 0), "not InteractionOperator"),
    ],
)
def test_refusals(given, cause):
    with pytest.raises(ValueError, match=cause):
        as_hamiltonian(given)
