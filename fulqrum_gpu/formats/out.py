"""The file of `solve --out`: a NumPy archive, which only gains keys. docs/formats.md defines it."""

import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from fulqrum_gpu.formats import npy
from fulqrum_gpu.formats.archive import read_member
from fulqrum_gpu.formats.atomic import atomic_file
from fulqrum_gpu.formats.files import ZIP_MAGIC, FilePath, is_compressed, open_input, starts_with
from fulqrum_gpu.formats.limits import Limit
from fulqrum_gpu.model.checks import MAX_ORBITALS

VERSION = 1
#: The determinants that are kept of each root.
LEADING = 100

Arrays = dict[str, np.ndarray]
Add = Callable[[Mapping[str, np.ndarray]], None]

_FOREIGN = "it is neither a folder of saved states nor a file that `solve --out` wrote"
_LONGEST = {"roots": 1 << 14, "orbitals": MAX_ORBITALS, "determinants": LEADING, "words": 2}
_MEMBER_BYTES = Limit("bytes in one array", 1 << 26)
_BY_ROOT = (
    *("energies", "residual_norms", "spin_square"),
    *("pt2", "pt2_errors", "variances", "variance_errors", "extrapolated", "uncertainties"),
)
#: What `read_out` gives: NumPy's kind of each array, and its axes.
_FORMS: dict[str, tuple[str, tuple[str, ...]]] = {
    **dict.fromkeys(_BY_ROOT, ("f", ("roots",))),
    "converged": ("b", ()),
    "irreps": ("i", ("roots",)),
    "orbsym": ("i", ("orbitals",)),
    "dimension": ("i", ()),
    "version": ("U", ()),
    "rotation": ("f", ("orbitals", "orbitals")),
    "natural_occupations": ("f", ("roots", "orbitals")),
    "leading_amplitudes": ("f", ("roots", "determinants")),
    "leading_alpha": ("u", ("roots", "determinants", "words")),
    "leading_beta": ("u", ("roots", "determinants", "words")),
}
_ONE_PARTICLE = dict.fromkeys(("gamma_a", "gamma_b"), ("f", ("orbitals", "orbitals")))


def rdm_key(name: str, root: int) -> str:
    """Such as G_ab for the lowest root, and G_ab_1 for the next."""
    return f"{name}_{root}" if root else name


@contextmanager
def writing_out(path: FilePath) -> Iterator[Add]:
    """Give a function that appends arrays, so that they need not be in memory all at once."""
    with atomic_file(path) as stream, zipfile.ZipFile(stream, "w") as archive:

        def add(arrays: Mapping[str, np.ndarray]) -> None:
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

        add({"format_version": np.array(VERSION)})
        yield add


def read_out(path: FilePath) -> Arrays:
    """The small arrays that the file has, with shapes that fit each other.

    The lowest root's one-particle RDMs are among them only if it lacks `natural_occupations`.
    """
    if os.path.exists(full := os.path.expanduser(path)) and not os.path.isfile(full):
        raise ValueError(f"{os.fspath(path)}: {_FOREIGN}")  # opening a pipe could wait for ever
    with open_input(path) as stream:
        if not starts_with(stream, ZIP_MAGIC):
            raise ValueError(_FOREIGN)
        if is_compressed(stream):
            raise ValueError("the archive is compressed as a whole; unpack it first")
        with npy.numpy_errors():
            archive = zipfile.ZipFile(stream)
        with archive:
            return _checked_arrays(archive)


def _checked_arrays(archive: zipfile.ZipFile) -> Arrays:
    members = {item.filename.removesuffix(".npy"): item for item in archive.infolist()}
    lengths = {"words": 2}

    def read(key: str, kind: str, axes: tuple[str, ...]) -> np.ndarray:
        if key not in members:
            raise ValueError(f"{_FOREIGN}: it has no array {key!r}")
        most = int(np.prod([_LONGEST[axis] for axis in axes]))
        _MEMBER_BYTES.require(members[key].file_size)
        array = read_member(archive, members[key], most)
        fits = array.ndim == len(axes) and all(
            0 < lengths.setdefault(axis, n) == n <= _LONGEST[axis]
            for axis, n in zip(axes, array.shape, strict=True)
        )
        if array.dtype.kind != kind or not fits:
            raise ValueError(f"{_FOREIGN}: its {key!r} is {array.dtype} of shape {array.shape}")
        return array

    if (version := read("format_version", "i", ())) != VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads version {VERSION}; "
            "upgrade fulqrum_gpu"
        )
    forms = _FORMS if "natural_occupations" in members else _FORMS | _ONE_PARTICLE
    wanted = {"energies", "converged", *members}
    if any(key.startswith("leading_") for key in wanted & forms.keys()):
        wanted |= {"leading_amplitudes", "leading_alpha", "leading_beta", "orbsym"}
    if wanted & _ONE_PARTICLE.keys():
        wanted |= _ONE_PARTICLE.keys()
    return {key: read(key, *form) for key, form in forms.items() if key in wanted}
