"""Kinds of fault reported against other solvers, on public files with known energies."""

import numpy as np
import pytest
from reference import on_ranks

from fulqrum_gpu import MolecularHamiltonian, read_fcidump, solve
from fulqrum_gpu.methods import pspace

BZ, S, ROHF = "qcmaquis_benzene_2col", [7, 11, 13, 21, 38], "molpro_rohf_3e"
STRETCHED = [-107.4383765731, -107.4382019586, -107.4378503827, -107.4373170028]
CASES = [
    (ROHF, None, ([3, 5, 9], [1, 2]), {}, [-3.2626786245]),
    (BZ, None, ([f"{s:06b}" for s in S],), {}, [-230.7409354480]),
    (BZ, None, ([21, 7, 38, 13, 11, 7],), {}, [-230.7409354480]),
    ("dice_o2_ms0", None, (), {}, [-149.7049316931]),
    ("dice_o2_ms0", None, (), {"spin_sq": 0}, [-149.6776015638]),
    ("made_triplet_trap", None, (), {}, [0.85]),
    ("made_triplet_trap", None, (), {}, [0.85, 0.9468871126, 1.25, 1.7531128874]),
    ("psi4_ne_frozen", None, (), {}, [-128.5841650965, -127.1114861836, *[-127.0227581661] * 2]),
    ("openmolcas_n2_stretched", None, (), {}, STRETCHED),
    (BZ, None, ([7, 11], [13, 21]), {"spin_sq": 0}, [-230.4799763399]),
    (ROHF, (1, 0), (), {}, [-1.4711513620]),
    (ROHF, (2, 0), (), {}, [-2.3271644796]),
    (ROHF, (4, 1), (), {}, [-0.9694107434]),
    (ROHF, (4, 4), (), {}, [5.3181893565]),
    (BZ, None, ([7],), {}, [-230.7212555915]),
]


@pytest.mark.filterwarnings("ignore:.*(repeat|S\\^2 is 1 )")
@pytest.mark.parametrize("pspace_size", [500, 100])
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("name", "nelec", "strings", "options", "energies"), CASES)
def test_energies(
    data_dir, solver, monkeypatch, pspace_size, ranks, name, nelec, strings, options, energies
):
    monkeypatch.setattr(pspace, "SIZE", pspace_size)
    hamiltonian = read_fcidump(data_dir / "fcidump" / f"{name}.fcidump", nelec=nelec)
    options = options | {"nroots": len(energies), "solver": solver}
    for result in on_ranks(ranks, lambda comm: solve(hamiltonian, *strings, comm=comm, **options)):
        assert result.converged
        np.testing.assert_allclose(result.energies, energies, rtol=0, atol=1e-8)
        if energies is STRETCHED:
            np.testing.assert_allclose(result.spin_square, [0, 2, 6, 12], atol=1e-3)
        if len(strings) == 2 and "spin_sq" in options:
            assert result.spin_square == pytest.approx([1])


@pytest.mark.parametrize("ranks", [1, 3])
def test_word_boundaries(data_dir, solver, ranks):
    small = read_fcidump(data_dir / "fcidump" / f"{BZ}.fcidump")
    orbitals = [0, 31, 32, 53, 63, 64]
    h1, eri = np.zeros((65, 65)), np.zeros((65,) * 4)
    h1[np.ix_(orbitals, orbitals)], eri[np.ix_(*[orbitals] * 4)] = (
        small.h1_spin[0],
        small.eri_full(),
    )
    wide = MolecularHamiltonian(h1, eri, small.constant)
    strings = [sum(1 << p for i, p in enumerate(orbitals) if s >> i & 1) for s in S]
    for result in on_ranks(ranks, lambda comm: solve(wide, strings, comm=comm, solver=solver)):
        assert result.energies == pytest.approx([-230.7409354480], abs=1e-8)


@pytest.mark.parametrize("ranks", [1, 3, 4, 7])
def test_density_matrices_on_uneven_splits(data_dir, solver, ranks):
    fci = pytest.importorskip("pyscf.fci")
    hamiltonian = read_fcidump(data_dir / "fcidump" / f"{BZ}.fcidump")

    def found(comm):
        with solve(hamiltonian, S, comm=comm, solver=solver) as result:
            return result.amplitudes(), result.rdms(rank=2)

    for amplitudes, rdms in on_ranks(ranks, found):
        full, places = np.zeros((20, 20)), fci.cistring.strs2addr(6, 3, S)
        full[np.ix_(places, places)] = amplitudes
        for ours, theirs in zip(rdms, fci.direct_spin1.make_rdm12s(full, 6, (3, 3)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-13)
