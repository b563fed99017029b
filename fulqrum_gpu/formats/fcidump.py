"""Reading integrals from an FCIDUMP file or a NumPy archive."""

import logging
import warnings
from typing import Any, TextIO

from fulqrum_gpu.formats.archive import read_archive
from fulqrum_gpu.formats.fcidump_body import read_body
from fulqrum_gpu.formats.fcidump_fill import fill_constant, fill_integrals, looks_eightfold
from fulqrum_gpu.formats.fcidump_header import Header, read_header
from fulqrum_gpu.formats.fcidump_spins import Terms, split_terms
from fulqrum_gpu.formats.files import (
    ZIP_MAGIC,
    FilePath,
    LineError,
    as_text,
    open_input,
    starts_with,
)
from fulqrum_gpu.formats.restricted import restricted_if_alike
from fulqrum_gpu.formats.spin_orbitals import (
    check_spatial_archive,
    check_spatial_file,
)
from fulqrum_gpu.model.checks import checked_norb, checked_symmetry
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import require_integrals_fit

_log = logging.getLogger("fulqrum_gpu")


def read_fcidump(
    path: FilePath, *, nelec: Any = None, symmetry: int | None = None
) -> MolecularHamiltonian:
    """Read an FCIDUMP file, plain or compressed, or an .npz with `h1`, `eri` and `constant`.

    Args:
        path: the file. Its content, not its name, decides the format.
        nelec: (n_alpha, n_beta), in place of the file's. If neither is valid, the result's
            `nelec` is None, and strings must still add up to a possible NELEC.
        symmetry: 8 or 4, the permutations that each two-electron line stands for. None means 4
            with PERMSYM=4 in the header; else 8, but refuses a file that shows signs of only 4.

    Raises:
        ValueError: for any unreadable or unsupported file, with its name, the line and the cause.
    """
    if symmetry is not None:
        symmetry = checked_symmetry(symmetry)
    with open_input(path) as stream:
        if starts_with(stream, ZIP_MAGIC):
            hamiltonian = read_archive(stream, path, nelec, symmetry)
            check_spatial_archive(hamiltonian, path)
            return hamiltonian
        with as_text(stream) as text:
            return _read_text(text, path, nelec, symmetry)


def _read_text(
    text: TextIO, path: FilePath, nelec: Any, symmetry: int | None
) -> MolecularHamiltonian:
    header = read_header(text)
    if header.fourfold:
        if symmetry == 8:
            raise ValueError("the header has PERMSYM=4, which contradicts symmetry 8 (--symmetry)")
        symmetry = 4
    marked = header.uhf or (header.general and header.fits_spin_orbitals)
    fewest_orbitals = (header.norb + 1) // 2 if marked and not header.iuhf else header.norb
    _require_room(fewest_orbitals, header, symmetry)
    terms = split_terms(read_body(text, header), header, path)
    norb, interleaved = terms.norb, terms.interleaved
    _require_room(norb, header, symmetry)
    h1, eri, rounding = fill_integrals(terms, symmetry)
    constant = fill_constant(terms.core)
    _check_complete(terms, path)
    if symmetry == 4 and not header.fourfold and any(map(looks_eightfold, terms.two)):
        warnings.warn(
            f"{path} looks 8-fold; with symmetry 4, every (qp|rs) that it omits is taken as zero",
            stacklevel=3,
        )
    if nelec is None:
        nelec = header.nelec(norb)
    del terms  # The entries take three times the memory of the integrals.
    one, two = (h1[0], eri[0]) if len(h1) == 1 else (tuple(h1), tuple(eri))
    hamiltonian = MolecularHamiltonian(one, two, constant, nelec=nelec, symmetry=symmetry or 8)
    if len(h1) == 1:
        check_spatial_file(hamiltonian, header, path)
    elif rounding.gap or (norb < header.norb and not header.uhf):
        # Other unrestricted files are taken to the letter: saved states are matched by the digest.
        hamiltonian = restricted_if_alike(hamiltonian, rounding)
    if norb < header.norb:
        order = "alternating" if interleaved else "in halves"
        _log.info("%s: NORB=%d was read as spin orbitals, %s", path, header.norb, order)
    rounding.report(f"{path}: ", stacklevel=3)
    hamiltonian = hamiltonian._with_file_orbsym(_spatial_orbsym(header, norb, interleaved))
    return _without_counts(hamiltonian, header, path) if nelec is None else hamiltonian


def _require_room(norb: int, header: Header, symmetry: int | None) -> None:
    try:
        require_integrals_fit(checked_norb(norb), symmetry or 8)
    except ValueError as error:
        raise LineError(header.norb_line, f"NORB={header.norb}: {error}") from None


def _spatial_orbsym(header: Header, norb: int, interleaved: bool | None) -> tuple[int, ...] | None:
    """Where NORB counts spin orbitals, the two spins must have the same labels."""
    labels = header.orbsym
    if labels is None or len(labels) == norb:
        return labels
    alpha, beta = (labels[::2], labels[1::2]) if interleaved else (labels[:norb], labels[norb:])
    return alpha if alpha == beta else None


def _without_counts(
    hamiltonian: MolecularHamiltonian, header: Header, path: FilePath
) -> MolecularHamiltonian:
    """Keep what a header that gives no valid (n_alpha, n_beta) does say."""
    advice = "the electron counts must come from the strings or from nelec (--nelec NA,NB)"
    if header.spin_key:
        warnings.warn(f"{path}: {header.spin_key} is not read, only MS2; {advice}", stacklevel=4)
    _log.info("%s: NELEC and MS2 give no valid electron counts; %s", path, advice)
    if not header.electrons:
        return hamiltonian
    if 0 < header.electrons <= 2 * hamiltonian.norb:
        return hamiltonian._with_electrons(header.electrons)
    warnings.warn(
        f"{path}: NELEC={header.electrons} does not fit {hamiltonian.norb} orbitals; {advice}",
        stacklevel=4,
    )
    return hamiltonian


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
