"""Several GPUs and old ones, on a stand-in for CUDA; and the driver's answers on a real one."""

import sys
from types import SimpleNamespace

import pytest

from fulqrum_gpu.devices import cuda, cuda_driver


class Cuda:
    """Since CUDA 12, to set a device makes a context on it."""

    def __init__(self, capability, nvrtc):
        self.current, self.contexts = 0, set()
        card = {"name": b"card", "multiProcessorCount": 80, "sharedMemPerBlockOptin": 1 << 16}
        card["major"], card["minor"] = divmod(capability, 10)
        runtime = SimpleNamespace(
            getDevice=lambda: self.current, setDevice=self.set, getDeviceProperties=lambda _: card
        )
        compiler = SimpleNamespace(getVersion=lambda: (nvrtc, 0))
        self.cuda = SimpleNamespace(runtime=runtime, nvrtc=compiler, Stream=lambda **_: None)

    def set(self, gpu):
        self.current = gpu
        self.contexts.add(gpu)


@pytest.fixture
def install(monkeypatch):
    def installed(capability=80, nvrtc=13):
        stand_in = Cuda(capability, nvrtc)
        monkeypatch.setitem(sys.modules, "cupy", stand_in)
        monkeypatch.setattr(cuda, "has_context", stand_in.contexts.__contains__)
        return stand_in

    return installed


def test_a_rank_makes_no_context_on_the_first_gpu(install):
    stand_in = install()
    with cuda.CudaDevice(3, "auto", 1.0).activate():
        assert stand_in.current == 3
    assert stand_in.contexts == {3}


def test_a_gpu_that_the_user_works_on_is_restored(install):
    stand_in = install()
    stand_in.set(1)
    with cuda.CudaDevice(3, "auto", 1.0).activate():
        assert stand_in.current == 3
    assert stand_in.current == 1 and stand_in.contexts == {1, 3}


def test_cuda_13_on_a_v100_is_refused_with_the_remedy(install):
    install(70, nvrtc=13)
    with pytest.raises(ValueError, match=r"sm_70.*cuda12 extra"):
        cuda.CudaDevice(0, "auto", 1.0)
    install(70, nvrtc=12)
    assert cuda.CudaDevice(0, "auto", 1.0).short is None


@pytest.mark.parametrize(
    ("driver", "cards", "major"),
    [(13000, [90, 70], 12), (13000, [75], 13), (12040, [90], 12), (14000, [], 13)],
)
def test_the_cuda_that_is_advised(monkeypatch, driver, cards, major):
    monkeypatch.setattr(cuda_driver, "capabilities", lambda: cards)
    assert cuda_driver.cuda_major(driver) == major


@pytest.mark.gpu
def test_the_driver_agrees_with_cupy(mpirun):
    code = """
import cupy
from fulqrum_gpu.devices.cuda_driver import capabilities, has_context
from fulqrum_gpu.parallel.placement import visible_cards
assert visible_cards()[0] and cupy.cuda.runtime.getDevice() == 0
card = cupy.cuda.runtime.getDeviceProperties(0)
assert capabilities()[0] == 10 * card["major"] + card["minor"]
assert not has_context(0)
cupy.cuda.runtime.setDevice(0)
assert has_context(0)
"""
    done = mpirun(0, "-c", code)
    assert done.returncode == 0, done.stderr
