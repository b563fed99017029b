"""Run Debian's Open MPI and Slurm on two test hosts, in namespaces of this script's own.

Each check has new hosts, and prints one line. The status is 1 if any has failed, and 2 without
root or a package.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cluster import open_mpi, slurm
from cluster.hosts import PATH, Failure, two_hosts

CHECKS = open_mpi.CHECKS | slurm.CHECKS
PACKAGES = ("iproute2", "util-linux", "mount", "hostname", "openmpi-bin")
SLURM_PACKAGES = ("slurmctld", "slurmd", "slurm-client", "munge", "libpmix-dev", "bsdutils")
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LAST_LINES = 8  # of each log of a check that has failed


def installed(package: str) -> bool:
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout.startswith("installed")


def obstacles(names: list[str]) -> list[str]:
    found = ["it needs root, to make namespaces"] if os.geteuid() else []
    needed = PACKAGES + SLURM_PACKAGES * any(name in slurm.CHECKS for name in names)
    if not shutil.which("dpkg-query", path=PATH):
        found.append(f"it needs Debian, with {' '.join(needed)}")
    elif missing := [package for package in needed if not installed(package)]:
        found.append(f"packages are missing: apt-get install {' '.join(missing)}")
    return found


def leave(number: int, _: object) -> None:
    """Unwind, and let no second signal cut that short."""
    for ending in _ENDINGS:
        signal.signal(ending, signal.SIG_IGN)
    sys.exit(128 + number)


def show_logs(folder: Path) -> None:
    for path in sorted(folder.iterdir(), key=lambda path: path.lstat().st_mtime):
        if path.suffix in (".out", ".err", ".log"):
            for line in path.read_text(errors="replace").splitlines()[-_LAST_LINES:]:
                print(f"    {path.name}: {line[:300]}", file=sys.stderr)


def passes(name: str, folder: Path) -> bool:
    began = time.monotonic()
    folder.mkdir()
    try:
        with two_hosts(folder) as hosts:
            passed, text = True, CHECKS[name](*hosts)
    except Exception as error:
        passed, text = False, str(error) if isinstance(error, Failure) else repr(error)
    seconds = time.monotonic() - began
    print(f"{'ok' if passed else 'FAILED':6} {name:19} {seconds:3.0f} s  {text}", flush=True)
    if not passed:
        show_logs(folder)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/check_cluster", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"by default all: {', '.join(CHECKS)}")
    names = list(dict.fromkeys(parser.parse_args().checks or CHECKS))
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]}; choose from {', '.join(CHECKS)}")
    if found := obstacles(names):
        parser.exit(2, "".join(f"check_cluster: {obstacle}\n" for obstacle in found))
    for ending in _ENDINGS:
        signal.signal(ending, leave)
    with tempfile.TemporaryDirectory(prefix="fq-cluster-") as folder:
        passed = [passes(name, Path(folder).resolve() / name) for name in names]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
