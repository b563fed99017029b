import re
import shutil
from pathlib import Path

import pytest

from fulqrum_gpu import read_fcidump

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def numbers(done):
    """The values of the lines that read `name: number`."""
    assert done.returncode == 0, done.stderr
    found = re.findall(r"^([^:\n]+): (-?[\d.]+(?:e[-+]\d+)?)", done.stdout, re.MULTILINE)
    return {name: float(value) for name, value in found}


def test_primme_and_rdms_under_mpi(mpirun):
    found = numbers(mpirun(2, EXAMPLES / "primme_and_rdms.py"))
    expected = float((EXAMPLES / "water/energy.txt").read_text())
    assert found["ranks"] == 2
    assert found["energy"] == pytest.approx(expected, abs=1e-8)
    assert found["energy from the RDMs"] == pytest.approx(expected, abs=1e-8)
    assert found["natural occupations"] == pytest.approx(2, abs=1e-3)


def test_sqd_loop_on_n2(mpirun):
    pytest.importorskip("qiskit_addon_sqd")
    flags = "--strings", 70, "--iterations", 2, "--compare"
    found = numbers(mpirun(0, EXAMPLES / "sqd_n2.py", *flags, env={"OMP_NUM_THREADS": "1"}))
    assert -109.11 < found["final energy"] < -108.9
    assert found["energy difference"] < 1e-8
    assert found["occupancy difference"] < 1e-5


def test_from_samples_to_an_extrapolated_energy(mpirun):
    pytest.importorskip("qiskit_addon_sqd")
    found = numbers(mpirun(0, EXAMPLES / "sqd_to_full_ci.py", env={"OMP_NUM_THREADS": "1"}))
    full_ci = -109.10336546  # of this active space; PySCF's operator gives the same
    assert full_ci < found["extended SQD"] < found["SQD"]
    assert abs(found["SQD + PT2"] - full_ci) < found["SQD"] - full_ci
    assert abs(found["extrapolated"] - full_ci) < 2 * found["uncertainty"] < 2e-3


def test_the_spectrum_of_water(mpirun):
    pytest.importorskip("pyscf")
    found = numbers(mpirun(0, EXAMPLES / "spectrum.py", "--compare", env={"OMP_NUM_THREADS": "1"}))
    assert found["energy difference"] < 1e-8 and found["strength difference"] < 1e-5
    assert found["strongest line"] > 0.01


def test_the_python_blocks_on_properties_and_orbitals(monkeypatch, tmp_path):
    text, names = (EXAMPLES.parent / "docs/properties.md").read_text(), {}
    shutil.copytree(EXAMPLES / "water", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"^```python\n(from .*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(compile(block, "properties.md", "exec"), names)
    run = names["run"]
    assert run.converged and -76.12087435 < run.energies[-1] < run.energies[0] - 1e-4
    assert read_fcidump("rotated.txt").digest() == run.hamiltonian.digest()
    assert abs(names["overlaps"][0, 0]) > 0.9 and names["occupations"].sum() == pytest.approx(10)


def test_casscf(mpirun):
    pytest.importorskip("pyscf")
    done = mpirun(0, EXAMPLES / "casscf.py", env={"OMP_NUM_THREADS": "1"})
    found = numbers(done)
    assert found["fulqrum_gpu"] == pytest.approx(found["pyscf"], abs=1e-7)
    assert done.stdout.count("converged True") == 2


@pytest.mark.parametrize(
    ("page", "folder"), [("README.md", "examples/water"), ("docs/getting-started.md", ".")]
)
def test_the_python_blocks_of_a_page(page, folder, monkeypatch):
    """They run as one program, on the bundled molecule."""
    text, names = (EXAMPLES.parent / page).read_text(), {}
    monkeypatch.chdir(EXAMPLES.parent / folder)
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(compile(block, page, "exec"), names)
    expected = float((EXAMPLES / "water/energy.txt").read_text())
    assert names["result"].converged
    assert names["result"].energies[0] == pytest.approx(expected, abs=1e-8)
    assert "eigsh" not in text or names["values"][0] == pytest.approx(expected, abs=1e-7)


def test_the_python_block_on_selected_ci(monkeypatch):
    text, names = (EXAMPLES.parent / "docs/selected-ci.md").read_text(), {}
    monkeypatch.chdir(EXAMPLES / "water")
    exec(re.search(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1], names)
    full_ci = -76.12087435  # PySCF's
    assert abs(names["run"].energies[0] - full_ci) < 2 * names["run"].uncertainties[0] < 2e-3
    assert abs(names["energy"] - full_ci) < 2 * names["uncertainty"] < 0.02


def test_the_python_block_on_lists(monkeypatch):
    text, names = (EXAMPLES.parent / "docs/lists.md").read_text(), {}
    monkeypatch.chdir(EXAMPLES / "water")
    exec(re.search(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1], names)
    on_the_product, full_ci = float((EXAMPLES / "water/energy.txt").read_text()), -76.12087435
    assert 0 < names["result"].energies[0] - on_the_product < 0.01
    assert abs(names["total"] - full_ci) < 1e-3 and names["result"].spin_square[0] < 1e-8
