import pickle

import numpy as np
import pytest
from formats.fcidump_samples import random_eri, random_h1

from fulqrum_gpu.model import memory
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian

RNG = np.random.default_rng(0)
H1, ERI = random_h1(RNG, 3), random_eri(RNG, 3)
AB = random_eri(RNG, 3, same_spin=False)


@pytest.mark.parametrize("symmetry", [8, 4])
@pytest.mark.parametrize("norb", [1, 2, 3, 5])
def test_packings_give_one_hamiltonian(norb, symmetry):
    ao2mo = pytest.importorskip("pyscf.ao2mo")
    rng = np.random.default_rng(norb)
    h1, eri = random_h1(rng, norb), random_eri(rng, norb)
    packed = [ao2mo.restore(fold, eri, norb) for fold in (4, 8)]
    forms = [eri, eri.tolist(), eri.reshape(norb**2, -1), *packed, packed[0].tolist()]
    digests = set()
    for one, two in [(h1, form) for form in forms] + [((h1, h1), (eri, *packed))]:
        hamiltonian = MolecularHamiltonian(one, two, 0.5, symmetry=symmetry)
        assert hamiltonian.restricted
        assert len(set(map(id, hamiltonian.eri_pairs))) == 1
        np.testing.assert_array_equal(hamiltonian.eri_full(), eri)
        digests.add(hamiltonian.digest())
    assert len(digests) == 1


@pytest.mark.parametrize("symmetry", [8, 4])
def test_spin_blocks_and_pair_layout(symmetry):
    rng = np.random.default_rng(1)
    blocks = tuple(random_eri(rng, 3, symmetry, same_spin) for same_spin in (True, False, True))
    hamiltonian = MolecularHamiltonian((H1, 2 * H1), blocks, symmetry=symmetry)
    index = hamiltonian.pair_index
    assert not hamiltonian.restricted
    assert (index[2, 1], index[1, 2]) == ((4, 4) if symmetry == 8 else (7, 5))
    np.testing.assert_array_equal(hamiltonian.h1_spin, [H1, 2 * H1])
    for name, block, matrix in zip(("aa", "ab", "bb"), blocks, hamiltonian.eri_pairs, strict=True):
        assert matrix.flags.c_contiguous
        np.testing.assert_array_equal(matrix[index[:, :, None, None], index], block)
        np.testing.assert_array_equal(hamiltonian.eri_full(name), block)


@pytest.mark.parametrize("symmetry", [8, 4])
def test_rounding_noise_is_removed(symmetry):
    noisy = ERI + 1e-10 * np.random.default_rng(2).normal(size=ERI.shape)
    hamiltonian = MolecularHamiltonian(H1, (noisy,) * 3, symmetry=symmetry)
    eri = hamiltonian.eri_full()
    assert hamiltonian.restricted
    np.testing.assert_array_equal(eri, eri.transpose(2, 3, 0, 1))
    np.testing.assert_array_equal(eri, eri.transpose(1, 0, 3, 2))
    np.testing.assert_allclose(eri, ERI, rtol=0, atol=1e-9)


def test_digest_follows_the_integrals_but_not_the_electrons():
    plain = MolecularHamiltonian(H1, ERI)
    assert MolecularHamiltonian(H1, ERI, nelec=(1, 2)).digest() == plain.digest()
    others = [(2 * H1, ERI), (H1, 2 * ERI), (H1, ERI, 1.0), ((H1, -H1), ERI), (H1, (ERI, AB, ERI))]
    digests = {MolecularHamiltonian(*arguments).digest() for arguments in others}
    digests |= {plain.digest(), MolecularHamiltonian(H1, ERI, symmetry=4).digest()}
    assert len(digests) == len(others) + 2


def test_it_is_immutable_also_after_pickling():
    h1 = H1.copy()
    original = MolecularHamiltonian(h1, ERI, nelec=3)
    h1[0, 0] += 1
    for hamiltonian in (original, pickle.loads(pickle.dumps(original))):
        assert hamiltonian.nelec == (2, 1)
        assert hamiltonian.digest() == MolecularHamiltonian(H1, ERI).digest()
        assert hamiltonian.eri_pairs[0] is hamiltonian.eri_pairs[2]
        assert not any(a.flags.writeable for a in hamiltonian.h1_spin + hamiltonian.eri_pairs)
        with pytest.raises(AttributeError):
            hamiltonian.constant = 1.0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"h1": np.triu(H1)}, "not Hermitian"),
        ({"h1": H1[:2]}, "shape"),
        ({"h1": H1 * 1j}, "complex"),
        ({"h1": np.eye(129)}, "128"),
        ({"h1": (H1, np.eye(2))}, "not an array"),
        ({"h1": None}, "real numbers"),
        ({"eri": ERI.transpose(0, 2, 1, 3)}, "physicists.*transpose"),
        ({"eri": (ERI, ERI, AB)}, "block bb"),
        ({"eri": RNG.normal(size=ERI.shape), "symmetry": 4}, "not Hermitian"),
        ({"eri": ERI[:2]}, "shape"),
        ({"eri": ERI * np.nan}, "non-finite"),
        ({"eri": np.full(21, 1e308)}, "too large"),
        ({"constant": np.inf}, "non-finite"),
        ({"constant": [1, 2]}, "one number"),
        ({"nelec": (4, 1)}, "0 to 3"),
        ({"nelec": (1.0, 1)}, "two integers"),
        ({"symmetry": 2}, "8 or 4"),
    ],
)
def test_bad_input_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        MolecularHamiltonian(**{"h1": H1, "eri": ERI} | changes)


def test_integrals_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 100)
    with pytest.raises(ValueError, match="cannot fit"):
        MolecularHamiltonian(H1, ERI)
