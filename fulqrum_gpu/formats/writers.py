"""Writing integrals and half strings, in forms that the readers give back digit for digit."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from fulqrum_gpu.formats.atomic import atomic_file, require_writable
from fulqrum_gpu.formats.files import FilePath
from fulqrum_gpu.formats.fulqrum import as_hamiltonian
from fulqrum_gpu.model.checks import checked_nelec, checked_norb
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.integrals import Floats
from fulqrum_gpu.model.strings import StringSet, as_string_set
from fulqrum_gpu.model.words import (
    WORD_BITS,
    Words,
    common_electron_count,
    digits_of,
    to_ints,
    to_words,
)

_ENDING = re.compile(r"(?:\.(bin|npy|npz))?(?:\.(gz|xz|bz2|zst))?\Z", re.I)
_STRINGS_AT_ONCE = 1 << 16
_END_OF_BLOCK = "0.0 0 0 0 0\n"

_Electrons = tuple[int, int] | None


def write_strings(path: FilePath, strings: object, norb: int) -> None:
    """Write one spin's half strings for `read_strings`, in their order and with any repeats.

    They are taken in any form that `solve` takes. The file has one a line, orbital 0 rightmost,
    unless its name ends in .npy or .bin. A further .gz, .xz, .bz2 or .zst compresses it.
    """
    norb = checked_norb(norb)
    words = _checked_words(strings, norb)
    kind, _ = _endings(path)
    if kind == "npz":
        raise ValueError(f"cannot write {path}: strings go in text, .npy or .bin, not in .npz")
    with _output(path) as stream:
        if kind == "npy":
            array = io.BytesIO()  # NumPy would write past a compressor, straight to its file.
            np.save(array, to_ints(words, norb) if norb < WORD_BITS else words)
            stream.write(array.getbuffer())
        elif kind == "bin":
            octets = np.ascontiguousarray(words[:, ::-1], ">u8").view(np.uint8)
            stream.write(octets[:, -norb // 8 :].tobytes())
        else:
            for start in range(0, len(words), _STRINGS_AT_ONCE):
                digits = digits_of(words[start : start + _STRINGS_AT_ONCE], norb)
                stream.write(np.insert(digits, norb, ord("\n"), axis=1).tobytes())


def _checked_words(strings: object, norb: int) -> Words:
    if isinstance(strings, StringSet):
        return as_string_set(strings, norb, name="given").words

    def locate(position: int) -> str:
        return f"string at index {position}"

    words = to_words(strings, norb, "given", locate)
    common_electron_count(words, locate)
    return words


def write_fcidump(path: FilePath, hamiltonian: object, *, nelec: object = None) -> None:
    """Write an FCIDUMP file from which `read_fcidump` gives the same integrals, to the last bit.

    Unrestricted integrals take Molpro's layout (IUHF=1), and 4-fold ones are marked PERMSYM=4.
    PySCF reads all other files, and raises an error on these.

    Args:
        path: the file. A name in .gz, .xz, .bz2 or .zst is compressed, and one in .npz gives the
            NumPy archive that `read_fcidump` takes, which has no ORBSYM.
        hamiltonian: in any form that `solve` takes.
        nelec: (n_alpha, n_beta), in place of the Hamiltonian's. With neither, the file has none.
    """
    integrals = as_hamiltonian(hamiltonian)
    electrons = integrals.nelec if nelec is None else checked_nelec(nelec, integrals.norb)
    is_archive = _endings(path) == ("npz", None)
    with _output(path) as stream:
        if is_archive:
            _write_archive(stream, integrals, electrons)
        else:
            stream.write(_header(integrals, electrons).encode())
            stream.writelines(map(str.encode, _body(integrals)))


def _endings(path: FilePath) -> tuple[str | None, str | None]:
    """The kind of file and the compression that a name asks for."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"expected the path of a file, not a {type(path).__name__}")
    match = _ENDING.search(os.fspath(path).lower())
    assert match
    return match[1], match[2]


@contextmanager
def _output(path: FilePath) -> Iterator[BinaryIO]:
    from xopen import xopen

    _, compression = _endings(path)
    require_writable(path)
    with atomic_file(path) as file:
        if compression is None:
            yield file
        else:
            with xopen(file, "wb", compresslevel=1, threads=0, format=compression) as stream:
                yield stream


def _write_archive(stream: BinaryIO, hamiltonian: MolecularHamiltonian, nelec: _Electrons) -> None:
    blocks = 0 if hamiltonian.restricted else slice(None)
    arrays = {
        "h1": hamiltonian.h1_spin[blocks],
        "eri": hamiltonian.eri_pairs[blocks],
        "constant": hamiltonian.constant,
        "symmetry": hamiltonian.symmetry,
        "nelec": nelec,
    }
    np.savez(stream, **{name: value for name, value in arrays.items() if value is not None})  # type: ignore[arg-type]


def _header(hamiltonian: MolecularHamiltonian, nelec: _Electrons) -> str:
    sizes = f"NORB={hamiltonian.norb},"
    if nelec is not None:
        sizes += f"NELEC={sum(nelec)},MS2={nelec[0] - nelec[1]},"
    elif (hamiltonian._electrons or 0) % 2:
        # An even sum without MS2 would be read as a closed shell.
        sizes += f"NELEC={hamiltonian._electrons},"
    labels = None if hamiltonian.orbsym is None else hamiltonian._file_orbsym
    orbsym = "".join(f"{label}," for label in labels or (1,) * hamiltonian.norb)
    marks = {} if hamiltonian.restricted else {"IUHF=1,": "unrestricted"}
    if hamiltonian.symmetry == 4:
        marks["PERMSYM=4,"] = "4-fold"
    # PySCF ignores both marks and would return wrong integrals. It takes a comment after ISYM for
    # a part of that number, and so stops with an error that quotes the comment.
    comment = f" ! {' '.join(marks.values())} integrals: not for PySCF" if marks else ""
    lines = [f"&FCI {sizes}", f" ORBSYM={orbsym}", f" ISYM=1,{comment}"]
    return "".join(f" {line}\n" for line in (*lines, *(f" {mark}" for mark in marks), "&END"))


def _body(hamiltonian: MolecularHamiltonian) -> Iterator[str]:
    """The lines 'value i j k l', some at a time. Python prints the fewest digits that are exact."""
    (h_a, h_b), (aa, ab, bb) = hamiltonian.h1_spin, hamiltonian.eri_pairs
    if hamiltonian.restricted:
        yield from _eri_lines(aa, hamiltonian, same_spin=True)
        yield _h1_lines(h_a)
    else:
        for block, same_spin in ((aa, True), (bb, True), (ab, False)):
            yield from _eri_lines(block, hamiltonian, same_spin=same_spin)
            yield _END_OF_BLOCK
        for h1 in (h_a, h_b):
            yield _h1_lines(h1) + _END_OF_BLOCK
    yield f"{hamiltonian.constant!r} 0 0 0 0\n"


def _h1_lines(h1: Floats) -> str:
    rows, columns = np.nonzero(np.tril(h1))
    entries = zip(h1[rows, columns].tolist(), rows + 1, columns + 1, strict=True)
    return "".join(f"{value!r} {p} {q} 0 0\n" for value, p, q in entries)


def _eri_lines(
    matrix: Floats, hamiltonian: MolecularHamiltonian, *, same_spin: bool
) -> Iterator[str]:
    """One of each set of integrals that symmetry makes equal, a row of the pair matrix a time."""
    norb, index = hamiltonian.norb, hamiltonian.pair_index
    pairs = [
        (p, q) for p in range(norb) for q in range(norb if hamiltonian.symmetry == 4 else p + 1)
    ]
    names = np.array([f"{p + 1} {q + 1}" for p, q in pairs], object)
    side = len(pairs)
    rs = np.arange(side)
    sr = np.array([index[q, p] for p, q in pairs], np.int64)
    for pq, qp in enumerate(sr):
        # Of (pq|rs), (qp|sr) and, within one spin, (rs|pq) and (sr|qp), the last is written.
        images = [qp * side + sr, rs * side + pq, sr * side + qp][: 3 if same_spin else 1]
        is_last = pq * side + rs >= np.max(images, axis=0)
        kept = np.flatnonzero(is_last & (matrix[pq] != 0))
        left, entries = names[pq], zip(matrix[pq, kept].tolist(), names[kept], strict=True)
        yield "".join([f"{value!r} {left} {right}\n" for value, right in entries])
