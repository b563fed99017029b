"""Which solver runs, where its basis lives, and how large that is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.eigen.davidson import davidson_vectors, run_davidson
from fulqrum_gpu.eigen.mixed import least_mixed_basis, mixed_vectors, run_mixed
from fulqrum_gpu.eigen.primme import primme_status, primme_vectors, run_primme, run_primme_on_host
from fulqrum_gpu.eigen.primme.device import INDEX_LIMIT
from fulqrum_gpu.eigen.problem import Eigensolver
from fulqrum_gpu.log import size_text
from fulqrum_gpu.methods.problem import Problem
from fulqrum_gpu.methods.pspace import too_small_to_iterate
from fulqrum_gpu.methods.sector import Sector
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.operators.plan import DoesNotFit

_BASIS = 12  # for one root; a larger one saves few products and lengthens every vector pass
_LEAST_PRIMME_BASIS = 4


@dataclass(frozen=True)
class Choice:
    """`run` is None where the P-spaces are the whole answer."""

    solver: str  # primme, davidson or direct
    reason: str
    basis: int
    vectors: float  # held on the device at the peak
    run: Eigensolver | None
    precision: str = "double"
    why_precision: str | None = None  # if not as the problem has it


def largest_basis(nroots: int) -> int:
    """The basis that a solver gets where memory is no limit."""
    return _BASIS + 4 * (nroots - 1)


class _Room:
    """What the longest vectors of a solve leave room for. All methods are collective."""

    def __init__(self, sectors: list[Sector], nroots: int, spare_vectors: int) -> None:
        largest = max(sectors, key=lambda sector: sector.storage.dimension)
        self.runtime = largest.storage.runtime
        self.on_gpu = self.runtime.device.name == "gpu"
        self.nroots = nroots
        self._sectors = sectors
        self.size = max(sector.storage.size for sector in sectors)
        self.vector_bytes = DOUBLE.itemsize * self.size
        operator = largest.hamiltonian.operator
        pending = operator.pending_bytes() + spare_vectors * self.vector_bytes
        self._expected = operator.expected_bytes()
        self.free = self.runtime.measure_memory() - pending - self._expected
        # A solver takes over the roots that are there already.
        self.free += sum(sector.vectors.nbytes for sector in sectors)
        self._most = min(largest_basis(nroots), largest.storage.dimension - 1)

    def basis(self, vectors: Callable[[int], float], least: int, room: float) -> int:
        """The largest basis that fits on every rank, or 0."""
        sizes = range(max(least, self._most), least - 1, -1)
        fitting = (size for size in sizes if self.vector_bytes * vectors(size) <= room)
        return min(self.runtime.team.gather(next(fitting, 0)))

    def primme(self, reason: str, *, on_host: bool) -> Choice | str:
        """PRIMME's place, or why it has none. `on_host` keeps its basis there beside a GPU."""
        team, nroots, n = self.runtime.team, self.nroots, self.size
        gpu = self.on_gpu and not on_host
        too_long = "PRIMME indexes a block in 32 bits" if n >= INDEX_LIMIT else None
        if obstacle := next(filter(None, team.gather(primme_status(gpu) or too_long)), None):
            return obstacle
        room: float = self.free
        if on_host:
            room = self.runtime.placement.host.room().free
        least = nroots - 1 + _LEAST_PRIMME_BASIS
        basis = self.basis(lambda size: primme_vectors(nroots, size, n, gpu), least, room)
        if not basis:
            return f"PRIMME's basis does not fit in the {size_text(min(team.gather(room)))} left"
        if on_host:
            reason += "; its basis is on the host"
            return Choice("primme", reason, basis, nroots + 2, run_primme_on_host)
        return Choice("primme", reason, basis, primme_vectors(nroots, basis, n, gpu), run_primme)

    def mixed(self, reason: str) -> Choice | None:
        """The mixed-precision Davidson's place, if it has one."""
        longest = max(sector.product[1].shortened.size for sector in self._sectors)
        ratio = self.runtime.short.dtype.itemsize * longest / max(1, self.vector_bytes)
        vectors, least = (
            partial(mixed_vectors, self.nroots, ratio=ratio),
            least_mixed_basis(self.nroots),
        )
        for_least = min(self.vector_bytes * vectors(least), self.free + self._expected)
        if basis := self.basis(vectors, least, max(self.free, for_least)):
            return Choice("davidson", reason, basis, vectors(basis), run_mixed, "mixed")
        return None

    def davidson(self, reason: str) -> Choice:
        """Davidson's place, which is the last resort."""
        least = self.nroots + 2
        # The plan has allowed the least basis, so an estimate alone does not refuse it now.
        for_least = min(self.vector_bytes * davidson_vectors(least), self.free + self._expected)
        basis = self.basis(davidson_vectors, least, max(self.free, for_least))
        if not basis:
            need = max(self.runtime.team.gather(self.vector_bytes)) * davidson_vectors(least)
            cause = "" if self.on_gpu else self.runtime.placement.host.room().cause
            raise DoesNotFit(
                f"the solver needs {size_text(need)} ({need} bytes) on the fullest rank, more than "
                f"is left beside the operator{cause}; use more ranks"
            )
        return Choice("davidson", reason, basis, davidson_vectors(basis), run_davidson)


def choose_solver(sectors: list[Sector], problem: Problem) -> Choice:
    """Collective."""
    settings, precision = problem.settings, problem.precision
    wanted, nroots = settings.solver, settings.nroots
    room = _Room(sectors, nroots, problem.spare_vectors)
    if settings.gpu_basis and not room.on_gpu:
        raise ValueError(
            "the solver's basis cannot be on a GPU (--gpu-eigsh 1): the device is the CPU"
        )
    on_host = room.on_gpu and settings.gpu_basis is False
    if on_host and wanted == "davidson":
        raise ValueError("Davidson keeps its basis on the GPU; only PRIMME takes --gpu-eigsh 0")
    tiny = all(too_small_to_iterate(sector.storage.dimension, nroots) for sector in sectors)
    if all(sector.complete for sector in sectors) and (wanted == "auto" or tiny):
        reason = "the space is small enough for a dense solve"
        return Choice("direct", reason, 0, nroots + 1, None, why_precision=reason)
    if precision.short is None:
        return _in_double(room, settings)
    if choice := room.mixed("it takes cheap products" if wanted == "auto" else "asked for"):
        return choice
    if precision.forced:
        raise DoesNotFit("the short basis does not fit beside the operator; use more ranks")
    return replace(_in_double(room, settings), why_precision="the short basis does not fit")


def choose_again(sectors: list[Sector], problem: Problem, earlier: Choice, reason: str) -> Choice:
    """Collective. The solver that goes on in FP64."""
    room = _Room(sectors, problem.settings.nroots, problem.spare_vectors)
    return replace(room.davidson(earlier.reason), why_precision=reason)


def _in_double(room: _Room, settings: Settings) -> Choice:
    wanted, on_host = settings.solver, room.on_gpu and settings.gpu_basis is False
    if wanted == "davidson":
        return room.davidson("asked for")
    reason = "its basis fits beside the operator" if wanted == "auto" else "asked for"
    found = room.primme(reason, on_host=on_host)
    if isinstance(found, Choice):
        return found
    if wanted == "primme" and room.on_gpu and settings.gpu_basis is None:
        second = room.primme(reason, on_host=True)
        if isinstance(second, Choice):
            return replace(second, reason=f"{second.reason}, because {found}")
    if wanted == "primme" or on_host:
        raise ValueError(f"PRIMME cannot run: {found}")
    return room.davidson(f"not PRIMME, because {found}")
