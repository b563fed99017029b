"""Small SQD solves hold all irreps in one sector, and must still find the lowest state of any."""

import numpy as np
import pytest
from crossings import hidden_ring, near_crossing
from reference import symmetric

from fulqrum_gpu import LocalComm
from fulqrum_gpu.api.result import Result
from fulqrum_gpu.api.solve import solve_on_new_runtime
from fulqrum_gpu.methods.settings import Settings

pytestmark = pytest.mark.usefixtures("small_pspace")


def merged(problem, device, guess=None, **options):
    settings = Settings(merge_irreps=True, **options)
    given, keywords = (problem.alpha, problem.beta, None), {"comm": LocalComm(), "device": device}
    hamiltonian = problem.hamiltonian()
    return Result(solve_on_new_runtime(hamiltonian, given, settings, guess, None, keywords))


@pytest.mark.parametrize("gap", [1e-2, 1e-4, -1e-4, 1e-6])
def test_through_a_level_crossing(device, gap):
    (before, first), (after, second) = near_crossing(gap), near_crossing(-gap)
    with merged(before, device) as cold, merged(after, device, cold) as warm:
        assert cold.converged and warm.converged and not cold.orbsym.any()
        assert [*cold.energies, *warm.energies] == pytest.approx([first, second], abs=2e-7)


@pytest.mark.parametrize("repulsion", [0.5, 0.8])
def test_a_state_that_the_pspace_lacks(device, repulsion):
    hamiltonian, lowest = hidden_ring(3, 6, (3, 2), repulsion, 0.03)
    settings, keywords = Settings(merge_irreps=True), {"comm": LocalComm(), "device": device}
    solution = solve_on_new_runtime(hamiltonian, (None,) * 3, settings, None, None, keywords)
    with Result(solution) as result:
        assert result.converged and result.energies[0] == pytest.approx(lowest, abs=1e-8)


def test_the_sector_of_a_dominant_root_is_searched_too(device):
    problem = symmetric(1, 7, (3, 3), alike=True)[0]
    problem.h1[0][...] = problem.h1[1][...] = problem.h1[0] + np.diag(np.arange(7)) * 30
    with merged(problem, device) as result:
        assert result.leading_determinants(1).amplitudes[0] ** 2 > 0.99
        assert result.energies[0] == pytest.approx(np.linalg.eigvalsh(problem.dense())[0], 1e-10)
        assert {search["sign"] for search in result.run_record["searches"]} == {1, -1}
