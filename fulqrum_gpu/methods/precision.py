"""Whether a solve uses cheap products."""

from typing import NamedTuple

from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.devices.short import ShortTraits
from fulqrum_gpu.eigen.davidson import davidson_vectors
from fulqrum_gpu.eigen.mixed import least_mixed_basis, mixed_vectors
from fulqrum_gpu.methods.settings import Settings
from fulqrum_gpu.parallel.distribution import Pattern

_SEARCH_VECTORS = 3  # in FP64, where a cheap search is in doubt
_MOST_RATIO = 0.6  # of a short vector to an FP64 one; the gaps of very short rows can take more


class Precision(NamedTuple):
    """`short` is None for FP64 throughout."""

    short: ShortTraits | None
    reason: str
    ratio: float = 1.0  # about the bytes of a short vector, over those of an FP64 one
    forced: bool = False  # whether every product that can be cheap is

    @property
    def name(self) -> str:
        """As the user gives it."""
        return "mixed" if self.short else "double"

    def suits(self, dimension: int, ranks: int) -> bool:
        """Whether cheap products are used on vectors of this length."""
        short = self.short
        return short is not None and (self.forced or dimension >= ranks * short.least_size)

    def vectors(self, nroots: int, basis: int) -> float:
        """What Davidson holds with this basis, in FP64 vectors."""
        return mixed_vectors(nroots, basis, self.ratio) if self.short else davidson_vectors(basis)

    def least_vectors(self, nroots: int) -> float:
        """What the leanest solver and the search hold."""
        double = davidson_vectors(nroots + 2)
        if self.short is None:
            return double
        mixed = max(self.vectors(nroots, least_mixed_basis(nroots)), nroots + _SEARCH_VECTORS)
        return mixed if self.forced else min(mixed, double)


DOUBLE_PRECISION = Precision(None, "asked for")


def choose_precision(
    settings: Settings, short: ShortTraits | None, pattern: Pattern | None, ranks: int
) -> Precision:
    """For a device with this short arithmetic, and longest vectors of this pattern, or a list."""
    if settings.precision == "double":
        return DOUBLE_PRECISION
    obstacle = None
    if pattern is None:
        obstacle = "a list of determinants has no cheap products"
    elif settings.solver == "primme":
        obstacle = "PRIMME runs in FP64"
    elif settings.gpu_basis is False:
        obstacle = "a basis on the host (--gpu-eigsh 0) takes PRIMME, which runs in FP64"
    elif short is None:
        obstacle = "cheap products need a GPU of compute capability 7.5 or later"
    if obstacle is not None and settings.precision == "mixed":
        raise ValueError(f"mixed precision (precision, FQ_PRECISION) cannot be had: {obstacle}")
    if obstacle is not None or short is None or pattern is None:
        return Precision(None, str(obstacle))
    rows = sum(len(pattern.row_groups[pair[0]]) for pair in filter(pattern.stores, pattern.pairs))
    gaps = (short.alignment - 1) * rows / pattern.dimension
    ratio = short.itemsize * (1 + gaps) / DOUBLE.itemsize
    if settings.precision == "mixed":
        return Precision(short, "asked for", ratio, forced=True)
    chosen = Precision(short, "cheap products are faster at this size", ratio)
    if not chosen.suits(pattern.dimension, ranks):
        return Precision(None, "cheap products gain nothing on vectors so short")
    if ratio > _MOST_RATIO:
        return Precision(None, "cheap products gain nothing with so few alpha strings")
    return chosen
