import copy
import pickle

import numpy as np
import pytest
import scipy.linalg
from reference import molecule_like, on_ranks

pytest.importorskip("pyscf")
from interop.pyscf_cases import both, close, field, one_thread, setting  # noqa: F401
from pyscf import ao2mo, fci, mcscf, mrpt

from fulqrum_gpu import GpuConfig
from fulqrum_gpu.interop import pyscf as adapter
from fulqrum_gpu.interop.pyscf import FCISolver

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def flat(x):
    return np.concatenate([*map(flat, x)]) if isinstance(x, tuple | list) else np.ravel(x)


def natural_occupations(mc):
    overlap = mc._scf.get_ovlp()
    return scipy.linalg.eigvalsh(overlap @ mc.make_rdm1() @ overlap, overlap)


@pytest.mark.parametrize(
    ("molecule", "nelec", "change"),
    [
        ({}, 8, setting()),
        ({}, 8, setting(nroots=3)),
        ({}, 8, setting(spin=2)),
        ({}, 8, lambda mc: setting(nroots=2)(mc).fix_spin_()),
        ({"charge": 1, "spin": 1}, 7, setting()),
        ({"symmetry": True}, 8, setting(nroots=2)),
        ({"symmetry": True}, 8, setting(wfnsym="B1")),
        ({"symmetry": True}, 8, lambda mc: setting(wfnsym="A2")(mc).fix_spin_(ss=0)),
    ],
)
def test_casci(device, molecule, nelec, change):
    ours, theirs = both(mcscf.CASCI, field(**molecule), 7, nelec, change, device=device)
    close(ours.e_tot, theirs.e_tot, 1e-8)
    mine, other = (np.reshape(mc.ci, (np.size(mc.e_tot), -1)) for mc in (ours, theirs))
    close(abs((mine * other).sum(axis=1)), 1, 1e-8)


@pytest.mark.parametrize(
    ("molecule", "norb", "nelec", "change"),
    [
        ({"symmetry": True}, 7, 6, setting()),
        ({}, 4, 4, lambda mc: mc.set(natorb=True)),
        ({}, 4, 4, lambda mc: mc.state_average_([0.7, 0.3])),
        ({}, 4, 4, lambda mc: mc.fix_spin_(ss=0).state_average_([0.5, 0.5])),
        ({}, 4, 4, lambda mc: mc.state_average_([0.5, 0.5]).fix_spin_(ss=0)),
        ({}, 4, 4, lambda mc: mc.state_specific_(1)),
        ({"symmetry": True}, 4, 4, lambda mc: mc.newton()),
        ({"charge": 1, "spin": 1, "symmetry": True}, 4, 3, setting()),
    ],
)
def test_casscf(device, molecule, norb, nelec, change):
    ours, theirs = both(mcscf.CASSCF, field(**molecule), norb, nelec, change, device=device)
    close(ours.e_tot, theirs.e_tot, 1e-7)
    # A solution that breaks the point group has mirror images, with other density matrices.
    close(natural_occupations(ours), natural_occupations(theirs), 1e-3)


def test_fix_spin_above_the_lowest(device):
    ours, triplet = mcscf.CASCI(field(), 7, 8), mcscf.CASCI(field(), 7, (5, 3))
    ours.fcisolver, triplet.fcisolver.conv_tol = FCISolver(device=device), 1e-12
    close(ours.fix_spin_(ss=2).kernel()[0], triplet.kernel()[0], 1e-8)
    with pytest.warns(RuntimeWarning, match="spin target"):
        ours.fix_spin_(shift=0.001, ss=6).kernel()  # a quintet has the singlets' sign


def test_state_average_mix():
    def change(mc):
        singlet, triplet = mc.fcisolver.copy(), mc.fcisolver.copy()
        singlet.wfnsym, triplet.wfnsym, triplet.spin = "A1", "B1", 2
        return mcscf.state_average_mix_(mc, [singlet, triplet], [0.5, 0.5])

    ours, theirs = both(mcscf.CASSCF, field(symmetry=True), 4, 4, change)
    close(ours.e_tot, theirs.e_tot, 1e-7)
    close(ours.fcisolver.states_spin_square(ours.ci, 4, 4)[0], [0, 2], 1e-8)


def test_properties_equal_pyscfs(device):
    ci, args = np.random.default_rng(0).normal(size=(10, 10)), (5, (3, 2))
    ci /= np.linalg.norm(ci)
    ours, theirs = FCISolver(device=device), fci.direct_spin1.FCISolver()

    calls = [(name, {}) for name in ("make_rdm1", "make_rdm1s", "make_rdm2", "spin_square")]
    calls += [(n, {"reorder": r}) for n in ("make_rdm12", "make_rdm12s") for r in (True, False)]
    calls += [("large_ci", {"tol": tol, "return_strs": False}) for tol in (0.15, 2)]
    for name, options in calls:
        close(*(flat(getattr(s, name)(ci, *args, **options)) for s in (ours, theirs)), 1e-12)
    close(*(flat(s.make_rdm123s(ci, *args)) for s in (ours, theirs)), 1e-12)
    problem = molecule_like(1, *args)
    close(*(s.energy(problem.h1[0], problem.eri[0], ci, *args) for s in (ours, theirs)), 1e-12)
    assert ours.large_ci(ci, *args) == theirs.large_ci(ci, *args)
    close(pickle.loads(pickle.dumps(ours)).make_rdm1(ci, *args), ours.make_rdm1(ci, *args), 1e-12)
    assert copy.deepcopy(ours).spin_square(ci, *args) == pytest.approx(ours.spin_square(ci, *args))


@pytest.mark.parametrize("kept", [(10, 10), (7, 5)])
def test_transition_densities(device, kept):
    rng, args = np.random.default_rng(1), (5, (3, 2))
    rows, columns = (np.sort(rng.permutation(10)[:count]) for count in kept)
    alpha, beta = (fci.cistring.make_strings(range(5), count) for count in args[1])
    ours = FCISolver(alpha_strs=alpha[rows], beta_strs=beta[columns], device=device)
    states, padded = rng.normal(size=(2, *kept)), np.zeros((2, 10, 10))
    padded[np.ix_([0, 1], rows, columns)] = states
    calls = [("trans_rdm1", {}), ("trans_rdm1s", {})]
    calls += [(n, {"reorder": r}) for n in ("trans_rdm12", "trans_rdm12s") for r in (True, False)]
    for name, options in calls:
        expected = getattr(fci.direct_spin1, name)(*padded, *args, **options)
        close(flat(getattr(ours, name)(*states, *args, **options)), flat(expected), 1e-11)


@pytest.mark.parametrize(("norb", "nroots"), [(6, 3), (4, 30)])
def test_singlet_keeps_to_even_spins(device, norb, nroots):
    mc = mcscf.CASCI(field(), norb, norb)
    problem = mc.get_h1eff()[0], mc.get_h2eff(), norb, (norb // 2,) * 2
    values, states = fci.direct_spin1.FCI().kernel(*problem, nroots=36)
    even = [value for value, c in zip(values, states, strict=True) if abs(c - c.T).max() < 1e-3]
    close(
        FCISolver(None, True, device=device).kernel(*problem, nroots=nroots)[0], even[:nroots], 1e-8
    )


def test_singlet_equals_pyscfs_and_refuses_other_spins(active):
    mean_field = field(symmetry=True)
    runs = [mcscf.CASCI(mean_field, 4, 4) for _ in range(2)]
    for mc, make in zip(runs, (FCISolver, fci.solver), strict=True):
        mc.run(fcisolver=make(mean_field.mol, singlet=True).set(wfnsym="B1"))
    close(runs[0].e_tot, runs[1].e_tot, 1e-8)
    with pytest.raises(ValueError, match="singlet=True needs as many"):
        FCISolver(singlet=True, spin=2).kernel(*active)
    with pytest.raises(ValueError, match="singlet=True rules out"):
        fci.addons.fix_spin_(FCISolver(singlet=True), ss=2).kernel(*active)


def test_fourfold_integrals(device):
    """Hubbard's ring in momentum space has the levels of the ring of sites."""
    k = np.arange(6)
    p, q, r, s = np.ix_(k, k, k, k)
    momenta = np.diag(-2 * np.cos(np.pi * k / 3)), 4 / 6 * ((p - q + r - s) % 6 == 0)
    sites = -1.0 * np.isin((k[:, None] - k) % 6, (1, 5)), 4.0 * ((p == q) & (q == r) & (r == s))
    solver = FCISolver(symmetry=4, device=device)
    energy, ci = solver.kernel(*momenta, 6, 6)
    close(energy, fci.direct_spin1.FCI().kernel(*sites, 6, 6)[0], 1e-8)
    close(solver.energy(*momenta, ci, 6, 6), energy, 1e-10)
    for name in ("absorb_h1e", "make_hdiag"):
        with pytest.raises(ValueError, match=f"{name} needs integrals of 8-fold"):
            getattr(solver, name)(*momenta, 6, 6)
    with pytest.raises(ValueError, match="symmetry=4"):
        FCISolver().kernel(*momenta, 6, 6)


def test_nevpt2():
    ours, theirs = both(mcscf.CASCI, field(), 4, 4)
    close(mrpt.NEVPT(ours).kernel(), mrpt.NEVPT(theirs).kernel(), 1e-8)


def test_the_opening_checks_have_the_timeout(active, monkeypatch):
    config, given, team = GpuConfig(timeout=77), [], adapter.Team
    monkeypatch.setattr(adapter, "Team", lambda *args: given.append(args[1]) or team(*args))
    FCISolver(config=config).approx_kernel(*active)
    assert given == [config]


def test_analyze(tmp_path):
    mc = both(mcscf.CASCI, field(), 4, 4)[0]
    with open(tmp_path / "log", "w") as mc.stdout:
        mc.verbose = 4
        mc.kernel()
        mc.analyze()
    text = (tmp_path / "log").read_text()
    assert "Largest CI components" in text and "S^2 = 0.0000" in text


def test_given_strings(device):
    strings = fci.cistring.make_strings(range(6), 3)
    alpha, beta = strings[:14], strings[:11]
    mc = mcscf.CASCI(field(), 6, 6)
    (h1, core), eri = mc.get_h1eff(), mc.get_h2eff()
    expected, _ = fci.selected_ci.kernel_fixed_space(
        fci.SCI(), h1, eri, 6, (3, 3), (alpha, beta), ecore=core, tol=1e-12
    )
    mc.fcisolver = FCISolver(alpha_strs=alpha, beta_strs=beta, device=device)
    close(mc.kernel()[0], expected, 1e-8)
    assert mc.ci.shape == (14, 11)
    close(mc.fcisolver.energy(h1, eri, mc.ci, 6, 6) + core, expected, 1e-8)

    relaxed = mcscf.CASSCF(field(), 4, 4)
    relaxed.fcisolver = FCISolver(alpha_strs=[3, 5, 6, 9, 10], device=device)
    start = mcscf.CASCI(field(), 4, 4).set(fcisolver=relaxed.fcisolver).kernel()[0]
    assert mcscf.CASSCF(field(), 4, 4).kernel()[0] < relaxed.kernel()[0] < start - 1e-3
    assert relaxed.converged


@pytest.mark.parametrize("method", [mcscf.CASCI, mcscf.CASSCF])
def test_gradients_are_pyscfs_or_warn(method):
    mean_field = field("Li 0 0 0; H 0 0 1.6", "sto-3g")
    ours, theirs = both(method, mean_field, 2, 2, alpha_strs=[1, 2])
    close(ours.nuc_grad_method().kernel(), theirs.nuc_grad_method().kernel(), 1e-5)
    truncated = method(mean_field, 2, 2).run(fcisolver=FCISolver(alpha_strs=[1]))
    with pytest.warns(RuntimeWarning, match="nuclear gradients on given strings"):
        truncated.nuc_grad_method().kernel()


def test_a_solver_assigned_too_late_says_so():
    averaged = mcscf.CASCI(field(), 4, 4).state_average_([0.5, 0.5])
    with pytest.raises(AttributeError, match="right after creating mc"):
        averaged.run(fcisolver=FCISolver())
    mc = setting(nroots=2)(mcscf.CASCI(field(), 4, 4)).run(fcisolver=FCISolver())
    with pytest.raises(ValueError, match=r"has shape.*right after creating mc"):
        mc.make_rdm1(ci=mc.ci[1])


def test_settings_as_keywords():
    ours = mcscf.CASCI(field(), 4, 4).run(fcisolver=FCISolver(nroots=2, spin=2))
    close(ours.e_tot, setting(nroots=2, spin=2)(mcscf.CASCI(field(), 4, 4)).run().e_tot, 1e-8)
    with pytest.raises(ValueError, match=r"unknown.*nroot"):
        FCISolver(nroot=2)


@pytest.fixture(scope="module")
def active():
    mc = mcscf.CASCI(field(), 8, 8)
    return mc.get_h1eff()[0], mc.get_h2eff(), 8, 8


@pytest.mark.parametrize(
    ("method", "precision"), [("primme", "auto"), ("davidson", "double"), ("davidson", "mixed")]
)
def test_short_runs_and_warm_starts(active, method, precision):
    solver = FCISolver(solver=method, precision=precision)
    rough, ci = solver.kernel(*active, max_cycle=2)
    assert not solver.converged
    runtime, tiling = solver._kept.runtime, solver._kept._solved
    better, ci = solver.approx_kernel(*active, ci0=ci, tol=1e-14)
    assert not solver.converged
    exact, ci = solver.kernel(*active, ci0=ci)
    assert solver.converged and exact - 1e-10 < better < rough
    close(solver.kernel(*active, ci0=ci, max_cycle=1)[0], exact, 1e-10)
    assert solver.converged and solver._kept._solved is tiling
    solver.max_cycle = 2
    with pytest.warns(RuntimeWarning, match="not converged"):
        solver.kernel(*active)
    solver.close()
    assert runtime.closed and not solver.converged


def test_a_short_run_calls_no_excited_state_converged(active):
    values, states = fci.direct_spin1.FCI().kernel(*active, nroots=2, tol=1e-13)
    solver = FCISolver()
    close(solver.approx_kernel(*active, ci0=states[1], tol=1e-6)[0], values[1], 1e-8)
    assert not solver.converged
    assert solver.kernel(*active, ci0=states[1], tol=1e-6, max_cycle=2)[0] < values[1]
    assert not solver.converged
    close(solver.kernel(*active, ci0=states[1], max_cycle=200)[0], values[0], 1e-8)
    assert solver.converged


@pytest.mark.parametrize("nelec", [(1, 1), (2, 2)])
def test_more_roots_than_there_are(active, nelec):
    problem = active[0][:2, :2], ao2mo.restore(1, active[1], 8)[:2, :2, :2, :2].copy(), 2, nelec
    values, states = fci.direct_spin1.FCI().kernel(*problem, nroots=9)
    found, ours = FCISolver().kernel(*problem, nroots=9)
    close(found, values, 1e-12)
    assert [state.shape for state in ours] == [state.shape for state in states]
    labelled = np.diag([0.0, 1.0]), np.zeros((2,) * 4), 2, (1, 1)
    close(FCISolver().kernel(*labelled, nroots=9, orbsym=[0, 1], wfnsym=0)[0], [0, 2], 1e-12)


def test_a_start_of_the_wrong_spin_does_not_trap(active):
    solver = FCISolver()
    energies, states = solver.kernel(*active, nroots=2)
    close(solver.kernel(*active, ci0=states[1])[0], energies[0], 1e-8)


def test_on_several_ranks():
    problem = molecule_like(1, 7, (3, 2))
    args = problem.h1[0], problem.eri[0], 7, (3, 2)

    def run(comm):
        solver = FCISolver(comm=comm, device="cpu")
        rounded = args[0] + 1e-14 * comm.rank, *args[1:]
        start = solver.approx_kernel(*rounded, tol=1e-6 + 1e-20 * comm.rank)[1]
        energy, ci = solver.kernel(*rounded, ci0=start, ecore=1e-14 * comm.rank)
        with pytest.raises(ValueError, match="broadcast them"):
            solver.kernel(*args, ecore=comm.rank)
        return energy, fci.direct_spin1.energy(*args[:2], ci, *args[2:])

    close(on_ranks(2, run), np.linalg.eigvalsh(problem.dense())[0] - problem.constant, 1e-8)


def test_refusals(active):
    for cause, options in {
        "needs the orbitals' irreps": {"wfnsym": 1},
        "needs the point group": {"wfnsym": "B1", "orbsym": [0] * 8},
        "does not fit the integrals": {"orbsym": [0, 1] * 4},
        "no determinant has": {"wfnsym": 1, "orbsym": [0] * 8},
        "has shape": {"ci0": np.ones((3, 3))},
    }.items():
        with pytest.raises(ValueError, match=cause):
            FCISolver().kernel(*active, **options)
    with pytest.raises(ValueError, match=r"the strings have 2 alpha.*nelecas[^-]*$"):
        FCISolver(alpha_strs=[3, 5]).kernel(*active)
