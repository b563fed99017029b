"""`fulqrum-gpu sqd`, against the addon's default solver and dense matrices."""

import gzip
import importlib.util
import json
import sys
from collections import Counter

import numpy as np
import pytest
from formats.fcidump_samples import eri_lines, fcidump, h1_lines, line
from reference import Problem, sector_roots, symmetric

from fulqrum_gpu import LocalComm, load_result, pt2, read_fcidump, read_strings

needs_addon = pytest.mark.skipif(
    importlib.util.find_spec("qiskit_addon_sqd") is None, reason="no qiskit-addon-sqd"
)
PROBLEM, ORBSYM = symmetric(1, 6, (3, 3))
BITS = np.random.default_rng(0).integers(2, size=(300, 12))
COUNTS = dict(Counter("".join(map(str, shot)) for shot in BITS))
SHORT = {"samples_per_batch": 6, "num_batches": 2, "max_iterations": 3, "seed": 4}


def as_flags(options):
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in options.items())
    return [word for flag, value in pairs for word in ([flag] if value is True else [flag, value])]


@pytest.fixture
def files(tmp_path, monkeypatch):
    lines = [*eri_lines(PROBLEM.eri[0]), *h1_lines(PROBLEM.h1[0]), line(PROBLEM.constant)]
    header = "NORB=6,NELEC=6,ORBSYM=" + ",".join(map(str, ORBSYM + 1))
    (tmp_path / "f").write_text(fcidump(header, lines))
    (tmp_path / "c").write_text(json.dumps(COUNTS))
    monkeypatch.chdir(tmp_path)
    return "sqd", "--fcidump", "f", "--counts", "c"


def by_default_solver(h1, eri, constant, counts, nelec, **options):
    """The final energy, and the energies of each iteration."""
    from qiskit.primitives import BitArray
    from qiskit_addon_sqd.fermion import diagonalize_fermionic_hamiltonian

    history, shots = [], BitArray.from_counts(counts)
    best = diagonalize_fermionic_hamiltonian(
        h1, eri, shots, norb=len(h1), nelec=nelec, callback=history.append, **options
    )
    return best.energy + constant, [[r.energy + constant for r in batch] for batch in history]


def energies(report):
    return [[each["energy"] for each in found["subspaces"]] for found in report["iterations"]]


@needs_addon
@pytest.mark.parametrize(
    ("nelec", "options"),
    [
        ((3, 3), {"symmetrize_spin": True, "carryover_threshold": 0.05, "max_dim": 11}),
        ((3, 2), {"energy_tol": 1.0, "occupancies_tol": 2.0, "max_iterations": 2}),
    ],
)
def test_the_energies_are_the_default_solvers(command, files, device, nelec, options):
    options = SHORT | options
    tensors = PROBLEM.h1[0], PROBLEM.eri[0], PROBLEM.constant
    best, history = by_default_solver(*tensors, COUNTS, nelec, **options)
    flags = as_flags(options | {"nelec": "{},{}".format(*nelec), "device": device})
    status, stdout, _ = command(*files, *flags, "--json")
    report, settled = json.loads(stdout), "energy_tol" in options
    np.testing.assert_allclose(energies(report), history, rtol=0, atol=1e-7)
    assert report["energies"] == [report["energy"]] == pytest.approx([best], abs=1e-7)
    assert (status, report["converged"]) == ((0, True) if settled else (3, False))
    assert np.sum(report["occupancies"], axis=1) == pytest.approx(nelec)


@needs_addon
def test_an_excited_state_is_kept_for_solve(command, files):
    asked = "--root", 1, "--irrep", 4, "--save", "states", "--carryover-out", "kept"
    status, stdout, _ = command(*files, *asked, "--seed", 1, "--carryover-threshold", 0.1)
    values, vectors = sector_roots(PROBLEM, ORBSYM, 3)
    assert status == 0 and stdout.splitlines()[-1] == "converged after 3 iterations"
    assert float(stdout.splitlines()[4].split()[3]) == pytest.approx(values[1], abs=1e-9)
    with load_result("states", comm=LocalComm()) as result:
        assert result.energies == pytest.approx(values[:2], abs=1e-9)
        assert result.irreps.tolist() == [3, 3]
        assert pt2(read_fcidump("f"), result, root=1).energy == pytest.approx(values[1], abs=1e-9)
    large = (np.abs(vectors[:, :2]) >= 0.1).any(axis=1).reshape(PROBLEM.shape)
    for spin, axis in ("alpha", 0), ("beta", 1):
        kept = sorted(int(string, 2) for string in read_strings(f"kept-{spin}.txt"))
        assert kept == np.compress(large.any(axis), getattr(PROBLEM, spin)).tolist()
    flags = "--guess", "states", "--nroots", 2, "--irrep", 4, "--json"
    report = json.loads(command("solve", "--fcidump", "f", *flags)[1])
    assert report["energies"] == pytest.approx(values[:2], abs=1e-9)


@needs_addon
def test_the_lowest_iteration_is_the_result_and_a_drawn_seed_repeats(command, files, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda _: 3)
    flags = *as_flags({"samples_per_batch": 5, "max_iterations": 3, "max_dim": "5,4"}), "--json"
    flags += "--carryover-threshold", 1, "--save", "states"
    report = json.loads(command(*files, *flags)[1])
    history = np.ravel(energies(report))
    assert report["energy"] == history.min() < history[-1] and report["dimension"] <= 20
    with load_result("states", comm=LocalComm()) as result:
        strings = result.alpha_strings.tolist(), result.beta_strings.tolist()
    dense = Problem(PROBLEM.h1, PROBLEM.eri, PROBLEM.constant, *strings).dense()
    assert report["energy"] == pytest.approx(np.linalg.eigvalsh(dense)[0], abs=1e-9)
    again = json.loads(command(*files, *flags, "--seed", report["seed"])[1])
    assert np.ravel(energies(again)) == pytest.approx(history, abs=1e-9)


@needs_addon
@pytest.mark.parametrize("norb", [1, 4, 5, 33, 128])
def test_the_shots_are_qiskits(norb):
    from qiskit.primitives import BitArray

    from fulqrum_gpu.interop.shots import shots_from

    rng = np.random.default_rng(norb)
    counts = {"".join(map(str, rng.integers(2, size=2 * norb))): n for n in range(9)}
    counts["1" * 2 * norb] = 2
    spelt = {hex(int(key, 2)): float(count) for key, count in counts.items()}
    expected = BitArray.from_counts(counts, 2 * norb)
    assert (
        shots_from(counts, norb, (norb, norb)) == expected == shots_from(spelt, norb, (norb,) * 2)
    )


@needs_addon
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fcidump", "u.npz"], "unrestricted"),
        (["--counts", "probabilities"], "whole numbers of shots"),
        (["--counts", "many"], "1e+18 shots cannot fit"),
        (["--nelec", "6,6"], "none of the 300 shots"),
        (["--nelec", "3,2", "--symmetrize-spin"], "equal electron counts"),
        (["--max-dim", "3,2", "--symmetrize-spin"], "one --max-dim"),
        (["--max-dim", "3,"], "--max-dim"),
        (["--max-dim", 1, "--root", 1, "--save", "s"], "1 determinant, and root 1 needs 2"),
        (["--irrep", 7], "no determinants of irrep 6 (the file's 7)"),
        (["--root", -1], "--root"),
        (["--seed", -1], "--seed"),
        (["--energy-tol", "nan"], "--energy-tol"),
        (["--carryover-threshold", 2], "--carryover-threshold"),
        (["--spin-sq", 1], "out of reach"),
        (["--save", "."], "holds something else"),
        (["--carryover-out", "missing/kept"], "cannot write missing/kept-alpha.txt"),
        (["--carryover-out", "./"], "not a folder"),
        (["--counts", "c-beta.txt", "--carryover-out", "c"], "would overwrite"),
    ],
)
def test_bad_input_gives_status_2_and_leaves_nothing(command, files, tmp_path, flags, cause):
    h1 = PROBLEM.h1[0]
    np.savez("u.npz", h1=[h1, 2 * h1], eri=PROBLEM.eri[0], constant=0, nelec=(3, 3))
    for name, count in ("probabilities", 0.5), ("many", 1e18), ("c-beta.txt", 1):
        (tmp_path / name).write_text(json.dumps({"000111" * 2: count}))
    before = set(tmp_path.iterdir())
    status, stdout, stderr = command(*files, *flags)
    assert (status, stdout) == (2, "") and cause in stderr.splitlines()[-1]
    assert set(tmp_path.iterdir()) == before


@needs_addon
def test_one_failed_output_costs_no_other(command, files, tmp_path):
    flags = "--max-iterations", 1, "--carryover-threshold", 1, "--carryover-out", "k", "--save", "s"
    status, stdout, stderr = command(*files, *flags)
    assert status == 1 and "stopped at the cap" in stdout and "no amplitude reaches 1" in stderr
    with load_result("s", comm=LocalComm()) as result:
        assert f"{result.energies[0]:.7f}"[:-1] in stdout


def test_without_the_addon(command, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "qiskit_addon_sqd", None)
    status, _, stderr = command(*files)
    assert status == 2 and "pip install qiskit-addon-sqd" in stderr


def test_help_imports_nothing_of_the_addon(mpirun):
    code = "import sys; sys.modules.update(qiskit_addon_sqd=None, qiskit=None, jax=None)\n"
    done = mpirun(0, "-c", code + "from fulqrum_gpu.cli.main import main; main()", "--help")
    assert done.returncode == 0 and "loop of qiskit-addon-sqd" in done.stdout, done.stderr


#: Two commands in one job. In the second, the recovery of shots fails, which is rank 0's work.
TWICE = """
import sys
from fulqrum_gpu.cli.main import main
first = main(sys.argv[1:])
from qiskit_addon_sqd import fermion
def fail(*_, **__):
    raise ValueError("in the recovery")
fermion.recover_configurations = fail
sys.exit((first, main(sys.argv[1:])) != (3, 2))
"""


@needs_addon
def test_under_mpirun(command, files, mpirun):
    flags = *files, *as_flags(SHORT), "--root", 1, "--json", "--device", "cpu"
    expected = json.loads(command(*flags)[1])
    done = mpirun(2, "-c", TWICE, *flags, "--save", "states", timeout=120)
    assert done.returncode == 0 and done.stderr.count("error: in the recovery") == 1, done.stderr
    report = json.loads(done.stdout)
    np.testing.assert_allclose(energies(report), energies(expected), rtol=0, atol=1e-9)
    with load_result("states", comm=LocalComm()) as result:
        assert report["ranks"] == 2 and result.energies == pytest.approx(expected["energies"])


@needs_addon
def test_single_processes_under_mpirun(command, files, mpirun):
    flags = *files, *as_flags(SHORT), "--energy-tol", 9, "--occupancies-tol", 9, "--json"
    done = mpirun(2, "-m", "fulqrum_gpu", *flags, "--single", timeout=120)
    expected = json.loads(command(*flags)[1])["energy"]
    found = [(r["ranks"], r["energy"]) for r in map(json.loads, done.stdout.splitlines())]
    assert done.returncode == 0 and found == [(1, pytest.approx(expected, abs=1e-9))] * 2


@needs_addon
def test_hardware_shots(command, data_dir, tmp_path):
    """Every fortieth, since the addon's recovery of all takes a minute."""
    folder = data_dir / "n2-hardware"
    with gzip.open(folder / "counts.json.gz") as stream:
        counts = dict(list(json.load(stream).items())[::40])
    (tmp_path / "counts").write_text(json.dumps(counts))
    options = {"samples_per_batch": 40, "max_iterations": 2, "seed": 0}
    with np.load(folder / "integrals.npz") as arrays:
        h1, constant = arrays["h1"], float(arrays["constant"])
        eri = pytest.importorskip("pyscf.ao2mo").restore(1, arrays["eri"], len(h1))
    _, history = by_default_solver(h1, eri, constant, counts, (5, 5), **options)
    given = "--fcidump", folder / "integrals.npz", "--counts", tmp_path / "counts"
    report = json.loads(command("sqd", *given, *as_flags(options), "--json")[1])
    np.testing.assert_allclose(energies(report), history, rtol=0, atol=1e-7)
