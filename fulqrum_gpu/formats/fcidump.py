"""Reading integrals from an FCIDUMP file or a NumPy archive."""

import io
import logging
import warnings
from typing import Any, TextIO

import numpy as np

from fulqrum_gpu.formats.fcidump_body import read_body
from fulqrum_gpu.formats.fcidump_fill import fill_constant, fill_eri, fill_h1, looks_eightfold
from fulqrum_gpu.formats.fcidump_header import read_header
from fulqrum_gpu.formats.fcidump_spins import Terms, split_terms
from fulqrum_gpu.formats.files import (
    ZIP_MAGIC,
    FilePath,
    LineError,
    as_text,
    numpy_errors,
    open_input,
    starts_with,
)
from fulqrum_gpu.model.checks import checked_norb, checked_symmetry
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import require_integrals_fit
from fulqrum_gpu.model.memory import require_host_bytes

_log = logging.getLogger("fulqrum_gpu")

_ARCHIVE_KEYS = ("h1", "eri", "constant", "nelec", "symmetry")


def read_fcidump(
    path: FilePath, *, nelec: Any = None, symmetry: int | None = None
) -> MolecularHamiltonian:
    """Read an FCIDUMP file, plain or compressed, or an .npz with `h1`, `eri` and `constant`.

    Args:
        path: the file. Its content, not its name, decides the format.
        nelec: (n_alpha, n_beta), in place of the file's. If neither is valid, the result's
            `nelec` is None.
        symmetry: 8 or 4, the permutations that each two-electron line stands for. None means 8,
            but refuses a file that shows signs of having only 4.

    Raises:
        ValueError: for any unreadable or unsupported file, with its name, the line and the cause.
    """
    if symmetry is not None:
        symmetry = checked_symmetry(symmetry)
    with open_input(path) as stream:
        if starts_with(stream, ZIP_MAGIC):
            return _read_archive(stream, nelec, symmetry)
        with as_text(stream) as text:
            return _read_text(text, path, nelec, symmetry)


def _read_text(
    text: TextIO, path: FilePath, nelec: Any, symmetry: int | None
) -> MolecularHamiltonian:
    header = read_header(text)
    fewest_orbitals = (header.norb + 1) // 2 if header.uhf and not header.iuhf else header.norb
    try:
        require_integrals_fit(checked_norb(fewest_orbitals), symmetry or 8)
    except ValueError as error:
        raise LineError(header.norb_line, f"NORB={header.norb}: {error}") from None
    terms = split_terms(read_body(text, header), header)
    norb = checked_norb(terms.norb)
    h1 = [fill_h1(entries, norb) for entries in terms.one]
    eri = [
        fill_eri(entries, norb, symmetry, same_spin=block != 1)
        for block, entries in enumerate(terms.two)
    ]
    constant = fill_constant(terms.core)
    _check_complete(terms, path)
    if symmetry == 4 and any(map(looks_eightfold, terms.two)):
        warnings.warn(
            f"{path} looks 8-fold; with symmetry 4, every (qp|rs) that it omits is taken as zero",
            stacklevel=3,
        )
    if nelec is None:
        nelec = header.nelec(norb)
        if nelec is None:
            _log.info("%s: NELEC and MS2 give no valid electron counts and are ignored", path)
    del terms  # The entries take three times the memory of the integrals.
    one, two = (h1[0], eri[0]) if len(h1) == 1 else (tuple(h1), tuple(eri))
    return MolecularHamiltonian(one, two, constant, nelec=nelec, symmetry=symmetry or 8)


def _check_complete(terms: Terms, path: FilePath) -> None:
    """Look for signs of a file cut at the end of a line. Writers end with h1 and the constant."""
    highest = max(
        entries.indices[:used].max(initial=0)
        for used, blocks in ((2, terms.one), (4, terms.two))
        for entries in blocks
    )
    if not len(terms.core):
        if not any(map(len, terms.one)):
            raise ValueError(
                "the file seems cut short: it has no one-electron integrals and no constant; "
                "if they are all zero, add the line '0.0 0 0 0 0'"
            )
        diagonals = [set(p[p == q].tolist()) for p, q in (h.indices[:2] for h in terms.one)]
        if any(diagonals) and not all(terms.norb in diagonal for diagonal in diagonals):
            warnings.warn(
                f"{path} may be cut short: it has no constant and no h1 for its last orbital",
                stacklevel=4,
            )
        _log.info("%s has no line '0 0 0 0', so the constant is zero", path)
    if highest < terms.norb:
        warnings.warn(
            f"{path} has no integrals beyond orbital {highest} of {terms.norb}; check NORB",
            stacklevel=4,
        )


def _read_archive(
    stream: io.BufferedReader, nelec: Any, symmetry: int | None
) -> MolecularHamiltonian:
    with numpy_errors():
        archive = np.load(stream, allow_pickle=False)
    with archive:
        names = set(archive.files)
        # A constant under another name would otherwise be lost without a word.
        needed = _ARCHIVE_KEYS[: 2 if names <= set(_ARCHIVE_KEYS) else 3]
        if missing := [name for name in needed if name not in names]:
            raise ValueError(
                f"the archive needs the arrays h1, eri and constant, but lacks "
                f"{' and '.join(missing)}; it has {sorted(names)}"
            )
        require_host_bytes(sum(item.file_size for item in archive.zip.infolist()), "the arrays")
        with numpy_errors():
            arrays = {name: np.asarray(archive[name]) for name in _ARCHIVE_KEYS if name in names}
    if symmetry is None:
        symmetry = arrays["symmetry"].tolist() if "symmetry" in arrays else 8
    return MolecularHamiltonian(
        arrays["h1"],
        arrays["eri"],
        arrays.get("constant", 0.0),
        nelec=arrays.get("nelec") if nelec is None else nelec,
        symmetry=symmetry,
    )
