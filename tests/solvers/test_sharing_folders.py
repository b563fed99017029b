"""Several jobs on one folder of states."""

import errno
import fcntl
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import molecule_like, on_ranks, solved

from fulqrum_gpu import LocalComm, load_result
from fulqrum_gpu.formats import claims, generations, states

PROBLEMS = [molecule_like(seed, 5, (2, 2)) for seed in range(2)]
LOWEST = [np.linalg.eigvalsh(problem.dense())[0] for problem in PROBLEMS]


def which(folder, comm=None):
    """The problem whose state the folder holds, amplitudes and energy alike."""
    with load_result(folder, comm=comm or LocalComm(), device="cpu") as result:
        number = int(np.argmin(abs(result.energies[0] - np.array(LOWEST))))
        state = result.amplitudes().T.ravel()
    assert state @ PROBLEMS[number].dense() @ state == pytest.approx(LOWEST[number], abs=1e-10)
    return number


def saved_in(folder):
    return sorted(path.name[:7] for path in folder.iterdir())


def test_writers_take_turns_and_readers_always_find_whole_states(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_WAIT_SECONDS", 60)
    results = [solved(problem, device="cpu") for problem in PROBLEMS]
    results[0].save(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(lambda r=r: [r.save(tmp_path) for _ in range(25)]) for r in results]
        while not all(writer.done() for writer in writers):
            assert len(set(on_ranks(2, lambda comm: which(tmp_path, comm)))) == 1
    assert [len(writer.result()) for writer in writers] == [25, 25]
    results[1].save(tmp_path)
    assert which(tmp_path) == 1 and saved_in(tmp_path) == ["manifes", "states-"]


@pytest.mark.parametrize(
    ("moment", "expected"), [((generations, "pinned"), 1), ((states.SavedStates, "verify"), 0)]
)
def test_a_save_in_the_middle_of_a_read(tmp_path, monkeypatch, moment, expected):
    old, new = (solved(problem, device="cpu") for problem in PROBLEMS)
    old.save(tmp_path)
    original = getattr(*moment)

    def interfering(*arguments):
        monkeypatch.undo()
        new.save(tmp_path)
        return original(*arguments)

    monkeypatch.setattr(*moment, interfering)
    assert which(tmp_path) == expected and which(tmp_path) == 1


def test_a_running_job_keeps_its_folder_and_a_dead_one_does_not(tmp_path, monkeypatch):
    """The job has forked a worker, which outlives it."""
    monkeypatch.setattr(claims, "_WAIT_SECONDS", 0.05)
    result = solved(PROBLEMS[0], checkpoint=tmp_path)
    code = f"""if True:
        import os, pathlib, sys
        from fulqrum_gpu.formats.claims import claimed
        with claimed(pathlib.Path({str(tmp_path)!r})):
            if not os.fork():
                print(flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as job:
        job.stdout.readline()

        def refused(comm):
            with pytest.raises(ValueError, match=rf"another job \(process {job.pid} on"):
                solved(PROBLEMS[0], comm, checkpoint=tmp_path)

        on_ranks(2, refused)
        with pytest.raises(ValueError, match="another job"):
            result.save(tmp_path)
        assert which(tmp_path) == 0
        job.kill()
        job.wait()
        assert solved(PROBLEMS[0], checkpoint=tmp_path).converged
    assert saved_in(tmp_path) == ["manifes", "states-"]


def test_a_file_system_without_locks_warns_and_works(tmp_path, monkeypatch, caplog):
    def absent(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", absent)
    for problem in PROBLEMS:
        solved(problem).save(tmp_path)
    assert "cannot be locked" in caplog.text
    assert which(tmp_path) == 1 and saved_in(tmp_path) == ["manifes", "states-"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[" * 100_000, "nested.*limit is 100"), (" " * 300_000, "too large: the limit")],
    ids=["nested", "large"],
)
def test_the_limits_of_a_manifest(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(generations, "MAX_MANIFEST_BYTES", 200_000)
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(ValueError, match=f"manifest.json.*{cause}"):
        load_result(tmp_path, comm=LocalComm())
