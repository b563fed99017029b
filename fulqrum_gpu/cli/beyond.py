"""What `solve` does beyond one subspace: --pt2 and --select, with their tables."""

import argparse
import math
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from fulqrum_gpu.api.selected_ci import Run
from fulqrum_gpu.cli.orbitals import Rotated
from fulqrum_gpu.cli.report import say
from fulqrum_gpu.formats.history import Step
from fulqrum_gpu.formats.states import json_numbers
from fulqrum_gpu.methods.outlook import Outlook
from fulqrum_gpu.methods.selection import Aim
from fulqrum_gpu.model.second_order import SecondOrder

_ERROR, _ACCURACY = 1e-4, 1e-3
_SUMS = {
    "pt2": "correction",
    "pt2_errors": "correction_error",
    "variances": "variance",
    "variance_errors": "variance_error",
}
_STEP_ROW = "{:>4} {:>8} {:>8} {:>4} {:>16} {:>12} {:>8} {:>16} {:>11} {:>8}"
_PT2_ROW = "{:>4} {:>14} {:>8} {:>18} {:>13} {:>8}"


def _hartree(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected hartree, a number of at least 0, not {text!r}")


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 0, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("beyond the subspace").add_argument
    text = (
        f"each root's PT2 correction and variance, to this error (default: {_ERROR:g}; 0 is exact)"
    )
    add("--pt2", type=_hartree, nargs="?", const=_ERROR, metavar="ERROR", help=text)
    add("--select", action="store_true", help="grow the strings, and extrapolate to full CI")
    text = f"the uncertainty at which --select stops (default: {_ACCURACY:g})"
    add("--accuracy", type=float, metavar="E", help=text)
    add("--seed", type=_seed, metavar="N", help="of the sampling in PT2 (default: 0)")


def aim_from(args: argparse.Namespace) -> Aim:
    """Of --select; its seed is also that of --pt2."""
    if args.seed is not None and not args.select and args.pt2 is None:
        raise ValueError("--seed applies only to --pt2 and --select")
    if args.accuracy is not None and not args.select:
        raise ValueError("--accuracy applies only to --select; --pt2 takes its own error")
    accuracy = _ACCURACY if args.accuracy is None else args.accuracy
    return Aim(accuracy, args.max_strings, args.seed or 0)


def print_step(steps: list[Step], outlook: Outlook) -> None:
    """The last step's rows of the table."""
    if len(steps) == 1:
        names = "energy", "PT2", "error", "extrapolated", "uncertainty", "seconds"
        say(_STEP_ROW.format("step", "alpha", "beta", "root", *names))
    step = steps[-1]
    for root, sums in enumerate(step.pt2):
        found = f"{sums.energy:.8f}", f"{sums.correction:.8f}", f"{sums.correction_error:.1e}"
        ends = f"{outlook.energies[root]:.8f}", f"{outlook.uncertainties[root]:.1e}"
        sizes = step.n_alpha, step.n_beta
        say(_STEP_ROW.format(len(steps), *sizes, root, *found, *ends, f"{step.seconds:.2f}"))


def _by_name(roots: list[SecondOrder]) -> dict[str, list[float]]:
    return {key: [getattr(sums, name) for sums in roots] for key, name in _SUMS.items()}


@dataclass
class Beyond:
    """What the two flags and --optimize-orbitals have found; nothing without them."""

    run: Run | None = None
    pt2: list[SecondOrder] = field(default_factory=list)
    orbitals: Rotated | None = None

    @property
    def converged(self) -> bool | None:
        """Whether the run round the solves has; None where there is only a solve."""
        run = self.run or self.orbitals
        return None if run is None else run.converged

    def arrays(self) -> dict[str, np.ndarray]:
        """For --out."""
        found = {key: np.array(values) for key, values in _by_name(self.pt2).items() if values}
        if self.run is not None:
            found |= {"extrapolated": self.run.energies, "uncertainties": self.run.uncertainties}
        if self.orbitals is not None:
            found |= self.orbitals.arrays()
        if self.converged is not None:
            found |= {"converged": np.array(self.converged)}
        return found

    def as_json(self) -> dict[str, object]:
        """The further keys of --json."""
        found: dict[str, object] = {
            key: json_numbers(array) if array.ndim else array.item()
            for key, array in self.arrays().items()
            if array.ndim < 2
        }
        if self.run is not None:
            found["steps"] = [
                {"n_alpha": step.n_alpha, "n_beta": step.n_beta, "seconds": step.seconds}
                | {"energies": [sums.energy for sums in step.pt2], **_by_name(step.pt2)}
                for step in self.run.steps
            ]
        return found

    def as_text(self) -> str:
        """What follows the table of the solve."""
        lines = []
        if self.pt2:
            lines += [
                "",
                _PT2_ROW.format("root", "PT2", "error", "energy + PT2", "variance", "error"),
            ]
        for root, sums in enumerate(self.pt2):
            correction = f"{sums.correction:.10f}", f"{sums.correction_error:.1e}"
            variance = f"{sums.variance:.6e}", f"{sums.variance_error:.1e}"
            total = f"{sums.energy + sums.correction:.10f}"
            lines.append(_PT2_ROW.format(root, *correction, total, *variance))
        if self.run is not None:
            lines += ["", f"{'root':>4} {'extrapolated':>18} {'uncertainty':>12}"]
            rows = enumerate(zip(self.run.energies, self.run.uncertainties, strict=True))
            lines += [f"{root:>4} {energy:>18.10f} {u:>12.2e}" for root, (energy, u) in rows]
            verdict = "accuracy reached" if self.run.converged else "ACCURACY NOT REACHED"
            lines.append(f"{verdict} after {len(self.run.steps)} step(s)")
        elif self.orbitals is not None:
            verdict = "orbitals converged" if self.converged else "ORBITALS NOT CONVERGED"
            lines.append(f"{verdict} after {len(self.orbitals.energies) - 1} cycle(s)")
        return "\n".join(lines)
