"""Reading integrals from a NumPy archive."""

import io
import re
import warnings
from typing import Any

import numpy as np

from fulqrum_gpu.formats.files import FilePath, numpy_errors
from fulqrum_gpu.model.checks import is_integer
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.memory import require_host_bytes

_KEYS = ("h1", "eri", "constant", "nelec", "ms2", "symmetry")
_ABOUT_ELECTRONS = re.compile(r"elec|spin|mult|^(ms2?|sz|n_?(a|b|alpha|beta))$", re.I)


def read_archive(
    stream: io.BufferedReader, path: FilePath, nelec: Any, symmetry: int | None
) -> MolecularHamiltonian:
    """`nelec` and `symmetry`, unless None, take the place of the archive's."""
    with numpy_errors():
        archive = np.load(stream, allow_pickle=False)
    with archive:
        names = set(archive.files)
        # A constant under another name would otherwise be lost.
        needed = _KEYS[: 2 if names <= set(_KEYS) else 3]
        if missing := [name for name in needed if name not in names]:
            raise ValueError(
                f"the archive needs the arrays h1, eri and constant, but lacks "
                f"{' and '.join(missing)}; it has {sorted(names)}"
            )
        require_host_bytes(sum(item.file_size for item in archive.zip.infolist()), "the arrays")
        with numpy_errors():
            arrays = {name: np.asarray(archive[name]) for name in _KEYS if name in names}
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
