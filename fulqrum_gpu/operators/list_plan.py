"""Choosing a list's engine and each row's rank by counted work, or refusing the job."""

import heapq
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fulqrum_gpu.devices.base import DOUBLE
from fulqrum_gpu.log import log, size_text
from fulqrum_gpu.model.hamiltonian import MolecularHamiltonian
from fulqrum_gpu.model.memory import note_set_up
from fulqrum_gpu.model.orbsym import Labels, string_irreps
from fulqrum_gpu.operators.cost import Cost, Loads
from fulqrum_gpu.operators.footprint import Uses
from fulqrum_gpu.operators.list_elements import ELEMENT_BYTES, PART
from fulqrum_gpu.operators.plan import (
    Demand,
    DoesNotFit,
    Machine,
    Need,
    choose_layout,
    dealt_grid,
    first_ranks_choice,
    machine_of,
)
from fulqrum_gpu.parallel.grid import cut_by_work
from fulqrum_gpu.parallel.layout import Layout
from fulqrum_gpu.parallel.runtime import Runtime
from fulqrum_gpu.parallel.visits import BUFFERS
from fulqrum_gpu.spaces.list_subspace import ListSubspace
from fulqrum_gpu.spaces.listing import Listing
from fulqrum_gpu.spaces.tiling import Forecast, Tiling
from fulqrum_gpu.tables.graph import StringGraph
from fulqrum_gpu.tables.list_items import FIELDS
from fulqrum_gpu.tables.list_links import CLASSES, Pairing, count_singles
from fulqrum_gpu.tables.workers import Workers

#: Following one link, in the product's units of counted work; about alike on a GPU and a CPU.
LINK_WORK = 150.0
_DETERMINANT_LINKS = 8  # what it takes to begin on a determinant, in links
_ALPHA_LINK_BYTES, _BETA_LINK_BYTES = 8, 16
_ITEM_BYTES = 3 * 8 * FIELDS  # of a row, in the three terms
_SOLVER_BYTES = 10 << 20  # the P-spaces
_MOST_RANKS = 1 << 16


@dataclass(frozen=True)
class ListDemand:
    """What a job on a list holds."""

    subspace: ListSubspace
    irreps: tuple[int | None, ...]  # of its storages
    vectors: float  # of the longest, beside the operator, at the least
    found: Labels  # by which the tables skip zeros
    hamiltonian: MolecularHamiltonian | None = None
    consecutive: bool = False  # whether a rank's rows must follow one another

    @cached_property
    def longest(self) -> int | None:
        """The irrep with the most determinants."""
        return max(self.irreps, key=self.subspace.count)

    def of_product(self) -> Demand:
        """What the masked engine holds: two vectors of the product, and the list's beside them."""
        subspace = self.subspace
        pattern = max((subspace.pattern(i, None) for i in self.irreps), key=lambda p: p.dimension)
        # Each storage keeps its diagonal and its places, and a product cuts one vector out.
        listed = (self.vectors + 1) * subspace.count(self.longest)
        listed += 2 * sum(map(subspace.count, self.irreps))
        uses = Uses(self.hamiltonian, solves=not self.consecutive)
        vectors = 2 + listed / pattern.dimension
        return Demand(subspace, pattern, vectors, self.found, uses, plain_blocks=self.consecutive)


class _SpinLinks:
    """For each string of one spin, its links in the tables."""

    def __init__(
        self, graph: StringGraph, ranking: np.ndarray, found: Labels, workers: Workers
    ) -> None:
        counts = np.unique(string_irreps(graph.occupations, found), return_counts=True)[1]
        #: The share of the links that symmetry allows.
        self.allowed = max(float(((counts / len(graph)) ** 2).sum()), 1 / CLASSES)
        diagonal = np.count_nonzero(graph.occupations != graph.reference, axis=1)
        self.singles = graph.single_counts + diagonal
        self.heavier_singles = count_singles(graph, Pairing.to_heavier(ranking), workers)
        # Its doubles are taken to be as much heavier as its singles are.
        heavier = (self.heavier_singles - diagonal + 0.5) / (graph.single_counts + 1)
        self.elements = (graph.single_counts + graph.double_counts) * self.allowed / 2
        self.heavier_elements = 2 * heavier * self.elements


@dataclass(frozen=True, eq=False)
class ListPlan:
    """`cost` is the product's if the list is masked. Arrays have an entry for each rank."""

    owners: np.ndarray
    cost: Cost | None
    reason: str
    need: Need
    work: np.ndarray
    layout_reason: str = ""


class ListPlanner:
    """It needs no device."""

    def __init__(self, demand: ListDemand, workers: Workers) -> None:
        self._demand = demand
        subspace = demand.subspace
        self._alpha, self._beta = alpha, beta = [
            _SpinLinks(graph, ranking, demand.found, workers)
            for graph, ranking in zip(subspace.graphs, subspace.rankings, strict=True)
        ]
        shares = subspace.weights[0] / subspace.dimension
        of_mixed = _DETERMINANT_LINKS + alpha.allowed * (shares @ alpha.singles)
        of_alpha = _DETERMINANT_LINKS + shares @ alpha.heavier_elements
        self._lengths = subspace.lengths(demand.longest)
        #: The links that each row's determinants follow in one product.
        self.links = self._lengths * (
            of_mixed * beta.heavier_singles + beta.heavier_elements + of_alpha
        )

    def choose(self, machine: Machine) -> ListPlan:
        """The engine that was asked for, or the one of less work unless only the other fits."""
        if machine.options.process_grid not in (None, (1, machine.ranks)):
            raise ValueError(
                "a list of determinants is divided among the ranks by its beta strings, so its "
                f"process grid is 1 x {machine.ranks}; leave process_grid (--grid) out"
            )
        engines = {"listed": self._listed, "masked": self._masked}
        if (wanted := machine.options.config.engine) != "auto":
            return engines[wanted](machine, "asked for")
        listed = float(self.links.sum()) * LINK_WORK
        masked = self._product_work()
        first, second = sorted(engines, reverse=masked < listed)
        ratio = max(listed, masked) / min(listed, masked)
        try:
            reason = f"the {second} engine has {ratio:.3g} times its counted work"
            return engines[first](machine, reason)
        except DoesNotFit as refusal:
            if first == "listed":
                raise
            try:
                return engines[second](machine, f"the {first} engine does not fit in memory")
            except DoesNotFit as other:
                raise min(refusal, other, key=lambda error: error.enough) from None

    def _product_work(self) -> float:
        demand = self._demand
        pattern = demand.subspace.pattern(demand.longest, None)
        alone = Layout(dealt_grid(pattern, (1, 1)), "panel", True, [[0]])
        loads = Loads.of(demand.subspace, demand.found)
        return float(Cost(loads, pattern, alone, DOUBLE.itemsize).work().sum())

    def _masked(self, machine: Machine, reason: str) -> ListPlan:
        demand = self._demand.of_product()
        by_rows = replace(machine.options, process_grid=(1, machine.ranks))
        try:
            cost, why = choose_layout(demand, replace(machine, options=by_rows))
        except DoesNotFit as refusal:
            refusal.args = (f"with the masked engine, {refusal}",)
            raise
        need = Need.of(cost, demand, machine)
        need = replace(need, links=need.links + self._list_bytes(machine))
        owners = np.concatenate([*map(cost.layout.grid.beta.owners, demand.pattern.row_groups)])
        return ListPlan(owners, cost, reason, need, cost.work(), why)

    def _listed(self, machine: Machine, reason: str) -> ListPlan:
        owners = self._owners(machine.ranks)
        need = self._need(owners, machine)
        if not need.fits(machine):
            raise self._refusal(need, machine)
        return ListPlan(owners, None, reason, need, np.bincount(owners, self.links, machine.ranks))

    def _owners(self, ranks: int) -> np.ndarray:
        """The rank with the least work so far takes the largest row that is left."""
        owners, rows = np.zeros(len(self.links), np.int64), range(len(self.links))
        if ranks == 1:
            return owners
        if self._demand.consecutive:
            return cut_by_work(self.links, ranks).owners(rows)
        # A little for every row, or those of other irreps would all go to one rank.
        work = self.links + self._demand.subspace.lengths(None)
        order, loads = np.argsort(-work, kind="stable"), [(0.0, rank) for rank in range(ranks)]
        for row, more in zip(order.tolist(), work[order].tolist(), strict=True):
            load, owners[row] = loads[0]
            heapq.heapreplace(loads, (load + more, loads[0][1]))
        return owners

    def _list_bytes(self, machine: Machine) -> int:
        """The storages' rows on each rank's host, where those are not the device's."""
        apart = machine.on_gpu or machine.options.config.engine == "masked"
        return 4 * sum(map(self._demand.subspace.count, self._demand.irreps)) * apart

    def _need(self, owners: np.ndarray, machine: Machine) -> Need:
        demand, alpha, beta, ranks = self._demand, self._alpha, self._beta, machine.ranks
        subspace, itemsize = demand.subspace, DOUBLE.itemsize
        sizes = np.bincount(owners, self._lengths, ranks)
        stored = np.sum([subspace.lengths(irrep) for irrep in demand.irreps], axis=0, dtype=int)
        n_alpha, n_beta = map(len, subspace.strings)
        # On a GPU each spin has its own integrals and families, from which it forms its elements.
        integrals = demand.hamiltonian.eri_pairs[1].nbytes if demand.hamiltonian else 0
        sources = sum(graph.nbytes + integrals for graph in subspace.graphs) * machine.on_gpu
        everywhere = 4 * stored.sum() + integrals + sources + 8 * (CLASSES + 4) * n_alpha
        everywhere += _ALPHA_LINK_BYTES * alpha.singles.sum()
        everywhere += n_beta * (40 + len(demand.irreps) * (12 + _ITEM_BYTES))
        of_alpha, of_beta = alpha.elements.sum(), np.bincount(owners, beta.elements, ranks)
        elements = min(of_alpha, PART) + np.minimum(of_beta, PART)
        elements -= PART * ((of_alpha > PART) & (of_beta > PART))  # their parts take turns
        of_rows = _BETA_LINK_BYTES * beta.heavier_singles + (itemsize + 1) * stored
        tables = everywhere + ELEMENT_BYTES * elements + np.bincount(owners, of_rows, ranks)
        threads = machine.threads * (machine.threads > 1 and not machine.on_gpu)
        device = {
            "vectors": itemsize * demand.vectors * sizes,
            "exchange": np.full(ranks, itemsize * min(BUFFERS, 2 * ranks - 1) * sizes.max())
            * (ranks > 1),
            "tables": tables,
            "scratch": itemsize * threads * sizes,
        }
        graphs = sum(graph.nbytes for graph in set(subspace.graphs))
        energies = itemsize * (subspace.norb + 2) * (n_alpha + n_beta)
        working = 2 * itemsize * int(sizes.max()) + _SOLVER_BYTES
        whole = {name: values.astype(np.int64) for name, values in device.items()}
        return Need(whole, graphs + energies, working, machine.on_gpu)

    def _refusal(self, need: Need, machine: Machine) -> DoesNotFit:
        demand, enough = self._demand, 2 * machine.ranks
        while enough <= min(_MOST_RANKS, 2 * len(self.links)):
            larger = replace(machine, nodes=[range(enough)])
            if self._need(self._owners(enough), larger).fits(larger):
                break
            enough *= 2
        else:
            enough = 0
        on_host = need.on_device <= machine.free_bytes and machine.host is not None
        purpose = f"for {demand.vectors:.3g} vectors and the operator"
        needed, free, cause = need.on_device, machine.free_bytes, ""
        if machine.host is not None and (on_host or not machine.on_gpu):
            needed, (free, _), cause = need.on_host, machine.host, machine.host.cause
            purpose = "of host memory " + purpose
        advice = f"it would fit on {enough} ranks" if enough else "no number of ranks would do"
        return DoesNotFit.until(
            enough or math.inf,
            f"{demand.subspace.dimension:,} determinants do not fit on {machine.ranks} rank(s): "
            f"the fullest needs {size_text(needed)} ({needed} bytes) {purpose}, and "
            f"{size_text(free)} are free{cause}; with that memory each, {advice}",
        )


def plan_listing(runtime: Runtime, demand: ListDemand) -> Listing:
    """Collective. Lay the list out in the memory that is free now, as rank 0 counts the work."""
    machine, team = machine_of(runtime), runtime.team

    def choose() -> tuple[ListPlan, Layout | None]:
        plan = ListPlanner(demand, runtime.workers).choose(machine)
        layout = replace(plan.cost.layout, reach=None) if plan.cost else None
        return replace(plan, cost=None), layout

    plan, layout = first_ranks_choice(team, choose)
    note_set_up()
    if layout:
        layout = replace(layout, reach=demand.of_product().reach)
    need = plan.need
    scratch = 0 if layout else int(need.device["scratch"][team.rank])
    forecast = Forecast(int(need.device["tables"][team.rank]), need.links, need.working + scratch)
    mask = Tiling(runtime, demand.subspace, layout, plan.layout_reason) if layout else None
    return Listing(runtime, demand.subspace, plan.owners, mask, plan.reason, forecast)


def log_listing(listing: Listing, seconds: float) -> None:
    """Say what was set up."""
    runtime, subspace, reasons = listing.runtime, listing.subspace, listing.reasons()
    if runtime.team.rank:
        return
    counts = (f"{n:,}" for n in (subspace.dimension, *map(len, subspace.strings)))
    text = "a list of %s determinants on %s x %s strings in %d orbitals; set up in %.2f s"
    log.info(text, *counts, subspace.norb, seconds)
    log.info("device: %s (%s)", runtime.device.description, reasons["device"])
    log.info("engine: %s (%s)", listing.engine, reasons["engine"])
    if runtime.team.size > 1:
        log.info("backend: %s (%s)", runtime.backend, reasons["backend"])
