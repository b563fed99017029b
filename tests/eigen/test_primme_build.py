"""What the build and the loader say when they cannot work; scripts/setup runs the build itself."""

import importlib.util

import numpy as np
import pytest

from fulqrum_gpu.eigen.primme import build, distributed_primme_eigsh, primme_status, release


def test_the_library_serves_the_host_and_the_gpu():
    assert primme_status(gpu=False) is None
    assert primme_status(gpu=True) is None


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), (b"other", "SHA-256")])
def test_only_the_pinned_release_is_built(tmp_path, capsys, content, message):
    source, output = tmp_path / "primme.tar.gz", tmp_path / "out"
    if content:
        source.write_bytes(content)
    assert build.main(["--source", str(source), "--output", str(output)]) == 2
    assert message in capsys.readouterr().err and not list(output.iterdir())


def test_a_missing_compiler_is_named(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert build.main([]) == 1
    assert "no-such-compiler" in capsys.readouterr().err


@pytest.mark.parametrize(("content", "message"), [(None, "not a file"), (b"text", "cannot load")])
def test_a_named_library_is_never_passed_over(tmp_path, monkeypatch, content, message):
    path = tmp_path / "libprimme.so"
    if content:
        path.write_bytes(content)
    monkeypatch.setenv(release.LIBRARY_VARIABLE, str(path))
    assert message in primme_status(gpu=False) and str(path) in primme_status(gpu=False)


def test_without_a_library_the_command_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv(release.LIBRARY_VARIABLE, raising=False)
    monkeypatch.setattr(release, "library_folders", lambda: [tmp_path])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "fulqrum-gpu build-primme" in primme_status(gpu=True)
    with pytest.raises(RuntimeError, match="fulqrum-gpu build-primme"):
        distributed_primme_eigsh(np.eye(3), 1)
