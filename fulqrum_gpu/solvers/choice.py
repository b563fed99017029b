"""Which solver runs, where its basis lives, and how large that is."""

from collections.abc import Callable
from dataclasses import dataclass

from fulqrum_gpu.eigen.primme import primme_status, primme_vectors
from fulqrum_gpu.eigen.primme.device import INDEX_LIMIT
from fulqrum_gpu.log import size_text
from fulqrum_gpu.model.memory import available_host_bytes
from fulqrum_gpu.operator.plan import DoesNotFit
from fulqrum_gpu.operator.space import Space
from fulqrum_gpu.solvers.core import core_size
from fulqrum_gpu.solvers.davidson import davidson_vectors

SOLVERS = ("auto", "primme", "davidson")
_BASIS = 12  # for one root; a larger one saves few products and lengthens every vector pass
_LEAST_PRIMME_BASIS = 4


@dataclass(frozen=True)
class Choice:
    solver: str  # primme, davidson or direct
    reason: str
    basis: int
    vectors: float  # held on the device at the peak
    host_basis: bool = False  # PRIMME's basis is on the host, and the operator on a GPU


def largest_basis(nroots: int) -> int:
    return _BASIS + 4 * (nroots - 1)


def least_vectors(nroots: int, *, squared_penalty: bool = False, packed: bool = False) -> float:
    """The blocks that the leanest solve needs."""
    vectors = davidson_vectors(nroots + 2) + squared_penalty
    # A packed vector is half a block, but the roots are unpacked in the end.
    return max(vectors, 3 * nroots + squared_penalty) / 2 if packed else vectors


def choose_solver(space: Space, wanted: str, gpu_basis: bool | None, nroots: int) -> Choice:
    """Collective. With `gpu_basis` None, the basis goes where it can."""
    engine, n = space.engine, space.size
    team, on_gpu = engine.team, engine.device.name == "gpu"
    if gpu_basis and not on_gpu:
        raise ValueError(
            "the solver's basis cannot be on a GPU (--gpu-eigsh 1): the device is the CPU"
        )
    host_basis = on_gpu and gpu_basis is False
    if host_basis and wanted == "davidson":
        raise ValueError("Davidson keeps its basis on the GPU; only PRIMME takes --gpu-eigsh 0")
    free = engine.spare_bytes() - max(0, space.scratch_bytes - engine.memory()["scratch"])
    largest = min(largest_basis(nroots), space.dimension - 1)

    def fitting(vectors: Callable[[int], float], least: int, room: float) -> int:
        """The largest basis that fits on every rank, or 0."""
        sizes = (b for b in range(max(least, largest), least - 1, -1) if 8 * n * vectors(b) <= room)
        return min(team.gather(next(sizes, 0)))

    def primme(host: bool) -> Choice | str:
        """PRIMME's place, or why it has none."""
        gpu = on_gpu and not host
        too_long = "PRIMME indexes a block in 32 bits" if n >= INDEX_LIMIT else None
        if obstacle := next(filter(None, team.gather(primme_status(gpu) or too_long)), None):
            return obstacle
        room = available_host_bytes() / max(map(len, engine.placement.nodes)) if host else free
        least = nroots - 1 + _LEAST_PRIMME_BASIS
        basis = fitting(lambda b: primme_vectors(nroots, b, n, gpu), least, room)
        if not basis:
            return f"PRIMME's basis does not fit in the {size_text(min(team.gather(room)))} left"
        held = nroots + 2 if host else primme_vectors(nroots, basis, n, gpu)
        reason = "its basis fits beside the operator" if wanted == "auto" else "asked for"
        reason += "; its basis is on the host" * host
        return Choice("primme", reason, basis, held, host)

    whole_core = core_size(nroots, engine.dimension) == engine.dimension
    if whole_core and (wanted == "auto" or space.dimension <= 4 * nroots + _BASIS):
        return Choice("direct", "the space is small enough for a dense solve", 0, nroots + 1)
    reason = "asked for"
    if wanted != "davidson":
        found = primme(host_basis)
        if isinstance(found, str) and wanted == "primme" and on_gpu and gpu_basis is None:
            on_host = primme(True)
            if isinstance(on_host, Choice):
                reason = f"{on_host.reason}, because {found}"
                return Choice("primme", reason, on_host.basis, on_host.vectors, True)
        if isinstance(found, Choice):
            return found
        if wanted == "primme" or host_basis:
            raise ValueError(f"PRIMME cannot run: {found}")
        reason = f"not PRIMME, because {found}"
    basis = fitting(davidson_vectors, nroots + 2, free)
    if not basis:
        need = max(team.gather(8 * n * davidson_vectors(nroots + 2)))
        raise DoesNotFit(
            f"the solver needs {size_text(need)} ({need} bytes) on the fullest rank, more than is "
            "left beside the operator; use more ranks"
        )
    return Choice("davidson", reason, basis, davidson_vectors(basis))
