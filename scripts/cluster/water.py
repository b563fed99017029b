"""The bundled molecule, and what its solves must show."""

import json
import re
from pathlib import Path

from cluster.hosts import ROOT, require

WATER = ROOT / "examples" / "water"
FCIDUMP, STRINGS = WATER / "fcidump.txt", WATER / "alpha.txt"
SOLVE = ("fulqrum-gpu", "solve", "--fcidump", FCIDUMP, "--alpha-dets", STRINGS)
#: Enough roots that the solve is still under way when a check disturbs it.
LONG = ("--nroots", 12)


def require_energy(energy: float) -> None:
    exact = float((WATER / "energy.txt").read_text())
    require(abs(energy - exact) < 1e-8, f"the energy is {energy:.10f}, and not {exact:.10f}")


def require_solved(line: str, ranks: int) -> dict:
    """Of the output of `--json`."""
    found = json.loads(line)
    require(found["converged"], "not converged")
    require(found["ranks"] == ranks, f"{found['ranks']} ranks, and not {ranks}")
    require_energy(found["energies"][0])
    return found


def require_healthy(report: str, ranks: int, launcher: str) -> str:
    """Of the output of `doctor`. Gives the library's name."""
    found = re.search(rf"MPI +ok +(Open MPI \S+),.* {ranks} rank.*started by {launcher}", report)
    require(found, f"doctor does not see {ranks} ranks of Open MPI, started by {launcher}")
    require(re.search("product +ok .*host_mpi", report), "doctor's product has failed")
    return found[1]


def residuals(log: str) -> list[float]:
    """The lowest root's, at each iteration."""
    return [float(text) for text in re.findall(r"^product .* root 0 .* residual (\S+)", log, re.M)]


def manifest(checkpoint: Path) -> dict:
    return json.loads((checkpoint / "manifest.json").read_text())


def require_resumed(before: str, after: str) -> str:
    """Of two logs. A solve that only said so would begin with the first one's residual."""
    require("resuming from" in after, "the solve did not resume")
    cold, warm = residuals(before)[0], residuals(after)[0]
    require(warm < cold / 10, f"it began at a residual of {warm:.0e}, and a cold one at {cold:.0e}")
    return f"began at a residual of {warm:.0e}, not {cold:.0e}"
