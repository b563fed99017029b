"""Choosing the fastest layout that fits in memory, or refusing the job."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fulqrum_gpu.log import size_text
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.operator.layout import Layout, SpinLoad
from fulqrum_gpu.operator.options import Options
from fulqrum_gpu.parallel.grid import Grid, cut_by_work, grid_shapes
from fulqrum_gpu.parallel.panel import panel_elements

# Receiving one element, in units of counted work: about a kernel's rate over a link's.
_TRAFFIC_WORK = {"nccl": 1e3, "cuda_mpi": 2e3, "inproc": 2e3, "host_mpi": 2e4, "cpu": 1e2}
_NETWORK_FACTOR = 8  # how much slower a link between nodes is
_RING_PADDING = 0.18  # tables cut by source block pad this much more for each doubling of ranks
_MOST_RANKS = 1 << 16


class DoesNotFit(RuntimeError, ValueError):
    """The job needs more memory than the ranks have."""


@dataclass(frozen=True)
class Request:
    """What the user fixed, and what the machine offers."""

    nodes: Sequence[Sequence[int]]
    free_bytes: int  # on the rank with the least
    vectors: float  # blocks that the caller holds beside the operator, at the least
    grid_vectors: float  # the same, were there several ranks
    integral_bytes: int
    traffic_work: float
    shape: tuple[int, int] | None
    exchange: str
    double_buffer: bool

    @property
    def ranks(self) -> int:
        return sum(map(len, self.nodes))


def request_for(
    options: Options,
    hamiltonian: MolecularHamiltonian,
    *,
    nodes: Sequence[Sequence[int]],
    free_bytes: int,
    vectors: float,
    link: str,
    grid_vectors: float | None = None,
) -> Request:
    """`link` is a transport's name, or "cpu" where the kernels run there."""
    config, integral_bytes = options.config, hamiltonian.eri_pairs[1].nbytes
    fixed = options.process_grid, config.exchange, config.double_buffer
    on_grid = grid_vectors or vectors
    return Request(nodes, free_bytes, vectors, on_grid, integral_bytes, _TRAFFIC_WORK[link], *fixed)


def nodes_of(ranks: int, per_node: int) -> list[range]:
    return [range(ranks)[start : start + per_node] for start in range(0, ranks, per_node)]


def peak_bytes(layout: Layout, request: Request) -> int:
    """The need of the fullest rank."""
    return int(
        np.sum(list(layout.memory(request.vectors, request.integral_bytes).values()), 0).max()
    )


def _candidates(alpha: SpinLoad, beta: SpinLoad, request: Request) -> Iterator[Layout]:
    exchanges = [request.exchange]
    if request.exchange == "auto":
        grouped = 1 < len(request.nodes) < request.ranks
        exchanges = ["panel", "ring", "two_level"] if grouped else ["panel", "ring"]
    for shape in [request.shape] if request.shape else grid_shapes(request.ranks):
        cuts = (
            cut_by_work(np.ones(len(s.graph)), p) for s, p in zip((alpha, beta), shape, strict=True)
        )
        even = Grid(*cuts)  # slower than ranges of equal work, but the least memory
        for exchange in exchanges:
            for grid in (Layout.cut(alpha, beta, shape, exchange), even):
                yield Layout(alpha, beta, grid, exchange, request.double_buffer, request.nodes)
                if request.exchange == "auto" and exchange == "ring" and request.double_buffer:
                    yield Layout(alpha, beta, grid, exchange, False, request.nodes)


def _cost(layout: Layout, request: Request) -> float:
    """The slowest rank's work and traffic, as if every block were linked."""
    work, sizes = layout.work(), layout.grid.block_sizes()
    slowdown = _NETWORK_FACTOR if len(request.nodes) > 1 else 1.0
    if layout.exchange == "panel":
        received = panel_elements(layout.grid)[1]
    else:
        received = sizes.sum() - sizes
        work = work * (1 + _RING_PADDING * math.log2(request.ranks))
    if layout.exchange == "two_level":
        slowdown = 1 + (slowdown - 1) * len(request.nodes) / request.ranks
    waiting = 1 if layout.double_buffer else 2
    return float((work + received * request.traffic_work * slowdown * waiting).max())


def choose_layout(alpha: SpinLoad, beta: SpinLoad, request: Request) -> tuple[Layout, str]:
    """The layout and the reason for it."""
    ranked = sorted(_candidates(alpha, beta, request), key=lambda layout: _cost(layout, request))
    for layout in ranked:
        if peak_bytes(layout, request) <= request.free_bytes:
            reason = "the least counted work and traffic"
            if layout is not ranked[0]:
                fastest = f"{ranked[0].exchange} needs {size_text(peak_bytes(ranked[0], request))}"
                reason += f" that fits in memory; {fastest}"
            return layout, reason
    need = min(peak_bytes(layout, request) for layout in ranked)
    enough = ranks_that_fit(alpha, beta, request)
    advice = f"it would fit on {enough} ranks" if enough else "no number of ranks would do"
    raise refusal(len(alpha.graph) * len(beta.graph), need, request, advice)


def refusal(dimension: int, need: int, request: Request, advice: str) -> DoesNotFit:
    return DoesNotFit(
        f"{dimension:,} determinants do not fit on {request.ranks} rank(s): the fullest needs "
        f"{size_text(need)} ({need} bytes) for {request.vectors:g} vectors and the operator, and "
        f"{size_text(request.free_bytes)} are free; with that memory each, {advice}"
    )


def least_ranks(dimension: int, request: Request) -> int:
    """The ranks that the vectors alone need."""
    return math.ceil(8 * request.vectors * dimension / max(1, request.free_bytes))


def ranks_that_fit(alpha: SpinLoad, beta: SpinLoad, request: Request) -> int | None:
    """A rank count that fits on a grid chosen freely; up to 32, the least one."""
    request = replace(request, vectors=request.grid_vectors)
    ranks = max(request.ranks, least_ranks(len(alpha.graph) * len(beta.graph), request))
    while ranks <= _MOST_RANKS:
        larger = replace(request, nodes=[range(ranks)], shape=None)
        needs = (peak_bytes(layout, larger) for layout in _candidates(alpha, beta, larger))
        if any(need <= request.free_bytes for need in needs):
            return ranks
        step = 1 << max(0, ranks.bit_length() - 5) if ranks < 2048 else ranks
        ranks = (ranks // step + 1) * step
    return None
