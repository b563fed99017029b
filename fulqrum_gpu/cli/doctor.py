"""Check the installation, alone or under mpirun, and say how to mend it."""

import argparse
import importlib.metadata
import logging
import platform
import re
import subprocess
import sys

import numpy as np

from fulqrum_gpu.api.tile import TileGPUResidentHamiltonian
from fulqrum_gpu.cli.report import aligned
from fulqrum_gpu.devices.cuda_driver import cuda_major, driver_version
from fulqrum_gpu.eigen.primme import primme_status
from fulqrum_gpu.interop.sqd_import import addon_warning
from fulqrum_gpu.log import log
from fulqrum_gpu.model.generate import generated_problem
from fulqrum_gpu.parallel.backends import mpi_is_cuda_aware
from fulqrum_gpu.parallel.job import launcher
from fulqrum_gpu.parallel.local import LocalComm
from fulqrum_gpu.parallel.nccl import nccl_module
from fulqrum_gpu.parallel.placement import visible_cards
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Communicator, Team
from fulqrum_gpu.parallel.trial import bandwidth
from fulqrum_gpu.parallel.world import NO_LIBRARY, library_name, mpi_library

Finding = tuple[str, str, str]  # part, status, what was found and what to do
OK, ABSENT, BROKEN = "ok", "absent", "BROKEN"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def _cupy_builds() -> list[str]:
    names = (package.name or "" for package in importlib.metadata.distributions())
    return sorted({name.replace("_", "-") for name in names if re.match(r"cupy([-_]cuda|$)", name)})


def _cuda() -> list[Finding]:
    driver, builds = driver_version(), _cupy_builds()
    if driver is None:
        unused = "not needed without a driver"
        return [
            ("driver", ABSENT, "no NVIDIA driver; runs use the CPU"),
            ("CuPy", ABSENT if not builds else OK, ", ".join([*builds, unused])),
            *((part, ABSENT, unused) for part in ("NVRTC", "NCCL")),
        ]
    major, usable = driver // 1000, cuda_major(driver)
    mend = f'in the checkout, pip install ".[cuda{usable}]"'
    found = [("driver", OK, f"supports CUDA {major}.{driver % 1000 // 10}")]
    if major < 12:
        return [("driver", BROKEN, f"supports CUDA {major}; update it to one for CUDA 12 or later")]
    too_new = [name for name in builds if int("0" + re.sub(r"\D", "", name)) > usable]
    if len(builds) > 1 or too_new:
        old = too_new and usable < min(major, 13)
        limit = "GPU before compute capability 7.5" if old else f"CUDA {major} driver"
        fault = f"{' and '.join(builds)} on a {limit}"
        return [*found, ("CuPy", BROKEN, f"{fault}; pip uninstall {' '.join(builds)}, then {mend}")]
    cards, why = visible_cards()
    if not cards:
        return [*found, ("CuPy", BROKEN, f"{why}; check CUDA_VISIBLE_DEVICES, or {mend}")]
    import cupy

    names = [cupy.cuda.runtime.getDeviceProperties(i)["name"].decode() for i in range(len(cards))]
    found.append(
        ("CuPy", OK, f"{cupy.__version__}; sees {len(cards)} x {', '.join(sorted(set(names)))}")
    )
    try:
        found.append(("NVRTC", OK, "{}.{}".format(*cupy.cuda.nvrtc.getVersion())))
    except Exception as error:
        found.append(("NVRTC", BROKEN, f"{error}; {mend}"))
    try:
        found.append(("NCCL", OK, f"version {nccl_module().get_version()}"))
    except ImportError as error:
        found.append(("NCCL", ABSENT, f"{error}; several GPUs will exchange through the host"))
    return found


def _mpi(comm: Communicator) -> Finding:
    if isinstance(comm, LocalComm):
        asking = [sys.executable, "-m", "mpi4py", "--mpi-lib-version"]  # which starts no MPI
        answer = subprocess.run(asking, capture_output=True, text=True)
        if answer.returncode:
            return "MPI", ABSENT, f"one process only; {NO_LIBRARY}"
        return "MPI", OK, f"{library_name(answer.stdout)}; not started, as this process is alone"
    aware = "CUDA-aware" if mpi_is_cuda_aware() else "not CUDA-aware"
    started = f"started by {found[0]}" if (found := launcher()) else "no launcher"
    return "MPI", OK, f"{mpi_library()}, {aware}; {comm.Get_size()} rank(s), {started}"


def _primme() -> Finding:
    if why := primme_status(gpu=False):
        return "PRIMME", ABSENT, f"{why}; until then Davidson solves"
    why = primme_status(gpu=True)
    return "PRIMME", OK, f"host only: {why}" if why else "built for host and GPU"


def _addon() -> list[Finding]:
    return [("SQD", ABSENT, warning)] if (warning := addon_warning()) else []


def _product(comm: Communicator) -> list[Finding]:
    """The job's own device and transport against one CPU rank."""
    hamiltonian, strings = generated_problem(8, 3, 25)
    vector = np.random.default_rng(0).normal(size=len(strings) ** 2)
    products: list[np.ndarray] = []
    places = (LocalComm(), "cpu", "inproc"), (comm, "auto", "auto")
    try:
        for ranks, device, backend in places:
            with TileGPUResidentHamiltonian(
                hamiltonian, strings, strings, comm=ranks, device=device, comm_backend=backend
            ) as op:
                products.append(op @ vector)
                runtime, speeds = op._runtime, _bandwidths(op._runtime)
    except Exception as error:
        return [("product", BROKEN, f"{type(error).__name__}: {error}")]
    difference = np.abs(products[0] - products[1]).max()
    how = f"{runtime.device.description}, {runtime.backend} ({runtime.reasons()['backend']})"
    status = OK if difference < 1e-10 else BROKEN
    return [("product", status, f"{how}; differs from one CPU rank's by {difference:.0e}"), *speeds]


def _bandwidths(runtime: Runtime) -> list[Finding]:
    nodes, found = runtime.placement.nodes, []
    with runtime.active():
        for between, where in ((False, "inside a node"), (True, f"between {len(nodes)} nodes")):
            speed = bandwidth(
                runtime.team, runtime.device, runtime.transport, nodes, between=between
            )
            if speed is not None:
                found.append(f"{speed / 1e9:.3g} GB/s {where}")
    text = f"{' and '.join(found)}, for each rank and direction, over {runtime.backend}"
    return [("bandwidth", OK, text)] if found else []


def _report(by_rank: list[list[Finding]]) -> tuple[str, int]:
    """One line for each distinct finding, and the exit status."""
    ranks: dict[Finding, list[int]] = {}
    for rank, findings in enumerate(by_rank):
        for finding in findings:
            ranks.setdefault(finding, []).append(rank)
    rows = [
        (part, status, text + f" (ranks {where})" * (len(where) < len(by_rank)))
        for (part, status, text), where in ranks.items()
    ]
    return aligned(rows), int(any(status == BROKEN for _, status, _ in rows))


def _local() -> list[Finding]:
    versions = ", ".join(
        f"{n} {importlib.metadata.version(n)}" for n in ("numpy", "scipy", "numba")
    )
    return [
        ("Python", OK, f"{platform.python_version()}; {versions}"),
        *_cuda(),
        _primme(),
        *_addon(),
    ]


def run(args: argparse.Namespace, comm: Communicator, team: Team) -> int:
    findings = team.gather([*_local(), _mpi(comm)])
    log.setLevel(logging.WARNING)
    products = team.gather(_product(comm))
    text, status = _report([f + product for f, product in zip(findings, products, strict=True)])
    if team.rank == 0:
        print(text)
    return status


def run_without_mpi(why: str) -> int:
    """Each process reports for itself, since they cannot reach each other."""
    text, status = _report([[*_local(), ("MPI", BROKEN, why), *_product(LocalComm())]])
    print(text)
    return status
