"""Moving states between the ranks and a folder. All functions are collective."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from fulqrum_gpu.formats import states
from fulqrum_gpu.formats.atomic import PARTIAL
from fulqrum_gpu.formats.states import SavedStates, Summary
from fulqrum_gpu.operators.plan import Demand, log_tiling, plan_tiling
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.state import State
from fulqrum_gpu.spaces.storage import Storage
from fulqrum_gpu.spaces.subspace import Subspace


def require_savable(team: Team, folder: Path) -> None:
    """Raise ValueError unless all ranks can write to one and the same folder."""
    team.require_same({"paths": str(folder)})
    with team.together():
        if team.rank == 0:
            states.require_usable(folder)
    if team.size == 1:
        return
    with ExitStack() as stack, team.together():
        place, probe = folder if folder.exists() else folder.parent, None
        if team.rank == 0:
            probe = stack.enter_context(NamedTemporaryFile(dir=place, prefix=".", suffix=PARTIAL))
        if not (place / Path(team.broadcast(probe.name if probe else None)).name).exists():
            raise ValueError(f"{folder} must be on a file system that all ranks share")


def open_states(team: Team, folder: Path) -> SavedStates:
    """Open a folder, whose checksums the ranks verify between them."""
    with team.together():
        team.require_same({"paths": str(folder)})
        saved = SavedStates.open(folder)
        saved.verify(team.rank, team.size)
    return saved


def load_states(runtime: Runtime, saved: SavedStates) -> list[State]:
    """The saved states on these ranks, each in the form in which it was stored."""
    summary = saved.summary
    with runtime.seconds.timing("plan"):
        subspace = Subspace(saved.strings(), np.array(summary.orbsym, np.int64), runtime.workers)
        keys = list(zip(summary.irreps, summary.signs, strict=True))
        longest = max((subspace.pattern(*key) for key in keys), key=lambda p: p.dimension)
        # The two-particle density matrix of a packed state takes a copy of it.
        vectors = saved.nroots + (1 in summary.signs)
        tiling = plan_tiling(runtime, Demand(subspace, longest, vectors, subspace.orbsym))
    log_tiling(tiling, sum(runtime.seconds.values()))
    storages = {key: Storage(tiling, *key) for key in keys}
    loaded = [State(storages[key], storages[key].empty()) for key in keys]
    for root, state in enumerate(loaded):
        state.storage.fill(subspace.strings, saved.chunks(root), state.vector)
    return loaded


def save_states(folder: Path, roots: Sequence[State], summary: Summary) -> None:
    """Each rank writes its own shares. A failure leaves the previous save as it was."""
    storage = roots[0].storage
    team, generation = storage.runtime.team, None
    try:
        with team.together():
            if team.rank == 0:
                generation = states.new_generation(folder)
            target = folder / team.broadcast(generation.name if generation else None)
            entry = None
            if count := sum(state.storage.size for state in roots):
                chunks = ((i, chunk) for i, state in enumerate(roots) for chunk in state.chunks())
                entry = states.write_block(target, team.rank, count, chunks)
            blocks = [block for block in team.gather(entry) if block is not None]
            if team.rank == 0:
                states.commit(target, storage.subspace.strings, blocks, summary)
    except BaseException:
        if generation is not None:
            states.discard(generation)
        raise
