"""Mixed precision gives FP64's results, and says what it did."""

import numpy as np
import pytest
from crossings import near_crossing
from reference import Problem, molecule_like, on_ranks, solved, symmetric
from rounding import as_fp16

from fulqrum_gpu import GpuConfig
from fulqrum_gpu.devices.cpu import CpuDevice
from fulqrum_gpu.devices.cpu_short import CpuShort
from fulqrum_gpu.methods import choice, iteration
from fulqrum_gpu.operators import cheap, plan
from fulqrum_gpu.operators.plan import DoesNotFit

pytestmark = pytest.mark.usefixtures("small_pspace")
MOLECULE = molecule_like(3, 7, (3, 2))
DENSE = MOLECULE.dense()
LOWEST = np.linalg.eigvalsh(DENSE)


def scaled(problem, scale):
    h1, eri = (tuple(scale * each for each in both) for both in (problem.h1, problem.eri))
    return Problem(h1, eri, scale * problem.constant, problem.alpha, problem.beta)


def true_residuals(result, dense):
    states = [result.amplitudes(root).T.ravel() for root in range(len(result.energies))]
    return [np.linalg.norm(dense @ x - e * x) for x, e in zip(states, result.energies, strict=True)]


def counts(result):
    record = result.run_record
    assert record["exact_products"] + record["cheap_products"] == result.matvecs
    return record["exact_products"], record["cheap_products"]


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(("tol", "nroots"), [(1e-3, 1), (1e-6, 3), (1e-11, 2)])
def test_any_tolerance_at_any_scale(device, scale, tol, nroots, monkeypatch):
    as_fp16(monkeypatch)
    options = {"tol": scale * tol, "nroots": nroots, "precision": "mixed", "device": device}
    with solved(scaled(MOLECULE, scale), **options) as result:
        assert result.converged and result.run_record["precision"] == "mixed"
        residuals = true_residuals(result, scale * DENSE)
        assert max(residuals) < scale * tol
        np.testing.assert_allclose(result.residual_norms, residuals, rtol=0, atol=scale * 1e-13)
        close = max(1e-12, 100 * tol**2)
        np.testing.assert_allclose(result.energies / scale, LOWEST[:nroots], rtol=0, atol=close)
        exact, cheaply = counts(result)
        assert nroots <= exact <= 8 * nroots < cheaply + 8


@pytest.mark.parametrize("spin_sq", [0, 2])
@pytest.mark.parametrize(("exchange", "ranks"), [("panel", 1), ("panel", 4), ("ring", 3)])
def test_spin_penalties_on_packed_blocks(device, spin_sq, exchange, ranks, monkeypatch):
    as_fp16(monkeypatch)
    problem = symmetric(1, 7, (3, 3), irreps=2, alike=True)[0]
    values, vectors = np.linalg.eigh(problem.dense())
    spins = np.einsum("ik,ik->k", vectors, problem.spin_square() @ vectors)
    config = GpuConfig(exchange=exchange, precision="mixed")

    def check(comm):
        options = {"spin_sq": spin_sq, "spin_shift": 0.5, "tol": 1e-8, "device": device}
        with solved(problem, comm, config=config, **options) as result:
            assert result.converged and counts(result)[1] > counts(result)[0]
            assert result.energies[0] == pytest.approx(
                values[abs(spins - spin_sq) < 1e-6][0], 1e-10
            )

    on_ranks(ranks, check)


@pytest.mark.parametrize("precision", ["mixed", "double"])
@pytest.mark.parametrize("problem", [MOLECULE, molecule_like(0)], ids=["one sector", "two"])
def test_a_tolerance_out_of_reach_leaves_no_root_behind(precision, problem):
    with pytest.warns(RuntimeWarning, match="stalled"):
        result = solved(problem, nroots=3, tol=1e-17, solver="davidson", precision=precision)
    with result:
        assert not result.converged and result.residual_norms.max() < 1e-10
        lowest = np.linalg.eigvalsh(problem.dense())[:3]
        np.testing.assert_allclose(result.energies, lowest, rtol=0, atol=1e-12)


def test_the_least_basis_converges(device, monkeypatch):
    as_fp16(monkeypatch)
    monkeypatch.setattr(choice, "_BASIS", 1)
    with solved(MOLECULE, tol=1e-9, precision="mixed", device=device) as result:
        assert (result.run_record["basis"], result.run_record["precision"]) == (4, "mixed")
        assert result.converged and result.energies[0] == pytest.approx(LOWEST[0], abs=1e-12)


def test_useless_cheap_products_give_way_to_fp64(monkeypatch):
    as_fp16(monkeypatch, noise=3.0)
    with solved(MOLECULE, tol=1e-8, nroots=2, precision="mixed", device="cpu") as result:
        assert result.converged and max(true_residuals(result, DENSE)) < 1e-8
        np.testing.assert_allclose(result.energies, LOWEST[:2], rtol=0, atol=1e-12)
        assert result.run_record["precision"] == "double" and min(counts(result)) > 0
        assert "stopped helping" in result.run_record["reasons"]["precision"]


@pytest.mark.filterwarnings("ignore:.*encountered:RuntimeWarning")
@pytest.mark.parametrize("norm", [2.0**24, 2.0**-30])
def test_numbers_beyond_the_range_of_fp16_give_way_to_fp64(device, norm, monkeypatch):
    as_fp16(monkeypatch)
    monkeypatch.setattr(cheap, "_SCALED_NORM", norm)

    def check(comm):
        with solved(MOLECULE, comm, tol=1e-8, precision="mixed", device=device) as result:
            assert result.converged and result.energies[0] == pytest.approx(LOWEST[0], abs=1e-12)
            assert "stopped helping" in result.run_record["reasons"]["precision"]

    on_ranks(2, check)


def test_without_room_for_fp64_it_ends_unconverged_and_says_why(monkeypatch):
    def refuse(*_):
        raise DoesNotFit("the solver needs more")

    as_fp16(monkeypatch, noise=3.0)
    monkeypatch.setattr(iteration, "choose_again", refuse)
    with pytest.warns(RuntimeWarning, match="stopped helping.*in FP64 the solver needs more"):
        result = solved(MOLECULE, tol=1e-8, precision="mixed", device="cpu")
    assert not result.converged
    np.testing.assert_allclose(result.residual_norms, true_residuals(result, DENSE), rtol=1e-9)


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-7])
@pytest.mark.parametrize("bias", [0.0, 3e-3])
def test_a_state_just_below_the_root_is_not_rounded_away(device, gap, bias, monkeypatch):
    """With a bias, cheap products are too high throughout, as when a sum loses its small terms."""
    as_fp16(monkeypatch)
    plain = cheap.CheapOperator.diagonal
    monkeypatch.setattr(cheap.CheapOperator, "diagonal", lambda op, at: plain(op, at - bias))
    found = []
    for problem, lowest in (near_crossing(gap), near_crossing(-gap)):
        with solved(problem, tol=1e-7, precision="mixed", device=device) as result:
            assert result.converged and result.energies[0] == pytest.approx(lowest, 1e-11)
            found += [search["found"] for search in result.run_record["searches"]]
    assert any(found) or gap > 1e-3


def test_auto_goes_by_size(monkeypatch):
    with solved(MOLECULE, device="cpu") as result:
        assert result.run_record["precision"] == "double" and counts(result)[1] == 0
    monkeypatch.setattr(CpuShort, "traits", CpuShort.traits._replace(least_size=100))
    with solved(MOLECULE, device="cpu") as result:
        assert (result.solver, result.run_record["precision"]) == ("davidson", "mixed")
        assert counts(result)[1] > counts(result)[0]
    with solved(MOLECULE, device="cpu", precision="double") as result:
        assert result.run_record["precision"] == "double" and counts(result)[1] == 0


def test_auto_takes_fp64_where_the_short_tables_do_not_fit(monkeypatch):
    monkeypatch.setattr(CpuShort, "traits", CpuShort.traits._replace(least_size=1))
    choose_layout = plan.choose_layout

    def tight(demand, machine):
        if demand.uses.short:
            raise DoesNotFit("no room")
        return choose_layout(demand, machine)

    def check(comm):
        with solved(MOLECULE, comm, device="cpu") as result:
            assert result.energies[0] == pytest.approx(LOWEST[0], abs=1e-8) and result.converged
            assert result.run_record["reasons"]["precision"] == "the short tables do not fit"
            assert counts(result)[1] == 0
        with pytest.raises(DoesNotFit, match="no room"):
            solved(MOLECULE, comm, device="cpu", precision="mixed")

    monkeypatch.setattr(plan, "choose_layout", tight)
    on_ranks(2, check)


def test_the_argument_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("FQ_PRECISION", "MIXED")
    for given, expected in (("auto", "mixed"), ("double", "double")):
        with solved(MOLECULE, precision=given) as result:
            assert result.run_record["precision"] == expected
    monkeypatch.setenv("FQ_PRECISION", "half")
    with pytest.raises(ValueError, match="FQ_PRECISION=half"):
        solved(MOLECULE)


def test_what_cannot_be_mixed_is_refused_on_every_rank(monkeypatch):
    def refused(match, **options):
        def check(comm):
            given = {name: value[comm.rank % len(value)] for name, value in options.items()}
            with pytest.raises(ValueError, match=match):
                solved(MOLECULE, comm, device="cpu", **given)

        on_ranks(2, check)

    refused("precision must be", precision=["single"])
    refused("different values of precision", precision=["mixed", "double"])
    refused("PRIMME runs in FP64", precision=["mixed"], solver=["primme"])
    monkeypatch.setattr(
        CpuDevice, "short", property(lambda _: None, lambda *_: None), raising=False
    )
    refused("compute capability 7.5", precision=["mixed"])
