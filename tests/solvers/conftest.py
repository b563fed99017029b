import pytest
from rounding import as_fp16

from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.methods import pspace


@pytest.fixture(params=["davidson", "mixed", "primme"])
def solver(request, monkeypatch):
    """The mixed-precision Davidson gets a GPU's rounding on the CPU too."""
    if request.param == "mixed":
        monkeypatch.setenv("FQ_PRECISION", "mixed")
        as_fp16(monkeypatch)
        return "davidson"
    if request.param == "primme" and primme_status(gpu=False):
        pytest.skip("PRIMME is not built")
    return request.param


@pytest.fixture
def small_pspace(monkeypatch):
    """Makes small problems iterate as large ones do."""
    monkeypatch.setattr(pspace, "SIZE", 40)
