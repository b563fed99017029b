#!/usr/bin/env python
"""Kill checkpointing solves of the bundled molecule at random moments, and resume each.

The resumed run has another rank count, and must reach the energies of an undisturbed run.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEEL_LAUNCHER = Path(sys.executable).parent / "mpiexec.gforker"
SOLVERS = (
    ["--solver", "primme"],
    ["--solver", "davidson", "--precision", "double"],
    ["--precision", "mixed"],
)


def command(ranks: int, *flags: str) -> list[str]:
    launcher = str(WHEEL_LAUNCHER) if WHEEL_LAUNCHER.exists() else "mpirun"
    program = [sys.executable, str(ROOT / "scripts" / "run_solve.py"), "--nroots", "3", "--json"]
    return [launcher, "-n", str(ranks), *program, *flags]


def finish(ranks: int, *flags: str) -> tuple[list[float], str]:
    done = subprocess.run(command(ranks, *flags), capture_output=True, text=True, check=True)
    return json.loads(done.stdout)["energies"], done.stderr


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs, rng = parser.parse_args().runs, random.Random(0)
    expected, _ = finish(1)
    errors, resumed = [], 0
    for run in range(runs):
        folder = tempfile.mkdtemp()
        first, second = rng.sample([1, 2, 3, 4], 2)
        flags = ["--checkpoint", folder, *SOLVERS[run % len(SOLVERS)]]
        words = command(first, *flags, "--checkpoint-interval", "0")
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as job:
            for _ in zip(range(rng.randrange(5, 45)), job.stderr, strict=False):
                pass
            time.sleep(rng.uniform(0, 0.1))
            # The newest process that names the folder is a rank; the launcher ends the others.
            subprocess.run(["pkill", "-KILL", "--newest", "--full", folder], check=True)
            job.communicate(timeout=30)
        energies, progress = finish(second, *flags)
        errors.append(max(abs(a - b) for a, b in zip(energies, expected, strict=True)))
        resumed += "resuming" in progress
        shutil.rmtree(folder)
    print(f"{runs} runs killed, {resumed} after their first checkpoint; ", end="")
    print(f"largest error {max(errors):.1e}")
    return int(max(errors) > 1e-8)


if __name__ == "__main__":
    sys.exit(main())
