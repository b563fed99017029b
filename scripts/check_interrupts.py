#!/usr/bin/env python
"""Send SIGINT to one rank of a job at a random moment; every rank must be gone within 30 s.

The job is in turn the command, which must print no traceback, and a Python program, which must see
KeyboardInterrupt and nothing else. The moments begin once Python itself has started.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEEL_LAUNCHER = Path(sys.executable).parent / "mpiexec.gforker"
LIMIT_SECONDS = 30
SAY_PID = "os.write(1, b'%d\\n' % os.getpid())"
COMMAND = f"""
import os, sys
from fulqrum_gpu.cli.main import main
{SAY_PID}
sys.argv[1:] = "solve --fcidump fcidump.txt --alpha-dets alpha.txt --nroots 40 -r 1e-11".split() + [
    "--checkpoint", sys.argv[1], "--checkpoint-interval", "0", "--device", sys.argv[2]]
sys.exit(main())
"""
PROGRAM = f"""
import os, sys, traceback
def report(kind, *error):  # briefly and in one write, or the launcher mixes the ranks' lines
    frames = 0 if kind is KeyboardInterrupt else None
    os.write(2, "".join(traceback.format_exception(kind, *error, limit=frames)).encode())
sys.excepthook = report
from fulqrum_gpu import load_result, read_fcidump, read_strings, solve
{SAY_PID}
while True:
    for solver in ("auto", "davidson"):
        hamiltonian, strings = read_fcidump("fcidump.txt"), read_strings("alpha.txt")[:100]
        with solve(hamiltonian, strings, solver=solver, device=sys.argv[2]) as result:
            result.rdms(rank=2)
            result.save(sys.argv[1])
        load_result(sys.argv[1], device=sys.argv[2]).close()
"""


def interrupt(code: str, args: argparse.Namespace, rng: random.Random) -> tuple[float, str]:
    """The seconds until the last rank had closed its output, and what the job wrote."""
    launcher = str(WHEEL_LAUNCHER) if WHEEL_LAUNCHER.exists() else "mpirun"
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.Popen(
            [launcher, "-n", str(args.ranks), sys.executable, "-c", code, folder, args.device],
            cwd=ROOT / "examples" / "water",
            env=os.environ | {"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        pids = [int(job.stdout.readline()) for _ in range(args.ranks)]
        time.sleep(rng.uniform(0.01, args.within))
        began = time.monotonic()
        if job.poll() is not None:
            raise RuntimeError(f"the job ended before its interrupt:\n{job.communicate()[1]}")
        os.kill(rng.choice(pids), signal.SIGINT)
        try:
            errors = job.communicate(timeout=LIMIT_SECONDS)[1]
        except subprocess.TimeoutExpired:
            job.terminate()
            errors = job.communicate()[1]
        return time.monotonic() - began, errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--within", type=float, default=4.0, help="seconds after the start")
    parser.add_argument("--device", default="cpu")
    args, rng = parser.parse_args(), random.Random(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # children would inherit "ignore"
    times, faults = [], 0
    for run in range(args.runs):
        code = (COMMAND, PROGRAM)[run % 2]
        seconds, errors = interrupt(code, args, rng)
        times.append(seconds)
        raised = set(re.findall(r"^(\w+(?:Error|Interrupt|Exception))\b", errors, re.MULTILINE))
        expected = {"KeyboardInterrupt"} if code is PROGRAM else set()
        if seconds >= LIMIT_SECONDS or raised != expected or "fulqrum-gpu: error" in errors:
            faults += 1
            print(f"run {run}: {seconds:.1f} s, {raised}\n{errors[-2000:]}", flush=True)
    print(f"{faults} of {args.runs} interrupts on {args.ranks} ranks went wrong; the job ", end="")
    print(
        f"ended after {sorted(times)[len(times) // 2]:.1f} s (median), at most {max(times):.1f} s"
    )
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
