"""Signals, in Python and at the command."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numba.core.serialize
import pytest
from reference import molecule_like, solved

from fulqrum_gpu import interrupts, read_fcidump
from fulqrum_gpu.formats import fcidump_scan
from fulqrum_gpu.tables.workers import Workers

WATER = Path(__file__).parents[2] / "examples" / "water"


@pytest.fixture(autouse=True)
def pythons_own_handler():
    """Every test must leave it installed."""
    yield
    assert signal.signal(signal.SIGINT, signal.default_int_handler) is signal.default_int_handler


def test_a_signal_inside_a_compiled_function_is_a_keyboard_interrupt(monkeypatch):
    """Compiled code calls back into Python to return an array; an exception there breaks it."""
    problem, seen = molecule_like(0), []
    solved(problem, build_threads=1)

    def profile(frame, event, _):
        if frame.f_code is numba.core.serialize._numba_unpickle.__code__ and not seen:
            seen.append(event)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        with pytest.raises(KeyboardInterrupt):
            solved(problem, build_threads=1)
    finally:
        sys.setprofile(None)
    scan = fcidump_scan._scan
    monkeypatch.setattr(
        fcidump_scan, "_scan", lambda *a: seen.append(signal.raise_signal(2)) or scan(*a)
    )
    with pytest.raises(KeyboardInterrupt):
        read_fcidump(WATER / "fcidump.txt")
    assert seen == ["call", None]


def test_an_interrupt_while_the_handler_changes_leaves_it_working():
    def interrupt_at(moment):
        events = itertools.count()

        def profile(*_):
            if next(events) == moment:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(profile)
        with interrupts.deferred():
            pass
        sys.setprofile(None)

    for moment in itertools.count():
        try:
            interrupt_at(moment)
            break
        except KeyboardInterrupt:
            pass
        with pytest.raises(KeyboardInterrupt), interrupts.deferred():
            assert not interrupts.noted()
            signal.raise_signal(signal.SIGINT)
            reached = moment
        assert reached == moment
    assert moment > 20


def test_a_second_interrupt_does_not_wait(monkeypatch):
    monkeypatch.setattr(interrupts, "_ECHO_SECONDS", -1)
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        for count in range(3):
            signal.raise_signal(signal.SIGINT)
            reached.append(count)
    assert reached == [0] and not interrupts.noted()


def test_a_programs_own_handler_is_left_alone():
    caught = []
    signal.signal(signal.SIGINT, lambda *_: caught.append(True))
    with interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert caught == [True]


def test_background_work_that_was_interrupted_is_done_when_it_is_needed():
    with closing(Workers(2)) as workers:
        with pytest.raises(KeyboardInterrupt), interrupts.deferred():
            signal.raise_signal(signal.SIGINT)
            result = workers.begin(lambda: workers.map(abs, [-1, -2]))
            result()
        assert result() == [1, 2]


def test_the_command_has_its_signals_before_the_slow_imports(mpirun):
    code = f"""if True:
        import signal, sys
        class Signaller:
            def find_spec(self, name, *_):
                if name in ("numpy", "numba"):
                    signal.raise_signal(signal.SIGUSR1 if name == "numpy" else signal.SIGINT)
        sys.meta_path.insert(0, Signaller())
        from fulqrum_gpu.cli.main import main
        sys.argv[1:] = ["solve", "--fcidump", {str(WATER / "fcidump.txt")!r}]
        sys.exit(main())
    """
    done = mpirun(0, "-c", code)
    assert done.returncode == 130 and "Traceback" not in done.stderr, done.stderr


def test_the_command_ends_while_rank_0_waits_for_its_input(launch_command, tmp_path):
    os.mkfifo(tmp_path / "integrals")
    code = "import os, sys; from fulqrum_gpu.cli import main; main._INTERRUPT_SECONDS = 0.2\n"
    code += "os.write(1, b'%d\\n' % os.getpid()); sys.exit(main.main())"
    words = launch_command(2, "-c", code, "solve", "--fcidump", tmp_path / "integrals")
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE) | {"stdin": subprocess.DEVNULL}
    with subprocess.Popen(words, env=launch_command.environment, text=True, **pipes) as job:
        ranks = [int(job.stdout.readline()) for _ in range(2)]
        with open(tmp_path / "integrals", "w"):
            os.kill(ranks[1], signal.SIGINT)
            _, errors = job.communicate(timeout=100)
    assert "interrupted" in errors and "Traceback" not in errors
