"""Finding, compiling and launching the kernels of kernels/*.cu."""

import functools
import operator
import re
from pathlib import Path
from typing import NamedTuple

from fulqrum_gpu.tables.mixed import WINDOW

#: The value of MMA_FORM and the least compute capability of each form.
FORMS = {"sm90": (90, 90), "sm80": (80, 80), "fma": (0, 60)}
#: The value of SHORT_FORM of each form of the cheap product, which is its least compute capability.
SHORT_FORMS = {"sm90": 90, "sm80": 80, "sm75": 75}
#: The files that a solve needs beside mixed.cu, each with one of its kernels.
SOLVER_KERNELS = {
    "same_spin": "same_spin",
    "diagonal": "precondition",
    "vectors": "dots",
    "move": "move",
    "spin": "spin_flips",
}
SHORT_KERNELS = {"short_same_spin": "short_same_spin", "short_vectors": "short_sum"}
_GRID_Y = 65535


class MixedVariant(NamedTuple):
    """An item's most links, and the threads that an SM's registers then allow."""

    links: int
    threads: int
    windows: bool = False  # whether a source row is longer than one window


NARROW, WIDE = MixedVariant(40, 640), MixedVariant(80, 512)


class ShortVariant(NamedTuple):
    """A bundle's rows, the most groups of 8 links of each, and the threads of an SM."""

    rows: int
    groups: int
    threads: int
    windows: bool = False


SHORT_NARROW, SHORT_WIDE = ShortVariant(4, 5, 640), ShortVariant(2, 10, 768)
Variant = MixedVariant | ShortVariant | None


@functools.cache
def kernel_folder() -> Path:
    """Inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    for folder in (package / "kernels", package.parent / "kernels"):
        if (folder / "common.cuh").exists():
            return folder
    raise RuntimeError(f"the CUDA sources are missing from {package}; install the package again")


def mixed_variant(form: str, links: int, columns: int) -> MixedVariant:
    """For items of up to so many links. Only tensor cores are fast enough to notice windows."""
    variant = NARROW if links <= NARROW.links else WIDE
    return variant._replace(windows=columns > WINDOW or form == "fma")


def compilation_units(form: str = "sm90") -> list[tuple[str, Variant]]:
    """All that is ever compiled in FP64 for one card, whatever the problem."""
    files = sorted(path.stem for path in kernel_folder().glob("*.cu") if not _is_short(path.stem))
    mixed = {mixed_variant(form, v.links, n) for v in (NARROW, WIDE) for n in (0, WINDOW + 1)}
    return [(f, v) for f in files for v in (sorted(mixed) if f == "mixed" else [None])]


def short_units() -> list[tuple[str, Variant]]:
    """The same for cheap products."""
    files = sorted(path.stem for path in kernel_folder().glob("*.cu") if _is_short(path.stem))
    mixed = [v._replace(windows=w) for v in (SHORT_NARROW, SHORT_WIDE) for w in (False, True)]
    return [(f, v) for f in files for v in (mixed if f == "short_mixed" else [None])]


def _is_short(file: str) -> bool:
    return file.startswith("short_")


def source_text(file: str, form: str, variant: Variant = None) -> str:
    """One self-contained text, so that CuPy's disk cache notices any change to it."""
    names = ["common.cuh"]
    if _is_short(file):
        prefix, macros = "SHORT", {"MMA_FORM": 0, "SHORT_FORM": SHORT_FORMS[form]}
        names.append("short.cuh")
    else:
        prefix, macros = "MIXED", {"MMA_FORM": FORMS[form][0]}
    if file.endswith("move"):
        names.append("rectangles.cuh")
    for name, value in variant._asdict().items() if variant else ():
        macros[f"{prefix}_{name.upper()}"] = int(value)
    parts = [f"#define {name} {value}" for name, value in macros.items()]
    for name in (*names, f"{file}.cu"):
        parts += [f'#line 1 "{name}"', (kernel_folder() / name).read_text()]
    return "\n".join(parts)


def best_form(capability: int) -> str:
    """Only the x.0 cards of Ampere, Hopper and Blackwell have fast FP64 tensor cores."""
    return {80: "sm80", 90: "sm90", 100: "sm90"}.get(capability, "fma")


def short_form(capability: int, kernels: str) -> str | None:
    """The best that the card has, or the counterpart of the FP64 form that was asked for."""
    most = {"sm80": 80, "fma": 75}.get(kernels, capability)
    return next((form for form, n in SHORT_FORMS.items() if n <= min(most, capability)), None)


def parameter_names(source: str, name: str) -> list[str]:
    """The parameters of a kernel, as its source lists them."""
    listed = re.search(rf"__global__ void\s(?:__launch_bounds__\(.*\)\s)?{name}\(([^)]*)\)", source)
    assert listed is not None, name
    return re.findall(r"(\w+)\s*(?:,|$)", listed[1])


class Kernel:
    """A kernel that takes its arguments by their names in its source.

    It is compiled for the current GPU, or fetched from CuPy's cache, which is written atomically.
    """

    def __init__(self, source: str, name: str) -> None:
        import cupy

        self._function = cupy.RawModule(code=source, options=("--std=c++17",)).get_function(name)
        self._in_order = operator.itemgetter(*parameter_names(source, name))
        self._shared = 0

    def allow_shared(self, n_bytes: int) -> None:
        """Let launches take this much dynamic shared memory."""
        if n_bytes != self._shared:
            self._function.max_dynamic_shared_size_bytes = n_bytes
            self._shared = n_bytes

    def launch(
        self, grid: tuple[int, int], block: tuple[int, ...], shared: int = 0, /, **arguments: object
    ) -> None:
        """Launch as often as the grid's height needs; a kernel's `y0` is filled in here."""
        for y0 in range(0, grid[1] if grid[0] else 0, _GRID_Y):
            arguments["y0"] = y0
            values = self._in_order(arguments)
            self._function((grid[0], min(_GRID_Y, grid[1] - y0)), block, values, shared_mem=shared)


@functools.cache
def load_kernel(gpu: int, form: str, file: str, name: str, variant: Variant = None) -> Kernel:
    """The kernel on `gpu`, which must be the current one."""
    return Kernel(source_text(file, form, variant), name)
