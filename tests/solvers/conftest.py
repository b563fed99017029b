import pytest

from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.solvers import core


@pytest.fixture(params=["davidson", "primme"])
def solver(request):
    if request.param == "primme" and primme_status(gpu=False):
        pytest.skip("PRIMME is not built")
    return request.param


@pytest.fixture
def small_core(monkeypatch):
    """Makes small problems iterate as large ones do."""
    monkeypatch.setattr(core, "CORE_SIZE", 40)
