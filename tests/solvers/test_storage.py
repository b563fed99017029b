"""Saved states and checkpoints."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from reference import molecule_like, on_ranks, random_problem, solved

from fulqrum_gpu import LocalComm, load_result
from fulqrum_gpu.formats import states
from fulqrum_gpu.methods import lowest as lowest_module
from fulqrum_gpu.methods.penalty import Tally

pytestmark = pytest.mark.usefixtures("small_pspace")
HERE = Path(__file__).parent
WATER = HERE.parents[1] / "examples" / "water"
PROBLEM = molecule_like(0, 7, (4, 2), (22, 15))
LOWEST = np.linalg.eigvalsh(PROBLEM.dense())[:2]


def everything(result):
    return [
        *(result.energies, result.residual_norms, result.spin_square, result.converged),
        *(result.alpha_strings, result.beta_strings, result.amplitudes(1), result.occupancies(1)),
        *result.rdms(0, rank=2),
    ]


def load(path, comm=None, **options):
    return load_result(path, comm=comm or LocalComm(), **options)


@pytest.mark.parametrize(("writers", "readers"), [(1, 3), (4, 1), (6, 2)])
def test_everything_comes_back_on_other_ranks_and_devices(tmp_path, device, writers, readers):
    def write(comm):
        with solved(PROBLEM, comm, nroots=2, device=device) as result:
            result.save(tmp_path / "first")
            return everything(result)

    def read(comm):
        with load(tmp_path / "first", comm, device="cpu") as result:
            result.save(tmp_path / "second")
        with load(tmp_path / "second", comm, device=device) as result:
            return everything(result)

    for before, after in zip(on_ranks(writers, write)[0], on_ranks(readers, read)[-1], strict=True):
        np.testing.assert_allclose(after, before, rtol=0, atol=1e-14)
    assert len(list((tmp_path / "first").glob("*/block-*.npy"))) == writers


def test_wide_strings_and_undefined_spin_survive(tmp_path):
    problem = random_problem(0, 3, (1, 2), kind="unrestricted")
    solved(problem).save(tmp_path / "s")
    assert np.isnan(load(tmp_path / "s").spin_square).all()
    from fulqrum_gpu import MolecularHamiltonian, solve

    wide = MolecularHamiltonian(np.diag(np.arange(70.0)), np.zeros((2485, 2485)))
    solve(wide, [1 << 69, 1 << 63], [2], comm=LocalComm()).save(tmp_path / "s")
    result = load(tmp_path / "s")
    assert list(result.alpha_strings) == [1 << 63, 1 << 69] and result.energies == [64]


@pytest.fixture
def saved(tmp_path):
    on_ranks(2, lambda comm: solved(PROBLEM, comm, checkpoint=tmp_path / "s"))
    return tmp_path / "s"


@pytest.mark.parametrize(
    "name", ["manifest.json", "alpha.npy", "beta.npy", "block-1.npy", "index-1.npy"]
)
@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "header"])
def test_damage_is_named_on_every_rank(saved, name, damage):
    path = next(saved.rglob(name))
    data = bytearray(path.read_bytes())
    data[{"header": 20}.get(damage, -12)] ^= 1
    path.write_bytes({"cut": data[:-16], "empty": b""}.get(damage, data))

    def check(comm):
        for call in (lambda: load(saved, comm), lambda: solved(PROBLEM, comm, checkpoint=saved)):
            with pytest.raises(ValueError, match=f"{name} is .*damaged"):
                call()

    on_ranks(3, check)


def test_a_later_version_is_refused(saved):
    manifest = json.loads((saved / "manifest.json").read_text())
    (saved / "manifest.json").write_text(json.dumps(manifest | {"version": 4}))
    with pytest.raises(ValueError, match="version 4"):
        load(saved)


def test_a_checkpoint_of_another_problem_is_refused_and_kept(saved):
    fewer = molecule_like(0, 7, (4, 2), (22, 14))
    before = (saved / "manifest.json").read_bytes()
    for problem, options, cause in [
        (molecule_like(1, 7, (4, 2), (22, 15)), {}, "integrals"),
        (fewer, {}, "in its strings"),
        (PROBLEM, {"spin_sq": 2}, "spin penalty"),
        (PROBLEM, {"nroots": 2}, "number of roots"),
    ]:
        with pytest.raises(ValueError, match=f"another problem.*{cause}"):
            solved(problem, checkpoint=saved, **options)
    assert (saved / "manifest.json").read_bytes() == before
    assert solved(PROBLEM, checkpoint=saved).matvecs <= 2


def test_a_full_disk_costs_neither_the_last_save_nor_the_solve(saved, monkeypatch, caplog):
    write, before = states.write_array, sorted(saved.rglob("*"))

    def full(path, *args):
        if path.name == "block-1.npy":
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, *args)

    def check(comm):
        result = solved(PROBLEM, comm, checkpoint=saved, tol=1e-9)
        assert result.converged
        with pytest.raises(OSError, match="No space left"):
            result.save(saved)

    monkeypatch.setattr(states, "write_array", full)
    on_ranks(2, check)
    assert "last good one stands" in caplog.text and sorted(saved.rglob("*")) == before
    assert load(saved).energies == pytest.approx(LOWEST[:1], abs=1e-8)


def test_a_first_checkpoint_that_fails_promises_no_earlier_one(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(states, "write_array", full)
    result = solved(PROBLEM, checkpoint=tmp_path / "s")
    assert result.converged and not list(tmp_path.iterdir())
    assert "no earlier one" in caplog.text and "last good one" not in caplog.text
    with pytest.raises(OSError, match=f"No space left.*{tmp_path / 's'}"):
        result.save(tmp_path / "s")


def test_no_checkpoint_says_converged_before_the_search_has_ended(tmp_path, solver, monkeypatch):
    """The start is the singlet, and the triplet below it is found only by the search."""
    problem, saves = molecule_like(1, exchange=0.3), []
    lowest = np.linalg.eigvalsh(problem.dense())[0]
    singlet = solved(problem, spin_sq=0, spin_shift=2.0, tol=1e-9)
    commit = states.commit

    def keeping(*arguments):
        commit(*arguments)
        with load(tmp_path / "s") as saved:
            saves.append((saved.converged, saved.residual_norms[0], saved.energies[0]))

    monkeypatch.setattr(states, "commit", keeping)
    monkeypatch.setattr(lowest_module, "guard_guess", lambda *_: None)
    solved(problem, guess=singlet, checkpoint=tmp_path / "s", solver=solver)
    assert any(residual < 1e-5 and energy > lowest + 0.01 for _, residual, energy in saves)
    assert [energy for converged, _, energy in saves if converged] == pytest.approx([lowest])


@pytest.mark.parametrize("searched", [False, True])
def test_version_1_has_converged_only_if_it_was_searched(tmp_path, searched):
    folder = shutil.copytree(HERE.parent / "released" / "states_version_1", tmp_path / "s")
    body = json.loads((folder / "manifest.json").read_text()) | {"searched": searched}
    del body["sha256"]
    seal = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(body | {"sha256": seal}))
    assert body["converged"] and load(folder).converged == searched


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ValueError, match="something else"):
            solved(PROBLEM).save(path)
        with pytest.raises(ValueError, match="holds no saved states"):
            solved(PROBLEM, checkpoint=path)
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["mine"]


def test_every_state_that_a_kill_could_leave_resumes(tmp_path, solver, monkeypatch):
    """The folder is copied at every fsync of a run that checkpoints as often as it can."""
    folder, copies, fsync = tmp_path / "run", [], os.fsync

    def copying(descriptor):
        fsync(descriptor)
        copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))

    options = {"nroots": 2, "solver": solver, "device": "cpu"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copying)
        whole = solved(PROBLEM, checkpoint=folder, checkpoint_interval=0, **options)
    np.testing.assert_allclose(whole.energies, LOWEST, atol=1e-8)
    assert len(copies) > 18 and len(list(folder.iterdir())) == 2
    for copy in copies[:13] + copies[-3:]:
        resumed = on_ranks(2, lambda comm, c=copy: solved(PROBLEM, comm, checkpoint=c, **options))
        np.testing.assert_allclose(resumed[0].energies, LOWEST, atol=1e-8)
        assert len(list(copy.iterdir())) == 2


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_signals(tmp_path, solver, device, monkeypatch, number):
    product, seen, folder = Tally.product, [], tmp_path / "s"

    @contextmanager
    def signalling(tally, *args, **options):
        with product(tally, *args, **options):
            yield
        seen.append((folder / "manifest.json").exists())
        if tally.products == 4:
            signal.raise_signal(number)

    monkeypatch.setattr(Tally, "product", signalling)
    options = {"checkpoint": folder, "solver": solver, "device": device}
    if number == signal.SIGTERM:
        with pytest.raises(SystemExit) as ended, pytest.warns(RuntimeWarning, match="SIGTERM"):
            solved(PROBLEM, **options)
        assert ended.value.code == 143 and not load(folder).converged
        monkeypatch.setattr(Tally, "product", product)
    assert solved(PROBLEM, **options).energies == pytest.approx(LOWEST[:1], abs=1e-8)
    assert number == signal.SIGTERM or (not any(seen[:4]) and all(seen[7:]))
    assert signal.getsignal(number) == signal.SIG_DFL


def test_a_killed_job_resumes_on_another_rank_count(launch_command, mpirun, tmp_path):
    flags = ["-m", "fulqrum_gpu", "solve", "--fcidump", WATER / "fcidump.txt", "--json"]
    flags += ["--alpha-dets", WATER / "alpha.txt", "--checkpoint", tmp_path / "s"]
    command = launch_command(0, *flags, "--checkpoint-interval", 0, "-r", 1e-30)
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=launch_command.environment) as job:
        assert any(b"checkpoint written" in line for line in job.stderr)
        job.kill()
    done = mpirun(3, *flags)
    assert "resuming" in done.stderr
    energy = float((WATER / "energy.txt").read_text())
    assert json.loads(done.stdout)["energies"] == pytest.approx([energy], abs=1e-8)


def test_ranks_must_agree_on_paths_and_roots(tmp_path):
    def check(comm):
        with pytest.raises(ValueError, match="different paths"):
            solved(PROBLEM, comm, checkpoint=tmp_path / str(comm.rank))
        result = solved(PROBLEM, comm, nroots=2)
        with pytest.raises(ValueError, match="different paths"):
            result.save(tmp_path / str(comm.rank))
        with pytest.raises(ValueError, match="different roots"):
            result.occupancies(comm.rank)
        with pytest.raises(ValueError, match="different calls"):
            result.save(tmp_path / "s") if comm.rank else result.occupancies()

    on_ranks(2, check)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_only_one_rank_can_see(mpirun, tmp_path):
    code = "import os, sys; from mpi4py import MPI; from fulqrum_gpu.cli.main import main\n"
    code += "os.mkdir(own := str(MPI.COMM_WORLD.rank)); os.chdir(own); sys.exit(main())"
    flags = ["solve", "--fcidump", WATER / "fcidump.txt", "--checkpoint", "here"]
    done = mpirun(2, "-c", code, *flags, cwd=tmp_path)
    assert done.returncode == 2 and "all ranks share" in done.stderr
