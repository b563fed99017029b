import pytest

from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.methods import pspace


@pytest.fixture(params=["davidson", "primme"])
def solver(request):
    if request.param == "primme" and primme_status(gpu=False):
        pytest.skip("PRIMME is not built")
    return request.param


@pytest.fixture
def small_pspace(monkeypatch):
    """Makes small problems iterate as large ones do."""
    monkeypatch.setattr(pspace, "SIZE", 40)
