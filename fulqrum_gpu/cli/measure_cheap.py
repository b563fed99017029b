"""Timing the cheap product beside the FP64 one."""

from typing import TypedDict

from fulqrum_gpu.cli.measure import Timed, median_seconds
from fulqrum_gpu.operators.cheap import CheapOperator
from fulqrum_gpu.operators.operator import Operator
from fulqrum_gpu.parallel.short_algebra import ShortAlgebra


class CheapReport(TypedDict):
    """`error` is relative, in (H - <H>) x. Bytes are those of the busiest rank."""

    numbers: str
    kernels: str
    product_seconds: float
    kernel_seconds: dict[str, float]
    speed_up: float
    error: float
    received_bytes: int


def why_not_cheap(operator: Operator) -> str | None:
    """Collective. What keeps cheap products from being timed beside the FP64 ones."""
    runtime = operator.source.runtime
    if not all(runtime.team.gather(runtime.device.short is not None)):
        return "they need a GPU of compute capability 7.5 or later"
    needed = 3 * runtime.short.dtype.itemsize * operator.source.shortened.size
    needed += operator.terms.tables.nbytes + runtime.short.traits.scratch_bytes
    if not all(runtime.team.gather(needed <= runtime.measure_memory())):
        return "its vectors and tables do not fit beside the FP64 ones"
    return None


def time_cheap_products(operator: Operator, exact: Timed, repeats: int) -> CheapReport | str:
    """Collective. On the vector of `exact`, whose product it overwrites; or why it cannot be."""
    if why_not := why_not_cheap(operator):
        return why_not
    storage, runtime = operator.source, operator.source.runtime
    short, form = runtime.short, storage.shortened
    algebra, x, y = runtime.algebra, exact.x.vector, exact.y.vector
    norm = algebra.norm(x)
    shift = algebra.dot(x, y) / norm**2
    algebra.add(-shift, x, y)

    cheap = CheapOperator(operator.terms, storage)
    on_short = ShortAlgebra(algebra, short, form.size, form.rows, storage.rows)
    diagonal, (source, target) = cheap.diagonal(shift), on_short.zeros(2)
    on_short.narrow(1 / norm, x, source)
    seconds = median_seconds(runtime, lambda: cheap.apply(diagonal, source, target), repeats)
    size = algebra.norm(y)
    on_short.widen(-norm / cheap.factor, target, y)
    return CheapReport(
        numbers=f"FP{8 * short.dtype.itemsize}",
        kernels=short.form,
        product_seconds=seconds["product"],
        kernel_seconds={term: seconds[term] for term in ("mixed", "alpha", "beta")},
        speed_up=exact.seconds["product"] / seconds["product"],
        error=algebra.norm(y) / (size or 1.0),
        received_bytes=int(seconds["received_bytes"]),
    )
