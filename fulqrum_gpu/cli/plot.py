"""The picture that `--plot` draws."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fulqrum_gpu.api.selected_ci import Run
from fulqrum_gpu.formats.atomic import atomic_file
from fulqrum_gpu.methods.outlook import points_of
from fulqrum_gpu.methods.progress import Step

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
    from matplotlib.ticker import MaxNLocator

    if iterations and final is not None:
        ends = (
            Step(matvecs=final[0], root=n, value=np.nan, residual=r) for n, r in enumerate(final[1])
        )
        iterations = [*iterations, *ends]
    title = "Convergence" if iterations else "No iterations were needed"
    with _beside_occupancies(path, occupancies) as axes:
        for root in sorted({entry["root"] for entry in iterations}):
            points = [(e["matvecs"], e["residual"]) for e in iterations if e["root"] == root]
            axes.plot(*zip(*points, strict=True), marker=".", label=f"root {root}")
        axes.axhline(tol, color="grey", linestyle="--", label="tolerance")
        axes.set(title=title, xlabel="products", ylabel="residual norm", yscale="log")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def draw_cycles(
    path: str, energies: np.ndarray, occupancies: tuple[np.ndarray, np.ndarray]
) -> None:
    """The weighted energy of each cycle of an orbital optimisation."""
    from matplotlib.ticker import MaxNLocator

    with _beside_occupancies(path, occupancies) as axes:
        axes.plot(1e3 * (energies - energies[0]), marker=".", label=f"to {energies[-1]:.7f}")
        axes.set(title="Orbital optimisation", xlabel="cycle", ylabel="change of the energy / mHa")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def draw_extrapolation(path: str, run: Run, occupancies: tuple[np.ndarray, np.ndarray]) -> None:
    """E + PT2 of the last steps against PT2, each root relative to its own extrapolated energy."""
    with _beside_occupancies(path, occupancies) as axes:
        for root, (energy, uncertainty) in enumerate(
            zip(run.energies, run.uncertainties, strict=True)
        ):
            used = points_of(run.steps, root)
            x, y, errors = 1e3 * np.array([(-p.x, p.y - energy, p.x_error) for p in used]).T
            label = f"root {root}: {energy:.7f} ± {uncertainty:.1e}"
            colour = axes.errorbar(x, y, errors, fmt="o", label=label)[0].get_color()
            axes.plot([0, *x[:2]], [0, *y[:2]], "--", color=colour)
            axes.errorbar(0, 0, 1e3 * uncertainty, fmt="s", color=colour, capsize=4)
        axes.set(
            title="Extrapolation", xlabel="|PT2| / mHa", ylabel="(E + PT2 - extrapolated) / mHa"
        )


@contextmanager
def _beside_occupancies(path: str, occupancies: tuple[np.ndarray, np.ndarray]) -> Iterator["Axes"]:
    """The left half of a picture, which is written once that has been drawn."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    yield left
    orbitals = np.arange(len(occupancies[0]))
    right.bar(orbitals - 0.2, occupancies[0], 0.4, label="alpha")
    right.bar(orbitals + 0.2, occupancies[1], 0.4, label="beta")
    right.set(title="Occupancies of the lowest root", xlabel="orbital", ylabel="electrons")
    right.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (left, right):
        axes.legend()
    with atomic_file(path) as stream:
        figure.savefig(stream, format=Path(path).suffix[1:].lower(), dpi=120)
