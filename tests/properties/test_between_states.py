"""Transition density matrices, overlaps and natural orbitals."""

import itertools

import numpy as np
import pytest
from checks import flatten
from listed import sample
from reference import determinant_irreps, molecule_like, on_ranks, one_body, solved, symmetric
from storages import EXCHANGES, stored, terms_on, use_small_parts

from fulqrum_gpu import LocalComm, load_result, solve
from fulqrum_gpu.operators.momentum import momentum_squares
from fulqrum_gpu.operators.transition import transition_rdms
from fulqrum_gpu.spaces.storage import Storage


def assert_equal_rdms(between, expected):
    """`between(rank=, spin_summed=)` gives all four forms of `expected`."""
    ones, twos = expected
    for found, right in (
        (flatten(between(rank=2, spin_summed=False)), flatten(expected)),
        (between(rank=1, spin_summed=False), ones),
        (between(rank=1, spin_summed=True), sum(ones)),
        (flatten([between(rank=2, spin_summed=True)]), flatten([[sum(ones), sum(twos)]])),
    ):
        np.testing.assert_allclose(found, right, rtol=0, atol=1e-12)


def check_pairs(result, pairs, right_of):
    for bra, ket in pairs:

        def between(bra=bra, ket=ket, **form):
            return result.transition_rdms(bra, ket, **form)

        assert_equal_rdms(between, right_of(result.amplitudes(bra), result.amplitudes(ket)))


@pytest.mark.parametrize("seed", range(12))
def test_random_vectors_of_any_irreps_and_signs(device, seed, monkeypatch):
    use_small_parts(monkeypatch)
    rng, packed = np.random.default_rng(seed), seed % 2 == 0
    nelec = (3, 3) if packed else rng.choice([(3, 2), (1, 4), (2, 0), (6, 3)]).tolist()
    problem, orbsym = symmetric(seed, 6, nelec, (17, 12), irreps=2 ** (seed % 3), alike=packed)
    shape = [(1, 1), (2, 1), (1, 3), (2, 2)][seed // 3]
    irreps, sectors = determinant_irreps(problem, orbsym).reshape(problem.shape), []
    for irrep, sign in itertools.product(
        np.unique(irreps)[:2], (1, -1) if packed else (None, None)
    ):
        matrix = rng.normal(size=problem.shape) * (irreps == irrep) / 20
        sectors.append((int(irrep), sign, matrix + sign * matrix.T if sign else matrix))
    pairs = [(0, 0), (0, 1), (-1, 0), (0, -2), (1, -1)]

    def check(comm):
        options = {
            "exchange": EXCHANGES[(seed + seed // 3) % 3],
            "device": device,
            "process_grid": shape,
        }
        strings = problem.alpha, problem.beta
        with terms_on(comm, problem.hamiltonian(), strings, orbsym, **options) as terms:
            for pair in pairs:
                bra, ket = (sectors[i] for i in pair)
                states = [stored(Storage(terms.tiling, *s[:2]), s[2]) for s in (bra, ket)]
                assert_equal_rdms(
                    lambda states=states, **form: transition_rdms(*states, **form),
                    problem.transition_rdms(bra[2], ket[2]),
                )

    on_ranks(shape[0] * shape[1], check)


@pytest.mark.parametrize("ranks", [1, 3, 4])
@pytest.mark.parametrize("nelec", [(3, 3), (3, 2)])
def test_roots_of_a_solve(device, ranks, nelec):
    problem, _ = symmetric(6, 6, nelec)

    def right_of(bra, ket):
        return problem.transition_rdms(bra.T, ket.T)

    def check(comm):
        with solved(problem, comm, nroots=5, device=device) as result:
            assert len(set(result.irreps)) > 1 and np.ptp(result.spin_square) > 1
            check_pairs(result, [(0, 1), (2, 0), (3, 4), (1, 1), (4, 1)], right_of)

    on_ranks(ranks, check)


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_they_equal_pyscfs(device, ranks):
    fci = pytest.importorskip("pyscf.fci").direct_spin1
    problem, _ = symmetric(6, 6, (3, 3))

    def check(comm):
        with solved(problem, comm, nroots=4, device=device) as result:
            pairs = itertools.product(range(4), (0, 3))
            check_pairs(result, pairs, lambda *states: fci.trans_rdm12s(*states, 6, (3, 3)))

    on_ranks(ranks, check)


@pytest.mark.parametrize("engine", ["listed", "masked"])
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("kind", ["restricted", "unrestricted"])
def test_roots_on_a_list(device, engine, ranks, kind):
    case = sample(symmetric(5, 7, (3, 2), kind=kind, irreps=2)[0], 250)

    def right_of(bra, ket):
        return case.problem.transition_rdms(case.padded(bra), case.padded(ket))

    def check(comm):
        with case.solve(comm, engine, nroots=4, device=device) as result:
            same = {result.irreps[i] == result.irreps[0] for i in (1, 2, 3)}
            assert same == {True, False}
            check_pairs(result, [(0, 1), (2, 0), (0, 3), (1, 1)], right_of)

    on_ranks(ranks, check)


def by_determinant(result, root):
    strings = result.determinants or np.meshgrid(
        result.alpha_strings, result.beta_strings, indexing="ij"
    )
    keys = zip(*(np.ravel(spin).tolist() for spin in strings), strict=True)
    return dict(zip(keys, result.amplitudes(root).ravel(), strict=True))


@pytest.mark.parametrize("ranks", [1, 3])
def test_overlaps_between_any_spaces(device, ranks, tmp_path):
    problem, orbsym = symmetric(6, 6, (3, 3))
    hamiltonian, every, case = problem.hamiltonian(), problem.alpha, sample(problem, 150)
    spaces = [
        {"alpha_strs": every[:15], "orbsym": orbsym},
        {"alpha_strs": every[::2] + every[1:6:2], "orbsym": orbsym},
        {"alpha_strs": every[:12], "beta_strs": every[:17], "orbsym": 0 * orbsym},
        {"determinants": (case.alpha, case.beta)},
    ]

    def check(comm):
        options = {"comm": comm, "device": device}
        results = [
            solve(hamiltonian, nroots=2 + i % 2, **space, **options)
            for i, space in enumerate(spaces)
        ]
        results[0].save(tmp_path / "states")
        results.append(load_result(tmp_path / "states", comm=LocalComm(), device="cpu"))
        states = [[by_determinant(r, i) for i in range(len(r.energies))] for r in results]
        for i, j in itertools.product(range(4), range(5)):
            right = [
                [sum(c * ket.get(key, 0) for key, c in bra.items()) for ket in states[j]]
                for bra in states[i]
            ]
            assert np.abs(right).max() > 0.5
            np.testing.assert_allclose(results[i].overlap(results[j]), right, rtol=0, atol=1e-13)
        for result in results:
            result.close()

    on_ranks(ranks, check)


def test_other_electron_counts_have_no_overlap():
    with solved(molecule_like(0)) as even, solved(molecule_like(0, nelec=(3, 2))) as odd:
        assert even.overlap(odd).tolist() == [[0.0]]


@pytest.mark.parametrize("ranks", [1, 3])
def test_natural_orbitals(device, ranks):
    problem, orbsym = symmetric(6, 6, (3, 2), (12, 9))

    def check(comm):
        with solved(problem, comm, nroots=2, orbsym=orbsym, device=device) as result:
            occupations, orbitals = result.natural_orbitals(root=1)
            density = sum(problem.rdms(result.amplitudes(1).T)[0])
        np.testing.assert_allclose(occupations, np.linalg.eigvalsh(density)[::-1], atol=1e-13)
        np.testing.assert_allclose(orbitals * occupations @ orbitals.T, density, atol=1e-13)
        np.testing.assert_allclose(orbitals.T @ orbitals, np.eye(6), atol=1e-13)
        assert all(len(set(orbsym[column != 0])) == 1 for column in orbitals.T)
        assert (orbitals.max(axis=0) >= -orbitals.min(axis=0)).all()
        return orbitals.tobytes()

    assert len(set(on_ranks(ranks, check))) == 1


def test_bad_calls_are_refused_on_every_rank():
    def check(comm):
        with solved(molecule_like(0), comm, nroots=2) as result:
            other = solved(molecule_like(0, norb=5), comm)
            for call, cause in (
                (lambda: result.transition_rdms(0, 2), "no root 2"),
                (lambda: result.transition_rdms(-1, 0), "root must be"),
                (lambda: result.transition_rdms(0, comm.rank), "different roots"),
                (lambda: result.transition_rdms(0, 1, rank=3), "must be 1 or 2"),
                (lambda: result.natural_orbitals(2), "no root 2"),
                (lambda: result.overlap(np.eye(2)), "not ndarray"),
                (lambda: result.overlap(other), "has 6 and the other 5"),
                (lambda: (other.close(), result.overlap(other)), "other result has been closed"),
            ):
                with pytest.raises(ValueError, match=cause):
                    call()

    on_ranks(2, check)


def test_squares_of_an_angular_momentum(device):
    problem = symmetric(6, 5, (2, 2), irreps=1)[0]
    half = np.random.default_rng(0).normal(size=(2, 5, 5))
    components = half - half.transpose(0, 2, 1)
    one_spin = [(one_body(problem.alpha, 5).T @ a.ravel()).reshape(10, 10) for a in components]
    both = [np.kron(np.eye(10), a) + np.kron(a, np.eye(10)) for a in one_spin]
    with solved(problem, nroots=4, device=device) as result, result._runtime.active():
        states = np.array([result.amplitudes(root).T.ravel() for root in range(4)])
        found = momentum_squares(components, result._states)
    np.testing.assert_allclose(found, -states @ sum(a @ a for a in both) @ states.T, atol=1e-11)


def test_natural_orbitals_of_unrestricted_integrals_warn():
    with (
        solved(symmetric(0, 4, (2, 1), kind="unrestricted")[0]) as result,
        pytest.warns(RuntimeWarning, match="unrestricted"),
    ):
        assert result.natural_orbitals().occupations.sum() == pytest.approx(3)
