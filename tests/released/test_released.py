"""The first release's interface and files. Nothing in this folder is ever written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from reference import molecule_like, on_ranks, solved
from released.surface import surface

from fulqrum_gpu import load_result

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())
#: The folder, the arguments of its solve, and the arguments of `molecule_like`.
FOLDERS = [
    ("states_version_1", {"nroots": 2}, (0, 7, (4, 2), (22, 15))),
    ("symmetric_version_1", {"nroots": 4}, (3, 7, (3, 3), (None, None), 0.1, 4)),
    ("unfinished_version_1", {"nroots": 2}, (3, 7, (3, 3), (None, None), 0.1, 4)),
]


@pytest.fixture(scope="module")
def today():
    pytest.importorskip("pyscf")
    pytest.importorskip("qiskit_addon_sqd")
    return surface()


def test_no_name_is_gone(today):
    for owner, names in RELEASED["names"].items():
        assert set(names) <= set(today["names"][owner]), owner


def test_every_call_still_binds_with_the_same_defaults(today):
    for call, before in RELEASED["calls"].items():
        now = today["calls"][call]
        assert all(parameter in now for parameter in before), call
        positional = [p for p in before if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, call
        assert all(p[2] is not None or p[1].startswith("VAR") for p in now if p not in before), call


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("name", "options", "case"), FOLDERS)
def test_version_1_opens_whole_and_resumes(device, tmp_path, ranks, name, options, case):
    problem, folder = molecule_like(*case), shutil.copytree(HERE / name, tmp_path / name)
    manifest = json.loads((folder / "manifest.json").read_text())
    stored = np.zeros((options["nroots"], *problem.shape))
    for block in manifest["blocks"]:
        values = np.load(folder / manifest["generation"] / block["file"])
        stored[:, slice(*block["beta"]), slice(*block["alpha"])] = values
    lowest = np.linalg.eigvalsh(problem.dense())[: options["nroots"]]

    def check(comm):
        with load_result(folder, comm=comm, device=device) as result:
            assert result.energies.tolist() == manifest["energies"]
            assert result.converged == manifest["converged"]
            for root, matrix in enumerate(stored):
                np.testing.assert_array_equal(result.amplitudes(root), matrix.T)
            np.testing.assert_allclose(result.rdms(), problem.rdms(stored[0])[0], atol=1e-12)
        with solved(problem, comm, checkpoint=folder, device=device, **options) as result:
            np.testing.assert_allclose(result.energies, lowest, rtol=0, atol=1e-8)
            assert result.converged
            assert not manifest["searched"] or result.matvecs <= 3 * options["nroots"]

    on_ranks(ranks, check)
