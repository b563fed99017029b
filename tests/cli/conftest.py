import logging

import pytest

from fulqrum_gpu.cli.main import main
from fulqrum_gpu.log import log


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `fulqrum-gpu` in this process; give its status, standard output and standard error."""
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    yield lambda *words: (main(list(map(str, words))), *capsys.readouterr())
    log.setLevel(logging.NOTSET)
