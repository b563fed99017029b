"""Moving states between the ranks and a folder. All functions are collective.

An NFS client remembers that a name was absent, so only rank 0 looks for what may not exist yet.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from fulqrum_gpu.formats import generations, states
from fulqrum_gpu.formats.atomic import PARTIAL, naming, require_writable
from fulqrum_gpu.formats.claims import claimed
from fulqrum_gpu.formats.history import History
from fulqrum_gpu.formats.states import SavedStates, Summary
from fulqrum_gpu.log import log
from fulqrum_gpu.operators.kinds import AnyState, laid_out, log_layout, state_of, storage_on
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.team import Team
from fulqrum_gpu.spaces.list_subspace import ListSubspace, subspace_of


@contextmanager
def writing(team: Team, folder: Path) -> Iterator[None]:
    """Claim a folder for this job. ValueError if another has it, or not all ranks can write."""
    team.require_same({"paths": str(folder)})
    with ExitStack() as claim:
        with team.together():
            if team.rank == 0:
                generations.require_usable(folder)
                claim.enter_context(claimed(folder))
                require_writable(folder / generations.MANIFEST)
        if team.size > 1:
            _require_shared(team, folder)
        yield


def _require_shared(team: Team, folder: Path) -> None:
    with ExitStack() as stack, team.together():
        probe = None
        if team.rank == 0:
            probe = stack.enter_context(NamedTemporaryFile(dir=folder, prefix=".", suffix=PARTIAL))
        name = Path(team.broadcast(probe.name if probe else None)).name
        generations.forget_absence(folder)
        if not (folder / name).exists():
            raise ValueError(f"{folder} must be on a file system that all ranks share")


def holds_states(team: Team, folder: Path) -> bool:
    """Within `writing`. Whether there is anything to resume from."""
    return not team.decided(lambda: generations.holds_nothing(folder))


@contextmanager
def reading(team: Team, folder: Path) -> Iterator[SavedStates]:
    """One generation for all ranks, which no writer removes meanwhile. They verify it in shares."""
    with ExitStack() as pin:
        with team.together():
            team.require_same({"paths": str(folder)})
            current = pin.enter_context(SavedStates.pin(folder)) if team.rank == 0 else None
            saved = team.broadcast(current)
            if team.rank:
                generations.forget_absence(folder)
            saved.verify(team.rank, team.size)
        yield saved
        team.check()  # rank 0 holds the pin for them all


def load_states(runtime: Runtime, saved: SavedStates) -> list[AnyState]:
    """The saved states on these ranks, each in the form in which it was stored."""
    summary = saved.summary
    with runtime.seconds.timing("plan"):
        subspace = subspace_of(saved.space(), np.array(summary.orbsym, np.int64), runtime.workers)
        keys = list(zip(summary.irreps, summary.signs, strict=True))
        # The two-particle density matrix of a packed state takes a copy of it.
        vectors = saved.nroots + (1 in summary.signs)
        tiling = laid_out(runtime, subspace, keys, vectors, subspace.orbsym)
    log_layout(tiling, sum(runtime.seconds.values()))
    storages = {key: storage_on(tiling, *key) for key in dict.fromkeys(keys)}
    loaded = [state_of(storages[key], storages[key].empty()) for key in keys]
    for root, state in enumerate(loaded):
        state.storage.fill(subspace.strings, saved.chunks(root), state.vector)
    return loaded


def save_states(
    folder: Path, roots: Sequence[AnyState], summary: Summary, history: History | None = None
) -> None:
    """Within `writing`. Each rank writes its own shares; a failure leaves the last save whole."""
    storage = roots[0].storage
    team, generation = storage.runtime.team, None
    try:
        with team.together(), naming(folder):
            if team.rank == 0:
                generation = generations.begin(folder)
            target = folder / team.broadcast(generation.name if generation else None)
            entry = None
            if count := sum(state.storage.size for state in roots):
                chunks = ((i, chunk) for i, state in enumerate(roots) for chunk in state.chunks())
                listed = isinstance(storage.subspace, ListSubspace)
                entry = states.write_block(target, team.rank, count, chunks, listed=listed)
            blocks = [block for block in team.gather(entry) if block is not None]
            if team.rank == 0:
                states.commit(target, storage.subspace.space, blocks, summary, history)
    except BaseException:
        if generation is not None:
            generations.discard(generation)
        raise


def save_checkpoint(
    folder: Path, roots: Sequence[AnyState], summary: Summary, history: History | None = None
) -> None:
    """As `save_states`, but a full disk costs only a warning, and not the solve too."""
    runtime = roots[0].storage.runtime
    try:
        with runtime.device.lanes.phase("checkpoint"):
            save_states(folder, roots, summary, history)
    except OSError as error:
        if runtime.team.rank == 0:
            none = generations.holds_nothing(folder)
            left = "there is no earlier one" if none else "the last good one stands"
            cause = error.strerror or error
            log.warning("checkpoint %s was not written (%s); %s", folder, cause, left)
    else:
        if runtime.team.rank == 0:
            log.info("checkpoint written to %s", folder)
