"""Moving states between ranks, disk and other sets of strings. All functions are collective."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.formats import states
from fulqrum_gpu.formats.atomic import PARTIAL
from fulqrum_gpu.formats.states import Piece, SavedStates
from fulqrum_gpu.model.strings import StringSet
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.options import require_same
from fulqrum_gpu.parallel.team import Team

_SLAB = 1 << 23  # elements that pass through the host at a time


def row_slabs(rows: range, columns: range) -> list[range]:
    """Runs of a block's rows, counted from its first."""
    step = max(1, _SLAB // max(1, len(columns)))
    return [range(len(rows))[i : i + step] for i in range(0, len(rows) if columns else 0, step)]


def slab(engine: Engine, x: Array, rows: range) -> Array:
    width = len(engine.columns)
    return x[rows.start * width : rows.stop * width].reshape(len(rows), width)


def shared_pieces(engine: Engine, x: Array) -> Iterator[Piece]:
    """The whole vector on every rank, a slab at a time."""
    for rank in range(engine.team.size):
        rows, columns = engine.layout.grid.block(rank)
        for part in row_slabs(rows, columns):
            mine = rank == engine.team.rank
            values = engine.device.to_host(slab(engine, x, part)) if mine else None
            if engine.team.size > 1:
                values = engine.team.broadcast(values, root=rank)
            yield rows[part.start : part.stop], columns, np.asarray(values)


def place_pieces(
    engine: Engine, strings: tuple[StringSet, StringSet], pieces: Iterable[Piece], x: Array
) -> None:
    """Fill the block x from pieces of a vector on `strings`; other determinants get 0."""
    # For each of their strings, its place in this block.
    places = []
    for ours, theirs, span in zip(
        engine.strings, strings, (engine.columns, engine.rows), strict=True
    ):
        found = ours.find(theirs.words)
        places.append(np.where((found >= span.start) & (found < span.stop), found - span.start, -1))
    block = np.zeros((len(engine.rows), len(engine.columns)))
    for rows, columns, values in pieces:
        across, down = places[0][columns.start : columns.stop], places[1][rows.start : rows.stop]
        kept = np.flatnonzero(across >= 0)
        targets = across[kept]
        for row in np.flatnonzero(down >= 0) if len(kept) else ():
            block[down[row], targets] = values[row, kept]
    if engine.device.name == "cpu":
        x[:] = block.reshape(-1)
    elif block.size:
        x.set(block.reshape(-1))


def require_savable(team: Team, folder: Path) -> None:
    """Raise ValueError unless all ranks can write to one and the same folder."""
    require_same(team, {"paths": str(folder)})
    with team.together():
        if team.rank == 0:
            states.require_usable(folder)
    if team.size == 1:
        return
    with ExitStack() as stack, team.together():
        place, probe = folder if folder.exists() else folder.parent, None
        if team.rank == 0:
            probe = stack.enter_context(NamedTemporaryFile(dir=place, prefix=".", suffix=PARTIAL))
        if not (place / Path(team.broadcast(probe and probe.name)).name).exists():
            raise ValueError(f"{folder} must be on a file system that all ranks share")


def open_states(team: Team, folder: Path) -> SavedStates:
    with team.together():
        require_same(team, {"paths": str(folder)})
        saved = SavedStates.open(folder)
        saved.verify(team.rank, team.size)
    return saved


def save_states(
    engine: Engine, folder: Path, vectors: Iterable[Array], facts: dict[str, Any]
) -> None:
    """Each rank writes its own block. A failure leaves the previous save as it was."""
    team, rows, columns = engine.team, engine.rows, engine.columns
    generation = None
    try:
        with team.together():
            if team.rank == 0:
                generation = states.new_generation(folder)
            target = folder / team.broadcast(generation and generation.name)
            entry = None
            if engine.n_local:
                name, slabs = f"block-{team.rank}.npy", row_slabs(rows, columns)
                parts = (engine.device.to_host(slab(engine, x, s)) for x in vectors for s in slabs)
                shape = len(facts["energies"]), len(rows), len(columns)
                entry = {
                    "file": name,
                    "beta": [rows.start, rows.stop],
                    "alpha": [columns.start, columns.stop],
                    "crc32": states.write_array(target / name, shape, "<f8", parts),
                }
            blocks = list(filter(None, team.gather(entry)))
            if team.rank == 0:
                states.commit(target, engine.strings, blocks, facts)
    except BaseException:
        if generation is not None:
            states.discard(generation)
        raise


def json_numbers(values: Iterable[float]) -> list[float | None]:
    """JSON has no NaN or infinity."""
    return [float(value) if math.isfinite(value) else None for value in values]
