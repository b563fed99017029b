"""S^2 = S_z (S_z + 1) + n_beta - sum over pq of E^alpha_qp E^beta_pq, within the subspace."""

from fulqrum_gpu.devices.base import Array
from fulqrum_gpu.operator.engine import Engine
from fulqrum_gpu.operator.terms import Recipes, applies, string_ranges
from fulqrum_gpu.parallel.schedule import Apply
from fulqrum_gpu.tables.observables import LabelLists, RowLinks, label_lists, row_links


def spin_constant(engine: Engine) -> float:
    n_alpha, n_beta = (strings.nelec for strings in engine.strings)
    z = (n_alpha - n_beta) / 2
    return z * (z + 1) + n_beta


def _recipes(engine: Engine, step: Apply) -> Recipes:
    alpha, beta = engine.graphs
    columns, rows = string_ranges(step, 0), string_ranges(step, 1)
    return {
        ("lists", columns): lambda: label_lists(alpha, *columns),
        ("links", rows): lambda: row_links(beta, *rows, half=False),
    }


def begin_spin_tables(engine: Engine) -> None:
    """Have the host build them while the device works."""
    for step in applies(engine.schedule(("mixed",))):
        engine.observables.begin(_recipes(engine, step))


def spin_tables(engine: Engine, step: Apply) -> tuple[LabelLists, RowLinks]:
    lists, links = engine.observables.get_all(_recipes(engine, step))
    return lists, links


def add_spin_square(
    engine: Engine, x: Array, y: Array, scale: float, offset: float, *, with_energy: bool = False
) -> None:
    """y += scale (S^2 - offset) x. With `with_energy`, y = that + H x, in a single exchange."""

    def kernel(step: Apply, source: Array, target: Array) -> None:
        if with_energy:
            engine.terms.apply(step, source, target)
        if step.term == "mixed":
            lists, links = spin_tables(engine, step)
            if len(links.heads):
                engine.device.spin_flips(lists, links, -scale, source, target)

    if with_energy:
        engine.apply(x, y, kernel)
    else:
        engine.executor.run(engine.schedule(("mixed",)), x, y, kernel)
    engine.device.combine([[scale * (spin_constant(engine) - offset)]], x[None], y[None], 1.0)
