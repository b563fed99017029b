"""Saved states: a folder of .npy blocks under one JSON manifest. docs/formats.md defines it.

Each save writes a new generation of files, and then replaces the manifest in one step. Whatever
happens before that step, the previous generation stays whole.
"""

import hashlib
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fulqrum_gpu.formats.atomic import PARTIAL, atomic_file, require_writable, sync_folder
from fulqrum_gpu.model.strings import StringSet, as_string_set

FORMAT, VERSION = "fulqrum_gpu states", 1
MANIFEST = "manifest.json"
_GENERATION = "states-"
_READ_BYTES = 1 << 24

#: Amplitudes [beta, alpha] of some rows and columns.
Piece = tuple[range, range, np.ndarray]


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"expected the path of saved states, not a {type(path).__name__}")
    return Path(path).expanduser()


def _is_generation(entry: Path) -> bool:
    token = entry.name.removeprefix(_GENERATION)
    return entry.name.startswith(_GENERATION) and len(token) == 16 and token.isalnum()


def _is_ours(entry: Path) -> bool:
    return _is_generation(entry) or entry.name.endswith(PARTIAL)


def holds_nothing(folder: Path) -> bool:
    """Whether the path is absent, empty, or holds only a first save that never finished."""
    return not folder.exists() or (folder.is_dir() and all(map(_is_ours, folder.iterdir())))


def require_usable(folder: Path) -> None:
    """Raise ValueError if states cannot be saved here, or only over something else."""
    if not holds_nothing(folder):
        manifest = folder / MANIFEST
        if not manifest.is_file() or FORMAT.encode() not in manifest.read_bytes():
            raise ValueError(f"cannot save states in {folder}: it exists and holds something else")
    require_writable(folder / MANIFEST if folder.exists() else folder)


def new_generation(folder: Path) -> Path:
    generation = folder / f"{_GENERATION}{secrets.token_hex(8)}"
    folder.mkdir(exist_ok=True)
    generation.mkdir()
    return generation


def write_array(path: Path, shape: tuple[int, ...], dtype: str, parts: Iterable[np.ndarray]) -> int:
    """Write a .npy file from consecutive parts, and give the CRC-32 of its data."""
    checksum = 0
    with open(path, "xb") as stream:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
        for part in parts:
            data = np.ascontiguousarray(part, dtype).data
            checksum = zlib.crc32(data, checksum)
            stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    return checksum


def _seal(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def commit(
    generation: Path,
    strings: Iterable[StringSet],
    blocks: list[dict[str, Any]],
    facts: dict[str, Any],
) -> None:
    """Make a generation whose blocks are written the current one, and remove the others."""
    body = {"format": FORMAT, "version": VERSION, "generation": generation.name, **facts}
    for spin, one in zip(("alpha", "beta"), strings, strict=True):
        checksum = write_array(generation / f"{spin}.npy", one.words.shape, "<u8", [one.words])
        body |= {
            "norb": one.norb,
            spin: {"file": f"{spin}.npy", "count": len(one), "crc32": checksum},
        }
    body["blocks"] = blocks
    sync_folder(generation)
    with atomic_file(generation.parent / MANIFEST) as stream:
        stream.write(json.dumps(body | {"sha256": _seal(body)}, indent=1, allow_nan=False).encode())
    for entry in generation.parent.iterdir():
        if _is_generation(entry) and entry != generation:
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.name.startswith(f".{MANIFEST}") and _is_ours(entry):
            entry.unlink(missing_ok=True)


def discard(generation: Path) -> None:
    """Remove a generation, unless the manifest has come to name it."""
    manifest = generation.parent / MANIFEST
    if not manifest.is_file() or generation.name.encode() not in manifest.read_bytes():
        shutil.rmtree(generation, ignore_errors=True)


@dataclass(frozen=True)
class SavedStates:
    """An opened folder. Amplitudes are read when they are asked for."""

    folder: Path
    facts: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "SavedStates":
        manifest = folder / MANIFEST
        try:
            body = json.loads(manifest.read_bytes())
        except OSError as error:
            raise ValueError(
                f"{folder} holds no saved states: {manifest}: {error.strerror}"
            ) from None
        except ValueError as error:
            raise ValueError(f"{manifest} is damaged: {error}") from None
        if not isinstance(body, dict) or body.get("format") != FORMAT:
            raise ValueError(f"{manifest} is damaged, or does not describe saved states")
        if body.get("version") != VERSION:
            raise ValueError(
                f"{manifest} has format version {body.get('version')}, and this release reads "
                f"version {VERSION}; upgrade fulqrum_gpu"
            )
        if body.pop("sha256", None) != _seal(body):
            raise ValueError(f"{manifest} is damaged: its checksum does not match")
        return cls(folder, body)

    @property
    def nroots(self) -> int:
        return len(self.facts["energies"])

    def _map(self, entry: dict[str, Any], shape: tuple[int, ...], *, verify: bool) -> np.ndarray:
        path = self.folder / Path(self.facts["generation"]).name / Path(entry["file"]).name
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except Exception as error:  # NumPy's header parser raises many kinds
            raise ValueError(f"{path} is missing or damaged: {error}") from None
        if array.shape != shape or array.dtype.str not in ("<f8", "<u8") or np.isfortran(array):
            raise ValueError(f"{path} is damaged: its header does not match the manifest")
        if verify:
            data, checksum = array.reshape(-1).view(np.uint8), 0
            for start in range(0, len(data), _READ_BYTES):
                checksum = zlib.crc32(data[start : start + _READ_BYTES].data, checksum)
            if checksum != entry["crc32"]:
                raise ValueError(f"{path} is damaged: its checksum does not match")
        return array

    def strings(self) -> tuple[StringSet, StringSet]:
        alpha, beta = (
            as_string_set(
                np.array(self._map(self.facts[spin], (self.facts[spin]["count"], 2), verify=True)),
                self.facts["norb"],
                name=spin,
            )
            for spin in ("alpha", "beta")
        )
        return alpha, beta

    def _block(self, entry: dict[str, Any], *, verify: bool) -> Piece:
        rows, columns = range(*entry["beta"]), range(*entry["alpha"])
        return (
            rows,
            columns,
            self._map(entry, (self.nroots, len(rows), len(columns)), verify=verify),
        )

    def verify(self, part: int, parts: int) -> None:
        """Check one of `parts` shares of the blocks."""
        for entry in self.facts["blocks"][part::parts]:
            self._block(entry, verify=True)

    def pieces(self, root: int) -> Iterator[Piece]:
        for entry in self.facts["blocks"]:
            rows, columns, array = self._block(entry, verify=False)
            yield rows, columns, array[root]
