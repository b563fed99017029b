"""bench, plan and doctor. Times are only checked for being there."""

import csv
import json
import re

import pytest

from fulqrum_gpu.cli import doctor
from fulqrum_gpu.devices import cuda_driver


def test_bench_counts_the_useful_work(command, device):
    status, stdout, _ = command("bench", "--generate", "8,4,70", "--device", device, "--json")
    report = json.loads(stdout)
    assert status == 0 and report["dimension"] == 4900 and report["dgemm_tflops"] > 0
    # Each of the 70 strings has 16 singles and 36 doubles.
    operations = 2 * 4900 * (17**2 + 2 * 53)
    assert report["useful_tflops"] * report["product_seconds"] * 1e12 == pytest.approx(operations)
    assert set(report["kernel_seconds"]) == {"mixed", "alpha", "beta"}
    cheap = report["cheap"]
    assert cheap["numbers"] == {"cpu": "FP32", "gpu": "FP16"}[device]
    assert 0 < cheap["error"] < {"cpu": 1e-6, "gpu": 2e-3}[device]
    assert cheap["speed_up"] == pytest.approx(report["product_seconds"] / cheap["product_seconds"])


def test_bench_runs_pyscf_on_the_same_vector(command):
    pytest.importorskip("pyscf")
    _, stdout, _ = command("bench", "--generate", "7,3,35", "--device", "cpu", "--json")
    found = json.loads(stdout)["pyscf"]
    assert max(found[name]["difference"] for name in ("selected_ci", "direct_spin1")) < 1e-12
    assert "PySCF selected_ci" in command("bench", "--generate", "7,3,20", "--device", "cpu")[1]


def test_scaling_under_mpirun(mpirun, tmp_path, device):
    flags = ["--generate", "9,4,60", "--scaling", "--csv", tmp_path / "s.csv", "--device", device]
    done = mpirun(2, "-m", "fulqrum_gpu", "bench", *flags)
    assert done.returncode == 0, done.stderr
    one, two = csv.DictReader((tmp_path / "s.csv").read_text().splitlines())
    assert (one["ranks"], two["ranks"]) == ("1", "2") and float(two["difference"]) < 1e-13
    assert float(two["efficiency"]) == pytest.approx(
        float(one["product_ms"]) / float(two["product_ms"]) / 2
    )


@pytest.mark.parametrize("exchange", ["panel", "ring"])
def test_a_replay_says_that_it_is_a_projection_and_counts_as_plan_does(command, device, exchange):
    case = ["--generate", "9,4,100", "--grid", "2x3", "--exchange", exchange]
    status, stdout, _ = command(
        "bench",
        *case,
        "--solver-product",
        "--replay",
        6,
        "--repeats",
        1,
        "--device",
        device,
        "--json",
    )
    replay = json.loads(stdout)
    assert status == 0 and replay["projection"] and "projection" in replay["note"]
    plan = json.loads(command("plan", *case, "--ranks", 6, "--json")[1])
    assert replay["rows"][0]["received_MB"] * 1e6 == pytest.approx(plan["received_bytes"], rel=0.15)


def test_a_replay_on_two_speeds(command, device):
    case = ["bench", "--generate", "9,4,100", "--replay", 4, "--grid", "2x2", "--exchange", "panel"]
    case += ["--ranks-per-node", 2, "--repeats", 1, "--device", device, "--json"]
    # So slow a network that the kernels are nothing beside it.
    (row,) = json.loads(command(*case, "--network-bandwidth", 1e-8)[1])["rows"]
    share = 8 * 100**2 / 4 / 1e6
    assert row["between_nodes_MB"] == row["inside_nodes_MB"] == pytest.approx(8 * share, rel=0.02)
    for product in ("", "cheap_"):
        assert row[f"{product}overlapped_ms"] <= row[f"{product}projected_ms"]
        on_the_wire = 1e3 * row[f"{product}between_nodes_MB"] / 4 / 1e-5
        assert row[f"{product}overlapped_ms"] == pytest.approx(on_the_wire, rel=0.3)
    for flags in (["--ranks-per-node", 2], ["--replay", 5000], ["--network-bandwidth", 1]):
        assert command("--single", "bench", *flags)[0] == 2


def test_plan_keeps_the_larger_traffic_inside_the_nodes(command):
    case = ["plan", "--generate", "16,8,12000", "--ranks", 64, "--exchange", "panel"]
    one, eight = (json.loads(command(*case, "--json", "--ranks-per-node", n)[1]) for n in (64, 8))
    assert one["between_nodes_bytes"] == 0 and eight["nodes"] == 8
    assert eight["between_nodes_bytes"] < eight["inside_nodes_bytes"]
    # Were a node a line of an 8 x 8 grid, the whole matrix would reach the seven others.
    assert eight["between_nodes_bytes"] < 5 * 8 * eight["dimension"]
    assert "between nodes" in command(*case, "--ranks-per-node", 8)[1]


def test_plan_for_1024_ranks(command):
    status, stdout, _ = command("plan", "--generate", "18,9,40000", "--ranks", 1024, "--json")
    plan = json.loads(stdout)
    assert status == 0 and plan["grid"][0] * plan["grid"][1] == 1024
    assert plan["exchange"] == "panel" and plan["received_blocks"] < 110 and plan["imbalance"] < 1.1
    assert plan["peak_bytes"] == sum(plan["bytes"].values())


def test_plan_counts_the_short_basis(command):
    case = ["plan", "--generate", "16,8,12000", "--json"]
    mixed, double = (json.loads(command(*case, *f)[1]) for f in ([], ["--precision", "double"]))
    assert (mixed["precision"], double["precision"]) == ("mixed", "double")
    assert mixed["basis"] == double["basis"] == 12
    # A root and 25 quarters, against 24 vectors.
    assert mixed["basis_bytes"] / double["basis_bytes"] == pytest.approx(7.25 / 24, rel=0.05)


def test_plan_refuses_what_cannot_fit(command):
    case = ["plan", "--generate", "16,8,12000", "--memory", "2GiB"]
    status, _, stderr = command(*case)
    assert status == 2 and "it would fit on" in stderr
    status, stdout, _ = command(*case, "--ranks", stderr.split()[-2])
    assert status == 0 and all(
        word in stdout for word in ("grid", "memory", "traffic", "imbalance")
    )
    assert command("plan", "--generate", "8,4,70", "--memory", "80")[0] == 2


def test_doctor_under_mpirun(mpirun):
    done = mpirun(2, "-m", "fulqrum_gpu", "doctor")
    assert done.returncode == 0 and "2 rank(s)" in done.stdout, done.stdout + done.stderr
    parts = [line.split()[0] for line in done.stdout.splitlines()]
    assert {"driver", "CuPy", "NVRTC", "NCCL", "MPI", "PRIMME", "product"} <= set(parts)
    assert float(re.search(r"bandwidth +ok +(\S+) GB/s inside a node", done.stdout)[1]) > 0


def test_doctor_names_a_launcher_that_does_not_match(command, monkeypatch):
    monkeypatch.setenv("MV2_COMM_WORLD_SIZE", "4")
    status, stdout, _ = command("doctor")
    assert status == 1 and "does not match the library" in stdout


@pytest.mark.parametrize(
    ("driver", "card", "cause"), [(12040, 80, "CUDA 12 driver"), (13000, 70, "capability 7.5")]
)
def test_doctor_says_how_to_mend_a_cupy_that_is_too_new(command, monkeypatch, driver, card, cause):
    monkeypatch.setattr(doctor, "driver_version", lambda: driver)
    monkeypatch.setattr(cuda_driver, "capabilities", lambda: [card])
    monkeypatch.setattr(doctor, "_cupy_builds", lambda: ["cupy-cuda13x"])
    status, stdout, _ = command("doctor")
    assert status == 1 and "pip uninstall cupy-cuda13x" in stdout and ".[cuda12]" in stdout
    assert cause in stdout
