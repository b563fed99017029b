"""The picture that `--plot` draws."""

import importlib.util
from pathlib import Path

import numpy as np

from fulqrum_gpu.formats.atomic import atomic_file
from fulqrum_gpu.methods.progress import Step

_FORMATS = (".png", ".pdf", ".svg")


def check(path: str) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise ValueError(f"--plot writes {', '.join(_FORMATS)} files, not {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: install it, or the plot extra")


def draw(
    path: str,
    iterations: list[Step],
    tol: float,
    occupancies: tuple[np.ndarray, np.ndarray],
    final: tuple[int, np.ndarray] | None = None,
) -> None:
    """`final` is the result's products and residual norms; the iterations stop short of them."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    if iterations and final is not None:
        ends = (
            Step(matvecs=final[0], root=n, value=np.nan, residual=r) for n, r in enumerate(final[1])
        )
        iterations = [*iterations, *ends]
    for root in sorted({entry["root"] for entry in iterations}):
        points = [(e["matvecs"], e["residual"]) for e in iterations if e["root"] == root]
        left.plot(*zip(*points, strict=True), marker=".", label=f"root {root}")
    left.axhline(tol, color="grey", linestyle="--", label="tolerance")
    title = "Convergence" if iterations else "No iterations were needed"
    left.set(title=title, xlabel="products", ylabel="residual norm", yscale="log")
    orbitals = np.arange(len(occupancies[0]))
    right.bar(orbitals - 0.2, occupancies[0], 0.4, label="alpha")
    right.bar(orbitals + 0.2, occupancies[1], 0.4, label="beta")
    right.set(title="Occupancies of the lowest root", xlabel="orbital", ylabel="electrons")
    for axes in (left, right):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    with atomic_file(path) as stream:
        figure.savefig(stream, format=Path(path).suffix[1:].lower(), dpi=120)
