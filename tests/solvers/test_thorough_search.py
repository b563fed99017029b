"""The search that takes no hint from the low determinants."""

import numpy as np
import pytest
from crossings import hidden_ring
from reference import molecule_like, on_ranks, solved

from fulqrum_gpu import GpuConfig, LocalComm, solve

THOROUGH = GpuConfig(search="thorough")


@pytest.mark.parametrize("orbsym", [None, [0] * 9])
def test_it_finds_a_state_of_high_determinants(device, solver, orbsym):
    hamiltonian, lowest = hidden_ring(3, 6, (3, 2), 0.5, 0.03)
    options = {"orbsym": orbsym, "solver": solver, "device": device, "comm": LocalComm()}
    with solve(hamiltonian, config=THOROUGH, **options) as result:
        assert result.converged and result.energies[0] == pytest.approx(lowest, abs=1e-8)
        assert {search["strings"] for search in result.run_record["searches"]} == {"all"}


def test_it_checks_a_finished_checkpoint_again(tmp_path, monkeypatch):
    hamiltonian, lowest = hidden_ring(3, 6, (3, 2), 0.5, 0.03)
    options = {"orbsym": [0] * 9, "checkpoint": tmp_path / "s", "comm": LocalComm()}
    solve(hamiltonian, **options).close()
    monkeypatch.setenv("FQ_SEARCH", "thorough")
    with solve(hamiltonian, **options) as result:
        assert result.run_record["searches"]
        assert result.converged and result.energies[0] == pytest.approx(lowest, abs=1e-8)


def test_several_roots_on_several_ranks(small_pspace):
    problem = molecule_like(0)
    lowest = np.linalg.eigvalsh(problem.dense())[:3]

    def check(comm):
        with solved(problem, comm, nroots=3, solver="davidson", config=THOROUGH) as result:
            assert result.converged and result.energies == pytest.approx(lowest, abs=1e-8)

    on_ranks(2, check)


def test_an_unknown_search_is_refused():
    with pytest.raises(ValueError, match="FQ_SEARCH=deep: search must be"):
        GpuConfig.from_environ({"FQ_SEARCH": "deep"})
