"""`show`, on saved states and on files of --out."""

import gzip
import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from reference import molecule_like, random_problem

from fulqrum_gpu import LocalComm, load_result, write_fcidump

ROOT = Path(__file__).resolve().parents[2]
PROBLEM = molecule_like(3, nelec=(3, 2))
DENSE = PROBLEM.dense()
SOLVE = "solve", "--fcidump", "h.npz", "--nelec", "3,2"
FILES = "--out", "o.npz", "--save", "s"
EARLY = {"energies": [-2.0, -1.0], "converged": True, "format_version": 1}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("h.npz", h1=PROBLEM.h1[0], eri=PROBLEM.eri[0], constant=PROBLEM.constant)


@pytest.fixture
def shown(command):
    def show(*words):
        status, stdout, stderr = command("show", *words, "--json")
        assert status == 0, stderr
        return json.loads(stdout, parse_constant=pytest.fail)

    return show


@pytest.mark.parametrize("share", [1, 0.3])
def test_products_and_lists(command, shown, device, share):
    inside = np.random.default_rng(0).random(PROBLEM.size) < share
    pairs = np.array([(f"{a:06b}", f"{b:06b}") for b in PROBLEM.beta for a in PROBLEM.alpha])
    Path("dets.txt").write_text("\n".join(b + a for a, b in pairs[inside]))
    space = ("--dets", "dets.txt") if share < 1 else ()
    assert command(*SOLVE, *FILES, *space, "--nroots", 2, "-r", 1e-9, "--device", device)[0] == 0
    values, part = np.linalg.eigh(DENSE[np.ix_(inside, inside)])
    vectors = np.zeros((2, PROBLEM.size))
    vectors[:, inside] = part.T[:2]
    for path in ("s", "o.npz"):
        report = shown(path, "--count", 4, "--device", device)
        text = command("show", path, "--count", 4)[1]
        assert report["energies"] == pytest.approx(values[:2]) and report["converged"]
        assert report["dimension"] == inside.sum() and "NOT CONVERGED" not in text
        for root, vector in enumerate(vectors):
            natural = np.linalg.eigvalsh(sum(PROBLEM.rdms(vector)[0]))[::-1]
            assert report["natural_occupations"][root] == pytest.approx(natural, abs=1e-7)
            spin = vector @ PROBLEM.spin_square() @ vector
            assert report["spin_square"][root] == pytest.approx(spin)
            found, best = report["leading_determinants"][root], np.argsort(-abs(vector))[:4]
            assert [[each["alpha"], each["beta"]] for each in found] == pairs[best].tolist()
            amplitudes = np.array([each["amplitude"] for each in found])
            sign = np.sign(amplitudes @ vector[best])
            assert sign * amplitudes == pytest.approx(vector[best], abs=1e-7)
            assert f"{values[root]:.8f}"[:-1] in text and f"{natural[0]:.5f}" in text
            assert f"{amplitudes[3]:.6f}  {found[3]['occupations']}" in text


def test_orbitals_beyond_one_word(command, shown):
    """With no repulsion, the lowest determinant fills the lowest orbitals."""
    norb = 66
    levels = np.ones(norb)
    levels[[65, 0, 64, 3]] = -4, -3, -2, -1
    pairs = norb * (norb + 1) // 2
    eri = np.zeros(pairs * (pairs + 1) // 2)
    np.savez_compressed("wide.npz", h1=np.diag(levels), eri=eri, constant=0.0)
    alpha, beta = 1 << 65 | 1 << 64 | 1, 1 << 65 | 1 << 3
    Path("a").write_text(f"{alpha:066b}\n{7:066b}\n")
    Path("b").write_text(f"{beta:066b}\n{3:066b}\n")
    flags = "--fcidump", "wide.npz", "--alpha-dets", "a", "--beta-dets", "b"
    assert command("solve", *flags, *FILES, "--carryover-out", "kept")[0] == 0
    assert Path("kept-alpha.txt").read_text() == f"{alpha:066b}\n"
    for path in ("s", "o.npz"):
        ((only,),) = shown(path)["leading_determinants"]
        assert only["occupations"] == "a00b" + "0" * 60 + "a2"
        assert (int(only["alpha"], 2), int(only["beta"], 2)) == (alpha, beta)


def test_unconverged_states_are_called_so(command, shown):
    water = ROOT / "examples" / "water"
    files = "--fcidump", water / "fcidump.txt", "--alpha-dets", water / "alpha.txt"
    assert command("solve", *files, *FILES, "--checkpoint", "c", "--max-matvecs", 4)[0] == 3
    for path in ("s", "c", "o.npz"):
        status, stdout, _ = command("show", path)
        assert status == 0 and "NOT CONVERGED" in stdout and not shown(path)["converged"]
    assert "keeps only 100" in command("show", "o.npz", "--count", 101)[2]
    assert len(shown("s", "--count", 101)["leading_determinants"][0]) == 101


def test_unrestricted_integrals_have_no_spin(command, shown):
    problem = random_problem(0, 4, (2, 1), kind="unrestricted")
    np.savez("u.npz", h1=problem.h1, eri=problem.eri, constant=0.0, nelec=(2, 1))
    assert command("solve", "--fcidump", "u.npz", *FILES)[0] == 0
    for path in ("s", "o.npz"):
        assert shown(path)["spin_square"] == [None]
        assert command("show", path)[1].splitlines()[1].split()[3] == "-"


def test_pt2_and_extrapolated_energies(command, shown):
    flags = "--select", "--max-strings", 12, "--pt2", 0, "--checkpoint", "c", "--json"
    report = json.loads(command(*SOLVE, *FILES, *flags)[1])
    for key in ("pt2", "variances", "extrapolated", "uncertainties", "converged"):
        assert shown("o.npz")[key] == report[key]
    checkpoint = shown("c")
    assert checkpoint["pt2"][:1] == report["steps"][-1]["pt2"] != [0]
    assert checkpoint["extrapolated"][:1] == report["extrapolated"]
    assert checkpoint["uncertainties"][:1] == pytest.approx(report["uncertainties"])
    for path in ("c", "o.npz"):
        assert f"{report['extrapolated'][0]:.10f}" in command("show", path)[1]


@pytest.mark.parametrize("name", ["states", "symmetric", "unfinished"])
def test_states_of_version_1(shown, name):
    folder = ROOT / "tests" / "released" / f"{name}_version_1"
    report, manifest = shown(folder), json.loads((folder / "manifest.json").read_text())
    assert report["energies"] == manifest["energies"]
    assert report["converged"] == (name != "unfinished")
    with load_result(folder, comm=LocalComm()) as result:
        largest = abs(result.amplitudes(1)).max()
    assert abs(report["leading_determinants"][1][0]["amplitude"]) == pytest.approx(largest)


def test_early_files_show_what_they_have(command, shown):
    np.savez("o.npz", **EARLY)
    assert shown("o.npz") == {"energies": [-2, -1], "converged": True}
    gamma = np.array([[0.5, 0.25], [0.25, 0.5]])
    # Two-particle RDMs and keys of the future are never read, so they may be anything.
    unread = dict.fromkeys(("G_ab", "later"), np.array([{}]))
    np.savez("o.npz", **EARLY, gamma_a=gamma, gamma_b=gamma, **unread)
    assert shown("o.npz")["natural_occupations"] == [pytest.approx([1.5, 0.5])]
    assert command("show", "o.npz")[1].count("natural occupations\n 1.50000 0.50000") == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "upgrade fulqrum_gpu"),
        ({"format_version": "1"}, "'format_version' is <U1"),
        ({"energies": np.array([{}])}, "pickled"),
        ({"energies": np.zeros(1 << 20)}, "too many numbers"),
        ({"energies": []}, "shape (0,)"),
        ({"spin_square": [0.0]}, "'spin_square' is float64 of shape (1,)"),
        ({"leading_amplitudes": np.ones((2, 1))}, "no array 'orbsym'"),
        ({"gamma_a": np.eye(2)}, "no array 'gamma_b'"),
    ],
)
def test_foreign_archives_are_refused(command, changes, cause):
    np.savez_compressed("o.npz", **EARLY | changes)
    status, stdout, stderr = command("show", "o.npz")
    assert (status, stdout) == (2, "") and cause in stderr and "o.npz" in stderr


def test_other_paths_are_refused(command):
    np.savez("o.npz", **EARLY)
    Path("o.gz").write_bytes(gzip.compress(Path("o.npz").read_bytes()))
    Path("empty").touch()
    os.mkfifo("pipe")
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bomb:
        np.save(version := io.BytesIO(), 1)
        bomb.writestr("format_version.npy", version.getvalue() + bytes(1 << 26))
    causes = {
        "missing": "No such file",
        ".": "holds no saved states",
        "h.npz": "no array 'format_version'",
        "o.gz": "unpack it",
        "bomb.npz": "too many bytes",
        **dict.fromkeys(("empty", "pipe", ROOT / "examples/water/fcidump.txt"), "it is neither"),
    }
    for path, cause in causes.items():
        status, stdout, stderr = command("show", path)
        assert (status, stdout) == (2, "") and cause in stderr, path
    assert command("show", "o.npz", "--count", 1001)[0] == 2


def test_a_damaged_file_gives_an_error_or_the_right_numbers(command, shown):
    assert command(*SOLVE, "--out", "o.npz")[0] == 0
    data, right = Path("o.npz").read_bytes(), shown("o.npz")
    rng = np.random.default_rng(0)
    for place in rng.integers(len(data), size=60):
        Path("bad.npz").write_bytes(data[:place])
        assert command("show", "bad.npz")[0] == 2
        Path("bad.npz").write_bytes(data[:place] + bytes([data[place] ^ 255]) + data[place + 1 :])
        status, stdout, _ = command("show", "bad.npz", "--json")
        assert status == 2 or json.loads(stdout).items() <= right.items()


def test_unrestricted_integrals_have_no_natural_occupations(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_fcidump(
        "in.txt", random_problem(0, 3, (2, 1), kind="unrestricted").hamiltonian(), nelec=3
    )
    stderr = command("solve", "--fcidump", "in.txt", "--rdm", 1, "--out", "o.npz", "--save", "s")[2]
    assert np.isnan(np.load("o.npz")["natural_occupations"]).all() and "natural" not in stderr
    for path in ("o.npz", "s"):
        status, stdout, _ = command("show", path)
        assert status == 0 and "amplitude" in stdout and "natural" not in stdout
        assert json.loads(command("show", path, "--json")[1])["natural_occupations"] == [[None] * 3]
