"""--pt2 and --select."""

import json
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from second_order import dense_sums, part, some_strings, whole_space

from fulqrum_gpu import load_result
from fulqrum_gpu.methods import perturbation

WATER = Path(__file__).resolve().parents[2] / "examples" / "water"


@pytest.fixture
def small(tmp_path):
    """The flag that names a small problem's integrals, the problem, and its dense matrix."""
    problem, _, dense = whole_space(1, 7, (3, 3))
    arrays = {"h1": problem.h1[0], "eri": problem.eri[0], "constant": problem.constant}
    np.savez(tmp_path / "small.npz", **arrays, nelec=(3, 3))
    strings = some_strings(problem, (12, 12))[0]
    (tmp_path / "alpha.txt").write_text("".join(f"{string:07b}\n" for string in strings))
    return ["solve", "--fcidump", tmp_path / "small.npz"], part(problem, strings, strings), dense


def test_pt2_of_each_root(command, small, tmp_path, device):
    flags, problem, dense = small
    flags += ["--alpha-dets", tmp_path / "alpha.txt", "--nroots", 2, "--device", device]
    files = "--save", tmp_path / "states", "--out", tmp_path / "out.npz"
    status, stdout, _ = command(*flags, "--pt2", 0, "--json", *files)
    report, whole = json.loads(stdout), whole_space(1, 7, (3, 3))[0]
    with load_result(tmp_path / "states") as result:
        states = ((result.amplitudes(root), problem.alpha, problem.beta) for root in range(2))
        _, corrections, variances = np.transpose([dense_sums(whole, dense, *s) for s in states])
    assert status == 0 and report["pt2_errors"] == report["variance_errors"] == [0, 0]
    np.testing.assert_allclose(
        [report["pt2"], report["variances"]], [corrections, variances], atol=1e-10
    )
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["pt2"].tolist() == report["pt2"]
    status, stdout, _ = command(*flags, "--pt2")
    assert status == 0 and f"{corrections[1]:.6f}"[:-1] in stdout


def test_a_refused_pt2_costs_nothing_else(command, small, tmp_path, monkeypatch):
    monkeypatch.setattr(perturbation, "MOST_STRINGS", 2)
    flags = "--alpha-dets", tmp_path / "alpha.txt", "--pt2", 0, "--out", tmp_path / "out.npz"
    status, stdout, stderr = command(*small[0], *flags, "--json")
    assert status == 2 and "exact sum" in stderr and (tmp_path / "out.npz").exists()
    assert json.loads(stdout)["converged"] and "pt2" not in json.loads(stdout)


def test_select(command, small, tmp_path, device):
    flags, _, dense = small
    flags += ["--select", "--accuracy", 1e-4, "--nroots", 2, "--device", device]
    status, stdout, _ = command(*flags, "--json", "--plot", tmp_path / "plot.svg")
    report = json.loads(stdout)
    misses = np.subtract(report["extrapolated"], np.linalg.eigvalsh(dense)[:2])
    assert status == 0 and (abs(misses) <= 2 * np.array(report["uncertainties"]) + 1e-9).all()
    assert report["steps"][-1]["energies"] == report["energies"] and report["converged"]
    assert "Extrapolation" in (tmp_path / "plot.svg").read_text()

    status, stdout, stderr = command(*flags, "--max-strings", 10)
    assert status == 3 and "max_strings=10 was reached" in stderr
    assert stdout.split()[:4] == ["step", "alpha", "beta", "root"] and "NOT REACHED" in stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--accuracy", 1e-3], "--accuracy applies only to --select"),
        (["--max-strings", 5], "also to --select"),
        (["--seed", 1], "--seed applies only"),
        (["--pt2", "nan"], "expected hartree"),
        (["--select", "--accuracy", 0], "accuracy must be a number above 0"),
        (["--select", "--seed", "x"], "whole number"),
    ],
)
def test_bad_flags(command, small, flags, cause):
    status, _, stderr = command(*small[0], *flags)
    assert status == 2 and cause in stderr


def test_a_full_ci_that_cannot_fit_names_select(command, small, tmp_path):
    (tmp_path / "large").write_text(
        "&FCI NORB=40,NELEC=22 &END\n1.0 1 1 1 1\n1.0 2 1 0 0\n0.0 0 0 0 0\n"
    )
    for words in (
        ["solve", "--fcidump", tmp_path / "large"],
        ["plan", *small[0][1:], "--memory", "1kB"],
    ):
        status, _, stderr = command(*words)
        assert status == 2 and "--select" in stderr


def test_a_job_that_is_killed_resumes(command, launch_command, tmp_path):
    flags = [
        "solve",
        "--fcidump",
        WATER / "fcidump.txt",
        "--select",
        "--checkpoint",
        tmp_path / "run",
    ]
    words = launch_command(0, "-m", "fulqrum_gpu", *flags, "--accuracy", 1e-12)
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, text=True, env=launch_command.environment
    ) as job:
        assert any(line.startswith("   2") for line in job.stdout)
        job.terminate()
        assert job.wait(60) == -signal.SIGTERM
    status, stdout, stderr = command(*flags, "--json")
    assert status == 0 and "resuming from" in stderr and len(json.loads(stdout)["steps"]) > 2
