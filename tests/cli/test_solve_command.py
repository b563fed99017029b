import json
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, h1_lines, line
from reference import determinant_irreps, sector_roots, symmetric

from fulqrum_gpu import read_fcidump
from fulqrum_gpu.api.result import Result
from fulqrum_gpu.eigen.primme import primme_status

ROOT = Path(__file__).resolve().parents[2]
WATER = ROOT / "examples" / "water"
ENERGY = float((WATER / "energy.txt").read_text())  # from PySCF
FILES = ["--fcidump", WATER / "fcidump.txt", "--alpha-dets", WATER / "alpha.txt"]


def energy_from(arrays, hamiltonian):
    two = (arrays["G_aa"] + arrays["G_bb"]) / 2 + arrays["G_ab"]
    one = np.vdot(hamiltonian.h1_spin[0], arrays["gamma_a"] + arrays["gamma_b"])
    return hamiltonian.constant + one + np.vdot(hamiltonian.eri_full(), two)


def test_mixed_precision(command, device):
    flags = [*FILES, "--precision", "mixed", "--device", device]
    status, stdout, _ = command("solve", *flags, "--json")
    report = json.loads(stdout)
    assert status == 0 and report["energies"] == pytest.approx([ENERGY], abs=1e-8)
    assert report["precision"] == "mixed" and report["cheap_products"] > report["exact_products"]
    status, _, stderr = command("solve", *flags, "--solver", "primme")
    assert status == 2 and "PRIMME runs in FP64" in stderr


def test_the_bundled_molecule_under_mpirun(mpirun, tmp_path, device):
    out = tmp_path / "water.npz"
    flags = ["--rdm", 2, "--out", out, "--json", "--device", device, "--grid", "3x1"]
    done = mpirun(3, ROOT / "scripts" / "run_solve.py", *flags)
    assert done.returncode == 0 and done.stdout.count("\n") == 1, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["energies"] == pytest.approx([ENERGY], abs=1e-8) and report["converged"]
    assert (report["dimension"], report["ranks"], report["device"]) == (90_000, 3, device)
    assert report["solver"] == ("davidson" if primme_status(gpu=device == "gpu") else "primme")
    assert report["precision"] == "double" and report["exact_products"] == report["matvecs"]
    assert done.stderr.count("solver: ") == 1
    with np.load(out) as arrays:
        assert arrays["converged"] and arrays["energies"].tolist() == report["energies"]
        found = energy_from(arrays, read_fcidump(WATER / "fcidump.txt"))
    assert found == pytest.approx(report["energies"][0], abs=1e-10)


def test_a_cap_gives_status_3_with_results_that_can_be_taken_further(command, tmp_path):
    out, states = tmp_path / "out.npz", tmp_path / "states"
    status, stdout, stderr = command(
        "solve", *FILES, "--max-matvecs", 6, "--out", out, "--save", states
    )
    assert status == 3 and "NOT CONVERGED" in stdout and "warning: not converged" in stderr
    assert not np.load(out)["converged"]
    status, stdout, _ = command("solve", *FILES, "--guess", states, "--json", "--spin-sq", 0)
    assert status == 0 and json.loads(stdout)["energies"] == pytest.approx([ENERGY], abs=1e-5)


def test_counts_and_a_plot(command, tmp_path):
    pytest.importorskip("matplotlib")
    strings = (WATER / "alpha.txt").read_text().split()
    counts = {beta + alpha: 3 for alpha, beta in zip(strings[::2], strings[1::2], strict=True)}
    (tmp_path / "counts.json").write_text(json.dumps(counts | {"1" * 26: 9}))
    flags = ["--counts", tmp_path / "counts.json", "--merge-spins", "--plot", tmp_path / "p.png"]
    status, stdout, _ = command("solve", *FILES[:2], *flags, "--json")
    assert status == 0 and json.loads(stdout)["energies"] == pytest.approx([ENERGY], abs=1e-8)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.parametrize(("flag", "where"), [(0, "basis is on the host"), (1, "fits beside")])
def test_where_the_basis_lives(command, flag, where):
    if primme_status(gpu=True):
        pytest.skip("PRIMME is not built")
    status, stdout, stderr = command("solve", *FILES, "--gpu-eigsh", flag, "--json")
    assert status == 0 and where in stderr
    assert json.loads(stdout)["energies"] == pytest.approx([ENERGY], abs=1e-8)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--grid", "2x2"], "rank count 1"),
        (["--grid", "two"], "expected PxQ"),
        (["--nroots", "0"], "--nroots"),
        (["-r", "-1"], "residual norm"),
        (["--nelec", "4,4"], "--nelec 5,5"),
        (["--spin-sq", "1"], "out of reach"),
        (["--out", "missing/out.npz"], "cannot write missing/out.npz"),
        (["--out", "."], "not an ordinary file"),
        (["--out", WATER / "alpha.txt"], "would overwrite"),
        (["--save", WATER], "holds something else"),
        (["--checkpoint", "missing/states"], "cannot write"),
        (["--guess", "missing"], "holds no saved states"),
        (["--plot", "picture.bmp"], "--plot writes"),
        (["--max-strings", "5"], "only to --counts"),
        (["--beta-dets", "missing.txt"], "missing.txt"),
        (["--device", "cpu", "--gpu-eigsh", "1"], "the device is the CPU"),
        (["--frobnicate"], "unrecognized"),
    ],
)
def test_bad_input_gives_status_2_and_leaves_nothing(command, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = command("solve", *FILES, *flags)
    assert (status, stdout) == (2, "") and cause in stderr.splitlines()[-1]
    assert "product " not in stderr.replace("whose product", "") and not list(tmp_path.iterdir())


def test_a_malformed_file_gives_one_message_under_mpirun(mpirun, tmp_path):
    lines = (WATER / "fcidump.txt").read_text().splitlines()
    lines[9] = " 0.5 1 1 x 1"
    (tmp_path / "bad").write_text("\n".join(lines))
    done = mpirun(3, "-m", "fulqrum_gpu", "solve", "--fcidump", tmp_path / "bad")
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert done.stderr.count("fulqrum-gpu: error") == 1
    assert str(tmp_path / "bad") in done.stderr and "line 10" in done.stderr


@pytest.mark.parametrize(("molecule", "energy"), [("h2o", -76.23594663), ("n2", -109.04162110)])
def test_published_energies_on_four_ranks_with_primme(mpirun, data_dir, molecule, energy):
    folder = data_dir / molecule
    files = ["--fcidump", folder / "fcidump.txt", "--alpha-dets", folder / "1em3-alpha.txt"]
    done = mpirun(4, "-m", "fulqrum_gpu", "solve", *files, "--solver", "primme", "--json")
    assert json.loads(done.stdout)["energies"] == pytest.approx([energy], abs=2e-8)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_after_the_solve_costs_no_file(command, tmp_path, monkeypatch, number):
    rdms = Result.rdms
    monkeypatch.setattr(
        Result, "rdms", lambda *a, **k: signal.raise_signal(number) or rdms(*a, **k)
    )
    flags = ["--checkpoint", tmp_path / "c", "--rdm", 1, "--out", tmp_path / "o.npz"]
    assert command("solve", *FILES, *flags)[0] == 0
    assert np.trace(np.load(tmp_path / "o.npz")["gamma_a"]) == pytest.approx(5)


def test_a_failed_print_costs_no_file(launch_command, tmp_path):
    words = launch_command(0, "-m", "fulqrum_gpu", "solve", *FILES, "--out", tmp_path / "o.npz")
    with open("/dev/full", "w") as full:
        assert subprocess.run(words, stdout=full, env=launch_command.environment).returncode == 1
    assert np.load(tmp_path / "o.npz")["energies"] == pytest.approx([ENERGY], abs=1e-8)


def test_one_failed_output_costs_no_other(mpirun, tmp_path):
    """Files may have 20 kB, and the states are larger."""
    code = (
        "import resource, sys; from fulqrum_gpu.cli import main, outputs; write = outputs.write\n"
    )
    code += "limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"
    code += "outputs.write = lambda *arguments: limit() or write(*arguments); sys.exit(main.main())"
    flags = ["--rdm", 1, "--out", "out.npz", "--save", "states", "-r", 1e-2]
    done = mpirun(2, "-c", code, "solve", *FILES, *flags, cwd=tmp_path)
    assert done.returncode == 1 and "--save states was not written: File too large" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out.npz"]
    assert np.trace(np.load(tmp_path / "out.npz")["gamma_a"]) == pytest.approx(5)


def test_outputs_are_written_smallest_first(command, tmp_path, monkeypatch):
    def no_room(*_, **__):
        raise MemoryError("no room")

    flags = ["--out", tmp_path / "o.npz", "--save", tmp_path / "s", "-r", 1e-2]
    for order, first in ((1, "o.npz"), (2, "s")):
        written = re.findall("wrote (.*)", command("solve", *FILES, *flags, "--rdm", order)[2])
        assert len(written) == 2 and written[0] == str(tmp_path / first)
    monkeypatch.setattr(Result, "rdms", no_room)
    status, _, stderr = command("solve", *FILES, *flags, "--rdm", 1)
    assert status == 1 and "o.npz was written without its RDMs: no room" in stderr
    assert re.findall("wrote (.*)", stderr) == [str(tmp_path / "s")]


@pytest.fixture
def labelled(tmp_path):
    """A problem, its labels, and the flags for its file with any ORBSYM."""
    problem, orbsym = symmetric(1, 6, (3, 3), alike=True)

    def flags(labels):
        lines = [*eri_lines(problem.eri[0]), *h1_lines(problem.h1[0]), line(problem.constant)]
        header = "NORB=6,NELEC=6,ORBSYM=" + ",".join(map(str, labels))
        (tmp_path / "f").write_text(fcidump(header, lines))
        return "--fcidump", tmp_path / "f"

    return problem, orbsym, flags


@pytest.mark.parametrize("first", [0, 1])
def test_irreps_are_numbered_as_the_file_does(command, labelled, first, tmp_path):
    problem, orbsym, flags = labelled
    for irrep in (0, 3):
        expected = sector_roots(problem, orbsym, irrep)[0][:2]
        asked = *flags(orbsym + first), "--irrep", irrep + first, "--nroots", 2
        report = json.loads(command("solve", *asked, "--json")[1])
        assert report["energies"] == pytest.approx(expected, abs=1e-9)
        assert report["irreps"] == [irrep + first] * 2
        assert report["orbsym"] == (orbsym + first).tolist()
        table = command("solve", *asked, "--out", tmp_path / "o.npz")[1]
        assert table.splitlines()[1].split()[-1] == str(irrep + first)
        with np.load(tmp_path / "o.npz") as out:
            assert all(out[key].tolist() == report[key] for key in ("irreps", "orbsym"))
    status, _, stderr = command("solve", *flags(orbsym + first), "--irrep", 7)
    assert status == 2 and f"irreps {list(range(first, 4 + first))}" in stderr


@pytest.mark.parametrize(
    ("labels", "cause"), [([1] * 6, "all alike"), ([1, 2] * 3, "forbid an integral"), ([1], "none")]
)
def test_an_unusable_orbsym_leaves_the_determinant_form(command, labelled, labels, cause):
    problem, orbsym, flags = labelled
    for name in ("solve", "plan"):
        status, _, stderr = command(name, *flags(labels), "--irrep", 1)
        assert status == 2 and "ORBSYM" in stderr and cause in stderr
    irrep = determinant_irreps(problem, orbsym)[problem.alpha.index(0b001011)]
    _, stdout, _ = command("solve", *flags(labels), "--irrep", "001011,000111", "--json")
    expected = sector_roots(problem, orbsym, irrep)[0][:1]
    assert json.loads(stdout)["energies"] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("asked", [[], ["--spin-sq", 2], ["--irrep", 2, "--nroots", 3]])
def test_plan_counts_the_stored_form(command, labelled, asked):
    problem, orbsym, flags = labelled
    irreps = determinant_irreps(problem, orbsym).reshape(problem.shape)
    counts = np.bincount(irreps[np.tril_indices(20, -1 if "--spin-sq" in asked else 0)])
    stored = counts[1] if "--irrep" in asked else counts.max()
    plan = json.loads(command("plan", *flags(orbsym + 1), *asked, "--json")[1])
    vectors = 10 if "--nroots" in asked else 7 if asked else 6
    assert (plan["dimension"], plan["amplitudes_held"]) == (400, stored)
    assert plan["bytes"]["vectors"] == 8 * vectors * stored
