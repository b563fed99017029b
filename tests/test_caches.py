"""Running where no cache of compiled kernels can be written."""

import errno
import importlib.util
import os

import pytest
from numba.core import caching

from fulqrum_gpu import compiling

SOURCE = """
from fulqrum_gpu.tables.bits import compiled
double = compiled(lambda x: 2 * x)
@compiled
def triple(x): return 3 * x
"""


@pytest.fixture(autouse=True)
def nothing_told(monkeypatch):
    monkeypatch.setattr(compiling, "_told", set())


def imported(folder):
    if not (folder / "kernels.py").exists():
        (folder / "kernels.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("__main__", folder / "kernels.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_cache_is_kept_where_it_can_be(tmp_path, caplog):
    assert imported(tmp_path).triple(2) == 6
    again = imported(tmp_path).triple
    assert again(3) == 9 and again.stats.cache_hits and not caplog.text


@pytest.mark.parametrize("fault", ["no folder", "full disk"])
def test_numba_runs_without_one_and_says_so_once(tmp_path, monkeypatch, caplog, fault):
    def full(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    if fault == "no folder":  # files stand in the way, which stops even root
        (tmp_path / "__pycache__").touch()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "__pycache__"))
        monkeypatch.setattr(caching.config, "CACHE_DIR", "")
    else:
        monkeypatch.setattr(caching.IndexDataCacheFile, "save", full)
    module = imported(tmp_path)
    assert (module.double(2), module.triple(2)) == (4, 6)
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_a_failed_write_leaves_no_older_kernel_in_use(tmp_path, monkeypatch):
    """numba writes its index first, and the code that it names afterwards."""

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert imported(tmp_path).triple(2) == 6
    (tmp_path / "kernels.py").write_text(SOURCE.replace("3 * x", "30 * x"))
    with monkeypatch.context() as patch:
        patch.setattr(caching.IndexDataCacheFile, "_save_data", full)
        assert imported(tmp_path).triple(2) == 60
    assert imported(tmp_path).triple(2) == 60
    again = imported(tmp_path).triple
    assert again(2) == 60 and again.stats.cache_hits


def test_two_writers_do_not_mix_up_a_kernels_signatures(tmp_path):
    """Both find no index and take the same name; one's index and the other's code remain."""
    assert imported(tmp_path).triple(0.5) == 1.5
    (index,) = tmp_path.rglob("*.nbi")
    of_floats = index.read_bytes()
    index.unlink()
    assert imported(tmp_path).triple(2) == 6
    index.write_bytes(of_floats)
    assert imported(tmp_path).triple(0.5) == 1.5


def test_cupy_is_told_to_compile_in_memory(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", {"CUPY_CACHE_DIR": str(tmp_path / "cache")})
    compiling.prepare_cupy_cache()
    assert len(os.environ) == 1 and not caplog.text
    os.environ["CUPY_CACHE_DIR"] = "/dev/null/cache"
    compiling.prepare_cupy_cache()
    compiling.prepare_cupy_cache()
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == "1" and os.path.isdir(os.environ["CUPY_CACHE_DIR"])
    assert caplog.text.count("CUPY_CACHE_DIR") == 1


@pytest.mark.gpu
def test_a_solve_on_the_gpu_without_cupys_cache(mpirun):
    code = (
        "from reference import *; p = molecule_like(0); found = solved(p, device='gpu').energies\n"
    )
    code += "print(abs(found[0] - np.linalg.eigvalsh(p.dense())[0]))"
    done = mpirun(0, "-c", code, env={"CUPY_CACHE_DIR": "/dev/null/cache"})
    assert float(done.stdout) < 1e-9 and done.stderr.count("CUPY_CACHE_DIR") == 1, done.stderr
