"""Folders on a file system whose clients remember that a name was absent, as those of NFS do."""

import argparse
import builtins
import errno
import os
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from reference import molecule_like, on_ranks, solved

from fulqrum_gpu import load_result, selected_ci
from fulqrum_gpu.cli import solve as command
from fulqrum_gpu.parallel.team import Team

PROBLEM = molecule_like(0, 5, (2, 2))
LOWEST = pytest.approx(np.linalg.eigvalsh(PROBLEM.dense())[0], abs=1e-8)
WATER = Path(__file__).parents[2] / "examples" / "water"


class Clients:
    """Each rank is a node. Only to make a name does it ask the server again about an absent one."""

    def __init__(self, root, monkeypatch):
        self.root, self.absent = root, defaultdict(set)
        self.disks = {}  # what a rank has at the root, if not the server's folder
        self._own, self._lstat = threading.local(), os.lstat
        for name in ("stat", "lstat", "listdir", "scandir", "rmdir"):
            self._wrap(monkeypatch, os, name, lambda *_: False)
        self._wrap(monkeypatch, os, "mkdir", lambda *_: True)
        self._wrap(monkeypatch, os, "open", lambda flags, *_: flags & os.O_CREAT)
        self._wrap(monkeypatch, builtins, "open", lambda mode="r", *_: "r" not in mode)
        replace = os.replace
        monkeypatch.setattr(os, "replace", lambda old, new: replace(old, self._walk(new, True)))

    def _wrap(self, monkeypatch, owner, name, makes):
        plain = getattr(owner, name)

        def call(path, *args, **options):
            return plain(self._walk(path, makes(*args)), *args, **options)

        monkeypatch.setattr(owner, name, call)

    def _walk(self, path, makes):
        rank = getattr(self._own, "rank", None)
        if rank is None or not str(path).startswith(str(self.root)):
            return path
        names, absent = Path(path).relative_to(self.root).parts, self.absent[rank]
        place = self.disks.get(rank, self.root)
        for depth, name in enumerate(names, 1):
            place /= name
            if makes and depth == len(names):
                absent.discard(place)
            elif place in absent or not self._on_server(place):
                absent.add(place)
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return place

    def _on_server(self, place):
        try:
            return bool(self._lstat(place))
        except FileNotFoundError:
            return False

    def run(self, function):
        def on_node(comm):
            self._own.rank = comm.rank
            return function(comm)

        return on_ranks(2, on_node)


@pytest.fixture
def clients(tmp_path, monkeypatch):
    return Clients(tmp_path, monkeypatch)


def loaded(folder, comm):
    with load_result(folder, comm=comm, device="cpu") as result:
        state = result.amplitudes().T.ravel()
    return state @ PROBLEM.dense() @ state


def test_only_rank_0_looks_for_what_may_be_absent(clients, tmp_path):
    def run(comm):
        options = {"comm": comm, "device": "cpu"}
        for _ in range(2):  # the second time they resume
            with solved(PROBLEM, checkpoint=tmp_path / "solve", **options) as result:
                result.save(tmp_path / "saved")
            problem = PROBLEM.hamiltonian(), PROBLEM.alpha
            selected_ci(*problem, checkpoint=tmp_path / "selection", **options).close()
        return [loaded(tmp_path / name, comm) for name in ("solve", "saved", "selection")]

    assert clients.run(run) == [[LOWEST] * 3] * 2
    assert not clients.absent[1]


def test_the_files_of_the_command(clients, tmp_path):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    flags = ["--fcidump", WATER / "fcidump.txt", "--alpha-dets", WATER / "alpha.txt"]
    for flag in ("checkpoint", "save", "out"):
        flags += [f"--{flag}", tmp_path / flag]
    args = parser.parse_args([*map(str, flags), "--device", "cpu", "-r", "1e-2"])

    def run(comm):
        with (team := Team(comm)).together():
            return command.run(args, comm, team)

    assert clients.run(run) == [0, 0] and not clients.absent[1]
    energy = float((WATER / "energy.txt").read_text())
    assert np.load(tmp_path / "out")["energies"] == pytest.approx([energy], abs=1e-3)


@pytest.mark.parametrize("saved_by_others", [False, True])
def test_a_script_that_has_looked_on_every_rank(clients, tmp_path, saved_by_others):
    folder = tmp_path / "results" / "states"
    assert not any(clients.run(lambda comm: comm.rank and folder.exists()))
    folder.parent.mkdir()
    if saved_by_others:
        solved(PROBLEM, device="cpu").save(folder)
    else:
        clients.run(lambda comm: solved(PROBLEM, comm, device="cpu").save(folder))
    assert clients.run(lambda comm: loaded(folder, comm)) == [LOWEST] * 2


def test_nothing_is_left_on_a_disk_that_is_not_shared(clients, tmp_path):
    clients.disks[1] = own = tmp_path / "disk"
    own.mkdir()
    (tmp_path / "results").mkdir()

    def run(comm):
        for folder in (tmp_path / "states", tmp_path / "results" / "states"):
            with pytest.raises(ValueError, match="all ranks share"):
                solved(PROBLEM, comm, checkpoint=folder, device="cpu")

    clients.run(run)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["disk", "results"]
