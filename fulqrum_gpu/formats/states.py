"""Saved states: a folder of .npy blocks under one JSON manifest. docs/formats.md defines it."""

import hashlib
import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np

from fulqrum_gpu.formats import generations
from fulqrum_gpu.formats.atomic import sync_folder
from fulqrum_gpu.formats.chunks import AnyChunk, Chunk, ListChunk
from fulqrum_gpu.formats.generations import FORMAT, MANIFEST
from fulqrum_gpu.formats.history import History
from fulqrum_gpu.formats.limits import require_shallow
from fulqrum_gpu.model.determinants import DeterminantList, Space, strings_of
from fulqrum_gpu.model.strings import StringSet, as_string_set, both_spins

#: Of states on a product of strings, and on a list of determinants.
VERSION, LIST_VERSION = 2, 3
_READ_BYTES = 1 << 24
_NUMBERS = ("energies", "residual_norms", "spin_square")
_TYPES = ("<f8", "<u8", "<u4")
_CHUNK_HEAD = 3  # in an index: a chunk's root, rows and columns


@dataclass(frozen=True)
class Identity:
    """What tells two problems on the same strings apart."""

    integrals: str  # their digest
    spin_penalty: dict[str, float] | None  # spin_sq and spin_shift
    irrep: dict[str, int | list[int]] | None  # the one asked for, and its orbsym


@dataclass(frozen=True)
class Summary:
    """What is known of some states beside their amplitudes; lists have an entry for each."""

    identity: Identity
    energies: list[float]
    residual_norms: list[float]
    spin_square: list[float]
    irreps: list[int]
    signs: list[Literal[1, -1] | None]
    orbsym: list[int]
    converged: bool
    searched: bool
    matvecs: int
    solver: str

    def as_foreign(self) -> "Summary":
        """As if of another problem, so that the solver always guards a start from these states."""
        return replace(self, identity=replace(self.identity, integrals=""))

    def first(self, count: int) -> "Summary":
        """Of the first so many states."""
        names = (*_NUMBERS, "irreps", "signs")
        return replace(self, **{name: getattr(self, name)[:count] for name in names})


class FileEntry(TypedDict):
    """An array in the manifest."""

    file: str
    count: int
    crc32: int


class BlockEntry(FileEntry, total=False):
    """One rank's amplitudes: in version 1 with their ranges, and since then with an index."""

    index: FileEntry
    alpha: list[int]
    beta: list[int]


def json_numbers(values: Iterable[float]) -> list[float | None]:
    """JSON has no NaN or infinity."""
    return [float(value) if math.isfinite(value) else None for value in values]


def as_folder(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"expected the path of saved states, not a {type(path).__name__}")
    return Path(path).expanduser()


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


def write_block(
    generation: Path, rank: int, count: int, chunks: Iterable[tuple[int, AnyChunk]], *, listed: bool
) -> BlockEntry:
    """Write one rank's `count` amplitudes, given as (root, chunk), and their index."""
    index: list[np.ndarray] = []

    def values() -> Iterator[np.ndarray]:
        for root, chunk in chunks:
            head = np.array([root, len(chunk.rows), len(chunk.columns)])
            index.extend([head, chunk.rows, chunk.lengths, chunk.columns])
            yield chunk.values

    name, index_name = f"block-{rank}.npy", f"index-{rank}.npy"
    checksum = write_array(generation / name, (count,), "<f8", values())
    entries = sum(map(len, index))
    index_checksum = write_array(
        generation / index_name, (entries,), "<u4" if listed else "<u8", index
    )
    index_entry = FileEntry(file=index_name, count=entries, crc32=index_checksum)
    return BlockEntry(file=name, count=count, crc32=checksum, index=index_entry)


def _seal(body: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def commit(
    generation: Path,
    space: Space,
    blocks: list[BlockEntry],
    summary: Summary,
    history: History | None = None,
) -> None:
    """Make a generation whose blocks are written the current one, and remove the others."""
    facts = asdict(summary)
    body: dict[str, object] = {"format": FORMAT, "version": VERSION, "generation": generation.name}
    body |= facts.pop("identity") | facts | {name: json_numbers(facts[name]) for name in _NUMBERS}
    for spin, one in zip(("alpha", "beta"), strings_of(space), strict=True):
        checksum = write_array(generation / f"{spin}.npy", one.words.shape, "<u8", [one.words])
        body["norb"] = one.norb
        body[spin] = FileEntry(file=f"{spin}.npy", count=len(one), crc32=checksum)
    if isinstance(space, DeterminantList):
        name, count = "determinants.npy", len(space.starts) - 1 + len(space)
        parts = np.diff(space.starts), space.columns
        checksum = write_array(generation / name, (count,), "<u4", parts)
        body["determinants"] = FileEntry(file=name, count=count, crc32=checksum)
        body["version"] = LIST_VERSION
    body["blocks"] = blocks
    if history is not None:
        body["selection"] = history.as_json()
    sync_folder(generation)
    manifest = json.dumps(body | {"sha256": _seal(body)}, indent=1, allow_nan=False)
    generations.make_current(generation, manifest.encode())


@dataclass(frozen=True)
class SavedStates:
    """An opened folder. Amplitudes are read when they are asked for."""

    generation: Path
    summary: Summary
    alpha: FileEntry
    beta: FileEntry
    blocks: list[BlockEntry]
    selection: Mapping[str, object] | None = None  # a `History`, if a selected CI wrote the states
    determinants: FileEntry | None = None  # if they are on a list

    @classmethod
    @contextmanager
    def pin(cls, folder: Path) -> Iterator["SavedStates"]:
        """The current states, whose files stay meanwhile even if a writer replaces them."""
        saved = cls._open(folder)
        while True:
            with generations.pinned_generation(saved.generation) as held:
                # If it is neither held nor replaced, it is damaged, and reading will say how.
                latest = saved if held else cls._open(folder)
                if latest.generation == saved.generation:
                    yield saved
                    return
            saved = latest

    @classmethod
    def _open(cls, folder: Path) -> "SavedStates":
        manifest = folder / MANIFEST
        try:
            data = generations.manifest_bytes(folder)
            text = data.decode(json.detect_encoding(data))
            require_shallow(text)
            body = json.loads(text)
        except OSError as error:
            raise ValueError(
                f"{folder} holds no saved states: {manifest}: {error.strerror}"
            ) from None
        except ValueError as error:
            raise ValueError(f"{manifest} is damaged: {error}") from None
        if not isinstance(body, dict) or body.get("format") != FORMAT:
            raise ValueError(f"{manifest} is damaged, or does not describe saved states")
        if body.get("version") not in (1, VERSION, LIST_VERSION):
            raise ValueError(
                f"{manifest} has format version {body.get('version')}, and this release reads "
                f"versions 1 to {LIST_VERSION}; upgrade fulqrum_gpu"
            )
        if body.pop("sha256", None) != _seal(body):
            raise ValueError(f"{manifest} is damaged: its checksum does not match")
        nroots = len(body["energies"])
        if body["version"] == 1:  # whole matrices, with no labels
            body |= {"irrep": None, "irreps": [0] * nroots, "signs": [None] * nroots}
            body |= {"orbsym": [0] * body["norb"]}
            body["converged"] = body["converged"] and body["searched"]
        body |= {name: np.array(body[name], float).tolist() for name in _NUMBERS}
        body["identity"] = Identity(body["integrals"], body["spin_penalty"], body["irrep"])
        summary = Summary(**{field.name: body[field.name] for field in fields(Summary)})
        generation = folder / Path(body["generation"]).name
        optional = body.get("selection"), body.get("determinants")
        return cls(generation, summary, body["alpha"], body["beta"], body["blocks"], *optional)

    @property
    def nroots(self) -> int:
        """How many states there are."""
        return len(self.summary.energies)

    def _map(self, entry: FileEntry, shape: tuple[int, ...], *, verify: bool) -> np.ndarray:
        path = self.generation / Path(entry["file"]).name
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except Exception as error:  # NumPy's header parser raises many kinds
            raise ValueError(f"{path} is missing or damaged: {error}") from None
        if array.shape != shape or array.dtype.str not in _TYPES or np.isfortran(array):
            raise ValueError(f"{path} is damaged: its header does not match the manifest")
        if verify:
            data, checksum = array.reshape(-1).view(np.uint8), 0
            for start in range(0, len(data), _READ_BYTES):
                checksum = zlib.crc32(data[start : start + _READ_BYTES].data, checksum)
            if checksum != entry["crc32"]:
                raise ValueError(f"{path} is damaged: its checksum does not match")
        return np.asarray(array)

    def strings(self) -> tuple[StringSet, StringSet]:
        """Alpha and beta; one object twice if they are equal."""
        norb = len(self.summary.orbsym)
        alpha, beta = (
            as_string_set(np.array(self._map(entry, (entry["count"], 2), verify=True)), norb)
            for entry in (self.alpha, self.beta)
        )
        return both_spins(alpha, beta)

    def space(self) -> Space:
        """Those strings, or the list of determinants on them."""
        strings, entry = self.strings(), self.determinants
        if entry is None:
            return strings
        numbers = self._map(entry, (entry["count"],), verify=True)
        lengths, columns = np.split(numbers, [len(strings[1])])
        starts = np.append(0, np.cumsum(lengths, dtype=np.int64))
        if len(columns) and starts[-1] == len(columns) and columns.max() < len(strings[0]):
            ascending = np.append(True, columns[1:] > columns[:-1])
            ascending[starts[:-1].clip(max=len(columns) - 1)] = True
            if ascending.all():
                return DeterminantList(strings, starts, columns.astype(np.int32))
        raise ValueError(f"{self.generation / entry['file']} is damaged: it lists no determinants")

    def verify(self, part: int, parts: int) -> None:
        """Check one of `parts` shares of the blocks."""
        for entry in self.blocks[part::parts]:
            self._read(entry, verify=True)

    def chunks(self, root: int) -> Iterator[AnyChunk]:
        """All of one state."""
        for entry in self.blocks:
            yield from (chunk for of, chunk in self._read(entry, verify=False) if of == root)

    def _read(self, entry: BlockEntry, *, verify: bool) -> list[tuple[int, AnyChunk]]:
        """One rank's chunks with their roots; the values stay in the file."""
        if "index" not in entry:
            rows, columns = range(*entry["beta"]), range(*entry["alpha"])
            matrices = self._map(entry, (self.nroots, len(rows), len(columns)), verify=verify)
            return list(enumerate(Chunk.of_matrix(rows, columns, each) for each in matrices))
        values = self._map(entry, (entry["count"],), verify=verify)
        index = self._map(entry["index"], (entry["index"]["count"],), verify=verify)
        index = index.astype(np.int64)
        found: list[tuple[int, AnyChunk]] = []
        while len(index):
            root, height, width = index[:_CHUNK_HEAD].tolist()
            cuts = np.cumsum([_CHUNK_HEAD, height, height, width])
            _, down, lengths, across, index = np.split(index, cuts)
            mine, values = np.split(values, [lengths.sum()])
            if not (0 <= root < self.nroots and self._fits(down, across, lengths, len(mine))):
                path = self.generation / entry["index"]["file"]
                raise ValueError(f"{path} is damaged: it does not describe its amplitudes")
            if self.determinants is None:
                found.append((root, Chunk(down, across, lengths, mine, self.summary.signs[root])))
            else:
                found.append((root, ListChunk(down, across.astype(np.int32), lengths, mine)))
        return found

    def _fits(self, rows: np.ndarray, columns: np.ndarray, lengths: np.ndarray, count: int) -> bool:
        """Compiled code follows these numbers unchecked."""
        limits = self.beta["count"], self.alpha["count"], len(columns) + 1
        pairs = zip((rows, columns, lengths), limits, strict=True)
        square = self.alpha["count"] == self.beta["count"] or not any(self.summary.signs)
        inside = square and all(
            ((numbers >= 0) & (numbers < limit)).all() for numbers, limit in pairs
        )
        own_columns = self.determinants is None or len(columns) == count
        return inside and own_columns and len(rows) == len(lengths) and lengths.sum() == count
