"""--out, --carryover-out and --fcidump-out, against dense diagonalisation."""

import json
import re
import shlex
import subprocess
import sys
import tomllib
import weakref
from pathlib import Path

import numpy as np
import pytest
from reference import molecule_like

from fulqrum_gpu import read_fcidump, read_strings
from fulqrum_gpu.api.result import Result

ROOT = Path(__file__).resolve().parents[2]
PROBLEM = molecule_like(3, nelec=(3, 2))
DENSE = PROBLEM.dense()
VALUES, VECTORS = np.linalg.eigh(DENSE)
SOLVE = "solve", "--fcidump", "h.npz", "--nelec", "3,2", "-r", 1e-9
RDMS = "gamma_a", "gamma_b", "G_aa", "G_ab", "G_bb"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("h.npz", h1=PROBLEM.h1[0], eri=PROBLEM.eri[0], constant=PROBLEM.constant)


def no_room(*_, **__):
    raise MemoryError("no room")


def check_rdms(path, nroots):
    with np.load(path) as out:
        for root in range(nroots):
            ones, twos = PROBLEM.rdms(VECTORS[:, root])
            for name, expected in zip(RDMS, (*ones, *twos), strict=True):
                found = out[f"{name}_{root}" if root else name]
                np.testing.assert_allclose(found, expected, atol=1e-7)
            natural = np.linalg.eigvalsh(sum(ones))[::-1]
            np.testing.assert_allclose(out["natural_occupations"][root], natural, atol=1e-7)


def check_carryover(prefix, vectors, threshold):
    matrices = vectors.T.reshape(-1, *PROBLEM.shape)
    for spin, axes in (("alpha", (0, 1)), ("beta", (0, 2))):
        order = np.argsort(-(matrices**2).sum(axes))
        kept = order[abs(matrices).max(axes)[order] >= threshold]
        expected = [f"{getattr(PROBLEM, spin)[i]:06b}" for i in kept]
        assert Path(f"{prefix}-{spin}.txt").read_text().split() == expected
        assert 1 < len(kept) < len(order) or threshold < 0.01


def test_out_has_every_root(command, device):
    flags = "--nroots", 3, "--rdm", 2, "--out", "o.npz", "--json", "--device", device
    status, stdout, _ = command(*SOLVE, *flags)
    check_rdms("o.npz", 3)
    out, report = dict(np.load("o.npz")), json.loads(stdout)
    assert status == 0 and out["format_version"] == 1 and out["dimension"] == PROBLEM.size
    for key in ("energies", "spin_square", "residual_norms", "irreps", "orbsym", "converged"):
        assert out[key].tolist() == report[key]
    spins = np.diag(VECTORS.T @ PROBLEM.spin_square() @ VECTORS)[:3]
    np.testing.assert_allclose([out["energies"], out["spin_square"]], [VALUES[:3], spins])
    settings = json.loads(str(out["settings"]))
    assert (settings["nroots"], settings["residual_norm"], settings["nelec"]) == (3, 1e-9, [3, 2])
    assert settings["config"]["exchange"] == "auto"
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert str(out["version"]) in (version, "unknown")
    assert out["leading_alpha"].shape == out["leading_beta"].shape == (3, 100, 2)


def test_only_the_rdms_that_were_asked_for_are_kept(command):
    for order, count in ((0, 0), (1, 4), (2, 10)):
        assert command(*SOLVE, "--nroots", 2, "--rdm", order, "--out", "o.npz")[0] == 0
        with np.load("o.npz") as out:
            assert sum(key.startswith(RDMS) for key in out) == count
            assert out["natural_occupations"].sum(axis=1) == pytest.approx([5, 5])


def test_one_root_s_rdms_are_in_memory_at_a_time(command, monkeypatch):
    rdms, given, alive = Result.rdms, [], []

    def watched(*arguments, **keywords):
        alive.append(sum(matrix() is not None for matrix in given))
        found = rdms(*arguments, **keywords)
        given.extend(map(weakref.ref, found[1]))
        return found

    monkeypatch.setattr(Result, "rdms", watched)
    assert command(*SOLVE, "--nroots", 3, "--rdm", 2, "--out", "o.npz")[0] == 0
    assert alive == [0, 0, 0]


@pytest.mark.parametrize("method", ["rdms", "leading_determinants"])
@pytest.mark.parametrize(
    ("order", "status", "text"), [(0, 0, "warning: o.npz lacks"), (2, 1, "without its RDMs")]
)
def test_the_energies_are_never_lost(command, monkeypatch, method, order, status, text):
    monkeypatch.setattr(Result, method, no_room)
    found, _, stderr = command(*SOLVE, "--rdm", order, "--out", "o.npz")
    assert found == status and re.search(f"{text}.*no room", stderr)
    report = json.loads(command("show", "o.npz", "--json")[1])
    assert report["energies"] == pytest.approx(VALUES[:1]) and "natural_occupations" not in report
    assert sorted(path.name for path in Path().iterdir()) == ["h.npz", "o.npz"]


def test_what_nobody_asked_for_comes_after_all_files(command, monkeypatch):
    """So that even a job that is killed there has lost nothing."""

    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Result, "rdms", interrupted)
    assert command(*SOLVE, "--out", "o.npz", "--save", "s")[0] == 130
    assert np.load("o.npz")["energies"] == pytest.approx(VALUES[:1])
    assert Path("s/manifest.json").exists()


@pytest.mark.parametrize(("nroots", "threshold"), [(1, None), (1, 0.05), (3, 0.1), (2, 0)])
def test_carryover(command, device, nroots, threshold):
    flags = "--nroots", nroots, "--device", device, "--carryover-out", "kept"
    more = () if threshold is None else ("--carryover-threshold", threshold)
    assert command(*SOLVE, *flags, *more)[0] == 0
    check_carryover("kept", VECTORS[:, :nroots], 1e-4 if threshold is None else threshold)
    again = "--alpha-dets", "kept-alpha.txt", "--beta-dets", "kept-beta.txt", "--json"
    alpha, beta = ([int(s, 2) for s in read_strings(name)] for name in again[1:4:2])
    inside = np.outer(np.isin(PROBLEM.beta, beta), np.isin(PROBLEM.alpha, alpha)).ravel()
    expected = np.linalg.eigvalsh(DENSE[np.ix_(inside, inside)])[:1]
    assert json.loads(command(*SOLVE, *again)[1])["energies"] == pytest.approx(expected)


def test_carryover_of_a_list_and_of_a_selection(command):
    inside = np.random.default_rng(0).random(PROBLEM.size) < 0.5
    texts = np.array([f"{b:06b}{a:06b}" for b in PROBLEM.beta for a in PROBLEM.alpha])
    Path("dets.txt").write_text("\n".join(texts[inside]))
    vectors = np.zeros((PROBLEM.size, 2))
    vectors[inside] = np.linalg.eigh(DENSE[np.ix_(inside, inside)])[1][:, :2]
    flags = "--nroots", 2, "--carryover-out", "kept", "--carryover-threshold", 0.1
    assert command(*SOLVE, *flags, "--dets", "dets.txt")[0] == 0
    check_carryover("kept", vectors, 0.1)
    assert command(*SOLVE, *flags, "--select", "--accuracy", 1e-8)[0] == 0
    check_carryover("kept", VECTORS[:, :2], 0.1)


def test_no_string_to_carry_over_is_a_failure_that_costs_nothing_else(command):
    flags = "--carryover-out", "kept", "--carryover-threshold", 1, "--out", "o.npz"
    status, _, stderr = command(*SOLVE, *flags)
    assert status == 1 and "kept-alpha.txt was not written: no amplitude reaches 1" in stderr
    assert sorted(path.name for path in Path().iterdir()) == ["h.npz", "o.npz"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--carryover-out", "my", "--alpha-dets", "my-beta.txt"), "given as --alpha-dets"),
        (("--carryover-out", "my", "--out", "my-alpha.txt"), "given as --out"),
        (("--carryover-out", "missing/kept"), "cannot write missing/kept-alpha.txt"),
        (("--carryover-out", "./"), "not a folder"),
        (("--carryover-out", "k", "--carryover-threshold", "nan"), "at least 0 and at most 1"),
        (("--carryover-out", "k", "--carryover-threshold", "2"), "at least 0 and at most 1"),
        (("--carryover-threshold", "0.1"), "only to --carryover-out"),
        (("--fcidump-out", "h.npz"), "given as --fcidump"),
        (("--fcidump-out", "missing/f"), "cannot write missing/f"),
    ],
)
def test_refusals_come_before_the_solve(command, flags, cause):
    status, stdout, stderr = command(*SOLVE, *flags)
    assert (status, stdout) == (2, "") and cause in stderr
    assert [path.name for path in Path().iterdir()] == ["h.npz"]


def test_fcidump_out_has_the_electrons_of_the_strings(command):
    for spin in ("alpha", "beta"):
        Path(spin).write_text("".join(f"{s:06b}\n" for s in getattr(PROBLEM, spin)))
    strings = "--alpha-dets", "alpha", "--beta-dets", "beta"
    assert command(*SOLVE[:3], *strings, "--fcidump-out", "f")[0] == 0
    found = read_fcidump("f")
    assert (found.nelec, found.constant) == ((3, 2), PROBLEM.constant)
    np.testing.assert_allclose(found.eri_full(), PROBLEM.eri[0], atol=1e-14)
    np.testing.assert_allclose(found.h1_spin[0], PROBLEM.h1[0], atol=1e-14)


def test_on_three_ranks_with_a_disk_that_fills(mpirun):
    """The second time files may have 50 kB, which holds one root's RDMs but not two."""
    code = """if True:
        import resource, sys
        from fulqrum_gpu.cli import main, outputs
        assert main.main([*sys.argv[1:], "--out", "o.npz", "--save", "s"]) == 0
        assert main.main(["show", "s", "--json"]) == main.main(["show", "o.npz", "--json"]) == 0
        assert main.main(["show", "h.npz"]) == 2
        write, size = outputs.write, (50_000, 50_000)
        outputs.write = lambda *a: resource.setrlimit(resource.RLIMIT_FSIZE, size) or write(*a)
        assert main.main([*sys.argv[1:], "--out", "short.npz", "--fcidump-out", "f"]) == 1
    """
    flags = "--nroots", 3, "--rdm", 2, "--carryover-out", "kept", "--carryover-threshold", 0.1
    done = mpirun(3, "-c", code, *SOLVE, *flags, "--json")
    assert done.returncode == 0, done.stderr
    assert "short.npz was written without its RDMs: File too large" in done.stderr
    check_rdms("o.npz", 3)
    check_carryover("kept", VECTORS[:, :3], 0.1)
    _, of_states, of_file, _ = map(json.loads, done.stdout.splitlines())
    assert of_states["leading_determinants"] == of_file["leading_determinants"]
    assert np.load("short.npz")["energies"] == pytest.approx(VALUES[:3])
    assert read_fcidump("f").nelec == (3, 2)


def test_the_loop_of_the_manual(launch_command):
    water, page = ROOT / "examples" / "water", (ROOT / "docs" / "command-line.md").read_text()
    loop = re.search(r"A loop in the shell.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    Path("fcidump.txt").symlink_to(water / "fcidump.txt")
    strings = (water / "alpha.txt").read_text().split()
    for i in range(3):
        Path(f"new-{i + 1}.txt").write_text("".join(f"{s}\n" for s in strings[i:120:3]))
    program = f"{shlex.quote(sys.executable)} -m fulqrum_gpu"
    words = ["sh", "-e", "-c", loop.replace("fulqrum-gpu", program)]
    done = subprocess.run(words, capture_output=True, text=True, env=launch_command.environment)
    assert done.returncode == 0 and "2222200000000" in done.stdout, done.stderr
    first, second, third = (np.load(f"round-{i}.npz")["energies"][0] for i in (1, 2, 3))
    assert first > second > third > float((water / "energy.txt").read_text())
    assert 40**2 < np.load("round-3.npz")["dimension"] <= 120**2
