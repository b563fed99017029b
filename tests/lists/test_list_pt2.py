"""PT2 of a state on a list."""

from dataclasses import replace

import numpy as np
import pytest
from listed import Listed, cases, sample, second_order
from reference import on_ranks, symmetric
from second_order import assert_exact

from fulqrum_gpu import LocalComm, load_result, pt2
from fulqrum_gpu.methods import perturbation
from fulqrum_gpu.operators import list_elements, outside

pytestmark = pytest.mark.filterwarnings("ignore:PT2 of root", "ignore:the spin target")


@pytest.mark.parametrize("ranks", [1, 3])
def test_exact_sums(ranks, engine, device):
    closed = cases()["restricted"].problem
    lists = [case for name, case in cases().items() if name != "whole product"]
    lists += [sample(closed, 25), sample(cases()["fourfold"].problem, 12), sample(closed, 400)]

    def run(comm):
        for case in lists:
            root = min(1, case.size - 1)
            with case.solve(comm, engine, nroots=root + 1, tol=1e-3, device=device) as result:
                found = pt2(case.hamiltonian(), result, root=root, error=0)
                assert_exact(found, second_order(case, result.amplitudes(root)))

    on_ranks(ranks, run)


def test_in_slabs_after_loading_and_with_other_integrals(monkeypatch, tmp_path, device):
    case = sample(cases()["restricted"].problem, 30)
    other = Listed(symmetric(9, 6, (3, 3), kind="unrestricted", irreps=1)[0], case.places)
    monkeypatch.setitem(outside.AMPLE_BYTES, device, 1500)
    monkeypatch.setattr(list_elements, "PART", 11)
    with case.solve(spin_sq=0, spin_shift=1e-3, device=device) as result:
        result.save(tmp_path / "s")
    with load_result(tmp_path / "s", comm=LocalComm(), device=device) as result:
        for each in (case, other):
            found = pt2(each.hamiltonian(), result, error=0)
            assert_exact(found, second_order(each, result.amplitudes()))


def test_sampled_sums_have_no_bias_and_honest_errors(monkeypatch):
    problem = symmetric(0, 8, (3, 2), irreps=1)[0]
    case = Listed(problem, np.sort(np.argsort(problem.dense().diagonal())[:25]))
    for name, value in {"PILOT_STRINGS": 8, "CHEAP_STRINGS": 0, "CHEAP_SUBSPACES": 0}.items():
        monkeypatch.setattr(perturbation, name, value)
    with case.solve(device="cpu") as result:
        exact = second_order(case, result.amplitudes())[1]
        error = 0.2 * abs(exact)
        found = [pt2(case.hamiltonian(), result, error=error, seed=seed) for seed in range(40)]
    misses, errors = np.array([(p.correction - exact, p.correction_error) for p in found]).T
    assert errors.max() <= error and (errors > 0).sum() > 30
    assert abs(misses.mean()) < 3 * misses.std() / np.sqrt(len(misses))
    assert np.mean(abs(misses) <= 2 * errors + 1e-12) >= 0.8


def test_an_intruder_on_the_lists_own_strings_is_named():
    problem = symmetric(0, 5, (2, 2), irreps=1)[0]
    problem = replace(problem, h1=(problem.h1[0] + 3 * np.diag(np.arange(5)),) * 2)
    case = Listed(problem, np.arange(1, problem.size))
    named = r"alpha 00011 \(3\) and beta 00011 \(3\)"
    with (
        case.solve(spin_sq=0, spin_shift=1, device="cpu") as result,
        pytest.warns(RuntimeWarning, match=named),
    ):
        pt2(case.hamiltonian(), result)
