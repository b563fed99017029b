"""The exchange whose traffic falls as the grid grows.

Rank (i, j) gathers its rows at full width and applies the mixed term from them to its own columns
of all rows. Those partial sums go to their owners one chunk of columns at a time, while the next
chunk computes. For a same-spin term each rank gets whole strings for a share of the other index, so
no clique is ever cut. That is about p_alpha + p_beta blocks received, not p_alpha p_beta.
"""

from collections.abc import Collection
from itertools import cycle

import numpy as np

from fulqrum_gpu.parallel.grid import Grid, share
from fulqrum_gpu.parallel.schedule import Apply, Clear, Copy, Schedule, Step, Swap, Term, View

_WIDE_CHUNK = 1 << 26  # elements up to which a chunk is two blocks wide, which suits the kernel
_COLUMN_UNIT = 16


def chunk_width(columns: int, n_beta: int, p_beta: int) -> int:
    """The width of a chunk of partial sums: one or two blocks' worth, and at most half of all."""
    chunks = p_beta
    if p_beta > 1 and 2 * n_beta * columns <= _WIDE_CHUNK * p_beta:
        chunks = max(2, -(-p_beta // 2))
    width = max(1, -(-columns // chunks))
    return width if width < 8 * _COLUMN_UNIT else -(-width // _COLUMN_UNIT) * _COLUMN_UNIT


def panel_elements(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """For each rank, a close bound on its buffers' elements, and the elements that it receives."""
    (p_alpha, p_beta), (n_beta, n_alpha) = grid.shape, map(len, grid.whole)
    columns, rows = np.diff(grid.alpha_cuts)[:, None], np.diff(grid.beta_cuts)[None, :]
    i, j = np.indices(grid.shape)
    column_share = (j + 1) * columns // p_beta - j * columns // p_beta
    row_share = (i + 1) * rows // p_alpha - i * rows // p_alpha
    widths = np.array([[chunk_width(int(n), n_beta, p_beta)] for n in columns[:, 0]])
    chunk, alpha_sums = n_beta * widths * (p_beta > 1), n_alpha * row_share * (p_alpha > 1)
    held = rows * n_alpha * (p_alpha > 1) + chunk + np.maximum(chunk, alpha_sums)
    received = (
        rows * (n_alpha - columns)
        + (rows - row_share) * columns
        + (n_beta - rows) * column_share
        + rows * (columns - column_share)
        + rows * columns * (p_beta - 1)
    )
    return held.ravel(), received.ravel()


def _move(rank: int, to: int, source: View, origin: int, target: View, add: bool) -> Step:
    if to == rank:
        return Copy(source, target, add)
    return Swap(to, source if source.size else None, origin, target if target.size else None, add)


def panel_schedule(
    grid: Grid, terms: Collection[Term], rank: int, *, fetch: bool = False
) -> Schedule:
    """With `fetch`, each target is filled from the blocks of y instead of being added to them."""
    (i, j), (p_alpha, p_beta) = grid.coords(rank), grid.shape
    (rows, columns), (all_rows, all_columns) = grid.block(rank), grid.whole
    x, y = View.of("x", (rows, columns)), View.of("y", (rows, columns))
    down = [(grid.rank(i, j + d), grid.rank(i, j - d)) for d in range(p_beta)]
    across = [(grid.rank(i + d, j), grid.rank(i - d, j)) for d in range(p_alpha)]
    chunks = cycle(["chunk1", "chunk0"])
    steps: Schedule = []
    pending: Schedule = []  # returns start after the next kernel does, so that the two overlap

    def apply(term: Term, source: View, target: View, returns: list[tuple[View, View]]) -> None:
        """`returns` pairs, for each shift, what leaves `target` with where the like enters y."""
        routes = list(zip(across if term == "alpha" else down, returns, strict=False))
        if fetch:
            steps.extend(_move(rank, o, b, t, a, False) for (t, o), (a, b) in routes)
        elif routes:
            steps.append(Clear(target))
        steps.extend([Apply(term, source, target), *pending])
        pending[:] = [_move(rank, t, a, o, b, True) for (t, o), (a, b) in routes if not fetch]

    def column_share(peer: int) -> range:
        return share(columns, grid.coords(peer)[1], p_beta)

    def row_share(peer: int) -> range:
        return share(rows, grid.coords(peer)[0], p_alpha)

    if "alpha" in terms and p_alpha == 1:
        apply("alpha", x, y, [])
    if "beta" in terms and p_beta == 1:
        apply("beta", x, y, [])
    elif "beta" in terms:
        source = View.of("chunk0", (all_rows, column_share(rank)))
        for to, origin in down:
            sent, got = x.part(columns=column_share(to)), source.part(grid.block(origin)[0])
            steps.append(_move(rank, to, sent, origin, got, False))
        sums = View.of(next(chunks), source.frame)
        returns = [(sums.part(grid.block(t)[0]), y.part(columns=column_share(o))) for t, o in down]
        apply("beta", source, sums, returns)

    wide = x
    if p_alpha > 1 and ("mixed" in terms or "alpha" in terms):
        wide = View.of("rows", (rows, all_columns))
        for to, origin in across:
            got = wide.part(columns=grid.block(origin)[1])
            steps.append(_move(rank, to, x, origin, got, False))

    if "mixed" in terms and p_beta == 1:
        apply("mixed", wide, y, [])
    elif "mixed" in terms:
        width = chunk_width(len(columns), len(all_rows), p_beta)
        for start in range(0, len(columns), width):
            sums = View.of(next(chunks), (all_rows, columns[start : start + width]))
            returns = [(sums.part(grid.block(t)[0]), y.part(columns=sums.columns)) for t, _ in down]
            apply("mixed", wide, sums, returns)

    if "alpha" in terms and p_alpha > 1:
        sums = View.of(next(chunks), (row_share(rank), all_columns))
        returns = [(sums.part(columns=grid.block(t)[1]), y.part(row_share(o))) for t, o in across]
        apply("alpha", wide.part(sums.rows), sums, returns)
    return [step for step in steps + pending if _has_work(step)]


def _has_work(step: Step) -> bool:
    if isinstance(step, Swap):
        return step.source is not None or step.target is not None
    return step.target.size > 0 and (isinstance(step, Clear) or step.source.size > 0)
