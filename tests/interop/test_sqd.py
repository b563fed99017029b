import json
import pickle
import sys
from collections import namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from reference import molecule_like, on_ranks
from threadpoolctl import threadpool_limits

pytest.importorskip("qiskit_addon_sqd")
from interop.sqd_cases import NORB, integrals, loop
from qiskit_addon_sqd import fermion
from qiskit_addon_sqd.trim import TrimPolicy

from fulqrum_gpu import LocalComm
from fulqrum_gpu.interop import batch, sqd
from fulqrum_gpu.interop.jax_memory import stop_jax_preallocation
from fulqrum_gpu.model.strings import all_strings

STRINGS = all_strings(NORB, 3).to_ints()
SWITCH = "XLA_PYTHON_CLIENT_PREALLOCATE"
alone = partial(sqd.solve_sci_batch, comm=LocalComm())
Solve = namedtuple("Solve", "warm products searching")


def close(found, expected, atol):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def one(strings=STRINGS, tensors=None, nelec=(3, 3), **options):
    return alone([(strings, strings)], *(tensors or integrals()), NORB, nelec, **options)[0]


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):  # the default solver is faster so on spaces this small
        yield


@pytest.fixture
def solves(monkeypatch):
    """For each solve, whether it had a start, its products, and those in searches for lower states.

    The two counts have one unit only where there is one irrep, as with `integrals`.
    """
    seen, real = [], batch.lowest_states

    def watched(*args, **options):
        result = real(*args, **options)
        searching = sum(search["products"] for search in result.record["searches"])
        seen.append(Solve(options["guess"] is not None, result.summary.matvecs, searching))
        return result

    monkeypatch.setattr(batch, "lowest_states", watched)
    sqd.keep(None)
    return seen


@pytest.mark.filterwarnings("ignore:the spin target")
@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({}, {}),
        ({"max_space": 20}, {"nelec": (4, 2)}),
        ({"spin_sq": 0.0}, {"symmetrize_spin": True}),
        ({}, {"policy": TrimPolicy()}),
    ],
)
def test_the_loop_equals_the_default_solvers(device, keywords, options):
    _, found = loop(partial(alone, device=device, **keywords), **options)
    _, expected = loop(partial(fermion.solve_sci_batch, tol=1e-13, **keywords), **options)
    assert len(found) >= 3
    for ours, theirs in zip(pickle.loads(pickle.dumps(found)), expected, strict=True):
        close(ours.energy, theirs.energy, 1e-8)
        close(ours.orbital_occupancies, theirs.orbital_occupancies, 1e-5)
        close(ours.rdm1, theirs.rdm1, 1e-4)
        close(ours.rdm2, theirs.rdm2, 1e-4)
        close(abs(np.vdot(ours.sci_state.amplitudes, theirs.sci_state.amplitudes)), 1, 1e-8)
        close(ours.sci_state.rdm(spin_summed=True), ours.rdm1, 1e-12)


@pytest.mark.filterwarnings("ignore:the spin target")
def test_a_penalised_energy_on_strings_that_break_spin():
    strings = [(all_strings(NORB, 4).to_ints()[::2].copy(), STRINGS[::2].copy())]
    arguments = strings, *integrals(), NORB, (4, 3)
    expected = fermion.solve_sci_batch(*arguments, spin_sq=0.75, tol=1e-14, lindep=1e-20)
    close(alone(*arguments, spin_sq=0.75)[0].energy, expected[0].energy, 5e-9)


def test_carryover_stands_in_for_the_state(device):
    _, expected = loop(partial(alone, device=device), carryover_threshold=0.01)
    _, found = loop(partial(alone, device=device, gather_limit=0, carryover_threshold=0.01))
    assert all(result.sci_state is None and len(result.carryover[0]) for result in found)
    close([r.energy for r in found], [r.energy for r in expected], 1e-8)


def test_under_mpi(mpirun):
    done = mpirun(2, Path(__file__).with_name("sqd_cases.py"), env={"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    close(
        [*map(json.loads, done.stdout.splitlines())], np.full((2, 2), loop(alone)[0].energy), 1e-8
    )


def test_a_loop_on_64_orbitals():
    small, places = molecule_like(1, 4, (2, 2)), [0, 31, 53, 63]
    h1, eri = np.zeros((64, 64)), np.zeros((64,) * 4)
    h1[np.ix_(places, places)], eri[np.ix_(*[places] * 4)] = small.h1[0], small.eri[0]
    halves = np.zeros((6, 64), bool)
    halves[:, places] = np.array(small.alpha)[:, None] >> np.arange(4) & 1
    result = fermion.diagonalize_fermionic_hamiltonian(
        h1, eri, np.tile(halves[:, ::-1], 2), 6, 64, (2, 2), max_iterations=2, sci_solver=alone
    )
    close(result.energy, np.linalg.eigvalsh(small.dense())[0] - small.constant, 1e-8)
    assert result.sci_state.ci_strs_a[-1] == 2**63 + 2**53 and result.rdm2 is None
    close(np.sum(result.orbital_occupancies, axis=0)[places].sum(), 4, 1e-10)


def test_warm_starts_stay_within_one_problem(solves, device):
    cold = one(device=device)
    one(STRINGS[:-1], device=device)
    close(one(device=device).energy, cold.energy, 1e-9)
    assert [solve.warm for solve in solves] == [False, True, True]
    # The searches start from random vectors, and their length differs between devices.
    assert solves[2].products - solves[2].searching < solves[0].products - solves[0].searching
    one(tensors=integrals(1))
    one(tensors=integrals(1), spin_sq=0.0)
    one(tensors=integrals(1), spin_sq=0.0, warm_start=False)
    one(tensors=integrals(1), spin_sq=0.0)
    one(all_strings(NORB, 2), integrals(1), (2, 2), spin_sq=0.0)
    assert not any(solve.warm for solve in solves[3:])


def test_ranks_agree_about_the_kept_state(solves):
    def run(comm):
        h1, eri = integrals()
        call = partial(one, tensors=(h1 + 1e-14 * comm.rank, eri), comm=comm, device="cpu")
        energies = [call().energy, call().energy]
        if comm.rank == 0:
            one(device="cpu")
        return [*energies, call().energy]

    energies = on_ranks(2, run)
    assert [solve.warm for solve in solves] == [False, False, True, True, False, False, False]
    assert solves[2].products < solves[0].products
    close(energies, one().energy, 1e-9)


@pytest.mark.parametrize(("first", "saved"), [(STRINGS[:-5], 1), (STRINGS[3:], -2)])
def test_a_warm_start_on_other_strings_is_the_same_on_any_ranks(solves, first, saved):
    """A start that lacks the leading strings is given up, after one product."""

    def run(comm):
        return [one(part, comm=comm, device="cpu").energy for part in (first, STRINGS[:-2])][1]

    cold = one(STRINGS[:-2], device="cpu", warm_start=False).energy
    close(on_ranks(1, run) + on_ranks(3, run), cold, 1e-9)
    warm, products, _ = solves[2]
    assert warm and set(solves[-3:]) == {solves[2]} and products <= solves[0].products - saved


def test_ranks_with_different_integrals_all_raise():
    def run(comm):
        with pytest.raises(ValueError) as error:
            one(tensors=integrals(comm.rank), comm=comm)
        return str(error.value)

    assert all("broadcast them" in message for message in on_ranks(2, run))


def test_an_unconverged_result_warns():
    with pytest.warns(RuntimeWarning, match="not converged"):
        one(max_cycle=3, warm_start=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nroots": 2}, "nroots"),
        ({"rdm_rank": 3}, "rdm_rank"),
        ({"tol": -1.0}, "tol"),
        ({"nelec": (2, 2)}, "electrons"),
        ({"spin_sq": 0.3}, "spin_sq"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(ValueError, match=cause):
        one(**options)


def test_jax_allocates_on_demand_even_if_imported_first(mpirun):
    program = (
        f"import os; os.environ.pop('{SWITCH}', None)\n"
        "import qiskit_addon_sqd.fermion, fulqrum_gpu.interop.sqd, jax._src.xla_bridge as bridge\n"
        f"print(os.environ['{SWITCH}'], bridge.backends_are_initialized())"
    )
    assert mpirun(0, "-c", program).stdout.split() == ["false", "False"]


def test_a_jax_that_has_started_on_a_gpu_warns(monkeypatch):
    started = SimpleNamespace(backends_are_initialized=lambda: True, default_backend=lambda: "gpu")
    monkeypatch.delenv(SWITCH)
    for name in ("jax", "jax._src.xla_bridge"):
        monkeypatch.setitem(sys.modules, name, started)
    with pytest.warns(RuntimeWarning, match=SWITCH):
        stop_jax_preallocation()
