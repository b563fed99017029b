"""Linear molecules and atoms."""

import functools

import numpy as np
import pytest
import scipy.linalg
from reference import on_ranks

pytest.importorskip("pyscf")
from interop.pyscf_cases import both, close, field, one_thread, setting  # noqa: F401
from pyscf import ao2mo, fci, lib, mcscf, symm

from fulqrum_gpu.interop import pyscf_roots
from fulqrum_gpu.interop.pyscf import FCISolver

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
N2 = {"atom": "N 0 0 0; N 0 0 1.1", "basis": "sto-3g", "symmetry": True}
C2 = N2 | {"atom": "C 0 0 0; C 0 0 1.25"}
CO = N2 | {"atom": "C 0 0 0; O 0 0 1.13"}
O2 = N2 | {"atom": "O 0 0 0; O 0 0 1.2", "spin": 2}
P_ORBITALS = {True: ("p+1", "p-1", "p+0"), "Dooh": ("E1ux", "E1uy", "A1u")}


def carbon(symmetry=True, empty="z"):
    """Its triplet, with this 2p orbital empty. PySCF would leave the choice to rounding."""
    irreps = zip("xyz", P_ORBITALS[symmetry], strict=True)
    filling = tuple((irrep, (int(axis != empty), 0)) for axis, irrep in irreps)
    return {"atom": "C", "symmetry": symmetry, "spin": 2, "irrep_nelec": filling}


CARBON = carbon()


def active(mc):
    """The arguments of a kernel, the irreps, and r x nabla in the active orbitals."""
    columns = slice(mc.ncore, mc.ncore + mc.ncas)
    orbitals, orbsym = mc.mo_coeff[:, columns], np.array(mc.mo_coeff.orbsym[columns])
    turning = orbitals.T @ mc.mol.intor("int1e_cg_irxp") @ orbitals
    eri = ao2mo.restore(1, mc.get_h2eff(), mc.ncas)
    return (mc.get_h1eff()[0], eri, mc.ncas, mc.nelecas), orbsym, turning


def applied(turning, ci, norb, nelec):
    return fci.direct_nosym.contract_1e(turning, np.asarray(ci), norb, nelec)


def exact_levels(problem, orbsym, turning, irrep, m):
    """Of the dense H within the null space of L_z^2 - m^2."""
    norb, nelec = problem[2:]
    size = np.prod([fci.cistring.num_strings(norb, n) for n in nelec])
    inside = np.hstack(fci.direct_spin1_symm.sym_allowed_indices(nelec, orbsym, irrep))
    units = np.eye(size)[inside]
    h2 = fci.direct_spin1.absorb_h1e(*problem, 0.5)
    h = np.array([fci.direct_spin1.contract_2e(h2, x, norb, nelec).ravel() for x in units])
    lz = np.array([applied(turning[2], x, norb, nelec).ravel() for x in units])
    squares, vectors = np.linalg.eigh(lz @ lz.T)
    basis = vectors[:, abs(squares - m * m) < 1e-6]
    return np.linalg.eigvalsh(basis.T @ h[:, inside] @ basis)


@pytest.mark.parametrize(
    ("molecule", "norb", "nelec", "names"),
    [
        (N2, 8, 10, [None, "A2g", "E1ux", "E2gx", "E2uy"]),
        (C2, 8, 8, ["A1g", "E1uy", "E2gx"]),
        (CO, 6, 6, [None, "A2", "E2y"]),
        (O2, 6, 8, [None]),
        (O2, 6, (4, 4), ["A1g", "E2gx", 11]),
        (carbon("Dooh"), 4, (2, 2), ["A1g", "E1gx", "E2gx"]),
        (CARBON, 4, (2, 2), [0, "d+2"]),
    ],
)
def test_casci_equals_pyscfs(device, molecule, norb, nelec, names):
    for name in names:
        runs = both(
            mcscf.CASCI, field(**molecule), norb, nelec, setting(wfnsym=name), device=device
        )
        close(runs[0].e_tot, runs[1].e_tot, 1e-8)


@pytest.mark.parametrize(
    ("molecule", "norb", "nelec", "change"),
    [
        (N2, 6, 6, setting(wfnsym="E1ux")),
        (O2, 6, (4, 4), setting(wfnsym="E2gx")),
        (N2, 6, 6, lambda mc: mc.fix_spin_(ss=0).state_average_([0.5, 0.5], "A1g")),
        (CARBON, 4, 4, setting()),
        *((C2, 8, 8, setting(wfnsym=name)) for name in ("A1g", "E1ux", "E2gx")),
    ],
)
def test_casscf_equals_pyscfs(molecule, norb, nelec, change):
    ours, theirs = both(mcscf.CASSCF, field(**molecule), norb, nelec, change)
    close(ours.e_tot, theirs.e_tot, 1e-7)


def test_a_triplet_below_the_singlet_of_its_irrep_is_found():
    """PySCF's own solver stays on the singlet Delta_g, 0.1 hartree higher."""
    mc = mcscf.CASCI(field(**N2), 6, 6)
    problem, orbsym, turning = active(mc)
    triplet, singlet = exact_levels(problem, orbsym, turning, 0, 2)[:2]
    mc.fcisolver = FCISolver(mc.mol, wfnsym="E2gx")
    close(mc.kernel()[0] - mc.get_h1eff()[1], triplet, 1e-9)
    close(fci.spin_square(np.asarray(mc.ci), 6, 6)[0], 2, 1e-8)
    close(mc.fix_spin_(shift=0.5, ss=0).kernel()[0] - mc.get_h1eff()[1], singlet, 1e-9)


def test_an_average_of_sigma_and_delta_keeps_them_apart():
    mean_field = field(**O2)
    solvers = [FCISolver(mean_field.mol, wfnsym=name) for name in ("A1g", "E2gx", "A2g")]
    mc = mcscf.state_average_mix_(mcscf.CASSCF(mean_field, 6, (4, 4)), solvers, [1 / 3] * 3).run()
    problem, orbsym, turning = active(mc)
    exact = [exact_levels(problem, orbsym, turning, *key)[0] for key in ((0, 0), (0, 2), (1, 0))]
    assert mc.converged
    close(np.array(mc.e_states) - mc.get_h1eff()[1], exact, 1e-8)


@functools.cache
def scrambled(name):
    """An active space whose orbitals are mixed within each irrep, flipped, and out of order."""
    rng = np.random.default_rng(0)
    if name == "atom":  # its Sigma and Delta states are degenerate
        mc = mcscf.CASCI(field("Be", symmetry="Dooh"), 8, 2)
    else:  # two sets each of pi_u and pi_g, and the deltas
        mean_field = field("H 0 0 0; H 0 0 0.9", "cc-pvtz", symmetry=True)
        mc = mcscf.CASCI(mean_field, 10, 2)
        wanted = {"A1g": 2, "E1ux": 2, "E1uy": 2, "E1gx": 1, "E1gy": 1, "E2gx": 1, "E2gy": 1}
        labels = np.array(mean_field.mo_coeff.orbsym)
        places = [np.flatnonzero(labels == symm.irrep_name2id("Dooh", n)) for n in wanted]
        first = np.hstack([found[:n] for found, n in zip(places, wanted.values(), strict=True)])
        order = np.r_[first, np.setdiff1d(np.arange(len(labels)), first)]
        mc.mo_coeff = lib.tag_array(mc.mo_coeff[:, order], orbsym=labels[order])
    (h1, eri, norb, nelec), orbsym, turning = active(mc)
    u = np.zeros((norb, norb))
    for irrep in set(orbsym):
        own = np.flatnonzero(orbsym == irrep)
        u[np.ix_(own, own)] = scipy.linalg.qr(rng.normal(size=(len(own),) * 2))[0]
    order = rng.permutation(norb)
    u = u[:, order] * rng.choice([-1, 1], norb)
    eri = np.einsum("pqrs,pa,qb,rc,sd->abcd", eri, u, u, u, u, optimize=True)
    return (u.T @ h1 @ u, eri, norb, nelec), orbsym[order], u.T @ turning @ u, mc.mol


@pytest.mark.parametrize("name", ["atom", "molecule"])
@pytest.mark.parametrize(("wfnsym", "m"), [(0, 0), (1, 0), (10, 2), (2, 1)])
def test_roots_are_the_lowest_of_their_irrep_in_any_orbitals(device, name, wfnsym, m):
    problem, orbsym, turning, mol = scrambled(name)
    exact, solver = exact_levels(problem, orbsym, turning, wfnsym, m), FCISolver(mol, device=device)
    for nroots in (2, 3, 99):
        energies, states = solver.kernel(*problem, orbsym=orbsym, wfnsym=wfnsym, nroots=nroots)
        close(energies, exact[:nroots], 1e-8)
        squares = [np.sum(applied(turning[2], ci, *problem[2:]) ** 2) for ci in states]
        close(squares, m * m, 1e-8)


@pytest.mark.parametrize("flipped", [2, 6, 11])
def test_shells_that_no_sigma_orbital_couples(flipped):
    (h1, eri, _, nelec), orbsym, turning, mol = scrambled("molecule")
    u = np.diag(np.where(orbsym == flipped, -1.0, 1.0))[:, orbsym > 0]
    eri = np.einsum("pqrs,pa,qb,rc,sd->abcd", eri, u, u, u, u, optimize=True)
    problem, orbsym = (u.T @ h1 @ u, eri, 8, nelec), orbsym[orbsym > 0]
    for wfnsym, m in ((7, 1), (17, 3), (20, 4)):
        exact = exact_levels(problem, orbsym, u.T @ turning @ u, wfnsym, m)[0]
        close(FCISolver(mol).kernel(*problem, orbsym=orbsym, wfnsym=wfnsym)[0], exact, 1e-9)


@pytest.mark.parametrize("precision", ["double", "mixed"])
def test_degenerate_roots_are_unmixed_by_an_iterative_solve(device, precision):
    mc = mcscf.CASCI(field("Be", "cc-pvdz", symmetry="Dooh"), 14, 4)
    problem, orbsym, turning = active(mc)
    solver = FCISolver(mc.mol, orbsym=orbsym, precision=precision, singlet=True, device=device)
    sigma, states = solver.kernel(*problem, wfnsym="A1g", nroots=2)
    delta, ci = solver.kernel(*problem, wfnsym="E2gx")
    close(delta, sigma[1], 1e-8)  # both belong to the lowest 1D
    squares = [np.sum(applied(turning[2], x, *problem[2:]) ** 2) for x in (*states, ci)]
    close(squares, [0, 0, 4], 1e-5)


def test_the_default_irrep_is_that_of_the_start_or_of_the_open_shells():
    problem, orbsym, turning = active(mc := mcscf.CASCI(field(**N2), 6, 6))
    solver = FCISolver(mc.mol, orbsym=orbsym)
    for name in ("E2gx", "E3ux", "A2g"):
        energy, ci = solver.kernel(*problem, wfnsym=name)
        close(solver.kernel(*problem, ci0=3 * ci)[0], energy, 1e-9)
    cation = (*problem[:3], (3, 2))
    m = abs(symm.basis.linearmole_irrep2momentum(orbsym[2]))
    close(solver.kernel(*cation)[0], exact_levels(cation, orbsym, turning, orbsym[2], m)[0], 1e-9)


def test_an_atoms_named_irrep_fixes_l_as_well():
    mc = mcscf.CASCI(field("Be", symmetry=True), 8, 2)
    problem, orbsym, turning = active(mc)
    solver = FCISolver(mc.mol, orbsym=orbsym, nroots=3)
    for name, total, m in (("s+0", 0, 0), ("d+0", 2, 0), ("d-1", 2, 1), (211, 2, 2), ("p+1", 1, 1)):
        for ci in solver.kernel(*problem, wfnsym=name)[1]:
            squares = [np.sum(applied(axis, ci, *problem[2:]) ** 2) for axis in turning]
            close([sum(squares), squares[2]], [total * (total + 1), m * m], 1e-8)
    unequal = mcscf.CASCI(field(**CARBON), 4, (2, 2))  # its 2p_z is empty, and so of another size
    with pytest.warns(RuntimeWarning, match=r"L\^2 = 0, was missed"):
        unequal.run(fcisolver=FCISolver(unequal.mol, wfnsym="s+0"))
    assert unequal.e_tot < -37.5  # it is still that of 2s^2 2p^2


@pytest.mark.parametrize("empty", ["x", "y"])
def test_unequal_x_and_y_orbitals_warn_and_give_an_eigenstate(empty):
    mc = mcscf.CASCI(field(**carbon(empty=empty)), 4, (2, 2))
    problem, orbsym, _ = active(mc)
    with pytest.warns(RuntimeWarning, match=r"L_z\^2 = 4 and L\^2 = 6, was missed"):
        energy, ci = FCISolver(mc.mol, orbsym=orbsym, wfnsym="d+2").kernel(*problem)
    h2, ci = fci.direct_spin1.absorb_h1e(*problem, 0.5), np.asarray(ci)
    close(fci.direct_spin1.contract_2e(h2, ci, *problem[2:]), energy * ci, 1e-8)


def test_given_strings_warn_unless_they_are_closed():
    problem, orbsym, turning = active(mc := mcscf.CASCI(field(**N2), 6, 6))
    every = fci.cistring.make_strings(range(6), 3)
    closed = every[(every >> np.flatnonzero(orbsym == 5)[0] & 1) == 0]  # sigma_u is empty
    solver = FCISolver(mc.mol, alpha_strs=closed, orbsym=orbsym, wfnsym="E2gx")
    padded, places = np.zeros((20, 20)), np.searchsorted(every, closed)
    padded[np.ix_(places, places)] = solver.kernel(*problem)[1]
    close(np.sum(applied(turning[2], padded, 6, (3, 3)) ** 2), 4, 1e-9)
    without_y = every[(every >> np.flatnonzero(orbsym == 3)[0] & 1) == 0]
    for name in ("A1g", "E4gx"):
        with pytest.warns(RuntimeWarning, match=r"L_z\^2 = \d+, was missed"):
            FCISolver(mc.mol, alpha_strs=without_y, orbsym=orbsym, wfnsym=name).kernel(*problem)


def test_on_several_ranks():
    problem, orbsym, turning, mol = scrambled("atom")

    def run(comm):
        solver = FCISolver(mol, comm=comm, device="cpu", orbsym=orbsym, nroots=2)
        start = solver.kernel(*problem, wfnsym="E2gx")[1]
        with pytest.raises(ValueError, match="lack some of their degenerate partners"):
            solver.kernel(*problem, orbsym=np.where(orbsym == 6, 16, orbsym))
        return solver.kernel(*problem, ci0=start)[0]

    close(on_ranks(3, run), [exact_levels(problem, orbsym, turning, 0, 2)[:2]] * 3, 1e-9)


def test_refusals(monkeypatch):
    problem, orbsym, _ = active(mc := mcscf.CASCI(field(**N2), 6, 6))
    solver = FCISolver(mc.mol, orbsym=orbsym)
    for wfnsym, cause in {"E6gx": "reaches only 4", "B1g": "not an irrep", 18: "not one"}.items():
        with pytest.raises(ValueError, match=cause):
            solver.kernel(*problem, wfnsym=wfnsym)
    with pytest.raises(ValueError, match="no state of the active space"):
        triplets = mcscf.CASCI(field(**CARBON), 4, 4)
        triplets.run(fcisolver=FCISolver(triplets.mol, wfnsym="d-1"))
    monkeypatch.setattr(pyscf_roots, "_MOST_PASSED", 0)
    monkeypatch.setattr(pyscf_roots, "_PASSED_A_ROOT", 2)
    with pytest.raises(ValueError, match="only 0 of the lowest 2 states"):
        solver.kernel(*problem, wfnsym="E4gx")
