"""--dets and --as-determinants, in solve and plan."""

import json
import re

import numpy as np
import pytest
from listed import close, sample, second_order
from reference import molecule_like

from fulqrum_gpu import LocalComm, load_result

CASE = sample(molecule_like(0, nelec=(3, 2)), 70)
TEXTS = [f"{b:06b}{a:06b}" for a, b in zip(CASE.alpha, CASE.beta, strict=True)]


@pytest.fixture
def files(tmp_path, monkeypatch):
    problem = CASE.problem
    monkeypatch.chdir(tmp_path)
    np.savez("h.npz", h1=problem.h1[0], eri=problem.eri[0], constant=problem.constant)
    (tmp_path / "dets.txt").write_text("\n".join(TEXTS[::-1] + TEXTS[:3]))
    counts = {**dict.fromkeys(TEXTS, 2), "1" * 12: 5, "110000111000": 0}
    (tmp_path / "counts.json").write_text(json.dumps(counts))
    return "--fcidump", "h.npz", "--nelec", "3,2"


@pytest.mark.parametrize(
    "flags", [("--dets", "dets.txt"), ("--counts", "counts.json", "--as-determinants")]
)
def test_solve(command, files, flags, device):
    more = "--nroots", 2, "--pt2", 0, "--rdm", 2, "--out", "o.npz", "--save", "s", "--json"
    status, stdout, stderr = command("solve", *files, *flags, *more, "--device", device)
    report = json.loads(stdout)
    assert status == 0 and "a list of 70 determinants" in stderr
    assert report["dimension"] == 70 and report["engine"] in ("listed", "masked")
    close(report["energies"], np.linalg.eigvalsh(CASE.dense)[:2])
    with load_result("s", comm=LocalComm()) as result, np.load("o.npz") as out:
        close(report["pt2"][1], second_order(CASE, result.amplitudes(1))[1])
        close(out["G_ab"], CASE.problem.rdms(CASE.padded(result.amplitudes()))[1][1])


@pytest.mark.parametrize("engine", ["listed", "masked"])
def test_plan(command, files, engine, monkeypatch):
    monkeypatch.setenv("FQ_ENGINE", engine)
    flags = *files, "--dets", "dets.txt", "--ranks", 3
    plan = json.loads(command("plan", *flags, "--json")[1])
    assert (plan["dimension"], plan["engine"], plan["grid"]) == (70, engine, [1, 3])
    assert 70 / 3 <= plan["fullest_amplitudes"] < 40 and plan["precision"] == "double"
    assert f"{engine} (asked for)" in command("plan", *flags)[1]
    status, _, stderr = command("plan", *flags, "--memory", "1kB")
    assert status == 2 and "do not fit on 3 rank(s)" in stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--dets", "dets.txt", "--alpha-dets", "dets.txt"), "--alpha-dets cannot go with it"),
        (("--dets", "dets.txt", "--counts", "counts.json"), "--counts cannot go with it"),
        (("--dets", "dets.txt", "--as-determinants"), "applies only to --counts"),
        (("--counts", "counts.json", "--as-determinants", "--merge-spins"), "--merge-spins cannot"),
        (("--dets", "dets.txt", "--select"), "cannot start from a list"),
        (("--dets", "dets.txt", "--out", "dets.txt"), "would overwrite"),
        (("--dets", "dets.txt", "--nelec", "2,3"), "3 alpha and 2 beta electrons"),
        (("--alpha-dets", "dets.txt"), "does it hold both spins.*--dets"),
    ],
)
def test_refusals(command, files, flags, cause):
    status, _, stderr = command("solve", *files, *flags)
    assert status == 2 and re.search(cause, stderr), stderr
