"""Print saved states, or a file that solve --out wrote."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from fulqrum_gpu.api.result import Result, load_result
from fulqrum_gpu.cli import inputs, roots
from fulqrum_gpu.cli.beyond import Beyond
from fulqrum_gpu.cli.report import aligned, say
from fulqrum_gpu.formats.history import History
from fulqrum_gpu.formats.out import Arrays, read_out
from fulqrum_gpu.formats.states import SavedStates, as_folder, json_numbers
from fulqrum_gpu.log import log
from fulqrum_gpu.methods.outlook import Outlook
from fulqrum_gpu.model.words import int_from_words
from fulqrum_gpu.parallel.team import Communicator, Team

_MOST_DETERMINANTS = 1000  # finding n of them looks up n^2 amplitudes
_OCCUPATIONS_IN_A_LINE = 10
#: For each key of the table, its heading and its format.
_COLUMNS = {
    "energies": ("energy", ".10f"),
    "residual_norms": ("residual", ".2e"),
    "spin_square": ("S^2", "z.5f"),
    "irreps": ("irrep", "d"),
    "pt2": ("PT2", ".10f"),
    "pt2_errors": ("error", ".1e"),
    "extrapolated": ("extrapolated", ".10f"),
    "uncertainties": ("uncertainty", ".2e"),
}


class Determinant(NamedTuple):
    """`occupations` has 2, a, b or 0 for each orbital from the first; the bit strings end there."""

    amplitude: float
    occupations: str
    alpha: str
    beta: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a folder of --save or --checkpoint, or a file of --out")
    text = "leading determinants of each root (default: 10)"
    add("--count", type=inputs.positive, default=10, metavar="N", help=text)
    add("--json", action="store_true", help="print one JSON object")
    inputs.add_layout_arguments(parser)


def run(args: argparse.Namespace, comm: Communicator, team: Team) -> int:
    team.require_same_values({"PATH": args.path, "--count": args.count})
    if args.count > _MOST_DETERMINANTS:
        raise ValueError(f"--count may be at most {_MOST_DETERMINANTS}")
    saved = team.decided(lambda: os.path.isdir(as_folder(args.path)))
    arrays = _of_states(args, comm, team) if saved else {}
    if team.rank == 0:
        arrays = arrays or _of_file(args.path, args.count)
        say(_as_json(arrays, args.count) if args.json else _as_text(arrays, args.count, saved))
    return 0


def _of_file(path: str, count: int) -> Arrays:
    arrays = read_out(path)
    if "gamma_a" in arrays:  # an early file, which has only the lowest root's
        gamma = arrays.pop("gamma_a") + arrays.pop("gamma_b")
        arrays["natural_occupations"] = roots.natural_occupations(gamma)[None]
    kept = arrays["leading_amplitudes"].shape[1] if "leading_amplitudes" in arrays else 0
    if 0 < kept < min(count, arrays.get("dimension", 0)):
        log.warning("%s keeps only %d determinants of a root; saved states have all", path, kept)
    return arrays


def _of_states(args: argparse.Namespace, comm: Communicator, team: Team) -> Arrays:
    """Collective. The same arrays as of a file."""
    with load_result(args.path, **inputs.operator_options(args, comm)) as result:
        arrays = roots.summary(result, 0) | roots.leading(result, args.count)
        gammas = [result.rdms(root, spin_summed=True) for root in range(len(result.energies))]
    natural = map(roots.natural_occupations, cast(list[np.ndarray], gammas), result.spin_square)
    arrays["natural_occupations"] = np.array(list(natural))
    return arrays | team.decided(lambda: _of_selection(as_folder(args.path), result))


def _of_selection(folder: Path, result: Result) -> Arrays:
    """PT2 and the extrapolation, if the states are the checkpoint of a selected CI."""
    with SavedStates.pin(folder) as saved:
        if saved.selection is None:
            return {}
    if saved.summary.energies != result.energies.tolist():
        log.warning("%s has been written again meanwhile, so its PT2 is left out", folder)
        return {}
    steps = History.of_json(saved.selection).steps
    outlook = Outlook.of(steps, 0.0, result.residual_norms.max())
    rivals = np.full(len(steps[-1].rivals), np.nan)  # their states follow those of the roots
    return Beyond(pt2=[*steps[-1].pt2, *steps[-1].rivals]).arrays() | {
        "extrapolated": np.append(outlook.energies, rivals),
        "uncertainties": np.append(outlook.uncertainties, rivals),
    }


def _determinants(arrays: Arrays, root: int, count: int) -> list[Determinant]:
    """Largest first, without those of amplitude zero."""
    if "leading_amplitudes" not in arrays:
        return []
    norb, found = len(arrays["orbsym"]), []
    columns = (arrays[f"leading_{name}"][root, :count] for name in ("amplitudes", "alpha", "beta"))
    for amplitude, *strings in zip(*columns, strict=True):
        alpha, beta = map(int_from_words, strings)
        letters = ("0ab2"[(alpha >> p & 1) + 2 * (beta >> p & 1)] for p in range(norb))
        bits = f"{alpha:0{norb}b}", f"{beta:0{norb}b}"
        if abs(amplitude) > 0:
            found.append(Determinant(float(amplitude), "".join(letters), *bits))
    return found


def _as_json(arrays: Arrays, count: int) -> str:
    def plain(array: np.ndarray) -> object:
        if array.dtype.kind != "f":
            return array.tolist()
        return json_numbers(array) if array.ndim == 1 else list(map(json_numbers, array))

    report = {key: plain(array) for key, array in arrays.items() if not key.startswith("leading_")}
    if "leading_amplitudes" in arrays:
        report["leading_determinants"] = [
            [determinant._asdict() for determinant in _determinants(arrays, root, count)]
            for root in range(len(arrays["energies"]))
        ]
    return json.dumps(report)


def _as_text(arrays: Arrays, count: int, saved: bool) -> str:
    facts = ["converged" if arrays["converged"] else "NOT CONVERGED"]
    if saved:  # they know nothing of a run round their solve
        facts[0] += " as a solve"
    if "rotation" in arrays:
        facts.append("in optimised orbitals")
    if "dimension" in arrays:
        facts.append(f"{arrays['dimension'].item():,} determinants")
    if "version" in arrays:
        facts.append(f"written by fulqrum_gpu {arrays['version']}")
    lines = [_table(arrays), "; ".join(facts)]
    if "orbsym" in arrays:
        name = "orbsym, counted from 0" if saved else "orbsym"
        lines.append(f"{name}: {' '.join(map(str, arrays['orbsym']))}")
    if saved and arrays["orbsym"].any():
        lines.append("irreps count from 0 too; --irrep counts as the FCIDUMP does, mostly from 1")
    for root in range(len(arrays["energies"])):
        if details := _details(arrays, root, count):
            lines += ["", f"root {root}", *details]
    return "\n".join(lines)


def _table(arrays: Arrays) -> str:
    columns = [["root", *map(str, range(len(arrays["energies"])))]]
    for key, (heading, form) in _COLUMNS.items():
        if key in arrays:
            cells = (format(x, form) if math.isfinite(x) else "-" for x in arrays[key].tolist())
            columns.append([heading, *cells])
    return aligned(zip(*columns, strict=True), right=True)


def _details(arrays: Arrays, root: int, count: int) -> list[str]:
    lines = []
    if determinants := _determinants(arrays, root, count):
        rows = [(f"{amplitude: .6f}", *texts) for amplitude, *texts in determinants]
        lines.append(aligned([Determinant._fields, *rows]))
    natural = arrays.get("natural_occupations", np.empty(0))[root : root + 1].ravel()
    if len(natural) and np.isfinite(natural).all():
        cells = [f"{n:.5f}" for n in natural]
        starts = range(0, len(cells), _OCCUPATIONS_IN_A_LINE)
        lines.append("natural occupations")
        lines += [" " + " ".join(cells[i : i + _OCCUPATIONS_IN_A_LINE]) for i in starts]
    return lines
