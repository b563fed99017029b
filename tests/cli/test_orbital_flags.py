"""--optimize-orbitals."""

import json

import numpy as np
import pytest
from reference import Problem, random_strings, symmetric

from fulqrum_gpu import load_result, read_fcidump, write_fcidump, write_strings

PROBLEM, LABELS = symmetric(6, 6, (2, 2), (7, 7), irreps=2, alike=True)


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_fcidump("in.txt", PROBLEM.hamiltonian()._with_file_orbsym(tuple(LABELS + 1)), nelec=4)
    write_strings("alpha.txt", PROBLEM.alpha, 6)
    return "solve", "--fcidump", "in.txt", "--optimize-orbitals"


def dense_roots(hamiltonian, strings):
    integrals = (hamiltonian.h1,) * 2, (hamiltonian.eri,) * 3, hamiltonian.constant
    return np.linalg.eigvalsh(Problem(*integrals, strings, strings).dense())


def test_the_files_are_all_in_the_new_orbitals(command, flags, device):
    files = "--fcidump-out", "new.txt", "--out", "out.npz", "--save", "states"
    asked = "--alpha-dets", "alpha.txt", "--weights", "3,1", "--device", device
    status, stdout, _ = command(*flags, *asked, *files, "--json")
    report, out, new = json.loads(stdout), np.load("out.npz"), read_fcidump("new.txt")
    assert status == 0 and report["converged"] and report["cycle_gradients"][-1] < 1e-4
    roots, cycles = dense_roots(new, PROBLEM.alpha)[:2], report["cycle_energies"]
    np.testing.assert_allclose(report["energies"], roots, atol=1e-9)
    np.testing.assert_allclose(cycles[-1], roots @ [0.75, 0.25], atol=1e-9)
    assert cycles[-1] < cycles[0] - 1e-3 and out["cycle_energies"].tolist() == cycles
    np.testing.assert_allclose(
        new.eri, PROBLEM.hamiltonian().rotated(out["rotation"]).eri, atol=1e-13
    )
    assert (new.orbsym == LABELS).all() and report["orbsym"] == (LABELS + 1).tolist()
    with load_result("states") as result:
        assert result.energies.tolist() == report["energies"]
    assert "in optimised orbitals" in command("show", "out.npz")[1]


def test_a_run_that_stops_short(command, flags):
    asked = "--alpha-dets", "alpha.txt", "--max-cycles", 1, "--save", "states"
    status, stdout, stderr = command(*flags, *asked)
    assert status == 3 and "ORBITALS NOT CONVERGED after 1 cycle(s)" in stdout
    assert stdout.split()[:3] == ["cycle", "energy", "gradient"]
    assert "max_cycles" in stderr and "add --fcidump-out" in stderr


def test_with_select(command, flags, device):
    asked = "--select", "--max-strings", 6, "--irrep", 2, "--json", "--device", device
    plain = json.loads(command(*flags[:3], *asked)[1])
    files = "--fcidump-out", "new.txt", "--save", "states"
    report, new = json.loads(command(*flags, *asked, *files)[1]), read_fcidump("new.txt")
    assert report["energies"][0] < plain["energies"][0] - 1e-4 and report["irreps"] == [2]
    with load_result("states") as result:
        roots = dense_roots(new, result.alpha_strings.tolist())
    assert abs(roots - report["energies"][0]).min() < 1e-8
    every = random_strings(None, 6, 2)
    np.testing.assert_allclose(dense_roots(new, every), dense_roots(PROBLEM.hamiltonian(), every))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--weights", "1,1", "--nroots", "3"], "each of the 3 root"),
        (["--weights", "a"], "as in 0.5,0.5"),
        (["--max-cycles", "0"], "max_cycles"),
        (["--gradient-tol", "nan"], "gradient_tol"),
        (["--checkpoint", "c"], "writes no checkpoint"),
        (["--select", "--checkpoint", "c"], "writes no checkpoint"),
    ],
)
def test_bad_flags(command, flags, words, cause):
    status, stdout, stderr = command(*flags, *words)
    assert (status, stdout) == (2, "") and cause in stderr


def test_its_flags_need_it(command, flags):
    status, _, stderr = command(*flags[:3], "--max-cycles", 3)
    assert status == 2 and "--max-cycles applies only to --optimize-orbitals" in stderr


def test_the_plot_has_the_cycles(command, flags, monkeypatch):
    figures, figure = [], pytest.importorskip("matplotlib.figure").Figure
    monkeypatch.setattr(figure, "savefig", lambda self, *_, **__: figures.append(self))
    report = json.loads(
        command(*flags, "--alpha-dets", "alpha.txt", "--plot", "p.png", "--json")[1]
    )
    cycles = np.array(report["cycle_energies"])
    np.testing.assert_allclose(figures[0].axes[0].lines[0].get_ydata(), 1e3 * (cycles - cycles[0]))
