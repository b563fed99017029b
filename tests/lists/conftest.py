import pytest

from fulqrum_gpu.methods import pspace


@pytest.fixture(params=["listed", "masked"])
def engine(request):
    return request.param


@pytest.fixture(autouse=True)
def small_pspace(monkeypatch):
    """So that the solvers iterate on small lists."""
    monkeypatch.setattr(pspace, "SIZE", 24)
