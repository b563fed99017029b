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


def time_cheap_products(operator: Operator, exact: Timed, repeats: int) -> CheapReport | str:
    """Collective. On the vector of `exact`, whose product it overwrites; or why it cannot be."""
    storage, runtime = operator.source, operator.source.runtime
    if not all(runtime.team.gather(runtime.device.short is not None)):
        return "they need a GPU of compute capability 7.5 or later"
    short, form = runtime.short, storage.shortened
    needed = 3 * short.dtype.itemsize * form.size + operator.terms.tables.nbytes
    needed += short.traits.scratch_bytes
    if not all(runtime.team.gather(needed <= runtime.measure_memory())):
        return "its vectors and tables do not fit beside the FP64 ones"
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
