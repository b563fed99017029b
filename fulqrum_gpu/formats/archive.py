"""Reading integrals from a NumPy archive."""

import io
import re
import warnings
import zipfile
from typing import Any

import numpy as np

from fulqrum_gpu.formats import npy
from fulqrum_gpu.formats.files import FilePath, is_compressed
from fulqrum_gpu.formats.limits import Limit
from fulqrum_gpu.model.checks import MAX_ORBITALS, checked_norb, is_integer
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian

EXPANDED_BYTES = Limit("bytes in an archive that is compressed as a whole", 7 << 30)
_SMALL_ARRAY = 16
_KEYS = ("h1", "eri", "constant", "nelec", "ms2", "symmetry")
_ABOUT_ELECTRONS = re.compile(r"elec|spin|mult|^(ms2?|sz|n_?(a|b|alpha|beta))$", re.I)


def read_archive(
    stream: io.BufferedReader, path: FilePath, nelec: Any, symmetry: int | None
) -> MolecularHamiltonian:
    """`nelec` and `symmetry`, unless None, take the place of the archive's."""
    if is_compressed(stream):
        # A zip file is read from its end, however far that is.
        EXPANDED_BYTES.require(stream.seek(EXPANDED_BYTES.base + 1))
    with npy.numpy_errors():
        archive = zipfile.ZipFile(stream)
    with archive:
        members = {item.filename.removesuffix(".npy"): item for item in archive.infolist()}
        names = set(members)
        # A constant under another name would otherwise be lost.
        needed = _KEYS[: 2 if names <= set(_KEYS) else 3]
        if missing := [name for name in needed if name not in names]:
            raise ValueError(
                f"the archive needs the arrays h1, eri and constant, but lacks "
                f"{' and '.join(missing)}; it has {sorted(names)}"
            )
        arrays = {"h1": read_member(archive, members["h1"], 2 * MAX_ORBITALS**2)}
        norb = checked_norb(max(arrays["h1"].shape[-1:], default=1))
        arrays["eri"] = read_member(archive, members["eri"], 3 * max(norb, 2) ** 4)
        for name in names.intersection(_KEYS[2:]):
            arrays[name] = read_member(archive, members[name], _SMALL_ARRAY)
    if "constant" not in arrays:
        warnings.warn(
            f"{path} has no array 'constant', so energies lack the core and nuclear energy; "
            "save constant=0.0 if that is meant",
            stacklevel=3,
        )
    if nelec is None:
        nelec = _electron_counts(arrays)
        if unread := sorted(filter(_ABOUT_ELECTRONS.search, names - set(_KEYS))):
            warnings.warn(
                f"{path}: electron counts are read from nelec and ms2, not from {unread}",
                stacklevel=3,
            )
    if symmetry is None:
        symmetry = arrays["symmetry"].tolist() if "symmetry" in arrays else 8
    return MolecularHamiltonian(
        arrays["h1"], arrays["eri"], arrays.get("constant", 0.0), nelec=nelec, symmetry=symmetry
    )


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, most: int) -> npy.Array:
    """Read an array of at most `most` numbers."""
    # zipfile expands the other methods without any bound, whatever size the archive states.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(
            f"{member.filename} is compressed by a method that NumPy does not write; "
            "save the archive with np.savez or np.savez_compressed"
        )
    with npy.numpy_errors():
        stream = archive.open(member)
    with stream:
        header = npy.read_array_header(stream)
        Limit(f"numbers in {member.filename}, of shape {header.shape}", most).require(header.size)
        if header.size > _SMALL_ARRAY and header.dtype.kind not in "iufc":
            raise ValueError(f"{member.filename} must hold real numbers, not {header.dtype}")
        return npy.read_array_data(stream, header)


def _electron_counts(arrays: dict[str, np.ndarray]) -> Any:
    if "ms2" not in arrays:
        return arrays.get("nelec")
    nelec, ms2 = arrays["nelec"].tolist() if "nelec" in arrays else None, arrays["ms2"].tolist()
    if is_integer(ms2):
        if is_integer(nelec) and (nelec + ms2) % 2 == 0:
            return (nelec + ms2) // 2, (nelec - ms2) // 2
        if isinstance(nelec, list) and nelec and is_integer(nelec[-1]):
            if nelec == [nelec[-1] + ms2, nelec[-1]]:
                return nelec
        elif nelec is None and ms2 == 0:
            return None
    raise ValueError(
        f"ms2={ms2}, which is n_alpha - n_beta, does not fit nelec={nelec}; save "
        "nelec=(n_alpha, n_beta) alone, or pass it (--nelec NA,NB)"
    )
